"""Times commands, and implementations in alternating rounds.

Each runs in its own process, with its own allocator and peak memory.
"""

import contextlib
import ctypes
import multiprocessing
import os
import platform
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import psutil


class Workload(NamedTuple):
    """A call to time.

    Attributes:
        call: Processes one batch of items, and blocks until it is done.
        gflop: The operations for each item.
        compile_seconds: The time that was spent before the first call.
        device_bytes: Returns the peak memory on an accelerator. If None, the peak resident size is reported.
        free_memory: Frees an accelerator's memory after each round, for the other implementations.
    """

    call: Callable[[], object]
    gflop: float | None = None
    compile_seconds: float = 0.0
    device_bytes: Callable[[], int] | None = None
    free_memory: Callable[[], None] = lambda: None


class Implementation(NamedTuple):
    """A picklable function that sets up an implementation in its process, and that process's `GLIBC_TUNABLES`."""

    prepare: Callable[[], Workload]
    allocator: str = ""


_workload: Workload  # set in each worker process


def run_command(command_line: str) -> tuple[float, float]:
    """Runs `python -m <command_line>`, and returns its seconds and its peak resident size in gigabytes."""
    start_time, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([sys.executable, "-m", *command_line.split()], stdout=output, stderr=output)
        while process.poll() is None:  # ru_maxrss would include the memory of this process, which it forked from
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
        if process.returncode:
            output.seek(0)
            raise SystemExit(f"{command_line}\n{output.read().decode()}")
    return time.perf_counter() - start_time, peak_bytes / 1e9


def start_worker_process(glibc_tunables: str) -> ProcessPoolExecutor:
    """Returns an executor with one running worker process, whose `GLIBC_TUNABLES` is `glibc_tunables`."""
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, GLIBC_TUNABLES=glibc_tunables):
        executor.submit(os.getpid).result()  # spawns the worker while the variable is set
    return executor


def time_implementations(
    implementations: dict[str, Implementation], round_count: int, item_count: int
) -> dict[str, dict[str, Any]]:
    """Times each implementation once in each round, after a warm-up call.

    Args:
        implementations: The implementations by name.
        round_count: The number of rounds.
        item_count: The number of items that one call processes.

    Returns:
        For each name, the median `seconds` for an item, the value of each of the `rounds`, the `warm_up` seconds,
        `peak_gb` and `gflop`.
    """
    timings: dict[str, list[tuple[float, float]]] = {name: [] for name in implementations}
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(start_worker_process(each.allocator)) for name, each in implementations.items()
        }
        for name, worker in workers.items():
            worker.submit(_prepare_workload, implementations[name].prepare).result()
        for _ in range(round_count):
            for name, worker in workers.items():
                timings[name].append(worker.submit(_time_round).result())
        return {name: worker.submit(_summarize, timings[name], item_count).result() for name, worker in workers.items()}


def _prepare_workload(prepare: Callable[[], Workload]) -> None:
    global _workload
    _workload = prepare()


def _time_round() -> tuple[float, float]:
    """Returns the seconds of the warm-up call and of the timed call."""
    warm_up_start = time.perf_counter()
    _workload.call()
    start_time = time.perf_counter()
    _workload.call()
    end_time = time.perf_counter()
    _workload.free_memory()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # The scratch memory of four training steps would not fit in 24 GB.
    return start_time - warm_up_start, end_time - start_time


def _summarize(timings: list[tuple[float, float]], item_count: int) -> dict[str, Any]:
    median_seconds = statistics.median(seconds for _, seconds in timings)
    resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": median_seconds / item_count,
        "rounds": [seconds / item_count for _, seconds in timings],
        "warm_up": _workload.compile_seconds + max(0, timings[0][0] - median_seconds),
        "peak_gb": (_workload.device_bytes() if _workload.device_bytes else resident_bytes) / 1e9,
        "gflop": _workload.gflop,
    }
