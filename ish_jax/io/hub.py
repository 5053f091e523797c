"""Downloads from the Hugging Face hub."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from ish_jax.io.errors import InputError
from ish_jax.io.files import get_cache_directory, write_bytes_atomic

HUB_PREFIX = "hf://"


def is_hub_id(location: object) -> bool:
    """Returns whether `location` starts with `hf://`. Without the prefix, a mistyped path could name a repository."""
    return isinstance(location, str | os.PathLike) and str(location).startswith(HUB_PREFIX)


def download_file(hub_id: str, filename: str, advice: str = "") -> str:
    """Downloads one file into Hugging Face's cache. If the hub is unreachable, a cached copy is used.

    Args:
        hub_id: `owner/name`, optionally with `hf://` before it and `@revision` after it.
        filename: The file's path in the repository.
        advice: Text to append to an error message.

    Returns:
        The local path.

    Raises:
        InputError: If the download fails and the file is not cached.
    """
    import huggingface_hub

    repository, revision = parse_hub_id(hub_id)
    with _report_download_errors(hub_id, advice):
        return huggingface_hub.hf_hub_download(repository, filename, revision=revision)


def download_snapshot(hub_id: str, filename: str, optional_filenames: Sequence[str]) -> Path:
    """Downloads files of one commit into a private, writable directory.

    The directory is named after the files' contents on the hub. What the caller writes into it is therefore kept until
    one of those files changes. With `HF_HUB_OFFLINE=1`, the last complete download is used.

    Args:
        hub_id: `hf://owner/name`, optionally followed by `@revision`.
        filename: The file that the repository must have.
        optional_filenames: The files to download if the commit has them.

    Returns:
        The directory.

    Raises:
        InputError: If any request fails, except with "not found" for an optional file.
    """
    from huggingface_hub import constants, hf_hub_download

    repository, revision = parse_hub_id(hub_id)
    repository_directory = get_cache_directory("hub") / repository
    reference_file = repository_directory / "refs" / quote(revision, safe="")
    if constants.HF_HUB_OFFLINE and reference_file.exists():
        return repository_directory / reference_file.read_text()

    advice = "To use the copy downloaded earlier, set HF_HUB_OFFLINE=1." if reference_file.exists() else ""
    with _report_download_errors(hub_id, advice):
        commit, etags = _fetch_etags(repository, revision, filename, optional_filenames)
        directory = repository_directory / hashlib.sha256(json.dumps(etags).encode()).hexdigest()[:16]
        for name in etags:
            if not (directory / name).exists():
                hf_hub_download(repository, name, revision=commit, local_dir=directory)
    write_bytes_atomic(reference_file, directory.name.encode())
    return directory


def parse_hub_id(hub_id: str) -> tuple[str, str]:
    """Returns the repository and the revision of `hf://owner/name[@revision]`, or raises InputError."""
    match = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?/?", hub_id.removeprefix(HUB_PREFIX))
    if not match:
        raise InputError(f"A hub id has the form hf://owner/name or hf://owner/name@revision; got {hub_id!r}.")
    return match[1], match[2] or "main"


def _fetch_etags(
    repository: str, revision: str, filename: str, optional_filenames: Sequence[str]
) -> tuple[str | None, dict[str, str | None]]:
    """Returns the commit that `revision` names, and the ETag of each of the files that this commit has."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    fetch_metadata = functools.partial(get_hf_file_metadata, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    metadata = fetch_metadata(hf_hub_url(repository, filename, revision=revision))
    if not metadata.commit_hash:
        raise ConnectionError("the response names no commit, so it may come from a proxy")
    etags = {filename: metadata.etag}
    for name in optional_filenames:
        try:
            etags[name] = fetch_metadata(hf_hub_url(repository, name, revision=metadata.commit_hash)).etag
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
    return metadata.commit_hash, etags


def limit_hub_timeout() -> None:
    """Limits `HF_HUB_ETAG_TIMEOUT` to one day. Above 24 days, connecting overflows `poll`'s 32-bit milliseconds."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)


@contextlib.contextmanager
def _report_download_errors(hub_id: str, advice: str) -> Iterator[None]:
    limit_hub_timeout()
    try:
        yield
    except Exception as error:  # The hub's exceptions and its HTTP client's have no other common base class.
        message = f"Could not download {hub_id} from the Hugging Face hub ({error}). {advice}"
        raise InputError(message.rstrip()) from error
