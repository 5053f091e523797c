"""Caches the content hashes and the resized pixels of image files.

Files with the same common directory share one cache entry, a directory that holds:

- `origin.index`: the common directory, and the host that last updated the entry.
- `sources.index`: for each source, its `os.stat` signature and hashes. A changed signature only causes a rehash.
- `<height>x<width>.index`: the name of a pixel file, and each image's file hash and the CRC-32 of its pixels.
- `<height>x<width>-<token>.u8`: the pixels. The file is appended to or replaced, so a process that maps it is safe.
"""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import socket
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from ish_jax.io.errors import InputError
from ish_jax.io.files import atomic_write, check_regular_file, get_cache_directory, write_bytes_atomic
from ish_jax.io.images import DECODER_VERSION, ImageCrop, create_decode_error, decode, decode_images, load_image
from ish_jax.io.manifest import FileSource

UNREADABLE_HASH = 0


class _SourceRecord(NamedTuple):
    path: str
    box: list[int]  # Empty for a whole image.
    signature: str
    file_hash: int
    pixel_hash: int | None = None  # Computed on demand.


class _PixelFile(NamedTuple):
    hashes: list[int]  # of the image files
    checksums: list[int]  # of the pixels
    pixels: np.ndarray


class ImageCache:
    """Decoded and resized images, mapped into memory. Only images that the cache does not hold are decoded.

    Args:
        paths: The image files or crops.
        height: The output height in pixels.
        width: The output width in pixels.

    Raises:
        InputError: If any image is unreadable. The message names all of them.
    """

    def __init__(self, paths: Sequence[FileSource] | np.ndarray, height: int, width: int) -> None:
        sources = list(paths)
        with _open_entry(sources) as (directory, records):
            hashes = _update_records(records, sources, with_pixel_hashes=False)[:, 0].tolist()
            _delete_stale_pixels(directory, records, {str(source) for source in sources})
            self._stored = _add_images(directory, sources, hashes, height, width)
        index_by_hash = {file_hash: index for index, file_hash in enumerate(self._stored.hashes)}
        self._stored_indices = np.array([index_by_hash[file_hash] for file_hash in hashes])
        self._sources, self._is_verified = sources, np.zeros(len(sources), bool)

    def __getitem__(self, indices: np.ndarray | int) -> np.ndarray:
        """Returns the images at these indices of `paths`, as uint8 of shape (*indices.shape, height, width, 3).

        Each image's checksum is verified on its first read. A damaged one is decoded from its file.
        """
        flat_indices = np.ravel(indices)
        stored_indices = self._stored_indices[flat_indices]
        images = np.asarray(self._stored.pixels[stored_indices])
        for position in np.flatnonzero(~self._is_verified[flat_indices]):
            if zlib.crc32(images[position].data) == self._stored.checksums[stored_indices[position]]:
                self._is_verified[flat_indices[position]] = True
            else:
                images[position] = decode(self._sources[flat_indices[position]], *images.shape[1:3])
        return images.reshape(*np.shape(indices), *images.shape[1:])


def compute_content_hashes(paths: Sequence[FileSource] | np.ndarray) -> np.ndarray:
    """Hashes images by content. No hash can be computed, or confirmed, without the image itself.

    Args:
        paths: The image files or crops.

    Returns:
        uint64 of shape (images, 2): the hash of the file's bytes and box, which no decoder version changes, and the
        hash of the decoded pixels, which a lossless conversion preserves. An unreadable image has `UNREADABLE_HASH`.
    """
    if not len(paths):
        return np.zeros((0, 2), np.uint64)
    with _open_entry(list(paths)) as (_, records):
        return _update_records(records, list(paths), with_pixel_hashes=True)


def _get_path(source: FileSource) -> str:
    return source.path if isinstance(source, ImageCrop) else os.fspath(source)


def read_index(file: Path) -> dict[str, Any]:
    """Reads a checksum line and JSON. A missing or damaged file gives {}, so that its content is recomputed."""
    try:
        checksum, _, content = file.read_bytes().partition(b"\n")
        return json.loads(content) if checksum == b"%d" % _hash_bytes(content) else {}
    except OSError:
        return {}


def write_index(file: Path, value: dict[str, Any]) -> None:
    """Writes `value` for `read_index`."""
    content = json.dumps(value).encode()
    write_bytes_atomic(file, b"%d\n%b" % (_hash_bytes(content), content))


def write_origin(directory: Path, root: str) -> None:
    """Records that the cache entry `directory` is to be deleted once this host has no directory `root`."""
    write_index(directory / "origin.index", {"root": root, "host": socket.gethostname()})


def _hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


@contextlib.contextmanager
def _open_entry(sources: list[FileSource]) -> Iterator[tuple[Path, dict[str, _SourceRecord]]]:
    """Locks the entry of `sources`, yields its directory and records, and saves the records if they changed."""
    root = os.path.commonpath([os.path.abspath(path) for path in {os.path.dirname(_get_path(s)) for s in sources}])
    directory = get_cache_directory("images") / f"{_hash_bytes(os.fsencode(root)):016x}-v{DECODER_VERSION}"
    with FileLock(f"{directory}.lock"):
        stored_records = _read_records(directory)
        records = dict(stored_records)
        try:
            yield directory, records
        finally:
            if records != stored_records:
                write_origin(directory, root)
                write_index(directory / "sources.index", records)
    if records != stored_records:
        _delete_stale_entries(directory, root)


def _read_records(directory: Path) -> dict[str, _SourceRecord]:
    return {name: _SourceRecord(*fields) for name, fields in read_index(directory / "sources.index").items()}


def _get_signature(path: str) -> str | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _update_records(
    records: dict[str, _SourceRecord], sources: list[FileSource], with_pixel_hashes: bool
) -> np.ndarray:
    """Rehashes the sources that changed, and returns all hashes as `compute_content_hashes` does."""

    def hash_source(source: FileSource, signature: str) -> _SourceRecord | None:
        path, record = os.path.abspath(_get_path(source)), records.get(str(source))
        box = list(source.box) if isinstance(source, ImageCrop) else []
        try:
            if record is None or record.signature != signature:
                file_hash = _hash_file(path, box)
                pixel_hash = record.pixel_hash if record and record.file_hash == file_hash else None
                record = _SourceRecord(path, box, signature, file_hash, pixel_hash)
            if with_pixel_hashes and record.pixel_hash is None:
                image = load_image(source).convert("RGB")
                record = record._replace(pixel_hash=_hash_bytes(repr(image.size).encode() + image.tobytes()))
        except (InputError, OSError):
            return None  # `ImageCache` reports the cause.
        return record

    changed: dict[FileSource, str] = {}
    for source in sources:
        signature, record = _get_signature(_get_path(source)), records.get(str(source))
        if signature is None:
            records.pop(str(source), None)
        elif record is None or record.signature != signature or (with_pixel_hashes and record.pixel_hash is None):
            changed[source] = signature
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = tqdm(pool.map(hash_source, changed, changed.values()), "Hashing", len(changed), unit="image", delay=2)
        for source, record in zip(changed, results, strict=True):
            if record is None:
                records.pop(str(source), None)
            else:
                records[str(source)] = record
    unreadable = _SourceRecord("", [], "", UNREADABLE_HASH)
    current = [records.get(str(source), unreadable) for source in sources]
    return np.array([(record.file_hash, record.pixel_hash or UNREADABLE_HASH) for record in current], np.uint64)


def _hash_file(path: str, box: list[int]) -> int:
    check_regular_file(path)
    with open(path, "rb") as file:
        return _hash_bytes(hashlib.file_digest(file, "sha256").digest() + repr(box).encode())


def _map_pixels(index_file: Path) -> _PixelFile:
    """Maps the pixel file of `index_file`. The result is empty if the index is damaged or the file is truncated."""
    index = read_index(index_file)
    image_shape = (*map(int, index_file.stem.split("x")), 3)
    if index.get("checksums"):
        with contextlib.suppress(OSError, ValueError):
            shape = (len(index["hashes"]), *image_shape)
            pixels = np.memmap(index_file.with_name(index["file"]), np.uint8, "r", shape=shape)
            return _PixelFile(index["hashes"], index["checksums"], pixels)
    return _PixelFile([], [], np.zeros((0, *image_shape), np.uint8))


def _replace_pixel_file(index_file: Path, stored: _PixelFile, kept_indices: list[int]) -> None:
    pixel_file = index_file.with_name(f"{index_file.stem}-{secrets.token_hex(8)}.u8")
    with atomic_write(pixel_file) as temporary, temporary.open("wb") as stream:
        stream.writelines(stored.pixels[index].tobytes() for index in kept_indices)
    hashes, checksums = ([values[index] for index in kept_indices] for values in (stored.hashes, stored.checksums))
    write_index(index_file, {"file": pixel_file.name, "hashes": hashes, "checksums": checksums})
    for file in index_file.parent.glob(f"*{index_file.stem}-*"):
        if file != pixel_file and file.name.lstrip(".").startswith(index_file.stem):
            file.unlink()


def _add_images(directory: Path, sources: list[FileSource], hashes: list[int], height: int, width: int) -> _PixelFile:
    """Appends the images that the pixel file lacks, and returns the result of `_map_pixels`."""
    index_file = directory / f"{height}x{width}.index"
    stored = _map_pixels(index_file)
    known_hashes = set(stored.hashes)
    missing = {source: key for source, key in zip(sources, hashes, strict=True) if key not in known_hashes}
    if not missing:
        return stored
    if not stored.hashes:
        _replace_pixel_file(index_file, stored, [])
    pixel_file = directory / read_index(index_file)["file"]
    with pixel_file.open("rb+") as stream:
        stream.truncate(stored.pixels.nbytes)  # Drops what an interrupted append left.
        stream.seek(stored.pixels.nbytes)
        added_hashes, added_checksums, problems = _write_decoded_images(stream, missing, height, width)
        stream.flush()
        os.fsync(stream.fileno())
    columns = {"hashes": stored.hashes + added_hashes, "checksums": stored.checksums + added_checksums}
    write_index(index_file, {"file": pixel_file.name, **columns})
    if problems:
        raise create_decode_error(problems)
    return _map_pixels(index_file)


def _write_decoded_images(
    stream: BinaryIO, hash_by_source: dict[FileSource, int], height: int, width: int
) -> tuple[list[int], list[int], list[str]]:
    """Returns the file hashes and checksums of the written images, and an error line for each other source."""
    hashes, checksums, problems = [], [], []
    images = decode_images(list(hash_by_source), height, width)
    progress = tqdm(images, "Decoding", len(hash_by_source), unit="image", delay=2)
    for (source, file_hash), image in zip(hash_by_source.items(), progress, strict=True):
        if isinstance(image, str):
            problems.append(image)
        elif file_hash == UNREADABLE_HASH:
            problems.append(f"{source}: the file changed while it was being read")
        else:
            content = image.tobytes()
            stream.write(content)
            hashes.append(file_hash)
            checksums.append(zlib.crc32(content))
    return hashes, checksums, problems


def _delete_stale_pixels(directory: Path, records: dict[str, _SourceRecord], current_names: set[str]) -> None:
    """Deletes, at every size, the pixels of files that were deleted or changed. `current_names` are up to date."""
    for name, record in list(records.items()):
        if name in current_names or _get_signature(record.path) == record.signature:
            continue
        with contextlib.suppress(InputError, OSError):
            if _hash_file(record.path, record.box) == record.file_hash:
                records[name] = record._replace(signature=_get_signature(record.path) or "")
                continue
        del records[name]
    live_hashes = {record.file_hash for record in records.values()}
    for index_file in directory.glob("[0-9]*x*.index"):
        stored = _map_pixels(index_file)
        kept_indices = [index for index, file_hash in enumerate(stored.hashes) if file_hash in live_hashes]
        if len(kept_indices) < len(stored.hashes) or not stored.hashes:  # An unreadable index hides stale pixels.
            _replace_pixel_file(index_file, stored, kept_indices)


def _delete_stale_entries(current_directory: Path, current_root: str) -> None:
    """Deletes the entries of deleted datasets and other decoder versions, and prunes those that overlap this one."""
    for file in current_directory.parent.glob("*.u8"):  # The single-file entries of decoder version 1.
        file.unlink(missing_ok=True)
    for directory in get_cache_directory("tfds").glob("*/"):
        origin = read_index(directory / "origin.index")
        if origin.get("host") == socket.gethostname() and not os.path.isdir(origin["root"]):
            with contextlib.suppress(Timeout), FileLock(f"{directory}.lock", timeout=0):
                shutil.rmtree(directory, ignore_errors=True)
    for directory in current_directory.parent.glob("*-v*/"):
        origin = read_index(directory / "origin.index")
        # Another host that shares the cache may have mounts that this one lacks.
        if directory == current_directory or origin.get("host") != socket.gethostname():
            continue
        with contextlib.suppress(Timeout), FileLock(f"{directory}.lock", timeout=0):
            if not os.path.isdir(origin["root"]) or not directory.name.endswith(f"-v{DECODER_VERSION}"):
                shutil.rmtree(directory, ignore_errors=True)
            elif os.path.commonpath([origin["root"], current_root]) in (origin["root"], current_root):
                records = _read_records(directory)
                _delete_stale_pixels(directory, records, set())
                write_index(directory / "sources.index", records)
