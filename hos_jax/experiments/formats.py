"""Formats the content of table-<name>.json as Markdown, CSV and LaTeX."""

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from pylatexenc.latexencode import unicode_to_latex

from hos_jax.experiments.comparison import CONFIDENCE
from hos_jax.experiments.runner import RowSummary, format_mean_and_deviation
from hos_jax.scoring.results import COUNT_COLUMNS, METRIC_COLUMNS
from ish_jax.io.text import escape_control_characters, format_table, write_csv

TableContent = dict[str, Any]  # the keys "trials", "seeds", "baseline" and "rows"

_PUBLISHED_COLUMN = "Paper's Rank-1 / mAP, on its data"
# The column title, and the key in `RowSummary` with the divisor that gives the column's unit.
_COST_COLUMNS = {
    "Parameters (M)": ("parameters", 1e6),
    "GFLOP an image": ("embedding_flops", 1e9),
    "GFLOP a training pair": ("training_flops", 1e9),
    "Training (min)": ("training_seconds", 60),
    "Embedding (s)": ("embedding_seconds", 1),
}
_LATEX_DIFFERENCE_COLUMNS = ("Rank-1", "mAP", "mINP")


class _Table(NamedTuple):
    """Formatted cells, as a dictionary by column title for each row's label, and the columns that fit on a page."""

    title: str
    cells: dict[str, dict[str, str]]
    latex_columns: tuple[str, ...]


def format_markdown(content: TableContent) -> str:
    """Returns for each protocol a table of scores and one of differences from the baseline, then a table of costs."""
    texts = []
    for table in _iterate_tables(content):
        all_columns = next(iter(table.cells.values()))
        columns = [column for column in all_columns if any(cells[column] for cells in table.cells.values())]
        rows = [[label, *(cells[column] for column in columns)] for label, cells in table.cells.items()]
        texts.append(format_table(rows, [table.title, *columns], "markdown", right_aligned=range(1, len(columns) + 1)))
    return "\n\n".join(texts) + "\n"


def format_latex(content: TableContent) -> str:
    """Returns the tables of `format_markdown`, with fewer columns, as `table*` floats for the package booktabs."""
    lines = [r"% Requires \usepackage{booktabs}."]
    for table in _iterate_tables(content):
        columns = table.latex_columns
        # Stacked words keep the titles of the costs narrow.
        headers = [r"\shortstack[r]{" + column.replace(" ", r"\\", 1) + "}" for column in columns]
        lines += [
            r"\begin{table*}",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_escape_latex(table.title)}}}",
            rf"\begin{{tabular}}{{l{'r' * len(columns)}}}",
            r"\toprule",
            " & ".join(["", *headers]) + r" \\",
            r"\midrule",
        ]
        for label, cells in table.cells.items():
            numbers = [cells[column].replace("-", "$-$").replace("±", r"$\pm$") for column in columns]
            # The empty group keeps a leading [ or * from becoming an argument of the preceding line's last command.
            lines.append(" & ".join(["{}" + _escape_latex(label), *numbers]) + r" \\")
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table*}", ""]
    return "\n".join(lines)


def format_csv(content: TableContent) -> str:
    """Returns one record for each row and protocol, with a number in each cell. Scores are percentages."""
    records = []
    for summary in content["rows"]:
        for scores in summary["searches"]:
            record = {"row": summary["label"], "protocol": scores["name"], "synthetic": summary["synthetic"]}
            record["runs"] = len(scores["mAP"])
            for key in METRIC_COLUMNS.values():
                fractions = {key: np.mean(scores[key])}
                fractions[f"{key}_deviation"] = np.std(scores[key], ddof=1) if record["runs"] > 1 else None
                if content["baseline"] is not None:
                    difference = scores.get("differences", {}).get(key, {})
                    for suffix, name in (("", "mean"), ("_low", "low"), ("_high", "high")):
                        fractions[f"{key}_difference{suffix}"] = difference.get(name)
                record |= {name: None if value is None else round(100 * value, 4) for name, value in fractions.items()}
            record |= {key: np.mean(scores[key]) if scores[key] else None for key in COUNT_COLUMNS.values()}
            records.append(record | {key: round(summary[key], 3) for key, _ in _COST_COLUMNS.values()})
    stream = io.StringIO()
    write_csv(stream, [list(records[0]), *(list(record.values()) for record in records)])
    return stream.getvalue()


def _iterate_tables(content: TableContent) -> Iterator[_Table]:
    summaries: list[RowSummary] = content["rows"]
    protocols: dict[str, dict[str, dict[str, Any]]] = {}
    for summary in summaries:
        for scores in summary["searches"]:
            protocols.setdefault(scores["name"], {})[summary["label"]] = scores

    trial_count, seed_count = len(content["trials"]), len(content["seeds"])
    runs = "1 run" if trial_count * seed_count == 1 else f"{trial_count * seed_count} runs"
    for name, scores_by_label in protocols.items():
        title = f"{name}, synthetic people" if summaries[0]["synthetic"] else name
        cells = {label: _format_scores(scores) for label, scores in scores_by_label.items()}
        yield _Table(f"{title}, {runs}", cells, tuple(METRIC_COLUMNS))
        cells = {
            label: {column: _format_difference(**scores["differences"][key]) for column, key in METRIC_COLUMNS.items()}
            for label, scores in scores_by_label.items()
            if "differences" in scores
        }
        if cells:
            baseline = next(summary["label"] for summary in summaries if summary["row"] == content["baseline"])
            samples = f"{trial_count} trials" if trial_count > 1 else f"{seed_count} seeds"
            interval = "one run gives no interval" if runs == "1 run" else f"{CONFIDENCE:.0%} interval over {samples}"
            yield _Table(f"{title}, difference from {baseline} ({interval})", cells, _LATEX_DIFFERENCE_COLUMNS)

    cells = {
        summary["label"]: {column: f"{summary[key] / divisor:.2f}" for column, (key, divisor) in _COST_COLUMNS.items()}
        for summary in summaries
    }
    yield _Table("cost", cells, tuple(_COST_COLUMNS))


def _format_scores(scores: dict[str, Any]) -> dict[str, str]:
    metrics = {column: format_mean_and_deviation(scores[key]) for column, key in METRIC_COLUMNS.items()}
    counts = {column: _format_range(scores[key]) for column, key in COUNT_COLUMNS.items()}
    return metrics | {_PUBLISHED_COLUMN: scores["paper"]} | counts


def _format_range(counts: list[int]) -> str:
    """Formats a count that can differ between trials. It is empty for runs that did not record it."""
    return " to ".join(map(str, sorted({min(counts), max(counts)}))) if counts else ""


def _format_difference(mean: float, low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return f"{100 * mean:+z.1f}"
    return f"{100 * mean:+z.1f} ({100 * low:+.1f}, {100 * high:+.1f})"


def _escape_latex(text: str) -> str:
    """Returns LaTeX that prints `text`. pylatexenc leaves the vertical bar, and pairs that form ligatures, as is."""
    escaped = unicode_to_latex(escape_control_characters(text), unknown_char_warning=False)
    return re.sub(r"-(?=-)|[!?](?=`)", r"\g<0>{}", escaped).replace("|", r"\textbar{}")
