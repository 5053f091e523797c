"""Batch moments, layer normalization and L2 normalization."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from hos_jax.ops.arrays import InputArray

EPSILON = 1e-5


def batch_moments(
    x: Float[InputArray, "*batch C"], axis_name: str | None = None
) -> tuple[Float[Array, " C"], Float[Array, " C"]]:
    """Computes the statistics of batch normalization, in float32.

    Args:
        x: Activations, shape `[..., C]`. All leading axes are reduced.
        axis_name: The mapped axis to reduce over as well.

    Returns:
        The mean and the biased variance of each channel, each of shape `[C]`.
    """
    samples = jnp.asarray(x, jnp.float32).reshape(-1, x.shape[-1])
    mean = samples.mean(0)
    # The derivative of the variance with respect to the mean is 0, so that gradient need not be computed.
    variance = jnp.square(samples - lax.stop_gradient(mean)).mean(0)
    if axis_name is None or lax.axis_size(axis_name) == 1:
        return mean, variance
    means, variances = lax.all_gather(jnp.stack([mean, variance]), axis_name, axis=1)
    return means.mean(0), variances.mean(0) + means.var(0)


def layer_norm(x: Float[InputArray, "*batch C"]) -> Float[Array, "*batch C"]:
    """Applies layer normalization without a scale or bias, in float32.

    Args:
        x: Activations, shape `[..., C]`.

    Returns:
        An array of the same shape with mean 0 and variance 1 along the last axis.
    """
    x = jnp.asarray(x, jnp.float32)
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + EPSILON)


def safe_sqrt(x: Float[InputArray, "*batch"]) -> Float[Array, "*batch"]:
    """Computes a square root whose value and gradient are 0 where `x <= 0`.

    Args:
        x: An array of any shape.

    Returns:
        An array of the same shape.
    """
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def l2_normalize(x: Float[InputArray, "*batch D"]) -> Float[Array, "*batch D"]:
    """Scales vectors to an L2 norm of 1. A zero vector stays zero.

    Args:
        x: Vectors, shape `[..., D]`.

    Returns:
        Unit vectors, shape `[..., D]`.
    """
    return jnp.asarray(x) * lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-12))


def normalize_parts(x: Float[InputArray, "*batch D"], norms: Float[InputArray, " S"]) -> Float[Array, "*batch D"]:
    """Scales each of S equal, consecutive parts of the vectors to its own L2 norm.

    Args:
        x: Vectors, shape `[..., D]`, where S divides D.
        norms: The parts' norms, shape `[S]`.

    Returns:
        An array of the same shape as `x`.
    """
    return (l2_normalize(x.reshape(*x.shape[:-1], len(norms), -1)) * norms[:, None]).reshape(x.shape)
