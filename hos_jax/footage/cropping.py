"""Writes the crops of one video: samples its frames, finds the tracks' boxes, and cuts them out."""

import collections
import contextlib
import csv
import functools
import hashlib
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from tqdm import tqdm

from hos_jax.footage.detection import DetectionJournal, Detections, PersonDetector, PersonTracker
from hos_jax.footage.frames import Frame, FrameDirectory, Pixels, Video, open_video
from hos_jax.footage.mot import MotBoxes, open_mot_file
from hos_jax.footage.options import DEFAULT_FPS, CropOptions, VideoInput
from hos_jax.footage.store import CropStore, VideoRecord
from ish_jax.io.errors import InputError
from ish_jax.io.files import atomic_write
from ish_jax.io.images import Box
from ish_jax.io.text import escape_control_characters, write_csv

_JOURNAL_FILE = ".detections.jsonl"
_MIN_DETECTED_TRACK_LENGTH = 2  # A shorter track is usually a false detection.
_MAX_LISTED_FRAME_ERRORS = 10

logger = logging.getLogger(__name__)

type TrackedFrames = Iterator[tuple[Frame, list[int], Detections]]


class CropResult(NamedTuple):
    """What `crop_video` added to the manifest, and a line for each part of the video that it could not use."""

    track_count: int
    crop_count: int
    problems: list[str]


def crop_video(store: CropStore, source: VideoInput, options: CropOptions, detector: PersonDetector) -> CropResult:
    """Adds one video to `store`, or the part of it that an earlier run did not add.

    Args:
        store: The output directory.
        source: The video and its flags.
        options: The flags of all videos.
        detector: Finds the people, unless `source` has boxes.

    Returns:
        The counts, and the problems of a truncated or damaged video, whose intact frames are still cropped.

    Raises:
        InputError: If the video or its boxes cannot be used at all. The manifest is then unchanged.
    """
    video = open_video(source.path, source.frame_rate)
    with contextlib.ExitStack() as stack:
        boxes = stack.enter_context(open_mot_file(source.boxes, options.person_class)) if source.boxes else None
        if boxes and isinstance(video, FrameDirectory):
            video.check_numbering(boxes.max_frame_number)
        record = store.register_video(video, _get_settings(source, options))
        if record.is_complete:
            logger.info("%s: already cropped.", record.name)
            return CropResult(0, 0, record.problems)

        directory = store.directory / record.directory
        reader = _FrameReader(video)
        frames = stack.enter_context(contextlib.closing(reader.read_frames(record.name)))
        if boxes:
            tracked_frames = _read_tracks(frames, boxes, options)
        else:
            journal = DetectionJournal(stack.enter_context((directory / _JOURNAL_FILE).open("a+b")))
            tracked_frames = _detect_tracks(frames, detector, journal, options)
        row_file = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=directory))
        writer = _CropWriter(store, record, row_file, min_height=1 if boxes else options.min_height)
        for frame, track_ids, corners in tracked_frames:
            if track_ids and frame.number >= record.frame_count:
                writer.write_crops(frame, track_ids, corners)

        if not reader.frame_count:
            raise InputError(" ".join(reader.problems) or f"{video.path} has no frame that can be decoded.")
        if boxes:
            _check_boxes(boxes, reader, writer)
        elif not record.frame_count:  # In a video that has grown, a short track may continue an earlier one.
            writer.delete_short_tracks()
        store.publish_rows(record, writer.read_rows(), reader.frame_count, reader.problems)
    result = CropResult(len(writer.crop_counts), writer.crop_counts.total(), reader.problems)
    logger.info("%s: %d tracks, %d crops.", record.name, result.track_count, result.crop_count)
    return result


def _get_settings(source: VideoInput, options: CropOptions) -> dict[str, Any]:
    """Returns the values of the flags that determine a video's rows."""
    settings = {"modality": source.modality, "camera": source.camera, "frame_rate": source.frame_rate}
    if source.boxes is None:
        flags = {name: getattr(options, name) for name in ("detector", "min_score", "min_height")}
        return settings | flags | {"fps": options.fps or DEFAULT_FPS}
    with source.boxes.open("rb") as file:
        digest = f"a file with SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
    return settings | {"boxes": digest, "person_class": options.person_class, "fps": options.fps}


class _FrameReader:
    """Reads a video with a progress bar, and collects its problems."""

    def __init__(self, video: Video) -> None:
        self._video, self._error_count = video, 0
        self.frame_count = 0
        self.problems: list[str] = []

    def read_frames(self, name: str) -> Generator[Frame]:
        """Yields the frames. Their `load` is cached, and returns None for an unreadable image."""
        description = escape_control_characters(name)
        with tqdm(desc=description, total=self._video.frame_count, unit="frame", delay=1, leave=False) as progress:
            for frame in self._video.read_frames(self.problems):
                self.frame_count = frame.number + 1
                yield frame._replace(load=functools.cache(functools.partial(self._load_pixels, frame.load)))
                progress.update(self.frame_count - progress.n)
        if self._error_count > _MAX_LISTED_FRAME_ERRORS:
            self.problems.append(f"{self._video.path} has {self._error_count} unreadable frames in all.")

    def _load_pixels(self, load: Callable[[], Pixels | None]) -> Pixels | None:
        try:
            return load()
        except InputError as error:
            self._error_count += 1
            if self._error_count <= _MAX_LISTED_FRAME_ERRORS:
                self.problems.append(str(error))
            return None


def _sample_frames(frames: Iterable[Frame], fps: float | None) -> Iterator[Frame]:
    """Yields the first frame of each interval of 1 / `fps` seconds, and every frame that has no time."""
    previous_interval = None
    for frame in frames:
        if fps is None or frame.time is None:
            yield frame
            continue
        interval = math.floor((frame.time + 1e-3) * fps)  # Matroska rounds timestamps to milliseconds.
        if interval != previous_interval:
            yield frame
        previous_interval = interval


def _detect_tracks(
    frames: Iterable[Frame], detector: PersonDetector, journal: DetectionJournal, options: CropOptions
) -> TrackedFrames:
    fps = options.fps or DEFAULT_FPS
    tracker = PersonTracker(fps, options.min_score)
    for frame in _sample_frames(frames, fps):
        detections = journal.get_detections(frame.number, functools.partial(detector.detect_people, frame))
        yield frame, *tracker.update_tracks(detections, frame.time)


def _read_tracks(frames: Iterable[Frame], boxes: MotBoxes, options: CropOptions) -> TrackedFrames:
    # The file's detector has applied its own threshold, so each of its boxes may start a track.
    tracker = None if boxes.has_tracks else PersonTracker(options.fps or DEFAULT_FPS, min_score=0.0)
    # A tracker may have skipped frames, so the frames that have boxes are sampled.
    for frame in _sample_frames((frame for frame in frames if boxes.get_boxes(frame.number)[0]), options.fps):
        track_ids, corners = boxes.get_boxes(frame.number)
        if tracker:
            time = frame.number / DEFAULT_FPS if frame.time is None else frame.time
            track_ids, corners = tracker.update_tracks(corners, time)
        yield frame, track_ids, corners


class _CropWriter:
    """Writes a video's crops, and keeps their manifest rows in a temporary file."""

    def __init__(self, store: CropStore, record: VideoRecord, row_file: TextIO, min_height: int) -> None:
        self._directory, self._record, self._row_file, self._min_height = store.directory, record, row_file, min_height
        self.crop_counts: collections.Counter[str] = collections.Counter()  # by track
        self.skipped_count, self.first_skipped_box = 0, ""

    def write_crops(self, frame: Frame, track_ids: list[int], corners: Detections) -> None:
        """Clips each box to the frame, and writes its crop unless an interrupted run did."""
        pixels, record = frame.load(), self._record
        if pixels is None:
            return
        for track_id, box_corners in zip(track_ids, corners, strict=True):
            box = _clip_box(box_corners[:4].tolist(), *pixels.image.size)
            if box[2] < 1 or box[3] < self._min_height:
                self.skipped_count += 1
                self.first_skipped_box = self.first_skipped_box or (
                    f"id {track_id} in frame {frame.number + 1}, of {' x '.join(map(str, pixels.image.size))} pixels"
                )
                continue
            track = record.get_track_name(track_id)
            path = f"{record.directory}/{track}/{frame.number:06d}.png"
            if not (self._directory / path).exists():
                with atomic_write(self._directory / path) as temporary:
                    pixels.render(box).save(temporary, "PNG", compress_level=1)
            time = None if frame.time is None else round(frame.time, 4)
            camera, modality = record.settings["camera"] or record.name, record.settings["modality"]
            write_csv(self._row_file, [(path, track, camera, modality, record.name, frame.number, time, *box)])
            self.crop_counts[track] += 1

    def delete_short_tracks(self) -> None:
        """Deletes the tracks of fewer than `_MIN_DETECTED_TRACK_LENGTH` crops."""
        for track, crop_count in list(self.crop_counts.items()):
            if crop_count < _MIN_DETECTED_TRACK_LENGTH:
                shutil.rmtree(self._directory / self._record.directory / track)
                del self.crop_counts[track]

    def read_rows(self) -> Iterator[list[str]]:
        """Returns the manifest rows of the crops that exist."""
        self._row_file.seek(0)
        return (row for row in csv.reader(self._row_file) if row[1] in self.crop_counts)


def _clip_box(corners: list[float], width: int, height: int) -> Box:
    """Converts (left, top, right, bottom) to whole pixels (left, top, width, height) inside the frame."""
    left, top, right, bottom = (
        min(max(math.floor(value + 0.5), 0), limit) for value, limit in zip(corners, (width, height) * 2, strict=True)
    )
    return left, top, right - left, bottom - top


def _check_boxes(boxes: MotBoxes, reader: _FrameReader, writer: _CropWriter) -> None:
    """Reports the boxes that are outside the frame, or after the last frame."""
    if writer.skipped_count:
        message = (
            f"{boxes.path}: skipped {writer.skipped_count} boxes that cover no pixel of the frame, "
            f"the first of them {writer.first_skipped_box}."
        )
        if not writer.crop_counts:
            raise InputError(f"{message} No box is left.")
        logger.warning("%s", message)
    if boxes.max_frame_number > reader.frame_count:
        reader.problems.append(
            f"{boxes.path} has boxes up to frame {boxes.max_frame_number}, but the video ends at frame "
            f"{reader.frame_count}. The video is truncated, or the file belongs to another one."
        )
