"""Lists the images of each set, from directories or from a manifest."""

from pathlib import Path
from typing import NamedTuple

from ish_jax.io.csv_reader import open_csv
from ish_jax.io.discovery import find_image_files
from ish_jax.io.errors import InputError
from ish_jax.io.manifest import (
    DISTRACTOR_IDENTITY,
    FileSource,
    is_missing_id,
    parse_identity,
    parse_image_source,
    read_manifest,
)
from ish_jax.io.text import normalize_name


class ImageRecord(NamedTuple):
    """One image, the id of its set, and its label or ""."""

    source: FileSource
    set_id: str
    label: str


def find_images_at_one_depth(directory: Path) -> list[Path]:
    """Returns the sorted image files below `directory`.

    Raises:
        InputError: If there are none, some entry is unreadable, or they lie at different depths. A subdirectory of a
            set, such as one of thumbnails or masks, would otherwise count as another set.
    """
    files = sorted(map(Path, find_image_files(directory)))
    if not files:
        raise InputError(f"{directory} holds no images.")
    for file in files:
        if len(file.parts) != len(files[0].parts):
            raise InputError(
                f"{directory} has images at different depths, such as {files[0]} and {file}. "
                "Move or hide the ones that do not belong to a set."
            )
    return files


def list_directory_images(path: Path) -> tuple[list[ImageRecord], Path]:
    """Lists a directory or one image. Each directory of images is a set, whose label is its first component.

    Returns:
        The records, and the absolute path that their set ids are relative to.
    """
    files = find_images_at_one_depth(path) if path.is_dir() else [path]
    if not path.is_dir() or files[0].parent == path:
        named_path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        return [ImageRecord(str(file), named_path.name, "") for file in files], named_path.parent
    directories = [file.parent.relative_to(path) for file in files]
    records = [
        ImageRecord(str(file), directory.as_posix(), normalize_name(directory.parts[0]))
        for file, directory in zip(files, directories, strict=True)
    ]
    return records, path.resolve()


def is_manifest(path: Path) -> bool:
    """Returns whether a CSV file has a `path` column that is not a numeric dimension of a table of points."""
    try:
        with open_csv(path, ["path"], (), pad_short_records=True) as (columns, records):
            _, cells = next(records, (0, [""] * len(columns)))
    except InputError:  # The reader of points reports it.
        return False
    return not cells[columns.index("path")] or bool(
        cells[columns.index("path")].strip("0123456789+-\N{MINUS SIGN}.,eE ")
    )


def list_manifest_images(path: Path, split: str | None) -> list[ImageRecord]:
    """Lists a manifest with the columns `path`, optionally `set` or `track`, and optionally `label` or `identity`.

    Args:
        path: The CSV file. Without `set` and `track`, and for the track -1, each image is a set.
        split: If given, and the manifest has a `split` column, only the rows with this value are kept.

    Raises:
        InputError: If a row is invalid, or none is left. The message has the line number.
    """

    def parse_row(cells: dict[str, str]) -> tuple[FileSource, str, str, str | None]:
        source = parse_image_source(path.parent, cells)
        column = "set" if "set" in cells else "track"
        set_id = parse_identity(cells.get(column, DISTRACTOR_IDENTITY))
        if not set_id or is_missing_id(set_id):
            raise InputError(f"the {column} is {set_id!r}. Give each row a {column}, or -1 if it has none.")
        if set_id == DISTRACTOR_IDENTITY:
            set_id = str(parse_image_source(Path(), cells))
        elif column == "track":  # Trackers number the tracks of each camera and video from 1.
            parts = [cells.get(name, "") for name in ("camera", "video")] + [set_id]
            set_id = "/".join(part.replace("/", "%2F") for part in parts if part) if any(parts[:2]) else set_id
        label = parse_identity(cells.get("label", cells.get("identity", "")))
        return source, set_id, label, cells["split"].lower() if "split" in cells else split

    rows = read_manifest(path, ("path",), parse_row)
    records = [ImageRecord(*row[:3]) for row in rows if split in (None, row[3])]
    if not records:
        raise InputError(f"{path} has no row with the split {split!r}." if rows else f"{path} lists no images.")
    return records
