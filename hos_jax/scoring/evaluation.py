"""Embeds a dataset's test images and scores each of its evaluation protocols."""

import importlib.metadata
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from hos_jax import __version__
from hos_jax.config import DataConfig, get_name, serialize_config
from hos_jax.data.cache import ImageCache
from hos_jax.data.dataset import open_evaluation_dataset, split_config
from hos_jax.data.table import Dataset, EvaluationProtocol, ImageTable
from hos_jax.inference.model import Model
from hos_jax.parallel import hosts
from hos_jax.scoring.metrics import ScoreAccumulator
from hos_jax.scoring.reranking import check_reranking_size, rerank
from hos_jax.scoring.results import ProtocolScores, Results, compute_scores_digest
from ish_jax.io.errors import InputError

_BLOCK_SIZE = 1 << 25  # distances in memory at a time: 128 MiB


class EmbeddingTable(NamedTuple):
    """The embeddings of some images of an `ImageTable`.

    Attributes:
        indices: Their sorted indices in that table, shape `[images]`.
        embeddings: Shape `[images, D]`.
    """

    indices: np.ndarray
    embeddings: np.ndarray

    def get_embeddings(self, indices: np.ndarray) -> np.ndarray:
        """Returns the embeddings, shape `[len(indices), D]`, of the images at `indices` of the `ImageTable`."""
        return self.embeddings[self.indices.searchsorted(indices)]


def open_test_dataset(model: Model, data: DataConfig) -> Dataset:
    """Opens the images of `data` that `model` is scored on: its test split, or else every unseen identity.

    Raises:
        InputError: If the model was trained on any of the test identities.
    """
    trial = model.stored.origin.get("trial", data.trial)  # A converted checkpoint records only its trial.
    if trial != data.trial and any(part.layout == "regdb" for part in split_config(data)):
        raise InputError(f"This model was trained on trial {trial}, which has test identities of trial {data.trial}.")
    return open_evaluation_dataset(data, model.stored.trained_on)


def get_protocol_indices(protocols: list[EvaluationProtocol]) -> np.ndarray:
    """Returns the sorted table indices of the queries, gallery images and tracklet frames of `protocols`."""
    parts = [part for protocol in protocols for part in (protocol.queries, *protocol.galleries, protocol.tracklets)]
    return np.unique(np.hstack([part.ravel() for part in parts if part is not None]))


def embed_protocol_images(
    model: Model, table: ImageTable, image_cache: ImageCache, protocols: list[EvaluationProtocol], flip: bool = True
) -> EmbeddingTable:
    """Returns `embed_table_images` for the queries and galleries of `protocols`, with tracklets as their means."""
    images = embed_table_images(model, table, image_cache, get_protocol_indices(protocols), flip)
    tracklets = {frames[0]: frames for each in protocols if each.tracklets is not None for frames in each.tracklets}
    if not tracklets:
        return images
    indices = get_protocol_indices([protocol._replace(tracklets=None) for protocol in protocols])
    embeddings = images.get_embeddings(indices)
    for first_frame, frames in tracklets.items():
        total = images.get_embeddings(frames).sum(0)
        embeddings[indices.searchsorted(first_frame)] = total / max(np.linalg.norm(total), 1e-12)
    return EmbeddingTable(indices, embeddings)


def embed_table_images(
    model: Model, table: ImageTable, image_cache: ImageCache, indices: np.ndarray, flip: bool = True
) -> EmbeddingTable:
    """Embeds images, each as its own modality. The processes of a job share the work.

    Args:
        model: The model to embed with.
        table: The images.
        image_cache: Their pixels at the model's input size.
        indices: The sorted rows to embed, shape `[images]`.
        flip: Whether to average each embedding with that of the mirrored image.

    Returns:
        The embeddings of all those images, on every process.
    """
    local_indices = indices[hosts.get_local_slice(len(indices))]
    embeddings = np.empty((len(local_indices), model.dimension), np.float32)
    with tqdm(desc="Embedding", total=len(local_indices), leave=False, unit="image", delay=5) as progress_bar:
        for infrared in (False, True):
            positions = np.flatnonzero(table.infrared[local_indices] == infrared)
            images = (image_cache[index] for index in local_indices[positions])
            for batch in model.embed_batches(images, len(local_indices), infrared, flip):
                embeddings[positions[: len(batch)]] = batch
                positions = positions[len(batch) :]
                progress_bar.update(len(batch))
    return EmbeddingTable(indices, hosts.gather_local_slices(embeddings, len(indices)))


def iterate_similarities(
    embeddings: EmbeddingTable, queries: np.ndarray, gallery: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the offset in `queries` and the cosine similarities, shape `[block_size, gallery]`, of each block."""
    gallery_embeddings = embeddings.get_embeddings(gallery)
    queries_per_block = max(1, _BLOCK_SIZE // max(gallery_embeddings.shape))
    for start in range(0, len(queries), queries_per_block):
        yield start, embeddings.get_embeddings(queries[start : start + queries_per_block]) @ gallery_embeddings.T


def rank_galleries(
    protocol: EvaluationProtocol, table: ImageTable, embeddings: EmbeddingTable, reranking: str | None = None
) -> list[ScoreAccumulator]:
    """Ranks each gallery of one protocol for all its queries. Without re-ranking, memory is linear in their sizes.

    Args:
        protocol: The queries, and one or more galleries.
        table: The images that `protocol` indexes.
        embeddings: The result of `embed_protocol_images`.
        reranking: A method of `hos_jax.scoring.reranking`, or None for cosine distances.

    Returns:
        A completed accumulator for each gallery.
    """
    identity, camera, queries = table.identity, table.camera, protocol.queries
    accumulators = [
        ScoreAccumulator(identity[queries], identity[gallery], camera[queries], camera[gallery], protocol.protocol)
        for gallery in protocol.galleries
    ]
    if reranking:
        query_embeddings = embeddings.get_embeddings(queries)
        for accumulator, gallery in zip(accumulators, protocol.galleries, strict=True):
            accumulator.add_block(rerank(query_embeddings, embeddings.get_embeddings(gallery), reranking), 0)
    else:
        candidates = np.unique(np.concatenate(protocol.galleries))
        gallery_columns = [candidates.searchsorted(gallery) for gallery in protocol.galleries]
        for start, similarities in iterate_similarities(embeddings, queries, candidates):
            distances = np.subtract(1, similarities, out=similarities)
            for accumulator, columns in zip(accumulators, gallery_columns, strict=True):
                accumulator.add_block(distances.take(columns, 1), start)
    return accumulators


def score_protocol(
    protocol: EvaluationProtocol, table: ImageTable, embeddings: EmbeddingTable, reranking: str | None = None
) -> ProtocolScores:
    """Scores one protocol. The arguments are those of `rank_galleries`.

    Returns:
        An entry of `results["searches"]`: the mean scores over the galleries, and the counts for the first gallery.
    """
    scores = [accumulator.compute_scores() for accumulator in rank_galleries(protocol, table, embeddings, reranking)]
    means = {
        name: np.mean([getattr(gallery_scores, name) for gallery_scores in scores], 0).tolist()
        for name in ("rank1", "mAP", "mINP", "cmc")
    }
    return {
        "name": protocol.name,
        "protocol": protocol.protocol,
        **means,
        "identities": scores[0].identity_count,
        "queries": scores[0].query_count,
        "unmatched_queries": scores[0].unmatched_query_count,
        "gallery_images": scores[0].gallery_size,
        "galleries": len(scores),
    }


def evaluate(model: Model, data: DataConfig, flip: bool = True, reranking: str | None = None) -> Results:
    """Scores a model on a dataset's test identities.

    Args:
        model: The model to score.
        data: The dataset.
        flip: Whether to average each embedding with that of the mirrored image.
        reranking: A method of `hos_jax.scoring.reranking`. Its scores are reported in addition to the plain ones.

    Returns:
        The content of results.json: the scores, and the data, options and versions that they depend on.

    Raises:
        InputError: If the model was trained on a test identity, or the test set is too large to re-rank.
    """
    dataset = open_test_dataset(model, data)
    table, protocols = dataset.table, dataset.protocols
    if reranking:
        for protocol in protocols:
            check_reranking_size(len(protocol.queries), len(protocol.galleries[0]))
    image_cache = ImageCache(table.path, model.height, model.width)
    start_time = time.monotonic()
    embeddings = embed_protocol_images(model, table, image_cache, protocols, flip)
    embedding_seconds = time.monotonic() - start_time
    scores = [score_protocol(protocol, table, embeddings) for protocol in protocols]
    reranked = [score_protocol(protocol, table, embeddings, reranking) for protocol in protocols] if reranking else []
    results = {
        "rank1": scores[0]["rank1"],
        "mAP": scores[0]["mAP"],
        **describe_conditions(model, data, dataset, flip, reranking),
        "embedding_seconds": round(embedding_seconds, 2),
        "searches": scores,
        "reranked": reranked,
    }
    return results | {"scores_sha256": compute_scores_digest(results)}


def describe_conditions(
    model: Model, data: DataConfig, dataset: Dataset, flip: bool = True, reranking: str | None = None
) -> Results:
    """Returns results without scores: the data, options and versions that scores depend on."""
    versions = {name: importlib.metadata.version(name) for name in ("jax", "flax", "numpy", "pillow")}
    return {
        "synthetic": dataset.synthetic,
        "data": serialize_config(data) | {"root": dataset.root},
        "recipe": get_name(model.stored.config.model.recipe),
        "flip": flip,
        "reranking": reranking,
        "precision": model.precision,
        "checkpoint": model.stored.origin,
        "versions": {"hos_jax": __version__, **versions},
        "searches": [],
    }
