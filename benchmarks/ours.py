"""The product's own training step and embedding call, under their default settings, on one device."""

import functools
import time
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import Workload
from hos_jax.config import Config, with_variants
from hos_jax.data.provenance import Provenance
from hos_jax.data.sampler import Batch
from hos_jax.experiments.cost import count_flops
from hos_jax.inference.model import Model, embed_pixels
from hos_jax.inference.storage import StoredModel
from hos_jax.model.network import initialize_variables
from hos_jax.ops.device import select_compute_policy
from hos_jax.parallel.mesh import create_mesh, replicate, shard_batch
from hos_jax.training.devices import needs_remat
from hos_jax.training.step import TrainStep


def uses_bfloat16() -> bool:
    """Returns whether the default precision on this device is bfloat16."""
    return select_compute_policy().bfloat16


def measure_matrix_rate() -> float:
    """Returns the GFLOP/s of one large matrix product, whose operands already have the product's dtype."""
    size, policy = 2048 if jax.default_backend() == "cpu" else 8192, select_compute_policy()
    matrix = jax.random.normal(jax.random.key(0), (size, size), policy.precision)
    product = jax.jit(functools.partial(jnp.matmul, preferred_element_type=policy.activation_dtype))
    return 2e-9 * size**3 / min(timeit.repeat(lambda: product(matrix, matrix).block_until_ready(), number=1, repeat=8))


def _create_pixels(config: Config, count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, (count, config.model.height, config.model.width, 3), np.uint8)


def _create_workload(call: Callable[[], object], flop: float, compile_seconds: float = 0.0) -> Workload:
    def device_bytes() -> int:
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]

    return Workload(call, flop / 1e9, compile_seconds, None if jax.default_backend() == "cpu" else device_bytes)


def prepare_training(recipe: str, num_classes: int, identity_count: int) -> Workload:
    """Returns a training step. Each call takes uint8 images from the host, augments them and updates the weights."""
    config, mesh = with_variants(Config(), recipe), create_mesh(jax.devices()[:1])
    batch_size = config.data.images_per_person * identity_count
    config.data.people, policy = identity_count, select_compute_policy(config.precision)
    train_step = TrainStep(config, num_classes, policy, needs_remat(config, policy, 1))
    state = replicate(train_step.create_state(initialize_variables(config.model, num_classes, 0)), mesh)
    seeds = np.arange(2 * batch_size, dtype=np.uint32).reshape(batch_size, 2)
    batch = Batch(
        _create_pixels(config, batch_size, 0),
        _create_pixels(config, batch_size, 1),
        np.arange(batch_size, dtype=np.int32) // config.data.images_per_person,
        seeds,
    )
    start_time = time.perf_counter()
    traced = train_step.jit(mesh).trace(state, shard_batch(batch, mesh), jnp.float32(0))
    step = traced.lower().compile()
    compile_seconds = time.perf_counter() - start_time

    def call() -> None:
        nonlocal state
        state, metrics = step(state, shard_batch(batch, mesh), np.float32(1e-3))
        if metrics["skipped"]:
            raise FloatingPointError("The benchmark's step gave NaN.")

    return _create_workload(call, count_flops(traced.jaxpr.jaxpr) / batch_size, compile_seconds)


def prepare_embedding(recipe: str, num_classes: int, count: int, precision: str = "auto") -> Workload:
    """Returns an embedding call without the mirrored pass, so that it makes one pass as the baseline does."""
    config = with_variants(Config(), recipe)
    variables = initialize_variables(config.model, num_classes, 0)
    model = Model(StoredModel(config, num_classes, variables, Provenance(), {}), precision)
    call = functools.partial(model.embed, _create_pixels(config, count, 0), "visible", flip=False)
    if precision == "int8":
        return Workload(call)
    embed = functools.partial(embed_pixels, model.network, infrared=False, flip=False)
    traced = jax.make_jaxpr(embed)(model._variables, _create_pixels(config, 1, 0))
    return _create_workload(call, count_flops(traced.jaxpr))
