"""The structural and statistical kernels (Eq. 1 to 3) for one pair of zero-padded sets.

No d x d matrix is formed for a set of n <= d points. With `S` made from its n x n Gram matrix,
`log(C + rho I) - log(rho) I = (S X)ᵀ (S X)`, so both kernels follow from one cross product `X Yᵀ`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# Both suit points of unit total variance, which is how SetHasher scales them.
GAMMA_G = 0.5
RHO = 1e-3

_ROWS_PER_BATCH = 512
# Accelerators would otherwise round the operands to 10 bits or fewer.
_matmul = partial(jnp.matmul, precision="highest")


class SetSummary(NamedTuple):
    """What the kernels need of one set. The last two are None when only the structural kernel is enabled."""

    points: Float[Array, "n d"]
    norms: Float[Array, " n"]  # squared
    weights: Float[Array, " n"]
    log_form: Float[Array, "k k"] | None  # S if n <= d, and the logarithm itself if n > d
    log_norm: Float[Array, ""] | None  # the squared Frobenius norm of the logarithm


def _reduce_distances(reduce: Callable[[Array], Array], x: tuple[Array, Array], y: tuple[Array, Array]) -> Array:
    """Applies `reduce` to the squared distances from each point of x to y. Both are (points, squared norms)."""
    points, norms = y

    def reduce_from_point(point_and_norm: tuple[Array, Array]) -> Array:
        point, norm = point_and_norm
        return reduce(jnp.maximum(norm + norms - 2 * _matmul(point, points.T), 0))

    if len(x[0]) <= _ROWS_PER_BATCH:
        return jax.vmap(reduce_from_point)(x)
    return jax.lax.map(reduce_from_point, x, batch_size=_ROWS_PER_BATCH)


def _compute_affinity_weights(centered: Float[Array, "n d"], mask: Float[Array, " n"]) -> Float[Array, " n"]:
    """Returns `A_p` of Eq. 1: one over the number of points within the set's mean pairwise distance."""
    count, points = mask.sum(), (centered, jnp.sum(centered**2, 1))
    # The square root would turn the rounding error in a zero distance into a shift of mu.
    rounding_error = 2e-6 * points[1]
    rows = _reduce_distances(lambda row: jnp.sum(jnp.sqrt(row) * (row > rounding_error) * mask), points, points)
    # The tolerance keeps equidistant points on one side of the threshold.
    mu = (1 + 1e-6) * jnp.sum(rows * mask) / jnp.maximum(count * (count - 1), 1)
    degrees = _reduce_distances(lambda row: jnp.sum((row <= mu**2) * mask), points, points)
    return mask / jnp.maximum(degrees, 1)


def _compute_log_covariance(centered: Float[Array, "n d"], mask: Float[Array, " n"]) -> tuple[Array, Array]:
    """Returns `log_form` and `log_norm` of the regularized sample covariance (Eq. 2)."""
    n, d = centered.shape
    degrees_of_freedom = jnp.maximum(mask.sum() - 1, 1)
    scatter = _matmul(centered, centered.T) if n <= d else _matmul(centered.T, centered)
    variances, axes = jnp.linalg.eigh(scatter / degrees_of_freedom)
    variances = jnp.maximum(variances, 1e-9 * RHO)
    logs = jnp.log1p(variances / RHO)
    if n > d:
        return _matmul(axes * logs, axes.T), jnp.sum(logs**2)
    mixing = jnp.sqrt(logs / variances / degrees_of_freedom)[:, None] * axes.T * mask
    # Rows that sum to zero center the points, so the raw cross product can be used.
    return mixing - mask * mixing.sum(1, keepdims=True) / mask.sum(), jnp.sum(logs**2)


def summarize_set(
    points: Float[Array, "n d"], size: Int[Array, ""], *, affinity: bool, statistical: bool
) -> SetSummary:
    """Summarizes the set of the first `size` points. Without `affinity`, mu is infinite: equal weights."""
    mask = (jnp.arange(len(points)) < size).astype(points.dtype)
    points *= mask[:, None]
    centered = (points - points.sum(0) / size) * mask[:, None]
    weights = _compute_affinity_weights(centered, mask) if affinity else mask
    log_form, log_norm = _compute_log_covariance(centered, mask) if statistical else (None, None)
    return SetSummary(points, jnp.sum(points**2, 1), weights / weights.sum(), log_form, log_norm)


def compute_structural_kernel(x: SetSummary, y: SetSummary, gamma_g: Float[Array, ""] | float) -> Float[Array, ""]:
    """Computes Eq. 1, the weighted mean of a Gaussian kernel over all pairs of points."""
    rows = _reduce_distances(
        lambda row: jnp.sum(jnp.exp(-gamma_g * row) * y.weights), (x.points, x.norms), (y.points, y.norms)
    )
    return jnp.sum(rows * x.weights)


def compute_squared_log_distance(x: SetSummary, y: SetSummary) -> Float[Array, ""]:
    """Computes `‖log C_x - log C_y‖²` in the Frobenius norm, the distance inside Eq. 3."""
    assert x.log_form is not None and y.log_form is not None and x.log_norm is not None and y.log_norm is not None
    (n, d), m = x.points.shape, len(y.points)
    if n <= d < m:
        return compute_squared_log_distance(y, x)
    if m > d:
        inner = jnp.sum(x.log_form * y.log_form)
    elif n > d:
        factor = _matmul(y.log_form, y.points)
        inner = jnp.sum(_matmul(factor, x.log_form) * factor)
    else:
        # The compiler shares this cross product with the structural kernel.
        inner = jnp.sum(_matmul(y.log_form, _matmul(x.log_form, _matmul(x.points, y.points.T)).T) ** 2)
    return jnp.maximum(x.log_norm + y.log_norm - 2 * inner, 0)
