"""Dyadic hypercuts (Eq. 4) and their boosting (Eq. 5 and 6), for all bits at once."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

_MAX_POOL_ENTRIES = 2**21  # pairs x training sets; a larger pool is sampled
_MIN_PAIRS = 512
_MIN_ERROR = 1e-4  # keeps the weight of a perfect cut finite
_MARGIN_BONUS = 1e-5  # Of cuts with equal errors, the one with the widest margin wins


class StumpPool(NamedTuple):
    """Pairs of kernel columns. The order in which a pair sorts the sets holds for every bit and round."""

    columns: Int[Array, "2 pairs"]
    anchors: Int[Array, "2 pairs"]  # the training sets that the two columns belong to
    order: Int[Array, "sets pairs"]
    thresholds: Float[Array, "sets pairs"]  # halfway to the next set
    bonuses: Float[Array, "sets pairs"]  # for the gap to the next set; -1 where there is none to cut in


class BoostedStumps(NamedTuple):
    """Bit b is `sum_t weight * sign(K[positive] - K[negative] + offset) > 0`."""

    positive: Int[np.ndarray, "rounds bits"]
    negative: Int[np.ndarray, "rounds bits"]
    offset: Float[np.ndarray, "rounds bits"]
    weight: Float[np.ndarray, "rounds bits"]

    def predict_codes(self, kernels: Float[np.ndarray, "sets columns"]) -> np.ndarray:
        """Returns the (sets, bits) booleans of the weighted vote."""
        votes = np.zeros((len(kernels), self.weight.shape[1]))
        for positive, negative, offset, weight in zip(*self, strict=True):
            votes += np.where(kernels[:, positive] - kernels[:, negative] + offset > 0, weight, -weight)
        return votes > 0


def create_pool(
    kernels: Float[np.ndarray, "sets columns"],
    anchors: Int[np.ndarray, " anchors"],
    classes: Int[np.ndarray, " sets"],
    rng: np.random.Generator,
) -> StumpPool:
    """Pairs the anchors of different classes. `kernels` holds one block of `len(anchors)` columns for each kernel."""
    pairs = np.stack(np.nonzero(classes[anchors, None] < classes[anchors]))
    columns = np.hstack([pairs + offset for offset in range(0, kernels.shape[1], len(anchors))])
    max_pairs = max(_MIN_PAIRS, _MAX_POOL_ENTRIES // len(kernels))
    if columns.shape[1] > max_pairs:
        columns = rng.choice(columns, max_pairs, replace=False, axis=1)
    values = kernels.T[columns[0]] - kernels.T[columns[1]]
    order = np.argsort(values, axis=1)
    ascending = np.take_along_axis(values, order, axis=1)
    next_values = np.append(ascending[:, 1:], ascending[:, -1:], axis=1)
    gaps, thresholds = next_values - ascending, (ascending + next_values) / 2
    # A gap as small as the kernels' rounding error is not reproducible.
    bonuses = np.where(gaps > 1e-6, _MARGIN_BONUS * gaps / (np.ptp(values, axis=1, keepdims=True) + 1e-6), -1)
    with jax.enable_x64(False):  # The codes must not depend on JAX_ENABLE_X64.
        return StumpPool(
            *map(jnp.asarray, (columns, anchors[columns % len(anchors)], order.T, thresholds.T, bonuses.T))
        )


def find_best_cuts(
    pool: StumpPool,
    targets: Float[Array, "sets bits"],
    weights: Float[Array, "sets bits"],
    used_pair_mask: Bool[Array, "pairs bits"],
) -> tuple[Int[Array, " bits"], Int[Array, " bits"], Float[Array, " bits"], Float[Array, " bits"]]:
    """Returns for each bit the pair, rank and direction of the cut of least weighted error (Eq. 5), and that error."""
    signed_weights = targets * weights
    half_total = signed_weights.sum(0) / 2
    # +1 if the first anchor is the positive one, -1 if the second is, 0 if their targets agree.
    directions = (targets[pool.anchors[0]] - targets[pool.anchors[1]]) / 2 * ~used_pair_mask

    def update_best_edge(later_edge: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        set_indices, bonus = row[0], row[1][:, None]
        weight = signed_weights.at[set_indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        # `where` skips the NaN handling of `maximum`, which doubles the cost.
        return jnp.where(later_edge > bonus, later_edge, bonus) - directions * weight, None

    # The best prefix sum, by Horner's rule from the end: a (sets, pairs, bits) cumulative sum would not fit in cache.
    rows = pool.order, pool.bonuses
    best, _ = jax.lax.scan(update_best_edge, jnp.full_like(directions, -1), rows, reverse=True, unroll=7)
    pair = (directions * half_total + best).argmax(0)
    direction = jnp.take_along_axis(directions, pair[None], axis=0)[0]
    prefix_sums = jnp.take_along_axis(signed_weights, pool.order[:, pair], axis=0).cumsum(0)
    edges = direction * (half_total - prefix_sums)
    rank = (edges + pool.bonuses[:, pair]).argmax(0)
    edge = jnp.take_along_axis(edges, rank[None], axis=0)[0]
    return pair, rank, direction, 0.5 - jnp.where(pool.bonuses[rank, pair] < 0, 0, edge)


@partial(jax.jit, static_argnames="rounds")
def _boost_stumps(pool: StumpPool, targets: Float[Array, "sets bits"], rounds: int) -> tuple[Array, ...]:
    def run_round(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        weights, used_pair_mask = state
        pair, rank, direction, error = find_best_cuts(pool, targets, weights, used_pair_mask)
        # A perfect cut leaves the weights as they are, and would be chosen in every later round.
        used_pair_mask |= (jnp.arange(len(used_pair_mask))[:, None] == pair) & (error < _MIN_ERROR)
        error = jnp.clip(error, _MIN_ERROR, 0.5)
        weight = jnp.log((1 - error) / error) / 2
        ranks = jnp.argsort(pool.order[:, pair], axis=0)
        weights *= jnp.exp(-weight * targets * jnp.where(ranks > rank, direction, -direction))
        positive, negative = jnp.where(direction > 0, pool.columns[:, pair], pool.columns[::-1, pair])
        offset = -direction * pool.thresholds[rank, pair]
        return (weights / weights.sum(0), used_pair_mask), (positive, negative, offset, weight)

    initial_state = jnp.full_like(targets, 1 / len(targets)), jnp.zeros((pool.order.shape[1], targets.shape[1]), bool)
    return jax.lax.scan(run_round, initial_state, length=rounds)[1]


def boost_stumps(pool: StumpPool, targets: np.ndarray, rounds: int) -> BoostedStumps:
    """Runs AdaBoost on (sets, bits) boolean `targets`. A bit that no cut can predict gets zero weights."""
    with jax.enable_x64(False):
        return BoostedStumps(
            *map(np.asarray, _boost_stumps(pool, np.where(targets, np.float32(1), np.float32(-1)), rounds))
        )
