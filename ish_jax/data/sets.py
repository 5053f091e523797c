"""Lists of point sets: standardization, sampling and packing."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from ish_jax.io.errors import InputError

type Sets = Sequence[np.ndarray] | np.ndarray
SIDES = ("query", "database")
_OUTLIER_RATIO = 20  # A set is an outlier if its spread around the median is this multiple of the median set's.
_MAX_STANDARD_DEVIATIONS = 1e6  # Squares of larger values lose all precision in float32.


def compute_center_and_scale(sets: Sets) -> tuple[Float[np.ndarray, " d"], float]:
    """Returns the mean and the square root of the total variance. Sets count equally, and outliers not at all.

    Raises:
        InputError: If the variance overflows or underflows float64.
    """
    means = np.stack([points.mean(0, dtype=np.float64) for points in sets])
    with np.errstate(over="ignore"):
        variances = np.array(
            [np.square(points - mean).sum() / len(points) for points, mean in zip(sets, means, strict=True)]
        )
        spreads = variances + np.square(means - np.median(means, axis=0)).sum(1)
        # One corrupt value would otherwise scale all the other sets to a point.
        inlier_mask = spreads <= _OUTLIER_RATIO**2 * (np.median(spreads) or np.inf)
        scale = float(np.sqrt(variances[inlier_mask].mean() + means[inlier_mask].var(0).sum()))
    if not 0 < scale < np.inf:
        raise InputError("The features are too large or too small to be squared in float64. Rescale them.")
    return means[inlier_mask].mean(0), scale


def standardize_sets(sets: Sets, center: Float[np.ndarray, " d"], scale: float) -> list[np.ndarray]:
    """Returns `(points - center) / scale` of each (n_i, d) set in float32, clipped to a finite range."""
    limit = _MAX_STANDARD_DEVIATIONS
    return [np.clip((points - center) / scale, -limit, limit).astype(np.float32) for points in sets]


def get_set_sizes(sets: Sets) -> Int[np.ndarray, " sets"]:
    """Returns the number of points in each set."""
    return np.array([len(points) for points in sets], dtype=np.int64)


def compute_set_means(sets: Sets) -> Float[np.ndarray, "sets d"]:
    """Returns the mean point of each (n_i, d) set."""
    return np.stack([points.mean(0) for points in sets])


def unpack_sets(points: Float[np.ndarray, "points d"], sizes: Int[np.ndarray, " sets"]) -> list[np.ndarray]:
    """Splits concatenated points into sets of `sizes`."""
    return np.split(points, np.cumsum(sizes))[:-1]


def split_singleton_classes(sets: Sets, classes: Int[np.ndarray, " sets"]) -> tuple[list[np.ndarray], np.ndarray]:
    """Splits the only set of a class into 2 to 8 parts, so that validation can hold out a part of every class.

    Returns:
        The sets and their classes. A set of one point stays whole.
    """
    is_singleton = np.bincount(classes)[classes] == 1
    part_counts = np.where(is_singleton & (get_set_sizes(sets) > 1), np.clip(get_set_sizes(sets) // 8, 2, 8), 1)
    parts = [part for points, count in zip(sets, part_counts, strict=True) for part in np.array_split(points, count)]
    return parts, np.repeat(classes, part_counts)


def rank_within_class(classes: Int[np.ndarray, " n"], rng: np.random.Generator) -> Int[np.ndarray, " n"]:
    """Numbers the members of each class 0, 1, ... in a random order."""
    order = np.lexsort((rng.random(len(classes)), classes))
    ranks = np.empty(len(classes), np.int64)
    ranks[order] = np.arange(len(classes)) - np.searchsorted(classes[order], classes[order])
    return ranks


def sample_balanced(classes: Int[np.ndarray, " n"], max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns the sorted indices of at most `max_count` items, spread as evenly as possible over the classes."""
    return np.sort(np.argsort(rank_within_class(classes, rng) + rng.random(len(classes)))[:max_count])


def sample_points(
    sets: Sets, max_count: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, "points d"], Int[np.ndarray, " points"]]:
    """Samples at most `max_count` points, and from each set at most four times the median set size.

    Returns:
        The points, and the index of the set that each came from, in ascending order.
    """
    sizes = get_set_sizes(sets)
    set_indices = np.repeat(np.arange(len(sets)), np.minimum(sizes, int(4 * np.median(sizes))))
    set_indices = set_indices[sample_balanced(set_indices, max_count, rng)]
    counts = np.bincount(set_indices, minlength=len(sets))
    samples = [points[rng.permutation(len(points))[:count]] for points, count in zip(sets, counts, strict=True)]
    return np.concatenate(samples), set_indices
