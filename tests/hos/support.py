"""Configs, batches and subprocesses for the tests of hos_jax."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

from hos_jax.data.sampler import Batch
from hos_jax.inference.model import Model
from hos_jax.inference.storage import read_model
from hos_jax.training.logs import read_metrics
from tests.hos import tiny

ROOT = Path(__file__).parents[2]
TINY = tiny.__file__
TIMEOUT_SECONDS = 600


def create_tiny_config(root="", recipe="paper", **fields):
    """Returns the tiny config for the dataset at `root`. A keyword such as `data__trial` sets `data.trial`."""
    config = tiny.get_config(recipe)
    config.data.root = str(root)
    for name, value in fields.items():
        section, _, field = name.rpartition("__")
        setattr(getattr(config, section) if section else config, field, value)
    return config


def create_random_batch(config, seed=0):
    """Returns a training batch whose images are random 8 x 8 blocks plus noise."""
    rng, images_per_identity = np.random.default_rng(seed), config.data.images_per_person
    batch_size = config.data.people * images_per_identity
    blocks = rng.integers(0, 256, (2, batch_size, config.model.height // 8, config.model.width // 8, 3))
    pixels = blocks.repeat(8, 2).repeat(8, 3)
    pixels = (pixels + rng.integers(-20, 20, pixels.shape)).clip(0, 255).astype(np.uint8)
    labels = np.arange(batch_size, dtype=np.int32) // images_per_identity
    return Batch(*pixels, labels, rng.integers(0, 2**32, (batch_size, 2), np.uint32))


def flatten_values(tree):
    """Concatenates the leaves of a pytree into one float64 vector."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)


def compute_relative_error(actual, expected):
    """Returns the L2 norm of the difference between two pytrees, divided by that of `expected`."""
    return np.linalg.norm(flatten_values(actual) - flatten_values(expected)) / np.linalg.norm(flatten_values(expected))


def read_weights(workdir):
    """Returns all variables of the stored model as one vector."""
    return flatten_values(read_model(workdir).variables)


def perturb_weights(model):
    """Returns a model with the same directory and another fingerprint."""
    variables = jax.tree.map(lambda value: 1.01 * value, model.stored.variables)
    return Model(model.stored._replace(variables=variables), directory=model.directory)


def read_metrics_file(workdir):
    """Parses metrics.jsonl. Unlike `read_metrics`, it fails on an invalid line."""
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def run_command(name, *arguments, **options):
    """Runs `python -m hos_jax.<name>` to completion and captures its output."""
    command_line = [sys.executable, "-m", f"hos_jax.{name}", *map(str, arguments)]
    return subprocess.run(command_line, capture_output=True, text=True, cwd=ROOT, timeout=TIMEOUT_SECONDS, **options)


@contextlib.contextmanager
def start_process(command_line, devices=1, **environment):
    """Yields a process that has `devices` CPU devices and the tests' compilation cache, and kills it afterwards."""
    environment = os.environ | environment | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    environment["JAX_COMPILATION_CACHE_DIR"] = jax.config.jax_compilation_cache_dir
    command_line = list(map(str, command_line))
    with subprocess.Popen(
        command_line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process):
    """Polls `condition` until it is true. Fails if `process` exits first, or on a timeout."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def wait_for_step(workdir, step, process):
    """Waits until `process`, and not an earlier start of the run, has logged `step` or a later step."""
    earlier_records = read_metrics(workdir)

    def is_step_logged():
        records = read_metrics(workdir)
        return len(records) >= step and records[-1] not in earlier_records

    wait_until(is_step_logged, process)


def find_free_address():
    """Returns `127.0.0.1:<port>` with an unused port."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"
