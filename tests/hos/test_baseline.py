"""The benchmark's PyTorch baselines compute the same functions as the authors' code and as `strong`."""

import jax
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.pytorch_hos import HOSNet
from benchmarks.pytorch_strong import StrongNet
from benchmarks.pytorch_training import compute_loss_terms
from benchmarks.run import AUTHORS_GFLOP, compute_speedups
from hos_jax.config import serialize_config
from hos_jax.model import network as jax_network
from hos_jax.model.layers import BATCH_STATS, ExecutionConfig
from hos_jax.training.objective import compute_loss_terms as compute_jax_loss_terms
from hos_jax.training.optimizer import split_frozen_parameters
from tests.hos.reference import seeded
from tests.hos.seeded_baseline import create_seeded_batch, create_seeded_network
from tests.hos.support import compute_relative_error, create_tiny_config


@torch.no_grad()
def test_release_baseline_matches_reference_outputs():
    expected, network = np.load(seeded.FOLDER / "network.npz"), create_seeded_network().eval()
    embeddings = network.embed(create_seeded_batch("test/infrared", count=2), True)
    assert compute_relative_error(embeddings.numpy(), expected["test/infrared/embedding"]) < 1e-4
    outputs = network.train()(
        create_seeded_batch("train/visible", "train/channel", count=8), create_seeded_batch("train/infrared", count=8)
    )
    terms = {
        name: value.item()
        for name, value in compute_loss_terms(outputs, torch.tensor(expected["train/labels"]), 4).items()
    }
    del terms["mric_vim"]
    assert terms == pytest.approx({name: float(expected[f"train/loss/{name}"]) for name in terms}, rel=1e-4)


def test_release_baseline_has_authors_operation_counts():
    with torch.device("meta"):
        network, batch = HOSNet(206), torch.empty(8, 3, 288, 144)
        with FlopCounterMode(display=False) as training:
            sum(
                compute_loss_terms(network(batch.repeat(2, 1, 1, 1), batch), torch.arange(8) // 4, 4).values()
            ).backward()
        with FlopCounterMode(display=False) as embedding:
            network.eval().embed(batch, False)
    assert training.get_total_flops() / 8e9 == pytest.approx(AUTHORS_GFLOP["train"], rel=0.05)
    assert embedding.get_total_flops() / 8e9 == pytest.approx(AUTHORS_GFLOP["embed"], rel=0.05)


def test_strong_baseline_has_same_loss_and_trainable_parameters():
    config, rng = create_tiny_config(recipe="strong"), np.random.default_rng(0)
    shapes = jax_network.get_variable_shapes(config.model, 6)
    variables = jax.tree.map(lambda spec: rng.normal(0, 0.3, spec.shape).astype(np.float32), shapes)
    params, baseline = variables["params"], StrongNet(serialize_config(config), 6)
    stem, heads = params["stem"], params["heads"]
    state = {
        "patches.weight": stem["patch_kernel"].reshape(14, 14, 3, -1).transpose(3, 2, 0, 1),
        "positions": stem["positions"].reshape(baseline.positions.shape),
        "class_token": stem["class_token"],
        "neck.weight": heads["neck"]["scale"],
        "neck.bias": variables[BATCH_STATS]["heads"]["neck"]["bias"],
        "centres": heads["classifier"]["centres"],
    }
    for index in range(config.model.depth):
        for name, value in params[f"stage{index + 2}"].items():
            layer, _, kind = name.rpartition("_")
            key = name if layer in ("attention", "mlp") else f"{layer}.{'bias' if kind == 'bias' else 'weight'}"
            state[key if layer == "final" else f"blocks.{index}.{key}"] = value.T
    baseline.load_state_dict(baseline.state_dict() | {name: torch.tensor(value) for name, value in state.items()})
    images, labels = rng.normal(size=(2, 4, 56, 56, 3)).astype(np.float32), np.array([0, 0, 3, 3])

    @jax.jit
    def compute_loss(variables, images):
        views = dict(zip(jax_network.get_input_groups(config.model), images, strict=True))
        network = jax_network.HOSNet(ExecutionConfig(train=True), config.model, 6)
        outputs, _ = network.apply(variables, views, mutable=BATCH_STATS)
        return sum(compute_jax_loss_terms(outputs, labels, config).values())

    actual = baseline.compute_loss(torch.tensor(images).flatten(0, 1).permute(0, 3, 1, 2), torch.tensor(labels))
    assert actual.item() == pytest.approx(float(compute_loss(variables, images)), rel=1e-4)
    trainable, _ = split_frozen_parameters(params, config.optimizer.frozen_stages)
    optimized = [parameter for group in baseline.create_optimizer().param_groups for parameter in group["params"]]
    assert sum(parameter.numel() for parameter in optimized) == sum(leaf.size for leaf in jax.tree.leaves(trainable))


def test_speedups_divide_each_baseline_time_by_ours():
    rows = {"ours": {"seconds": 2}, "int8": {"seconds": 1}, "tuned": {"seconds": 6}}
    assert compute_speedups("embed", rows) == {"embed_vs_tuned": 3, "int8_vs_ours": 2, "int8_vs_tuned": 6}
    assert compute_speedups("strong", {"tuned": rows["tuned"]}) == {}
