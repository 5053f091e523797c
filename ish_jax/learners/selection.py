"""Scores the settings of a projection on held-out training classes."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ish_jax.data.sets import rank_within_class, sample_balanced
from ish_jax.learners.codes import create_random_rotation
from ish_jax.learners.feature_space import FeatureSpace, Settings, Whitening
from ish_jax.retrieval.metrics import compute_code_precisions

_MAX_VALIDATION_SETS = 600
_MAX_SCORED_PAIRS = 60_000  # Small folds are scored with more random rotations, which reduces the scores' variance.
_FOLD_COUNT, _MAX_ROTATIONS = 3, 8
_POINT_QUERY_WEIGHT = 0.25  # One-point queries still separate the candidates when every set query is correct.


class _Fold(NamedTuple):
    """A search among classes that `whitening` was fitted without. The queries are whole sets, then single points."""

    whitening: Whitening
    queries: Float[np.ndarray, "queries k"]
    set_query_count: int
    database: Float[np.ndarray, "database k"]
    is_match: Bool[np.ndarray, "queries database"]


def _iterate_folds(space: FeatureSpace, rng: np.random.Generator) -> Iterator[_Fold]:
    """Yields the folds that have a query and a training class."""
    class_order = rng.permutation(space.classes.max() + 1)
    for fold in range(_FOLD_COUNT):
        held_out_classes = np.roll(class_order, -fold * len(class_order) // _FOLD_COUNT)
        held_out_classes = held_out_classes[: max(2, len(class_order) // _FOLD_COUNT)]
        indices = np.flatnonzero(np.isin(space.classes, held_out_classes[: _MAX_VALIDATION_SETS // 2]))
        indices = indices[sample_balanced(space.classes[indices], _MAX_VALIDATION_SETS, rng)]
        is_query = rank_within_class(space.classes[indices], rng) % 2 == 1
        query_indices, database_indices = indices[is_query], indices[~is_query]
        if len(held_out_classes) == len(class_order) or not len(query_indices):
            continue
        point_indices = rng.permutation(np.flatnonzero(np.isin(space.set_indices, query_indices)))
        point_indices = point_indices[: _MAX_VALIDATION_SETS // 2]
        query_classes = space.classes[np.concatenate([query_indices, space.set_indices[point_indices]])]
        yield _Fold(
            whitening=Whitening(space, ~np.isin(space.classes, held_out_classes)),
            queries=np.concatenate([space.sets[query_indices], space.points[point_indices]]),
            set_query_count=len(query_indices),
            database=space.sets[database_indices],
            is_match=query_classes[:, None] == space.classes[database_indices],
        )


class ClassValidation:
    """Cross-validation over the classes of `space`. Equal seeds give equal folds and rotations in every space."""

    def __init__(self, space: FeatureSpace, seed: int) -> None:
        self.space, self._folds = space, list(_iterate_folds(space, np.random.default_rng(seed)))

        @cache
        def get_rotation(axis_count: int, bits: int, index: int) -> np.ndarray:
            return create_random_rotation(axis_count, bits, np.random.default_rng([seed, index])).astype(np.float32)

        self._get_rotation = get_rotation

    def score_codes(self, settings: Settings, for_selection: bool = True) -> float:
        """Returns the codes' mAP on held-out classes, or 0 if there are too few classes or sets.

        A few held-out classes are much easier to separate than a real database, so `for_selection` adds one-point
        queries, and requires a match to lead by one standard deviation of the distance between unrelated codes.
        """
        margin, scores = round(settings.bits**0.5 / 2) if for_selection else 0, []
        for fold in self._folds:
            is_match = fold.is_match if for_selection else fold.is_match[: fold.set_query_count]
            axes = fold.whitening.compute_axes(settings)[:, : settings.bits]
            queries, database = (
                (features @ axes).astype(np.float32) for features in (fold.queries[: len(is_match)], fold.database)
            )
            rotation_count = int(np.clip(_MAX_SCORED_PAIRS // is_match.size, 2, _MAX_ROTATIONS))
            rotations = (self._get_rotation(axes.shape[1], settings.bits, index) for index in range(rotation_count))
            precisions = [
                compute_code_precisions(queries @ rotation > 0, database @ rotation > 0, is_match, margin)
                for rotation in rotations
            ]
            counts = fold.set_query_count, len(is_match) - fold.set_query_count
            weights = np.repeat([1 / counts[0], _POINT_QUERY_WEIGHT / max(counts[1], 1)], counts)
            scores.append(np.average(np.mean(precisions, axis=0), weights=weights))
        return float(np.mean(scores or [0]))
