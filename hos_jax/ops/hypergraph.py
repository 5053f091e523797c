"""Eq. 2 to 4, high-order structure learning: whitening, the incidence matrix and the hypergraph convolution."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from hos_jax.ops.arrays import InputArray, ScalarInput
from hos_jax.ops.device import FLOAT32, ComputePolicy


def whitening_group_size(nodes: int, channels: int) -> int:
    """Selects the `group_size` of `whiten`, so that each covariance is estimated from enough nodes.

    Args:
        nodes: The node count N.
        channels: The channel count C.

    Returns:
        The largest power of two that divides C and is at most `min(32, N / 4)`, or 1 if N is below 4.

    Examples:
        >>> whitening_group_size(nodes=128, channels=1024)
        32
    """
    return math.gcd(channels, 2 ** int(math.log2(max(1, min(32, nodes / 4)))))


def whiten(
    nodes: Float[InputArray, "*batch N C"],
    gamma: Float[InputArray, "N 1"] | float,
    beta: Float[InputArray, "N C"] | float,
    group_size: int,
) -> Float[Array, "*batch N C"]:
    """Whitens the nodes of each image as in Eq. 2, in float32.

    The covariance of C > N channels is singular, so each group of `group_size` channels is whitened separately.

    Args:
        nodes: Node features, shape `[..., N, C]`.
        gamma: The scale of each node, shape `[N, 1]`.
        beta: The bias, shape `[N, C]`.
        group_size: The channel count G of a group. See `whitening_group_size`.

    Returns:
        Whitened features, shape `[..., N, C]`. Before `gamma` and `beta`, each group has about unit covariance.

    Raises:
        ValueError: If `group_size` does not divide C.

    Examples:
        >>> nodes = 5 * jax.random.normal(jax.random.key(0), (64, 4))
        >>> whitened = whiten(nodes, gamma=1.0, beta=0.0, group_size=4)
        >>> bool(jnp.allclose(jnp.cov(whitened.T), jnp.eye(4), atol=0.01))
        True
    """
    node_count, channel_count = nodes.shape[-2:]
    if channel_count % group_size:
        raise ValueError(f"group_size={group_size} does not divide the {channel_count} channels of nodes.")
    nodes = nodes.astype(jnp.float32)
    centred = nodes - nodes.mean(-2, keepdims=True)
    groups = centred.reshape(*nodes.shape[:-1], -1, group_size).swapaxes(-2, -3)
    covariance = jnp.matmul(groups.mT, groups, precision="highest") / max(node_count - 1, 1)
    # The ridge is proportional to the mean variance, because a constant ridge under-whitens small features.
    ridge = 1e-3 * jnp.trace(covariance, axis1=-2, axis2=-1) / group_size + 1e-4
    inverse_factor = inverse_cholesky(covariance + ridge[..., None, None] * jnp.eye(group_size, dtype=jnp.float32))
    whitened = jnp.matmul(groups, inverse_factor.mT, precision="highest")
    return whitened.swapaxes(-2, -3).reshape(nodes.shape) * gamma + beta


def whiten_channels(
    nodes: Float[InputArray, "*batch N C"],
    mean: Float[InputArray, " C"],
    variance: Float[InputArray, " C"],
    gamma: Float[InputArray, " C"],
    beta: Float[InputArray, " C"],
) -> Float[Array, "*batch N C"]:
    """Computes Eq. 2 as the authors' code does: it standardizes each channel and adds the result to its input.

    Args:
        nodes: Node features, shape `[..., N, C]`.
        mean: The batch mean or running mean of each channel, shape `[C]`.
        variance: The corresponding variance, shape `[C]`.
        gamma: The scale, shape `[C]`.
        beta: The bias, shape `[C]`.

    Returns:
        Features of shape `[..., N, C]`.
    """
    return jnp.subtract(nodes, mean) * (lax.rsqrt(0.999 * variance + 0.001) * gamma) + beta + nodes


def incidence_scores(
    psi: Float[InputArray, "*batch N R"],
    metric: Float[InputArray, "*batch R"],
    omega: Float[InputArray, "*batch N M"],
) -> Float[Array, "*batch N M"]:
    """Computes Eq. 3 before its step function, `Psi diag(Lambda) Psi^T Omega`.

    It runs in float32, because rounding would move scores across the threshold that follows.

    Args:
        psi: The nodes' projection Psi into the metric space, shape `[..., N, R]`.
        metric: The diagonal of the metric Lambda, shape `[..., R]`.
        omega: The contribution Omega of each node to each hyperedge, shape `[..., N, M]`.

    Returns:
        The score of each node for each hyperedge, shape `[..., N, M]`.
    """
    psi = jnp.asarray(psi, jnp.float32)
    return FLOAT32.matmul(psi * metric[..., None, :], FLOAT32.matmul(psi.mT, jnp.asarray(omega)))


def step_incidence(scores: Float[InputArray, "*batch N M"], threshold: ScalarInput) -> Float[Array, "*batch N M"]:
    """Binarizes incidence scores by the step function of Eq. 3, with a sigmoid's straight-through gradient.

    Args:
        scores: The result of `incidence_scores`, shape `[..., N, M]`.
        threshold: The position of the step, in units of the root mean square of each image's scores.

    Returns:
        The incidence matrix, shape `[..., N, M]`: 1 where a node belongs to a hyperedge and 0 elsewhere.

    Examples:
        >>> step_incidence(jnp.array([[3.0, 1.0], [-1.0, 0.0]]), threshold=1.0).tolist()
        [[1.0, 0.0], [0.0, 0.0]]
    """
    normalized = jnp.asarray(scores) * lax.rsqrt(jnp.square(scores).mean((-2, -1), keepdims=True) + 1e-6)
    surrogate = jax.nn.sigmoid(normalized)
    return (normalized > threshold).astype(surrogate.dtype) + (surrogate - lax.stop_gradient(surrogate))


def magnitude_incidence(scores: Float[InputArray, "*batch N M"]) -> Float[Array, "*batch N M"]:
    """Computes the incidence matrix as the authors' code does, with real-valued entries.

    Args:
        scores: The result of `incidence_scores`, shape `[..., N, M]`.

    Returns:
        `abs(scores)`, set to 0 where it is below half of the image's mean. Shape `[..., N, M]`.
    """
    magnitude = jnp.abs(scores)
    return jnp.where(magnitude < magnitude.mean((-2, -1), keepdims=True) / 2, 0, magnitude)


def hypergraph_convolution(
    nodes: Float[InputArray, "*batch N C"],
    incidence: Float[InputArray, "*batch N M"],
    edge_weights: Float[InputArray, " M"],
    theta: Float[InputArray, "C O"],
    policy: ComputePolicy = FLOAT32,
) -> Float[Array, "*batch N O"]:
    """Computes Eq. 4 without its residual connection, `(I - D^-1/2 H W B^-1 H^T D^-1/2) F' Theta`.

    D and B are the degrees of the nodes and hyperedges. A node or hyperedge of degree 0 passes no message.

    Args:
        nodes: The whitened features F', shape `[..., N, C]`.
        incidence: The incidence matrix H, shape `[..., N, M]`.
        edge_weights: The positive diagonal of W, shape `[M]`.
        theta: The output projection, shape `[C, O]`.
        policy: Precision of the matrix products.

    Returns:
        Node features, shape `[..., N, O]`.

    Examples:
        One hyperedge that joins all nodes subtracts their mean:

        >>> nodes = jnp.array([[1.0], [3.0]])
        >>> hypergraph_convolution(nodes, jnp.ones((2, 1)), jnp.ones(1), jnp.eye(1)).round(3).tolist()
        [[-1.0], [1.0]]
    """
    nodes, incidence = jnp.asarray(nodes), jnp.asarray(incidence)
    normalized = incidence * _safe_rsqrt((incidence * edge_weights).sum(-1, keepdims=True))
    weighted = normalized * (edge_weights * jnp.square(_safe_rsqrt(incidence.sum(-2, keepdims=True))))
    node_count, edge_count = incidence.shape[-2:]
    if node_count < 2 * edge_count:  # selects the order of multiplication with fewer operations
        messages = policy.matmul(policy.matmul(weighted, normalized.mT), nodes)
    else:
        messages = policy.matmul(weighted, policy.matmul(normalized.mT, nodes))
    return policy.matmul(nodes - messages, jnp.asarray(theta))


def _safe_rsqrt(degree: Array) -> Array:
    return jnp.where(degree > 0, lax.rsqrt(jnp.where(degree > 0, degree, 1) + 1e-10), 0)


@jax.custom_jvp
def inverse_cholesky(matrix: Float[Array, "*batch G G"]) -> Float[Array, "*batch G G"]:
    """Inverts the lower Cholesky factor of a matrix, by Gaussian elimination on `[matrix | I]`.

    It replaces `jax.scipy.linalg`, whose batched triangular solves can deadlock inside a jitted gradient on a CPU.

    Args:
        matrix: Symmetric positive-definite matrices, shape `[..., G, G]`.

    Returns:
        The lower-triangular `T` for which `T @ matrix @ T.mT` is the identity, shape `[..., G, G]`.
    """
    size = matrix.shape[-1]
    row_index = jnp.arange(size)[:, None]

    def eliminate_column(pivot: Array | int, augmented: Array) -> Array:
        column = lax.dynamic_index_in_dim(augmented, pivot, -1)
        scale = lax.rsqrt(lax.dynamic_index_in_dim(column, pivot, -2))
        pivot_row = lax.dynamic_index_in_dim(augmented, pivot, -2) * scale
        multipliers = jnp.where(row_index > pivot, column * scale, 0)
        return jnp.where(row_index == pivot, pivot_row, augmented - multipliers * pivot_row)

    identity = jnp.broadcast_to(jnp.eye(size, dtype=matrix.dtype), matrix.shape)
    return lax.fori_loop(0, size, eliminate_column, jnp.concatenate([matrix, identity], -1))[..., size:]


@inverse_cholesky.defjvp
def _inverse_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """`dT = -tril(T dA T^T) T` with the diagonal of `tril` halved."""
    inverse = inverse_cholesky(*primals)
    size = inverse.shape[-1]
    projected = jnp.matmul(jnp.matmul(inverse, tangents[0], precision="highest"), inverse.mT, precision="highest")
    lower_mask = jnp.tri(size, dtype=inverse.dtype) - jnp.eye(size, dtype=inverse.dtype) / 2
    return inverse, -jnp.matmul(projected * lower_mask, inverse, precision="highest")
