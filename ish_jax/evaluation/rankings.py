"""Scores the three ways in which `SetIndex` can rank a database."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ish_jax.io.errors import InputError
from ish_jax.learners.codes import l2_normalize, to_signs
from ish_jax.learners.encoder import Encoding
from ish_jax.retrieval import DEFAULT_SHORTLIST
from ish_jax.retrieval.metrics import compute_ranking_precisions

_PAIRS_PER_CHUNK = 2**20


class RankingScores(NamedTuple):
    """Means over the queries that have a match, each the expectation over all orders of tied results."""

    mAP: float
    top1: float
    query_count: int


def _iterate_similarities(
    queries: Encoding, database: Encoding, shortlist: int, indices: Int[np.ndarray, " queries"]
) -> Iterator[tuple[str, Float[np.ndarray, "queries database"]]]:
    """Yields each ranking's name, and values that order the database for the queries at `indices`."""
    signs = to_signs(database.codes)
    agreement = to_signs(queries.codes[indices]) @ signs.T
    yield "hamming", agreement
    is_listed = np.zeros(agreement.shape, bool)
    distances = ((signs.shape[1] - agreement) / 2).astype(np.min_scalar_type(signs.shape[1]))  # for a radix sort
    np.put_along_axis(is_listed, np.argsort(distances, axis=1, kind="stable")[:, :shortlist], True, 1)
    rerankings = (
        ("codes_only", queries.bit_values, l2_normalize(signs)),
        ("reranked", queries.embeddings, database.embeddings),
    )
    for name, query_vectors, vectors in rerankings:
        if query_vectors is not None and vectors is not None and shortlist:
            # The shortlist precedes the other sets, which keep their Hamming order.
            yield (
                name,
                np.where(
                    is_listed, signs.shape[1] + 2.0 + (query_vectors[indices] @ vectors.T).astype(np.float64), agreement
                ),
            )


def score_rankings(
    queries: Encoding,
    database: Encoding,
    query_classes: Int[np.ndarray, " queries"],
    database_classes: Int[np.ndarray, " database"],
    own_indices: Int[np.ndarray, " queries"] | None = None,
    shortlist: int = DEFAULT_SHORTLIST,
) -> dict[str, RankingScores]:
    """Scores each ranking that the encodings allow.

    Args:
        queries: From `SetHasher.compute_encoding`.
        database: Likewise.
        query_classes: (queries,) The class of each query.
        database_classes: (database,) The class of each database set.
        own_indices: (queries,) The database set that each query is, which is then ignored, or -1.
        shortlist: The number of nearest codes that are re-ranked.

    Returns:
        The scores of "hamming", "codes_only" (re-ranked by the query's bit values) and "reranked" (by embeddings).

    Raises:
        InputError: If no query has a match.
    """
    own_indices = np.full(len(query_classes), -1) if own_indices is None else own_indices
    results: dict[str, list[np.ndarray]] = {}
    chunk_count = min(len(query_classes), len(query_classes) * len(database_classes) // _PAIRS_PER_CHUNK + 1)
    for indices in np.array_split(np.arange(len(query_classes)), chunk_count):
        is_own: Bool[np.ndarray, "queries database"] = own_indices[indices, None] == np.arange(len(database_classes))
        is_match = (query_classes[indices, None] == database_classes) & ~is_own
        has_match = is_match.any(1)
        if not has_match.any():
            continue
        is_own, is_match = is_own[has_match], is_match[has_match]
        for name, similarities in _iterate_similarities(queries, database, shortlist, indices[has_match]):
            similarities = np.where(is_own, similarities.min() - 1, similarities)
            is_first = similarities == similarities.max(1, keepdims=True)
            top1 = (is_first & is_match).sum(1) / is_first.sum(1)
            results.setdefault(name, []).append(np.stack([compute_ranking_precisions(similarities, is_match), top1], 1))
    if not results:
        raise InputError("No query has a label that another set in the database has.")
    values_by_name = {name: np.concatenate(chunks) for name, chunks in results.items()}
    return {
        name: RankingScores(float(values[:, 0].mean()), float(values[:, 1].mean()), len(values))
        for name, values in values_by_name.items()
    }
