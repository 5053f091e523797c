"""What all commands share: the listing, startup, cluster options and messages."""

import argparse
import logging
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import hos_jax
from hos_jax import InputError
from hos_jax.__main__ import COMMAND_MODULES
from hos_jax.cli import command
from hos_jax.parallel import hosts

SLURM = {"SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


@pytest.fixture
def jax_settings(monkeypatch):
    """Records the calls of `jax.config.update` and `jax.distributed.initialize` in place of making them."""
    settings = {}
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", None)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **keywords: settings.update(keywords))
    monkeypatch.setattr(os, "environ", {"HOS_JAX_CACHE": os.environ["HOS_JAX_CACHE"]})
    return settings


def test_package_lists_every_command_without_importing_jax():
    package = Path(hos_jax.__file__).parent
    modules = {path.stem for path in package.glob("[a-z]*.py")}
    modules |= {f"{path.parent.name}.__main__" for path in package.glob("*/__main__.py")}
    assert set(COMMAND_MODULES) == modules
    arguments = [sys.executable, "-X", "importtime", "-m", "hos_jax"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert all(f"python -m hos_jax.{name.removesuffix('.__main__')} " in result.stdout for name in modules)
    assert "jax" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_every_public_name_resolves():
    assert {"fit", "load", "Config", "InputError"} <= set(dir(hos_jax))
    assert all(callable(getattr(hos_jax, name)) for name in hos_jax.__all__)


def test_control_characters_are_escaped_in_errors_and_logs(monkeypatch, capsys):
    def main():
        logging.getLogger("hos_jax.data").warning("Skipped %s.", "a\x1b[2J.jpg")
        raise InputError("Could not read b\r\x9b.jpg.")

    for name in ("hos_jax", "ish_jax"):
        for attribute, value in {"handlers": [], "propagate": True, "level": logging.NOTSET}.items():
            monkeypatch.setattr(logging.getLogger(name), attribute, value)
    monkeypatch.setattr(command, "restart_with_huge_pages", lambda: None)
    with pytest.raises(SystemExit) as exit_info:
        command.run(main)
    assert exit_info.value.code == r"error: Could not read b\r\x9b.jpg."
    assert capsys.readouterr().err == "Skipped a\\x1b[2J.jpg.\n"


def test_single_host_command_does_not_wait_for_tpu_slice(jax_settings):
    os.environ["TPU_HOST_BOUNDS"] = "2,2,1"
    command.initialize_jax()
    assert os.environ["TPU_HOST_BOUNDS"] == os.environ["TPU_PROCESS_BOUNDS"] == "1,1,1"
    assert jax_settings["jax_compilation_cache_dir"].startswith(os.environ["HOS_JAX_CACHE"])


@pytest.mark.parametrize(("workdir", "expected"), [("gs://bucket/run", "gs://bucket/run/compiled"), (None, None)])
def test_distributed_job_uses_shared_compilation_cache_or_none(jax_settings, workdir, expected):
    os.environ.update(SLURM)
    command.initialize_jax(argparse.Namespace(distributed=True, workdir=workdir))
    assert jax_settings.get("jax_compilation_cache_dir") == expected
    assert jax_settings["local_device_ids"] == []
    assert "TPU_PROCESS_BOUNDS" not in os.environ


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SLURM, []),
        (SLURM | {"SLURM_NTASKS": "4", "SLURM_LOCALID": "1"}, [2, 3]),
        (SLURM | {"SLURM_NTASKS": "8", "SLURM_LOCALID": "3"}, [3]),
        (SLURM | {"SLURM_NTASKS": "8", "SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "3"}, []),
        (SLURM | {"SLURM_NTASKS": "4", "SLURM_LOCALID": "1", "SLURM_GPUS_PER_TASK": "4"}, []),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, []),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}, None),
        ({}, None),
    ],
)
def test_tasks_of_node_share_all_of_its_gpus(environment, expected):
    assert hosts.select_local_devices(environment) == expected


@pytest.mark.parametrize(
    ("arguments", "message"), [(("127.0.0.1:1234", None, 0), "together"), (("127.0.0.1", 2, 0), "HOST:PORT")]
)
def test_invalid_cluster_options_are_refused(jax_settings, arguments, message):
    with pytest.raises(InputError, match=message):
        hosts.join_cluster(*arguments)
    assert jax_settings == {}
