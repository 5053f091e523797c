"""The ranked picture of `search`, and the references to images that `index` stores for it."""

import contextlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, PngImagePlugin

from ish_jax.io.archive import read_file_bytes
from ish_jax.io.errors import InputError
from ish_jax.io.files import atomic_write
from ish_jax.io.images import ImageCrop, load_image
from ish_jax.io.manifest import FileSource
from ish_jax.retrieval.picture import Tile, draw_ranked_rows
from ish_jax.retrieval.reranking import RankedMatches

_TILE_HEIGHT, _MIN_TILE_WIDTH, _MAX_TILE_WIDTH = 128, 64, 224
_PICTURE_COMMENT = "ish_jax.search"


class QueryResult(NamedTuple):
    """A query's id, an image of it if it has any, and its matches."""

    query_id: str
    thumbnail: FileSource | None
    matches: RankedMatches


def create_thumbnail_record(source: FileSource, index_path: Path) -> list[Any]:
    """Returns the image's path relative to the index, so that both can move together, its box and its checksum."""
    path, box = (source.path, source.box) if isinstance(source, ImageCrop) else (source, None)
    relative_path = Path(os.path.relpath(os.path.realpath(path), index_path.resolve().parent))
    return [relative_path.as_posix(), box, zlib.crc32(read_file_bytes(os.path.abspath(path)))]


def _get_thumbnail_path(record: Sequence[Any], index_path: Path) -> str:
    return str(index_path.resolve().parent / record[0])


def is_thumbnail_replaced(record: Sequence[Any], index_path: Path) -> bool | None:
    """Returns whether the file of a `create_thumbnail_record` has other content now, or None if it cannot be read."""
    try:
        return zlib.crc32(read_file_bytes(_get_thumbnail_path(record, index_path))) != record[2]
    except (InputError, OSError):
        return None


def _resolve_thumbnail(record: Sequence[Any] | None, index_path: Path) -> FileSource | None:
    """Inverts `create_thumbnail_record`. Returns None if the file is missing, or was replaced after indexing."""
    if record is None or is_thumbnail_replaced(record, index_path) is not False:
        return None
    path, box = _get_thumbnail_path(record, index_path), record[1]
    return ImageCrop(path, tuple(box)) if box else path


def write_picture(
    path: Path, results: Sequence[QueryResult], thumbnails: dict[str, list[Any]], index_path: Path
) -> None:
    """Writes a row for each of `results` to a PNG or JPEG file. The tiles have the first query's aspect ratio.

    Raises:
        InputError: If no query is an image.
    """
    query_sources = [result.thumbnail for result in results if result.thumbnail]
    if not query_sources:
        raise InputError("--picture needs images, but the queries are feature vectors.")
    rows: list[list[Tile | str]] = []
    for query_id, thumbnail, (ids, distances, similarities) in results:
        headings = [f"{d} bits" for d in distances] if similarities is None else [f"{s:.3f}" for s in similarities]
        sources = [_resolve_thumbnail(thumbnails.get(str(set_id)), index_path) for set_id in ids]
        tiles: list[Tile | str] = [Tile(*values) for values in zip(sources, headings, map(str, ids), strict=True)]
        rows.append([Tile(thumbnail, "query", query_id), *(tiles or ["no match"])])
    width, height = load_image(query_sources[0]).size
    picture = draw_ranked_rows(
        rows, _TILE_HEIGHT, min(max(_TILE_HEIGHT * width // height, _MIN_TILE_WIDTH), _MAX_TILE_WIDTH)
    )
    with atomic_write(path) as temporary_path:
        if path.suffix.lower() == ".png":
            text = PngImagePlugin.PngInfo()
            text.add_text("comment", _PICTURE_COMMENT)
            picture.save(temporary_path, "PNG", pnginfo=text)
        else:
            picture.save(temporary_path, "JPEG", comment=_PICTURE_COMMENT)


def check_replaceable(path: Path) -> None:
    """Raises InputError unless `write_picture` wrote the existing file `path`, which could otherwise be an input."""
    with contextlib.suppress(OSError), Image.open(path, formats=("PNG", "JPEG")) as image:
        if image.info.get("comment") in (_PICTURE_COMMENT, _PICTURE_COMMENT.encode()):
            return
    raise InputError(f"{path} is not a picture that ish_jax.search wrote, and could be an input. Pass another path.")
