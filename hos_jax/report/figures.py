"""The report's charts. A `plot_` function returns None if the run has no data for its figure."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hos_jax.data.table import get_modality_name
from hos_jax.report.data import Direction, ReportData
from hos_jax.scoring.breakdown import MAX_GALLERY_CAMERAS
from hos_jax.scoring.metrics import MAX_RANK
from ish_jax.io.manifest import DISTRACTOR_IDENTITY
from ish_jax.io.text import escape_control_characters
from ish_jax.retrieval.picture import GREEN, RED

FIGURE_WIDTH = 6  # inches
_NON_LOSS_METRICS = {"step", "seconds", "skipped", "learning_rate", "gradient_norm", "modality_distance"}
_MAX_CURVE_POINTS = 100
_MAX_ROC_POINTS = 500
_HISTOGRAM_BINS = 50
_MAX_TSNE_IDENTITIES, _MAX_TSNE_IMAGES_PER_IDENTITY = 20, 40


class Plot(NamedTuple):
    """A figure, and the values that it shows as the header and records of a CSV file. Rates are fractions."""

    figure: Figure
    columns: Sequence[str]
    records: Sequence[Sequence[object]]


def plot_losses(run: ReportData) -> Plot | None:
    """Plots the total loss and every term that the run logged."""
    logged_names = dict.fromkeys(name for step_metrics in run.metrics for name in step_metrics)
    names = [name for name in logged_names if name not in _NON_LOSS_METRICS and not name.startswith("validation_")]
    return _plot_metrics(run, sorted(names, key=lambda name: name != "loss"), "loss")


def plot_modality_distance(run: ReportData) -> Plot | None:
    """Plots the distance between the visible and infrared embeddings of the training identities."""
    return _plot_metrics(run, ["modality_distance"], "visible-infrared distance")


def plot_cmc(run: ReportData) -> Plot:
    """Plots the CMC curve of each protocol."""
    figure, axes = _create_axes("rank", "matching rate (%)")
    records = []
    for scores in run.scores:
        axes.plot(range(1, MAX_RANK + 1), 100 * np.array(scores["cmc"]), marker=".")
        records += [(scores["name"], rank, rate) for rank, rate in enumerate(scores["cmc"], 1)]
    axes.set(ylim=(0, 101), xticks=[1, 5, 10, 15, 20])
    _add_legend(axes, [scores["name"] for scores in run.scores])
    return Plot(figure, ("protocol", "rank", "matching_rate"), records)


def plot_roc(run: ReportData) -> Plot | None:
    """Plots the true against the false positive rate of a threshold on the similarity, on a logarithmic axis."""
    figure, axes = _create_axes("false positive rate", "true positive rate (%)")
    pairs_by_name = {name: pairs for name, pairs in run.pairs.items() if pairs.mismatch_counts.any()}
    records = list[tuple]()
    for name, pairs in pairs_by_name.items():
        false_rates, true_rates = pairs.compute_rates()
        max_false_rates = np.geomspace(1 / pairs.mismatch_counts.sum(), 1, _MAX_ROC_POINTS)
        bins = np.unique((false_rates.searchsorted(max_false_rates, "right") - 1).clip(0))
        axes.step(false_rates[bins], 100 * true_rates[bins], where="post")
        records += [(name, pairs.thresholds[index], false_rates[index], true_rates[index]) for index in bins]
    if not records:
        return None
    axes.set(xscale="log", ylim=(0, 101))
    axes.set_xlim(right=1)
    axes.grid(alpha=0.3)
    _add_legend(axes, list(pairs_by_name))
    return Plot(figure, ("protocol", "threshold", "false_positive_rate", "true_positive_rate"), records)


def plot_similarities(run: ReportData) -> Plot:
    """Plots histograms of the similarities of matching and non-matching pairs, in a panel for each set of pairs."""
    figure, records = Figure((FIGURE_WIDTH, 1 + 2.4 * len(run.pairs)), layout="constrained"), list[tuple]()
    for axes, (name, pairs) in zip(figure.subplots(len(run.pairs), squeeze=False).flat, run.pairs.items(), strict=True):
        edges = np.linspace(pairs.thresholds.min() - 1e-3, pairs.thresholds.max() + 1e-3, _HISTOGRAM_BINS + 1)
        for counts, colour, label in (
            (pairs.match_counts, GREEN, "same identity"),
            (pairs.mismatch_counts, RED, "different identities"),
        ):
            if counts.any():
                totals, _ = np.histogram(pairs.thresholds, edges, weights=counts)
                legend = f"{label}, mean {np.average(pairs.thresholds, weights=counts):z.2f}"
                density = totals / totals.sum() / np.diff(edges)
                axes.stairs(density, edges, fill=True, alpha=0.6, color=colour, label=legend)
                records += [(name, label, *values) for values in zip(edges[:-1], edges[1:], totals, strict=True)]
        axes.set(xlabel="cosine similarity across modalities", ylabel="density")
        axes.legend(frameon=False)
        if len(run.pairs) > 1:
            axes.set_title(_escape_text(name), size="medium")
    return Plot(figure, ("protocol", "pairs", "similarity_from", "similarity_to", "pair_count"), records)


def plot_average_precisions(run: ReportData) -> Plot:
    """Plots the AP of every query that has a match, in ascending order."""
    figure, axes = _create_axes("queries from the worst to the best (%)", "average precision (%)")
    table, records = run.dataset.table, []
    for direction in run.directions:
        precisions = direction.average_precisions
        axes.plot(np.linspace(0, 100, len(precisions)), 100 * precisions)
        records += [
            (direction.protocol.name, direction.file_names[query], table.identity[query], table.camera[query], value)
            for query, value in zip(direction.sorted_queries, precisions, strict=True)
        ]
    axes.set(xlim=(0, 100), ylim=(0, 101))
    _add_legend(axes, [direction.protocol.name for direction in run.directions])
    return Plot(figure, ("protocol", "query", "identity", "camera", "average_precision"), records)


def plot_cameras(_: ReportData, direction: Direction) -> Plot | None:
    """Draws Rank-1 and mAP for each query camera (up to 12, with the lowest mAP) and gallery camera."""
    if not direction.cameras:
        return None
    totals = [scores for scores in direction.cameras if scores.gallery_camera is None]
    rows = sorted(scores.query_camera for scores in sorted(totals, key=lambda each: each.mAP)[:MAX_GALLERY_CAMERAS])
    columns = list(dict.fromkeys(scores.gallery_camera for scores in direction.cameras))
    figure, axes = _create_axes("gallery camera", "query camera", height=1.4 + 0.4 * len(rows))
    values = np.full((len(rows), len(columns)), np.nan)
    separator, font_size = (" / ", 9) if len(columns) <= 5 else ("\n", 7)
    for scores in direction.cameras:
        if scores.query_camera in rows:
            row, column = rows.index(scores.query_camera), columns.index(scores.gallery_camera)
            values[row, column] = scores.mAP
            text = f"{100 * scores.rank1:.1f}{separator}{100 * scores.mAP:.1f}"
            colour = "white" if scores.mAP > 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", size=font_size, color=colour)
    axes.pcolormesh(*(np.arange(size + 1) - 0.5 for size in values.shape[::-1]), values, cmap="Blues", vmin=0, vmax=1)
    labels = [_format_camera(camera) for camera in columns]
    rotation = 0 if len(labels) * max(map(len, labels)) <= 65 else 90
    axes.set_xticks(range(len(columns)), labels, size=font_size, rotation=rotation)
    axes.set_yticks(range(len(rows)), [_format_camera(camera) for camera in rows], size=font_size)
    axes.invert_yaxis()
    records = [
        scores._replace(gallery_camera="(all)") if scores.gallery_camera is None else scores
        for scores in direction.cameras
    ]
    return Plot(figure, ("query_camera", "gallery_camera", "queries", "rank1", "mAP"), records)


def plot_tsne(run: ReportData) -> Plot | None:
    """Plots a t-SNE projection of the embeddings of a sample of the test identities."""
    from sklearn.manifold import TSNE

    table, rng = run.dataset.table, np.random.default_rng(0)
    identities = table.identity[run.embeddings.indices]
    indices_by_identity = [
        rng.permutation(run.embeddings.indices[identities == identity])[:_MAX_TSNE_IMAGES_PER_IDENTITY]
        for identity in rng.permutation(np.setdiff1d(identities, [DISTRACTOR_IDENTITY]))[:_MAX_TSNE_IDENTITIES]
    ]
    indices = np.concatenate(indices_by_identity)
    if len(indices) < 4:
        return None
    colours = np.arange(len(indices_by_identity)).repeat([len(members) for members in indices_by_identity])
    tsne = TSNE(perplexity=min(30, (len(indices) - 1) / 3), random_state=0)
    points = tsne.fit_transform(run.embeddings.get_embeddings(indices))
    figure, axes = _create_axes("", "")
    for infrared, marker in ((False, "o"), (True, "x")):
        mask = table.infrared[indices] == infrared
        axes.scatter(
            points[mask, 0], points[mask, 1], c=colours[mask], marker=marker, s=22, cmap="tab20", vmin=0, vmax=19
        )
    axes.set_axis_off()
    records = [
        (table.identity[index], get_modality_name(table.infrared[index]), *point)
        for index, point in zip(indices, points, strict=True)
    ]
    return Plot(figure, ("identity", "modality", "x", "y"), records)


def _create_axes(x_label: str, y_label: str, height: float = 3.4) -> tuple[Figure, Axes]:
    figure = Figure((FIGURE_WIDTH, height), layout="constrained")
    return figure, figure.subplots(subplot_kw={"xlabel": x_label, "ylabel": y_label})


def _escape_text(text: str) -> str:
    """Keeps a user's name from being parsed as mathematics, or from making an SVG file invalid."""
    return escape_control_characters(text).replace("$", r"\$")


def _format_camera(camera: str | None) -> str:
    if camera is None:
        return "(all)"
    return _escape_text(camera if len(camera) <= 20 else f"{camera[:9]}…{camera[-10:]}") or "(unnamed)"


def _add_legend(axes: Axes, labels: list[str]) -> None:
    """Labels the lines of `axes` above it, where the legend cannot cover a curve."""
    column_count = 2 if max(map(len, labels)) <= 40 else 1
    labels = [_escape_text(label) for label in labels]
    axes.figure.legend(axes.lines, labels, loc="outside upper center", ncols=column_count, frameon=False, fontsize=9)


def _plot_metrics(run: ReportData, names: list[str], y_label: str) -> Plot | None:
    """Plots the logged metrics `names` against the step, averaged in bins. Steps with a value of 0 are omitted."""
    figure, axes = _create_axes("step", y_label)
    labels, records = [], []
    for name in names:
        points = np.array([(metrics["step"], metrics[name]) for metrics in run.metrics if metrics.get(name)])
        if len(points):
            means = [members.mean(0) for members in np.array_split(points, min(len(points), _MAX_CURVE_POINTS))]
            axes.plot(*np.transpose(means))
            labels.append(_escape_text(name))
            records += [(name, *mean) for mean in means]
    if len(labels) > 1:
        axes.set_yscale("log" if axes.dataLim.ymin > 0 else "symlog")  # A user's loss term can be negative.
        figure.legend(axes.lines, labels, loc="outside right upper", frameon=False)
    return Plot(figure, ("metric", "step", "value"), records) if labels else None
