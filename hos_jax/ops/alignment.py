"""Eq. 5 to 7: alignment of one feature map with others by graph attention."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from hos_jax.ops.arrays import InputArray, ScalarInput
from hos_jax.ops.device import FLOAT32, ComputePolicy


def attention(
    query: Float[InputArray, "*batch N C"],
    key: Float[InputArray, "*batch N C"],
    scale: ScalarInput,
    policy: ComputePolicy = FLOAT32,
) -> Float[Array, "*batch N N"]:
    """Computes the attention matrix of Eq. 5, `softmax(scale * query key^T)`.

    Args:
        query: Node features, shape `[..., N, C]`.
        key: Features of the nodes that are attended to, shape `[..., N, C]`.
        scale: Multiplier of the logits, usually `C ** -0.5`.
        policy: Precision of the matrix product. The softmax always runs in float32.

    Returns:
        Attention weights, shape `[..., N, N]`. Each row sums to 1.

    Examples:
        >>> attention(jnp.zeros((2, 3)), jnp.ones((2, 3)), scale=1.0).tolist()
        [[0.5, 0.5], [0.5, 0.5]]
    """
    logits = policy.matmul(jnp.asarray(query), jnp.asarray(key).mT, float32_output=True)
    return jax.nn.softmax(logits * scale)


def prune_attention(
    similarity: Float[InputArray, "*batch N N"], cutoff: ScalarInput, subtract: bool = True
) -> Float[Array, "*batch N N"]:
    """Zeroes weak attention weights as in Eq. 6, `relu(P - lambda * mean(P))`.

    Args:
        similarity: The result of `attention`, shape `[..., N, N]`. Its mean is `1 / N`.
        cutoff: The paper's lambda. Weights of at most `cutoff / N` become 0.
        subtract: Whether to subtract the threshold from the remaining weights. The authors' code does not.

    Returns:
        Pruned weights, shape `[..., N, N]`.

    Examples:
        >>> prune_attention(jnp.array([[0.75, 0.25], [0.5, 0.5]]), cutoff=1.0).tolist()
        [[0.25, 0.0], [0.0, 0.0]]
    """
    threshold = cutoff / similarity.shape[-1]
    return jnp.where(similarity > threshold, similarity - threshold if subtract else similarity, 0)


def align(
    query: Float[InputArray, "*batch N C"],
    keys: Sequence[Float[InputArray, "*batch N C"]],
    values: Sequence[Float[InputArray, "*batch N C"]],
    cutoff: ScalarInput,
    scale: ScalarInput,
    subtract: bool = True,
    policy: ComputePolicy = FLOAT32,
) -> Float[Array, "*batch N C"]:
    """Aggregates other feature maps onto the nodes of `query`: Eq. 7 without its residual connection.

    Args:
        query: Query projection of one feature map, shape `[..., N, C]`.
        keys: Key projection of each other feature map, each of shape `[..., N, C]`.
        values: Value projection of the same feature maps, each of shape `[..., N, C]`.
        cutoff: See `prune_attention`.
        scale: See `attention`.
        subtract: See `prune_attention`.
        policy: Precision of the matrix products.

    Returns:
        The sum over the other feature maps of their attention-weighted values, shape `[..., N, C]`.

    Examples:
        >>> nodes = jnp.eye(2)
        >>> align(nodes, keys=[nodes], values=[2 * nodes], cutoff=1.0, scale=100.0).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    aligned = [
        policy.matmul(prune_attention(attention(query, key, scale, policy), cutoff, subtract), jnp.asarray(value))
        for key, value in zip(keys, values, strict=True)
    ]
    return sum(aligned[1:], aligned[0])
