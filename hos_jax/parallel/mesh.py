"""The one-axis device mesh, and placing arrays on it."""

from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "batch"


def create_mesh(devices: list[Any] | None = None) -> Mesh:
    """Returns a mesh with the one axis `AXIS` over `devices`, by default all devices of all processes."""
    return Mesh(devices or jax.devices(), (AXIS,), axis_types=(AxisType.Auto,))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that gives each device of `mesh` a full copy."""
    return NamedSharding(mesh, PartitionSpec())


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Copies a pytree of arrays to every device of `mesh`. Every process must pass the same values."""
    return jax.make_array_from_process_local_data(get_replicated_sharding(mesh), jax.device_get(tree))


def shard_batch(tree: Any, mesh: Mesh) -> Any:
    """Shards a batch along its first axis.

    Args:
        tree: This process's slice of the batch: a pytree of arrays of shape (local_batch_size, ...).
        mesh: The mesh over all processes' devices.

    Returns:
        A pytree of global arrays of shape (process_count * local_batch_size, ...).
    """
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(AXIS)), tree)
