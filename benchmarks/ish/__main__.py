"""Measure Image Set Hashing beside NumPy and faiss: its speed, memory, accuracy and recall."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.ish.accuracy import load_orl_splits, load_ward_splits, measure_accuracy
from benchmarks.ish.measurements import measure_memory, measure_scaling, measure_search, measure_speed
from benchmarks.ish.scale import measure_scale


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ish", description=__doc__)
    parser.add_argument("part", choices=("speed", "scaling", "memory", "search", "scale", "ward", "orl"))
    parser.add_argument("--source", help="the directory of WARD, of ORL, or for speed of CIFAR-10 (default: synthetic)")
    parser.add_argument("--count", type=int, default=10_000_000, help="for scale: the number of codes")
    parser.add_argument("--bits", type=int, default=256, help="for scale: their length")
    parser.add_argument("--splits", type=int, default=3, help="for orl: the number of splits of its people")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    if options.part in ("ward", "orl") and not options.source:
        parser.error(f"{options.part} needs --source")
    parts: dict[str, Callable[[], dict[str, Any]]]
    parts = {
        "speed": partial(measure_speed, options.source),
        "scaling": measure_scaling,
        "memory": measure_memory,
        "search": measure_search,
        "scale": partial(measure_scale, options.count, options.bits),
        "ward": lambda: measure_accuracy(load_ward_splits(Path(options.source))),
        "orl": lambda: measure_accuracy(load_orl_splits(Path(options.source), options.splits)),
    }
    results = parts[options.part]()
    for name, figures in results.items():
        print(f"{name:54}", "  ".join(f"{key}: {value:.4g}" for key, value in figures.items()))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
