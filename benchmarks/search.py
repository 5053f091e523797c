"""Times one query against a stored index of images, from a cold start and in a running process.

The index holds random unit vectors, since an exact search takes the same time for any values.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import hos_jax
from hos_jax.search.store import Entry, IndexStore


def create_index(model: hos_jax.Model, file: Path, image_count: int) -> None:
    """Writes an index of `image_count` infrared entries."""
    rng = np.random.default_rng(0)
    names = (f"/data/yard/{number:07d}.jpg" for number in range(image_count))
    vectors = (rng.standard_normal(model.dimension, np.float32) for _ in range(image_count))
    with hos_jax.Gallery(model, file):
        IndexStore(file).put_entries(
            (Entry(name, True, bytes(8), name, None, "", "", (), bytes(8), 1), vector / np.linalg.norm(vector))
            for name, vector in zip(names, vectors, strict=True)
        )


def get_cpu_seconds() -> float:
    """Returns the user and system time of this process and its finished children."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def print_duration(label: str, function: Callable[[], object], repeat_count: int) -> None:
    """Prints the median elapsed and CPU time of `function`, after one call that fills the caches."""
    function()
    durations = []
    for _ in range(repeat_count):
        start, cpu_start = time.perf_counter(), get_cpu_seconds()
        function()
        durations.append((time.perf_counter() - start, get_cpu_seconds() - cpu_start))
    elapsed, cpu = (1000 * statistics.median(column) for column in zip(*durations, strict=True))
    print(f"{label}: {elapsed:,.0f} ms ({cpu:,.0f} ms of CPU time)")


def main() -> None:
    """Runs the benchmark."""
    parser = argparse.ArgumentParser("python -m benchmarks.search", description=__doc__)
    parser.add_argument("--model", metavar="RUN", help="default: the pretrained model")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--images", type=int, default=100_000)
    options = parser.parse_args()
    model = hos_jax.load(options.model, options.precision)
    with tempfile.TemporaryDirectory() as directory:
        hos_jax.draw_people(directory, people=1, frames=1)
        index, query = Path(directory, "index"), next(Path(directory).glob("visible/*/*.jpg"))
        create_index(model, index, options.images)
        print(f"{options.images:,} images of {model.dimension} values: {index.stat().st_size / 1e6:.0f} MB")
        command_line = [sys.executable, "-m", "hos_jax.search", f"--index={index}", f"--query={query}"]
        command_line += [f"--precision={options.precision}", *([f"--model={options.model}"] if options.model else [])]
        print_duration("New process", lambda: subprocess.run(command_line, check=True, stdout=subprocess.DEVNULL), 5)
        with hos_jax.Gallery(model, index) as gallery:
            print_duration("Running process", lambda: gallery.search(query), 21)


if __name__ == "__main__":
    main()
