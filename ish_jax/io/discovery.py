"""Finds the image files below a directory, and reports everything that it cannot use."""

import collections
import os
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike
from ish_jax.io.images import FORMATS
from ish_jax.io.text import escape_control_characters

_IMAGE_SUFFIXES = frozenset(
    """
    .apng .avif .bmp .dib .gif .heic .heif .hif .jfif .jif .jpe .jpeg .jpg .mpo .pbm .pfm .pgm .png .pnm .ppm .rjpg
    .tif .tiff .webp
    """.split()  # noqa: SIM905
)
VIDEO_SUFFIXES = frozenset(
    """
    .264 .265 .3gp .asf .avi .dav .flv .h264 .h265 .hevc .m2ts .m4v .mjpeg .mjpg .mkv .mov .mp4 .mpeg .mpg .mts .mxf
    .ogv .ts .webm .wmv
    """.split()  # noqa: SIM905
)
# Images and videos that the decoder does not read. They are reported, because the user expects them to be used.
_UNSUPPORTED_SUFFIXES = VIDEO_SUFFIXES.union(
    """
    .arw .cr2 .cr3 .csq .dcm .dng .eps .exr .fff .fits .hdr .is2 .j2k .jp2 .jxl .jxr .nef .orf .pam .pcx .psd .qoi .raf
    .ras .raw .rw2 .seq .svg .tga
    """.split()  # noqa: SIM905
)
_METADATA_SUFFIXES = frozenset([".bak", ".csv", ".json", ".md", ".thm", ".tsv", ".txt", ".xml", ".xmp", ".yaml"])
_SYSTEM_NAMES = frozenset(
    ["__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found", "thumbs.db"]
)


class Discovery(NamedTuple):
    """The result of `discover_images`. Hidden and operating-system files are in none of the lists.

    Attributes:
        images: The sorted paths of the image files.
        problems: A "path: cause" line for each unreadable directory, broken link, special file, or image or video in an
            unsupported format. A command must print these and exit with a non-zero status.
        ignored: The paths of files that are not images, and of links to files or directories that are already listed.
    """

    images: list[str]
    problems: list[str]
    ignored: list[str]


def is_hidden(name: str) -> bool:
    """Returns whether a file or directory name is hidden, or belongs to the operating system or a file server."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def has_image_suffix(path: PathLike) -> bool:
    """Returns whether the extension of `path` is that of a supported image format."""
    return os.path.splitext(path)[1].lower() in _IMAGE_SUFFIXES


def discover_images(directory: PathLike, deduplicate_files: bool = True) -> Discovery:
    """Lists the images below `directory`, following links and visiting each directory once.

    A file with an unknown extension, or none, is identified by its content.

    Args:
        directory: The root of the search. Each returned path starts with it.
        deduplicate_files: Whether a symbolic link to a file that is already listed is ignored.

    Returns:
        The images, the problems and the ignored paths.
    """
    images: list[str] = []
    problems: list[str] = []
    ignored: list[str] = []
    visited = {str(parent) for parent in Path(directory).resolve().parents}
    # Links go to the back of the queue, so that a file is listed under its own path where it has one.
    queue = collections.deque([(os.fspath(directory), os.path.realpath(directory), True)])
    while queue:
        path, real_path, is_directory = queue.popleft()
        if real_path in visited and (is_directory or deduplicate_files):
            ignored.append(path)
            continue
        visited.add(real_path)
        if not is_directory:
            images.append(path)
            continue
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
            continue
        for entry in entries:
            if is_hidden(entry.name):
                continue
            try:
                if not entry.is_dir() and not _is_image_file(entry):
                    ignored.append(entry.path)
                elif entry.is_symlink():
                    queue.append((entry.path, os.path.realpath(entry), entry.is_dir()))
                else:
                    queue.appendleft((entry.path, os.path.join(real_path, entry.name), entry.is_dir()))
            except (OSError, InputError) as error:
                problems.append(f"{entry.path}: {getattr(error, 'strerror', None) or error}")
    return Discovery(sorted(images), sorted(map(escape_control_characters, problems)), sorted(ignored))


def _is_image_file(entry: os.DirEntry) -> bool:
    """Returns whether `entry` is an image. Raises if it may be one, or a directory, and cannot be read."""
    suffix = os.path.splitext(entry.name)[1].lower()
    if suffix in _METADATA_SUFFIXES:
        return False
    if not entry.is_file():
        raise InputError("not a regular file" if os.path.exists(entry) else "broken symbolic link")
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{suffix} files are not supported; convert it to PNG, JPEG or TIFF images")
    if suffix in _IMAGE_SUFFIXES:
        return True
    with open(entry, "rb") as file:
        try:
            Image.open(file, formats=FORMATS)
        except Exception as error:  # A recognized but damaged image is listed, so that decoding reports it.
            return not isinstance(error, Image.UnidentifiedImageError)
    return True


def find_image_files(directory: PathLike) -> list[str]:
    """Returns the sorted image paths below `directory`, or an empty list if it does not exist.

    Raises:
        InputError: If `discover_images` reports problems. The message lists them all.
    """
    if not os.path.lexists(directory):
        return []
    discovery = discover_images(directory)
    if discovery.problems:
        raise InputError(f"{directory} has entries that cannot be read:\n  " + "\n  ".join(discovery.problems))
    return discovery.images
