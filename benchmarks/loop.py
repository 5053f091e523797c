"""Measures the training loop's overhead, and the time to the first batch when the image cache is already filled."""

import argparse
import collections
import functools
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import hos_jax
from benchmarks.timing import start_worker_process
from hos_jax.cli.allocator import HUGE_PAGES
from hos_jax.cli.command import initialize_jax
from ish_jax.io.files import resolve_path

SYSU_IDENTITY_COUNT, FRAME_COUNT = 491, 15  # 44,190 images, about as many as SYSU-MM01 has


def write_sysu_dataset(root: Path, identity_count: int) -> None:
    """Writes a dataset in SYSU-MM01's layout. A JPEG's trailing bytes differ, so that no two files are equal."""
    hos_jax.draw_people(root / "drawn", 3, FRAME_COUNT)
    frames_by_split = [
        [path.read_bytes() for path in directory.iterdir()] for directory in (root / "drawn/visible").iterdir()
    ]
    for camera in range(1, 7):
        for identity in range(1, identity_count + 1):
            directory = root / f"cam{camera}/{identity:04d}"
            directory.mkdir(parents=True)
            for index, content in enumerate(frames_by_split[identity % 3]):
                (directory / f"{index}.jpg").write_bytes(content + f"{camera}/{identity}".encode())
    (root / "exp").mkdir()
    for first_identity, split in enumerate(("train", "val", "test"), 1):
        (root / f"exp/{split}_id.txt").write_text(",".join(map(str, range(first_identity, identity_count + 1, 3))))


def load_first_batch(root: Path) -> tuple[int, int, float]:
    """Returns the image count, this process's private memory in bytes, and the time at which it had a batch."""
    initialize_jax()
    from hos_jax.data.dataset import open_dataset
    from hos_jax.training.trainer import Trainer

    config = hos_jax.load_config("demo", ["--config.data.layout=sysu", f"--config.data.root={root}"])
    trainer = Trainer(config, open_dataset(config.data), resolve_path(root))
    trainer.load_batch(0)
    memory = psutil.Process().memory_info()
    return len(trainer.table), memory.rss - memory.shared, time.time()


def measure_warm_starts(scratch_directory: Path) -> None:
    """Prints the time to the first batch of a second start for two dataset sizes, and the memory for each image."""
    measurements = []
    for identity_count in (SYSU_IDENTITY_COUNT // 10, SYSU_IDENTITY_COUNT):
        root = scratch_directory / str(identity_count)
        write_sysu_dataset(root, identity_count)
        for _ in range(2):
            start_time = time.time()
            with start_worker_process(HUGE_PAGES) as worker:
                image_count, private_bytes, end_time = worker.submit(load_first_batch, root).result()
        print(f"{image_count:,} images: a second start has its first batch after {end_time - start_time:.1f} s")
        measurements.append((image_count, private_bytes))
    (small_count, small_bytes), (large_count, large_bytes) = measurements
    print(f"Each further image adds {(large_bytes - small_bytes) / (large_count - small_count):.0f} private bytes")


def measure_loop_overhead(scratch_directory: Path, config_name: str, step_count: int) -> None:
    """Prints the host's time for data, logs and checkpoints: an upper bound on the time that the device is idle."""
    from hos_jax.training import checkpoints, logs, trainer

    seconds_by_category: dict[str, float] = collections.defaultdict(float)

    def instrument_method(owner: type, method_name: str, category: str) -> None:
        method = getattr(owner, method_name)

        @functools.wraps(method)
        def timed_method(*arguments: Any) -> Any:
            start_time = time.perf_counter()
            result = method(*arguments)
            seconds_by_category[category] += time.perf_counter() - start_time
            return result

        setattr(owner, method_name, timed_method)

    instrument_method(trainer.Trainer, "load_batch", "data")
    instrument_method(logs._MetricWriter, "write", "logs")
    instrument_method(logs._MetricWriter, "flush", "logs")
    instrument_method(checkpoints.Checkpoints, "save", "checkpoints")
    workdir = resolve_path(scratch_directory / "run")
    hos_jax.fit(hos_jax.load_config(config_name, [f"--config.max_steps={step_count}"]), workdir)
    step_seconds = [metrics["seconds"] for metrics in logs.read_metrics(workdir)][1:]
    fractions = (f"{category} {seconds / sum(step_seconds):.1%}" for category, seconds in seconds_by_category.items())
    print(f"{len(step_seconds)} steps after the first took {sum(step_seconds):.0f} s: {', '.join(fractions)}")


def main() -> None:
    """Runs both measurements with a temporary image cache."""
    parser = argparse.ArgumentParser("python -m benchmarks.loop", description=__doc__)
    parser.add_argument("--config", default="demo")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    initialize_jax()
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ["HOS_JAX_CACHE"] = os.path.join(scratch_directory, "cache")
        measure_warm_starts(Path(scratch_directory))
        measure_loop_overhead(Path(scratch_directory), options.config, options.steps)


if __name__ == "__main__":
    main()
