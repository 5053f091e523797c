"""Coordinates the processes that run one command together. Every function also works in a single process."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from hos_jax.parallel.mesh import get_replicated_sharding, shard_batch
from ish_jax.io.errors import InputError


def join_cluster(coordinator: str | None, process_count: int | None, process_index: int | None) -> None:
    """Connects to the job's other processes. If all arguments are None, JAX detects a TPU pod, Slurm or Open MPI.

    Args:
        coordinator: The `host:port` of process 0.
        process_count: The number of processes in the job.
        process_index: This process's index, from 0.

    Raises:
        InputError: If only some arguments are None, one is invalid, or no cluster is detected.
    """
    is_set = [value is not None for value in (coordinator, process_count, process_index)]
    if any(is_set) and not all(is_set):
        raise InputError("Pass --coordinator, --process_count and --process_index together, or none of them.")
    if coordinator is not None and not coordinator.rpartition(":")[2].isdecimal():
        raise InputError(f"--coordinator must be HOST:PORT; got {coordinator!r}.")
    # JAX's preemption service installs a SIGTERM handler that only records the signal, so the process would not stop.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_index,
            local_device_ids=None if coordinator else select_local_devices(os.environ),
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator,  # the default is every interface
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Could not join a cluster: {error}") from error


def select_local_devices(environment: Mapping[str, str]) -> list[int] | None:
    """Divides a node's GPUs among its Slurm or Open MPI tasks. By default JAX gives each task only one.

    Args:
        environment: This task's environment variables.

    Returns:
        The `local_device_ids` of `jax.distributed.initialize`: indices into the visible GPUs, an empty list for all of
        them, or None for JAX's default.
    """
    if "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        task_count = int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
        task_index = int(environment["OMPI_COMM_WORLD_LOCAL_RANK"])
    elif "SLURM_STEP_NUM_NODES" in environment:
        if "SLURM_GPUS_PER_TASK" in environment:  # Slurm makes only the task's own GPUs visible.
            return []
        task_count = math.ceil(int(environment["SLURM_NTASKS"]) / int(environment["SLURM_STEP_NUM_NODES"]))
        task_index = int(environment["SLURM_LOCALID"])
    else:
        return None
    if task_count == 1:
        return []
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return None
    gpus_per_task = len(environment["CUDA_VISIBLE_DEVICES"].split(",")) // task_count
    # Fewer visible GPUs than tasks means that the launcher has already bound them, and gives the empty list.
    return list(range(task_index * gpus_per_task, (task_index + 1) * gpus_per_task))


def is_leader() -> bool:
    """Returns whether this is process 0, which writes the logs, the model and the results."""
    return jax.process_index() == 0


def get_local_slice(row_count: int) -> slice:
    """Returns this process's contiguous part of `row_count` rows. The parts' sizes differ by at most 1."""
    process_index, process_count = jax.process_index(), jax.process_count()
    return slice(row_count * process_index // process_count, row_count * (process_index + 1) // process_count)


def gather_local_slices(local_rows: np.ndarray, row_count: int) -> np.ndarray:
    """Concatenates the rows of all processes.

    Args:
        local_rows: The rows in this process's `get_local_slice(row_count)`, of shape (local_row_count, width).
        row_count: The total number of rows.

    Returns:
        An array of shape (row_count, width), equal in every process.
    """
    process_count = jax.process_count()
    if process_count == 1:
        return local_rows
    slice_sizes = np.diff(row_count * np.arange(process_count + 1) // process_count)
    padded_rows = np.pad(local_rows, [(0, slice_sizes.max() - len(local_rows)), (0, 0)])
    gathered = multihost_utils.process_allgather(padded_rows)
    return np.concatenate([rows[:size] for rows, size in zip(gathered, slice_sizes, strict=True)])


@contextlib.contextmanager
def synchronize_failures() -> Iterator[None]:
    """Waits for all processes at the end of the block, and raises `InputError` if the block raised in another one."""
    failed = True
    try:
        yield
        failed = False
    finally:
        if jax.process_count() > 1:
            failed_processes = np.flatnonzero(multihost_utils.process_allgather(np.array(failed)))
            if len(failed_processes) and not failed:
                raise InputError(f"Process {failed_processes[0]} failed. Its output gives the cause.")


def run_on_leader(action: Callable[[], object]) -> None:
    """Calls `action` in process 0 while the other processes wait. If it raises, all processes raise."""
    with synchronize_failures():
        if is_leader():
            action()


class ActionSynchronizer:
    """Makes all processes take the same action, such as saving or stopping, at the same training step."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._compute_maximum = jax.jit(lambda actions: actions.max(), out_shardings=get_replicated_sharding(mesh))
        self._pending_action: jax.Array | int = 0

    def __call__(self, action: int) -> int:
        """Returns the maximum `action` over all processes, one call late if process_count > 1 so that none blocks."""
        if jax.process_count() == 1:
            return action
        actions = shard_batch(np.full(len(self._mesh.local_devices), action, np.int32), self._mesh)
        previous_action, self._pending_action = self._pending_action, self._compute_maximum(actions)
        return int(previous_action)
