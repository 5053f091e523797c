"""Kernel matrices of ragged sets against fixed anchor sets: in blocks of few shapes, on every local device."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec
from jaxtyping import Array, Float

from ish_jax.data.sets import Sets, get_set_sizes
from ish_jax.kernels.pairwise import (
    GAMMA_G,
    SetSummary,
    compute_squared_log_distance,
    compute_structural_kernel,
    summarize_set,
)

_POINTS_PER_BLOCK = 1024
_POINTS_PER_ANCHOR_BLOCK = 512
_BLOCKS_IN_FLIGHT = 2
_MAX_UNBATCHED_SETS = 8  # Up to this many sets are faster one at a time than padded to a block.
# Batches of eigendecompositions wait for XLA's CPU threads while holding one, so two at once can deadlock.
_DEVICE_LOCK = threading.Lock()


class KernelMatrices(NamedTuple):
    """Matrices of shape (sets, anchors). A kernel that is disabled has no columns."""

    structural: Float[np.ndarray, "sets anchors"]
    squared_log_distances: Float[np.ndarray, "sets anchors"]


def compute_gamma_s(squared_log_distances: Float[np.ndarray, "anchors anchors"]) -> float:
    """Returns the mean distance between anchors. The lower bound suppresses rounding error if all are equal."""
    count = len(squared_log_distances)
    distances = np.sqrt(squared_log_distances[~np.eye(count, dtype=bool)])
    return max(float(distances.sum()) / max(distances.size, 1), 0.01)


def compute_statistical_kernel(squared_log_distances: np.ndarray, gamma_s: float) -> np.ndarray:
    """Applies Eq. 3 to each element."""
    return np.exp(-squared_log_distances / (2 * gamma_s**2))


@cache
def create_block_programs(
    mesh: Mesh | AbstractMesh, *, structural: bool, statistical: bool, affinity: bool
) -> tuple[Callable[..., SetSummary], Callable[..., list[Array]]]:
    """Returns programs that summarize a block of sets and compare it with a block of anchors, sharded over `mesh`."""

    def compare_pair(x: SetSummary, y: SetSummary, gamma_g: Array) -> list[Array]:
        return [
            compute_structural_kernel(x, y, gamma_g) if structural else jnp.zeros_like(x.weights[0]),
            compute_squared_log_distance(x, y) if statistical else jnp.zeros_like(x.weights[0]),
        ]

    def compare_block(sets: SetSummary, anchors: SetSummary, gamma_g: Array) -> list[Array]:
        compare_all_pairs = jax.vmap(jax.vmap(partial(compare_pair, gamma_g=gamma_g), (None, 0)), (0, None))
        if anchors.points.shape[1] > 1:
            return compare_all_pairs(sets, anchors)
        # With one-point anchors first, the cross product needs no transposing.
        return [matrix.T for matrix in compare_all_pairs(anchors, sets)]

    batch_spec, replicated_spec = PartitionSpec(mesh.axis_names), PartitionSpec()
    summaries = jax.vmap(partial(summarize_set, affinity=affinity and structural, statistical=statistical))
    return (
        jax.jit(jax.shard_map(summaries, mesh=mesh, in_specs=batch_spec, out_specs=batch_spec)),
        jax.jit(
            jax.shard_map(
                compare_block, mesh=mesh, in_specs=(batch_spec, replicated_spec, replicated_spec), out_specs=batch_spec
            )
        ),
    )


def get_padded_size(size: int) -> int:
    """Rounds `size` up to a power of two up to 8, then to a multiple of 8, then to four sizes per octave."""
    octave = 1 << (size - 1).bit_length()
    step = min(octave, max(8, octave // 8))
    return -(-size // step) * step


def _iterate_blocks(
    sets: Sets, get_block_size: Callable[[int], int]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields the indices, padded points and sizes of blocks of sets. Largest first, so only the last is short."""
    remaining_indices = np.argsort(-get_set_sizes(sets), kind="stable")
    while len(remaining_indices):
        size = get_padded_size(len(sets[remaining_indices[0]]))
        count = get_block_size(size)
        indices, remaining_indices = remaining_indices[:count], remaining_indices[count:]
        points, sizes = np.zeros((count, size, sets[0].shape[1]), np.float32), np.ones(count, np.int32)
        for block_index, index in enumerate(indices):
            sizes[block_index] = len(sets[index])
            points[block_index, : sizes[block_index]] = sets[index]
        yield indices, points, sizes


class Anchors:
    """Sets that other sets are compared with, stored on this process's devices.

    Args:
        sets: (n_i, d) arrays, standardized to unit total variance.
        structural: Whether to compute Eq. 1.
        statistical: Whether to compute the distances of Eq. 3.
        affinity: Whether Eq. 1 weights points by their affinity. If False, the weights are equal.
    """

    def __init__(self, sets: Sets, *, structural: bool = True, statistical: bool = True, affinity: bool = True) -> None:
        devices = np.array(jax.local_devices())
        mesh = Mesh(devices, ("sets",), (AxisType.Auto,))
        create_programs = partial(
            create_block_programs, structural=structural, statistical=statistical, affinity=affinity
        )
        self._summarize, self._compare = create_programs(mesh)
        self._device_count, self._anchor_count, self._kernel_flags = len(devices), len(sets), (structural, statistical)
        summarize_on_one_device, _ = create_programs(Mesh(devices[:1], ("sets",), (AxisType.Auto,)))
        replicated = jax.NamedSharding(mesh, PartitionSpec())

        def get_block_size(size: int) -> int:
            return _POINTS_PER_BLOCK if size == 1 else max(1, _POINTS_PER_ANCHOR_BLOCK // size)

        with _DEVICE_LOCK:
            self._blocks = [
                (indices, jax.block_until_ready(jax.device_put(summarize_on_one_device(points, sizes), replicated)))
                for indices, points, sizes in _iterate_blocks(sets, get_block_size)
            ]

    def compare(self, sets: Sets, gamma_g: float = GAMMA_G) -> KernelMatrices:
        """Returns the (sets, anchors) matrices of (n_i, d) `sets`. Concurrent calls run one at a time."""

        def get_block_size(size: int) -> int:
            return self._device_count * (1 if len(sets) <= _MAX_UNBATCHED_SETS else max(1, _POINTS_PER_BLOCK // size))

        matrices = [
            np.empty((len(sets), self._anchor_count * is_enabled), np.float32) for is_enabled in self._kernel_flags
        ]

        def compare_and_store(set_indices: np.ndarray, summaries: SetSummary) -> None:
            results = [self._compare(summaries, block, np.float32(gamma_g)) for _, block in self._blocks]
            for (anchor_indices, _), result in zip(self._blocks, results, strict=True):
                for matrix, block in zip(matrices, result, strict=True):
                    if matrix.size:
                        matrix[np.ix_(set_indices, anchor_indices)] = np.asarray(block)[
                            : len(set_indices), : len(anchor_indices)
                        ]

        # Concurrent blocks use the cores that each other's serial steps leave idle.
        with _DEVICE_LOCK, ThreadPoolExecutor(_BLOCKS_IN_FLIGHT) as executor:
            pending = []
            for set_indices, points, sizes in _iterate_blocks(sets, get_block_size):
                pending.append(
                    executor.submit(
                        compare_and_store, set_indices, jax.block_until_ready(self._summarize(points, sizes))
                    )
                )
                if len(pending) > _BLOCKS_IN_FLIGHT:
                    pending.pop(0).result()
            for future in pending:
                future.result()
        return KernelMatrices(*matrices)


def create_landmark_anchors(points: Float[np.ndarray, "landmarks d"], *, affinity: bool = False) -> Anchors:
    """Returns anchors of the structural kernel that are single points."""
    return Anchors(points[:, None], statistical=False, affinity=affinity)
