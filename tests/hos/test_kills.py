"""A run that gets SIGKILL at random times. HOS_JAX_KILLS sets the number of kills."""

import json
import os
import sys
import time

import numpy as np

import hos_jax
from tests.hos.support import (
    TIMEOUT_SECONDS,
    TINY,
    create_tiny_config,
    read_metrics_file,
    read_weights,
    start_process,
    wait_for_step,
    wait_until,
)

KILL_COUNT = int(os.environ.get("HOS_JAX_KILLS", "3"))


def test_killed_run_ends_with_weights_of_uninterrupted_run(people, tmp_path):
    step_count, workdir, rng = 8 * KILL_COUNT, tmp_path / "killed", np.random.default_rng(0)
    hos_jax.fit(create_tiny_config(people, optimizer__steps=step_count), tmp_path / "uninterrupted")
    command_line = [sys.executable, "-m", "hos_jax.train", f"--config={TINY}", f"--config.data.root={people}"]
    command_line += [f"--workdir={workdir}", f"--config.optimizer.steps={step_count}", "--config.checkpoint_seconds=0"]
    for kill_index in range(KILL_COUNT):
        cache_directory = tmp_path / f"cache{kill_index // 10}"
        with start_process(command_line, HOS_JAX_CACHE=str(cache_directory)) as process:
            if kill_index % 10 == 0:  # The kill falls while a new image cache is being written.
                wait_until(lambda cache=cache_directory: any(path.is_file() for path in cache.rglob("*")), process)
            else:  # Every step is saved, so most of these kills fall during a save.
                wait_for_step(workdir, 5 * kill_index, process)
                time.sleep(rng.uniform(0, 0.4))
    with start_process(command_line, HOS_JAX_CACHE=str(cache_directory)) as process:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == 0, output
    assert json.loads((workdir / "results.json").read_text())["resumed_from_step"] > 0
    np.testing.assert_array_equal(read_weights(workdir), read_weights(tmp_path / "uninterrupted"))
    assert [record["step"] for record in read_metrics_file(workdir)] == list(range(1, step_count + 1))
