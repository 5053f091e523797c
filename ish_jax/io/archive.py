"""`.npz` files of arrays with a versioned JSON header. They hold no pickle, and every byte read is checksummed."""

import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike, check_regular_file


def read_file_bytes(path: PathLike) -> bytes:
    """Returns the content of a local file. Raises `InputError` if it is missing or not a regular file."""
    path = Path(path).expanduser()
    check_regular_file(path)
    return path.read_bytes()


def parse_arrays(content: bytes, name: str) -> dict[str, np.ndarray]:
    """Returns every array of the `.npz` file `content`.

    Raises:
        InputError: If `content` is damaged or is no `.npz` file. The message starts with `name`.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            arrays = {}
            for member in archive.infolist():
                if member.comment:  # A damaged comment length hides the members that follow.
                    raise ValueError("its directory is corrupt")
                # np.load stops at the size in an array's header, so it skips the checksum if that size is damaged.
                array = np.lib.format.read_array(io.BytesIO(archive.read(member)), allow_pickle=False)
                arrays[member.filename.removesuffix(".npy")] = array
            return arrays
    except Exception as error:  # zipfile, zlib and NumPy's header parser raise types with no common base class.
        raise InputError(f"{name} is damaged or is not an .npz file: {error}") from error


def serialize_archive(kind: str, version: int, header: dict[str, Any], arrays: dict[str, Any]) -> bytes:
    """Returns the `.npz` file of `arrays`, whose JSON header holds `kind`, `version` and the items of `header`."""
    text = json.dumps({"kind": kind, "version": version, **header}, separators=(",", ":"))
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, header=np.frombuffer(text.encode(), np.uint8), **arrays)
    return file.getvalue()


@contextmanager
def open_archive(
    content: bytes, name: str, kind: str, max_version: int
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Parses the result of `serialize_archive`.

    Args:
        content: The file.
        name: The file's name in error messages.
        kind: The expected kind, "model" or "index".
        max_version: The latest format version that the caller reads.

    Yields:
        The header and the arrays. A missing or invalid entry that the block finds is reported as damage.

    Raises:
        InputError: If the file is damaged, of another kind or of a later version.
    """
    arrays = parse_arrays(content, name)
    try:
        header = json.loads(arrays.pop("header").tobytes())
        actual_kind, version = header["kind"], int(header["version"])
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise InputError(f"{name} is not an ish_jax {kind}: it has no valid header.") from None
    if actual_kind != kind:
        raise InputError(f"{name} is an ish_jax {actual_kind}; expected an ish_jax {kind}.")
    if version > max_version:
        raise InputError(f"{name} has format version {version}, but this release reads up to {max_version}. Upgrade.")
    try:
        yield header, arrays
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{name} is a damaged {kind}: {error!r}") from error
