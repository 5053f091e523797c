"""Retrieval scores of binary codes. Each score is the expectation over all orders of items at equal distance."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from ish_jax.data.validation import check_codes, check_integer, encode_labels
from ish_jax.io.errors import InputError

_PAIRS_PER_CHUNK = 2**22


@dataclass(frozen=True)
class Scores:
    """Means over the queries that have a match in the database.

    Attributes:
        mAP: Mean average precision.
        precision_within_radius: Precision among the items within the Hamming radius; 0 for a query with none.
        precision: (database,). Entry k - 1 is the precision of the top k.
        recall: (database,). Entry k - 1 is the recall of the top k.
        query_count: The number of queries that were scored.
        unmatched_query_count: The number of queries left out because the database lacks their label.
        class_count: The number of distinct labels in the database.
    """

    mAP: float
    precision_within_radius: float
    precision: Float[np.ndarray, " database"]
    recall: Float[np.ndarray, " database"]
    query_count: int
    unmatched_query_count: int
    class_count: int


def compute_expected_precision(
    closer_count: Int[np.ndarray, "*ties"],
    closer_match_count: Int[np.ndarray, "*ties"],
    tied_count: Int[np.ndarray, "*ties"],
    tied_match_count: Int[np.ndarray, "*ties"],
) -> Float[np.ndarray, "*ties"]:
    """Computes the precision at one match of a tie, averaged over all orders (McSherry and Najork, 2008).

    A query's expected average precision is the mean of this value over its matches.

    Args:
        closer_count: The number of items closer to the query than the tie.
        closer_match_count: How many of those are matches.
        tied_count: The number of items in the tie.
        tied_match_count: How many of those are matches.

    Returns:
        The expected precision for each tie. It is finite, but meaningless, for a tie without a match.
    """
    last_rank = closer_count + tied_count
    harmonic_numbers = np.concatenate([[0], np.cumsum(1 / np.arange(1, last_rank.max(initial=0) + 1))])
    mean_inverse_rank = (harmonic_numbers[last_rank] - harmonic_numbers[closer_count]) / np.maximum(tied_count, 1)
    match_density = (tied_match_count - 1) / np.maximum(tied_count - 1, 1)
    return match_density + (closer_match_count + 1 - match_density * (closer_count + 1)) * mean_inverse_rank


def compute_hamming_distances(
    queries: Bool[np.ndarray, "queries bits"], database: Bool[np.ndarray, "database bits"]
) -> Int[np.ndarray, "queries database"]:
    """Returns the number of bits in which each query code differs from each database code."""
    agreement = (2 * queries.astype(np.float32) - 1) @ (2 * database.astype(np.float32) - 1).T
    return ((queries.shape[1] - agreement) / 2).astype(np.int64)


def count_by_distance(
    distances: Int[np.ndarray, "queries database"], is_match: Bool[np.ndarray, "queries database"], bits: int
) -> Int[np.ndarray, "2 queries distances"]:
    """Returns the number of items, and the number of matches, at each distance 0 to `bits` from each query."""
    cells = 2 * (distances + (bits + 1) * np.arange(len(distances))[:, None]) + is_match
    counts = np.bincount(cells.ravel(), minlength=2 * (bits + 1) * len(distances)).reshape(len(distances), -1, 2)
    return np.stack([counts.sum(-1), counts[..., 1]])


def compute_average_precision(
    item_counts: Int[np.ndarray, "queries distances"], match_counts: Int[np.ndarray, "queries distances"]
) -> Float[np.ndarray, " queries"]:
    """Returns each query's expected average precision, from the two results of `count_by_distance`."""
    precision = compute_expected_precision(
        item_counts.cumsum(1) - item_counts, match_counts.cumsum(1) - match_counts, item_counts, match_counts
    )
    return (match_counts * precision).sum(1) / match_counts.sum(1)


def compute_code_precisions(
    queries: Bool[np.ndarray, "queries bits"],
    database: Bool[np.ndarray, "database bits"],
    is_match: Bool[np.ndarray, "queries database"],
    margin: int = 0,
) -> Float[np.ndarray, " queries"]:
    """Returns each query's average precision as in `score`, after adding `margin` to the distances of its matches.

    The arguments are not checked. Every query must have a match.
    """
    distances = compute_hamming_distances(queries, database) + margin * is_match
    distances -= distances.min(1, keepdims=True)  # Long codes use few of the possible distances.
    return compute_average_precision(*count_by_distance(distances, is_match, distances.max()))


def compute_ranking_precisions(
    similarities: Float[np.ndarray, "queries database"], is_match: Bool[np.ndarray, "queries database"]
) -> Float[np.ndarray, " queries"]:
    """Returns each query's expected average precision by descending similarity. Every query must have a match."""
    order = np.argsort(-similarities, axis=1)
    similarities, is_match = (np.take_along_axis(values, order, 1) for values in (similarities, is_match))
    ranks = np.cumsum(np.diff(similarities, axis=1, prepend=similarities[:, :1]) != 0, axis=1)
    return compute_average_precision(*count_by_distance(ranks, is_match, ranks.max()))


def score(
    query_codes: ArrayLike,
    database_codes: ArrayLike,
    query_labels: ArrayLike,
    database_labels: ArrayLike,
    radius: int = 2,
) -> Scores:
    """Scores Hamming ranking and Hamming look-up.

    Args:
        query_codes: (queries, bits) booleans, 0 and 1, or -1 and +1.
        database_codes: (database, bits), likewise.
        query_labels: (queries,) numbers or strings.
        database_labels: (database,) labels of the same kind.
        radius: The Hamming radius of `precision_within_radius`.

    Returns:
        The means over the queries whose label occurs in the database.

    Raises:
        InputError: The codes are packed, real-valued or NaN, a label is missing, or no query has a match.

    Example:
        >>> score([[1, 1]], [[1, 1], [0, 0]], ["a"], ["a", "b"]).mAP
        1.0
    """
    queries = check_codes(query_codes, "query_codes")
    database = check_codes(database_codes, "database_codes", queries.shape[1])
    radius = check_integer(radius, "radius", minimum=0)
    _, (query_classes, database_classes) = encode_labels(
        query_labels=(query_labels, len(queries)), database_labels=(database_labels, len(database))
    )
    query_indices = np.flatnonzero(np.isin(query_classes, database_classes))
    if not len(query_indices):
        raise InputError("No query has a label that occurs in the database.")
    chunk_count = min(len(query_indices), len(query_indices) * len(database) // _PAIRS_PER_CHUNK + 1)
    chunk_counts = [
        count_by_distance(
            compute_hamming_distances(queries[indices], database),
            query_classes[indices, None] == database_classes,
            queries.shape[1],
        )
        for indices in np.array_split(query_indices, chunk_count)
    ]
    item_counts, match_counts = np.concatenate(chunk_counts, axis=1)
    precision, recall = np.zeros((2, len(database)))
    for items, matches in zip(item_counts, match_counts, strict=True):
        expected_matches = np.repeat(matches / np.maximum(items, 1), items).cumsum()
        precision += expected_matches / np.arange(1, len(database) + 1)
        recall += expected_matches / matches.sum()
    within_radius = match_counts[:, : radius + 1].sum(1) / np.maximum(item_counts[:, : radius + 1].sum(1), 1)
    return Scores(
        mAP=float(compute_average_precision(item_counts, match_counts).mean()),
        precision_within_radius=float(within_radius.mean()),
        precision=precision / len(query_indices),
        recall=recall / len(query_indices),
        query_count=len(query_indices),
        unmatched_query_count=len(queries) - len(query_indices),
        class_count=len(np.unique(database_classes)),
    )
