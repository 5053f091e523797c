"""Scores of one protocol by camera, and its pairs as a verification test."""

from typing import NamedTuple, Self

import numpy as np

from hos_jax.data.table import EvaluationProtocol, ImageTable, compute_valid_gallery_mask
from hos_jax.scoring.evaluation import EmbeddingTable, iterate_similarities, rank_galleries
from ish_jax.io.manifest import DISTRACTOR_IDENTITY

MAX_GALLERY_CAMERAS = 12  # that are scored separately
MIN_FALSE_POSITIVES = 10  # that a false positive rate must allow, for the TPR at that rate to be reported
_BIN_COUNT = 1 << 17  # of similarities from -1 to 1


class CameraScores(NamedTuple):
    """The means over the queries of one camera that have a match. `gallery_camera` is None for the whole gallery."""

    query_camera: str
    gallery_camera: str | None
    query_count: int
    rank1: float
    mAP: float


def score_cameras(protocol: EvaluationProtocol, table: ImageTable, embeddings: EmbeddingTable) -> list[CameraScores]:
    """Scores each camera's queries against the whole gallery, and against each of its largest cameras alone.

    Args:
        protocol: The queries and galleries. Scores are means over the galleries.
        table: The images that `protocol` indexes.
        embeddings: The result of `embed_protocol_images`.

    Returns:
        The pairs of cameras that have a match. The list is empty if the queries and the gallery have one camera each.
    """
    query_cameras, camera_indices = np.unique(table.camera[protocol.queries], return_inverse=True)
    gallery_cameras, image_counts = np.unique(table.camera[protocol.galleries[0]], return_counts=True)
    if len(query_cameras) == len(gallery_cameras) == 1:
        return []
    galleries_by_camera: dict[str | None, list[np.ndarray]] = {None: protocol.galleries}
    if len(gallery_cameras) > 1:
        for camera in sorted(gallery_cameras[np.argsort(-image_counts, kind="stable")[:MAX_GALLERY_CAMERAS]].tolist()):
            galleries_by_camera[camera] = [gallery[table.camera[gallery] == camera] for gallery in protocol.galleries]

    results = []
    for gallery_camera, galleries in galleries_by_camera.items():
        accumulators = rank_galleries(protocol._replace(galleries=galleries), table, embeddings)
        # All galleries of a protocol have the same identities and cameras, and so the same unmatched queries.
        rank1 = np.mean([accumulator.query_rank1 for accumulator in accumulators], 0)
        precision = np.mean([accumulator.query_average_precision for accumulator in accumulators], 0)
        has_match = ~np.isnan(precision)
        for index, query_camera in enumerate(query_cameras.tolist()):
            mask = has_match & (camera_indices == index)
            if mask.any():
                means = float(rank1[mask].mean()), float(precision[mask].mean())
                results.append(CameraScores(query_camera, gallery_camera, int(mask.sum()), *means))
    return results


def classify_pairs(
    table: ImageTable, queries: np.ndarray, gallery: np.ndarray, protocol: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns two masks of shape `[queries, gallery]`: the pairs of one identity, and those that `protocol` ranks."""
    gallery_ids = table.identity[gallery]
    _, classes = np.unique(np.concatenate([table.identity[queries], gallery_ids]), return_inverse=True)
    is_match = (classes[: len(queries), None] == classes[len(queries) :]) & (gallery_ids != DISTRACTOR_IDENTITY)
    return is_match, compute_valid_gallery_mask(table.camera[queries, None], table.camera[gallery], is_match, protocol)


class PairHistogram(NamedTuple):
    """The cosine similarities of all pairs that a protocol ranks, in bins of width 2^-16. Empty bins are omitted.

    Attributes:
        thresholds: The lower edge of each bin, in descending order, shape `[bins]`.
        match_counts: The pairs of one identity in each bin, shape `[bins]`.
        mismatch_counts: The pairs of different identities in each bin, shape `[bins]`.
    """

    thresholds: np.ndarray
    match_counts: np.ndarray
    mismatch_counts: np.ndarray

    @classmethod
    def from_protocol(cls, protocol: EvaluationProtocol, table: ImageTable, embeddings: EmbeddingTable) -> Self:
        """Counts the pairs of each query with each image that is in any gallery, one block at a time."""
        gallery, counts = np.unique(np.concatenate(protocol.galleries)), np.zeros(2 * _BIN_COUNT, int)
        for start, similarities in iterate_similarities(embeddings, protocol.queries, gallery):
            queries = protocol.queries[start : start + len(similarities)]
            is_match, is_valid = classify_pairs(table, queries, gallery, protocol.protocol)
            bins = np.floor(similarities * (_BIN_COUNT // 2)).astype(np.int32) + _BIN_COUNT // 2
            bins = bins.clip(0, _BIN_COUNT - 1)
            bins[is_match] += _BIN_COUNT
            counts += np.bincount(bins[is_valid], minlength=len(counts))
        mismatch_counts, match_counts = counts.reshape(2, -1)
        occupied = np.flatnonzero(mismatch_counts + match_counts)[::-1]
        return cls(2 * occupied / _BIN_COUNT - 1, match_counts[occupied], mismatch_counts[occupied])

    def compute_rates(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the false and true positive rates, shape `[bins]`, of accepting pairs at or above `thresholds`."""
        false_positive_rates = self.mismatch_counts.cumsum() / max(1, self.mismatch_counts.sum())
        return false_positive_rates, self.match_counts.cumsum() / self.match_counts.sum()

    def compute_true_positive_rate(self, max_false_positive_rate: float) -> float | None:
        """Returns the highest TPR within an FPR, or None if that FPR allows fewer than `MIN_FALSE_POSITIVES` pairs."""
        if max_false_positive_rate * self.mismatch_counts.sum() < MIN_FALSE_POSITIVES:
            return None
        false_positive_rates, true_positive_rates = self.compute_rates()
        return float(true_positive_rates[false_positive_rates <= max_false_positive_rate].max(initial=0))
