"""Generalized-mean (GeM) pooling of a whole feature map and of horizontal stripes."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from hos_jax.ops.arrays import InputArray, ScalarInput


def gem(x: Float[InputArray, "*batch N C"], power: ScalarInput) -> Float[Array, "*batch C"]:
    """Pools nodes by their generalized mean, `mean(x ** power) ** (1 / power)`, in float32.

    `x` is clipped below at 1e-6, and divided by its maximum while the power is taken so that it cannot overflow.

    Args:
        x: Node features, shape `[..., N, C]`.
        power: The exponent. 1 gives the mean, and large values approach the maximum.

    Returns:
        Pooled features, shape `[..., C]`.

    Examples:
        >>> round(gem(jnp.array([[1.0], [7.0]]), power=2.0).item(), 3)
        5.0
    """
    x = jnp.maximum(x.astype(jnp.float32), 1e-6)
    maximum = lax.stop_gradient(x).max(-2, keepdims=True)
    return maximum[..., 0, :] * jnp.exp(jnp.log(jnp.exp(power * jnp.log(x / maximum)).mean(-2)) / power)


def offset_gem(x: Float[InputArray, "*batch N C"], power: ScalarInput) -> Float[Array, "*batch C"]:
    """Pools nodes as the authors' code does, `(mean(x ** power) + 1e-12) ** (1 / power)`, in float32.

    Args:
        x: Node features, shape `[..., N, C]`. Negative values count as 0.
        power: The exponent.

    Returns:
        Pooled features, shape `[..., C]`.
    """
    x = x.astype(jnp.float32)
    powers = jnp.where(x <= 0, 0, jnp.exp(power * jnp.log(jnp.where(x <= 0, 1, x))))
    return jnp.exp(jnp.log(powers.mean(-2) + 1e-12) / power)


def pool_stripes(
    maps: Float[InputArray, "*batch H W C"], stripes: int, power: ScalarInput, pool: Callable[..., Array] = gem
) -> Float[Array, "*batch S C"]:
    """Pools each horizontal stripe of a feature map.

    As in PyTorch's adaptive pooling, adjacent stripes overlap if `stripes` does not divide H.

    Args:
        maps: Feature maps, shape `[..., H, W, C]`.
        stripes: The stripe count S.
        power: The exponent that is passed to `pool`.
        pool: `gem` or `offset_gem`.

    Returns:
        Pooled features from top to bottom, shape `[..., S, C]`.

    Examples:
        >>> pool_stripes(jnp.ones((16, 8, 32)), stripes=6, power=3.0).shape
        (6, 32)
    """
    *batch_shape, height, _, channel_count = maps.shape
    if height % stripes == 0:
        return pool(maps.reshape(*batch_shape, stripes, -1, channel_count), power)
    pooled = []
    for index in range(stripes):
        top, bottom = index * height // stripes, math.ceil((index + 1) * height / stripes)
        pooled.append(pool(maps[..., top:bottom, :, :].reshape(*batch_shape, -1, channel_count), power))
    return jnp.stack(pooled, -2)
