"""The functions of `hos_jax.ops` against their float64 reference implementations."""

import functools

import chex
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

from hos_jax import ops
from tests.hos import equations
from tests.hos.support import compute_relative_error, flatten_values

LABELS = np.arange(12) // 3
INCIDENCE = (np.random.default_rng(0).random((12, 9)) < 0.4).astype(float)
INCIDENCE[0] = INCIDENCE[:, 0] = 0  # a node and a hyperedge of degree 0


def create_mric_case(identity_count, images_per_person):
    return (
        lambda groups: ops.mric_terms(dict(zip(ops.Group, groups, strict=True)), images_per_person),
        lambda groups: equations.mric_terms(groups, images_per_person),
        [(9, identity_count * images_per_person, 7)],
    )


def create_case(name, shapes, *constants):
    """For a function that has the same name and trailing arguments as its reference."""
    return (
        lambda *arrays: getattr(ops, name)(*arrays, *constants),
        lambda *arrays: getattr(equations, name)(*arrays, *constants),
        shapes,
    )


# The function under test, its reference implementation, and the shapes of their arguments.
CASES = {
    "whiten": create_case("whiten", [(32, 16), (32, 1), (32, 16)], 8),
    "incidence_scores": create_case("incidence_scores", [(12, 4), (4,), (12, 9)]),
    "hypergraph_convolution": (
        lambda x, weights, theta: ops.hypergraph_convolution(x, INCIDENCE, jnp.exp(weights), theta),
        lambda x, weights, theta: equations.hypergraph_convolution(x, INCIDENCE, np.exp(weights), theta),
        [(12, 5), (9,), (5, 5)],
    ),
    "hypergraph_convolution with few hyperedges": (
        lambda x, theta: ops.hypergraph_convolution(x, INCIDENCE[:, :4], jnp.ones(4), theta),
        lambda x, theta: equations.hypergraph_convolution(x, INCIDENCE[:, :4], np.ones(4), theta),
        [(12, 5), (5, 5)],
    ),
    "align": (
        lambda query, keys, values: ops.align(query, list(keys), list(values), 1.3, 6**-0.5),
        functools.partial(equations.align, cutoff=1.3),
        [(10, 6), (3, 10, 6), (3, 10, 6)],
    ),
    "gem": (lambda x, p: ops.gem(x, 3 + p**2), lambda x, p: equations.gem(x, 3 + p**2), [(10, 6), ()]),
    "disjoint stripes": create_case("pool_stripes", [(6, 3, 4)], 3, 10.0),
    "overlapping stripes": create_case("pool_stripes", [(16, 3, 4)], 6, 10.0),
    "identity_centres": (ops.identity_centres, equations.identity_centre, [(4, 7)]),
    "centre_contrast": create_case("centre_contrast", [(5, 7), (5, 7)]),
    "mric P=3 K=6": create_mric_case(3, 6),
    "mric P=2 K=5": create_mric_case(2, 5),
    "cross_entropy": create_case("cross_entropy", [(12, 3, 5)], LABELS),
    "hard_triplet": create_case("hard_triplet", [(12, 7)], LABELS),
    "weighted_triplet": create_case("weighted_triplet", [(12, 7)], LABELS),
}


def sample_arrays(shapes, seed):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in shapes]


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_reference_under_each_transformation(name):
    function, reference, shapes = CASES[name]
    first, second = sample_arrays(shapes, 1), sample_arrays(shapes, 2)
    stacked = [np.stack(pair) for pair in zip(first, second, strict=True)]
    expected = jax.tree.map(lambda *values: np.stack(values), reference(*first), reference(*second))
    assert compute_relative_error(jax.jit(jax.vmap(function))(*stacked), expected) < 1e-5
    assert compute_relative_error(jax.pmap(function)(*(x[:1] for x in stacked)), reference(*first)) < 1e-5

    cotangent = np.random.default_rng(3).standard_normal(len(flatten_values(reference(*first))))

    @jax.jit
    @jax.grad
    def compute_gradient(arrays):
        return jnp.hstack([leaf.ravel() for leaf in jax.tree.leaves(function(*arrays))]) @ cotangent

    above, below = (
        [x + step * direction for x, direction in zip(first, second, strict=True)] for step in (1e-6, -1e-6)
    )
    finite_difference = (flatten_values(reference(*above)) - flatten_values(reference(*below))) @ cotangent / 2e-6
    directional_derivative = flatten_values(compute_gradient(first)) @ flatten_values(second)
    assert directional_derivative == pytest.approx(finite_difference, rel=1e-3)
    for constant in (0.0, 1.0):
        chex.assert_tree_all_finite(compute_gradient([np.full(shape, constant) for shape in shapes]))


@pytest.mark.parametrize("name", CASES)
def test_numpy_arrays_are_valid_inputs(name):
    function, reference, shapes = CASES[name]
    arrays = sample_arrays(shapes, 1)
    assert compute_relative_error(jax.jit(lambda: function(*arrays))(), reference(*arrays)) < 1e-5


def test_shape_annotations_are_checked():
    """pytest installs jaxtyping's import hook. Without it, these arguments would broadcast."""
    with pytest.raises(jaxtyping.TypeCheckError, match="edge_weights"):
        ops.hypergraph_convolution(np.ones((12, 5)), INCIDENCE, np.ones(1), np.eye(5))


def test_step_incidence_is_binary_and_has_sigmoid_gradient():
    (scores,) = sample_arrays([(12, 9)], 0)
    actual = jax.jit(jax.vmap(ops.step_incidence, (0, None)))(scores[None], 0.5)[0]
    np.testing.assert_array_equal(actual, equations.step_incidence(scores, 0.5))
    gradient = jax.grad(lambda x: (ops.step_incidence(x, 0.5) * INCIDENCE).sum())(scores)
    expected = jax.grad(lambda x: (jax.nn.sigmoid(x / jnp.sqrt((x**2).mean() + 1e-6)) * INCIDENCE).sum())(scores)
    assert compute_relative_error(gradient, expected) < 1e-5


def test_whiten_decorrelates_small_features():
    nodes, mixing = sample_arrays([(128, 32), (32, 32)], 0)
    whitened = ops.whiten(0.09 * nodes @ (np.eye(32) + 0.1 * mixing), 1.0, 0.0, 32)
    assert np.abs(np.cov(whitened.T) - np.eye(32)).max() < 0.15


def test_whiten_rejects_group_size_that_does_not_divide_channels():
    with pytest.raises(ValueError, match="group_size=4 does not divide the 10 channels"):
        ops.whiten(np.ones((4, 10)), 1.0, 0.0, 4)


@pytest.mark.parametrize(
    ("node_count", "channel_count", "expected"), [(128, 1024, 32), (32, 256, 8), (18, 64, 4), (2, 64, 1), (128, 24, 8)]
)
def test_whitening_group_size(node_count, channel_count, expected):
    assert ops.whitening_group_size(node_count, channel_count) == expected


@pytest.mark.parametrize("scale", [1e-5, 1e4])
def test_gem_is_accurate_at_extreme_scales(scale):
    x = scale * (1 + np.random.default_rng(0).random((9, 4)))
    assert compute_relative_error(ops.gem(x, 10.0), equations.gem(x, 10)) < 1e-5
    chex.assert_tree_all_finite(jax.grad(lambda *arrays: ops.gem(*arrays).sum(), (0, 1))(x, 10.0))
