"""links.csv: the identity of each track, which training writes and a user corrects and passes back."""

import dataclasses
import io
import itertools
import os
from collections.abc import Sequence

import numpy as np

from hos_jax.data.table import ImageTable, get_modality_name
from hos_jax.data.tracks import Track, list_tracks
from ish_jax.io.csv_reader import open_csv
from ish_jax.io.errors import InputError
from ish_jax.io.images import ImageCrop
from ish_jax.io.manifest import DISTRACTOR_IDENTITY, check_not_missing_marker, parse_identity
from ish_jax.io.text import write_csv

LINKS_FILE = "links.csv"
_COLUMNS = ("key", "identity", "score", "camera", "modality", "video", "track", "images", "example")


def format_links(table: ImageTable, root: str, tracks: Sequence[Track], groups: np.ndarray, scores: np.ndarray) -> str:
    """Returns the content of links.csv, with the tracks of a person on adjacent lines.

    Args:
        table: The dataset's images.
        root: The manifest, which the example paths are relative to.
        tracks: The training tracks.
        groups: (tracks,) integers that are equal for the tracks of one person.
        scores: (tracks,) the strength of each track's link, or NaN.
    """
    given_names = {track.identity for track in tracks}
    new_names = (name for number in itertools.count(1) if (name := f"person-{number:04d}") not in given_names)
    rows: list[Sequence[object]] = [_COLUMNS]

    def add_row(track: Track, identity: str | int, score: float) -> None:
        index = track.indices[len(track.indices) // 2]
        source = table.path[index]
        example = os.path.relpath(source.path if isinstance(source, ImageCrop) else source, os.path.dirname(root))
        camera, infrared = track.sensor
        details = (camera, get_modality_name(infrared), track.video, table.track[index], len(track.indices), example)
        rows.append((track.key, identity, None if np.isnan(score) else round(float(score), 1), *details))

    for _, members in itertools.groupby(groups.argsort(kind="stable"), groups.__getitem__):
        numbers = list(members)
        name = max(tracks[number].identity for number in numbers) or (next(new_names) if len(numbers) > 1 else "")
        for number in numbers:
            add_row(tracks[number], name, scores[number])
    for track in list_tracks(table, "unused"):
        add_row(track, int(DISTRACTOR_IDENTITY), np.nan)
    stream = io.StringIO()
    write_csv(stream, rows)
    return stream.getvalue()


def apply_links(table: ImageTable, file: str) -> ImageTable:
    """Returns `table` with the identities of a links file. Tracks that it omits or leaves blank are unchanged.

    Raises:
        InputError: The file is invalid, is for another dataset, or contradicts the manifest's identities.
    """
    tracks = {track.key: track for track in list_tracks(table)}
    names = _read_names(file, tracks)
    # A spreadsheet may have saved the manifest's "007" as "7", so a name stands for the identity of its tracks.
    pairs = sorted({(name, tracks[key].identity) for key, name in names.items() if tracks[key].identity})
    identity_by_name, name_by_identity = dict(pairs), {identity: name for name, identity in pairs}
    for name, identity in pairs:
        is_exclusion_changed = (name == DISTRACTOR_IDENTITY) != (identity == DISTRACTOR_IDENTITY)
        if identity_by_name[name] != identity or name_by_identity[identity] != name or is_exclusion_changed:
            raise InputError(f"{file} contradicts the manifest about the identity {identity}. Correct one of them.")
    identities = table.identity.astype(object)
    for key, name in names.items():
        identities[tracks[key].indices] = identity_by_name.get(name, name)
    return dataclasses.replace(table, identity=identities.astype(str))


def _read_names(file: str, tracks: dict[str, Track]) -> dict[str, str]:
    """Returns the identities that are not blank, by track key."""
    names: dict[str, str] = {}
    with open_csv(os.path.expanduser(file), _COLUMNS[:2], _COLUMNS[:2], pad_short_records=True) as links:
        for line_number, values in links.records:
            cells = dict(zip(links.columns, values, strict=True))
            try:
                key, name = cells["key"].strip().lower(), parse_identity(cells["identity"])
                check_not_missing_marker("identity", name)
                if key not in tracks:
                    raise InputError(f"the dataset has no training track with the key {key!r}.")
                if names.setdefault(key, name) != name:
                    raise InputError(f"{key} is listed earlier with another identity.")
            except InputError as error:
                raise InputError(f"{file}, line {line_number}: {error}") from error
    return {key: name for key, name in names.items() if name}
