"""The rows of the paper's tables."""

import os

import jax
import numpy as np
import optax
import pytest

from hos_jax.config import ModelConfig, check_config
from hos_jax.experiments.cost import count_cost, count_flops
from hos_jax.experiments.tables import TABLES, Variant
from hos_jax.model.cfl import is_partner
from hos_jax.model.network import get_variable_shapes
from hos_jax.ops.device import ComputePolicy
from hos_jax.ops.groups import SOURCES, Group
from hos_jax.parallel.mesh import create_mesh
from hos_jax.training.step import TrainStep
from tests.hos.support import create_random_batch, create_tiny_config, flatten_values


def create_variant(**changes):
    return Variant(
        ",".join(map(str, changes.values())), "", {name.replace("__", "."): value for name, value in changes.items()}
    )


ROWS = list({repr(row.apply(create_tiny_config())): row for table in TABLES.values() for row in table}.values())
# Each step needs a compilation, so a few rows combine the changes. HOS_JAX_EVERY_ROW=1 takes them singly.
COMBINED = [
    create_variant(
        model__fusion="addition",
        model__fuse_across="ranges",
        model__insert_after=1,
        model__conv_blocks=1,
        model__hypergraph=False,
        loss__mric_sl=False,
    ),
    create_variant(
        model__fusion="concatenation",
        model__insert_after=2,
        model__whitening=False,
        model__conv_blocks=4,
        loss__mric_mid=False,
    ),
    create_variant(
        model__fuse_across="modalities",
        model__insert_after=5,
        model__transformer_blocks=2,
        model__stripes=0,
        loss__mric_vim=False,
    ),
    create_variant(
        model__sle=False,
        model__fusion="none",
        model__insert_after=3,
        model__shared_gem=True,
        model__stretch_contrast=True,
        augment__fold=0.5,
        augment__invert=0.5,
        augment__gamma=2.0,
    ),
]


def test_every_row_is_a_valid_config_that_builds():
    for row in ROWS:
        check_config(row.apply(create_tiny_config()))
    for model in {row.apply(create_tiny_config()).model for row in ROWS}:
        params = get_variable_shapes(model, 4)["params"]
        assert ("long_range" in params, "hypergraph" in params) == (model.sle, model.hypergraph)
        assert ("middle" in params) == (model.fusion != "none")


@pytest.mark.parametrize("row", ROWS if os.environ.get("HOS_JAX_EVERY_ROW") else COMBINED, ids=lambda row: row.key)
def test_row_trains_every_module(row):
    config, rng = row.apply(create_tiny_config(optimizer__weight_decay=0.0)), np.random.default_rng(0)
    variables = jax.tree.map(
        lambda x: rng.uniform(-0.5, 1, x.shape).astype(np.float32), get_variable_shapes(config.model, 4)
    )
    train_step = TrainStep(config, 4, ComputePolicy())
    state, metrics = train_step.jit(create_mesh())(
        train_step.create_state(variables), create_random_batch(config), 0.01
    )
    assert not metrics["skipped"]
    assert all(flatten_values(module).any() for module in optax.tree.get(state.optimizer, "trace").values())
    assert [name in metrics for name in ("mric_sl", "mric_mid", "mric_vim", "ce_stripes")] == [
        config.loss.mric_sl,
        config.loss.mric_mid,
        config.loss.mric_vim,
        config.model.stripes > 0,
    ]


def test_partners():
    partners = {
        across: [other for other in SOURCES if is_partner(Group.LONG_VISIBLE, other, across)]
        for across in ("modalities", "ranges", "both")
    }
    assert partners["modalities"] == [Group.LONG_INFRARED]
    assert partners["ranges"] == [Group.SHORT_VISIBLE]
    assert set(partners["both"]) == set(SOURCES) - {Group.LONG_VISIBLE}


def test_costs_agree_with_the_authors_counts():
    assert count_cost(ModelConfig("release", height=288, width=144)).embedding_flops == pytest.approx(18.9e9, rel=0.02)
    baseline = count_cost(ModelConfig(sle=False, hypergraph=False, fusion="none", stripes=0))
    assert baseline.parameters == pytest.approx(23.5e6, rel=0.005)


def test_count_flops_multiplies_a_loop_body_by_its_length():
    looped = jax.make_jaxpr(lambda matrices: jax.lax.map(lambda x: x @ x, matrices))(np.ones((5, 3, 3)))
    assert count_flops(looped.jaxpr) == 5 * 2 * 3**3
