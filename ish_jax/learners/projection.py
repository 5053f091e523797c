"""Set embeddings and codes that do not depend on the training classes, as re-identification needs.

Labels cannot say where a new class will lie, but they show which variation occurs within a class. That variation is
whitened, in the space of set means or of the structural kernel, and the result is rotated into bits. The mAP of
held-out training classes selects the space, the whitening and the code length.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ish_jax.data.sets import Sets, compute_set_means
from ish_jax.kernels.anchors import Anchors, create_landmark_anchors
from ish_jax.learners.codes import create_random_rotation, find_first_near_best, fit_itq_rotation
from ish_jax.learners.encoder import Encoding, Parameters
from ish_jax.learners.feature_space import (
    REGULARIZERS,
    VARIANCE_CAP,
    FeatureSpace,
    Settings,
    Whitening,
    iterate_feature_spaces,
)
from ish_jax.learners.selection import ClassValidation

KERNEL_GAMMAS = (0.1, 0.5)
_MIN_COMPONENTS = 384  # Validation uses the leading components only, for speed.
_MIN_CLASSES_TO_SELECT = 12  # With fewer, selection does worse than the first regularizer.
_CODE_LENGTHS = (128, 256, 512)
_SCORE_TOLERANCE, _LENGTH_TOLERANCE = 0.002, 0.02


@dataclass(frozen=True)
class ProjectionEncoder(Parameters):
    """The signs of a linear function of a set's features. Queries and database sets are encoded alike.

    Attributes:
        landmarks: (landmarks, d) The features are the structural kernel with these training points. If there are
            none, the features are the set's mean.
        gamma_g: The kernel's parameter.
        center: (features,) The mean features of the training classes.
        projection: (features, k) Maps centered features to the embedding.
        rotation: (k, bits) Maps the embedding to the bits, and need not be orthogonal. In format version 1 it is part
            of `projection`.
    """

    landmarks: Float[np.ndarray, "landmarks d"]
    gamma_g: float
    center: Float[np.ndarray, " features"]
    projection: Float[np.ndarray, "features k"]
    rotation: Float[np.ndarray, "k bits"] | None = None

    @cached_property
    def _landmark_anchors(self) -> Anchors:
        return create_landmark_anchors(self.landmarks)

    def embed(self, sets: Sets) -> Float[np.ndarray, "sets k"]:
        """Returns the whitened features of standardized (n_i, d) sets."""
        if len(self.landmarks):
            features = self._landmark_anchors.compare(sets, self.gamma_g).structural
        else:
            features = compute_set_means(sets)
        return (features - self.center) @ self.projection

    def encode(self, sets: Sets, side: str) -> Encoding:
        """Encodes standardized (n_i, d) sets. The result is the same for either `side`."""
        embeddings = self.embed(sets)
        bit_values = embeddings if self.rotation is None else embeddings @ self.rotation
        return Encoding(bit_values > 0, embeddings, bit_values)


class ProjectionFit(NamedTuple):
    """A fitted encoder, the feature space and the settings that validation selected, and their held-out mAP."""

    encoder: ProjectionEncoder
    space: FeatureSpace
    settings: Settings
    held_out_map: float | None


def fit_projection(
    sets: Sets, classes: Int[np.ndarray, " sets"], bits: int | None, gammas: Sequence[float], rng: np.random.Generator
) -> ProjectionFit:
    """Fits the encoder whose codes score best on held-out classes. The first candidate wins ties.

    Args:
        sets: Standardized (n_i, d) training sets.
        classes: Their classes, numbered from 0.
        bits: The code length. None selects the shortest of `_CODE_LENGTHS` that scores almost as well as the best.
        gammas: The values of gamma_g to try besides the set means. With none, the encoder holds no training point.
        rng: The source of all samples.
    """
    seed, initial_bits = int(rng.integers(2**31)), bits or _CODE_LENGTHS[1]
    component_count = max(_MIN_COMPONENTS, 2 * initial_bits)
    has_few_classes = classes.max() + 1 < _MIN_CLASSES_TO_SELECT
    grid = [Settings(initial_bits, regularizer, VARIANCE_CAP) for regularizer in REGULARIZERS]
    if has_few_classes:  # The strongest axes are then the classes themselves, so they are not capped.
        grid = [grid[0]._replace(variance_cap=np.inf)]
    spaces = iterate_feature_spaces(sets, classes, gammas, component_count, rng)
    validations = [(space, ClassValidation(space.truncate(component_count), seed)) for space in spaces]
    candidates = [(space, validation, settings) for space, validation in validations for settings in grid]
    scores = [validation.score_codes(settings) if len(candidates) > 1 else 0 for _, validation, settings in candidates]
    space, validation, settings = candidates[find_first_near_best(scores, _SCORE_TOLERANCE)]
    if bits is None:
        grid = [settings._replace(bits=length) for length in _CODE_LENGTHS]
        settings = grid[find_first_near_best(list(map(validation.score_codes, grid)), _LENGTH_TOLERANCE)]
    held_out_map = validation.score_codes(settings, for_selection=False)

    axes = Whitening(space, np.ones(len(classes), bool)).compute_axes(settings)
    leading_axes = axes[:, : settings.bits]
    rotation = create_random_rotation(leading_axes.shape[1], settings.bits, rng)
    if has_few_classes:
        # ITQ suits a few coarse clusters, but gives a cluster's sets one code. The remaining bits tell them apart.
        itq_bits = settings.bits - settings.bits // 4
        rotation[:, :itq_bits] = fit_itq_rotation(space.sets @ leading_axes, itq_bits, rng)
    rotation = np.pad(rotation, ((0, axes.shape[1] - len(rotation)), (0, 0)))  # The embedding keeps every axis.
    encoder = ProjectionEncoder(space.landmarks, space.gamma_g, space.center, space.basis @ axes, rotation)
    return ProjectionFit(encoder, validation.space, settings, held_out_map or None)
