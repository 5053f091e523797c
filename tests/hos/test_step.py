import functools

import chex
import jax
import numpy as np
import optax
import pytest
import torch
from flax.traverse_util import flatten_dict

from hos_jax.config import Config, OptimizerConfig, with_variants
from hos_jax.model.layers import BatchNorm, ExecutionConfig
from hos_jax.model.network import initialize_variables
from hos_jax.ops.device import ComputePolicy
from hos_jax.parallel.mesh import create_mesh, replicate, shard_batch
from hos_jax.training.optimizer import create_optimizer
from hos_jax.training.schedule import create_phases
from hos_jax.training.step import TrainStep
from tests.hos.support import compute_relative_error, create_random_batch, create_tiny_config, flatten_values


@functools.cache
def create_step_function(recipe, policy=ComputePolicy(cpu_forms=True), remat=False):  # noqa: B008
    """With no weight decay, momentum holds loss gradients alone."""
    config, mesh = create_tiny_config(recipe=recipe, optimizer__weight_decay=0.0), create_mesh()
    train_step = TrainStep(config, 6, policy, remat)
    step, state = (
        train_step.jit(mesh),
        jax.device_get(train_step.create_state(initialize_variables(config.model, 6, 0))),
    )
    return state, lambda state, batch: jax.device_get(
        step(replicate(state, mesh), shard_batch(batch, mesh), np.float32(0.01))
    )


BATCH = create_random_batch(create_tiny_config())


@pytest.mark.parametrize("recipe", ["paper", "release"])
def test_black_white_and_identical_images_stay_finite(recipe):
    state, step = create_step_function(recipe)
    for pixels in (0, 255, BATCH.visible[0]):
        images = np.broadcast_to(pixels, BATCH.visible.shape).astype(np.uint8)
        for seeds in (BATCH.seeds, BATCH.seeds * 0):
            _, metrics = step(state, BATCH._replace(visible=images, infrared=images, seeds=seeds))
            chex.assert_tree_all_finite(metrics)
            assert not metrics["skipped"]


@pytest.mark.parametrize("recipe", ["paper", "release"])
def test_every_parameter_learns_and_the_loss_falls(recipe):
    (state, step), losses = create_step_function(recipe), []
    for _ in range(12):
        state, metrics = step(state, BATCH)
        losses.append(metrics["loss"])
    momentum = flatten_dict(optax.tree.get(state.optimizer, "trace"), sep="/")
    cancelled = ("expand/bias", "middle/key/bias", "middle/value/bias", "heads/stripes/bias")
    assert [name for name, value in momentum.items() if not value.any() and not name.endswith(cancelled)] == []
    assert losses[-1] < 0.9 * losses[0]


def test_a_batch_that_gives_nan_changes_nothing():
    state, step = create_step_function("paper")
    state = jax.tree.map(np.copy, state)
    state.params["heads"]["classifier"]["kernel"][:] = 3e38
    after, metrics = step(state, BATCH)
    assert metrics["skipped"]
    np.testing.assert_array_equal(flatten_values(after), flatten_values(state))


@pytest.mark.parametrize(
    ("policy", "remat", "tolerance"),
    [
        (ComputePolicy(), True, 1e-5),
        (ComputePolicy(bfloat16=True), False, 2e-2),
        (ComputePolicy(True, True), True, 2e-2),
    ],
)
def test_remat_and_bfloat16_give_the_same_step(policy, remat, tolerance):
    (state, plain), (_, other) = create_step_function("paper"), create_step_function("paper", policy, remat)
    (expected, metrics), (actual, other_metrics) = plain(state, BATCH), other(state, BATCH)
    assert other_metrics["loss"] == pytest.approx(metrics["loss"], rel=tolerance)
    assert compute_relative_error(actual.statistics, expected.statistics) < tolerance
    chex.assert_trees_all_equal_dtypes(actual, expected)
    if not policy.bfloat16:
        assert compute_relative_error(actual.optimizer, expected.optimizer) < 1e-2
    gradients, expected_gradients = flatten_values(actual.optimizer), flatten_values(expected.optimizer)
    assert np.corrcoef(gradients, expected_gradients)[0, 1] > 0.9


def test_sgd_and_batch_norm_follow_pytorch():
    rng = np.random.default_rng(0)
    params = {"stage2": rng.random(3), "heads": rng.random(3)}
    torch_params = {name: torch.tensor(value) for name, value in params.items()}
    groups = [{"params": [torch_params["stage2"]], "lr": 0.01}, {"params": [torch_params["heads"]], "lr": 0.1}]
    sgd, optimizer = (
        torch.optim.SGD(groups, momentum=0.9, weight_decay=5e-4, nesterov=True),
        create_optimizer(Config()),
    )
    state = optimizer.init(params)
    for gradient in rng.random((3, 3)):
        updates, state = optimizer.update(dict.fromkeys(params, gradient), state, params)
        params = optax.tree.add_scale(params, 0.1, updates)
        for value in torch_params.values():
            value.grad = torch.tensor(gradient)
        sgd.step()
    assert compute_relative_error(params, {name: value.numpy() for name, value in torch_params.items()}) < 1e-6

    x, norm, torch_norm = (
        rng.random((5, 3), np.float32),
        BatchNorm(ExecutionConfig(train=True)),
        torch.nn.BatchNorm1d(3),
    )
    y, updated = norm.apply(norm.init(jax.random.key(0), x), x, mutable="statistics")
    assert compute_relative_error(y, torch_norm(torch.tensor(x)).detach().numpy()) < 1e-5
    assert compute_relative_error(updated, [torch_norm.running_mean.numpy(), torch_norm.running_var.numpy()]) < 1e-6


@pytest.mark.parametrize(("kind", "fraction"), [("sgd", 0.1), ("adamw", 1.0)])
def test_gates_take_the_backbones_rate_under_sgd(kind, fraction):
    params = {"hypergraph": {"gate": np.zeros(2), "log_edge_weights": np.zeros(2)}}
    optimizer = create_optimizer(Config(optimizer=OptimizerConfig(kind=kind)))
    updates, _ = optimizer.update(jax.tree.map(np.ones_like, params), optimizer.init(params), params)
    assert updates["hypergraph"]["gate"] / updates["hypergraph"]["log_edge_weights"] == pytest.approx(fraction)


def test_schedules():
    (paper,) = create_phases(Config(), 64)
    rates = [paper.compute_learning_rate(64 * epoch) for epoch in (0, 1, 9, 19, 20, 49, 50, 119)]
    assert rates == pytest.approx([0.01, 0.02, 0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    stages = create_phases(with_variants(Config(), "release"), 1)
    assert [stage.stop for stage in stages] == [100, 160, 210, 230]
    assert [
        stages[2].compute_learning_rate(189),
        stages[2].compute_learning_rate(190),
        stages[3].compute_learning_rate(210),
    ] == pytest.approx([0.01, 0.001, 0.001])
    modules = [
        (s.config.model.sle, s.config.model.hypergraph, s.config.model.fusion, s.config.loss.mric_sl) for s in stages
    ]
    assert modules == [
        (False, False, "none", False),
        (True, False, "none", False),
        (True, True, "none", False),
        (True, True, "attention", True),
    ]
    assert [stage.config.loss.triplet for stage in stages] == ["weighted", "hard", "hard", "hard"]
