"""`Gallery`: indexed images, searched exactly."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from hos_jax.inference.model import Model
from hos_jax.search.base import BaseGallery, ThresholdOption
from hos_jax.search.items import Inputs
from hos_jax.search.matching import Candidate
from hos_jax.search.results import QueryResult
from ish_jax.io.files import PathLike

# A query scans the float16 vectors directly. From this many, converting them for a matrix product is faster.
_MIN_PRODUCT_QUERIES = 8
_SHARD_SIZE = 4096  # the number of vectors that one thread scans, or that are converted, at a time
_DIMENSION_MULTIPLE = 16  # faiss scans other dimensions without SIMD, four times slower, so vectors are zero-padded


class _VectorIndex(NamedTuple):
    ids: np.ndarray  # (entries,)
    get_shards: Callable[[], Iterable[Any]]  # returns faiss indexes of the float16 vectors, in the same order


class Gallery(BaseGallery[_VectorIndex]):
    """Images of either modality.

    Args:
        model: Embeds the images. An index is bound to its fingerprint.
        path: The index file, which is created or opened. None keeps the index in memory.
        flip: Whether each embedding is averaged with that of the mirror image.
        cache_vectors: Whether the first search keeps the embeddings in memory, at 2 bytes a value. If False, each
            search reads the file, which is faster for a single search.

    Examples:
        >>> import numpy as np
        >>> import hos_jax
        >>> images = np.random.default_rng(0).integers(0, 256, (3, 128, 64), np.uint8)
        >>> with hos_jax.Gallery(hos_jax.load()) as gallery:
        ...     gallery.add({"anna": images[0], "ben": images[1], "cleo": images[2]}, modality="infrared")
        ...     (result,) = gallery.search(images[1], modality="infrared", top=1)
        AddResult(added=3, unchanged=0, unreadable=[])
        >>> result.matches[0].name
        'ben'
    """

    item_type = "images"

    def __init__(
        self, model: Model, path: PathLike | None = None, flip: bool = True, *, cache_vectors: bool = True
    ) -> None:
        self._cache_vectors = cache_vectors
        super().__init__(model, path, flip)

    def search(
        self,
        queries: Inputs,
        modality: str | None = None,
        top: int = 10,
        among: str | None = None,
        threshold: ThresholdOption = "calibrated",
    ) -> list[QueryResult]:
        """Finds the images that are most similar to each query.

        Args:
            queries: As for `add`. Images in memory need no names.
            modality: The queries' modality. Required unless a manifest or a directory name states it.
            top: The maximum number of matches in each modality of the gallery.
            among: The only modality of the gallery to search.
            threshold: The minimum similarity, a `Calibration`, "calibrated" for the model's own if it has one, or None.

        Returns:
            A result for each readable query, in order. The other queries are listed in `unreadable`.
        """
        return self._search(queries, modality, top, among, self._resolve_threshold(threshold), _rank_by_similarity)

    def _encode_items(self, embeddings: list[np.ndarray]) -> Iterable[tuple[None, np.ndarray]]:
        return [(None, frames[0]) for frames in embeddings]

    def _create_modality_index(self, ids: list[int], codes: bytes) -> _VectorIndex:
        def read_shards() -> Iterator[Any]:
            return map(self._read_shard, itertools.batched(ids, _SHARD_SIZE))

        return _VectorIndex(np.array(ids), list(read_shards()).copy if self._cache_vectors else read_shards)

    def _read_shard(self, ids: Sequence[int]) -> Any:
        import faiss

        dimension = self.model.dimension
        shard = faiss.IndexScalarQuantizer(
            dimension + -dimension % _DIMENSION_MULTIPLE, faiss.ScalarQuantizer.QT_fp16, faiss.METRIC_INNER_PRODUCT
        )
        shard.codes.resize(len(ids) * shard.code_size)
        shard.ntotal = len(ids)
        content = faiss.rev_swig_ptr(shard.codes.data(), shard.codes.size())  # a view, which saves a copy
        self._store.read_vectors_into(ids, content.view(np.float16).reshape(len(ids), -1)[:, :dimension])
        return shard


def _rank_by_similarity(index: _VectorIndex, embeddings: list[np.ndarray], count: int) -> Iterator[list[Candidate]]:
    import faiss

    # Both sides are finite, so faiss never returns the index -1.
    queries = np.concatenate(embeddings, dtype=np.float32)
    queries = np.pad(queries, ((0, 0), (0, -queries.shape[1] % _DIMENSION_MULTIPLE)))

    def scan_shard(shard: Any) -> tuple[np.ndarray, np.ndarray]:
        return shard.search(queries, min(count, shard.ntotal))

    def multiply_shard(shard: Any) -> tuple[np.ndarray, np.ndarray]:
        return faiss.knn(queries, shard.reconstruct_n(), min(count, shard.ntotal), faiss.METRIC_INNER_PRODUCT)

    heap = faiss.ResultHeap(len(queries), min(count, len(index.ids)), keep_max=True)
    # faiss scans for each query on one thread, so the shards get a thread each.
    with ThreadPoolExecutor(faiss.omp_get_max_threads(), initializer=faiss.omp_set_num_threads, initargs=(1,)) as pool:
        shards, is_scanned = index.get_shards(), len(queries) < _MIN_PRODUCT_QUERIES
        results = pool.map(scan_shard, shards) if is_scanned else map(multiply_shard, shards)
        for shard_index, (similarities, indices) in enumerate(results):
            heap.add_result(similarities, indices + shard_index * _SHARD_SIZE)
    heap.finalize()
    for ids, values in zip(index.ids[heap.I], heap.D, strict=True):
        order = np.lexsort((ids, -values))
        yield [Candidate(*pair, None) for pair in zip(ids[order].tolist(), values[order].tolist(), strict=True)]
