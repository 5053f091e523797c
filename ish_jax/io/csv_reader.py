"""Reads CSV files as spreadsheets save them. Every record is returned, or the file is rejected."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TextIO

from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike, check_regular_file
from ish_jax.io.text import normalize_name

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?\d[\d.,]*(e[-+]?\d+)?")


class CsvFile(NamedTuple):
    """An open CSV file.

    Attributes:
        columns: The normalized, lower-case column names. An unnamed column is "".
        records: The first line number and the cells of each non-blank record, one cell per column, not stripped.
    """

    columns: list[str]
    records: Iterator[tuple[int, list[str]]]


@contextlib.contextmanager
def open_text(path: PathLike) -> Iterator[TextIO]:
    """Opens a UTF-8 file, with or without a byte-order mark, and reports another encoding as an InputError."""
    check_regular_file(path)
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 ('CSV UTF-8' in a spreadsheet).") from error


@contextlib.contextmanager
def open_csv(
    path: PathLike,
    required_columns: Collection[str],
    unique_columns: Collection[str] | None = None,
    pad_short_records: bool = False,
) -> Iterator[CsvFile]:
    """Opens a file that is delimited by commas, semicolons, tabs or vertical bars.

    The header is the first line that contains all of `required_columns`, so a title may precede it. A later line with
    the same column names, as in concatenated files, is another header and may order them differently.

    Args:
        path: A UTF-8 file.
        required_columns: Lower-case column names.
        unique_columns: The column names that must not be repeated. The default is all of them.
        pad_short_records: Whether a record may omit its trailing cells, which are then "".

    Yields:
        The columns and a streaming iterator over the records.

    Raises:
        InputError: For a missing header, an unclosed quote or a wrong cell count, with the line number.
    """
    with open_text(path) as file:
        columns, delimiter, header_line = _find_header(file, path, required_columns)
        for name, count in Counter(filter(None, columns)).items():
            if count > 1 and (unique_columns is None or name in unique_columns):
                raise InputError(f"{path}: the column {name!r} occurs {count} times.")
        records = _parse_records(file, path, delimiter, header_line, len(columns))
        yield CsvFile(columns, _align_records(records, path, columns, pad_short_records))


@contextlib.contextmanager
def open_numeric_csv(path: PathLike, min_column_count: int) -> Iterator[CsvFile]:
    """Opens a table of numbers that may have no header, and may also be delimited by spaces.

    The first record is the first line that starts with two numbers. The last line above it that has `min_column_count`
    cells with the same delimiter is the header, and the other lines above it are titles.

    Args:
        path: A UTF-8 file.
        min_column_count: The number of non-empty cells that a header has.

    Yields:
        The columns, which are [] without a header, and the non-blank records, which may differ in length.

    Raises:
        InputError: If there is no record, or a quote is not closed.
    """
    with open_text(path) as file:
        headers: dict[str, list[str]] = {}
        for line_index, line in enumerate(itertools.islice(file, _MAX_TITLE_LINES + 1)):
            _check_no_nul(line)
            # The comma follows the other delimiters, because beside them it is a decimal mark.
            for delimiter in ";\t|, ":
                cells = _normalize_columns(_split_line(line, delimiter))
                values = list(filter(None, cells))
                if len(values) > 1 and all(map(_NUMBER.fullmatch, values[:2])):
                    records = _parse_records(itertools.chain([line], file), path, delimiter, line_index, len(cells))
                    columns = headers.get(delimiter, [])
                    yield CsvFile(columns, _skip_empty_records(records, columns))
                    return
                if len(values) >= min_column_count:
                    headers[delimiter] = cells
        raise InputError(f"{path} has no line of numbers.")


def _skip_empty_records(
    records: Iterator[tuple[int, list[str]]], columns: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Skips blank records and repetitions of the header."""
    for line_number, cells in records:
        if "".join(cells).strip() and (cells[0].isdigit() or _normalize_columns(cells) != columns):
            yield line_number, cells


def _check_no_nul(line: str) -> None:
    if "\0" in line:
        raise UnicodeDecodeError("utf-8", b"\0", 0, 1, "NUL character, as in UTF-16")


def _normalize_columns(cells: list[str]) -> list[str]:
    return [normalize_name(cell.lstrip("\ufeff").strip('"')).lower() for cell in cells]


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # With the wrong delimiter, one cell can exceed the size limit.
        return []


def _check_title(lines: list[str], path: PathLike, delimiter: str, column_count: int) -> None:
    """Rejects records above the header, which sorting a sheet together with its header produces."""
    for line_number, line in enumerate(lines, 1):
        if sum(bool(cell.strip()) for cell in _split_line(line, delimiter)) == column_count > 2:
            raise InputError(
                f"{path}, line {line_number} has a value for every column, but the header is on line "
                f"{len(lines) + 1}. Move the header above it, or delete the line if it is a title."
            )


def _find_header(file: TextIO, path: PathLike, required_columns: Collection[str]) -> tuple[list[str], str, int]:
    """Returns the column names, the delimiter and the header's line number."""
    title_lines: list[str] = []
    for line in itertools.islice(file, _MAX_TITLE_LINES + 1):
        _check_no_nul(line)
        for delimiter in _DELIMITERS:
            columns = _normalize_columns(_split_line(line, delimiter))
            if set(required_columns) <= set(columns):
                _check_title(title_lines, path, delimiter, len(list(filter(None, columns))))
                return columns, delimiter, len(title_lines) + 1
        title_lines.append(line)
    raise InputError(f"{path} has no header row with the columns {', '.join(map(repr, required_columns))}.")


def _parse_records(
    file: Iterable[str], path: PathLike, delimiter: str, header_line: int, column_count: int
) -> Iterator[tuple[int, list[str]]]:
    """Yields each record's first line number and cells, and rejects a quote that merges records."""
    is_exhausted = False

    def read_lines() -> Iterator[str]:
        nonlocal is_exhausted
        yield from file
        is_exhausted = True

    reader = csv.reader(read_lines(), delimiter=delimiter, skipinitialspace=True)
    first_line = header_line + 1
    try:
        for cells in reader:
            last_line = header_line + reader.line_num
            # A quoted cell may span lines, unless it holds a record's worth of delimiters: then two stray quotes met.
            merges_records = last_line > first_line and (
                len(cells) != column_count
                or any(len(cell.splitlines()) > 1 and cell.count(delimiter) >= column_count - 1 for cell in cells)
            )
            if is_exhausted or merges_records:
                raise InputError(f"{path}, line {first_line}: a quote is not closed on this line. Close or delete it.")
            yield first_line, cells
            first_line = last_line + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first_line}: a quote is not closed, or a cell is too long ({error})."
        ) from error


def _align_records(
    records: Iterator[tuple[int, list[str]]], path: PathLike, columns: list[str], pad_short_records: bool
) -> Iterator[tuple[int, list[str]]]:
    """Skips blank records and repeated headers, and gives every other record one cell per column."""
    names, current_columns = set(filter(None, columns)), columns
    for line_number, cells in records:
        first_value = next((cell for cell in cells if cell.strip()), None)
        if first_value is None:
            continue
        if _normalize_columns([first_value])[0] in names and set(filter(None, _normalize_columns(cells))) == names:
            current_columns = _normalize_columns(cells)
            continue
        width = len(current_columns)
        if len(cells) != width:
            has_extra_values = any(cell.strip() for cell in cells[width:])
            lacks_values = any(current_columns[len(cells) :]) and not pad_short_records
            if has_extra_values or lacks_values:
                raise InputError(f"{path}, line {line_number} has {len(cells)} cells, but the header has {width}.")
            cells = (cells + [""] * width)[:width]
        if current_columns is not columns:
            cells_by_name = dict(zip(current_columns, cells, strict=True))
            cells = [cells_by_name.get(name, "") for name in columns]
        yield line_number, cells
