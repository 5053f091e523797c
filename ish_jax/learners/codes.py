"""Linear algebra and quantization that the learners share."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

_CODEWORD_CANDIDATES = 4096
_ITQ_ITERATIONS = 50


def to_signs(values: np.ndarray) -> np.ndarray:
    """Returns +1.0 where `values` is positive or True, and -1.0 elsewhere."""
    return np.where(values > 0, 1.0, -1.0)


def l2_normalize(vectors: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "n k"]:
    """Scales each row to unit length. A row of zeros is unchanged."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)


def compute_squared_distances(x: Float[np.ndarray, "n k"], y: Float[np.ndarray, "m k"]) -> Float[np.ndarray, "n m"]:
    """Returns the squared Euclidean distance from each row of `x` to each row of `y`."""
    return np.maximum(np.square(x).sum(1)[:, None] + np.square(y).sum(1) - 2 * x @ y.T, 0)


def sum_by_class(values: np.ndarray, classes: Int[np.ndarray, " n"], class_count: int) -> np.ndarray:
    """Returns the (class_count, k) sums of the rows of the (n, k) `values` that belong to each class."""
    membership = csr_array((np.ones(len(classes)), (classes, np.arange(len(classes)))), (class_count, len(classes)))
    return membership @ values


def average_by_class(values: np.ndarray, classes: Int[np.ndarray, " n"], class_count: int) -> np.ndarray:
    """Returns the (class_count, k) means of the rows of each class. An absent class has zeros."""
    sizes = np.bincount(classes, minlength=class_count)
    return sum_by_class(values, classes, class_count) / np.maximum(sizes, 1)[:, None]


def orient_axes(axes: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "n k"]:
    """Sets each column's sign by a fixed reference vector. An eigenvector's sign is arbitrary; rounding can flip it."""
    return axes * to_signs(axes.T @ np.cos(np.arange(len(axes))))


def compute_principal_axes(matrix: Float[np.ndarray, "n n"], max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the largest eigenvalues (k,) and their vectors (n, k), without those below float32 rounding error."""
    values, vectors = np.linalg.eigh(matrix.astype(np.float64))
    indices = np.flatnonzero(values > max(1e-6 * values[-1], 1e-12))[::-1][:max_count]
    return values[indices], orient_axes(vectors[:, indices])


def find_first_near_best(scores: Sequence[float], tolerance: float) -> int:
    """Returns the index of the first of `scores` that is within `tolerance` of the largest."""
    return int(np.argmax(np.array(scores) >= max(scores) - tolerance))


def create_codewords(class_count: int, bits: int, rng: np.random.Generator) -> Float[np.ndarray, "classes bits"]:
    """Returns codewords of +1 and -1, each the random candidate that is farthest from the nearest earlier ones."""
    candidate_count = max(_CODEWORD_CANDIDATES, 4 * class_count)
    if 2**bits <= candidate_count:
        candidates = to_signs(rng.permutation(2**bits)[:, None] >> np.arange(bits) & 1)
    else:
        candidates = to_signs(rng.integers(2, size=(candidate_count, bits)))
    soft_max_similarity, codewords = np.full(len(candidates), -np.inf), []
    for _ in range(class_count):
        codewords.append(candidates[soft_max_similarity.argmin()])
        soft_max_similarity = np.logaddexp(soft_max_similarity, candidates @ codewords[-1]).round(9)
    return np.stack(codewords)


def find_nearest_rotation(matrix: Float[np.ndarray, "k bits"]) -> Float[np.ndarray, "k bits"]:
    """Returns the nearest matrix with orthonormal rows, or with orthonormal columns if k > bits."""
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


def create_random_rotation(dimension: int, bits: int, rng: np.random.Generator) -> Float[np.ndarray, "k bits"]:
    """Returns a uniformly random (dimension, bits) matrix with orthonormal rows or columns."""
    return find_nearest_rotation(rng.normal(size=(dimension, bits)))


def fit_itq_rotation(
    values: Float[np.ndarray, "n k"], bits: int, rng: np.random.Generator
) -> Float[np.ndarray, "k bits"]:
    """Returns the rotation of iterative quantization (Gong and Lazebnik, 2011). `bits` may exceed k."""
    rotation = create_random_rotation(values.shape[1], bits, rng)
    codes = None
    for _ in range(_ITQ_ITERATIONS):
        codes, previous_codes = to_signs(values @ rotation), codes
        if previous_codes is not None and np.array_equal(codes, previous_codes):
            break
        correlation = values.T @ codes
        # The second term keeps the directions that the data leave free, which rounding error would otherwise decide.
        rotation = find_nearest_rotation(correlation + 1e-3 * np.abs(correlation).max() * rotation)
    return rotation
