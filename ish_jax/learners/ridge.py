"""Kernel ridge regression onto classes, cross-validated over whole sets and calibrated into probabilities."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import log_softmax

from ish_jax.data.sets import Sets, get_set_sizes, rank_within_class, sample_balanced
from ish_jax.learners.codes import average_by_class, sum_by_class

FOLD_COUNT = 4
MAX_LOSS_RATIO = 0.97  # A slower or non-default setting must reduce the validation loss to this fraction.
_MAX_VALIDATION_SETS = 1024
_RIDGES = (0.3, 0.03, 3.0)  # The first wins ties.
_MAX_INVERSE_TEMPERATURE = 1000.0


class Calibration(NamedTuple):
    """A set of n points has the logits `inverse_temperature * n ** size_exponent * scores`."""

    loss: float
    inverse_temperature: float
    size_exponent: float


class Validation:
    """Cross-validation folds over the training sets.

    A class's only set is never held out, since nothing could predict it. If that applies to most classes, no set is
    held out: the remaining classes would select a model that predicts only them.

    Attributes:
        folds: (sets,) The fold of each training set. `FOLD_COUNT` marks a set that is always trained on.
        indices: (held_out,) The training sets that are scored. `sets`, `classes`, `sizes` and `held_out_folds` are
            theirs.
        prior: (classes,) The uniform class probabilities. A class with many sets is not likelier in a query.
    """

    def __init__(self, sets: Sets, classes: Int[np.ndarray, " sets"], rng: np.random.Generator) -> None:
        has_several_sets = np.bincount(classes) > 1
        is_eligible = has_several_sets[classes] & (has_several_sets.mean() > 0.5)
        self.folds = np.where(is_eligible, (rank_within_class(classes, rng) + classes) % FOLD_COUNT, FOLD_COUNT)
        self.indices = np.flatnonzero(is_eligible)[sample_balanced(classes[is_eligible], _MAX_VALIDATION_SETS, rng)]
        self.sets = [sets[index] for index in self.indices]
        self.classes, self.sizes = classes[self.indices], get_set_sizes(self.sets)
        self.held_out_folds = self.folds[self.indices]
        self.prior = np.full(len(has_several_sets), 1 / len(has_several_sets))
        inverse_class_sizes = 1 / np.bincount(self.classes)[self.classes]
        self._weights = inverse_class_sizes / inverse_class_sizes.sum()

    def compute_error_rate(self, scores: Float[np.ndarray, "held_out classes"]) -> float:
        """Returns the fraction of misclassified held-out sets. Every class counts equally."""
        return round(float(self._weights @ (scores.argmax(1) != self.classes)), 9)

    def calibrate(
        self, scores: Float[np.ndarray, "held_out classes"], other_exponents: Sequence[float] = ()
    ) -> Calibration:
        """Minimizes the class-balanced log loss of held-out scores, over the temperature and the size exponents.

        Platt's label smoothing keeps the temperature finite when no set is misclassified.
        """
        from scipy.optimize import minimize_scalar  # Slow to import, and encoding never needs it.

        if not len(scores):
            return Calibration(0.0, _MAX_INVERSE_TEMPERATURE, 0.0)
        smoothing = 1 / (len(scores) + 2)

        def compute_loss(log_inverse_temperature: float, logits: np.ndarray) -> float:
            log_probabilities = log_softmax(np.exp(log_inverse_temperature) * logits, axis=1)
            of_true_class = log_probabilities[np.arange(len(logits)), self.classes]
            return -self._weights @ ((1 - smoothing) * of_true_class + smoothing * log_probabilities.mean(1))

        calibrations, bounds = [], (-5, np.log(_MAX_INVERSE_TEMPERATURE))
        for exponent in (0.5, *other_exponents):
            logits = self.sizes[:, None] ** exponent * scores
            minimum = minimize_scalar(compute_loss, bounds=bounds, args=(logits,), options={"xatol": 0.02})
            calibrations.append(Calibration(minimum.fun, float(np.exp(minimum.x)), exponent))
        default, best = calibrations[0], min(calibrations)
        return best if best.loss < MAX_LOSS_RATIO * default.loss else default


def _fit_linear_discriminant(scores: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a matrix and an offset, scaled so that the scores keep their variance between classes."""
    class_count = scores.shape[1]
    means = average_by_class(scores, classes, class_count)
    covariance = np.cov((scores - means[classes]).T)
    regularizer = (1e-3 * np.trace(covariance) / class_count + 1e-9) * np.eye(class_count)
    matrix = np.linalg.solve(covariance + regularizer, means.T)
    offset = -np.sum(means.T * matrix, axis=0) / 2
    scale = means.std() / max((means @ matrix).std(), 1e-30)
    return scale * matrix, scale * offset


class RidgeRegression:
    """Ridge regression from kernel rows onto classes, solvable for any ridge with any fold left out.

    Args:
        kernel: (examples, anchors) The kernel between the training examples and the anchors.
        anchor_indices: (anchors,) The example that each anchor is.
        classes: (examples,) The class of each example.
        folds: (examples,) The fold of each example.
        validation: The held-out sets.
    """

    def __init__(
        self,
        kernel: np.ndarray,
        anchor_indices: np.ndarray,
        classes: np.ndarray,
        folds: np.ndarray,
        validation: Validation,
    ) -> None:
        self._validation, prior = validation, validation.prior
        self._kernel, self._classes, self._folds = kernel, classes, folds
        self._penalty = kernel[anchor_indices].astype(np.float64) + 1e-3 * np.eye(len(anchor_indices))

        def compute_gram_and_moment(fold: int) -> tuple[np.ndarray, np.ndarray]:
            rows = kernel[folds == fold].astype(np.float64)
            class_sums = sum_by_class(rows, classes[folds == fold], len(prior))
            return rows.T @ rows, class_sums.T - np.outer(rows.sum(0), prior)

        with ThreadPoolExecutor() as executor:
            self._grams, self._moments = zip(*executor.map(compute_gram_and_moment, range(FOLD_COUNT + 1)), strict=True)
        self._gram, self._moment = sum(self._grams), sum(self._moments)

    def solve_weights(self, ridge: float, excluded_fold: int | None = None) -> Float[np.ndarray, "anchors classes"]:
        """Returns the weights that map a kernel row to class scores, relative to the prior."""
        gram, moment = self._gram + ridge * self._penalty, self._moment
        if excluded_fold is not None:
            gram, moment = gram - self._grams[excluded_fold], moment - self._moments[excluded_fold]
        return np.linalg.solve(gram, moment)

    def score_held_out(self, kernel: np.ndarray, ridge: float, folds: np.ndarray | None = None) -> np.ndarray:
        """Returns the (n, classes) scores of an (n, anchors) kernel, each row from the weights that exclude its fold.

        The default `folds` are those of the held-out sets.
        """
        folds = self._validation.held_out_folds if folds is None else folds
        scores = np.zeros((len(kernel), len(self._validation.prior)))
        with ThreadPoolExecutor() as executor:
            for fold, weights in enumerate(executor.map(partial(self.solve_weights, ridge), range(FOLD_COUNT))):
                scores[folds == fold] = kernel[folds == fold] @ weights
        return scores

    def fit_discriminant(self, scores: np.ndarray, ridge: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Corrects the bias of the scores by linear discriminant analysis, unless that adds validation errors.

        Averaging over a large set removes noise but not bias: a hard class can score below a similar one on average.

        Args:
            scores: (held_out, classes) The scores of the held-out sets.
            ridge: The ridge that gave them.

        Returns:
            The (classes, classes) matrix and (classes,) offset of the correction, and the corrected `scores`.
        """
        validation, class_count = self._validation, len(self._validation.prior)
        identity = np.eye(class_count), np.zeros(class_count), scores
        if len(np.unique(self._classes * (FOLD_COUNT + 1) + self._folds)) < class_count * FOLD_COUNT:
            return identity  # Some class is missing from a fold, so its mean cannot be estimated.
        example_scores = self.score_held_out(self._kernel, ridge, self._folds)

        def fit_excluding(fold: int | None) -> tuple[np.ndarray, np.ndarray]:
            return _fit_linear_discriminant(example_scores[self._folds != fold], self._classes[self._folds != fold])

        corrected = np.empty_like(scores)
        for fold in range(FOLD_COUNT):
            matrix, offset = fit_excluding(fold)
            corrected[validation.held_out_folds == fold] = scores[validation.held_out_folds == fold] @ matrix + offset
        if validation.compute_error_rate(corrected) > validation.compute_error_rate(scores):
            return identity
        return *fit_excluding(None), corrected

    def select_ridge(self, kernel: Float[np.ndarray, "held_out anchors"], gamma: float) -> "Candidate":
        """Returns the candidate with the lowest validation loss. `gamma` is the parameter that gave `kernel`."""
        scores = {ridge: self.score_held_out(kernel, ridge) for ridge in _RIDGES}
        losses = {ridge: self._validation.calibrate(scores[ridge]).loss for ridge in _RIDGES}
        ridge = min(_RIDGES, key=lambda ridge: round(losses[ridge], 5))
        return Candidate(losses[ridge], gamma, ridge, scores[ridge], self)


class Candidate(NamedTuple):
    """One setting of the regression, with its validation loss and held-out scores."""

    loss: float
    gamma: float
    ridge: float
    scores: Float[np.ndarray, "held_out classes"]
    regression: RidgeRegression
