"""Locks a run directory, and refuses to overwrite it or to resume it with another config or other data."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from hos_jax.config import Config, parse_config, serialize_config
from hos_jax.data.provenance import Provenance
from hos_jax.inference.storage import CONFIG_FILE, MODEL_FILE
from hos_jax.parallel import hosts
from hos_jax.training.lease import lock_directory
from hos_jax.training.logs import METRICS_FILE
from ish_jax.io.errors import InputError
from ish_jax.io.files import compute_record_digest, is_temporary_file, write_json

FORMAT_VERSION = 2  # Format 1 has no digest of the record.
_MODEL_FILES = {MODEL_FILE, "best.safetensors"}
_RUN_FILES = {*_MODEL_FILES, CONFIG_FILE, METRICS_FILE, "initial.safetensors", "results.json", "checkpoints"}
# These may differ between starts of one run. The data is identified by its digest, not by its location.
_MUTABLE_FIELDS = {
    "name",
    "max_steps",
    "checkpoint_seconds",
    "remat",
    "precision",
    "data.root",
    "data.links",
    "data.official_galleries",
}


def get_default_workdir(config: Config) -> str:
    """Returns `runs/<name>`, with the trial appended for RegDB."""
    if config.data.layout == "regdb":
        return f"runs/{config.name}-trial{config.data.trial}"
    return f"runs/{config.name}"


@contextlib.contextmanager
def lock_workdir(workdir: epath.Path, config: Config, trained_on: Provenance) -> Iterator[None]:
    """Holds a run directory for the duration of the block, and records the config in it. Every process must enter.

    Args:
        workdir: The run directory, local or in a bucket.
        config: The config of this start.
        trained_on: The training data of this start.

    Raises:
        InputError: If another trainer holds the directory, or `check_same_run` fails.
    """
    with contextlib.ExitStack() as exit_stack:

        def acquire_workdir() -> None:
            exit_stack.enter_context(lock_directory(workdir))
            check_same_run(workdir, config, trained_on)
            for name in filter(is_temporary_file, _list_names(workdir)):  # left by a start that was killed
                (workdir / name).unlink()
            _write_run_record(workdir, config, trained_on)

        hosts.run_on_leader(acquire_workdir)
        yield


def check_same_run(workdir: epath.Path, config: Config, trained_on: Provenance) -> None:
    """Checks that training in `workdir` either starts a new run or resumes the same one.

    Args:
        workdir: The run directory, which need not exist.
        config: The config of this start.
        trained_on: The training data of this start.

    Raises:
        InputError: If `workdir` holds files that training would overwrite. The message names each field that differs.
    """
    filenames = _list_names(workdir) & _RUN_FILES
    if not filenames:
        return
    stored_config, stored_digest = _read_run_record(workdir)
    stored_values = _get_immutable_values(stored_config)
    differences = [
        f"{name} was {stored_values.get(name)!r} and is now {value!r}"
        for name, value in _get_immutable_values(config).items()
        if value != stored_values.get(name)
    ]
    if not trained_on.matches_digest(stored_digest):
        differences.append("the training images differ")
    is_resumable = has_checkpoint(workdir)
    if differences and (is_resumable or filenames & _MODEL_FILES):
        raise InputError(f"{workdir} holds another run: {'; '.join(differences)}. Pass another --workdir.")
    if MODEL_FILE in filenames and not is_resumable:
        raise InputError(f"{workdir} holds a model but no checkpoint to continue from. Pass another --workdir.")


def has_checkpoint(workdir: epath.Path) -> bool:
    """Returns whether `workdir` holds a checkpoint of any step."""
    return any(name.isdecimal() for name in _list_names(workdir / "checkpoints"))


def read_data_digest(workdir: epath.Path) -> str:
    """Returns the digest of the run's training data, or "" if `workdir` has no readable config.json."""
    try:
        return _read_run_record(workdir)[1]
    except InputError:  # `check_same_run` reports it if the directory holds a run.
        return ""


def _write_run_record(workdir: epath.Path, config: Config, trained_on: Provenance) -> None:
    """Writes config.json, unless it already records this config and data."""
    data_digest = trained_on.digest
    if (workdir / CONFIG_FILE).exists():
        stored_config, stored_digest = _read_run_record(workdir)
        if trained_on.matches_digest(stored_digest):
            if serialize_config(stored_config) == serialize_config(config):
                return
            data_digest = stored_digest  # A digest of format 1 also tells `open_dataset` how the splits were drawn.
    record = {"format": FORMAT_VERSION, "data_digest": data_digest, "config": serialize_config(config)}
    write_json(workdir / CONFIG_FILE, record | {"sha256": compute_record_digest(record)})


def _read_run_record(workdir: epath.Path) -> tuple[Config, str]:
    """Returns the config and the data digest in config.json."""
    try:
        record = json.loads((workdir / CONFIG_FILE).read_bytes())
        if record["format"] <= FORMAT_VERSION:
            has_digest = record["format"] != 1 or "sha256" in record
            if has_digest and record["sha256"] != compute_record_digest(record):
                raise ValueError("The record does not match its digest.")
            return parse_config(record["config"]), record["data_digest"]
    except (
        FileNotFoundError,
        NotADirectoryError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise InputError(
            f"{workdir} holds files that training would overwrite, and its {CONFIG_FILE} is missing, damaged, edited "
            "or not that of a run. Pass another --workdir."
        ) from error
    raise InputError(f"{workdir} has format {record['format']}, which needs a newer release of hos_jax.")


def _get_immutable_values(config: Config) -> dict[str, Any]:
    return {
        name: value
        for name, value in flatten_dict(serialize_config(config), sep=".").items()
        if name not in _MUTABLE_FIELDS
    }


def _list_names(directory: epath.Path) -> set[str]:
    return {path.name for path in directory.iterdir()} if directory.exists() else set()
