"""Datasets in which some training images have a track and no identity. See docs/tracks.md."""

import dataclasses
import datetime
import hashlib
import math
from typing import NamedTuple

import numpy as np

from hos_jax.data.table import ImageTable
from ish_jax.io.errors import InputError

MAX_TRACKS = 20_000  # Linking holds a distance for each pair of tracks.


class Track(NamedTuple):
    """One person's consecutive images on one camera, or the images of one identity there that have no track.

    Attributes:
        key: A name that is unique in the dataset, and that spreadsheets do not reformat.
        indices: The table's rows, in time order.
        identity: The identity that the user gave, or "".
        sensor: The camera, and whether it is infrared.
        video: The recording that `start` and `stop` refer to.
        start: The time of the first image, or NaN if it is unknown.
        stop: The time of the last image.
    """

    key: str
    indices: np.ndarray
    identity: str
    sensor: tuple[str, bool]
    video: str
    start: float
    stop: float


def group_tracks(table: ImageTable, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the rows of each track among `indices`, by key. Trackers reuse names across cameras and videos."""
    columns = (table.camera, table.infrared, table.video, table.track, np.where(table.track == "", table.identity, ""))
    groups: dict[tuple, list[int]] = {}
    for index, *values in zip(indices.tolist(), *(column[indices].tolist() for column in columns), strict=True):
        groups.setdefault(tuple(values), []).append(index)
    return {
        "track-" + hashlib.sha256(ascii(values).encode()).hexdigest()[:12]: np.array(rows)
        for values, rows in groups.items()
    }


def fill_missing_identities(table: ImageTable) -> tuple[ImageTable, bool]:
    """Gives each row without an identity that of its track's other rows, or else the track's key.

    Returns:
        The table, and whether any track has no identity. If so, rows without a split are for training, since a
        person who was held out could be among those tracks.

    Raises:
        InputError: A track has two identities, or a track without one is not for training.
    """
    identities, is_unlabelled = table.identity.astype(object), np.zeros(len(table), bool)
    for key, indices in group_tracks(table, np.arange(len(table))).items():
        names = sorted(set(identities[indices]) - {""})
        if len(names) > 1:
            raise InputError(f"{describe_track(table, indices[0])} has two identities: {names[0]} and {names[1]}.")
        if not names and not set(table.split[indices]) <= {"", "train"}:
            raise InputError(f"{describe_track(table, indices[0])} has no identity, so its split must be train.")
        identities[indices], is_unlabelled[indices] = names[0] if names else key, not names
    table = dataclasses.replace(table, identity=identities.astype(str))
    if not is_unlabelled.any():
        return table, False
    return table.with_split(table.get_indices(""), "train"), True


def list_tracks(table: ImageTable, split: str = "train") -> list[Track]:
    """Returns the tracks of `split`, for a table from `fill_missing_identities`.

    Raises:
        InputError: There are more than `MAX_TRACKS`, or a time is invalid.
    """
    groups = group_tracks(table, table.get_indices(split))
    if len(groups) > MAX_TRACKS:
        raise InputError(f"The dataset has {len(groups):,} tracks; linking is limited to {MAX_TRACKS:,}.")
    tracks = []
    for key, indices in groups.items():
        first, times = indices[0], np.array([_parse_time(table, index) for index in indices])
        identity = "" if table.identity[first] == key else str(table.identity[first])
        sensor, ordered = (str(table.camera[first]), bool(table.infrared[first])), indices[times.argsort(kind="stable")]
        tracks.append(
            Track(key, ordered, identity, sensor, table.video[first], np.fmin.reduce(times), np.fmax.reduce(times))
        )
    return tracks


def _parse_time(table: ImageTable, index: int) -> float:
    text = table.time[index]
    if not text:
        return math.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        pass
    try:
        return datetime.datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise InputError(
            f"{table.path[index]} has the frame or time {text[:40]!r}; expected a number, or a date and time such as "
            "2026-05-01 17:30:00."
        ) from None


def describe_track(table: ImageTable, index: int) -> str:
    """Names the track of row `index` for a message."""
    video = f" in {table.video[index]}" if table.video[index] else ""
    return f"Track {table.track[index]} of camera {table.camera[index]}{video}"
