"""Trains and scores recipes on any manifests, and prints the mean and deviation over each dataset's trials.

Manifests in one directory are the trials of one dataset. A directory in RegDB's layout counts as all of its trials.
Running the same command again continues where it stopped.
"""

import argparse
import collections
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hos_jax.cli import command
from hos_jax.config import load_config, replace_fields
from ish_jax.io.files import resolve_path, write_json
from ish_jax.io.text import format_table

_MRIC = {"loss.mric_sl": True, "loss.mric_mid": True, "loss.mric_vim": True}
# Each row's recipe, and the fields that it changes.
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "strong": ("strong", {}),
    "paper": ("paper", {}),
    "release": ("release", {}),
    "strong-unprojected": ("strong", {"model.embedding_size": 0}),
    "strong-sle": ("strong", {"model.sle": True}),
    "strong-hsl": ("strong", {"model.hypergraph": True}),
    "strong-cfl": ("strong", {"model.fusion": "attention"}),
    "strong-mric": ("strong", _MRIC),
    "strong-unlinked": ("strong", {"data.link_rounds": 0}),
}


def iterate_trials(manifests: list[Path]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields each trial's dataset name, a unique run name, and the config values that select it."""
    from hos_jax.data.dataset import detect_layout
    from hos_jax.data.layouts.benchmarks import list_regdb_trials

    for path in map(Path.resolve, manifests):
        layout, dataset = detect_layout(str(path)), (path if path.is_dir() else path.parent).name
        digest = hashlib.sha256(bytes(path)).hexdigest()[:6]
        for trial in list_regdb_trials(path) if layout == "regdb" else [1]:
            values = {"data.layout": layout, "data.root": str(path), "data.trial": trial}
            yield dataset, f"{dataset}-{path.stem}-{digest}-trial{trial}", values


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__, allow_abbrev=False)
    parser.epilog = "Set any field of every row as in --config.optimizer.steps=100."
    parser.add_argument("manifests", nargs="+", type=Path, metavar="MANIFEST", help="a CSV file or a dataset directory")
    parser.add_argument("--rows", default="strong", help=f"comma-separated, from {', '.join(ROWS)} (default: strong)")
    parser.add_argument("--size", choices=("small", "full"), default="small")
    parser.add_argument("--workdir", default="runs/accuracy", help="holds the runs and accuracy.json")
    options, overrides = parser.parse_known_intermixed_args(arguments)
    row_names = options.rows.split(",")
    if unknown := set(row_names) - ROWS.keys():
        parser.error(f"unknown row {min(unknown)}")

    from hos_jax.experiments.runner import format_mean_and_deviation
    from hos_jax.training.run import fit, read_finished_results

    command.initialize_jax()
    workdir, trials = resolve_path(options.workdir), list(iterate_trials(options.manifests))
    scores: dict[str, dict[str, list[dict[str, Any]]]] = {name: collections.defaultdict(list) for name in row_names}
    for name in row_names:
        recipe, row_values = ROWS[name]
        base = load_config(f"custom:{recipe}" + (",small" if options.size == "small" else ""), overrides)
        for dataset, run_name, values in trials:
            config, run = replace_fields(base, row_values | values), workdir / f"{name}-{options.size}" / run_name
            results = read_finished_results(config, run) or fit(config, run)
            scores[name][dataset].append({"run": run_name, "rank1": results["rank1"], "mAP": results["mAP"]})
    write_json(workdir / "accuracy.json", scores)

    def format_cell(runs: list[dict[str, Any]]) -> str:
        return " / ".join(format_mean_and_deviation([run[metric] for run in runs]) for metric in ("rank1", "mAP"))

    columns = [f"{dataset}, {len(runs)} trials" for dataset, runs in scores[row_names[0]].items()]
    rows = [[name, *map(format_cell, scores[name].values())] for name in row_names]
    print(format_table(rows, ["Rank-1 / mAP, visible to infrared", *columns], "markdown"))


if __name__ == "__main__":
    command.run(main)
