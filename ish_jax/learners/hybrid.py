"""The default learner, for classes that training saw and for classes that it did not.

A code quantizes two signals. The class signal is the mean of the class codewords under the classifier's
probabilities. The instance signal is the part of the set's embedding that those classes do not explain. It decides
the bits that the class signal leaves open, which orders the sets within a class. The class signal is switched off for
a set that is far from every training class, whose code is then that of `ProjectionEncoder`. If the class signal does
not improve the search for held-out sets of the training classes, the learner returns that encoder alone.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import erf

from ish_jax.data.sets import Sets, get_set_sizes, rank_within_class, sample_balanced
from ish_jax.learners.classifier import SetClassifier, fit_classifier
from ish_jax.learners.codes import (
    average_by_class,
    compute_squared_distances,
    create_random_rotation,
    find_first_near_best,
    l2_normalize,
    to_signs,
)
from ish_jax.learners.encoder import Encoding, Parameters
from ish_jax.learners.feature_space import Whitening
from ish_jax.learners.projection import ProjectionEncoder, ProjectionFit
from ish_jax.learners.ridge import Validation
from ish_jax.retrieval.metrics import compute_code_precisions

# A set of a certain class differs from its codeword in (1 - weight) / 2 of the bits. The larger weights give many sets
# one code, so they are tried only below `_MIN_DISTINCT_BITS`, where codes are too short to be distinct anyway.
_CLASS_WEIGHTS, _MIN_DISTINCT_BITS = (0.84, 0.92, 1.0), 32
# Calibrated probabilities are underconfident, which blurs similar classes even when the likeliest is always right.
_PROBABILITY_EXPONENTS = (16.0, 4.0, 1.5)
_MAP_TOLERANCE = 0.002
_MAX_ERROR_RATIO = 0.75  # The class signal is kept if it reduces the held-out 1 - mAP to this fraction.
# The gate rejects new classes if the center of all classes is this many squared radii from the median class.
_MIN_CENTER_RATIO = 8.0
_MIN_UNGATED_GAIN = 0.05  # Otherwise the class signal harms new classes, and must add this much mAP on the others.
_MIN_SETS_PER_CLASS = 10  # With fewer in the median class, the gate is estimated too poorly to reject new classes.
_MAX_CLASSES = 1000  # Validation holds out 1,024 sets, and needs two of some class.
_MAX_DATABASE_SETS = 2048
_VALIDATION_REPEATS = 3
_QUANTIZATION_STEPS = 20
_RADIUS_QUANTILE = 0.95
_MEMBERSHIP_RATIOS = (1.2, 2.0)  # Between these multiples of the squared class radius, membership falls from 1 to 0.
_CLASS_MEAN_WEIGHT = 2.0  # The length of the expected class mean in the embedding, relative to the set's own vector.
_SEPARATION_BETA = 0.3  # The inverse temperature of the soft maximum over a codeword's similarities.


class Signals(NamedTuple):
    """What the classifier and the embedder compute of some sets."""

    scores: Float[np.ndarray, "sets classes"]
    probabilities: Float[np.ndarray, "sets classes"]
    embeddings: Float[np.ndarray, "sets k"]
    sizes: Int[np.ndarray, " sets"]


@dataclass(frozen=True)
class HybridEncoder(Parameters, ABC):
    """Combines a classifier with a class-independent embedding.

    Attributes:
        classifier: Gives the probabilities of the training classes.
        embedder: Gives the embedding, and the rotation from it to bits.
        class_means: (classes, k) The mean embedding of each training class.
        codewords: (classes, bits) +1 and -1.
        class_weight: The amplitude of the class signal, at most 1.
        probability_exponent: The power that the probabilities are raised to, before they are normalized again.
    """

    classifier: SetClassifier
    embedder: ProjectionEncoder
    class_means: Float[np.ndarray, "classes k"]
    codewords: Float[np.ndarray, "classes bits"]
    class_weight: float
    probability_exponent: float

    @property
    def gamma_g(self) -> float:
        """The parameter of the structural kernel that validation selected."""
        return self.classifier.gamma_g

    @abstractmethod
    def compute_membership(self, signals: Signals) -> Float[np.ndarray, " sets"]:
        """Returns 1 for a set of a training class, falling to 0 for a set that is far from all of them."""

    def encode(self, sets: Sets, side: str) -> Encoding:
        """Encodes standardized (n_i, d) sets. The result is the same for either `side`."""
        sizes, scores, embeddings = get_set_sizes(sets), self.classifier.compute_scores(sets), self.embedder.embed(sets)
        probabilities = self.classifier.compute_probabilities(scores, sizes)
        membership = self.compute_membership(Signals(scores, probabilities, embeddings, sizes))[:, None]
        codes, bit_values = self.quantize(probabilities, embeddings, membership)
        # Both terms lie in one space, so that a set with membership 0 is still near the members of its class.
        class_signal = _CLASS_MEAN_WEIGHT * membership * probabilities @ l2_normalize(self.class_means)
        return Encoding(codes, l2_normalize(embeddings) + class_signal, bit_values)

    def quantize(
        self,
        probabilities: Float[np.ndarray, "sets classes"],
        embeddings: Float[np.ndarray, "sets k"],
        membership: Float[np.ndarray, "sets 1"],
    ) -> tuple[Bool[np.ndarray, "sets bits"], Float[np.ndarray, "sets bits"]]:
        """Rounds the class signal to bits, with the instance signal as dither. Returns the codes and the bit values.

        The dither is about uniform on (-1, 1), so the expected bit is the class signal. Each bit's threshold is then
        shifted until the distances to the codewords are those of the class signal, which leaves the rounding error in
        directions that do not affect the ranking of classes.
        """
        assert self.embedder.rotation is not None
        bits = self.codewords.shape[1]
        probabilities = probabilities ** (1 + (self.probability_exponent - 1) * membership)
        probabilities /= probabilities.sum(1, keepdims=True)
        residuals = (embeddings - membership * probabilities @ self.class_means) @ self.embedder.rotation
        dither = erf(np.sqrt(bits / 2) * l2_normalize(residuals))
        targets = self.class_weight * membership * probabilities @ self.codewords
        bit_values = targets + (1 - self.class_weight * membership) * dither
        # With many classes the codewords span most directions, so the shifts would cancel the dither.
        if 3 * len(self.codewords) > bits and self.class_weight < 0.9:
            return targets + dither > 0, bit_values
        _, singular_values, axes = np.linalg.svd(self.codewords, full_matrices=False)
        axes *= singular_values[:, None] / singular_values[0]
        values = targets + dither
        best_codes, best_errors = values > 0, np.full(len(values), np.inf)
        for step in range(_QUANTIZATION_STEPS):
            errors = (to_signs(values) - targets) @ axes.T
            squared_errors = np.square(errors).sum(1).round(9)
            is_better = squared_errors < best_errors
            best_codes[is_better], best_errors[is_better] = values[is_better] > 0, squared_errors[is_better]
            values -= 2.5 / (5 + step) * membership * errors @ axes
        return best_codes, bit_values


@dataclass(frozen=True)
class GatedHybridEncoder(HybridEncoder):
    """Takes a set for a member of a training class if its class scores resemble those of that class's held-out sets.

    Attributes:
        score_whitening: (classes, classes) Maps scores to a space in which the squared radius of a class is 1.
        score_means: (classes, classes) The mean of each class in that space.
        median_size: The size of the median held-out set. The radius is larger for smaller sets.
    """

    score_whitening: Float[np.ndarray, "classes classes"]
    score_means: Float[np.ndarray, "classes classes"]
    median_size: float

    def compute_membership(self, signals: Signals) -> Float[np.ndarray, " sets"]:
        """Returns 1 or 0 on either side of `_MEMBERSHIP_RATIOS`."""
        distances = compute_squared_distances(signals.scores @ self.score_whitening, self.score_means).min(1)
        return np.interp(distances * np.minimum(signals.sizes / self.median_size, 1), _MEMBERSHIP_RATIOS, [1, 0])


def _fit_gate(
    scores: Float[np.ndarray, "held_out classes"],
    training_means: Float[np.ndarray, "classes classes"],
    validation: Validation,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the last three fields of `GatedHybridEncoder`. A class without held-out sets has its training mean."""
    class_count, median_size = scores.shape[1], float(np.median(validation.sizes))
    counts = np.bincount(validation.classes, minlength=class_count)
    means = np.where(counts[:, None] > 1, average_by_class(scores, validation.classes, class_count), training_means)
    # The first factor corrects for a set's own part in its class mean.
    factors = (counts / np.maximum(counts - 1, 1))[validation.classes] ** 2 * np.minimum(
        validation.sizes / median_size, 1
    )
    residuals = (scores - means[validation.classes]) * np.sqrt(factors)[:, None]
    centering = np.eye(class_count) - 1 / class_count  # A constant added to every score has no meaning.
    variances, axes = np.linalg.eigh(centering @ residuals.T @ residuals @ centering)
    shrinkage = max(class_count / len(scores), 0.05) * variances.mean() + 1e-12
    whitening = centering @ axes / np.sqrt(variances + shrinkage) @ axes.T
    whitening /= np.sqrt(max(np.quantile(np.square(residuals @ whitening).sum(1), _RADIUS_QUANTILE), 1e-12))
    return whitening, means @ whitening, median_size


def _separate_codewords(values: Float[np.ndarray, "classes bits"]) -> Float[np.ndarray, "classes bits"]:
    """Starts from the signs of `values`, and flips bits while that moves a codeword away from its nearest others."""
    codewords = to_signs(values)
    # Of equally useful flips, the bit with the smallest value is flipped.
    flip_costs = 0.01 * np.abs(l2_normalize(values))
    for _ in range(min(codewords.shape[1], 64)):
        previous = codewords.copy()
        for index, codeword in enumerate(codewords):
            similarities = codewords @ codeword
            similarities[index] = -np.inf
            weights = np.exp(_SEPARATION_BETA * (similarities - similarities.max()))
            agreement = codeword * (weights @ codewords) / weights.sum() - flip_costs[index]
            # A flip reduces sum(exp(beta * similarities)) if the weighted agreement exceeds tanh(beta).
            if agreement.max() > np.tanh(_SEPARATION_BETA):
                codeword[agreement.argmax()] *= -1
        if np.array_equal(previous, codewords):
            break
    return codewords


def _select_quantization(
    encoder: GatedHybridEncoder, probabilities: np.ndarray, validation: Validation, rng: np.random.Generator
) -> tuple[GatedHybridEncoder, float]:
    """Returns the encoder with the smallest weight and the largest exponent that cost almost no mAP, and that mAP."""
    query_masks = [rank_within_class(validation.classes, rng) % 2 == 1 for _ in range(_VALIDATION_REPEATS)]
    embeddings, membership = encoder.embedder.embed(validation.sets), np.ones((len(probabilities), 1))
    is_match = validation.classes[:, None] == validation.classes

    def compute_held_out_map(candidate: HybridEncoder) -> float:
        codes, _ = candidate.quantize(probabilities, embeddings, membership)
        precisions = [
            compute_code_precisions(codes[mask], codes[~mask], is_match[mask][:, ~mask]) for mask in query_masks
        ]
        return float(np.mean(precisions))

    candidates = [
        replace(encoder, class_weight=weight, probability_exponent=exponent)
        for weight in (_CLASS_WEIGHTS if encoder.codewords.shape[1] < _MIN_DISTINCT_BITS else _CLASS_WEIGHTS[:1])
        for exponent in _PROBABILITY_EXPONENTS
    ]
    scores = list(map(compute_held_out_map, candidates))
    index = find_first_near_best(scores, _MAP_TOLERANCE)
    return candidates[index], scores[index]


def _score_embedder(fit: ProjectionFit, validation: Validation, rng: np.random.Generator) -> float:
    """Returns the mAP of the embedder's own codes, fitted without each fold, when its sets search the other folds."""
    space, bits, precisions = fit.space, fit.settings.bits, []
    for fold in np.unique(validation.held_out_folds):
        is_training = validation.folds != fold
        axes = Whitening(space, is_training).compute_axes(fit.settings)[:, :bits]
        projection = axes @ create_random_rotation(axes.shape[1], bits, rng)
        queries = validation.indices[validation.held_out_folds == fold]
        database = np.flatnonzero(is_training)[sample_balanced(space.classes[is_training], _MAX_DATABASE_SETS, rng)]
        query_codes, database_codes = (space.sets[indices] @ projection > 0 for indices in (queries, database))
        is_match = space.classes[queries, None] == space.classes[database]
        precisions += [compute_code_precisions(query_codes, database_codes, is_match)]
    return float(np.concatenate(precisions).mean())


def add_class_signal(
    fit: ProjectionFit, sets: Sets, classes: Int[np.ndarray, " sets"], rng: np.random.Generator
) -> tuple[GatedHybridEncoder | ProjectionEncoder, float | None]:
    """Adds a classifier to an embedder, if that clearly improves the search for the training classes.

    Args:
        fit: The embedder, fitted on `sets`.
        sets: Standardized (n_i, d) training sets.
        classes: Their classes, numbered from 0.
        rng: The source of all samples.

    Returns:
        The better encoder, and its mAP on held-out sets of the training classes, or None if none can be held out.
    """
    validation, embedder = Validation(sets, classes, rng), fit.encoder
    class_count = len(validation.prior)
    if class_count > _MAX_CLASSES or not len(validation.indices):
        return embedder, None
    embedder_map = _score_embedder(fit, validation, rng)
    required_map = max(1 - _MAX_ERROR_RATIO * (1 - embedder_map), embedder_map + _MAP_TOLERANCE)
    if required_map >= 1 or np.median(np.bincount(classes)) < _MIN_SETS_PER_CLASS:
        return embedder, embedder_map
    classifier, scores = fit_classifier(sets, classes, validation, rng)
    class_means = average_by_class(embedder.embed(sets), classes, class_count)
    rare_indices = np.flatnonzero(np.bincount(validation.classes, minlength=class_count)[classes] < 2)
    rare_scores = classifier.compute_scores([sets[index] for index in rare_indices])
    gate = _fit_gate(scores, average_by_class(rare_scores, classes[rare_indices], class_count), validation)
    codewords = _separate_codewords(class_means @ embedder.rotation)
    encoder = GatedHybridEncoder(classifier, embedder, class_means, codewords, _CLASS_WEIGHTS[0], 1.0, *gate)
    probabilities = classifier.compute_probabilities(scores, validation.sizes)
    encoder, hybrid_map = _select_quantization(encoder, probabilities, validation, rng)
    center_distances = compute_squared_distances(encoder.score_means.mean(0, keepdims=True), encoder.score_means)
    if np.median(center_distances) < _MIN_CENTER_RATIO:
        required_map = max(required_map, embedder_map + _MIN_UNGATED_GAIN)
    return (encoder, hybrid_map) if hybrid_map > required_map else (embedder, embedder_map)
