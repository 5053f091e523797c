"""Short- and long-range feature extraction (SLE): the two branches of Eq. 1, on maps (B, H, W, C)."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from hos_jax import ops
from hos_jax.config import ModelConfig
from hos_jax.model import initializers
from hos_jax.model.layers import ConvChain, Dense, Layer, LayerNorm, apply_remat
from hos_jax.recipes import Equations

HEAD_COUNT = 4


class ShortRange(ConvChain):
    """The convolutional branch: 1x1 and 3x3 in turn, which is the authors' residual unit at three blocks."""

    config: ModelConfig
    equations: Equations

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shapes = tuple((x.shape[-1], 3 if index % 2 else 1, 1) for index in range(self.config.conv_blocks))
        branch = self.apply_convolutions(x, shapes)
        return x + self.apply_gate(branch) if self.equations.gated else nn.relu(x + branch)


class TransformerBlock(Layer):
    """A pre-norm block on tokens (B, N, C)."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch_size, token_count, channels = x.shape
        policy = self.execution.policy
        dense = functools.partial(Dense, self.execution, kernel_init=initializers.XAVIER_UNIFORM)
        projected = dense(3 * channels, name="qkv")(LayerNorm(self.execution, name="norm1")(x))
        query, key, value = (
            part.reshape(batch_size, token_count, HEAD_COUNT, -1).swapaxes(1, 2) for part in jnp.split(projected, 3, -1)
        )
        mixed = policy.matmul(ops.attention(query, key, (channels / HEAD_COUNT) ** -0.5, policy), value)
        x += dense(channels, name="proj")(mixed.swapaxes(1, 2).reshape(x.shape))
        hidden = dense(4 * channels, name="fc1")(LayerNorm(self.execution, name="norm2")(x))
        return x + dense(channels, name="fc2")(nn.gelu(hidden, approximate=False))


class LongRange(Layer):
    """The transformer branch, which only training uses."""

    config: ModelConfig
    equations: Equations

    @nn.compact
    def __call__(self, x: Array) -> Array:
        execution = self.execution
        tokens = LayerNorm(execution, name="input_norm")(x.reshape(len(x), -1, x.shape[-1]))
        tokens += self.cast_activations(self.param("positions", initializers.POSITIONS, tokens.shape[1:]))
        for index in range(self.config.transformer_blocks):
            tokens = apply_remat(TransformerBlock, execution)(execution, name=f"block{index}")(tokens)
        branch = tokens.reshape(x.shape)
        if self.equations.gated:
            return x + self.apply_gate(branch)
        return LayerNorm(execution, name="output_norm")(branch)
