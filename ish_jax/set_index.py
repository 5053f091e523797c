"""`SetIndex`: search from sets to sets, by a Hamming shortlist and a re-rank."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ish_jax.data.validation import check_integer
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike
from ish_jax.learners.codes import l2_normalize, to_signs
from ish_jax.learners.encoder import Encoding
from ish_jax.learners.hasher import SetHasher
from ish_jax.retrieval import DEFAULT_SHORTLIST
from ish_jax.retrieval.code_index import CodeIndex, Id, Matches
from ish_jax.retrieval.reranking import RankedMatches, rerank_matches


class SetIndex:
    """Database sets under unique ids, each stored as its code and its embedding.

    Args:
        hasher: A fitted hasher. The index is bound to its fingerprint. The paper's learner ranks by codes alone.
        codes_only: Whether to omit the embeddings, which take two bytes for each dimension. The re-rank then compares
            the query's real bit values with the stored codes.

    Attributes:
        code_index: The stored entries, with `ids`, `remove`, `within` and `build_clusters`.

    Example:
        >>> import numpy as np
        >>> from ish_jax import SetHasher, SetIndex
        >>> rng = np.random.default_rng(0)
        >>> sets = 5 * rng.normal(size=(6, 1, 16)) + rng.normal(size=(6, 8, 16))
        >>> index = SetIndex(SetHasher().fit(sets))
        >>> index.add(sets, ["a", "b", "c", "d", "e", "f"])
        >>> index.search([sets[4, :3]], k=1)[0].ids
        ['e']
    """

    def __init__(self, hasher: SetHasher, codes_only: bool = False) -> None:
        self.hasher, fingerprint = hasher, hasher.fingerprint
        self.code_index = CodeIndex(hasher.bits, fingerprint)
        if hasher.learner != "paper":
            self.code_index.rerank_by = "codes" if codes_only else "embeddings"
        self._encoder = hasher.encoder

    def __len__(self) -> int:
        return len(self.code_index)

    def compute_encoding(self, sets: Iterable[ArrayLike], side: str) -> Encoding:
        """Calls the hasher's `compute_encoding`. Raises `InputError` if the hasher was fitted again."""
        if self.hasher.encoder is not self._encoder:
            raise InputError("The hasher was fitted again, so its codes no longer match. Build a new SetIndex.")
        return self.hasher.compute_encoding(sets, side)

    def add(self, sets: Iterable[ArrayLike], ids: Iterable[Id]) -> None:
        """Adds (n_i, d) `sets` under `ids`. If an id is in use, raises `InputError` and adds nothing."""
        self.add_encoding(self.compute_encoding(sets, "database"), ids)

    def add_encoding(self, encoding: Encoding, ids: Iterable[Id]) -> None:
        """Does the same as `add` for sets that are already encoded for the side "database"."""
        stores_embeddings = self.code_index.rerank_by == "embeddings"
        self.code_index.add(encoding.codes, ids, encoding.embeddings if stores_embeddings else None)

    def search(self, sets: Iterable[ArrayLike], k: int = 10, shortlist: int = DEFAULT_SHORTLIST) -> list[RankedMatches]:
        """Finds the database sets that are most similar to each query.

        Args:
            sets: (n_i, d) query sets.
            k: The number of results for each query.
            shortlist: How many of the nearest codes are re-ranked, and at least `k`. 0 ranks by Hamming distance.

        Returns:
            The matches of each query.
        """
        return self.search_encoding(self.compute_encoding(sets, "query"), k, shortlist)

    def search_encoding(
        self, encoding: Encoding, k: int = 10, shortlist: int = DEFAULT_SHORTLIST
    ) -> list[RankedMatches]:
        """Does the same as `search` for sets that are already encoded for the side "query"."""
        index, k, shortlist = self.code_index, check_integer(k, "k", 1), check_integer(shortlist, "shortlist", 0)
        query_vectors = {"embeddings": encoding.embeddings, "codes": encoding.bit_values}.get(index.rerank_by or "")
        if query_vectors is None or not shortlist or not len(index):
            return [RankedMatches(*matches, None) for matches in index.search(encoding.codes, k)]
        embeddings, results = index.embeddings, []
        for query, (indices, distances) in zip(
            query_vectors, index.find_nearest(encoding.codes, max(k, shortlist)), strict=True
        ):
            vectors = to_signs(index.get_codes(indices)) if embeddings is None else embeddings[indices]
            matches = Matches(index.get_ids(indices), distances)
            results.append(rerank_matches(matches, query, l2_normalize(vectors.astype(np.float32)), k))
        return results

    def save(self, path: PathLike) -> None:
        """Writes the entries, without the hasher, to one file atomically. `CodeIndex.load` can also read it."""
        self.code_index.save(path)

    @classmethod
    def load(cls, path: PathLike, hasher: SetHasher) -> Self:
        """Reads an index file. Raises `InputError` if it is damaged, or its codes are not those of `hasher`."""
        index, stored = cls(hasher), CodeIndex.load(path)
        if stored.bits != hasher.bits or stored.model not in ("", index.code_index.model):
            raise InputError(f"{path} holds the codes of another model. Use that model, or build a new index.")
        index.code_index = stored
        return index
