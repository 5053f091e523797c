"""Gives one trainer exclusive use of a directory: by a file lock, or in a bucket by a lease that expires."""

import contextlib
import json
import os
import threading
import time
import uuid
from collections.abc import Iterator

import fsspec
from etils import epath
from filelock import FileLock, Timeout

from ish_jax.io.errors import InputError
from ish_jax.io.files import is_bucket_path, write_json

RENEW_SECONDS = 20.0
EXPIRY_SECONDS = 60.0
SETTLE_SECONDS = 2.0


def get_uncached_filesystem(path: epath.Path) -> fsspec.AbstractFileSystem:
    """Returns the filesystem of `path`. Unlike `epath`, it caches no listings, so it sees other clients' writes."""
    protocol, _ = fsspec.core.split_protocol(os.fspath(path))
    return fsspec.filesystem(protocol or "file", use_listings_cache=False)


def lock_directory(directory: epath.Path) -> contextlib.AbstractContextManager:
    """Returns a context manager that holds `directory`, and creates a local directory if it is missing.

    Raises:
        InputError: If another trainer holds the directory.
    """
    if is_bucket_path(directory):
        return _hold_lease(directory / "lease.json")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(directory / ".lock").acquire(blocking=False)  # The kernel releases it if the process is killed.
    except Timeout as error:
        raise InputError(f"Another trainer is using {directory}. Pass another --workdir.") from error


@contextlib.contextmanager
def _hold_lease(lease_file: epath.Path) -> Iterator[None]:
    """Renews `lease_file` in the background until the block ends, so that it expires only if the process is killed."""
    owner, released = uuid.uuid4().hex, threading.Event()

    def check_no_other_owner() -> None:
        try:
            lease = json.loads(get_uncached_filesystem(lease_file).cat_file(os.fspath(lease_file)))
        except FileNotFoundError:
            return
        remaining_seconds = lease["expires"] - time.time()
        if lease["owner"] != owner and remaining_seconds > 0:
            raise InputError(
                f"Another trainer is using {lease_file.parent}. Pass another --workdir, or, if that trainer was "
                f"killed, try again in {remaining_seconds:.0f} seconds."
            )

    def write_lease() -> None:
        write_json(lease_file, {"owner": owner, "expires": time.time() + EXPIRY_SECONDS})

    def renew_until_released() -> None:
        while not released.wait(RENEW_SECONDS):
            # The next renewal still precedes the expiry. The storage client's errors have no common base class.
            with contextlib.suppress(Exception):
                write_lease()

    check_no_other_owner()
    write_lease()
    time.sleep(SETTLE_SECONDS)  # If two trainers start together, the one that wrote last keeps the lease.
    check_no_other_owner()
    renewal_thread = threading.Thread(target=renew_until_released, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        released.set()
        renewal_thread.join()
        lease_file.unlink(missing_ok=True)
