"""The table, the JSON file and the plots of an experiment."""

import dataclasses
from pathlib import Path

import numpy as np

from ish_jax.config import Config
from ish_jax.evaluation.experiment import Results
from ish_jax.io.files import atomic_write, write_bytes_atomic, write_json
from ish_jax.io.text import format_table

OUTPUT_FILES = ("model.npz", "results.json", "results.md", "curves.png")


def format_results(results: Results, config: Config) -> str:
    """Returns Markdown: the mean and standard deviation of mAP over seeds, the paper's figures, and the counts."""
    lengths = list(results.scores[config.learner])
    rows = []
    for method in results.scores:
        map_values = (results.get_scores(method, bits, "mAP") for bits in lengths)
        rows.append([method, *(f"{values.mean():.3f} ± {values.std():.3f}" for values in map_values)])
    for method, printed in config.printed.items():
        cells = (f"{printed[bits]:.3f}" if bits in printed else "" for bits in lengths)
        rows.append([f"{method}, as printed in the paper", *cells])
    scores = results.scores[config.learner][lengths[0]][0]
    counts = (
        f"Seed 0 of {config.seeds}: {scores.query_count} queries scored, {scores.unmatched_query_count} without a "
        f"match left out, {len(scores.recall)} database sets of {scores.class_count} classes."
    )
    return f"{format_table(rows, ['mAP', *(f'{bits} bits' for bits in lengths)], 'markdown')}\n\n{counts}"


def _plot_curves(results: Results, config: Config, path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    lengths = list(results.scores[config.learner])
    bits = min(lengths, key=lambda length: abs(length - config.curve_bits))
    figure = Figure(figsize=(11, 8), layout="constrained")
    panels = figure.subplots(2, 2).ravel()
    for index, method in enumerate(results.scores):
        # With held-out classes the database's size can differ by seed.
        curves = [np.stack([scores.precision, scores.recall]) for scores in results.scores[method][bits]]
        depth = min(curve.shape[1] for curve in curves)
        precision, recall = np.mean([curve[:, :depth] for curve in curves], axis=0)
        radius_precisions = [results.get_scores(method, length, "precision_within_radius").mean() for length in lengths]
        style = {"color": colormaps["tab10"](index % 10), "linestyle": "-" if index < 10 else "--"}
        panels[0].plot(np.arange(1, depth + 1), precision, label=method, **style)
        panels[1].plot(np.arange(1, depth + 1), recall, **style)
        panels[2].plot(recall, precision, **style)
        panels[3].plot(lengths, radius_precisions, marker="o", **style)
    captions = (
        (f"Precision, {bits} bits", "sets retrieved", "precision"),
        (f"Recall, {bits} bits", "sets retrieved", "recall"),
        (f"Precision against recall, {bits} bits", "recall", "precision"),
        ("Precision within Hamming radius 2", "bits", "precision"),
    )
    for panel, (title, x_label, y_label) in zip(panels, captions, strict=True):
        panel.set(title=title, xlabel=x_label, ylabel=y_label, ylim=(0, 1.02))
        panel.grid(alpha=0.3)
    panels[3].set_xticks(lengths)
    figure.legend(loc="outside right upper")
    with atomic_write(path, private=False) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=110)


def write_report(results: Results, config: Config, workdir: Path) -> None:
    """Writes `OUTPUT_FILES` to `workdir`."""
    results.model.save(workdir / "model.npz")
    by_method = {
        method: {
            bits: {name: results.get_scores(method, bits, name).tolist() for name in ("mAP", "precision_within_radius")}
            for bits in by_length
        }
        for method, by_length in results.scores.items()
    }
    mean_map = results.get_scores(config.learner, results.model.bits, "mAP").mean()
    record = {"mAP": mean_map, "bits": results.model.bits, "methods": by_method, "config": dataclasses.asdict(config)}
    write_json(workdir / "results.json", record, private=False)
    write_bytes_atomic(workdir / "results.md", f"{format_results(results, config)}\n".encode(), private=False)
    _plot_curves(results, config, workdir / "curves.png")
