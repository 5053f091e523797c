"""The methods of an experiment: the features that each takes, and its codes for one split."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ish_jax.data.sets import (
    compute_center_and_scale,
    compute_set_means,
    get_set_sizes,
    sample_balanced,
    sample_points,
    standardize_sets,
)
from ish_jax.evaluation import baselines
from ish_jax.evaluation.protocols import LabelledSets, Split
from ish_jax.kernels.anchors import Anchors, compute_gamma_s, compute_statistical_kernel, create_landmark_anchors
from ish_jax.learners.codes import sum_by_class, to_signs
from ish_jax.learners.hasher import SetHasher

_TRAINING_POINTS = 1000  # as in the paper
_KERNEL_ANCHORS = 300

HASHERS: dict[str, dict[str, Any]] = {
    "auto": {},
    "auto-unseen": {"unseen_classes": True},
    "paper": {"learner": "paper"},
    "paper-structural": {"learner": "paper", "kernels": "structural"},
    "paper-statistical": {"learner": "paper", "kernels": "statistical"},
    "paper-no-loop": {"learner": "paper", "max_iterations": 0},
}
# Each baseline's learner, and the property of `BenchmarkRunner` that computes its features.
BASELINES: dict[str, tuple[baselines.Learner, str]] = {
    "mean-itq": (baselines.fit_itq, "mean_features"),
    "mean-ridge": (baselines.fit_ridge, "mean_features"),
    "lsh": (baselines.fit_lsh, "points"),
    "itq": (baselines.fit_itq, "points"),
    "sh": (baselines.fit_spectral_hashing, "points"),
    "ssh": (baselines.fit_ssh, "points"),
    "ksh-points": (baselines.fit_ksh, "point_kernels"),
    "klsh": (baselines.fit_klsh, "set_kernels"),
    "ksh": (baselines.fit_ksh, "set_kernels"),
}


class BaselineFeatures(NamedTuple):
    """A baseline's training and test features, with one row per set or one per point."""

    train: np.ndarray
    classes: np.ndarray
    query: np.ndarray
    database: np.ndarray


class BenchmarkRunner:
    """One split, with the work that the methods and code lengths share."""

    def __init__(self, split: Split, seed: int) -> None:
        self.split, self.seed = split, seed
        parts = [split.train, split.stills or LabelledSets([], split.train.labels[:0])]
        train = [points for part in parts for points in part.sets]
        self._classes = np.unique(np.concatenate([part.labels for part in parts]), return_inverse=True)[1]
        center, scale = compute_center_and_scale(train)
        self._train, *self._test_sets = (
            standardize_sets(sets, center, scale) for sets in (train, split.query.sets, split.database.sets)
        )

    @cached_property
    def mean_features(self) -> BaselineFeatures:
        """The mean of each set."""
        train, *test_features = (compute_set_means(sets) for sets in (self._train, *self._test_sets))
        return BaselineFeatures(train, self._classes, *test_features)

    @cached_property
    def points(self) -> BaselineFeatures:
        """A sample of the training points, and all test points."""
        points, set_indices = sample_points(self._train, _TRAINING_POINTS, np.random.default_rng(self.seed))
        return BaselineFeatures(points, self._classes[set_indices], *map(np.concatenate, self._test_sets))

    @cached_property
    def point_kernels(self) -> BaselineFeatures:
        """The Gaussian kernel between `points` and a sample of them."""
        train, classes, *test_features = self.points
        anchors = create_landmark_anchors(
            train[sample_balanced(classes, _KERNEL_ANCHORS, np.random.default_rng(self.seed))]
        )
        train, *test_features = (anchors.compare(points[:, None]).structural for points in (train, *test_features))
        return BaselineFeatures(train, classes, *test_features)

    @cached_property
    def set_kernels(self) -> BaselineFeatures:
        """The statistical kernel, which is what the paper gives to KLSH and KSH."""
        indices = sample_balanced(self._classes, _KERNEL_ANCHORS, np.random.default_rng(self.seed))
        sets = [self._train[index] for index in indices]
        anchors = Anchors(sets, structural=False)
        distances = [anchors.compare(part).squared_log_distances for part in (sets, *self._test_sets)]
        train, *test_features = (
            compute_statistical_kernel(matrix, compute_gamma_s(distances[0])) for matrix in distances
        )
        return BaselineFeatures(train, self._classes[indices], *test_features)

    def fit_hasher(self, method: str, bits: int) -> SetHasher:
        """Fits a method of `HASHERS` to the training sets."""
        hasher = SetHasher(bits, seed=self.seed, **HASHERS[method])
        return hasher.fit(*self.split.train, *(self.split.stills or ()))

    def compute_baseline_codes(self, method: str, bits: int) -> list[np.ndarray]:
        """Returns the (sets, bits) query and database codes. If points are hashed, each bit is their majority."""
        fit_baseline, property_name = BASELINES[method]
        train, classes, *test_features = getattr(self, property_name)
        project = fit_baseline(train, classes, bits, np.random.default_rng(self.seed))
        codes = []
        for features, sets in zip(test_features, self._test_sets, strict=True):
            votes = to_signs(project(features))
            if len(features) != len(sets):
                votes = sum_by_class(votes, np.repeat(np.arange(len(sets)), get_set_sizes(sets)), len(sets))
            codes.append(votes > 0)
        return codes
