"""DINOv2 as a backbone: stage 1 is the patch embedding, and stage `n + 1` is block `n`."""

import functools
from collections.abc import Mapping

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from hos_jax.config import ModelConfig
from hos_jax.model import initializers
from hos_jax.model.backbones.interface import Backbone, FlatVariables, TokenGrid
from hos_jax.model.layers import ExecutionConfig, Layer, apply_remat
from hos_jax.ops.device import ComputePolicy
from ish_jax.encoders import vit
from ish_jax.io.errors import InputError


def _get_matmul(policy: ComputePolicy) -> vit.Matmul:
    return functools.partial(policy.matmul, float32_output=True)


@functools.partial(jax.jit, static_argnames=("head_count", "policy"))  # so that all blocks share one trace
def _apply_block(parameters: vit.Parameters, tokens: Array, head_count: int, policy: ComputePolicy) -> Array:
    return vit.apply_block(parameters, tokens, head_count, _get_matmul(policy))


class _TransformerLayer(Layer):
    def declare_parameters(self, shapes: Mapping[str, tuple[int, ...]]) -> vit.Parameters:
        initializer_by_suffix = {"scale": initializers.constant(1.0), "bias": initializers.constant(0.0)}
        return {
            name: self.param(name, initializer_by_suffix.get(name.rpartition("_")[2], initializers.POSITIONS), shape)
            for name, shape in shapes.items()
        }


class PatchEmbedding(_TransformerLayer):
    """Turns images (B, H, W, 3) into tokens."""

    channels: int

    @nn.compact
    def __call__(self, images: Array) -> TokenGrid:
        height, width = images.shape[1:3]
        if height % vit.PATCH_SIZE or width % vit.PATCH_SIZE:
            raise InputError(
                f"model.height and model.width are {height} and {width}; a ViT needs multiples of {vit.PATCH_SIZE}."
            )
        grid = height // vit.PATCH_SIZE, width // vit.PATCH_SIZE
        parameters = self.declare_parameters(vit.get_stem_shapes(self.channels, *grid))
        return TokenGrid(vit.embed_patches(parameters, images, _get_matmul(self.execution.policy)), *grid)


class Block(_TransformerLayer):
    """One transformer block. The last one also applies the final LayerNorm."""

    head_count: int
    is_last: bool

    @nn.compact
    def __call__(self, features: TokenGrid) -> TokenGrid:
        channels = features.tokens.shape[-1]
        parameters = self.declare_parameters(vit.get_block_shapes(channels))
        tokens = _apply_block(parameters, features.tokens, self.head_count, self.execution.policy)
        if self.is_last:
            norm = self.declare_parameters({"final_scale": (channels,), "final_bias": (channels,)})
            tokens = vit.normalize_tokens(tokens) * norm["final_scale"] + norm["final_bias"]
        return features.replace(tokens=tokens)


def _load_weights(weights: Mapping[str, np.ndarray], config: ModelConfig, _variables: FlatVariables) -> FlatVariables:
    converted = vit.convert_weights(
        weights, config.height // vit.PATCH_SIZE, config.width // vit.PATCH_SIZE, config.depth
    )
    converted["blocks"][-1] |= {f"final_{name}": value for name, value in converted["norm"].items()}
    modules = {"stem": converted["stem"]} | {f"stage{n}": block for n, block in enumerate(converted["blocks"], 2)}
    return {("params", module, name): value for module, values in modules.items() for name, value in values.items()}


def _create_backbone(name: str, head_count: int) -> Backbone:
    def create_stem(execution: ExecutionConfig, config: ModelConfig) -> nn.Module:
        return PatchEmbedding(execution, head_count * config.channels)

    def create_stages(execution: ExecutionConfig, config: ModelConfig) -> list[nn.Module]:
        block = apply_remat(Block, execution)
        return [block(execution, head_count, index == config.depth - 1) for index in range(config.depth)]

    # Two images, twelve blocks, and about 24 values for each token and channel of a block.
    activations_per_pixel = 2 * 12 * 24 * head_count / vit.PATCH_SIZE**2
    return Backbone(name, create_stem, create_stages, _load_weights, activations_per_pixel=activations_per_pixel)


BACKBONES = (_create_backbone("vit_small", 6), _create_backbone("vit_base", 12))
