"""Reads the frames of video files and frame directories, one at a time."""

import configparser
import contextlib
import functools
import hashlib
import logging
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hos_jax.footage.dependencies import import_video_library
from ish_jax.io.csv_reader import open_text
from ish_jax.io.discovery import VIDEO_SUFFIXES, has_image_suffix, is_hidden
from ish_jax.io.errors import InputError
from ish_jax.io.files import check_regular_file
from ish_jax.io.images import MAX_PIXELS, Box, DecodedImage

_FINGERPRINT_SAMPLE_COUNT, _FINGERPRINT_BLOCK_SIZE = 64, 2**16
_DURATION_TOLERANCE_SECONDS = 0.25
_SEQUENCE_FILE = "seqinfo.ini"

logger = logging.getLogger(__name__)


class Pixels(NamedTuple):
    """An upright frame, and the displayed width of one of its pixels divided by the height."""

    image: DecodedImage
    aspect_ratio: float = 1.0

    def render(self, box: Box | None = None) -> Image.Image:
        """Returns the region `box`, or the whole frame, enlarged along one axis so that its pixels are square."""
        image = self.image.render(box)
        size = round(image.width * max(self.aspect_ratio, 1)), round(image.height / min(self.aspect_ratio, 1))
        return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)


class Frame(NamedTuple):
    """One frame of a video.

    Attributes:
        number: Its 0-based index in presentation order.
        time: Seconds from the start of the video, or None if the video has neither timestamps nor a frame rate.
        load: Returns the pixels, or None if they are unreadable. Most frames are skipped, and so never converted.
    """

    number: int
    time: float | None
    load: Callable[[], Pixels | None]


class VideoFile:
    """A file that FFmpeg decodes.

    Attributes:
        path: The absolute path.
        frame_rate: Frames per second, for a stream without timestamps.
        size: The file's length in bytes.
        frame_count: The number of frames that the header declares, or None.
    """

    def __init__(self, path: Path, frame_rate: float | None = None) -> None:
        self.path, self.frame_rate, self.size = path, frame_rate, path.stat().st_size
        with self._open() as (_, stream):
            self.frame_count: int | None = stream.frames or None

    def compute_fingerprint(self, size: int) -> str:
        """Returns a hash of evenly spaced blocks of the first `size` bytes."""
        digest = hashlib.sha256(str(size).encode())
        with self.path.open("rb") as file:
            for offset in _select_evenly(max(size - _FINGERPRINT_BLOCK_SIZE, 0) + 1):
                file.seek(offset)
                digest.update(file.read(min(size, _FINGERPRINT_BLOCK_SIZE)))
        return digest.hexdigest()

    def read_frames(self, problems: list[str]) -> Iterator[Frame]:
        """Yields the intact frames, and appends a line to `problems` if the file is truncated or damaged."""
        av = import_video_library("av")
        with self._open() as (container, stream):
            has_timestamps = not container.format.flags & av.format.Flags.no_timestamps.value
            clock = _Clock(container)
            frame_rate = self.frame_rate or (None if has_timestamps else stream.codec_context.framerate)
            aspect_ratio = float(stream.sample_aspect_ratio or 1)
            first_damaged_number, damaged_count, is_damaged = None, 0, False
            for number, frame in enumerate(self._decode(container, stream, problems)):
                # Frames up to the next key frame are predicted from a damaged one.
                is_damaged = not _is_intact(frame) or (is_damaged and not frame.key_frame)
                if is_damaged:
                    first_damaged_number = number if first_damaged_number is None else first_damaged_number
                    damaged_count += 1
                    continue
                time = clock.get_time(frame) if has_timestamps else _divide(number, frame_rate)
                yield Frame(number, time, functools.partial(_convert_frame, frame, aspect_ratio))
        if damaged_count:
            problems.append(
                f"{self.path} is damaged or truncated: {damaged_count} frames were skipped, "
                f"the first of them frame {first_damaged_number}."
            )

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        """Yields the container and its main video stream."""
        av = import_video_library("av")
        check_regular_file(self.path)
        try:
            # A playlist in a file with a video's name must not make FFmpeg open URLs.
            container = av.open(self.path, options={"protocol_whitelist": "file"})
        except av.FFmpegError as error:
            raise InputError(
                f"{self.path} cannot be opened ({error.strerror}). It is not a video, or it is truncated: an MP4 or "
                "MOV file that lacks its end has no index of its frames."
            ) from error
        with container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None or container.format.name == "tty":
                raise InputError(f"{self.path} has no video stream that FFmpeg can decode.")
            width, height = stream.codec_context.width, stream.codec_context.height
            if width * height > MAX_PIXELS:
                raise InputError(f"{self.path}: {width} x {height} pixels exceeds the limit of {MAX_PIXELS:,}.")
            yield container, stream

    def _decode(self, container: Any, stream: Any, problems: list[str]) -> Iterator[Any]:
        """Yields each `av.VideoFrame`, or None in place of one that is lost to damage."""
        av = import_video_library("av")
        is_index_beyond_end = any(entry.pos + entry.size > self.size for entry in stream.index_entries[-1:])
        end_time, has_started, is_gop_damaged = 0.0, False, False
        try:
            for packet in container.demux():  # The declared duration covers the audio too.
                if packet.pts is not None:
                    end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream.index != stream.index or not packet.size:
                    continue
                has_started = has_started or packet.is_keyframe  # A recording may start between two key frames.
                try:
                    frames = [None] if packet.is_corrupt else packet.decode()
                except av.FFmpegError:
                    frames = [None] if has_started else []
                # The decoder's buffered frames are discarded too, since a missing frame may precede them.
                is_gop_damaged = None in frames or (is_gop_damaged and not packet.is_keyframe)
                yield from [None] * len(frames) if is_gop_damaged else frames
            duration = _get_declared_duration(container, stream)
            tolerance = max(_DURATION_TOLERANCE_SECONDS, 2 / (stream.average_rate or math.inf))
            if is_index_beyond_end or end_time < duration - tolerance:
                # The decoder is not flushed: frames that precede its buffered ones may be missing.
                problems.append(f"{self.path} is truncated: its data ends at {end_time:.2f} s of {duration:.2f} s.")
            else:
                yield from (None if is_gop_damaged else frame for frame in stream.decode(None))
        except av.FFmpegError as error:
            problems.append(f"{self.path} is damaged or truncated at {end_time:.2f} s: {error.strerror}.")


class _Clock:
    """Converts timestamps to seconds from the start, which increase even where joined recordings restart theirs."""

    def __init__(self, container: Any) -> None:
        # AVI stores only decoding timestamps. Those of the output frames are late by a constant.
        self._uses_dts = container.format.name == "avi"
        self._origin = None if container.start_time is None or self._uses_dts else container.start_time / 1e6
        self._previous_time, self._next_time = -math.inf, 0.0

    def get_time(self, frame: Any) -> float:
        """Returns the time of the next `av.VideoFrame`."""
        time, ticks = self._next_time, frame.dts if self._uses_dts else frame.best_effort_timestamp
        if ticks is not None and frame.time_base:
            timestamp = float(ticks * frame.time_base)
            if self._origin is None or timestamp - self._origin < self._previous_time - 1:
                self._origin = timestamp - self._next_time
            time = max(timestamp - self._origin, self._previous_time, 0.0)
        self._previous_time, self._next_time = time, time + float((frame.duration or 0) * (frame.time_base or 0))
        return time


def _is_intact(frame: Any) -> bool:
    return frame is not None and not frame.is_corrupt and not frame.decode_error_flags


def _get_declared_duration(container: Any, stream: Any) -> float:
    """Returns the seconds that the header declares, or 0 for a format in which FFmpeg estimates them."""
    if container.format.name == "avi":  # FFmpeg scales the duration of a truncated AVI file by its size.
        return float(stream.frames * stream.time_base)
    if {"mp4", "matroska", "flv", "asf", "mxf"}.isdisjoint(container.format.name.split(",")):
        return 0.0
    return (container.duration or 0) / 1e6


def _convert_frame(frame: Any, aspect_ratio: float) -> Pixels:
    """Converts an `av.VideoFrame` to RGB or 16-bit gray, and applies the rotation and mirroring of its metadata."""
    is_high_depth_gray = frame.format.name.startswith("gray") and frame.format.components[0].bits > 8
    pixels = frame.to_ndarray(format="gray16le" if is_high_depth_gray else "rgb24")
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    if display_matrix is not None:
        # The pixel (x, y) is displayed at (x, y) @ matrix.
        matrix = np.frombuffer(bytes(display_matrix), np.int32).reshape(3, 3)[:2, :2]
        if abs(matrix[0, 1]) > abs(matrix[0, 0]):
            pixels, matrix, aspect_ratio = pixels.swapaxes(0, 1), matrix[::-1], 1 / aspect_ratio
        pixels = pixels[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1]
    return Pixels(DecodedImage(pixels), aspect_ratio)


class FrameDirectory:
    """A directory of images in natural order (2.png before 10.png), or a MOTChallenge sequence with seqinfo.ini.

    Attributes:
        path: The absolute path.
        frame_rate: Frames per second, from the caller or else from seqinfo.ini, or None.
        size: The number of frames.
        frame_count: The same number.
    """

    def __init__(self, path: Path, frame_rate: float | None = None) -> None:
        self.path, self._directory = path, path
        if (path / _SEQUENCE_FILE).exists():
            self._directory = path / _read_sequence_file(path)[0]
        if frame_rate is None and (self._directory.parent / _SEQUENCE_FILE).exists():
            frame_rate = _read_sequence_file(self._directory.parent)[1]
        self.frame_rate = frame_rate
        self._names = list(filter(has_image_suffix, _list_names(self._directory)))
        self.size = self.frame_count = len(self._names)
        if not self._names:
            raise InputError(f"There are no videos or images directly in {self._directory}.")

    def compute_fingerprint(self, size: int) -> str:
        """Returns a hash of the names of the first `size` frames, and of the contents of evenly spaced ones."""
        digest = hashlib.sha256(os.fsencode("/".join(self._names[:size])))
        for index in _select_evenly(size):
            file = self._directory / self._names[index]
            if file.is_file():
                digest.update(file.read_bytes())
        return digest.hexdigest()

    def check_numbering(self, max_frame_number: int) -> None:
        """Raises InputError if MOTChallenge frames up to `max_frame_number` could mean indices or file names."""
        matches = [re.search(r"(\d+)\D*$", os.path.splitext(name)[0]) for name in self._names]
        numbers = [int(match[1]) for match in matches if match]
        if len(numbers) < self.size or numbers[0] > max_frame_number:
            return
        for index, number in enumerate(numbers):
            if number != index + min(numbers[0], 1):
                raise InputError(
                    f"{self._names[index]} is image {index + 1} of {self._directory}, so the frames of --boxes could "
                    "count the images or refer to their names. Number the images from 1, without gaps."
                )

    def read_frames(self, problems: list[str]) -> Iterator[Frame]:
        """Yields every frame. An unreadable one raises InputError when it is loaded, so `problems` is unchanged."""
        if self.frame_rate is None:
            logger.warning("%s has no --frame_rate, so every image is used and `time` is empty.", self.path)
        for number, name in enumerate(self._names):
            yield Frame(number, _divide(number, self.frame_rate), functools.partial(self._load_frame, name))

    def _load_frame(self, name: str) -> Pixels:
        return Pixels(DecodedImage(self._directory / name))


type Video = VideoFile | FrameDirectory


def expand_video_path(location: str) -> list[Path]:
    """Returns the absolute paths of the video files directly in the directory `location`, or else its own path.

    Raises:
        InputError: If `location` does not exist.
    """
    path = Path(os.path.abspath(os.path.expanduser(location)))
    if not location or not path.exists():
        raise InputError(f"No such file or directory: {location!r}")
    if not path.is_dir() or (path / _SEQUENCE_FILE).exists():
        return [path]
    names = _list_names(path)
    videos = [path / name for name in names if _has_video_suffix(name)]
    if videos and sum(map(has_image_suffix, names)) > len(videos):  # Cameras store one thumbnail for each video.
        raise InputError(f"{location} holds both videos and frames. Pass the videos by name, or move them.")
    ignored_names = [name for name in names if not _has_video_suffix(name) and not has_image_suffix(name)]
    if videos and ignored_names:
        logger.warning(
            "%s: ignored %d subdirectories and files without a video's extension, such as %s.",
            location,
            len(ignored_names),
            ignored_names[0],
        )
    return videos or [path]


def open_video(path: Path, frame_rate: float | None = None) -> Video:
    """Opens a video file or a frame directory. `frame_rate` gives the times of frames that have no timestamps."""
    if path.is_dir():
        return FrameDirectory(path, frame_rate)
    if has_image_suffix(path) and path.suffix.lower() != ".gif":
        raise InputError(f"{path} is an image. Pass the directory that holds the frames.")
    return VideoFile(path, frame_rate)


def _has_video_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES


def _list_names(directory: Path) -> list[str]:
    names = sorted(name for name in os.listdir(directory) if not is_hidden(name))
    return import_video_library("natsort").natsorted(names, key=str.lower)


def _read_sequence_file(directory: Path) -> tuple[str, float | None]:
    """Returns the image directory's name and the frame rate from the seqinfo.ini in `directory`."""
    parser = configparser.ConfigParser(interpolation=None)
    with open_text(directory / _SEQUENCE_FILE) as file:
        try:
            parser.read_file(file)
            frame_rate = parser.getfloat("Sequence", "frameRate", fallback=0.0)
        except (configparser.Error, ValueError) as error:
            raise InputError(f"{file.name}: {error}") from error
    return parser.get("Sequence", "imDir", fallback="img1"), frame_rate if 0 < frame_rate < math.inf else None


def _select_evenly(count: int) -> list[int]:
    """Returns up to `_FINGERPRINT_SAMPLE_COUNT` indices below `count`, with the first and the last."""
    last_index = _FINGERPRINT_SAMPLE_COUNT - 1
    return sorted({index * (count - 1) // last_index for index in range(_FINGERPRINT_SAMPLE_COUNT)})


def _divide(frame_number: int, frame_rate: float | None) -> float | None:
    return float(frame_number / frame_rate) if frame_rate else None
