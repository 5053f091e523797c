"""Asynchronous, atomic Orbax checkpoints of the training state.

Orbax restores damaged array data without an error. Each checkpoint therefore gets a file with the SHA-256 digests of
its other files, and only a mismatch with those digests counts as damage.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import posixpath
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etils import epath
from orbax.checkpoint import v1 as ocp

from hos_jax.parallel import hosts
from hos_jax.training.lease import get_uncached_filesystem
from ish_jax.io.errors import InputError
from ish_jax.io.files import is_bucket_path, write_json

_logger = logging.getLogger(__name__)

DIGEST_FILE = "digests.json"
_COMMIT_FILE = "commit_success.txt"  # Orbax writes it last. In a bucket, an unfinished checkpoint has its final name.


class Checkpoints:
    """The checkpoints of one run. The newest two are kept, so that one remains if the other is damaged.

    Every process of a job must call each method.

    Args:
        directory: The directory, local or in a bucket, that has one subdirectory for each saved step.
    """

    def __init__(self, directory: epath.Path) -> None:
        # Orbax needs an absolute path, but `resolve` would turn a bucket's URL into a local path.
        self._directory = directory if is_bucket_path(directory) else directory.resolve()
        self._executor = ThreadPoolExecutor(1)
        self._pending_digests: Future | None = None

    @functools.cached_property
    def _checkpointer(self) -> ocp.training.Checkpointer:
        """Created on first use, since it reads the metadata of every step, and damaged ones must be gone by then."""
        return ocp.training.Checkpointer(
            self._directory,
            preservation_policy=ocp.training.preservation_policies.LatestN(2),
            cleanup_tmp_directories=True,
        )

    def restore(self, get_abstract_state: Callable[[int], Any]) -> tuple[int, Any]:
        """Moves damaged checkpoints out of the directory, and loads the newest remaining one.

        Args:
            get_abstract_state: Maps a step to the pytree of `jax.ShapeDtypeStruct` that its state has.

        Returns:
            The step and its state, or (0, None) if there is no checkpoint.

        Raises:
            InputError: If every checkpoint is damaged, or loading fails for another reason. Nothing is moved then.
        """
        hosts.run_on_leader(self._move_damaged_checkpoints)
        if self._checkpointer.latest is None:
            return 0, None
        step = self._checkpointer.latest.step
        abstract_state = get_abstract_state(step)
        try:
            return step, self._checkpointer.load(step, abstract_state)
        except Exception as error:  # Orbax and TensorStore raise many types, including Exception itself.
            raise InputError(
                f"Could not load the checkpoint {self._directory / str(step)}: {_summarize_error(error)}\n"
                "It is unchanged. Fix the cause and run the command again, or move it away to use the previous one."
            ) from error

    def save(self, step: int, state: Any) -> None:
        """Starts to save the pytree `state` in the background, after the previous save has finished."""
        self.wait()
        with self._report_write_errors():
            response = self._checkpointer.save_async(step, state, force=True)
        if hosts.is_leader():
            self._pending_digests = self._executor.submit(self._write_digests, step, response)

    def wait(self) -> None:
        """Blocks until the last checkpoint and its digests are written. Raises `OSError` if writing failed."""
        pending_digests, self._pending_digests = self._pending_digests, None
        with self._report_write_errors():
            if pending_digests:
                pending_digests.result()
            self._checkpointer.wait()

    def close(self) -> None:
        """Waits for the last save and stops the background threads."""
        with self._executor:
            if "_checkpointer" in vars(self):
                self.wait()
                self._checkpointer.close()

    def _write_digests(self, step: int, save_response: Any) -> None:
        save_response.result()
        step_directory = self._directory / str(step)
        digests = {name: _compute_digest(step_directory / name) for name in _list_files(step_directory)}
        write_json(step_directory / DIGEST_FILE, digests, private=False)

    def _move_damaged_checkpoints(self) -> None:
        step_directories, damaged_directories = self._list_finished_checkpoints(), []
        for step_directory in step_directories:
            if damaged_file := _find_damaged_file(step_directory):
                _logger.warning("The checkpoint of step %s is damaged in %s.", step_directory.name, damaged_file)
                damaged_directories.append(step_directory)
        if damaged_directories and damaged_directories == step_directories:
            raise InputError(f"Every checkpoint in {self._directory} is damaged. Pass another --workdir.")
        for step_directory in damaged_directories:
            destination = self._directory.parent / f"damaged-checkpoint-{step_directory.name}-{int(time.time())}"
            step_directory.rename(destination)
            _logger.warning("Moved %s to %s.", step_directory, destination)

    def _list_finished_checkpoints(self) -> list[epath.Path]:
        if not self._directory.exists():
            return []
        return [
            path
            for path in self._directory.iterdir()
            if path.name.isdecimal() and any((path / name).exists() for name in (_COMMIT_FILE, DIGEST_FILE))
        ]

    @contextlib.contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = "No space left on device" if "No space left" in str(error) else _summarize_error(error)
            raise OSError(
                f"Could not save a checkpoint in {self._directory}; earlier ones are intact. {cause}"
            ) from error


def _find_damaged_file(step_directory: epath.Path) -> str | None:
    """Returns the name of a file that is missing or differs from its digest, or None.

    A checkpoint without digests passes: format 1 has none, and a kill can fall between the commit and the digests.
    """
    filenames = _list_files(step_directory)
    if DIGEST_FILE not in filenames:
        return None
    try:
        digests = dict(json.loads((step_directory / DIGEST_FILE).read_bytes()))
    except (ValueError, TypeError, RecursionError):
        return DIGEST_FILE
    for name, digest in digests.items():
        if name not in filenames or _compute_digest(step_directory / name) != digest:
            return name or DIGEST_FILE
    return None


def _list_files(directory: epath.Path) -> list[str]:
    """Returns the relative paths of all files below `directory`."""
    filesystem = get_uncached_filesystem(directory)
    root = filesystem.info(os.fspath(directory))["name"]
    return [posixpath.relpath(path, root) for path in filesystem.find(root) if not path.endswith("/")]


def _compute_digest(file: epath.Path) -> str:
    with get_uncached_filesystem(file).open(os.fspath(file), "rb") as stream:
        digest = hashlib.sha256()
        while block := stream.read(2**24):
            digest.update(block)
    return digest.hexdigest()


def _summarize_error(error: Exception) -> str:
    """Truncates the message, since TensorStore's include the whole array specification."""
    return f"{type(error).__name__}: {str(error)[:500]}"
