"""Where and when a crop was seen, from the manifest of `hos_jax.crop`."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ish_jax.io.errors import InputError
from ish_jax.io.manifest import parse_integer

_BOX_COLUMNS = ("frame_left", "frame_top", "frame_width", "frame_height")


class Sighting(NamedTuple):
    """The source of a crop, or of a track's middle crop. The fields have the names of the manifest's columns.

    Attributes:
        track: The track's name.
        video: The video's name.
        frame: The index of the frame, from 0.
        time: The frame's time in seconds from the video's start; None if the frame rate is unknown.
        start_time: The time of the track's first crop. For a single crop, it equals `time`.
        end_time: The time of its last crop.
        frame_left: The box in the frame, in pixels, with the next three.
        frame_top: See `frame_left`.
        frame_width: See `frame_left`.
        frame_height: See `frame_left`.
    """

    track: str
    video: str
    frame: int
    time: float | None
    start_time: float | None
    end_time: float | None
    frame_left: int
    frame_top: int
    frame_width: int
    frame_height: int


def has_sighting_columns(columns: Collection[str]) -> bool:
    """Returns whether a manifest with these lower-case column names lists cropped footage."""
    return set(map(_normalize_column, columns)) >= {"track", "video", "frame", *_BOX_COLUMNS}


def _normalize_column(name: str) -> str:
    return name.replace(" ", "_")


def parse_sighting(cells: Mapping[str, str]) -> Sighting | None:
    """Returns the sighting in a manifest record, or None if it has no frame and no box.

    Raises:
        InputError: If the frame or the box is not an integer, or the time is not a number.
    """
    integer_columns = ("frame", *_BOX_COLUMNS)
    cells = {_normalize_column(name): value for name, value in cells.items()}
    if not has_sighting_columns(cells) or not any(cells[name] for name in integer_columns):
        return None
    frame, *box = (parse_integer(name, cells[name]) for name in integer_columns)
    time = _parse_time(cells["time"]) if cells.get("time") else None
    return Sighting(cells["track"], cells["video"], frame, time, time, time, *box)


def _parse_time(text: str) -> float:
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not abs(value) < 2**53:
        raise InputError(f"time is {text[:40]!r}; expected a number without thousands separators.")
    return value


def merge_sightings(sightings: Sequence[Sighting | None]) -> Sighting | None:
    """Returns the sighting of a track's middle crop, with the time range of all its crops."""
    middle = sightings[len(sightings) // 2]
    times = [sighting.time for sighting in sightings if sighting and sighting.time is not None]
    return middle and middle._replace(start_time=min(times, default=None), end_time=max(times, default=None))
