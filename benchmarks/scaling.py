"""Compiles the full-size training step for a mesh of CPU devices, and prints its collectives, memory and operations.

python -m benchmarks.scaling 8
"""

import argparse
import collections
import math
import re

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.run import NUM_CLASSES
from hos_jax.config import Config
from hos_jax.data.sampler import Batch
from hos_jax.model.network import get_variable_shapes
from hos_jax.ops.device import FLOAT32
from hos_jax.parallel.mesh import AXIS, create_mesh
from hos_jax.training.step import TrainStep

_COLLECTIVE_PATTERN = r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\("


def lower_train_step(config: Config, mesh: Mesh) -> jax.stages.Lowered:
    """Lowers the float32 training step of `config` for `mesh`, without allocating its arguments."""
    train_step, batch_size = TrainStep(config, NUM_CLASSES, FLOAT32), config.data.people * config.data.images_per_person

    def create_spec(shape: tuple[int, ...], dtype: type, *axes: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes)))

    state = jax.eval_shape(train_step.create_state, get_variable_shapes(config.model, NUM_CLASSES))
    state = jax.tree.map(lambda leaf: create_spec(leaf.shape, leaf.dtype), state)
    images = create_spec((batch_size, config.model.height, config.model.width, 3), np.uint8, AXIS)
    labels, seeds = create_spec((batch_size,), np.int32, AXIS), create_spec((batch_size, 2), np.uint32, AXIS)
    return train_step.jit(mesh).lower(state, Batch(images, images, labels, seeds), np.float32(0))


def count_collective_bytes(hlo_text: str, device_count: int) -> dict[str, list[int]]:
    """Returns, for each kind of collective in `hlo_text`, the unsharded size of each call's 32-bit arrays."""
    sizes_by_kind = collections.defaultdict(list)
    for result_type, kind in re.findall(_COLLECTIVE_PATTERN, hlo_text):
        shapes = re.findall(r"\w32\[([\d,]*)\]", result_type)
        result_bytes = sum(4 * math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
        sizes_by_kind[kind].append(result_bytes * device_count if kind == "reduce-scatter" else result_bytes)
    return sizes_by_kind


def main() -> None:
    """Prints the figures for the device count on the command line."""
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("devices", type=int)
    jax.config.update("jax_num_cpu_devices", parser.parse_args().devices)
    mesh = create_mesh(jax.devices("cpu"))
    compiled = lower_train_step(Config(), mesh).compile({"xla_backend_optimization_level": 0})  # It is never run.
    for kind, sizes in count_collective_bytes(compiled.as_text() or "", mesh.size).items():
        print(f"{kind}: {len(sizes)} calls on {sum(sizes) / 1e6:.1f} MB, the largest on {max(sizes) / 1e6:.1f} MB")
    memory, cost = compiled.memory_analysis(), compiled.cost_analysis()
    assert memory is not None and cost is not None
    print(
        f"A device holds {memory.argument_size_in_bytes / 1e9:.2f} GB of state and "
        f"{memory.temp_size_in_bytes / 1e9:.2f} GB of scratch memory, and computes {cost['flops'] / 1e9:.0f} GFLOP."
    )


if __name__ == "__main__":
    main()
