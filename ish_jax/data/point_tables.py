"""CSV files of points: a `set` column, an optional `label` column, and a column for each dimension."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ish_jax.io.csv_reader import open_csv
from ish_jax.io.errors import InputError
from ish_jax.io.text import parse_name

_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_SUMMARY_ROW_NAMES = ("total", "grand total", "sum", "average", "mean")


class PointTable(NamedTuple):
    """The rows of a CSV file. `set_ids` and `labels` have one entry per point, and a missing label is ""."""

    points: Float[np.ndarray, "points d"]
    set_ids: list[str]
    labels: list[str]
    columns: list[str]


def _parse_float_or_nan(cell: str) -> float:
    try:
        return float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.nan


class _NumberParser:
    """Parses rows of numbers that use one decimal separator throughout the file."""

    def __init__(self, columns: list[str]) -> None:
        self._columns = columns
        self._first_use_by_separator: dict[str, str] = {}
        self._comma_is_decimal = False

    def parse_row(self, cells: list[str], location: str) -> np.ndarray:
        text = "".join(cells)
        for separator in ".,":
            if separator in text and separator not in self._first_use_by_separator:
                example = next(cell for cell in cells if separator in cell)
                self._first_use_by_separator[separator] = f"{location} has {example!r}"
        numerals = cells
        if "," in text:
            self._comma_is_decimal |= any(
                "," in cell and not _THOUSANDS_PATTERN.fullmatch(cell.strip()) for cell in cells
            )
            numerals = [cell.replace(",", ".") for cell in cells]
        try:
            values = np.array(numerals, np.float64)
        except ValueError:
            values = np.array([_parse_float_or_nan(numeral) for numeral in numerals])
        for index in np.flatnonzero(~np.isfinite(values)):
            raise InputError(
                f"{location}: {cells[index]!r} in column {self._columns[index]!r} is not a plain finite number. "
                "Every column except 'set' and 'label' is a dimension."
            )
        return values

    def check_unambiguous(self) -> None:
        first_uses = self._first_use_by_separator
        if "," in first_uses and ("." in first_uses or not self._comma_is_decimal):
            raise InputError(
                f"{' and '.join(first_uses.values())}: a comma may separate decimals or thousands here. "
                "Save the numbers with a decimal point and no thousands separator."
            )


def read_point_table(path: Path) -> PointTable:
    """Reads a CSV file with `open_csv`. Ids and labels stay strings.

    Raises:
        InputError: If a cell is invalid or ambiguous. The message has its line number.
    """
    points, set_ids, labels = [], [], []
    with open_csv(path, ["set"]) as (names, records):
        feature_indices = [index for index, name in enumerate(names) if name not in ("", "set", "label")]
        unnamed_indices = [index for index, name in enumerate(names) if not name]
        set_index, label_index = names.index("set"), names.index("label") if "label" in names else None
        if not feature_indices:
            raise InputError(f"{path} has no feature columns.")
        columns = [names[index] for index in feature_indices]
        parser = _NumberParser(columns)
        for line_number, cells in records:
            location = f"{path}, line {line_number}"
            for index in unnamed_indices:
                if cells[index].strip():
                    raise InputError(f"{location}: column {index + 1} has a value but no name. Name it or delete it.")
            points.append(parser.parse_row([cells[index] for index in feature_indices], location))
            set_ids.append(parse_name(cells[set_index], f"{location}: the set"))
            labels.append("" if label_index is None else parse_name(cells[label_index], f"{location}: the label"))
            if not set_ids[-1]:
                raise InputError(f"{location} has no value in the 'set' column.")
    if not points:
        raise InputError(f"{path} has a header but no points.")
    parser.check_unambiguous()
    if set_ids[-1].lower() in _SUMMARY_ROW_NAMES and set_ids.count(set_ids[-1]) == 1:
        raise InputError(f"{location}: {set_ids[-1]!r} looks like a summary row. Delete it, or rename the set.")
    return PointTable(np.stack(points), set_ids, labels, columns)
