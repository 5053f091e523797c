"""Local and bucket paths, the cache directory, and atomic writes."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import platformdirs
from etils import epath

from ish_jax.io.errors import InputError

PathLike = str | os.PathLike


def get_cache_directory(name: str) -> Path:
    """Creates and returns the cache's subdirectory `name`, with mode 0700 because it may hold images of people.

    Raises:
        InputError: If the directory cannot be created or is not writable.
    """
    root = Path(os.environ.get("HOS_JAX_CACHE") or platformdirs.user_cache_dir("hos_jax")).expanduser()
    directory, remedy = root / name, "Set the environment variable HOS_JAX_CACHE to a writable directory."
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the cache directory {directory}: {error.strerror}. {remedy}") from error
    if not os.access(directory, os.W_OK):
        raise InputError(f"The cache directory {directory} is not writable. {remedy}")
    return directory


def resolve_path(location: PathLike) -> epath.Path:
    """Returns a path object for a local path, with `~` expanded, or for a URL such as gs://bucket/run."""
    return epath.Path(os.path.expanduser(location))


def is_bucket_path(location: PathLike) -> bool:
    """Returns whether `location` is a URL, such as gs://bucket/run."""
    return "://" in os.fspath(location)


def check_regular_file(path: PathLike) -> None:
    """Raises InputError if `path` is missing or is a directory, FIFO, socket or device, whose read could block."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from error
    if not stat.S_ISREG(mode):
        raise InputError(f"{path}: not a regular file")


def check_output_is_not_input(output: PathLike, inputs: Iterable[object], flag: str = "--out") -> None:
    """Checks that writing `output` cannot overwrite an input, under any name or link.

    Args:
        output: The file that will be written.
        inputs: The files that are read. Missing files and values that are not paths are ignored.
        flag: The option that named `output`, for the error message.

    Raises:
        InputError: If `output` is one of `inputs`.
    """
    output = os.path.expanduser(output)
    if not is_bucket_path(output) and not os.path.exists(output):
        return
    for path in inputs:
        if isinstance(path, str | os.PathLike):
            with contextlib.suppress(OSError):
                if os.fspath(path) == output or os.path.samefile(output, os.path.expanduser(path)):
                    raise InputError(f"{flag}={output} would overwrite the input {path}. Pass another path.")


def is_temporary_file(name: str) -> bool:
    """Returns whether the file name `name` is one that `atomic_write` leaves behind when its process is killed."""
    return re.fullmatch(r"\..+\.[0-9a-f]{16}\.partial", name) is not None


@contextlib.contextmanager
def atomic_write(target: PathLike, private: bool = True) -> Iterator[Path]:
    """Replaces a local file atomically, and only if the block succeeds.

    Args:
        target: The file to write. A symbolic link is followed, and missing parent directories are created.
        private: Whether the mode is 0600. If False, the umask applies. In both cases, an existing file that other
            users cannot access keeps its mode.

    Yields:
        The path of an empty temporary file for the block to write.
    """
    target = Path(target).expanduser()
    if target.is_dir():
        raise InputError(f"Cannot write the file {target}: it is a directory.")
    if target.exists() and not target.is_file():  # A device or pipe, such as /dev/stdout, must not be replaced.
        yield target
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(8)}.partial")
    try:
        temporary.touch(0o600 if private else 0o666, exist_ok=False)
        if target.exists():
            mode = stat.S_IMODE(target.stat().st_mode)
            if not private or not mode & stat.S_IRWXO:
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    temporary.chmod(mode | stat.S_IWUSR)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):  # ENOSPC has no file name.
            error.filename = str(target)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes_atomic(target: PathLike, content: bytes, private: bool = True) -> None:
    """Writes `content` to a local file or a bucket object atomically. See `atomic_write` for `private`."""
    if is_bucket_path(target):  # An object becomes visible only when its upload is complete.
        resolve_path(target).write_bytes(content)
        return
    with atomic_write(target, private) as temporary:
        temporary.write_bytes(content)


def write_json(target: PathLike, content: Any, private: bool = True) -> None:
    """Writes `content` as indented JSON with `write_bytes_atomic`."""
    write_bytes_atomic(target, (json.dumps(content, indent=2) + "\n").encode(), private)


def compute_record_digest(record: dict[str, Any]) -> str:
    """Returns the SHA-256 of the JSON object `record` without its key "sha256", under which a file stores it."""
    content = {key: value for key, value in record.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
