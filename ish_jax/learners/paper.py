"""The paper's learner: Algorithm 1, which boosts hypercuts for the query side and for the database side."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ish_jax.data.sets import SIDES, Sets, get_set_sizes, rank_within_class, sample_balanced, unpack_sets
from ish_jax.kernels.anchors import Anchors, KernelMatrices, compute_gamma_s, compute_statistical_kernel
from ish_jax.learners.codes import compute_principal_axes, sum_by_class, to_signs
from ish_jax.learners.encoder import Encoding, Parameters
from ish_jax.learners.hypercuts import BoostedStumps, boost_stumps, create_pool

_MAX_ANCHORS_PER_SIDE = 128


class Side(NamedTuple):
    """The q or the r part of the training data."""

    sets: Sets
    classes: Int[np.ndarray, " sets"]


def _concatenate_kernels(matrices_by_kernel: KernelMatrices, gamma_s: float) -> Float[np.ndarray, "sets columns"]:
    return np.hstack(
        [matrices_by_kernel.structural, compute_statistical_kernel(matrices_by_kernel.squared_log_distances, gamma_s)]
    )


@dataclass(frozen=True)
class BoostedEncoder(Parameters):
    """The `BoostedStumps` of both sides. Their columns index the structural kernel, then the statistical kernel."""

    anchor_points: Float[np.ndarray, "points d"]
    anchor_sizes: Int[np.ndarray, " anchors"]
    anchor_sides: Int[np.ndarray, " anchors"]
    structural: bool
    statistical: bool
    gamma_s: float
    positive: Int[np.ndarray, "2 rounds bits"]
    negative: Int[np.ndarray, "2 rounds bits"]
    offset: Float[np.ndarray, "2 rounds bits"]
    weight: Float[np.ndarray, "2 rounds bits"]
    iterations: int
    converged: bool

    @cached_property
    def _anchors(self) -> list[Anchors]:
        sets = unpack_sets(self.anchor_points, self.anchor_sizes)
        by_side = (list(compress(sets, self.anchor_sides == side)) for side in range(2))
        return [Anchors(side_sets, structural=self.structural, statistical=self.statistical) for side_sets in by_side]

    def encode(self, sets: Sets, side: str) -> Encoding:
        """Returns the codes of standardized (n_i, d) sets from the stumps of `side`."""
        side_index = SIDES.index(side)
        stumps = BoostedStumps(
            self.positive[side_index], self.negative[side_index], self.offset[side_index], self.weight[side_index]
        )
        kernels = _concatenate_kernels(self._anchors[side_index].compare(sets), self.gamma_s)
        return Encoding(stumps.predict_codes(kernels))


def compute_kernel_pca_codes(
    kernel: Float[np.ndarray, "sets anchors"], anchors: Int[np.ndarray, " anchors"], bits: int
) -> Bool[np.ndarray, "sets bits"]:
    """Runs steps 1 to 3 of Algorithm 1. Bits beyond the kernel's rank are constant; `refine_codes` replaces them."""
    centered = kernel - kernel[anchors].mean(0, dtype=np.float64)
    centered -= centered.mean(1, keepdims=True)
    _, axes = compute_principal_axes(centered[anchors], bits)
    return np.pad(centered @ axes > 0, ((0, 0), (0, bits - axes.shape[1])))


def refine_codes(
    codes: Bool[np.ndarray, "sets bits"], classes: Int[np.ndarray, " sets"], class_count: int, seed: int
) -> Bool[np.ndarray, "classes bits"]:
    """Minimizes Eq. 8 over one side's codes, or Eq. 9 over both sides', and returns the code of each class.

    Both objectives separate by bit, and are minimal when a bit is balanced and constant within every class. Each bit
    takes the minimum that is nearest to `codes`. Constant and repeated bits restart from a random split.
    """
    rng = np.random.default_rng(seed)
    sizes = np.bincount(classes, minlength=class_count)
    class_means = sum_by_class(to_signs(codes), classes, class_count) / np.maximum(sizes, 1)[:, None]
    class_means += 1e-6 * rng.random(class_means.shape)

    def split_at_median(values: np.ndarray) -> np.ndarray:
        order = np.argsort(values)
        return values > values[order[np.abs(2 * sizes[order].cumsum()[:-1] - len(classes)).argmin()]]

    def get_sign_invariant_key(column: np.ndarray) -> bytes:
        return (column ^ column[0]).tobytes()

    columns, used_keys = [], set()
    for bit_means in class_means.T:
        candidates = map(split_at_median, (bit_means, *rng.random((16, class_count))))
        new_candidates = (column for column in candidates if get_sign_invariant_key(column) not in used_keys)
        # Few classes have few splits, so a repeated bit may be unavoidable.
        columns.append(next(new_candidates, split_at_median(bit_means)))
        used_keys.add(get_sign_invariant_key(columns[-1]))
    return np.stack(columns, axis=1)


def split_sides(sets: Sets, classes: Int[np.ndarray, " sets"], rng: np.random.Generator) -> tuple[Side, Side]:
    """Divides every class between q and r. A class of one set goes to both."""
    is_in_q = (rank_within_class(classes, rng) + classes) % 2 == 0
    is_singleton = np.bincount(classes)[classes] == 1
    q, r = (
        Side(list(compress(sets, mask)), classes[mask]) for mask in (is_in_q | is_singleton, ~is_in_q | is_singleton)
    )
    return q, r


def run_outer_loop(
    initial_codes: list[np.ndarray],
    classes: list[np.ndarray],
    train_side: Callable[[int, np.ndarray], tuple[BoostedStumps, np.ndarray]],
    max_iterations: int,
    seed: int,
) -> tuple[list[BoostedStumps], int, bool]:
    """Runs steps 4 to 12 of Algorithm 1.

    Args:
        initial_codes: The (sets, bits) codes of the q side and of the r side.
        classes: The (sets,) classes of each side.
        train_side: Takes a side's index and (sets, bits) targets. Returns its stumps and the codes that they predict.
        max_iterations: With 0, the initial codes are refined once and learned once.
        seed: The seed of `refine_codes`.

    Returns:
        Both sides' stumps, the number of iterations, and whether the codes converged.
    """
    class_count = classes[0].max() + 1
    results_by_targets: dict[tuple[int, bytes], tuple[BoostedStumps, np.ndarray]] = {}

    def cross_train(class_codes: list[np.ndarray]) -> tuple[list[BoostedStumps], list[np.ndarray]]:
        # A set is paired with the other side's sets of its class, which share one code after refinement.
        keys = [(side, class_codes[1 - side].tobytes()) for side in range(2)]
        for side, key in enumerate(keys):
            if key not in results_by_targets:
                results_by_targets[key] = train_side(side, class_codes[1 - side][classes[side]])
        return [results_by_targets[key][0] for key in keys], [results_by_targets[key][1] for key in keys]

    def refine_across_sides(codes: list[np.ndarray]) -> np.ndarray:
        return refine_codes(np.concatenate(codes), np.concatenate(classes), class_count, seed)

    if max_iterations == 0:
        return cross_train(2 * [refine_across_sides(initial_codes)])[0], 0, False
    codes = initial_codes
    for iteration in range(1, max_iterations + 1):
        previous_codes = codes
        _, codes = cross_train([refine_codes(codes[side], classes[side], class_count, seed) for side in range(2)])
        stumps, codes = cross_train(2 * [refine_across_sides(codes)])
        if all(map(np.array_equal, codes, previous_codes)):
            return stumps, iteration, True
    return stumps, max_iterations, False


def _keep_used_anchors(stumps: BoostedStumps, anchor_count: int) -> tuple[BoostedStumps, np.ndarray]:
    """Renumbers the columns over the anchors that some stump uses, and also returns the indices of those anchors."""
    kernel, anchor = np.divmod([stumps.positive, stumps.negative], anchor_count)
    used_anchors = np.unique(anchor)
    positive, negative = kernel * len(used_anchors) + np.searchsorted(used_anchors, anchor)
    return stumps._replace(positive=positive, negative=negative), used_anchors


def fit_boosted(
    q: Side, r: Side, bits: int, *, kernels: str, rounds: int, max_iterations: int, rng: np.random.Generator
) -> BoostedEncoder:
    """Runs Algorithm 1 on two sides that both hold every class. The other arguments are those of `SetHasher`."""
    structural, statistical = kernels != "statistical", kernels != "structural"
    sides = q, r
    side_anchors = [sample_balanced(side.classes, _MAX_ANCHORS_PER_SIDE, rng) for side in sides]
    sets = [*q.sets, *r.sets]
    anchors = np.concatenate([side_anchors[0], len(q.sets) + side_anchors[1]])
    matrices_by_kernel = Anchors([sets[i] for i in anchors], structural=structural, statistical=statistical).compare(
        sets
    )
    gamma_s = compute_gamma_s(matrices_by_kernel.squared_log_distances[anchors]) if statistical else 1.0
    matrices = _concatenate_kernels(matrices_by_kernel, gamma_s).reshape(len(sets), -1, len(anchors))

    # One kernel PCA for both sides: two would give unrelated bits.
    initial_codes = np.split(compute_kernel_pca_codes(matrices[:, -1], anchors, bits), [len(q.sets)])
    side_matrices = (
        matrices[: len(q.sets), :, : len(side_anchors[0])],
        matrices[len(q.sets) :, :, len(side_anchors[0]) :],
    )
    columns = [matrix.reshape(len(matrix), -1) for matrix in side_matrices]
    pools = [
        create_pool(columns[side_index], side_anchors[side_index], sides[side_index].classes, rng)
        for side_index in range(2)
    ]

    def train_side(side: int, targets: np.ndarray) -> tuple[BoostedStumps, np.ndarray]:
        stumps = boost_stumps(pools[side], targets, rounds)
        return stumps, stumps.predict_codes(columns[side])

    seed = int(rng.integers(2**31))
    stumps, iterations, converged = run_outer_loop(
        initial_codes, [q.classes, r.classes], train_side, max_iterations, seed
    )
    stumps, used_anchors = map(list, zip(*map(_keep_used_anchors, stumps, map(len, side_anchors)), strict=True))
    anchor_sets = [
        sides[side_index].sets[i] for side_index in range(2) for i in side_anchors[side_index][used_anchors[side_index]]
    ]
    return BoostedEncoder(
        anchor_points=np.concatenate(anchor_sets),
        anchor_sizes=get_set_sizes(anchor_sets),
        anchor_sides=np.repeat([0, 1], list(map(len, used_anchors))),
        structural=structural,
        statistical=statistical,
        gamma_s=gamma_s,
        **{name: np.stack([getattr(side, name) for side in stumps]) for name in BoostedStumps._fields},
        iterations=iterations,
        converged=converged,
    )
