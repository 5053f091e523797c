"""A cache of image features on disk, keyed by the encoder and the decoded pixels, so that no entry can be stale."""

import hashlib
import logging
import sqlite3
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
from jaxtyping import Float
from PIL import Image

from ish_jax.io.files import get_cache_directory

_log = logging.getLogger(__name__)
_LOCK_TIMEOUT_SECONDS = 60

type BatchEncoder = Callable[[Sequence[Image.Image]], Float[np.ndarray, "images d"]]


def _hash_image(image: Image.Image) -> bytes:
    return hashlib.sha256(f"{image.mode} {image.size}".encode() + image.tobytes()).digest()


def clear_feature_cache() -> None:
    """Deletes all cached features. An entry does not say which set it belongs to."""
    for file in get_cache_directory("features").iterdir():
        file.unlink(missing_ok=True)


class CachedEncoder:
    """Calls an encoder only on the images whose features are not in its SQLite file.

    Args:
        encode: Maps images to (images, d) float32 features.
        cache_key: Text that changes whenever the features of `encode` change.
    """

    def __init__(self, encode: BatchEncoder, cache_key: str) -> None:
        self._encode, self._is_usable = encode, True
        self._path = get_cache_directory("features") / f"{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}.sqlite"

    def _execute(self, statement: str, parameter_rows: Sequence[Sequence[object]]) -> list[tuple]:
        """Runs `statement` for each of `parameter_rows` in one transaction, and returns all result rows."""
        if not self._is_usable:
            return []
        try:
            with closing(sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection, connection:
                connection.execute(
                    "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, vector BLOB, crc INTEGER)"
                )
                return [row for parameters in parameter_rows for row in connection.execute(statement, parameters)]
        except sqlite3.Error as error:
            _log.warning("Features are not cached, because %s is unusable (%s). It can be deleted.", self._path, error)
            self._is_usable = False
            return []

    def __call__(self, images: Sequence[Image.Image]) -> Float[np.ndarray, "images d"]:
        """Returns the (images, d) features. An entry with a wrong checksum is computed again."""
        keys = list(map(_hash_image, images))
        rows = self._execute(
            "SELECT key, CAST(vector AS BLOB), crc FROM features WHERE key = ?", [[key] for key in keys]
        )
        vectors = {key: vector for key, vector, crc in rows if vector and zlib.crc32(key + vector) == crc}
        missing = {key: image for key, image in zip(keys, images, strict=True) if key not in vectors}
        if missing:
            vectors |= dict(zip(missing, map(np.ndarray.tobytes, self._encode(list(missing.values()))), strict=True))
            new_rows = [(key, vectors[key], zlib.crc32(key + vectors[key])) for key in missing]
            self._execute("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", new_rows)
        return np.stack([np.frombuffer(vectors[key], np.float32) for key in keys])
