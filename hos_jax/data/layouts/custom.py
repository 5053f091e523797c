"""A user's own data: a CSV manifest, or the directories `<modality>/<identity>/*`."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from hos_jax.data.splits import format_names
from hos_jax.data.table import ImageTable, Row, is_infrared, is_modality
from ish_jax.io.discovery import discover_images
from ish_jax.io.errors import InputError
from ish_jax.io.images import create_decode_error
from ish_jax.io.manifest import (
    DISTRACTOR_IDENTITY,
    check_not_missing_marker,
    parse_identity,
    parse_image_source,
    parse_integer,
    read_manifest,
)
from ish_jax.io.text import escape_control_characters

DESCRIPTION = (
    "A custom dataset is a CSV file with the columns path, modality and identity (or track and camera), or the "
    "directories <modality>/<identity>/."
)

_log = logging.getLogger(__name__)
_SPLITS = {"train": "train", "training": "train", "val": "validation", "validation": "validation", "test": "test"}


def read(root: Path) -> ImageTable:
    """Lists the images of the directory or manifest `root`. A split or identity that it does not specify is ""."""
    return ImageTable.from_rows(_read_directory(root) if root.is_dir() else _read_manifest(root))


def _read_directory(root: Path) -> Iterator[Row]:
    modality_directories = [path for path in root.iterdir() if is_modality(path.name) and path.is_dir()]
    if not modality_directories:
        raise InputError(f"{root} has no directory named visible or infrared. {DESCRIPTION}")
    # A link to a file is kept, so that one image under two identities is detected.
    discovery = discover_images(root, deduplicate_files=False)
    prefixes = tuple(
        escape_control_characters(f"{path}{end}") for path in modality_directories for end in (os.sep, ":")
    )
    problems = [line for line in discovery.problems if line.startswith(prefixes)]
    if problems:
        raise create_decode_error(problems)
    skipped = discovery.problems + [
        f"{path}: a link to a directory that is read" for path in discovery.ignored if os.path.isdir(path)
    ]
    for path in sorted(discovery.images, key=lambda path: (Path(path).relative_to(root).parts[0], path)):
        parts = Path(path).relative_to(root).parts
        if len(parts) == 1:
            skipped.append(f"{path}: not in a modality directory")
        elif len(parts) == 2 or not is_modality(parts[0]):
            raise InputError(f"{path} is not in a directory <modality>/<identity>/, such as visible/anna/.")
        else:
            yield Row(path, parse_identity(parts[1]), "", is_infrared(parts[0]), "")
    if skipped:
        _log.warning("Skipped %d entries: %s", len(skipped), format_names(skipped))


def _read_manifest(file: Path) -> list[Row]:
    def parse_row(cells: dict[str, str]) -> Row:
        if cells.get("split") == "":
            raise InputError("the split is empty.")
        if cells.get("split", "train").lower() not in _SPLITS:
            raise InputError(f"the split is {cells['split']!r}. Use train, validation or test.")
        source, split = parse_image_source(file.parent, cells), _SPLITS.get(cells.get("split", "").lower(), "")
        identity, camera, track, video = (cells.get(name, "") for name in ("identity", "camera", "track", "video"))
        if not identity and (track in ("", DISTRACTOR_IDENTITY) or not camera):
            problem = "the identity is empty" if "identity" in cells else "there is no column named identity"
            raise InputError(f"{problem}. Give an identity, or both a track and a camera.")
        if not identity:  # A manifest with all identities does not use these columns.
            check_not_missing_marker("track", track)
            if cells.get("frame"):
                parse_integer("frame", cells["frame"])
        time = cells.get("frame", cells.get("time", ""))
        return Row(source, identity, camera, is_infrared(cells["modality"]), split, track, video, time)

    return read_manifest(file, ("path", "modality"), parse_row)
