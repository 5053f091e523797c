"""Reads manifests: CSV files that list images, or boxes in images."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from ish_jax.io.csv_reader import open_csv
from ish_jax.io.errors import InputError
from ish_jax.io.images import MAX_SIDE, ImageCrop
from ish_jax.io.text import parse_name

# What trackers and re-identification datasets write for an unknown track or identity.
DISTRACTOR_IDENTITY = "-1"
FileSource = str | ImageCrop

# How pandas, R, SQL and spreadsheets write an empty cell. The case is exact, because "Nan" and "Na" are given names.
_MISSING_VALUE_MARKERS = frozenset(["NA", "<NA>", "NaN", "nan", "N/A", "n/a", "#N/A", "None", "NULL", "null"])

_SIZE_COLUMNS = (
    ("x", "y", "w", "h"),
    ("x", "y", "width", "height"),
    ("left", "top", "width", "height"),
    ("bb_left", "bb_top", "bb_width", "bb_height"),
)
CORNER_COLUMNS = (
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("left", "top", "right", "bottom"),
)
_BOX_COLUMNS = _SIZE_COLUMNS + CORNER_COLUMNS
_NAME_COLUMNS = ("camera", "video", "modality", "split")
_KNOWN_COLUMNS = {"path", "identity", "label", "set", "track"}.union(_NAME_COLUMNS, *_BOX_COLUMNS)


def parse_identity(name: str) -> str:
    """Normalizes an identity or track name. "-001" and "-1.0", as other tools write it, are `DISTRACTOR_IDENTITY`."""
    name = parse_name(name, "the identity")
    return DISTRACTOR_IDENTITY if re.fullmatch(r"[-\N{MINUS SIGN}]0*1([.,]0+)?", name) else name


def is_missing_id(value: str) -> bool:
    """Returns whether the id of a track or a set marks a missing value. An id is no name, so the case is ignored."""
    return value.lower() in map(str.lower, _MISSING_VALUE_MARKERS)


def check_not_missing_marker(column: str, value: str) -> None:
    """Raises InputError if `value` is a marker such as NA, which would merge all rows that lack this `column`."""
    if value in _MISSING_VALUE_MARKERS:
        raise InputError(f"the {column} is {value!r}, which marks a missing value. Replace it, or clear the cell.")


def parse_integer(column: str, text: str) -> int:
    """Parses a cell such as "1200" or "1200.0". Raises InputError otherwise, and for the ambiguous "1.000"."""
    match = re.fullmatch(r"([-+]?\d{1,15})(?:[.,](?!000$)0+)?", text.replace("\N{MINUS SIGN}", "-"))
    if not match:
        raise InputError(f"{column} is {text[:40]!r}; expected an integer without thousands separators.")
    return int(match[1])


def resolve_listed_path(directory: Path, listed_path: str) -> str:
    """Returns the normalized path of an entry in a list file. It may be relative to `directory`, or use backslashes."""
    return os.path.normpath(os.path.join(directory, listed_path.replace("\\", "/")))


def read_manifest[Parsed: tuple](
    file: Path, required_columns: tuple[str, ...], parse: Callable[[dict[str, str]], Parsed]
) -> list[Parsed]:
    """Parses every record of a manifest.

    Args:
        file: The CSV file.
        required_columns: The columns that must exist and have a value in each record.
        parse: Converts a record's stripped cells, by lower-case column name, to a tuple whose first item identifies
            the image, as the result of `parse_image_source` does. The identity, track, camera and video are normalized.

    Returns:
        The parsed records in file order, without exact duplicates.

    Raises:
        InputError: For an invalid record or an image that is listed twice with different values, with the line number.
    """
    parsed_by_source: dict[object, Parsed] = {}
    with open_csv(file, required_columns, _KNOWN_COLUMNS, pad_short_records=True) as manifest:
        _check_box_columns(file, manifest.columns)
        box_columns, decimal_marks = get_box_columns(manifest.columns), set[str]()
        for line_number, values in manifest.records:
            try:
                cells = {name: _parse_cell(name, value) for name, value in zip(manifest.columns, values, strict=True)}
                for name in required_columns:
                    if not cells[name]:
                        raise InputError(f"the {name} is empty.")
                check_not_missing_marker("identity", cells.get("identity", ""))
                decimal_marks.update(mark for mark in ".," for name in box_columns if mark in cells[name])
                if len(decimal_marks) > 1:
                    raise InputError("the boxes use both '.' and ','. Write numbers without thousands separators.")
                parsed = parse(cells)
                if parsed_by_source.setdefault(parsed[0], parsed) != parsed:
                    raise InputError(f"{cells['path']} is listed earlier with other values.")
            except InputError as error:
                raise InputError(f"{file}, line {line_number}: {error}") from error
    return list(parsed_by_source.values())


def _parse_cell(column: str, value: str) -> str:
    if column in ("identity", "track"):
        return parse_identity(value)
    return parse_name(value, f"the {column}") if column in _NAME_COLUMNS else value.strip()


def get_box_columns(columns: Collection[str]) -> tuple[str, ...]:
    """Returns the four of `columns` that hold a box, or (). Unless in `CORNER_COLUMNS`, the last two are a size."""
    return next((names for names in _BOX_COLUMNS if all(name in columns for name in names)), ())


def _check_box_columns(file: Path, columns: Collection[str]) -> None:
    """Rejects a header that has box columns from which no box can be read."""
    missing_columns = min(([name for name in names if name not in columns] for names in _BOX_COLUMNS), key=len)
    if len(missing_columns) == 1:
        raise InputError(f"{file} has three of the four box columns: {missing_columns[0]!r} is missing.")
    if missing_columns and any(name in columns for name in ("box", "bbox")):
        raise InputError(f"{file} has its boxes in one column. Give them as the four columns x, y, w, h.")


def parse_image_source(directory: Path, cells: Mapping[str, str]) -> FileSource:
    """Returns the image that a manifest record refers to.

    Args:
        directory: The manifest's directory.
        cells: The record, as `read_manifest` passes it to `parse`.

    Returns:
        An `ImageCrop` if the record has a box, and otherwise the path.

    Raises:
        InputError: If the box is incomplete, empty or not in pixels.
    """
    path = resolve_listed_path(directory, cells["path"])
    columns = get_box_columns(cells)
    if not any(cells[name] for name in columns):
        return path
    x, y, width, height = (_parse_coordinate(name, cells[name]) for name in columns)
    if columns in CORNER_COLUMNS:
        width, height = width - x, height - y
    if min(width, height) < 1 or max(width, height) <= 1:
        raise InputError(f"the box is {width:g} x {height:g} pixels. Give {', '.join(columns)} in pixels.")
    return ImageCrop(path, (round(x), round(y), round(width), round(height)))


def _parse_coordinate(column: str, text: str) -> float:
    # A comma before exactly three digits could separate thousands, so only other commas are decimal marks.
    try:
        value = float(re.sub(r",(?!\d{3}$)", ".", text.replace("\N{MINUS SIGN}", "-")))
    except ValueError:
        value = math.nan
    if not abs(value) <= MAX_SIDE:
        raise InputError(f"{column} is {text[:40]!r}; expected a number of pixels, such as 1234.5.")
    return value
