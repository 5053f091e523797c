"""Reads MOTChallenge files: the output of trackers, detections without ids, and ground truth."""

import contextlib
import logging
import math
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from ish_jax.io.csv_reader import open_numeric_csv
from ish_jax.io.errors import InputError
from ish_jax.io.manifest import CORNER_COLUMNS, get_box_columns

_FIELDS = ("frame", "id", "left", "top", "width", "height", "confidence", "class")
_REQUIRED_FIELD_COUNT = 6
_HEADER_PATTERNS = {
    "frame": r"frame(_?(id|idx|index|no|num|number))?",
    "id": r"((track|tracker|object|obj|target|person)_?)?id|track|identity",
    "confidence": r"conf|confidence|score|not_ignored",
    "class": r"(class|cls|category)(_?id)?",
}
_PEDESTRIAN_CLASS = 1
_MAX_INTEGER = 2**53

logger = logging.getLogger(__name__)


class MotBoxes:
    """The people's boxes in a MOTChallenge file. They are sorted in a temporary database, which bounds memory.

    Attributes:
        path: The file.
        has_tracks: False if every id is -1, as in a file of detections.
        max_frame_number: The last frame that has a box, counted from 1.
    """

    def __init__(self, path: Path, database: sqlite3.Connection, person_class: int | None) -> None:
        self.path, self._database = path, database
        database.execute("CREATE TABLE boxes (line, frame, id, left, top, width, height, confidence, class)")
        database.executemany("INSERT INTO boxes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", _parse_lines(path))
        database.execute("CREATE INDEX boxes_by_frame ON boxes (frame, id)")
        self.has_tracks = bool(self._query("SELECT max(id) >= 0 FROM boxes"))
        if self._query("SELECT max(width) > 0 AND max(width) <= 1 AND max(height) <= 1 FROM boxes"):
            raise InputError(f"{path}: no box is larger than 1 x 1. Give boxes in pixels, not fractions of the frame.")
        self._select_people(person_class)
        self._skip("NOT coalesce(width > 0 AND height > 0 AND left NOTNULL AND top NOTNULL, 0)", "are empty")
        if self.has_tracks:
            self._skip("id < 0", "have the id -1 (no track)")
        self._remove_duplicates()
        self.max_frame_number: int = self._query("SELECT max(frame) FROM boxes")
        if self.max_frame_number is None:
            raise InputError(f"{path} has no box of a person with a positive width and height.")
        if not self._query("SELECT min(confidence) >= 0 AND max(confidence) BETWEEN 1e-9 AND 1 FROM boxes"):
            database.execute("UPDATE boxes SET confidence = 1")  # The column is absent, or is not a probability.

    def get_boxes(self, frame_index: int) -> tuple[list[int], Float[np.ndarray, "boxes 5"]]:
        """Returns the ids, and the left, top, right, bottom and confidence, of the boxes in a 0-based frame."""
        rows = self._database.execute(
            "SELECT id, left, top, left + width, top + height, coalesce(confidence, 1) FROM boxes WHERE frame = ? "
            "ORDER BY id, left, top",
            (frame_index + 1,),
        ).fetchall()
        return [row[0] for row in rows], np.array([row[1:] for row in rows]).reshape(-1, 5)

    def _query(self, statement: str) -> Any:
        return self._database.execute(statement).fetchone()[0]

    def _skip(self, condition: str, reason: str) -> None:
        """Deletes the boxes that satisfy the SQL `condition`, and logs their count."""
        first_line = self._query(f"SELECT min(line) FROM boxes WHERE {condition}")
        count = self._database.execute(f"DELETE FROM boxes WHERE {condition}").rowcount
        if count:
            logger.warning("%s: skipped %d boxes that %s, the first on line %d.", self.path, count, reason, first_line)

    def _select_people(self, person_class: int | None) -> None:
        """Deletes the boxes that ground truth marks as ignored, and those of other classes."""
        is_ground_truth = self._query("SELECT min(confidence IN (0, 1)) AND max(confidence) FROM boxes")
        if is_ground_truth:
            self._skip("confidence = 0", "are marked as ignored (confidence 0)")
        # MOT15 has a world coordinate in the class's column.
        has_classes = self._query("SELECT min(class = round(class)) AND max(class) >= 0 FROM boxes")
        if not has_classes:
            return
        classes = [int(row[0]) for row in self._database.execute("SELECT DISTINCT class FROM boxes WHERE class >= 0")]
        if person_class is None and len(classes) > 1:
            if not is_ground_truth or min(classes) != _PEDESTRIAN_CLASS:
                raise InputError(
                    f"{self.path} has the classes {', '.join(map(str, sorted(classes)[:20]))}. Pass the class of "
                    "people as --person_class (0 in YOLO's output, 1 in MOTChallenge's ground truth)."
                )
            person_class = _PEDESTRIAN_CLASS
        if person_class is not None:
            self._skip(f"class >= 0 AND class != {person_class:d}", f"are not of --person_class={person_class}")

    def _remove_duplicates(self) -> None:
        self._database.execute(
            "DELETE FROM boxes WHERE rowid NOT IN "
            "(SELECT min(rowid) FROM boxes GROUP BY frame, id, left, top, width, height)"
        )
        conflict = self._database.execute(
            "SELECT min(line), max(line), id, frame FROM boxes WHERE id >= 0 GROUP BY frame, id HAVING count() > 1"
        ).fetchone()
        if conflict:
            first_line, last_line, track_id, frame = conflict
            raise InputError(
                f"{self.path}, lines {first_line} and {last_line}: the id {track_id} has two boxes in frame {frame}. "
                "A file holds the tracks of one video."
            )


@contextlib.contextmanager
def open_mot_file(path: Path, person_class: int | None = None) -> Iterator[MotBoxes]:
    """Reads lines of `frame, id, left, top, width, height[, confidence[, class, ...]]`, in any order.

    Args:
        path: The file. With a header, its columns may have another order, and its boxes may be corners.
        person_class: The class to keep, if the file has several. In ground truth the default is 1.

    Yields:
        The boxes.

    Raises:
        InputError: For an invalid or ambiguous line, with its number, or if no box is left.
    """
    with contextlib.closing(sqlite3.connect("")) as database:
        yield MotBoxes(path, database, person_class)


def _parse_lines(path: Path) -> Iterator[tuple[float | None, ...]]:
    """Yields the line number and the values of `_FIELDS` of each record. SQLite stores NaN as NULL."""
    with open_numeric_csv(path, _REQUIRED_FIELD_COUNT) as file:
        indices, has_corners = _find_columns(path, file.columns)
        decimal_marks: set[str] = set()
        for line_number, cells in file.records:
            texts = [cells[index].strip() if index is not None and index < len(cells) else "" for index in indices]
            try:
                decimal_marks.update(mark for mark in ".," if mark in "".join(texts))
                if len(decimal_marks) > 1:
                    raise InputError("the numbers use both '.' and ','. Write them without thousands separators.")
                frame, track_id, left, top, width, height, *optional_values = map(_parse_number, _FIELDS, texts)
                if frame < 1:
                    raise InputError(f"the frame is {frame:g}, but MOTChallenge counts from 1. Add 1 to every frame.")
            except InputError as error:
                raise InputError(f"{path}, line {line_number}: {error}") from error
            if has_corners:
                width, height = width - left, height - top
            yield line_number, int(frame), int(track_id), left, top, width, height, *optional_values


def _find_columns(path: Path, header: list[str]) -> tuple[list[int | None], bool]:
    """Returns the column index of each of `_FIELDS`, and whether the box is two corners."""
    if not header:
        return list(range(len(_FIELDS))), False
    names = [re.sub(r"\W+", "_", name).strip("_") for name in header]
    frame, track_id, confidence, class_id = (
        next((index for index, name in enumerate(names) if re.fullmatch(pattern, name)), None)
        for pattern in _HEADER_PATTERNS.values()
    )
    box_columns = get_box_columns(names)
    if frame is None or track_id is None or not box_columns:
        raise InputError(
            f"{path} has the header {', '.join(header)[:200]!r}. Name the columns frame, id, left, top, width, height, "
            "or delete the header if that is their order."
        )
    return [frame, track_id, *map(names.index, box_columns), confidence, class_id], box_columns in CORNER_COLUMNS


def _parse_number(field: str, text: str) -> float:
    if not text and field in _FIELDS[_REQUIRED_FIELD_COUNT:]:
        return math.nan
    # In a coordinate, a comma after one or two digits and before three could separate thousands.
    if re.fullmatch(r"-?[1-9]\d?,\d{3}" if field not in ("frame", "id") else r"[1-9]\d*,\d{3}", text):
        raise InputError(f"the {field} {text!r} is ambiguous. Write it with a decimal point, or without a separator.")
    try:
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise InputError(f"the {field} is {text[:40]!r}; expected a number.") from None
    if abs(value) > _MAX_INTEGER or (field in ("frame", "id") and not value.is_integer()):
        raise InputError(f"the {field} is {text[:40]!r}; expected a finite number, and an integer for a frame or id.")
    return value
