"""The paper's learner in float32 NumPy, with d x d logarithms or with the low-rank form.

Both put their work into large matrix products, share the sort of each hypercut between bits and rounds, and use
the project's own code refinement and outer loop, so that only the kernels and the boosting differ.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ish_jax.data.sets import compute_center_and_scale, standardize_sets
from ish_jax.kernels.anchors import compute_gamma_s, compute_statistical_kernel
from ish_jax.kernels.pairwise import GAMMA_G, RHO
from ish_jax.learners.codes import to_signs
from ish_jax.learners.hypercuts import BoostedStumps
from ish_jax.learners.paper import compute_kernel_pca_codes, run_outer_loop, split_sides

_SETS_PER_CHUNK = 32


class PackedSets(NamedTuple):
    points: np.ndarray
    weights: np.ndarray
    bounds: np.ndarray
    log_forms: np.ndarray | list[np.ndarray]
    log_norms: np.ndarray


def _pack(sets: Sequence[np.ndarray], low_rank: bool) -> PackedSets:
    weights, forms, norms = [], [], []
    for points in sets:
        centered, degrees_of_freedom = points - points.mean(0), len(points) - 1
        gram = centered @ centered.T
        distances = np.sqrt(np.maximum(gram.diagonal()[:, None] + gram.diagonal() - 2 * gram, 0))
        inverse_degrees = 1 / (distances <= distances.sum() / (len(points) * degrees_of_freedom)).sum(
            1, dtype=np.float32
        )
        weights.append(inverse_degrees / inverse_degrees.sum())
        variances, axes = np.linalg.eigh((gram if low_rank else centered.T @ centered) / degrees_of_freedom)
        variances = np.maximum(variances, 1e-12)
        logs = np.log1p(variances / RHO)
        norms.append(logs @ logs)
        if low_rank:
            forms.append(np.sqrt(logs / variances / degrees_of_freedom)[:, None] * (axes - axes.mean(0)).T)
        else:
            forms.append((axes * logs @ axes.T).ravel())
    bounds = np.cumsum([0, *map(len, sets)])
    log_forms = forms if low_rank else np.stack(forms)
    return PackedSets(np.concatenate(sets), np.concatenate(weights), bounds, log_forms, np.array(norms))


def _compare(x: PackedSets, y: PackedSets) -> np.ndarray:
    cross = x.points @ y.points.T
    gaussian = cross * (2 * GAMMA_G)
    np.exp(gaussian, out=gaussian)
    # The norms leave the exponent and join the weights, which saves two passes over the matrix.
    left, right = (side.weights * np.exp(-GAMMA_G * np.square(side.points).sum(1)) for side in (x, y))
    rows, columns = (list(map(slice, side.bounds[:-1], side.bounds[1:])) for side in (x, y))
    structural = np.add.reduceat(
        np.stack([left[part] @ gaussian[part] for part in rows]) * right, y.bounds[:-1], axis=1
    )
    if isinstance(x.log_forms, np.ndarray):
        inner = x.log_forms @ np.transpose(y.log_forms)
    else:
        for part, mixing in zip(rows, x.log_forms, strict=True):
            cross[part] = mixing @ cross[part]
        mixed = (cross[:, part] @ mixing.T for part, mixing in zip(columns, y.log_forms, strict=True))
        inner = np.add.reduceat(np.transpose([np.einsum("pq,pq->p", part, part) for part in mixed]), x.bounds[:-1])
    return np.stack([structural, np.maximum(x.log_norms[:, None] + y.log_norms - 2 * inner, 0)], axis=1)


def _boost_stumps(
    columns: np.ndarray, pairs: np.ndarray, order: np.ndarray, targets: np.ndarray, rounds: int
) -> BoostedStumps:
    cuts = np.empty((4, rounds, targets.shape[1]))
    for bit, target in enumerate(to_signs(targets).T.astype(np.float32)):
        positive, negative = target[pairs % len(target)]
        usable = (positive > 0) & (negative < 0)
        candidates, sorted_sets = pairs[:, usable], order[usable, :-1]
        weights = np.full(len(target), 1 / len(target), np.float32)
        for step in range(rounds):
            prefix_sums = (weights * target)[sorted_sets].cumsum(1)
            pair, rank = np.unravel_index(prefix_sums.argmin(), prefix_sums.shape)
            a, b = candidates[:, pair]
            values = columns[:, a] - columns[:, b]
            offset = -np.sort(values)[rank : rank + 2].mean()
            votes = to_signs(values + offset).astype(np.float32)
            error = np.clip(weights[votes != target].sum(), 1e-4, 0.5)
            weight = np.log((1 - error) / error) / 2
            weights *= np.exp(-weight * target * votes)
            weights /= weights.sum()
            cuts[:, step, bit] = a, b, offset, weight
    return BoostedStumps(cuts[0].astype(int), cuts[1].astype(int), cuts[2], cuts[3])


def fit_encoder(
    sets: Sequence[np.ndarray], labels: np.ndarray, bits: int, low_rank: bool
) -> Callable[[Sequence[np.ndarray], str], np.ndarray]:
    """Returns `encode(sets, side)`."""
    rng, (center, scale) = np.random.default_rng(0), compute_center_and_scale(sets)
    sides = split_sides(standardize_sets(sets, center, scale), np.unique(labels, return_inverse=True)[1], rng)
    packed = [_pack(list(side.sets), low_rank) for side in sides]
    q_q, q_r, r_r = (_compare(packed[i], packed[j]) for i, j in ((0, 0), (0, 1), (1, 1)))
    distances = np.block([[q_q[:, 1], q_r[:, 1]], [q_r[:, 1].T, r_r[:, 1]]])
    gamma_s = compute_gamma_s(distances)

    def concatenate_kernels(compared: np.ndarray) -> np.ndarray:
        return np.hstack([compared[:, 0], compute_statistical_kernel(compared[:, 1], gamma_s)])

    columns, pools = [concatenate_kernels(q_q), concatenate_kernels(r_r)], []
    for part, side in zip(columns, sides, strict=True):
        pairs = np.stack(np.nonzero(side.classes[:, None] != side.classes))
        pairs = np.hstack([pairs, pairs + len(part)])
        pools.append((pairs, np.argsort(part.T[pairs[0]] - part.T[pairs[1]], axis=1)))

    def train(side: int, targets: np.ndarray) -> tuple[BoostedStumps, np.ndarray]:
        stumps = _boost_stumps(columns[side], *pools[side], targets, rounds=15)
        return stumps, stumps.predict_codes(columns[side])

    initial = compute_kernel_pca_codes(compute_statistical_kernel(distances, gamma_s), np.arange(len(distances)), bits)
    stumps, _, _ = run_outer_loop(np.split(initial, [len(q_q)]), [side.classes for side in sides], train, 5, seed=0)

    def encode(inputs: Sequence[np.ndarray], side: str) -> np.ndarray:
        side_index, scaled = ("query", "database").index(side), standardize_sets(inputs, center, scale)
        chunks = (scaled[start : start + _SETS_PER_CHUNK] for start in range(0, len(inputs), _SETS_PER_CHUNK))
        return stumps[side_index].predict_codes(
            np.vstack([concatenate_kernels(_compare(_pack(c, low_rank), packed[side_index])) for c in chunks])
        )

    return encode
