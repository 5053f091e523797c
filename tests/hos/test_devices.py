"""Several devices and processes, all on this machine's CPU and over loopback."""

import json
import pickle
import re
import signal
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import hos_jax
from hos_jax import Config, InputError
from hos_jax.config import DataConfig
from hos_jax.data.sampler import Batch
from hos_jax.model.network import get_variable_shapes
from hos_jax.ops.device import ComputePolicy
from hos_jax.parallel.mesh import AXIS
from hos_jax.training.devices import check_batch
from hos_jax.training.step import TrainStep
from tests.hos.one_step import one_step
from tests.hos.support import (
    TIMEOUT_SECONDS,
    TINY,
    compute_relative_error,
    create_tiny_config,
    find_free_address,
    read_metrics_file,
    start_process,
    wait_for_step,
)


def wait_for_success(*processes):
    outputs = [process.communicate(timeout=TIMEOUT_SECONDS) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs


@pytest.mark.parametrize("recipe", ["paper", "release", "strong"])
def test_step_does_not_depend_on_device_count(recipe, tmp_path):
    script, address = [sys.executable, "-m", "tests.hos.one_step"], find_free_address()
    with start_process([*script, tmp_path / "devices", recipe, "2,8,pmap"], devices=8) as process:
        expected = one_step(recipe, "1")
        wait_for_success(process)
    command_line = [*script, tmp_path / "processes", recipe, "all", address]
    with start_process([*command_line, 0]) as leader, start_process([*command_line, 1]) as follower:
        wait_for_success(leader, follower)
    results = pickle.loads((tmp_path / "devices").read_bytes()) | pickle.loads((tmp_path / "processes").read_bytes())
    assert list(results) == ["2", "8", "pmap", "all"]
    for placement, actual in results.items():
        for name, tolerance in {"loss": 1e-5, "statistics": 1e-5, "update": 1e-2}.items():
            assert compute_relative_error(actual[name], expected[name]) < tolerance, (placement, name)


def test_sigterm_to_one_process_saves_job_and_single_process_resumes(people, tmp_path):
    train = [sys.executable, "-m", "hos_jax.train", f"--config={TINY}", f"--config.data.root={people}"]
    train += [f"--workdir={tmp_path}", "--config.optimizer.steps=100000"]
    train += [f"--coordinator={find_free_address()}", "--process_count=2"]
    with (
        start_process([*train, "--process_index=0"]) as leader,
        start_process([*train, "--process_index=1"]) as follower,
    ):
        wait_for_step(tmp_path, 3, leader)
        follower.send_signal(signal.SIGTERM)
        outputs = [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in (leader, follower)]
    (step,) = {int(re.search(r"Saved step (\d+)", output)[1]) for output in outputs}
    assert read_metrics_file(tmp_path)[-1]["step"] == step
    assert (tmp_path / f"checkpoints/{step}/digests.json").exists()

    results = hos_jax.fit(create_tiny_config(people, optimizer__steps=100000, max_steps=step + 2), tmp_path)
    assert results["resumed_from_step"] == step
    assert [record["step"] for record in read_metrics_file(tmp_path)] == list(range(1, step + 3))

    evaluate = [sys.executable, "-m", "hos_jax.evaluate", f"--model={tmp_path}", f"--out={tmp_path}/distributed.json"]
    evaluate += [f"--coordinator={find_free_address()}", "--process_count=2", "--precision=float32"]
    with (
        start_process([*evaluate, "--process_index=0"], devices=2) as leader,
        start_process([*evaluate, "--process_index=1"], devices=2) as follower,
    ):
        wait_for_success(leader, follower)
    assert json.loads((tmp_path / "distributed.json").read_text())["mAP"] == pytest.approx(results["mAP"], abs=1e-3)


def test_sigterm_before_training_loop_stops_process():
    script = (
        "import signal; from hos_jax.parallel import hosts; "
        f"hosts.join_cluster({find_free_address()!r}, 1, 0); signal.raise_signal(signal.SIGTERM)"
    )
    with start_process([sys.executable, "-c", script]) as process:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == -signal.SIGTERM, output


def test_indivisible_batch_error_names_nearest_valid_sizes():
    check_batch(DataConfig(), 32)
    with pytest.raises(InputError, match=r"people=6 or --config.data.people=9\."):
        check_batch(DataConfig(), 3)
    with pytest.raises(InputError, match=r"people=16\. .*:pod"):
        check_batch(DataConfig(), 64)


@pytest.mark.parametrize("devices", [8, 32])
def test_full_step_lowers_for_tpu_without_exchanging_feature_maps(devices):
    config, mesh = Config(), AbstractMesh((devices,), (AXIS,), (AxisType.Auto,))
    train_step = TrainStep(config, 206, ComputePolicy(bfloat16=True))

    def create_spec(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes)))

    state = jax.tree.map(
        lambda x: create_spec(x.shape, x.dtype),
        jax.eval_shape(train_step.create_state, get_variable_shapes(config.model, 206)),
    )
    images = create_spec((32, 256, 128, 3), np.uint8, AXIS)
    batch = Batch(images, images, create_spec((32,), np.int32, AXIS), create_spec((32, 2), np.uint32, AXIS))
    exported = jax.export.export(train_step.jit(mesh), platforms=["tpu"])(state, batch, create_spec((), np.float32))
    assert exported.nr_devices == devices
    program = exported.mlir_module()
    gathered_shapes = re.findall(r"stablehlo.all_gather.*-> tensor<([\dx]+)x\w+>", program)
    gathered_sizes = [np.prod([int(size) for size in shape.split("x")]) for shape in gathered_shapes]
    assert max(gathered_sizes) == 32 * 8 * 3584  # MRIC's embeddings
    assert "all_to_all" not in program and "collective_permute" not in program
