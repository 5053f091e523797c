"""Times hos_jax beside PyTorch and OpenVINO, in alternation, on the device at hand. Downloads nothing."""

import argparse
import importlib.util
import json
import os
import platform
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import Implementation, Workload, start_worker_process, time_implementations
from hos_jax.cli.allocator import HUGE_PAGES

AUTHORS_GFLOP = {"train": 377, "embed": 18.9}  # for a pair and for an image
NUM_CLASSES = 206
UNTRIMMED_HEAP = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}"  # suits PyTorch


class Task(NamedTuple):
    """One table of the results. `optional_rows` run only if `--rows` names them."""

    recipe: str
    item: str
    rows: tuple[str, ...]
    optional_rows: tuple[str, ...] = ()


TASKS = {
    "train": Task("release", "a pair", ("ours", "paper", "released", "tuned"), ("compiled",)),
    "embed": Task("release", "an image", ("ours", "int8", "paper", "released", "tuned", "openvino"), ("compiled",)),
    "strong": Task("strong", "a pair", ("ours", "tuned", "eager")),
    "strong_embed": Task("strong", "an image", ("ours", "int8", "tuned", "eager", "openvino")),
    "score": Task("", "ten galleries", ("ours", "loop")),
}
OPENVINO_ROWS = ("int8", "openvino")


def describe_machine() -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the device, versions and matrix rate, and each recipe's config in a form that needs no JAX."""
    import jax
    import torch

    from benchmarks import ours
    from hos_jax.config import Config, serialize_config, with_variants

    gpu = jax.default_backend() == "gpu"
    if gpu and not torch.cuda.is_available():
        raise SystemExit("JAX has a GPU and PyTorch has none, so their times would not compare.")
    machine = {
        "gpu": gpu,
        "device": jax.devices()[0].device_kind if gpu else f"{os.cpu_count()} cores, {platform.machine()}",
        "bfloat16": ours.uses_bfloat16(),
        "versions": {"jax": jax.__version__, "torch": torch.__version__},
        "matrix_gflops": ours.measure_matrix_rate(),
    }
    return machine, {recipe: serialize_config(with_variants(Config(), recipe)) for recipe in ("release", "strong")}


def prepare_jax_workload(row: str, recipe: str, is_training: bool, size: int) -> Workload:
    """Returns this project's step on `size` identities, or its embedding of `size` images."""
    from benchmarks import ours

    recipe = "paper" if row == "paper" else recipe
    if is_training:
        return ours.prepare_training(recipe, NUM_CLASSES, size)
    return ours.prepare_embedding(recipe, NUM_CLASSES, size, "int8" if row == "int8" else "auto")


def prepare_baseline_workload(
    row: str, config: dict[str, Any], is_training: bool, size: int, machine: dict[str, Any]
) -> Workload:
    """Returns a baseline's step on `size` identities, or its embedding of `size` images."""
    import torch

    from benchmarks.pytorch_training import Baseline, Tuning

    gpu, is_strong = machine["gpu"], config["model"]["recipe"] == "strong"
    gflop = None if is_strong else AUTHORS_GFLOP["train" if is_training else "embed"]
    if row == "openvino":
        from benchmarks.openvino_peer import create_embed_call

        baseline = Baseline(config, NUM_CLASSES, "cpu", Tuning())
        return Workload(create_embed_call(baseline.network, baseline.create_images(size).numpy()), gflop)
    compiled = row == "compiled" or (row == "tuned" and (gpu or is_strong))
    # Autocast is many times slower on a processor without bfloat16, where nobody would tune with it.
    tuning = Tuning() if row == "released" else Tuning(True, machine["bfloat16"], compiled)
    baseline = Baseline(config, NUM_CLASSES, "cuda" if gpu else "cpu", tuning)
    gpu_batch_size = 256 if is_strong else 64
    if is_training:
        call = baseline.create_train_step(size)
    else:
        call = baseline.create_embed_call(size, gpu_batch_size if gpu else 16)
    device_bytes = torch.cuda.max_memory_allocated if gpu else None
    return Workload(call, gflop, device_bytes=device_bytes, free_memory=torch.cuda.empty_cache)


def prepare_scoring_workload(row: str) -> Workload:
    """Returns a scorer's call on ten galleries."""
    from benchmarks import scoring

    return Workload(scoring.create_implementations()[row])


def select_rows(task: Task, requested_rows: list[str] | None, gpu: bool) -> list[str]:
    """Returns the rows to time. By default, OpenVINO's run only where it is installed and there is no GPU."""
    if requested_rows:
        return [row for row in (*task.rows, *task.optional_rows) if row in requested_rows]
    uses_openvino = not gpu and importlib.util.find_spec("openvino")
    return [row for row in task.rows if uses_openvino or row not in OPENVINO_ROWS]


def measure_task(
    task: Task, options: argparse.Namespace, machine: dict[str, Any], configs: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Returns the result of `time_implementations` for the selected rows of `task`."""
    rows, round_count = select_rows(task, options.rows, machine["gpu"]), options.rounds
    if not task.recipe:
        scorers = {row: Implementation(partial(prepare_scoring_workload, row)) for row in rows}
        return time_implementations(scorers, min(round_count, 3), 1)
    config, is_training = configs[task.recipe], task.item == "a pair"
    size = item_count = options.images
    if is_training:
        size = options.strong_people if task.recipe == "strong" else options.people
        item_count = size * config["data"]["images_per_person"]
    implementations = {}
    for row in rows:
        if row in ("ours", "paper", "int8"):
            prepare = partial(prepare_jax_workload, row, task.recipe, is_training, size)
            implementations[row] = Implementation(prepare, HUGE_PAGES)
        else:
            prepare = partial(prepare_baseline_workload, row, config, is_training, size, machine)
            implementations[row] = Implementation(prepare, "" if row == "released" else UNTRIMMED_HEAP)
    return time_implementations(implementations, round_count, item_count)


def compute_speedups(task_name: str, rows: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Returns `<task>_vs_<row>` and `[strong_]int8_vs_<row>`: that row's time divided by ours, or by int8's."""
    prefixes = {"ours": task_name, "int8": task_name.replace("embed", "int8")}
    return {
        f"{prefix}_vs_{name}": row["seconds"] / rows[subject]["seconds"]
        for subject, prefix in prefixes.items()
        for name, row in rows.items()
        if subject in rows and name not in (subject, "int8")
    }


def print_table(task_name: str, rows: dict[str, dict[str, Any]], matrix_gflops: float) -> None:
    """Prints one task's rows, with each time relative to the first row's."""
    item = "ms for " + TASKS[task_name].item
    print(f"\n{task_name:<12}{item:>22}{'x first':>9}{'compile s':>11}{'peak GB':>9}   GFLOP  fraction")
    first_seconds = next(iter(rows.values()))["seconds"]
    for name, row in rows.items():
        seconds, gflop = row["seconds"], row["gflop"]
        times = f"{1000 * seconds:>22.2f}{seconds / first_seconds:>9.2f}{row['warm_up']:>11.1f}"
        work = f"{gflop:>8.1f}{gflop / seconds / matrix_gflops:>10.0%}" if gflop else ""
        print(f"{name:<12}{times}{row['peak_gb']:>9.1f}{work}", flush=True)


def run_tasks(options: argparse.Namespace) -> None:
    """Prints each task's table, and rewrites `options.json`, as soon as the task is done."""
    with start_worker_process(HUGE_PAGES) as process:
        machine, configs = process.submit(describe_machine).result()
    defaults = (
        {"rounds": 10, "people": 8, "images": 256} if machine["gpu"] else {"rounds": 3, "people": 2, "images": 64}
    )
    for name, value in (defaults | {"strong_people": configs["strong"]["data"]["people"]}).items():
        setattr(options, name, getattr(options, name) or value)
    results = machine | {
        "pairs": options.people * configs["release"]["data"]["images_per_person"],
        "strong_pairs": options.strong_people * configs["strong"]["data"]["images_per_person"],
        "images": options.images,
    }
    precision = "bfloat16" if machine["bfloat16"] else "float32"
    print(f"{machine['device']}: {machine['matrix_gflops']:.0f} GFLOP/s in a large {precision} product")
    print("GFLOP counts the products that each one computes. Fraction is the part of that rate that it reaches.")
    for name in options.tasks:
        if rows := measure_task(TASKS[name], options, machine, configs):
            results |= {name: rows, **compute_speedups(name, rows)}
            print_table(name, rows, machine["matrix_gflops"])
            if options.json:
                options.json.write_text(json.dumps(results, indent=2) + "\n")


def main() -> None:
    """Parses the command line and runs the benchmark."""
    row_names = sorted({row for task in TASKS.values() for row in (*task.rows, *task.optional_rows)})
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="default: all")
    parser.add_argument("--rows", nargs="+", choices=row_names, help="default: all but compiled")
    parser.add_argument("--people", type=int, help="of 4 pairs each in release's batch (default: 2, or 8 on a GPU)")
    parser.add_argument("--strong_people", type=int, help="in strong's batch (default: the recipe's)")
    parser.add_argument("--images", type=int, help="embedded in each round (default: 64, or 256 on a GPU)")
    parser.add_argument("--rounds", type=int, help="default: 3, or 10 on a GPU")
    parser.add_argument("--cached", action="store_true", help="use compilation caches, which void the compile times")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the implementations share the GPU
    with tempfile.TemporaryDirectory() as empty_cache:
        if not options.cached:
            os.environ.update(JAX_ENABLE_COMPILATION_CACHE="false", TORCHINDUCTOR_CACHE_DIR=empty_cache)
        run_tasks(options)


if __name__ == "__main__":
    main()
