"""What the network needs from a backbone."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from hos_jax.config import ModelConfig
from hos_jax.model.layers import ExecutionConfig


class TokenGrid(struct.PyTreeNode):
    """A transformer's features: a class token, then the `height` x `width` patch tokens, as (B, N, C)."""

    tokens: Array
    height: int = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)

    def replace_maps(self, maps: Array) -> Self:
        """Returns these features with `maps`, (B, H, W, C), as the patch tokens."""
        patches = maps.reshape(len(maps), -1, maps.shape[-1])
        return self.replace(tokens=jnp.concatenate([self.tokens[:, :1], patches], 1))


# What stages take and return: maps (B, H, W, C), or tokens.
type Features = Array | TokenGrid
# Arrays by their path in the variables, such as ("params", "stage2", "conv1", "kernel").
type FlatVariables = dict[tuple[str, ...], Any]


def get_maps(features: Features) -> Array:
    """Returns the features at each position, (B, H, W, C)."""
    if isinstance(features, TokenGrid):
        return features.tokens[:, 1:].reshape(len(features.tokens), features.height, features.width, -1)
    return features


def replace_maps(features: Features, maps: Array) -> Features:
    """Returns `features` with `maps`, (B, H, W, C), at its positions. A class token is kept."""
    return features.replace_maps(maps) if isinstance(features, TokenGrid) else maps


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A stem and a sequence of stages, for `model.backbone`.

    The network names the stem `stem`, or `visible_stem` and `infrared_stem`, and the others `stage2`, `stage3` and so
    on. All parameters under those names take the backbone's learning rate. Widths follow from the outputs' shapes.

    Attributes:
        name: Recorded in the run and the model.
        create_stem: Returns a module that maps normalised images (B, H, W, 3) to `Features`.
        create_stages: Returns the later stages: modules that map `Features` to `Features`.
        load_weights: Given the tensors of the file `config.weights`, the model's config and its initial variables,
            returns the variables that the file provides. None if the backbone has no pretrained weights.
        separate_stems: Whether each modality has its own stem.
        activations_per_pixel: The values that training holds for each pixel of an image pair, per `model.channels`.
            It decides `remat="auto"`.
        high_resolution_stages: How many stages after the stem have maps that outgrow a CPU's cache. Embedding takes
            those a few images at a time.
    """

    name: str
    create_stem: Callable[[ExecutionConfig, ModelConfig], nn.Module]
    create_stages: Callable[[ExecutionConfig, ModelConfig], Sequence[nn.Module]]
    load_weights: Callable[[Mapping[str, np.ndarray], ModelConfig, FlatVariables], FlatVariables] | None = None
    separate_stems: bool = False
    activations_per_pixel: float = 0.0
    high_resolution_stages: int = 0


def get_stage_number(module_name: str) -> int | None:
    """Returns the stage that a top-level module of the network is, 1 for a stem, or None outside the backbone."""
    if module_name.endswith("stem"):
        return 1
    return int(module_name.removeprefix("stage")) if module_name.startswith("stage") else None
