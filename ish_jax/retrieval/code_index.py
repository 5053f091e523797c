"""`CodeIndex`: Hamming search with faiss, under the user's own ids."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from numpy.typing import ArrayLike

from ish_jax.data.validation import check_codes, check_integer
from ish_jax.io.archive import open_archive, read_file_bytes, serialize_archive
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike, write_bytes_atomic

if TYPE_CHECKING:
    from ish_jax.retrieval.clusters import CodeClusters

FORMAT_VERSION = 2
DEFAULT_RECALL = 0.98

type Id = int | str


class Matches(NamedTuple):
    """One query's results, nearest first."""

    ids: list[Id]
    distances: Int[np.ndarray, " matches"]


def _check_ids(ids: Iterable[Id]) -> list[Id]:
    if isinstance(ids, str | int | np.integer):
        raise InputError(f"ids must be a list, such as [{ids!r}].")
    id_list = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
    if set(map(type, id_list)) <= {int, str}:
        return id_list
    for item in id_list:
        if not isinstance(item, str | int | np.integer):
            raise InputError(f"ids must be strings or integers; got {item!r}.")
    return [str(item) if isinstance(item, str) else int(item) for item in id_list]


def _sort_results(indices: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((indices, distances))
    return indices[order], distances[order].astype(int)


class CodeIndex:
    """Database codes, each with a unique id that is a string or an integer.

    Attributes:
        bits: The code length.
        model: Text that identifies the source of the codes, normally `SetHasher.fingerprint`.
        id_prefixes: The prefix that `python -m ish_jax.index` gave to the ids of each input, by a digest of its path.
        rerank_by: What `SetIndex` re-ranks this index by: "embeddings", "codes", or None if it was built from codes.
        thumbnails: By id, where that command found an image of the set, for the picture of `python -m ish_jax.search`.

    Example:
        >>> from ish_jax import CodeIndex
        >>> index = CodeIndex(bits=4)
        >>> index.add([[0, 0, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]], ["ann", "bob", "eve"])
        >>> (matches,) = index.search([[1, 1, 1, 1]], k=2)
        >>> matches.ids, matches.distances.tolist()
        (['eve', 'bob'], [0, 1])
    """

    def __init__(self, bits: int, model: str = "") -> None:
        import faiss

        self.bits, self.model = check_integer(bits, "bits", minimum=1), model
        self.id_prefixes: dict[str, str] = {}
        self.rerank_by: str | None = None
        self.thumbnails: dict[str, list[Any]] = {}
        # faiss is fastest on whole machine words, and zero padding changes no distance.
        self._faiss = faiss.IndexBinaryFlat(32 if bits <= 32 else -(-self.bits // 64) * 64)
        self._ids: list[Id] = []
        self._id_set: set[Id] | None = None
        self._embedding_chunks: list[np.ndarray] = []
        self._clusters: CodeClusters | None = None

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, item: Id) -> bool:
        return item in self._get_id_set()

    @property
    def ids(self) -> list[Id]:
        """The ids in the order in which they were added."""
        return list(self._ids)

    @property
    def embeddings(self) -> Float[np.ndarray, "sets k"] | None:
        """The float16 embeddings in the order of `ids`, or None if the index holds only codes."""
        if len(self._embedding_chunks) > 1:  # Joined on first use, so that many small additions take linear time.
            self._embedding_chunks = [np.concatenate(self._embedding_chunks)]
        return self._embedding_chunks[0] if self._embedding_chunks else None

    def _get_id_set(self) -> set[Id]:
        # Built on first use, because an index that is only searched never needs it.
        if self._id_set is None:
            self._id_set = set(self._ids)
        return self._id_set

    def _pad_to_words(self, packed: UInt8[np.ndarray, "n bytes"]) -> UInt8[np.ndarray, "n padded_bytes"]:
        return np.pad(packed, ((0, 0), (0, self._faiss.code_size - packed.shape[1])))

    def _pack_codes(self, codes: ArrayLike) -> UInt8[np.ndarray, "n padded_bytes"]:
        return self._pad_to_words(np.packbits(check_codes(codes, bits=self.bits), axis=1))

    def _get_packed_codes(self) -> UInt8[np.ndarray, "n padded_bytes"]:
        return self._faiss.reconstruct_n(0, len(self))

    def _check_embeddings(self, embeddings: ArrayLike | None, count: int) -> list[np.ndarray]:
        """Returns the chunks to append to `_embedding_chunks` for `count` new codes."""
        if self._ids and (embeddings is None) == bool(self._embedding_chunks):
            content = "an embedding for each code" if self._embedding_chunks else "only codes"
            raise InputError(f"The index holds {content}, so every addition must do so.")
        if embeddings is None:
            return []
        array = np.array(embeddings, np.float16)
        dimension = self._embedding_chunks[0].shape[1] if self._embedding_chunks else None
        if array.ndim != 2 or array.shape != (count, dimension or array.shape[1]) or not np.isfinite(array).all():
            raise InputError(
                f"embeddings must be unit vectors of shape ({count}, {dimension or 'k'}); got {array.shape}."
            )
        return [array] if count else []

    def add(self, codes: ArrayLike, ids: Iterable[Id], embeddings: ArrayLike | None = None) -> None:
        """Adds entries.

        Args:
            codes: (n, bits) booleans, 0 and 1, or -1 and +1.
            ids: n strings or integers.
            embeddings: (n, k) unit vectors to store for a re-rank. Either every entry has one, or none.

        Raises:
            InputError: If an id is in use or a shape is wrong. Nothing is added.
        """
        packed, ids = self._pack_codes(codes), _check_ids(ids)
        if len(ids) != len(packed):
            raise InputError(f"Got {len(ids)} ids for {len(packed)} codes.")
        new_ids, existing_ids = set(ids), self._get_id_set()
        if len(new_ids) < len(ids):
            raise InputError(f"The id {Counter(ids).most_common(1)[0][0]!r} is given more than once.")
        if not existing_ids.isdisjoint(new_ids):
            raise InputError(f"The id {next(item for item in ids if item in existing_ids)!r} is already in the index.")
        self._embedding_chunks += self._check_embeddings(embeddings, len(ids))
        self._faiss.add(packed)
        if self._clusters:
            self._clusters.add(packed)
        self._ids += ids
        existing_ids |= new_ids

    def remove(self, ids: Iterable[Id]) -> None:
        """Removes the codes of `ids`. If an id is absent, raises `InputError` and removes nothing."""
        removed_ids = set(_check_ids(ids))
        indices = [index for index, item in enumerate(self._ids) if item in removed_ids]
        if len(indices) < len(removed_ids):
            raise InputError(f"The id {(removed_ids - self._get_id_set()).pop()!r} is not in the index.")
        self._faiss.remove_ids(np.array(indices, np.int64))
        self._ids = [item for item in self._ids if item not in removed_ids]
        if self._id_set is not None:
            self._id_set -= removed_ids
        self.thumbnails = {item: value for item, value in self.thumbnails.items() if item not in removed_ids}
        if self.embeddings is not None:
            self._embedding_chunks = [np.delete(self.embeddings, indices, axis=0)] if self._ids else []
        if self._clusters:
            assignments = np.delete(self._clusters.assignments, indices)
            self._restore_clusters(self._clusters.centroids, self._clusters.probe_count, assignments)

    def build_clusters(self, recall: float = DEFAULT_RECALL) -> float:
        """Makes `search` approximate and sublinear. Later additions join the clusters, which are saved with the index.

        Args:
            recall: The fraction of the exact top 10 that a search must find, measured on a sample of the stored codes.

        Returns:
            The fraction of the clusters that each query is compared with.
        """
        from ish_jax.retrieval.clusters import CodeClusters

        if not self._ids or not 0 < recall <= 1:
            raise InputError(f"Clusters need stored codes and 0 < recall <= 1; got {len(self)} codes, recall={recall}.")
        self._clusters = CodeClusters.fit(self._get_packed_codes(), recall)
        return self._clusters.probe_count / len(self._clusters.centroids)

    def _restore_clusters(self, centroids: np.ndarray, probe_count: int, assignments: np.ndarray) -> None:
        from ish_jax.retrieval.clusters import CodeClusters

        self._clusters = CodeClusters(centroids, probe_count, self._get_packed_codes(), assignments)

    def get_ids(self, indices: Int[np.ndarray, " n"]) -> list[Id]:
        """Returns the ids at `indices`, which count the entries in the order of `ids`."""
        return [self._ids[index] for index in indices.tolist()]

    def get_codes(self, indices: Int[np.ndarray, " n"]) -> Bool[np.ndarray, "n bits"]:
        """Returns the codes at `indices`."""
        packed = np.array([self._faiss.reconstruct(index) for index in indices.tolist()], np.uint8)
        return np.unpackbits(packed.reshape(-1, self._faiss.code_size), axis=1, count=self.bits).astype(bool)

    def find_nearest(self, codes: ArrayLike, k: int, exact: bool = False) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the indices and the distances of each query's results of `search`."""
        packed, count = self._pack_codes(codes), min(check_integer(k, "k", minimum=1), len(self))
        if not count or not len(packed):
            return [(np.empty(0, int), np.empty(0, int)) for _ in packed]
        distances, indices = (self._faiss if exact else self._clusters or self._faiss).search(packed, count)
        is_short = indices[:, -1] < 0  # The nearest clusters hold fewer than `count` codes.
        if is_short.any():
            distances[is_short], indices[is_short] = self._faiss.search(packed[is_short], count)
        return list(map(_sort_results, indices, distances))

    def find_within(self, codes: ArrayLike, radius: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the indices and the distances of each query's results of `within`."""
        exclusive_radius = min(check_integer(radius, "radius", minimum=0), self.bits) + 1
        bounds, distances, indices = self._faiss.range_search(self._pack_codes(codes), exclusive_radius)
        return [_sort_results(indices[part], distances[part]) for part in map(slice, bounds[:-1], bounds[1:])]

    def search(self, codes: ArrayLike, k: int = 10, exact: bool = False) -> list[Matches]:
        """Finds the nearest entries by Hamming distance. Ties go to the earlier added.

        Args:
            codes: (n, bits) query codes.
            k: The number of results for each query.
            exact: Whether to compare every code even after `build_clusters`.

        Returns:
            The matches of each query.
        """
        return [Matches(self.get_ids(indices), distances) for indices, distances in self.find_nearest(codes, k, exact)]

    def within(self, codes: ArrayLike, radius: int = 2) -> list[Matches]:
        """Returns all entries at a distance of at most `radius` from each of the (n, bits) query `codes`."""
        return [Matches(self.get_ids(indices), distances) for indices, distances in self.find_within(codes, radius)]

    def save(self, path: PathLike) -> None:
        """Writes the index to one file atomically, readable only by its owner."""
        header = {
            name: getattr(self, name) for name in ("bits", "model", "ids", "id_prefixes", "rerank_by", "thumbnails")
        }
        arrays = {"codes": self._get_packed_codes()[:, : -(-self.bits // 8)]}
        if self.embeddings is not None:
            header["has_embeddings"], arrays["embeddings"] = True, self.embeddings
        if self._clusters:
            header["probe_count"] = self._clusters.probe_count
            arrays |= {"centroids": self._clusters.centroids, "assignments": self._clusters.assignments}
        write_bytes_atomic(path, serialize_archive("index", FORMAT_VERSION, header, arrays))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads a file that `save` wrote. Raises `InputError` if it is damaged."""
        with open_archive(read_file_bytes(path), str(path), "index", FORMAT_VERSION) as (header, arrays):
            index = cls.from_packed(header["bits"], arrays["codes"], header["ids"], header["model"])
            index.id_prefixes, index.thumbnails = header.get("id_prefixes", {}), header.get("thumbnails", {})
            index.rerank_by = header.get("rerank_by")
            if header.get("has_embeddings"):
                index._embedding_chunks = [arrays["embeddings"].reshape(len(index), -1)]
            if "probe_count" in header:
                index._restore_clusters(arrays["centroids"], header["probe_count"], arrays["assignments"])
        return index

    @classmethod
    def from_packed(cls, bits: int, packed: UInt8[np.ndarray, "..."], ids: list[Id], model: str = "") -> Self:
        """Creates an index from `np.packbits(codes, axis=1)` and `ids`, which must be unique and are not checked."""
        index, byte_count = cls(bits, model), -(-bits // 8)
        if packed.size != len(ids) * byte_count:
            raise InputError(f"Got {packed.size} bytes for {len(ids)} codes of {bits} bits.")
        index._faiss.add(index._pad_to_words(packed.reshape(-1, byte_count)))
        index._ids = ids
        return index
