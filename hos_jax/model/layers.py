"""Basic layers, which follow PyTorch's conventions and compute through a `ComputePolicy`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.nn.initializers import Initializer

from hos_jax.model import initializers
from hos_jax.ops.device import FLOAT32, ComputePolicy
from hos_jax.ops.normalization import EPSILON, batch_moments, layer_norm

BATCH_STATS = "statistics"  # the collection's name on disk


@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    """How a network runs. No field changes which parameters it has.

    Attributes:
        train: Whether BatchNorm uses the batch's statistics, and the heads return logits.
        policy: The precision and device forms of products and convolutions.
        axis_name: The mapped axis that batch statistics are taken over, if any.
        remat: Whether the backward pass recomputes activations.
    """

    train: bool = False
    policy: ComputePolicy = FLOAT32
    axis_name: str | None = None
    remat: bool = False


class Layer(nn.Module):
    """A module with an `ExecutionConfig`."""

    execution: ExecutionConfig

    def param(self, name: str, init_fn: Callable[..., Any], *init_args: Any, **init_kwargs: Any) -> Any:
        """Returns a parameter as Flax does. Flax checks its shape by tracing `init_fn`, which doubles tracing time."""
        value: Any = self.get_variable("params", name)
        if isinstance(value, Array) and init_args == (value.shape,):
            return value
        return super().param(name, init_fn, *init_args, **init_kwargs)

    def cast_activations(self, x: Array) -> Array:
        """Returns `x` in the dtype that the policy keeps feature maps in."""
        return x.astype(self.execution.policy.activation_dtype)

    def add_bias(self, x: Array) -> Array:
        """Returns `x` plus the layer's per-channel `bias` parameter."""
        return x + self.cast_activations(self.param("bias", initializers.constant(0.0), x.shape[-1:]))

    def apply_gate(self, branch: Array) -> Array:
        """Returns `branch` times a per-channel gate. It starts at 0, which preserves pretrained features."""
        return self.cast_activations(self.param("gate", initializers.constant(0.0), branch.shape[-1:]) * branch)

    def compute_moments(self, x: Array, unbiased: bool = True) -> tuple[Array, Array]:
        """Returns each channel's mean and variance: the batch's in training, and their running averages otherwise."""
        mean = self.variable(BATCH_STATS, "mean", jnp.zeros, x.shape[-1:], jnp.float32)
        variance = self.variable(BATCH_STATS, "variance", jnp.ones, x.shape[-1:], jnp.float32)
        if not self.execution.train or self.is_initializing():
            return mean.value, variance.value
        axis_name = self.execution.axis_name
        batch_mean, batch_variance = batch_moments(x, axis_name)
        count = math.prod(x.shape[:-1]) * (lax.axis_size(axis_name) if axis_name else 1)
        mean.value += 0.1 * (batch_mean - mean.value)
        variance.value += 0.1 * (batch_variance * (count / max(count - unbiased, 1)) - variance.value)
        return batch_mean, batch_variance


class Dense(Layer):
    """A linear map of the last axis, which is also a 1x1 convolution."""

    features: int
    use_bias: bool = True
    kernel_init: Initializer = initializers.PYTORCH
    float32_output: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        y = self.execution.policy.matmul(x, kernel, self.float32_output)
        return self.add_bias(y) if self.use_bias else y


class Conv(Layer):
    """A square convolution of (B, H, W, C) maps, padded by `kernel_size // 2` on every side."""

    features: int
    kernel_size: int
    stride: int = 1
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        policy, size = self.execution.policy, self.kernel_size
        kernel = self.param("kernel", initializers.PYTORCH, (size, size, x.shape[-1], self.features))
        if size == 1:
            y = policy.matmul(x[:, :: self.stride, :: self.stride], kernel[0, 0])
        else:
            y = policy.convolve(x, self._prepare_kernel(kernel, x), size, self.stride)
        return self.add_bias(y) if self.use_bias else y

    def _prepare_kernel(self, kernel: Array, x: Array) -> Array:
        """Embedding keeps prepared kernels in the collection `prepared`; training prepares them at each step."""
        if self.has_variable("prepared", "kernel"):
            return self.get_variable("prepared", "kernel")
        prepared = self.execution.policy.prepare_kernel(kernel, x, self.stride)
        if self.is_mutable_collection("prepared") and self.execution.policy.uses_transform(kernel, self.stride):
            self.put_variable("prepared", "kernel", prepared)
        return prepared


class BatchNorm(Layer):
    """Batch normalization of the last axis, over all devices."""

    initial_scale: float = 1.0
    frozen_bias: bool = False
    track_running_stats: bool = True  # False for layers that only training uses

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", initializers.constant(self.initial_scale), x.shape[-1:])
        if self.frozen_bias:
            bias = self.variable(BATCH_STATS, "bias", jnp.zeros, x.shape[-1:], jnp.float32).value
        else:
            bias = self.param("bias", initializers.constant(0.0), x.shape[-1:])
        if self.track_running_stats:
            mean, variance = self.compute_moments(x)
        else:
            mean, variance = batch_moments(x, self.execution.axis_name)
        return ((x - mean) * (scale * lax.rsqrt(variance + EPSILON)) + bias).astype(x.dtype)


class LayerNorm(Layer):
    """Layer normalization of the last axis."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", initializers.constant(1.0), x.shape[-1:])
        bias = self.param("bias", initializers.constant(0.0), x.shape[-1:])
        return self.cast_activations(layer_norm(x) * scale + bias)


class ConvChain(Layer):
    """A base for layers that hold several convolutions in sequence."""

    def apply_convolutions(self, x: Array, shapes: tuple[tuple[int, int, int], ...]) -> Array:
        """Applies a convolution and BatchNorm for each (features, kernel_size, stride), with ReLU between them."""
        for number, shape in enumerate(shapes, 1):
            x = Conv(self.execution, *shape, name=f"conv{number}")(nn.relu(x) if number > 1 else x)
            x = BatchNorm(self.execution, name=f"norm{number}")(x)
        return x


def apply_remat(layer: type[Layer], execution: ExecutionConfig) -> Any:
    """Returns the class `layer`, wrapped to recompute its activations in the backward pass if `execution.remat`."""
    return nn.remat(layer) if execution.remat else layer
