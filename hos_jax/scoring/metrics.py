"""CMC, mAP and mINP under the rules of RegDB, SYSU-MM01, LLCM and HITSZ-VCM.

Gallery images at equal distance from a query form a tie. Every metric is the expectation over all orders of each tie,
so that the order of the gallery does not affect it.
"""

import dataclasses
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, roots_legendre

from hos_jax.data.table import compute_valid_gallery_mask
from ish_jax.data.validation import encode_labels
from ish_jax.io.errors import InputError
from ish_jax.io.manifest import DISTRACTOR_IDENTITY
from ish_jax.retrieval.metrics import compute_expected_precision

PROTOCOLS = ("regdb", "sysu", "llcm", "vcm")
MAX_RANK = 20  # of the CMC curve
_DISTRACTOR_IDS = (-1, DISTRACTOR_IDENTITY)
_SYSU_CAMERAS = {label: camera for camera in range(1, 7) for label in (camera, str(camera), str(float(camera)))}
_CHUNK_SIZE = 1 << 20  # distances that one thread ranks at a time
_MAX_THREADS = 16  # bounds the scratch memory on a machine with many cores


@dataclasses.dataclass(frozen=True)
class Scores:
    """Means over the queries that have a match, as fractions, and the size of the test.

    Attributes:
        cmc: Shape `[20]`. Entry `k - 1` is the fraction of queries with a match in the top `k`.
        mAP: Mean average precision.
        mINP: Mean inverse negative penalty, which is the precision at a query's last match.
        query_count: The number of queries that were scored.
        unmatched_query_count: The number of queries that were left out because they have no match in the gallery.
        gallery_size: The number of gallery images, including distractors.
        identity_count: The number of identities among the queries and the gallery, excluding distractors.
    """

    cmc: np.ndarray
    mAP: float
    mINP: float
    query_count: int
    unmatched_query_count: int
    gallery_size: int
    identity_count: int

    @property
    def rank1(self) -> float:
        """The fraction of queries whose nearest gallery image is a match."""
        return float(self.cmc[0])


def score(
    distances: ArrayLike,
    query_ids: ArrayLike,
    gallery_ids: ArrayLike,
    query_cameras: ArrayLike | None = None,
    gallery_cameras: ArrayLike | None = None,
    protocol: str | None = None,
) -> Scores:
    """Scores a matrix of distances.

    Args:
        distances: Shape `[queries, gallery]`. Smaller is more similar.
        query_ids: Identities, shape `[queries]`: all numbers or all strings. `-1` marks a distractor, which matches
            nothing, not even another distractor.
        gallery_ids: Identities of the same type, shape `[gallery]`.
        query_cameras: Camera labels, shape `[queries]`. Every protocol but `regdb` requires them.
        gallery_cameras: Camera labels, shape `[gallery]`.
        protocol: `regdb`, the default without cameras, ranks every image and ignores cameras. `sysu` excludes camera 2
            for queries of camera 3. `llcm` and `vcm` exclude images with the query's identity and camera. The CMC of
            `sysu` and `llcm` ranks identities by their nearest image.

    Returns:
        The scores, and the counts that they are based on.

    Raises:
        InputError: If a shape is wrong, a distance is not finite, a label is NaN or None, cameras are given without
            `protocol`, or no query has a match.

    Examples:
        The first query's match is its nearest gallery image, and the second query's is its second nearest:

        >>> import hos_jax
        >>> scores = hos_jax.score([[0.1, 0.7, 0.9], [0.2, 0.4, 0.8]], ["a", "b"], ["a", "b", "c"])
        >>> scores.rank1, scores.mAP
        (0.5, 0.75)
    """
    if protocol is None and (query_cameras is not None or gallery_cameras is not None):
        raise InputError(
            'Cameras were given without a protocol. Pass protocol="llcm" to exclude gallery images with the identity '
            'and camera of the query, protocol="sysu" for the rule of SYSU-MM01, or protocol="regdb" to ignore cameras.'
        )
    distances = np.asarray(distances)
    if distances.shape != (np.size(query_ids), np.size(gallery_ids)):
        raise InputError(
            f"distances has shape {distances.shape}, but there are {np.size(query_ids)} query_ids and "
            f"{np.size(gallery_ids)} gallery_ids."
        )
    if distances.dtype.kind not in "biuf":
        raise InputError(f"distances must be real numbers; got dtype {distances.dtype}.")
    accumulator = ScoreAccumulator(query_ids, gallery_ids, query_cameras, gallery_cameras, protocol or "regdb")
    accumulator.add_block(distances, first_query=0)
    return accumulator.compute_scores()


class ScoreAccumulator:
    """Scores a distance matrix one block of queries at a time. See `score` for the arguments.

    Attributes:
        query_rank1: Each query's Rank-1, shape `[queries]`. It is NaN for a query without a match.
        query_average_precision: Each query's AP, in the same form.
    """

    def __init__(
        self,
        query_ids: ArrayLike,
        gallery_ids: ArrayLike,
        query_cameras: ArrayLike | None,
        gallery_cameras: ArrayLike | None,
        protocol: str,
    ) -> None:
        if protocol not in PROTOCOLS:
            raise InputError(f"Unknown protocol {protocol!r}. Choose from {', '.join(PROTOCOLS)}.")
        self._protocol = protocol
        query_count, gallery_size = np.size(query_ids), np.size(gallery_ids)
        identities, classes = encode_labels(query_ids=(query_ids, query_count), gallery_ids=(gallery_ids, gallery_size))

        # Each distractor image gets a class of its own.
        distractor_classes = [index for index, identity in enumerate(identities) if identity in _DISTRACTOR_IDS]
        all_classes = np.concatenate(classes)
        distractor_indices = np.flatnonzero(np.isin(all_classes, distractor_classes))
        all_classes[distractor_indices] = len(identities) + np.arange(len(distractor_indices))
        self._query_classes, self._gallery_classes = np.split(all_classes, [query_count])
        self._identity_count = len(identities) - len(distractor_classes)

        self._class_sizes = np.bincount(self._gallery_classes, minlength=len(identities) + len(distractor_indices))
        self._class_starts = self._class_sizes.cumsum() - self._class_sizes
        self._columns_by_class = np.argsort(self._gallery_classes, kind="stable")
        if protocol != "regdb":
            self._query_cameras, self._gallery_cameras = self._encode_cameras(query_cameras, gallery_cameras)
        self._totals = np.zeros(3 + MAX_RANK)
        self.query_rank1, self.query_average_precision = np.full((2, query_count), np.nan)

    def add_block(self, distances: np.ndarray, first_query: int) -> None:
        """Ranks the gallery for consecutive queries.

        Args:
            distances: Shape `[block_size, gallery]`. It is not modified.
            first_query: The index of the query in the block's first row.
        """
        chunk_count = min(len(distances), 1 + distances.size // _CHUNK_SIZE)
        chunks = np.array_split(np.arange(len(distances)), max(chunk_count, 1))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as executor:
            for totals in executor.map(lambda chunk: self._sum_metrics(distances[chunk], first_query + chunk), chunks):
                self._totals += totals

    def compute_scores(self) -> Scores:
        """Returns the scores, once every query has been added. Raises InputError if none of them has a match."""
        query_count = round(self._totals[0])
        if not query_count:
            raise InputError("No query has a match in the gallery.")
        means = self._totals[1:] / query_count
        return Scores(
            cmc=np.minimum(means[2:], 1),
            mAP=float(means[0]),
            mINP=float(means[1]),
            query_count=query_count,
            unmatched_query_count=len(self._query_classes) - query_count,
            gallery_size=len(self._gallery_classes),
            identity_count=self._identity_count,
        )

    def _encode_cameras(self, query_cameras: ArrayLike | None, gallery_cameras: ArrayLike | None) -> list[np.ndarray]:
        if query_cameras is None or gallery_cameras is None:
            raise InputError(f"protocol={self._protocol!r} requires query_cameras and gallery_cameras.")
        cameras, camera_indices = encode_labels(
            query_cameras=(query_cameras, len(self._query_classes)),
            gallery_cameras=(gallery_cameras, len(self._gallery_classes)),
        )
        if self._protocol != "sysu":
            return camera_indices
        if not all(camera in _SYSU_CAMERAS for camera in cameras):
            raise InputError(f"SYSU-MM01's cameras are numbered 1 to 6; got {cameras[:20]}.")
        camera_numbers = np.array([_SYSU_CAMERAS[camera] for camera in cameras], int)
        return [camera_numbers[indices] for indices in camera_indices]

    def _find_identity_columns(self, query_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the gallery columns of each query's identity (padded), and masks of matches and excluded images."""
        classes = self._query_classes[query_indices, None]
        offsets = np.arange(self._class_sizes[classes].max(initial=0))
        is_present = offsets < self._class_sizes[classes]
        columns = self._columns_by_class[np.where(is_present, self._class_starts[classes] + offsets, 0)]
        is_match = is_present
        if self._protocol != "regdb":
            cameras = self._query_cameras[query_indices, None], self._gallery_cameras[columns]
            is_match = is_present & compute_valid_gallery_mask(*cameras, True, self._protocol)
        return columns, is_match, is_present & ~is_match

    def _sum_metrics(self, distances: np.ndarray, query_indices: np.ndarray) -> np.ndarray:
        """Returns the count of matched queries, then their sums of AP, INP and the CMC. Overwrites `distances`."""
        columns, is_match, is_excluded = self._find_identity_columns(query_indices)
        has_match = is_match.any(1)
        if not has_match.any():
            return np.zeros(3 + MAX_RANK)
        if not has_match.all():
            return self._sum_metrics(distances[has_match], query_indices[has_match])

        distances = distances.astype(np.result_type(distances, np.float32), copy=False)
        if not np.isfinite(distances).all():
            raise InputError("distances holds NaN or infinity.")
        match_distances = np.sort(np.where(is_match, np.take_along_axis(distances, columns, 1), np.inf))
        if self._protocol == "sysu":
            cameras = self._query_cameras[query_indices, None], self._gallery_cameras
            np.putmask(distances, ~compute_valid_gallery_mask(*cameras, False, "sysu"), np.inf)
        distances[np.nonzero(is_excluded)[0], columns[is_excluded]] = np.inf

        # Only the ranks of the matches are needed, so the values are sorted and no argsort is taken. Clipping the
        # distances beyond the last match does not change those ranks, and equal values sort faster.
        match_count = is_match.sum(1)
        last_match = np.arange(len(distances)), match_count - 1
        sorted_distances = np.minimum(distances, np.nextafter(match_distances[last_match], np.inf)[:, None])
        sorted_distances.sort()
        closer_count, tied_count = _count_smaller_and_equal(sorted_distances, match_distances)
        closer_match_count, tied_match_count = _count_smaller_and_equal(match_distances, match_distances)
        precision = compute_expected_precision(closer_count, closer_match_count, tied_count, tied_match_count)
        average_precision = np.where(np.isfinite(match_distances), precision, 0).sum(1) / match_count

        ties = np.stack([closer_count, tied_count, tied_match_count], -1)
        self.query_average_precision[query_indices] = average_precision
        self.query_rank1[query_indices] = (closer_count[:, 0] == 0) * tied_match_count[:, 0] / tied_count[:, 0]
        last_ties = ties[last_match]
        inverse_last_rank = 1 / (last_ties[:, 0] + last_ties[:, 1])
        for index in np.flatnonzero(last_ties[:, 1] > last_ties[:, 2]):
            inverse_last_rank[index] = _compute_expected_inverse_last_rank(*last_ties[index].tolist())

        cmc = self._count_first_match_ranks(distances, match_distances[:, 0], *ties[:, 0].T).cumsum()
        return np.hstack([len(distances), average_precision.sum(), (match_count * inverse_last_rank).sum(), cmc])

    def _count_first_match_ranks(
        self,
        distances: np.ndarray,
        first_match_distance: np.ndarray,
        closer_count: np.ndarray,
        tied_count: np.ndarray,
        tied_match_count: np.ndarray,
    ) -> np.ndarray:
        """Returns the expected number of queries whose first match has each rank from 1 to `MAX_RANK`."""
        ranks_identities, class_count = self._protocol in ("sysu", "llcm"), len(self._class_sizes)
        if ranks_identities:
            is_closer_class = np.zeros((len(distances), class_count), bool)
            rows, columns = np.divmod(np.flatnonzero(distances < first_match_distance[:, None]), distances.shape[1])
            is_closer_class[rows, self._gallery_classes[columns]] = True
            closer_count = is_closer_class.sum(1)
        has_tied_negatives = (tied_count > tied_match_count) & (closer_count < MAX_RANK)
        rank_counts = np.bincount(closer_count[~has_tied_negatives], minlength=MAX_RANK)[:MAX_RANK].astype(float)
        for index in np.flatnonzero(has_tied_negatives):
            match_count = int(tied_match_count[index])
            if ranks_identities:
                tied_classes = self._gallery_classes[distances[index] == first_match_distance[index]]
                negatives_by_size = np.bincount(
                    np.bincount(tied_classes, minlength=class_count)[~is_closer_class[index]]
                )
                negatives_by_size[match_count] -= 1  # the query's own identity
                tied_negatives = tuple(np.trim_zeros(negatives_by_size[1:], "b").tolist())
            else:
                tied_negatives = (int(tied_count[index]) - match_count,)
            probabilities = _compute_first_match_probabilities(match_count, tied_negatives)
            rank_counts[closer_count[index] :] += probabilities[: MAX_RANK - closer_count[index]]
        return rank_counts


def _count_smaller_and_equal(sorted_rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts the entries of `sorted_rows[i]` below, and equal to, each of `values[i]` by a batched binary search."""
    width = sorted_rows.shape[1]
    row_offsets = np.arange(len(sorted_rows))[:, None] * width
    bounds = []
    for compare in (np.less, np.less_equal):
        index, span = np.broadcast_to(row_offsets, values.shape).copy(), width
        while span > 1:
            index += span // 2 * compare(sorted_rows.take(index + span // 2), values)
            span -= span // 2
        bounds.append(index + compare(sorted_rows.take(index), values) - row_offsets)
    return bounds[0], bounds[1] - bounds[0]


@functools.lru_cache(4096)
def _compute_expected_inverse_last_rank(closer_count: int, tied_count: int, tied_match_count: int) -> float:
    """Returns the expectation of 1 / rank for the last match of a tie."""
    rank_in_tie = np.arange(tied_match_count, tied_count + 1)
    log_order_count = gammaln(rank_in_tie) - gammaln(rank_in_tie - tied_match_count + 1)
    weights = np.exp(log_order_count - log_order_count.max())
    return float((weights / (closer_count + rank_in_tie)).sum() / weights.sum())


@functools.lru_cache(4096)
def _compute_first_match_probabilities(match_count: int, tied_negatives: tuple[int, ...]) -> np.ndarray:
    """Returns the probabilities that 0 to `MAX_RANK - 1` negatives precede the first match of a tie.

    Args:
        match_count: The number of matching images in the tie.
        tied_negatives: Entry `i` is the number of negatives that have `i + 1` images in the tie. A negative precedes
            the match if any of its images does.
    """
    if len(tied_negatives) <= 1:  # single images, which are drawn without replacement
        remaining_negatives = np.maximum(sum(tied_negatives) - np.arange(MAX_RANK), 0)
        return -np.diff(np.cumprod(remaining_negatives / (remaining_negatives + match_count)), prepend=1)

    # Order the images by independent uniform keys. Given the smallest key of a match, the negatives are independent.
    # The resulting probabilities are polynomials in that key, which Gauss-Legendre quadrature integrates exactly.
    image_counts = np.arange(1, len(tied_negatives) + 1).repeat(tied_negatives)
    nodes, weights = roots_legendre((match_count + image_counts.sum()) // 2 + 1)
    larger_key_probability = (1 + nodes) / 2
    probabilities = np.zeros((MAX_RANK, len(nodes)))
    probabilities[0] = match_count * larger_key_probability ** (match_count - 1) * weights / 2
    for image_count in image_counts:
        preceded = probabilities * (1 - larger_key_probability**image_count)
        probabilities -= preceded
        probabilities[1:] += preceded[:-1]
    return probabilities.sum(1)
