"""The frozen values that describe a recipe: its equations, its config values and its schedule."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jax import Array

# Config values by dotted field name, such as {"model.height": 288}.
type FieldValues = Mapping[str, Any]


@dataclass(frozen=True)
class Equations:
    """The choices in which the paper and its authors' code differ.

    Attributes:
        gated: Whether each module adds its branch through a per-channel gate that starts at 0.
        whiten_per_image: Eq. 2 over the nodes of each image, or else over each channel of the batch.
        compute_incidence: Eq. 3, from scores (B, N, M) and `model.incidence_threshold` to an incidence (B, N, M).
        learn_edge_weights: Whether W in Eq. 4 is a parameter.
        normalize_attention: Whether Eq. 5 applies LayerNorm to its inputs and scales by 1 / sqrt(C).
        subtract_cutoff: Whether Eq. 6 subtracts the cutoff from the similarities that exceed it.
        pool: GeM pooling, from nodes (B, N, C) and a power to features (B, C).
        centre_distance: The distance in Eq. 10, from differences (P, D) to distances (P,).
        backbone_rate_prefixes: Parameter paths outside the backbone that take the backbone's learning rate.
    """

    gated: bool
    whiten_per_image: bool
    compute_incidence: Callable[[Array, float], Array]
    learn_edge_weights: bool
    normalize_attention: bool
    subtract_cutoff: bool
    pool: Callable[[Array, Array], Array]
    centre_distance: Callable[[Array], Array]
    backbone_rate_prefixes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recipe:
    """A way to train, for `with_variants(config, variants, recipe)`.

    Attributes:
        name: Recorded in the run and the model.
        equations: The forms of the equations.
        values: The config values of the full size.
        small_values: The values that the `small` variant applies after `values`.
    """

    name: str
    equations: Equations
    values: FieldValues = field(default_factory=dict, hash=False)
    small_values: FieldValues = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Phase:
    """A part of a run that starts from the previous part's weights, with a new optimizer state.

    Attributes:
        compute_rate: The fraction of the peak learning rate, from the fraction of the phase that is complete.
        length: The phase's length relative to the others.
        values: Config values that hold during this phase only.
    """

    compute_rate: Callable[[float], float]
    length: int = 1
    values: FieldValues = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Schedule:
    """A value for `optimizer.schedule`: the phases that share a run's steps."""

    name: str
    phases: tuple[Phase, ...]


def create_epoch_phase(epoch_count: int, compute_rate: Callable[[int], float], values: FieldValues) -> Phase:
    """Returns a phase of `epoch_count` epochs whose rate, `compute_rate(epoch)`, is constant within an epoch."""
    return Phase(lambda progress: compute_rate(math.floor(progress * epoch_count + 1e-9)), epoch_count, values)


def compute_cosine_rate(progress: float) -> float:
    """Returns the fraction of the peak rate: a linear warm-up over the first tenth, times a cosine decay to 0."""
    return min(1, 0.1 + 9 * progress) * (1 + math.cos(math.pi * progress)) / 2


COSINE_SCHEDULE = Schedule("cosine", (Phase(compute_cosine_rate),))
