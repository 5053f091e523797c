"""Renders the report and its figures' files. The page has no script, loads no resource and has no absolute path."""

import base64
import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import matplotlib
from PIL import Image

from hos_jax.config import DataConfig, get_name
from hos_jax.data.combination import get_dataset_names, split_roots
from hos_jax.inference.model import Model
from hos_jax.report import figures, montages
from hos_jax.report.data import WORST_EXAMPLE_COUNT, Direction, ReportData, compute_report_data, has_same_test_images
from hos_jax.report.figures import Plot
from hos_jax.scoring.breakdown import MIN_FALSE_POSITIVES
from hos_jax.scoring.results import SCORE_HEADERS, SYNTHETIC_NOTE, UNMATCHED_NOTE, create_score_rows
from ish_jax.io.text import escape_control_characters, write_csv
from ish_jax.retrieval.picture import GREEN, RED

_FALSE_POSITIVE_RATES = (1e-1, 1e-2, 1e-3, 1e-4)
# The plotting function of each figure, by file name: for a whole run, and for each of its directions.
_RUN_FIGURES: dict[str, Callable[[ReportData], Plot | None]] = {
    "cmc": figures.plot_cmc,
    "roc": figures.plot_roc,
    "similarities": figures.plot_similarities,
    "queries": figures.plot_average_precisions,
    "losses": figures.plot_losses,
    "modality-distance": figures.plot_modality_distance,
    "tsne": figures.plot_tsne,
    "hyperedges": montages.plot_hyperedges,
}
_DIRECTION_FIGURES: dict[str, Callable[[ReportData, Direction], Plot | None]] = {
    "cameras": figures.plot_cameras,
    "grad-cam": montages.plot_grad_cam,
}
_MATPLOTLIB_SETTINGS: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "image.composite_image": False,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    "svg.fonttype": "none",  # Text stays editable.
    "text.usetex": False,  # A user's names are not LaTeX.
}


class Report(NamedTuple):
    """A self-contained HTML page, and the content of each figure's SVG, PDF and CSV file by file name."""

    html: str
    files: dict[str, bytes]


def report_html(model: Model, *others: Model, data: DataConfig | None = None, flip: bool = True) -> str:
    """Evaluates models and renders their report.

    Args:
        model: The model in the first column.
        *others: Models in further columns, which show the same queries.
        data: The dataset. The default is the one that `model` was trained on.
        flip: Whether to average each embedding with that of the mirrored image.

    Returns:
        A self-contained HTML document. It contains test images.
    """
    return create_report([model, *others], data or model.stored.config.data, flip, with_files=False).html


def create_report(models: Sequence[Model], data: DataConfig, flip: bool, with_files: bool) -> Report:
    """Renders the page of `report_html` and, if `with_files`, the files of its figures."""
    runs = [compute_report_data(models[0], data, flip)]
    runs += [compute_report_data(model, data, flip, reference=runs[0]) for model in models[1:]]
    descriptions, files = [], {}
    with matplotlib.rc_context(_MATPLOTLIB_SETTINGS):
        for number, run in enumerate(runs, 1):
            run_figures = {}
            for name, plot in _iterate_plots(run, with_files):
                stem, svg = f"model{number}-{name}" if len(runs) > 1 else name, _encode_figure(plot, "svg")
                run_figures[name] = {"source": _create_data_url(svg, "svg+xml"), "stem": stem if with_files else ""}
                if with_files:
                    files[f"{stem}.svg"] = svg
                    files[f"{stem}.pdf"] = _encode_figure(plot, "pdf")
                    files[f"{stem}.csv"] = _encode_records(plot)
            descriptions.append(_describe_run(run) | {"figures": run_figures})

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hos_jax.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,  # not Markup
        trim_blocks=True,
        lstrip_blocks=True,
    )
    dataset = runs[0].dataset
    html = environment.get_template("page.html.jinja").render(
        dataset_name=SYNTHETIC_NOTE if dataset.synthetic else ", ".join(get_dataset_names(split_roots(dataset.root))),
        unmatched_note=UNMATCHED_NOTE if any(scores["unmatched_queries"] for scores in runs[0].scores) else "",
        has_same_test_images=all(has_same_test_images(runs[0], run) for run in runs[1:]),
        score_headers=SCORE_HEADERS,
        rate_headers=["", *(f"FPR {100 * rate:g}%" for rate in _FALSE_POSITIVE_RATES), "Matching pairs", "Other pairs"],
        min_false_positives=MIN_FALSE_POSITIVES,
        direction_names=[direction.protocol.name for direction in runs[0].directions],
        worst_count=WORST_EXAMPLE_COUNT,
        aspect_ratio=models[0].width / models[0].height,  # of all thumbnails, so that the columns' rows align
        runs=descriptions,
        green=GREEN,
        red=RED,
    )
    return Report(html, files)


def _iterate_plots(run: ReportData, with_files: bool) -> Iterator[tuple[str, Plot]]:
    """Yields the name and plot of each figure that `run` has data for. A direction's number is part of the name."""
    plots = {name: create_plot(run) for name, create_plot in _RUN_FIGURES.items()}
    for number, direction in enumerate(run.directions, 1):
        plots |= {f"{name}-{number}": create_plot(run, direction) for name, create_plot in _DIRECTION_FIGURES.items()}
        if with_files:  # The page has these lists as HTML.
            plots[f"worst-queries-{number}"] = montages.plot_worst_queries(run, direction)
    return ((name, plot) for name, plot in plots.items() if plot)


def _describe_run(run: ReportData) -> dict[str, Any]:
    """Returns the template's variables for one run's tables and ranked lists."""
    config = run.model.stored.config
    origin = [
        f"{key.replace('_', ' ')} {os.path.basename(str(value))}" for key, value in run.model.stored.origin.items()
    ]
    rate_rows = []
    for name, pairs in run.pairs.items():
        rates = [pairs.compute_true_positive_rate(rate) for rate in _FALSE_POSITIVE_RATES]
        counts = int(pairs.match_counts.sum()), int(pairs.mismatch_counts.sum())
        rate_rows.append([name, *("n/a" if rate is None else 100 * rate for rate in rates), *counts])
    return {
        "name": os.path.basename(os.path.abspath(run.model.directory or config.name)),
        "summary": ", ".join([f"{get_name(config.model.recipe)} recipe", get_name(config.model.backbone), *origin]),
        "score_rows": create_score_rows(run.scores),
        "rate_rows": rate_rows,
        "ranked_lists": [_describe_examples(run, direction) for direction in run.directions],
    }


def _describe_examples(run: ReportData, direction: Direction) -> list[dict[str, Any]]:
    def describe_image(table_index: int) -> dict[str, str]:
        content = io.BytesIO()
        Image.fromarray(run.image_cache[table_index]).save(content, "JPEG", quality=85)
        return {
            "source": _create_data_url(content.getvalue(), "jpeg"),
            "identity": str(run.dataset.table.identity[table_index]),
            "file_name": direction.file_names[table_index],
        }

    return [
        {
            "query": describe_image(example.query_index),
            "average_precision": 100 * example.average_precision,
            "results": [describe_image(image.table_index) | image._asdict() for image in example.ranked_images],
            "nearest_match": describe_image(example.nearest_match.table_index) | example.nearest_match._asdict(),
        }
        for example in direction.examples
    ]


def _encode_figure(plot: Plot, file_format: str) -> bytes:
    content = io.BytesIO()
    plot.figure.savefig(content, format=file_format)
    plot.figure.set_layout_engine("none")  # The next format reuses the layout.
    return content.getvalue()


def _encode_records(plot: Plot) -> bytes:
    stream = io.StringIO()
    write_csv(stream, [plot.columns, *plot.records])
    return stream.getvalue().encode()


def _create_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
