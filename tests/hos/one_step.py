"""Takes one float32 step of each recipe in the given ways, and stores the outcomes. Run in a process of its own."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np

from hos_jax.data.sampler import Batch
from hos_jax.model.network import initialize_variables
from hos_jax.ops.device import select_compute_policy
from hos_jax.parallel import hosts
from hos_jax.parallel.mesh import AXIS, create_mesh, replicate, shard_batch
from hos_jax.training.step import TrainStep
from tests.hos.support import create_random_batch, create_tiny_config


def one_step(recipe, way):
    """`way` is a device count, `pmap`, or `all` for every device of every process."""
    # SGD for every recipe, since Adam's first update is the gradient's sign, even where that is only rounding error.
    config, rate = create_tiny_config(recipe=recipe, optimizer__kind="sgd"), np.float32(0.01)
    train_step, batch = TrainStep(config, 6, select_compute_policy("float32")), create_random_batch(config)
    before = jax.device_get(train_step.create_state(initialize_variables(config.model, 6, 0)))
    if way == "pmap":
        shards = jax.tree.map(lambda rows: rows.reshape(4, -1, *rows.shape[1:]), batch)
        after, metrics = jax.pmap(train_step.update_state, AXIS, in_axes=(None, 0, None), out_axes=None)(
            before, shards, rate
        )
    else:
        mesh = create_mesh(None if way == "all" else jax.devices()[: int(way)])
        own = Batch(*(column[hosts.get_local_slice(len(column))] for column in batch))
        after, metrics = train_step.jit(mesh)(replicate(before, mesh), shard_batch(own, mesh), rate)
    after, metrics = jax.device_get((after, metrics))
    update = jax.tree.map(np.subtract, after.params, before.params)
    return {"loss": metrics["loss"], "statistics": after.statistics, "update": update}


if __name__ == "__main__":
    out, recipe, ways, *cluster = sys.argv[1:]
    if cluster:
        hosts.join_cluster(cluster[0], 2, int(cluster[1]))
    outcomes = {way: one_step(recipe, way) for way in ways.split(",")}
    if hosts.is_leader():
        Path(out).write_bytes(pickle.dumps(outcomes))
