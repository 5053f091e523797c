"""AGW (Ye et al. 2021): a ResNet with one stem for each modality, non-local blocks, and a last stride of 1."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from hos_jax.config import ModelConfig
from hos_jax.model.backbones.interface import Backbone, FlatVariables, get_stage_number
from hos_jax.model.layers import BatchNorm, Conv, ConvChain, Dense, ExecutionConfig, Layer, apply_remat
from ish_jax.io.errors import InputError


class Architecture(NamedTuple):
    """The blocks of stages 2 to 5, which are ResNet's layer1 to layer4."""

    bottleneck: bool
    block_counts: tuple[int, ...]
    non_local_counts: tuple[int, ...]  # how many of each stage's last blocks are followed by a non-local block


class Stem(Layer):
    """Stage 1: a 7x7 convolution and a max-pool, from (B, H, W, 3) to (B, H / 4, W / 4, channels)."""

    channels: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = BatchNorm(self.execution, name="norm1")(Conv(self.execution, self.channels, 7, 2, name="conv1")(x))
        return nn.relu(self.execution.policy.max_pool(x))  # they commute, and ReLU then reads a quarter of the values


class Block(ConvChain):
    """A residual block of convolutions, each given as (features, kernel_size, stride)."""

    convolutions: tuple[tuple[int, int, int], ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        branch = self.apply_convolutions(x, self.convolutions)
        if branch.shape != x.shape:
            stride = max(stride for _, _, stride in self.convolutions)
            x = Conv(self.execution, branch.shape[-1], 1, stride, name="shortcut")(x)
            x = BatchNorm(self.execution, name="shortcut_norm")(x)
        return nn.relu(x + branch)


class NonLocal(Layer):
    """With one inner channel and no softmax, the N x N product reduces to `theta * mean(phi * g)`."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        theta, phi, g = jnp.split(Dense(self.execution, 3, name="theta_phi_g")(x).astype(jnp.float32), 3, -1)
        mixed = Dense(self.execution, x.shape[-1], name="expand")(theta * (phi * g).mean((1, 2), keepdims=True))
        return x + BatchNorm(self.execution, initial_scale=0.0, name="norm")(mixed)


class Stage(Layer):
    """One of the shared stages. `level` is 0 for stage 2."""

    architecture: Architecture
    stem_channels: int
    level: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        execution, width = self.execution, self.stem_channels * 2**self.level
        block_count = self.architecture.block_counts[self.level]
        first_non_local = block_count - self.architecture.non_local_counts[self.level]
        for index in range(block_count):
            stride = 2 if index == 0 and self.level in (1, 2) else 1
            if self.architecture.bottleneck:
                convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                convolutions = [(width, 3, stride), (width, 3, 1)]
            x = apply_remat(Block, execution)(execution, tuple(convolutions), name=f"block{index}")(x)
            if index >= first_non_local:
                x = apply_remat(NonLocal, execution)(execution, name=f"non_local{index - first_non_local}")(x)
        return x


# Substitutions that turn a variable's dotted path into torchvision's key, in order.
_TORCHVISION_RENAMES = [
    (r"^\w+_stem\.", ""),
    (r"^stage(\d)\.block", lambda match: f"layer{int(match[1]) - 1}."),
    (r"shortcut_norm", "downsample.1"),
    (r"shortcut", "downsample.0"),
    (r"\bnorm(\d)", r"bn\1"),
    (r"\.(kernel|scale)$", ".weight"),
    (r"\.mean$", ".running_mean"),
    (r"\.variance$", ".running_var"),
]


def get_torchvision_key(path: tuple[str, ...]) -> str:
    """Returns the key in a torchvision ResNet of the variable at `path`, within its collection."""
    key = ".".join(path)
    for pattern, replacement in _TORCHVISION_RENAMES:
        key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
    return key


def _load_weights(weights: Mapping[str, np.ndarray], _config: ModelConfig, variables: FlatVariables) -> FlatVariables:
    """Fills both stems and the shared stages, but not the non-local blocks, from torchvision's keys."""
    keys = {
        path: get_torchvision_key(path[1:])
        for path in variables
        if get_stage_number(path[1]) and not path[2].startswith("non_local")
    }
    if missing := [key for key in keys.values() if key not in weights]:
        raise InputError(f"it has no entry {missing[0]}")
    if unused := {key for key in weights if key.startswith("layer") and key.endswith("weight")} - set(keys.values()):
        raise InputError(f"the backbone has no parameter for {min(unused)}")
    return {
        path: weights[key].transpose(2, 3, 1, 0) if path[-1] == "kernel" else weights[key] for path, key in keys.items()
    }


def _create_backbone(name: str, architecture: Architecture, activations_per_pixel: int) -> Backbone:
    def create_stem(execution: ExecutionConfig, config: ModelConfig) -> nn.Module:
        return apply_remat(Stem, execution)(execution, config.channels)

    def create_stages(execution: ExecutionConfig, config: ModelConfig) -> list[nn.Module]:
        return [Stage(execution, architecture, config.channels, level) for level in range(4)]

    return Backbone(name, create_stem, create_stages, _load_weights, True, activations_per_pixel, 2)


# The activation counts come from XLA's memory analysis of the training step.
BACKBONES = (
    _create_backbone("resnet50", Architecture(True, (3, 4, 6, 3), (0, 2, 3, 0)), 90),
    _create_backbone("resnet18", Architecture(False, (2, 2, 2, 2), (0, 1, 1, 0)), 28),
    _create_backbone("resnet10", Architecture(False, (1, 1, 1, 1), (0, 0, 1, 0)), 28),
)
