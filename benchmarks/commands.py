"""Times each command and its Python call end to end, on a small input and on one ten times as large.

The demo's network is narrow, so the overhead around it dominates. An unreported first round compiles the programs for
the small input. Training on more identities still compiles its own step.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.jobs import Job, create_jobs, write_inputs
from benchmarks.timing import run_command
from hos_jax.cli.command import initialize_jax
from ish_jax.io.files import get_cache_directory
from ish_jax.io.text import format_table

type Measurement = tuple[float | None, float | None, float | None]  # the command's seconds and GB, the call's seconds


@contextlib.contextmanager
def enter_scratch_directory(workdir: Path, pretrained_cache: Path) -> Iterator[None]:
    """Changes to an empty directory with a copy of the model in `run`, and a cache with only the pretrained model."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        shutil.copytree(workdir, "run", ignore=shutil.ignore_patterns("checkpoints", "calibration.json"))
        os.environ["HOS_JAX_CACHE"] = os.path.join(directory, "cache")
        os.mkdir("cache")
        os.symlink(pretrained_cache, "cache/pretrained")
        yield


def time_job(job: Job) -> Measurement:
    """Runs the job's setup, and then times its command and its call."""
    job.setup()
    command_seconds, gigabytes = run_command(job.command_line) if job.command_line else (None, None)
    if job.call is None:
        return command_seconds, gigabytes, None
    start_time = time.perf_counter()
    job.call()
    return command_seconds, gigabytes, time.perf_counter() - start_time


def time_jobs(scale: int, name_prefixes: tuple[str, ...]) -> dict[str, Measurement]:
    """Returns the measurement of each job with one of `name_prefixes`, and of the jobs whose outputs they read."""
    write_inputs(scale)
    jobs, measurements = create_jobs(scale), dict[str, Measurement]()

    def measure_job(name: str) -> None:
        if name in jobs and name not in measurements:
            measure_job(jobs[name].requires)
            measurements[name] = time_job(jobs[name])
            print(format_table([[name, f"scale {scale}", *measurements[name]]], [], "plain", ".1f"), file=sys.stderr)

    for name in jobs:
        if name.startswith(name_prefixes):
            measure_job(name)
    return measurements


def main() -> None:
    """Prints the timings as a Markdown table."""
    parser = argparse.ArgumentParser("python -m benchmarks.commands", description=__doc__)
    parser.add_argument("--model", type=Path, default=Path("runs/demo"), help="a finished run of the demo")
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of the jobs to run, such as search or ISH")
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 1, 10], help="of each round (default: 1 1 10)")
    options = parser.parse_args()
    initialize_jax()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.fspath(get_cache_directory("compiled")))
    workdir, pretrained_cache, rounds = options.model.resolve(), get_cache_directory("pretrained"), {}
    for scale in options.scales:
        with enter_scratch_directory(workdir, pretrained_cache):
            rounds[scale] = time_jobs(scale, tuple(options.only))
    names = list(rounds[options.scales[0]])
    headers = ["", *(title for scale in rounds for title in (f"{scale}x: command, s", "GB", "Call, s"))]
    rows = [[name, *(value for measurements in rounds.values() for value in measurements[name])] for name in names]
    print(format_table(rows, headers, "markdown", ".1f"))
    jobs = create_jobs(1)
    if modules := {jobs[name].command_line.split()[0] for name in names if jobs[name].command_line}:
        print(f"The slowest --help takes {max(run_command(f'{module} --help')[0] for module in modules):.2f} s.")


if __name__ == "__main__":
    main()
