"""Orders a Hamming shortlist by the similarity of real-valued embeddings."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ish_jax.retrieval.code_index import Id, Matches


class RankedMatches(NamedTuple):
    """One query's results, best first.

    Attributes:
        ids: The id of each result.
        distances: The Hamming distance of its code.
        similarities: The cosine of its embedding with the query's, or None if only codes were compared.
    """

    ids: list[Id]
    distances: Int[np.ndarray, " matches"]
    similarities: Float[np.ndarray, " matches"] | None


def rerank_matches(
    matches: Matches,
    query_embedding: Float[np.ndarray, " k"],
    embeddings: Float[np.ndarray, "matches k"],
    max_count: int | None = None,
) -> RankedMatches:
    """Sorts one query's shortlist by descending similarity. Ties keep their Hamming order.

    Args:
        matches: The shortlist, from `CodeIndex.search` or `CodeIndex.within`.
        query_embedding: (k,) A unit vector, as from `SetHasher.embed`.
        embeddings: (matches, k) The unit vector of each of `matches.ids`.
        max_count: The number of results to return. The default is all.

    Returns:
        The ids, Hamming distances and similarities in the new order.
    """
    similarities = embeddings @ query_embedding
    order = np.argsort(-similarities, kind="stable")[:max_count]
    return RankedMatches([matches.ids[index] for index in order], matches.distances[order], similarities[order])
