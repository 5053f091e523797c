"""The output directory: manifest.csv, and for each video a directory with its crops and a record of its progress.

The manifest belongs to the user, who may add columns and edit or delete rows. A video's rows are appended once, when
the video is finished. Deleting a video's directory makes the store forget the video.
"""

import contextlib
import csv
import dataclasses
import itertools
import json
import logging
import os
import posixpath
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hos_jax.footage.frames import Video
from ish_jax.io.csv_reader import CsvFile, open_csv
from ish_jax.io.errors import InputError
from ish_jax.io.files import atomic_write, compute_record_digest, is_temporary_file, write_json
from ish_jax.io.text import MAX_NAME_LENGTH, escape_control_characters, normalize_name

FORMAT_VERSION = 2  # Format 1 has no digest.
COLUMNS = (
    *("path", "track", "camera", "modality", "video", "frame", "time"),
    *("frame_left", "frame_top", "frame_width", "frame_height"),
)
_RECORD_FILE = ".video.json"
_MAX_STEM_LENGTH = 40

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class VideoRecord:
    """What the store knows of one video.

    Attributes:
        directory: "<modality>/<unique stem>", relative to the store.
        name: The manifest's `video`: the shortest unique end of the path that includes the parent directory.
        source: The absolute path.
        size: The video's `size`.
        fingerprint: The video's fingerprint at `size`.
        settings: The values of the flags that affect the crops.
        frame_count: The frames below this number have been appended to the manifest.
        is_complete: Whether the whole video has been.
        was_published: Whether a manifest has ever listed it. If not, its crops may be deleted.
        problems: The lines that were reported when it was read.
    """

    directory: str
    name: str
    source: str
    size: int
    fingerprint: str
    settings: dict[str, Any]
    frame_count: int = 0
    is_complete: bool = False
    was_published: bool = False
    problems: list[str] = dataclasses.field(default_factory=list)

    def get_track_name(self, track_id: int) -> str:
        """Returns a name that is unique in the store, and that no spreadsheet reads as a number or a date."""
        return f"{self.directory.replace('/', '_')}_{track_id}"


class CropStore:
    """A locked output directory. Use `open_store`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.manifest = directory, directory / "manifest.csv"
        self._records = [self._read_record(file) for file in sorted(directory.glob(f"*/*/{_RECORD_FILE}"))]
        with self._open_manifest() as (columns, rows):
            path_index, video_index = columns.index("path"), columns.index("video")
            self._listed_videos = {(_get_video_directory(row[path_index]), row[video_index].strip()) for _, row in rows}
        if not self.manifest.exists():
            for record in self._records:
                record.frame_count, record.is_complete = 0, False
                self._write_record(record)

    def register_video(self, video: Video, settings: dict[str, Any]) -> VideoRecord:
        """Returns the record of `video`, which is new unless the video was cropped before, or its start was.

        Args:
            video: The video.
            settings: JSON values by flag name, with "modality".

        Raises:
            InputError: If the manifest has the video with other settings.
        """
        fingerprint = video.compute_fingerprint(video.size)
        record = self._find_record(video, fingerprint)
        if record and record.settings != settings:
            if record.was_published:
                raise InputError(self._describe_conflict(record, settings))
            shutil.rmtree(self.directory / record.directory)
            self._records.remove(record)
            record = None
        if record is None:
            record = self._create_record(video, fingerprint, settings)
        elif not record.is_complete:
            for file in (self.directory / record.directory).rglob(".*"):
                if is_temporary_file(file.name):
                    file.unlink()
        record.is_complete = record.is_complete and record.size == video.size
        record.source, record.size, record.fingerprint = str(video.path), video.size, fingerprint
        self._write_record(record)
        return record

    def publish_rows(
        self, record: VideoRecord, rows: Iterable[list[str]], frame_count: int, problems: list[str]
    ) -> None:
        """Appends a video's rows to the manifest atomically, and marks the video as complete.

        Args:
            record: The video's record.
            rows: The values of `COLUMNS` of each crop from `record.frame_count` on.
            frame_count: The number of the last frame that was read, plus 1.
            problems: The lines to report again when the video is next passed.
        """
        record.was_published = True
        self._write_record(record)
        with (
            atomic_write(self.manifest) as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
            self._open_manifest() as (columns, existing_rows),
        ):
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(columns)
            path_index, video_index, time_index = map(columns.index, ("path", "video", "time"))
            for _, row in existing_rows:
                if row[video_index].strip() != record.name or not self._is_superseded(row[path_index], record):
                    row[time_index] = re.sub(r"^(\d+),(\d+)$", r"\1.\2", row[time_index])  # a decimal comma
                    writer.writerow(row)
            indices = [COLUMNS.index(name) if name in COLUMNS else None for name in columns]
            writer.writerows(["" if index is None else row[index] for index in indices] for row in rows)
        record.frame_count, record.is_complete, record.problems = max(frame_count, record.frame_count), True, problems
        self._write_record(record)

    def _is_superseded(self, path: str, record: VideoRecord) -> bool:
        """Returns whether a row of this video is left from a deleted directory, or from a run that was killed."""
        directory, stem = _get_video_directory(path), posixpath.splitext(path.replace("\\", "/"))[0].split("/")[-1]
        if directory != record.directory:
            return not (self.directory / directory).exists()
        return stem.isdecimal() and int(stem) >= record.frame_count

    def _find_record(self, video: Video, fingerprint: str) -> VideoRecord | None:
        """Finds the video at its path, possibly shorter, or with the same contents at a path that it was moved from."""
        for record in self._records:
            if record.source != str(video.path) or record.size > video.size:
                continue
            if record.fingerprint == video.compute_fingerprint(record.size):
                return record
        for record in self._records:
            if record.fingerprint != fingerprint:
                continue
            if not os.path.exists(record.source) or video.path.samefile(record.source):
                return record
        return None

    def _create_record(self, video: Video, fingerprint: str, settings: dict[str, Any]) -> VideoRecord:
        for other in self._records:
            if other.source == str(video.path) or other.fingerprint == fingerprint:
                relation = "is a copy of" if other.fingerprint == fingerprint else "has replaced"
                logger.warning("%s %s %s, whose crops are kept too.", video.path, relation, other.name)
                break
        names = {record.name for record in self._records}
        names.update(name for directory, name in self._listed_videos if (self.directory / directory).exists())
        name = next(name for name in _generate_video_names(video.path) if name not in names)
        # The rows of a deleted directory must not come to point at another video's crops.
        reserved = {directory.lower() for directory, listed_name in self._listed_videos if listed_name != name}
        stem = re.sub(r"[^\w-]+", "_", normalize_name(video.path.stem))[:_MAX_STEM_LENGTH]
        prefix = f"{settings['modality']}/{stem}"
        directory = next(
            candidate
            for candidate in itertools.chain([prefix], (f"{prefix}-{number}" for number in itertools.count(2)))
            if candidate.lower() not in reserved and not os.path.lexists(self.directory / candidate)
        )
        (self.directory / directory).mkdir(mode=0o700, parents=True)
        self._records.append(VideoRecord(directory, name, str(video.path), video.size, fingerprint, settings))
        return self._records[-1]

    def _describe_conflict(self, record: VideoRecord, settings: dict[str, Any]) -> str:
        differences = [
            f"--{flag} was {record.settings.get(flag) or 'not given'} and is {settings.get(flag) or 'not given'}"
            for flag in sorted(record.settings.keys() | settings.keys())
            if record.settings.get(flag) != settings.get(flag)
        ]
        return (
            f"{record.source} is already in {self.manifest} with other flags: {'; '.join(differences)}. "
            f"To replace its crops, delete {self.directory / record.directory}. To keep both, pass another --out."
        )

    @contextlib.contextmanager
    def _open_manifest(self) -> Iterator[CsvFile]:
        if not self.manifest.exists():
            yield CsvFile(list(COLUMNS), iter(()))
            return
        with open_csv(self.manifest, COLUMNS, COLUMNS, pad_short_records=True) as manifest:
            yield manifest

    def _read_record(self, file: Path) -> VideoRecord:
        try:
            fields = dict(json.loads(file.read_bytes()))
            if fields["format"] > FORMAT_VERSION:
                raise InputError(f"{file} has format {fields['format']}, which needs a newer release of hos_jax.")
            has_digest = fields["format"] != 1 or "sha256" in fields
            if has_digest and fields.pop("sha256") != compute_record_digest(fields):
                raise ValueError("The record does not match its digest.")
            del fields["format"]
            return VideoRecord(file.parent.relative_to(self.directory).as_posix(), **fields)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{file} is damaged. Delete {file.parent} to crop its video again.") from error

    def _write_record(self, record: VideoRecord) -> None:
        fields = {"format": FORMAT_VERSION, **dataclasses.asdict(record)}
        file = self.directory / fields.pop("directory") / _RECORD_FILE
        write_json(file, fields | {"sha256": compute_record_digest(fields)})


@contextlib.contextmanager
def open_store(directory: Path) -> Iterator[CropStore]:
    """Creates or opens the output directory, and locks it.

    Raises:
        InputError: If another process is writing to it, or its manifest.csv lacks one of `COLUMNS`.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / ".crop.lock", timeout=0))
        except Timeout:
            raise InputError(f"Another process is cropping into {directory}. Wait, or pass another --out.") from None
        yield CropStore(directory)


def _get_video_directory(crop_path: str) -> str:
    return posixpath.dirname(posixpath.dirname(posixpath.normpath(crop_path.strip().replace("\\", "/"))))


def _generate_video_names(path: Path) -> Iterator[str]:
    """Yields ever longer ends of `path`, and then numbered ones. None can run as a formula in a spreadsheet."""
    parts = [normalize_name(escape_control_characters(part)) for part in path.parts[1:]]
    ends = ["/".join(parts[-count:])[20 - MAX_NAME_LENGTH :].strip() for count in (2, 3, 4)]
    ends = [f"./{end}" if end.startswith(("=", "+", "-", "@")) else end for end in ends]
    yield from ends
    yield from (f"{ends[0]} ({number})" for number in itertools.count(2))
