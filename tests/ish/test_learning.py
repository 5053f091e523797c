"""Hypercuts, boosting, code refinement and the outer loop, against brute force."""

from itertools import permutations, product

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.decomposition import KernelPCA

from ish_jax.learners.codes import create_codewords, fit_itq_rotation, to_signs
from ish_jax.learners.hypercuts import boost_stumps, create_pool
from ish_jax.learners.paper import compute_kernel_pca_codes, refine_codes, run_outer_loop
from ish_jax.learners.ridge import RidgeRegression, Validation
from ish_jax.learners.stored import quantize_probabilities

SETS = 14


def create_pool_and_kernels(seed, decimals=6):
    rng = np.random.default_rng(seed)
    kernels = rng.random((SETS, 2 * SETS)).round(decimals).astype(np.float32)
    return create_pool(kernels, np.arange(SETS), np.arange(SETS), rng), kernels


def find_min_error(kernels, target, weights):
    """Eq. 5 over every kernel, positive anchor, negative anchor and threshold."""
    errors = []
    for start, a, b in product((0, SETS), np.flatnonzero(target > 0), np.flatnonzero(target < 0)):
        values = (kernels[:, start + a] - kernels[:, start + b]).astype(float).round(6)
        errors += [weights[to_signs(values - threshold) != target].sum() for threshold in np.unique(values)[:-1]]
    return min(errors)


@pytest.mark.parametrize("decimals", [6, 1], ids=["distinct values", "many ties"])
@pytest.mark.parametrize("seed", range(2))
def test_every_round_picks_the_cut_that_brute_force_picks(seed, decimals):
    pool, kernels = create_pool_and_kernels(seed, decimals)
    targets = np.random.default_rng(seed).permuted(np.tile(np.arange(SETS) % 2 == 0, (3, 1)), axis=1).T
    stumps = boost_stumps(pool, targets, rounds=4)
    for bit, target in enumerate(to_signs(targets).T):
        weights = np.full(SETS, 1 / SETS)
        for a, b, offset, weight in zip(*(field[:, bit] for field in stumps), strict=True):
            assert (target[a % SETS], target[b % SETS], a // SETS) == (1, -1, b // SETS)
            votes = to_signs(kernels[:, a] - kernels[:, b] + offset)
            error = weights[votes != target].sum()
            assert error == pytest.approx(find_min_error(kernels, target, weights), abs=1e-5)
            assert weight == pytest.approx(np.log((1 - max(error, 1e-4)) / max(error, 1e-4)) / 2, rel=2e-3)
            weights *= np.exp(-weight * target * votes)
            weights /= weights.sum()


def test_perfect_cuts_stay_finite_and_constant_targets_get_no_weight():
    side = np.arange(SETS) % 2 == 0
    kernels = np.tile(side[:, None] == side, 2).astype(np.float32)
    pool = create_pool(kernels, np.arange(SETS), np.arange(SETS), np.random.default_rng(0))
    stumps = boost_stumps(pool, np.stack([side, ~side, np.ones(SETS, bool)], axis=1), rounds=4)
    assert np.isfinite(stumps.weight).all()
    np.testing.assert_array_equal(stumps.predict_codes(kernels)[:, :2], np.stack([side, ~side], axis=1))
    assert not stumps.weight[:, 2].any()


def test_kernel_pca_bits_are_scikit_learns_up_to_sign():
    points = np.random.default_rng(0).normal(size=(20, 5))
    kernel = np.exp(-cdist(points, points) / 3)
    expected = KernelPCA(6, kernel="precomputed").fit_transform(kernel)
    agreement = to_signs(compute_kernel_pca_codes(kernel, np.arange(20), 6)) * to_signs(expected)
    assert np.all(np.abs(agreement.sum(0)) == 20)


def compute_objective(left, right, left_classes, right_classes):
    """Eq. 9 for one bit; with equal sides, Eq. 8."""
    same, differ = left_classes[:, None] == right_classes, left[:, None] != right
    return differ[same].sum() - same.sum() / (~same).sum() * differ[~same].sum()


def test_refinement_reaches_the_minima_of_equations_8_and_9():
    classes = np.array([0, 1, 2, 3, 0, 1, 2, 3])
    codes = np.random.default_rng(0).random((8, 3)) < 0.5
    every_bit = np.array(list(product([False, True], repeat=8)))
    for bit in refine_codes(codes, classes, 4, seed=0)[classes].T:
        assert bit.sum() == 4
        for q, r in (slice(8), slice(8)), (slice(4), slice(4, 8)):
            minimum = min(compute_objective(other[q], other[r], classes[q], classes[r]) for other in every_bit)
            assert compute_objective(bit[q], bit[r], classes[q], classes[r]) == pytest.approx(minimum)


def test_refinement_keeps_good_bits_and_replaces_constant_and_repeated_ones():
    good = np.arange(8) < 4
    refined = refine_codes(np.stack([good, good, ~good, np.zeros(8, bool)], axis=1), np.arange(8), 8, seed=0)
    np.testing.assert_array_equal(refined[:, 0], good)
    assert np.all(refined.sum(0) == 4)
    assert not any(np.all(a == b) or np.all(a != b) for a, b in permutations(refined.T, 2))


def test_outer_loop_cross_trains_until_convergence():
    classes = [np.arange(12) % 6, np.arange(19) % 6]
    initial = [np.random.default_rng(side).random((len(classes[side]), 5)) < 0.5 for side in range(2)]
    received_targets = []

    def learn_exactly(side, targets):
        received_targets.append(targets)
        return targets, targets

    (q, r), iterations, converged = run_outer_loop(initial, classes, learn_exactly, max_iterations=9, seed=0)
    np.testing.assert_array_equal(received_targets[0], refine_codes(initial[1], classes[1], 6, seed=0)[classes[0]])
    np.testing.assert_array_equal(q[:6], r[:6])
    assert (iterations, converged) == (2, True)
    assert run_outer_loop(initial, classes, learn_exactly, max_iterations=1, seed=0)[1:] == (1, False)


@pytest.mark.parametrize(("count", "bits", "minimum"), [(2, 8, 8), (10, 8, 3), (256, 8, 1), (10, 48, 21)])
def test_codewords_are_far_apart(count, bits, minimum):
    assert pdist(create_codewords(count, bits, np.random.default_rng(0)) > 0, "cityblock").min() >= minimum


def test_quantized_probabilities_keep_the_expected_distances_better_than_rounding():
    rng = np.random.default_rng(0)
    codewords, probabilities = create_codewords(6, 64, rng), rng.dirichlet(np.ones(6), 200)
    np.testing.assert_array_equal(quantize_probabilities(np.eye(6), codewords), codewords > 0)
    soft = probabilities @ codewords
    graded, rounded = (
        np.abs((to_signs(codes) - soft) @ codewords.T).mean()
        for codes in (quantize_probabilities(probabilities, codewords), soft)
    )
    assert graded < rounded / 3


def test_discriminant_corrects_biased_class_scores():
    # Class 1 is a mixture of the points of classes 0 and 2, so it is never the likeliest class of one point.
    rng, classes = np.random.default_rng(0), np.arange(48) % 3
    mixtures = np.array([[0.9, 0.1], [0.7, 0.3], [0.1, 0.9]])
    sets = [np.eye(2)[rng.choice(2, 400, p=mixtures[c])] for c in classes]
    validation, rows = Validation(sets, classes, rng), np.concatenate(sets)
    regression = RidgeRegression(rows, rows.argmax(0), classes.repeat(400), validation.folds.repeat(400), validation)
    scores = regression.score_held_out(np.mean(validation.sets, axis=1), ridge=0.3)
    assert validation.compute_error_rate(scores) == pytest.approx(1 / 3)
    assert validation.compute_error_rate(regression.fit_discriminant(scores, ridge=0.3)[2]) == 0


def test_itq_finds_the_corners_of_a_rotated_cube():
    rng = np.random.default_rng(0)
    points = to_signs(rng.normal(size=(200, 3))) @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    np.testing.assert_allclose(np.abs(points @ fit_itq_rotation(points, 3, rng)), 1, atol=0.01)
