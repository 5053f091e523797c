"""Approximate Hamming search with faiss's inverted file: a query is compared with the codes of its nearest clusters."""

from typing import Any, Self

import faiss
import numpy as np
from jaxtyping import Int, UInt8

_MAX_CLUSTERS = 2048
_PARTS_PER_QUERY = 2  # faiss gives a query one thread, so it is repeated, each copy with a part of its clusters.
_TRAINING_CODES_PER_CLUSTER = 64
_CALIBRATION_QUERIES, _CALIBRATION_NEIGHBORS = 256, 10


class CodeClusters:
    """A partition of packed codes, which are identified by their index.

    Attributes:
        centroids: (clusters, bytes) The packed code of each cluster's center.
        assignments: (codes,) The cluster of each code.
        probe_count: The number of clusters that a query is compared with.
    """

    def __init__(
        self,
        centroids: UInt8[np.ndarray, "clusters bytes"],
        probe_count: int,
        codes: UInt8[np.ndarray, "codes bytes"],
        assignments: Int[np.ndarray, " codes"] | None = None,
    ) -> None:
        if centroids.shape[1:] != codes.shape[1:] or not 1 <= probe_count <= len(centroids):
            raise ValueError(f"centroids of shape {centroids.shape} do not fit probe_count={probe_count} and the codes")
        self.centroids, self.probe_count, self.assignments = centroids, probe_count, np.empty(0, np.uint16)
        self._quantizer = faiss.IndexBinaryFlat(8 * centroids.shape[1])
        self._quantizer.add(centroids)
        # faiss's type stubs omit the methods that take preassigned clusters.
        self._inverted_file: Any = faiss.IndexBinaryIVF(self._quantizer, self._quantizer.d, len(centroids))
        self.add(codes, assignments)

    @classmethod
    def fit(cls, codes: UInt8[np.ndarray, "codes bytes"], recall: float) -> Self:
        """Clusters `codes` by k-means, and selects the smallest `probe_count` that reaches `recall`."""
        cluster_count = int(np.clip(2 * len(codes) ** 0.5, 1, min(_MAX_CLUSTERS, max(len(codes) // 40, 1))))
        trainer = faiss.IndexBinaryIVF(faiss.IndexBinaryFlat(8 * codes.shape[1]), 8 * codes.shape[1], cluster_count)
        trainer.cp.max_points_per_centroid, trainer.cp.min_points_per_centroid = _TRAINING_CODES_PER_CLUSTER, 1
        rng = np.random.default_rng(0)
        trainer.train(codes[rng.permutation(len(codes))[: _TRAINING_CODES_PER_CLUSTER * cluster_count]])
        clusters = cls(trainer.quantizer.reconstruct_n(0, cluster_count), cluster_count, codes)
        clusters._calibrate(codes[rng.permutation(len(codes))[:_CALIBRATION_QUERIES]], recall)
        return clusters

    def _calibrate(self, queries: UInt8[np.ndarray, "queries bytes"], recall: float) -> None:
        """Bisects `probe_count`. The queries are stored codes, so the first result of each is itself and is skipped."""
        count = min(_CALIBRATION_NEIGHBORS + 1, len(self.assignments))
        exact_distances, _ = self.search(queries, count)
        low, high = 1, self.probe_count
        while low < high and count > 1:
            # The cost of a trial grows with probe_count, so the interval is split at its geometric mean.
            self.probe_count = min(int((low * high) ** 0.5), high - 1)
            distances, _ = self.search(queries, count)
            if np.mean(distances[:, 1:] <= exact_distances[:, -1:]) >= recall:
                high = self.probe_count
            else:
                low = max(self.probe_count + 1, int(1.05 * self.probe_count))
        self.probe_count = high

    def add(self, codes: UInt8[np.ndarray, "n bytes"], assignments: Int[np.ndarray, " n"] | None = None) -> None:
        """Appends `codes` to the clusters in `assignments`, by default to their nearest ones."""
        if assignments is None:
            assignments = self._quantizer.search(codes, 1)[1][:, 0]
        # faiss reads these buffers without checking them.
        codes, cluster_indices = np.ascontiguousarray(codes, np.uint8), np.ascontiguousarray(assignments, np.int64)
        is_valid = (cluster_indices >= 0) & (cluster_indices < len(self.centroids))
        if cluster_indices.shape != (len(codes),) or not is_valid.all():
            raise ValueError("the cluster assignments do not fit the codes")
        self._inverted_file.add_core(len(codes), faiss.swig_ptr(codes), None, faiss.swig_ptr(cluster_indices))
        self.assignments = np.concatenate([self.assignments, assignments.astype(np.uint16)])

    def search(self, queries: UInt8[np.ndarray, "n bytes"], count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (n, count) distances and indices of the nearest codes. The index is -1 beyond the last one."""
        part_size = -(-self.probe_count // _PARTS_PER_QUERY)
        centroid_distances, cluster_indices = (
            array.reshape(-1, part_size, _PARTS_PER_QUERY).swapaxes(1, 2).reshape(-1, part_size).copy()
            for array in self._quantizer.search(queries, part_size * _PARTS_PER_QUERY)
        )
        distances = np.empty((len(queries), _PARTS_PER_QUERY * count), np.int32)
        indices = np.empty(distances.shape, np.int64)
        buffers = np.repeat(queries, _PARTS_PER_QUERY, axis=0), cluster_indices, centroid_distances, distances, indices
        query_pointer, *pointers = map(faiss.swig_ptr, buffers)
        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = part_size
        self._inverted_file.search_preassigned_c(
            len(cluster_indices), query_pointer, count, *pointers, False, parameters
        )
        order = np.lexsort((indices, distances))[:, :count]
        return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)
