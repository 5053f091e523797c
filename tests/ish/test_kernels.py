import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, AxisType
from scipy.spatial.distance import cdist

from ish_jax.kernels.anchors import (
    Anchors,
    compute_gamma_s,
    compute_statistical_kernel,
    create_block_programs,
    get_padded_size,
)
from ish_jax.kernels.pairwise import (
    GAMMA_G,
    RHO,
    compute_squared_log_distance,
    compute_structural_kernel,
    summarize_set,
)
from tests.ish import support


def create_unit_sets(sizes, dimension, seed=0):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=dimension) + rng.normal(size=(n, dimension))) / np.sqrt(2 * dimension) for n in sizes]


@pytest.mark.parametrize(
    ("dimension", "sizes"),
    [(96, (1, 26, 30, 32, 25, 27, 29, 31, 28, 1)), (10, (5, 8, 14, 600))],
    ids=["sets smaller than d", "sets on both sides of d"],
)
def test_kernel_matrices_equal_the_equations(dimension, sizes):
    sets = create_unit_sets(sizes, dimension)
    actual = Anchors(sets).compare(sets)
    logs = np.stack([support.compute_log_covariance(points, RHO).ravel() for points in sets])
    distances = cdist(logs, logs)
    gamma_s = distances[np.triu_indices(len(sets), 1)].mean()

    expected = [[support.compute_structural(x, y, GAMMA_G) for y in sets] for x in sets]
    np.testing.assert_allclose(actual.structural, expected, rtol=1e-4)
    found_gamma_s = compute_gamma_s(actual.squared_log_distances)
    assert found_gamma_s == pytest.approx(gamma_s, rel=1e-4)
    expected = np.exp(-(distances**2) / (2 * gamma_s**2))
    np.testing.assert_allclose(
        compute_statistical_kernel(actual.squared_log_distances, found_gamma_s), expected, rtol=1e-4
    )


@jax.jit
def compute_both_kernels(x, x_size, y, y_size):
    x, y = (summarize_set(*padded, affinity=True, statistical=True) for padded in ((x, x_size), (y, y_size)))
    return compute_structural_kernel(x, y, GAMMA_G), compute_squared_log_distance(x, y)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 8), st.integers(1, 8), st.sampled_from([8, 24]), st.integers(0, 1000))
def test_padding_and_order_of_points_change_nothing(x_size, y_size, width, seed):
    rng = np.random.default_rng(seed)
    x, y = create_unit_sets((x_size, y_size), 16, seed)
    shuffled = [np.vstack([rng.permutation(p), rng.normal(size=(width - len(p), 16))]) for p in (x, y)]
    structural, distance = compute_both_kernels(shuffled[0], x_size, shuffled[1], y_size)
    assert structural == pytest.approx(support.compute_structural(x, y, GAMMA_G), rel=1e-4)
    expected = np.square(support.compute_log_covariance(x, RHO) - support.compute_log_covariance(y, RHO)).sum()
    assert distance == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_identical_points_act_as_one_point():
    point, other = create_unit_sets((1, 6), 16)
    padded = np.pad(other, ((0, 2), (0, 0)))
    repeated = np.repeat(point, 8, axis=0)
    np.testing.assert_allclose(
        compute_both_kernels(repeated, 8, padded, 6), compute_both_kernels(repeated, 1, padded, 6), rtol=1e-4
    )


def test_ragged_sizes_need_few_shapes_and_little_padding():
    sizes = np.arange(1, 5001)
    padded = np.array([get_padded_size(size) for size in sizes.tolist()])
    assert np.all(padded >= sizes)
    assert np.all(padded[32:] <= 1.25 * sizes[32:])
    assert len(set(padded)) < 40


@pytest.mark.parametrize("devices", [8, 32])
def test_kernels_lower_for_tpu(devices):
    mesh = AbstractMesh((devices,), ("sets",), (AxisType.Auto,))
    summaries, pairs = create_block_programs(mesh, structural=True, statistical=True, affinity=True)

    def kernels(points, sizes):
        return pairs(summaries(points, sizes), summaries(points, sizes), GAMMA_G)

    split = jax.NamedSharding(mesh, jax.P("sets"))
    points = jax.ShapeDtypeStruct((64, 48, 512), np.float32, sharding=split)
    sizes = jax.ShapeDtypeStruct((64,), np.int32, sharding=split)
    exported = jax.export.export(jax.jit(kernels), platforms=["tpu"])(points, sizes)
    assert exported.nr_devices == devices
    assert [result.shape for result in exported.out_avals] == [(64, 64)] * 2


def test_kernel_matrices_are_equal_on_one_and_three_devices(tmp_path):
    sets = np.stack(create_unit_sets(11 * [8], 10))
    np.save(tmp_path / "sets.npy", sets)
    program = """
import jax, numpy as np
from ish_jax.kernels.anchors import Anchors
assert jax.local_device_count() == 3
sets = np.load("sets.npy")
np.save("found.npy", Anchors(sets).compare(sets))
"""
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu", "PYTHONPATH": os.getcwd()}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), Anchors(sets).compare(sets), rtol=1e-4, atol=1e-3)


def test_concurrent_compare_does_not_deadlock():
    program = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from ish_jax.kernels.anchors import Anchors
sets = np.random.default_rng(0).standard_normal((50, 40, 64), np.float32) / 8
anchors = Anchors(sets[:4])
alone = anchors.compare(sets)
with ThreadPoolExecutor(8) as threads:
    assert all(np.array_equal(found, alone) for found in threads.map(anchors.compare, 40 * [sets]))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)  # a deadlock cannot be interrupted
