"""The index file: SQLite, so that each addition is atomic, whichever other process is writing.

Format 2 adds checksums, and format 3 each entry's sighting. A file of an earlier format is read as it is, and is
upgraded in the transaction that first writes to it.
"""

import contextlib
import itertools
import json
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hos_jax.search.sightings import Sighting
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike

FORMAT_VERSION = 3
_APPLICATION_ID = int.from_bytes(b"HOSi")
_VECTOR_DTYPE = np.dtype("<f2")  # changes a similarity by about 1e-5
_LOCK_TIMEOUT_SECONDS = 600
_PAGE_SIZE = 16384  # With the default of 4096, a vector of 1,024 values or more takes a page of its own.
_READ_BATCH_SIZE = 128  # vectors
# Names and paths are bytes, as file names are. Vectors have their own table, so that reading all codes skips them.
_FORMAT_1_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    "PRAGMA user_version = 1",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value)",
    "CREATE TABLE items (id INTEGER PRIMARY KEY, name BLOB UNIQUE, infrared, stamp BLOB, cover BLOB, code BLOB)",
    "CREATE TABLE vectors (id INTEGER PRIMARY KEY REFERENCES items ON DELETE CASCADE, vector BLOB)",
)
_FORMAT_1_COLUMNS = ("id", "name", "infrared", "stamp", "cover", "code")
_FORMAT_2_COLUMNS = ("manifest", "identity", "box", "digest", "frame_count", "checksum")
_COLUMNS_BY_VERSION = {
    1: _FORMAT_1_COLUMNS,
    2: _FORMAT_1_COLUMNS + _FORMAT_2_COLUMNS,
    3: (*_FORMAT_1_COLUMNS, *_FORMAT_2_COLUMNS, "sighting"),
}

type Row = tuple[Any, ...]


class Entry(NamedTuple):
    """An indexed image or tracklet, without its embedding.

    Attributes:
        name: The unique name that a search reports.
        infrared: The modality.
        file_signature: `Item.compute_file_signature()` when it was added; None for images from memory.
        thumbnail: The path of the image or of the tracklet's middle frame; "" for images from memory.
        code: A tracklet's packed code.
        manifest: The path of the manifest that listed it, or "".
        identity: The identity that the manifest gave, or "".
        box: The region (x, y, width, height) of `thumbnail`, or () for the whole image.
        thumbnail_digest: A hash of the content of `thumbnail` when it was added.
        frame_count: The number of embedded frames; None if the entry was added in format 1.
        sighting: Its source, if it is cropped footage.
    """

    name: str
    infrared: bool
    file_signature: bytes | None
    thumbnail: str
    code: bytes | None
    manifest: str = ""
    identity: str = ""
    box: tuple[int, ...] = ()
    thumbnail_digest: bytes | None = None
    frame_count: int | None = None
    sighting: Sighting | None = None


def _compute_checksum(values: object) -> int:
    return zlib.crc32(ascii(values).encode())


def _compute_entry_checksum(values: Row, sighting: object) -> int:
    """Returns the checksum of the columns that precede `checksum`, and of `sighting` unless it is NULL."""
    return _compute_checksum(values if sighting is None else (*values, sighting))


def _sum_code_checksums(ids: Iterable[int], codes: Iterable[bytes]) -> int:
    """Returns a checksum of a modality's ids and codes that can be updated one entry at a time."""
    return sum(map(zlib.crc32, codes, ids))


def _encode_entry(entry_id: int, entry: Entry) -> Row:
    values = (
        entry_id,
        os.fsencode(entry.name),
        int(entry.infrared),
        entry.file_signature,
        os.fsencode(entry.thumbnail),
        entry.code,
        os.fsencode(entry.manifest),
        os.fsencode(entry.identity),
        np.array(entry.box, "<i8").tobytes(),
        entry.thumbnail_digest,
        entry.frame_count,
    )
    sighting = entry.sighting and json.dumps(entry.sighting).encode()
    return (*values, _compute_entry_checksum(values, sighting), sighting)


class IndexStore:
    """The entries and embeddings of one index. Methods whose names start with `read` need an open `transaction`.

    Args:
        location: The file, which is created readable by its owner only. None keeps the index in memory.
    """

    def __init__(self, location: PathLike | None) -> None:
        self.name = "The index" if location is None else os.fspath(location)
        self._path = None if location is None else Path(location).expanduser().absolute()
        self._version = 0
        if self._path is not None and not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600)
        if self._path is not None and not self._path.is_file():
            raise InputError(f"{self.name} is not a regular file, so it cannot be an index.")
        with self._translate_errors():
            self._database = sqlite3.connect(
                self._path or ":memory:", timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._database.executescript(
                f"PRAGMA page_size = {_PAGE_SIZE}; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON"
            )

    def close(self) -> None:
        """Closes the connection."""
        self._database.close()

    def create_damage_error(self, cause: str) -> InputError:
        """Returns the error that reports this index as damaged because of `cause`."""
        return InputError(f"{self.name} is damaged, or is not an index of hos_jax: {cause}.")

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            # Locks, permissions and full disks have their own error codes; SQLITE_ERROR means an unexpected schema.
            error_code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
            if isinstance(error, sqlite3.OperationalError) and error_code != sqlite3.SQLITE_ERROR:
                raise InputError(f"{self.name}: {error}.") from error
            raise self.create_damage_error(ascii(str(error)[:100])) from error

    @contextlib.contextmanager
    def transaction(self, writing: bool = False) -> Iterator[None]:
        """Keeps other processes from changing the index, and commits if the block succeeds."""
        with self._translate_errors(), self._database:
            self._database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            self._version = self._read_version()
            if writing:
                self._upgrade_format()
            yield

    def _read_value(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]

    def _read_version(self) -> int:
        """Returns 0 for an empty database."""
        application_id = self._read_value("PRAGMA application_id")
        if not application_id and not self._read_value("SELECT count(*) FROM sqlite_master"):
            return 0
        version = self._read_value("PRAGMA user_version")
        if application_id != _APPLICATION_ID or version < 1:
            raise self.create_damage_error("it has another application id")
        if version > FORMAT_VERSION:
            raise InputError(f"{self.name} has format {version}, which needs a newer release of hos_jax.")
        return version

    def _upgrade_format(self) -> None:
        if self._version == 1:
            self._upgrade_format_1()
        if self._version == 2:
            self._database.execute("ALTER TABLE items ADD COLUMN sighting")
            self._database.execute("PRAGMA user_version = 3")
            self._version = 3

    def _upgrade_format_1(self) -> None:
        database, settings, entries = self._database, self.read_settings(), list(self._read_entries())
        for column in _FORMAT_2_COLUMNS:
            database.execute(f"ALTER TABLE items ADD COLUMN {column}")
        database.execute("ALTER TABLE vectors ADD COLUMN checksum")
        database.execute("CREATE TABLE totals (infrared INTEGER PRIMARY KEY, count, checksum)")
        database.execute("INSERT INTO totals VALUES (0, 0, 0), (1, 0, 0)")
        database.execute("INSERT INTO settings VALUES ('checksum', ?)", [_compute_checksum(sorted(settings.items()))])
        assignments = ", ".join(f"{column} = ?" for column in _FORMAT_2_COLUMNS)
        for entry_id, entry in entries:
            new_values = _encode_entry(entry_id, entry)[len(_FORMAT_1_COLUMNS) : -1]
            database.execute(f"UPDATE items SET {assignments} WHERE id = ?", [*new_values, entry_id])
            self._update_totals(entry_id, entry, +1)
        database.create_function("crc32", 2, zlib.crc32)
        database.execute("UPDATE vectors SET checksum = crc32(vector, id)")
        database.execute("PRAGMA user_version = 2")
        self._version = 2
        if self._path is not None and self._path.stat().st_mode & 0o777 == 0o644:  # SQLite's default, used by format 1
            with contextlib.suppress(PermissionError):
                self._path.chmod(0o600)

    def read_settings(self) -> dict[str, Any]:
        """Returns the settings that the index was created with, or {} if it has yet to be created."""
        if not self._version:
            return {}
        settings = {str(name): value for name, value in self._database.execute("SELECT name, value FROM settings")}
        checksum = settings.pop("checksum", None)
        if checksum != (_compute_checksum(sorted(settings.items())) if self._version > 1 else None):
            raise self.create_damage_error("its settings have a wrong checksum")
        if not {"holds", "model", "flip"} <= settings.keys():
            raise self.create_damage_error("a setting is missing")
        return settings

    def open_or_create(self, create_settings: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Returns the stored settings, after creating the index from `create_settings()` if it does not exist."""
        with self.transaction():
            if self._version:
                return self.read_settings()
        settings = create_settings()  # can take minutes, so no lock is held
        with self.transaction(writing=True):
            if not self._version:
                for statement in _FORMAT_1_SCHEMA:
                    self._database.execute(statement)
                self._database.executemany("INSERT INTO settings VALUES (?, ?)", settings.items())
                self._version = 1
                self._upgrade_format()
            return self.read_settings()

    def read_count(self) -> int:
        """Returns the number of entries."""
        count = self._read_value("SELECT count(*) FROM items")
        if self._version > 1 and count != self._read_value("SELECT sum(count) FROM totals"):
            raise self.create_damage_error("entries are missing")
        return count

    def read_revision(self) -> tuple[int, int]:
        """Returns a value that changes whenever this process or another one writes."""
        return self._read_value("PRAGMA data_version"), self._database.total_changes

    def _read_entries(self, condition: str = "1", *parameters: object) -> Iterator[tuple[int, Entry]]:
        columns = _COLUMNS_BY_VERSION[self._version]
        for row in self._database.execute(f"SELECT {', '.join(columns)} FROM items WHERE {condition}", parameters):
            entry_id, name, infrared, file_signature, thumbnail, code, *details = row
            sighting = details.pop() if self._version > 2 else None
            if details and details[-1] != _compute_entry_checksum(row[: columns.index("checksum")], sighting):
                raise self.create_damage_error(f"entry {entry_id!r} has a wrong checksum")
            if (type(entry_id), type(name), type(thumbnail)) != (int, bytes, bytes) or type(code) in (int, float, str):
                raise self.create_damage_error(f"entry {entry_id!r} has a value of the wrong type")
            manifest, identity, box, digest, frame_count, _ = details or (b"", b"", b"", None, None, None)
            entry = Entry(
                os.fsdecode(name),
                bool(infrared),
                file_signature,
                os.fsdecode(thumbnail),
                code,
                os.fsdecode(manifest),
                os.fsdecode(identity),
                tuple(np.frombuffer(box, "<i8").tolist()),
                digest,
                frame_count,
                sighting and Sighting(*json.loads(sighting)),
            )
            yield entry_id, entry

    def read_entry(self, entry_id: int) -> Entry:
        """Returns the entry with an id from `read_codes`."""
        for _, entry in self._read_entries("id = ?", entry_id):
            return entry
        raise self.create_damage_error(f"entry {entry_id} is missing")

    def read_entry_by_name(self, name: str) -> Entry | None:
        """Returns the entry with this name, if there is one."""
        return next((entry for _, entry in self._read_entries("name = ?", os.fsencode(name))), None)

    def read_matching_entries(self, predicate: Callable[[Entry], bool]) -> list[tuple[int, Entry]]:
        """Returns the id and entry of all entries for which `predicate` is true."""
        matching, scanned_count = [], 0
        for entry_id, entry in self._read_entries():
            scanned_count += 1
            if predicate(entry):
                matching.append((entry_id, entry))
        if scanned_count != self.read_count():
            raise self.create_damage_error("entries are missing")
        return matching

    def read_codes(self, infrared: bool) -> tuple[list[int], bytes]:
        """Returns the ids of a modality's entries in ascending order, and their concatenated codes."""
        query = "SELECT id, ifnull(code, x'') FROM items WHERE infrared = ? ORDER BY id"
        values = list(itertools.chain.from_iterable(self._database.execute(query, [infrared])))
        ids, codes = values[::2], values[1::2]
        if not (set(map(type, ids)) <= {int} and set(map(type, codes)) <= {bytes}):
            raise self.create_damage_error("a code has the wrong type")
        if self._version > 1:
            totals = self._database.execute("SELECT count, checksum FROM totals WHERE infrared = ?", [infrared])
            if totals.fetchone() != (len(ids), _sum_code_checksums(ids, codes)):
                raise self.create_damage_error("its list of entries has a wrong checksum")
        return ids, b"".join(codes)

    def read_max_frame_count(self, infrared: bool) -> float:
        """Returns the length of a modality's longest tracklet, or infinity if one was added in format 1."""
        if self._version == 1:
            return np.inf
        query = "SELECT id FROM items WHERE infrared = ? ORDER BY frame_count DESC NULLS FIRST LIMIT 1"
        longest = self._database.execute(query, [infrared]).fetchone()
        return (longest and self.read_entry(longest[0]).frame_count) or np.inf

    def read_vectors(self, ids: Sequence[int], dimension: int) -> np.ndarray:
        """Returns the float32 embeddings (len(ids), dimension) of these entries."""
        vectors = np.empty((len(ids), dimension), _VECTOR_DTYPE)
        self.read_vectors_into(ids, vectors)
        return vectors.astype(np.float32)

    def read_vectors_into(self, ids: Sequence[int], vectors: np.ndarray) -> None:
        """Fills `vectors`, float16 (len(ids), dimension), with the embeddings of these entries."""
        columns = "vectors.checksum, frame_count" if self._version > 1 else "NULL, NULL"
        query = (
            f"SELECT vector, {columns} FROM json_each(?) "
            "LEFT JOIN vectors ON vectors.id = value LEFT JOIN items ON items.id = value"
        )
        cursor = self._database.execute(query, [json.dumps(list(ids))])
        for start in range(0, len(ids), _READ_BATCH_SIZE):
            contents, checksums, frame_counts = zip(*cursor.fetchmany(_READ_BATCH_SIZE), strict=True)
            batch, batch_ids = vectors[start : start + _READ_BATCH_SIZE], ids[start : start + _READ_BATCH_SIZE]
            if set(map(type, contents)) != {bytes} or set(map(len, contents)) != {batch[0].nbytes}:
                raise self.create_damage_error("an embedding is missing")
            if self._version > 1 and checksums != tuple(map(zlib.crc32, contents, batch_ids)):
                raise self.create_damage_error("an embedding has a wrong checksum")
            batch[:] = np.frombuffer(b"".join(contents), _VECTOR_DTYPE).reshape(batch.shape)
            # Entries from format 1 had no checksum. This also rejects NaN, for which faiss returns the index -1.
            if None in frame_counts and not np.allclose(np.square(batch, dtype=np.float32).sum(1), 1, atol=0.01):
                raise self.create_damage_error("an embedding is not a unit vector")

    def _update_totals(self, entry_id: int, entry: Entry, sign: int) -> None:
        checksum = _sum_code_checksums([entry_id], [entry.code or b""])
        statement = "UPDATE totals SET count = count + ?, checksum = checksum + ? WHERE infrared = ?"
        self._database.execute(statement, [sign, sign * checksum, entry.infrared])

    def _delete_entries(self, entries: list[tuple[int, Entry]]) -> None:
        for entry_id, entry in entries:
            self._database.execute("DELETE FROM items WHERE id = ?", [entry_id])
            self._update_totals(entry_id, entry, -1)

    def put_entries(self, entries: Iterable[tuple[Entry, np.ndarray | None]]) -> None:
        """Stores entries, each with its embedding (dimension,) or None, in place of those with the same names."""
        placeholders = ", ".join("?" for _ in _COLUMNS_BY_VERSION[FORMAT_VERSION])
        with self.transaction(writing=True):
            first_id = self._read_value("SELECT ifnull(max(id), 0) + 1 FROM items")
            for entry_id, (entry, vector) in enumerate(entries, first_id):
                self._delete_entries(list(self._read_entries("name = ?", os.fsencode(entry.name))))
                self._database.execute(f"INSERT INTO items VALUES ({placeholders})", _encode_entry(entry_id, entry))
                self._update_totals(entry_id, entry, +1)
                if vector is not None:
                    content = vector.astype(_VECTOR_DTYPE).tobytes()
                    values = entry_id, content, zlib.crc32(content, entry_id)
                    self._database.execute("INSERT INTO vectors VALUES (?, ?, ?)", values)

    def remove_entries(self, predicate: Callable[[Entry], bool]) -> int:
        """Overwrites the entries for which `predicate` is true, and returns their number."""
        with self.transaction(writing=True):
            entries = self.read_matching_entries(predicate)
            self._delete_entries(entries)
        return len(entries)


def read_item_type(location: PathLike | None) -> str | None:
    """Returns whether the index at `location` holds "images" or "tracklets"; None if it has yet to be created."""
    if location is None or not os.path.exists(os.path.expanduser(location)):
        return None
    with contextlib.closing(IndexStore(location)) as store, store.transaction():
        return store.read_settings().get("holds")
