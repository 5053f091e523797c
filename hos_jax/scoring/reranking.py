"""Re-ranking of L2-normalized embeddings. Neighbourhoods are sparse, so only the result has queries x gallery size."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from ish_jax.io.errors import InputError

METHODS = ("k-reciprocal", "aim")
MAX_IMAGES = 40_000
_BLOCK_SIZE = 1 << 23  # similarities in memory at a time


def check_reranking_size(query_count: int, gallery_size: int) -> None:
    """Raises InputError if there are more than `MAX_IMAGES` queries and gallery images in total."""
    image_count = query_count + gallery_size
    if image_count > MAX_IMAGES:
        raise InputError(
            f"Re-ranking {query_count:,} queries x {gallery_size:,} gallery images would compare {image_count**2:.1e} "
            f"pairs and need {4e-9 * query_count * gallery_size:.1f} GB for the result alone. "
            f"The limit is {MAX_IMAGES:,} images."
        )


def rerank(queries: np.ndarray, gallery: np.ndarray, method: str) -> np.ndarray:
    """Computes re-ranked distances with a method's default settings.

    Args:
        queries: L2-normalized embeddings, shape `[queries, D]`.
        gallery: L2-normalized embeddings, shape `[gallery, D]`.
        method: `k-reciprocal` or `aim`.

    Returns:
        Distances, shape `[queries, gallery]`.

    Raises:
        InputError: If `method` is unknown, or there are more than `MAX_IMAGES` embeddings.
    """
    if method not in METHODS:
        raise InputError(f"Unknown re-ranking method {method!r}. Choose from {', '.join(METHODS)}.")
    check_reranking_size(len(queries), len(gallery))
    return k_reciprocal(queries, gallery) if method == "k-reciprocal" else affinity_inference(queries, gallery)


def k_reciprocal(
    queries: np.ndarray, gallery: np.ndarray, k1: int = 20, k2: int = 6, original_weight: float = 0.3
) -> np.ndarray:
    """Re-ranks by k-reciprocal encoding (Zhong et al., CVPR 2017). A query's ranking depends on the other queries.

    Args:
        queries: L2-normalized embeddings, shape `[queries, D]`.
        gallery: L2-normalized embeddings, shape `[gallery, D]`.
        k1: The neighbour count of the k-reciprocal sets.
        k2: The neighbour count of the local query expansion.
        original_weight: The paper's lambda: the weight of the original distance against the Jaccard distance.

    Returns:
        Distances, shape `[queries, gallery]`.
    """
    embeddings, query_count = np.concatenate([queries, gallery]), len(queries)
    neighbours, _ = _find_nearest(embeddings, embeddings, k1 + 1)

    def find_reciprocal_neighbours(k: int) -> sparse.csr_array:
        adjacency = _create_sparse_rows(neighbours[:, : k + 1], 1, len(embeddings))
        return adjacency * adjacency.T

    # A set is expanded by the half-size set of each member, if more than two thirds of that set are members too.
    full_sets, half_sets = find_reciprocal_neighbours(k1), find_reciprocal_neighbours(round(k1 / 2))
    overlaps = ((full_sets @ half_sets.T) * full_sets).tocoo()
    overlaps.data = (3 * overlaps.data > 2 * half_sets.sum(1)[overlaps.col]).astype(np.float32)
    expanded_sets = (full_sets + overlaps.tocsr() @ half_sets).astype(bool)

    encoding_blocks, result = [], np.empty((query_count, len(gallery)), np.float32)
    for block, similarity in _iterate_similarity_blocks(embeddings, embeddings):
        distances = (1 - similarity) / np.maximum(1 - similarity.min(1, keepdims=True), 1e-12)
        result[block] = original_weight * distances[: len(result[block]), query_count:]
        encoding = expanded_sets[block].tocoo()
        encoding.data = np.exp(-distances[encoding.row, encoding.col])
        encoding_blocks.append(encoding)
    encodings = _average_neighbours(_normalize_rows(sparse.vstack(encoding_blocks, "csr"), 1), neighbours[:, :k2])

    inverted_index = encodings[query_count:].T.tocsr()
    for query_index, (start, stop) in enumerate(itertools.pairwise(encodings.indptr[: query_count + 1])):
        postings = inverted_index[encodings.indices[start:stop]]
        minima = np.minimum(postings.data, encodings.data[start:stop].repeat(np.diff(postings.indptr)))
        intersection = np.bincount(postings.indices, minima, len(gallery))
        result[query_index] += (1 - original_weight) * (1 - intersection / (2 - intersection))
    return result


def affinity_inference(queries: np.ndarray, gallery: np.ndarray, k1: int = 4, k2: int = 1) -> np.ndarray:
    """Re-ranks by the affinity inference module, AIM (Fang et al., SAAI, ICCV 2023). Queries are independent.

    It adds, to the similarity of two images, the similarity of their affinities to their nearest gallery images.

    Args:
        queries: L2-normalized embeddings, shape `[queries, D]`.
        gallery: L2-normalized embeddings, shape `[gallery, D]`.
        k1: The number of affinities that each image keeps.
        k2: The number of neighbours whose affinities are averaged for each gallery image.

    Returns:
        Distances, shape `[queries, gallery]`.
    """
    neighbours, similarities = _find_nearest(gallery, gallery, k1)
    gallery_affinities = _create_sparse_rows(neighbours, similarities, len(gallery))
    gallery_affinities = _normalize_rows(_average_neighbours(gallery_affinities, neighbours[:, :k2]), 2)
    query_affinities = _normalize_rows(_create_sparse_rows(*_find_nearest(queries, gallery, k1), len(gallery)), 2)
    result = np.empty((len(queries), len(gallery)), np.float32)
    for block, similarity in _iterate_similarity_blocks(queries, gallery):
        result[block] = 2 - similarity - (query_affinities[block] @ gallery_affinities.T).toarray()
    return result


def _iterate_similarity_blocks(queries: np.ndarray, gallery: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields consecutive slices of `queries` with their `queries[slice] @ gallery.T`."""
    row_count = max(1, _BLOCK_SIZE // len(gallery))
    for start in range(0, len(queries), row_count):
        block = slice(start, start + row_count)
        yield block, queries[block] @ gallery.T


def _find_nearest(queries: np.ndarray, gallery: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices and similarities of each query's `k` nearest gallery embeddings, nearest first."""
    k, indices, similarities = min(k, len(gallery)), [], []
    for _, similarity in _iterate_similarity_blocks(queries, gallery):
        top = np.argpartition(-similarity, k - 1)[:, :k]
        indices.append(np.take_along_axis(top, np.argsort(-np.take_along_axis(similarity, top, 1)), 1))
        similarities.append(np.take_along_axis(similarity, indices[-1], 1))
    return np.concatenate(indices), np.concatenate(similarities)


def _create_sparse_rows(columns: np.ndarray, values: np.ndarray | float, column_count: int) -> sparse.csr_array:
    """Returns the matrix whose row `i` holds `values[i]` at `columns[i]`."""
    data = np.broadcast_to(values, columns.shape).astype(np.float32).ravel()
    row_starts = np.arange(len(columns) + 1) * columns.shape[1]
    return sparse.csr_array((data, columns.flatten(), row_starts), (len(columns), column_count))


def _normalize_rows(matrix: sparse.csr_array, order: int) -> sparse.csr_array:
    return sparse.diags_array(1 / np.maximum(sparse.linalg.norm(matrix, order, axis=1), 1e-12)) @ matrix


def _average_neighbours(matrix: sparse.csr_array, neighbours: np.ndarray) -> sparse.csr_array:
    """Returns the matrix whose row `i` is the mean of the rows `neighbours[i]`."""
    return _create_sparse_rows(neighbours, 1 / neighbours.shape[1], matrix.shape[0]) @ matrix
