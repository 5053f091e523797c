"""The progress bar, metrics.jsonl and TensorBoard, written without blocking the device."""

import collections
import json
import logging
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from etils import epath
from tqdm import tqdm

from hos_jax.parallel import hosts
from ish_jax.io.errors import InputError
from ish_jax.io.files import is_bucket_path, write_bytes_atomic

_logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
MAX_CONSECUTIVE_SKIPPED_STEPS = 10


def read_metrics(workdir: epath.Path) -> list[dict[str, Any]]:
    """Returns one record for each logged step of a run. A line that is unfinished or damaged is left out."""
    metrics_file = workdir / METRICS_FILE
    if not metrics_file.exists():
        return []
    records = []
    for line_number, line in enumerate(metrics_file.read_bytes().split(b"\n")[:-1], 1):
        try:
            record = json.loads(line)
            records.append(record | {"step": int(record["step"])})
        except (ValueError, KeyError, TypeError, RecursionError):
            _logger.warning("Skipped line %d of %s, which is damaged.", line_number, metrics_file)
    return records


class _MetricWriter:
    """Writes metrics.jsonl and TensorBoard events. A bucket cannot append, so it gets local files on each flush."""

    def __init__(self, workdir: epath.Path, start_step: int) -> None:
        from tensorboardX import SummaryWriter

        self._workdir = workdir
        self._temporary_directory = tempfile.TemporaryDirectory()
        self._local_directory = Path(self._temporary_directory.name if is_bucket_path(workdir) else workdir)
        # The steps after the checkpoint are about to be repeated.
        kept_lines = [json.dumps(record) + "\n" for record in read_metrics(workdir) if record["step"] <= start_step]
        write_bytes_atomic(self._local_directory / METRICS_FILE, "".join(kept_lines).encode())
        self._metrics_stream = (self._local_directory / METRICS_FILE).open("a", buffering=1)
        self._summary_writer = SummaryWriter(str(self._local_directory / "tensorboard"), purge_step=start_step + 1)

    def write(self, step: int, values: dict[str, Any]) -> None:
        self._metrics_stream.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            if value is not None:
                self._summary_writer.add_scalar(name, float(value), step)

    def flush(self) -> None:
        os.fsync(self._metrics_stream.fileno())
        self._summary_writer.flush()
        if is_bucket_path(self._workdir):
            for file in [self._local_directory / METRICS_FILE, *self._local_directory.glob("tensorboard/*")]:
                write_bytes_atomic(self._workdir / file.relative_to(self._local_directory), file.read_bytes())

    def close(self) -> None:
        with self._temporary_directory, self._metrics_stream:
            self._summary_writer.close()
            self.flush()


class Logs:
    """The logs of one start of a run. Every process checks for non-finite values; only process 0 writes.

    Args:
        workdir: The run directory.
        start_step: The number of completed steps. Records of later steps are discarded.
        stop_step: The step at which the progress bar is full.
    """

    def __init__(self, workdir: epath.Path, start_step: int, stop_step: int) -> None:
        self._writer = _MetricWriter(workdir, start_step) if hosts.is_leader() else None
        self._progress_bar = tqdm(
            desc="Training",
            initial=start_step,
            total=stop_step,
            unit="step",
            mininterval=0.5 if sys.stderr.isatty() else 10,
            smoothing=0.7,  # The compilation time soon leaves the moving average.
            miniters=1,
            disable=not self._writer,
        )
        self._pending_steps: collections.deque[tuple[int, dict[str, Any]]] = collections.deque()
        self._consecutive_skipped_steps = 0
        self._last_write_time = time.monotonic()

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        """Queues a step's metrics, and writes the previous step's, which the device has finished.

        Args:
            step: The number of completed steps, including this one.
            metrics: Scalars, on the device or the host. They include "loss" and "skipped".

        Raises:
            InputError: If `MAX_CONSECUTIVE_SKIPPED_STEPS` consecutive steps were skipped.
        """
        self._pending_steps.append((step, metrics))
        while len(self._pending_steps) > 1:
            self._write_step(*self._pending_steps.popleft())

    def flush(self) -> None:
        """Writes all queued steps to the disk or the bucket."""
        while self._pending_steps:
            self._write_step(*self._pending_steps.popleft())
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        """Closes the progress bar and the files. Queued steps are not written."""
        self._progress_bar.close()
        if self._writer:
            self._writer.close()

    def _write_step(self, step: int, metrics: dict[str, Any]) -> None:
        values = {name: float(value) for name, value in jax.device_get(metrics).items()}
        non_finite_names = [name for name, value in values.items() if not math.isfinite(value)]
        skipped = bool(values["skipped"])
        previous_time, self._last_write_time = self._last_write_time, time.monotonic()
        if self._writer:
            status = {"skipped": skipped, "seconds": round(self._last_write_time - previous_time, 4)}
            self._writer.write(step, values | dict.fromkeys(non_finite_names) | status)
        self._progress_bar.set_postfix(loss=f"{values['loss']:.2f}", refresh=False)
        self._progress_bar.update()

        self._consecutive_skipped_steps = self._consecutive_skipped_steps + 1 if skipped else 0
        if skipped:
            cause = f"NaN or infinity in {', '.join(non_finite_names) or 'the batch statistics'}"
            self._progress_bar.write(f"Step {step} was skipped: {cause}.", sys.stderr)
            if self._consecutive_skipped_steps == MAX_CONSECUTIVE_SKIPPED_STEPS:
                raise InputError(
                    f"{MAX_CONSECUTIVE_SKIPPED_STEPS} steps in a row gave {cause}. Saved checkpoints are finite. "
                    "Try a lower --config.optimizer.learning_rate."
                )
