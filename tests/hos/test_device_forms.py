"""Each form tuned for a device against the plain one, forwards and backwards."""

import jax
import numpy as np
import pytest

from hos_jax.inference.model import embed_pixels
from hos_jax.model.layers import ExecutionConfig
from hos_jax.model.network import HOSNet, initialize_variables
from hos_jax.ops.device import FLOAT32, ComputePolicy, policy
from tests.hos.support import compute_relative_error, create_tiny_config


def compute_value_and_gradients(function, *shapes):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    cotangent = rng.standard_normal(jax.eval_shape(function, *inputs).shape, np.float32)

    def both(*inputs):
        value, backward = jax.vjp(lambda *x: function(*x).astype(np.float32), *inputs)
        return value, *backward(cotangent)

    return jax.jit(both)(*inputs)


@pytest.mark.parametrize(
    ("height", "width", "channels", "kernel_size", "stride"),
    [
        (18, 9, 64, 3, 1),
        (7, 2, 64, 3, 1),
        (4, 3, 256, 3, 1),
        (18, 9, 64, 7, 1),
        (3, 1, 64, 7, 1),
        (15, 8, 3, 7, 2),
        (8, 5, 8, 3, 2),
        (8, 5, 64, 3, 2),
        (6, 3, 8, 3, 1),
    ],
)
def test_convolutions(height, width, channels, kernel_size, stride):
    def results(policy):
        def convolve(x, kernel):
            return policy.convolve(x, policy.prepare_kernel(kernel, x, stride), kernel_size, stride)

        return compute_value_and_gradients(
            convolve, (2, height, width, channels), (kernel_size, kernel_size, channels, 5)
        )

    plain = results(FLOAT32)
    for bfloat16, tolerance in ((False, 2e-5), (True, 1e-2)):
        for actual, expected in zip(results(ComputePolicy(bfloat16, cpu_forms=True)), plain, strict=True):
            assert compute_relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("cpu_forms", [False, True])
@pytest.mark.parametrize("right", [(16, 5), (3, 16, 5)])
def test_bfloat16_products(cpu_forms, right):
    rounded = compute_value_and_gradients(ComputePolicy(True, cpu_forms).matmul, (3, 8, 16), right)
    for actual, plain in zip(rounded, compute_value_and_gradients(FLOAT32.matmul, (3, 8, 16), right), strict=True):
        assert 0 < compute_relative_error(actual, plain) < 1e-2


@pytest.mark.parametrize("shape", [(2, 8, 6, 3), (2, 7, 5, 3)])
def test_max_pool(shape):
    actual = compute_value_and_gradients(ComputePolicy(cpu_forms=True).max_pool, shape)
    assert compute_relative_error(actual, compute_value_and_gradients(FLOAT32.max_pool, shape)) < 1e-6


@pytest.mark.parametrize("insert_after", [2, 4])
def test_embedding_in_cache_sized_chunks(insert_after, monkeypatch):
    config = create_tiny_config(recipe="release", model__insert_after=insert_after).model
    variables = initialize_variables(config, 6, 0)
    pixels = np.random.default_rng(0).integers(0, 256, (3, config.height, config.width, 3), np.uint8)
    monkeypatch.setattr(policy, "_CACHED_VALUES", 2 * config.height * config.width * config.channels)
    assert ComputePolicy(cpu_forms=True).count_chunks(pixels.repeat(2, 0), config.channels) == 3

    def embedded(policy):
        network = HOSNet(ExecutionConfig(policy=policy), config, 6)
        return jax.jit(embed_pixels, static_argnums=(0, 4))(network, variables, pixels, True, True)

    assert compute_relative_error(embedded(ComputePolicy(cpu_forms=True)), embedded(FLOAT32)) < 1e-5


def test_float32_output_is_not_rounded_to_bfloat16():
    left, right = np.float32([[256, 1]]), np.ones((2, 1), np.float32)
    assert ComputePolicy(bfloat16=True).matmul(left, right).item() == 256
    assert ComputePolicy(bfloat16=True).matmul(left, right, float32_output=True).item() == 257


def test_compiler_options_that_xla_lacks_are_omitted():
    options = ComputePolicy(cpu_forms=True).get_training_compiler_options()
    assert jax.jit(lambda x: x @ x, compiler_options=options)(np.eye(2)).trace() == 2
    assert not policy._has_compiler_option("xla_cpu_no_such_option", "")
