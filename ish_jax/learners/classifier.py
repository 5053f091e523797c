"""Class probabilities of a set, from kernel ridge regression.

The structural kernel is a mean over points, so a function of it can be trained on single points: 200 sets become
thousands of examples. Cross-validation over the training sets selects the kernel widths, the ridge and the kernel mix.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from scipy.special import softmax

from ish_jax.data.sets import Sets, get_set_sizes, sample_balanced, sample_points, unpack_sets
from ish_jax.kernels.anchors import Anchors, compute_gamma_s, compute_statistical_kernel, create_landmark_anchors
from ish_jax.learners.encoder import Parameters
from ish_jax.learners.ridge import MAX_LOSS_RATIO, Candidate, RidgeRegression, Validation

_MAX_POINTS = 16384
_LANDMARK_COUNT = 1024  # Doubled if that is fewer than four per class.
_MAX_ANCHOR_SETS = 256


@dataclass(frozen=True)
class SetClassifier(Parameters):
    """A linear function of both kernels, with a calibrated softmax."""

    landmarks: Float[np.ndarray, "landmarks d"]
    gamma_g: float
    affinity: bool
    structural_weights: Float[np.ndarray, "landmarks classes"]
    anchor_points: Float[np.ndarray, "points d"]  # Empty if the statistical kernel did not reduce the loss.
    anchor_sizes: Int[np.ndarray, " anchors"]
    gamma_s: float
    statistical_weights: Float[np.ndarray, "anchors classes"]
    prior: Float[np.ndarray, " classes"]  # The scores of a set that is far from every landmark.
    inverse_temperature: float
    size_exponent: float  # 1 if a set's points are independent samples, 0 if they are duplicates.

    @cached_property
    def _landmark_anchors(self) -> Anchors:
        return create_landmark_anchors(self.landmarks, affinity=self.affinity)

    @cached_property
    def _set_anchors(self) -> Anchors:
        return Anchors(unpack_sets(self.anchor_points, self.anchor_sizes), structural=False)

    def compute_scores(self, sets: Sets) -> Float[np.ndarray, "sets classes"]:
        """Returns the regression's output for standardized (n_i, d) sets."""
        scores = self.prior + self._landmark_anchors.compare(sets, self.gamma_g).structural @ self.structural_weights
        if len(self.anchor_sizes):
            kernel = compute_statistical_kernel(self._set_anchors.compare(sets).squared_log_distances, self.gamma_s)
            scores += kernel @ self.statistical_weights
        return scores

    def compute_probabilities(
        self, scores: Float[np.ndarray, "sets classes"], sizes: Int[np.ndarray, " sets"]
    ) -> Float[np.ndarray, "sets classes"]:
        """Returns the class probabilities of sets with these `scores` and numbers of points."""
        return softmax(self.inverse_temperature * sizes[:, None] ** self.size_exponent * scores, axis=1)


def _fit_structural(
    sets: Sets, classes: np.ndarray, validation: Validation, rng: np.random.Generator
) -> tuple[Candidate, np.ndarray, bool]:
    """Searches gamma_g in factors of 3 from 1, then tries Eq. 1's affinity weights.

    Returns:
        The best candidate, its (landmarks, d) points, and whether it uses the affinity weights.
    """
    points, set_indices = sample_points(sets, _MAX_POINTS, rng)
    landmark_count = _LANDMARK_COUNT * (2 if 4 * len(validation.prior) > _LANDMARK_COUNT else 1)
    landmark_indices = sample_balanced(classes[set_indices], landmark_count, rng)
    landmarks = points[landmark_indices]
    anchors = create_landmark_anchors(landmarks)

    def fit_candidate(gamma_g: float) -> Candidate:
        kernel = anchors.compare(points[:, None], gamma_g).structural
        regression = RidgeRegression(
            kernel, landmark_indices, classes[set_indices], validation.folds[set_indices], validation
        )
        return regression.select_ridge(anchors.compare(validation.sets, gamma_g).structural, gamma_g)

    best = fit_candidate(1.0)
    for factor in (3.0, 1 / 3):
        while 1 / 30 < best.gamma * factor < 100:
            candidate = fit_candidate(best.gamma * factor)
            if candidate.loss >= MAX_LOSS_RATIO * best.loss:
                break
            best = candidate
        if best.gamma != 1.0:
            break
    weighted_kernel = create_landmark_anchors(landmarks, affinity=True).compare(validation.sets, best.gamma).structural
    scores = best.regression.score_held_out(weighted_kernel, best.ridge)
    loss = validation.calibrate(scores).loss
    if loss < MAX_LOSS_RATIO * best.loss:
        return best._replace(loss=loss, scores=scores), landmarks, True
    return best, landmarks, False


def _fit_statistical(
    sets: Sets, classes: np.ndarray, validation: Validation, rng: np.random.Generator
) -> tuple[Candidate, list[np.ndarray]]:
    """Returns the best of three values of gamma_s, and the anchor sets."""
    anchor_indices = sample_balanced(classes, _MAX_ANCHOR_SETS, rng)
    anchor_sets = [sets[index] for index in anchor_indices]
    distances = Anchors(anchor_sets, structural=False).compare(sets).squared_log_distances
    candidates = []
    for gamma_s in compute_gamma_s(distances[anchor_indices]) * np.array([1, 0.5, 2]):
        kernel = compute_statistical_kernel(distances, gamma_s)
        regression = RidgeRegression(kernel, anchor_indices, classes, validation.folds, validation)
        candidates.append(regression.select_ridge(kernel[validation.indices], float(gamma_s)))
    return min(candidates, key=lambda candidate: round(candidate.loss, 5)), anchor_sets


def fit_classifier(
    sets: Sets, classes: Int[np.ndarray, " sets"], validation: Validation, rng: np.random.Generator
) -> tuple[SetClassifier, Float[np.ndarray, "held_out classes"]]:
    """Fits a classifier.

    Args:
        sets: Standardized (n_i, d) training sets.
        classes: Their classes, numbered from 0.
        validation: Folds over `sets`.
        rng: The source of all samples.

    Returns:
        The classifier, and the cross-validated scores of `validation.sets`.
    """
    structural, landmarks, affinity = _fit_structural(sets, classes, validation, rng)
    matrix, offset, scores = structural.regression.fit_discriminant(structural.scores, structural.ridge)
    statistical_fraction, gamma_s = 0.0, 1.0
    anchor_sets: list[np.ndarray] = []
    statistical_weights = np.empty((0, len(validation.prior)))
    # The statistical kernel makes encoding several times slower, so it is tried only if a set is misclassified.
    if validation.compute_error_rate(scores):
        statistical, statistical_anchors = _fit_statistical(sets, classes, validation, rng)
        blends = {weight: (1 - weight) * scores + weight * statistical.scores for weight in (0.25, 0.5, 0.75, 1.0)}
        loss, weight = min((validation.calibrate(blend).loss, weight) for weight, blend in blends.items())
        if loss < MAX_LOSS_RATIO**3 * validation.calibrate(scores).loss:
            statistical_fraction, scores = weight, blends[weight]
            gamma_s, anchor_sets = statistical.gamma, statistical_anchors
            statistical_weights = weight * statistical.regression.solve_weights(statistical.ridge)
    calibration = validation.calibrate(scores, other_exponents=(0.0, 1.0))
    classifier = SetClassifier(
        landmarks=landmarks,
        gamma_g=structural.gamma,
        affinity=affinity,
        structural_weights=(1 - statistical_fraction) * structural.regression.solve_weights(structural.ridge) @ matrix,
        anchor_points=np.concatenate([landmarks[:0], *anchor_sets]),
        anchor_sizes=get_set_sizes(anchor_sets),
        gamma_s=gamma_s,
        statistical_weights=statistical_weights,
        prior=validation.prior + (1 - statistical_fraction) * offset,
        inverse_temperature=calibration.inverse_temperature,
        size_exponent=calibration.size_exponent,
    )
    return classifier, scores
