"""The features of the training sets, and their within-class whitening."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from ish_jax.data.sets import Sets, compute_set_means, sample_balanced, sample_points
from ish_jax.kernels.anchors import create_landmark_anchors
from ish_jax.learners.codes import (
    average_by_class,
    compute_principal_axes,
    orient_axes,
)

_MAX_POINTS = 8192
_LANDMARK_COUNT = 1024
_MAX_FULL_DIMENSION = 1024  # Up to this dimension the embedding also keeps the directions that no training point spans.
_POINT_WEIGHT = 0.3  # Single points show directions that a few training sets miss.
_SET_VARIATION_WEIGHT = 2.0  # Variation between a class's sets, such as the camera, does not average out in a set.
# A direction with the fraction f of the within-class variance is scaled by (1 + f / regularizer) ** -0.5.
REGULARIZERS = (0.005, 0.001, 0.0002, 0.05)
# An axis with the fraction f of the whitened variance is then scaled by (1 + f / cap) ** -0.5. Otherwise a few axes
# that split the classes into coarse groups would outweigh those that separate the classes of one group.
VARIANCE_CAP = 0.08
_MAX_INLIER_VALUE = 20  # Standardized points have unit total variance. A corrupt set would dominate every axis.


class Settings(NamedTuple):
    """The parameters of a projection within one feature space."""

    bits: int
    regularizer: float
    variance_cap: float


@dataclass(frozen=True)
class FeatureSpace:
    """The principal components of the training data's features, which `basis` maps centered features to."""

    landmarks: Float[np.ndarray, "landmarks d"]
    gamma_g: float
    center: Float[np.ndarray, " features"]
    basis: Float[np.ndarray, "features k"]
    points: Float[np.ndarray, "points k"]
    set_indices: Int[np.ndarray, " points"]
    sets: Float[np.ndarray, "sets k"]
    classes: Int[np.ndarray, " sets"]

    def truncate(self, count: int) -> Self:
        """Returns the space of the first `count` components."""
        return replace(self, basis=self.basis[:, :count], points=self.points[:, :count], sets=self.sets[:, :count])


class Whitening:
    """The within-class whitening and the principal axes of the sets of `space` that are in `set_mask`."""

    def __init__(self, space: FeatureSpace, set_mask: Bool[np.ndarray, " sets"]) -> None:
        point_mask = set_mask[space.set_indices]
        points, point_classes = space.points[point_mask], space.classes[space.set_indices[point_mask]]
        sets = space.sets[set_mask]
        point_scatter = _compute_within_class_covariance(points, point_classes)
        set_scatter = _compute_within_class_covariance(sets, space.classes[set_mask])
        within_variances, self._within_axes = np.linalg.eigh(point_scatter + _SET_VARIATION_WEIGHT * set_scatter)
        covariance = sets.T @ sets / len(sets) + _POINT_WEIGHT * points.T @ points / max(len(points), 1)
        total_variance = max(np.trace(point_scatter), 1e-9 * np.trace(covariance), 1e-30)
        self._within_fractions = np.maximum(within_variances, 0) / total_variance
        self._covariance = self._within_axes.T @ covariance @ self._within_axes
        self._components: dict[float, tuple[np.ndarray, np.ndarray]] = {}  # by regularizer

    def compute_axes(self, settings: Settings) -> Float[np.ndarray, "k k"]:
        """Returns the whitened principal axes as columns, by descending variance."""
        if settings.regularizer not in self._components:
            scales = (1 + self._within_fractions / settings.regularizer) ** -0.5
            variances, axes = np.linalg.eigh(scales[:, None] * self._covariance * scales)
            fractions = np.maximum(variances[::-1], 0) / max(variances.sum(), 1e-30)
            self._components[settings.regularizer] = fractions, orient_axes(self._within_axes * scales @ axes[:, ::-1])
        fractions, axes = self._components[settings.regularizer]
        return axes * (1 + fractions / settings.variance_cap) ** -0.5


def _compute_within_class_covariance(values: Float[np.ndarray, "n k"], classes: Int[np.ndarray, " n"]) -> np.ndarray:
    residuals = values - average_by_class(values, classes, classes.max(initial=0) + 1)[classes]
    return residuals.T @ residuals / max(len(values), 1)


def iterate_feature_spaces(
    sets: Sets, classes: np.ndarray, gammas: Sequence[float], component_count: int, rng: np.random.Generator
) -> Iterator[FeatureSpace]:
    """Yields the space of set means, then that of the structural kernel for each of `gammas`."""
    points, set_indices = sample_points(sets, _MAX_POINTS, rng)
    landmark_indices = sample_balanced(classes[set_indices], _LANDMARK_COUNT, rng)
    landmarks = points[landmark_indices]

    def create_space(
        landmarks: np.ndarray, gamma_g: float, basis: np.ndarray, point_features: np.ndarray, set_features: np.ndarray
    ) -> FeatureSpace:
        is_inlier = np.abs(set_features).max(1) < _MAX_INLIER_VALUE
        # Classes count equally. A dominant class would otherwise lie at the center, where its bits are random.
        class_weights = 1 / np.bincount(classes)[classes[is_inlier]]
        center = np.average(set_features[is_inlier], axis=0, weights=class_weights)
        point_components, set_components = ((features - center) @ basis for features in (point_features, set_features))
        point_components[~is_inlier[set_indices]], set_components[~is_inlier] = 0, 0
        return FeatureSpace(landmarks, gamma_g, center, basis, point_components, set_indices, set_components, classes)

    inliers = landmarks[np.abs(landmarks).max(1) < _MAX_INLIER_VALUE]
    centered = inliers - inliers.mean(0, dtype=np.float64)
    if centered.shape[1] <= _MAX_FULL_DIMENSION:
        basis = orient_axes(np.linalg.eigh(centered.T @ centered)[1][:, ::-1])
    else:
        variances, axes = compute_principal_axes(centered @ centered.T, component_count)
        basis = centered.T @ axes / np.sqrt(variances)
    yield create_space(landmarks[:0], 0.0, basis, points, compute_set_means(sets))

    for gamma_g in gammas:
        anchors = create_landmark_anchors(landmarks)
        point_kernel, set_kernel = (anchors.compare(items, gamma_g).structural for items in (points[:, None], sets))
        gram = point_kernel[landmark_indices] - point_kernel[landmark_indices].mean(0, dtype=np.float64)
        variances, axes = compute_principal_axes(gram - gram.mean(1, keepdims=True), component_count)
        yield create_space(landmarks, gamma_g, axes / np.sqrt(variances), point_kernel, set_kernel)
