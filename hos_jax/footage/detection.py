"""Finds people with an object detector from the Hugging Face hub, and joins their boxes into tracks."""

import functools
import json
import math
import os
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Float
from PIL import Image

from hos_jax.footage.dependencies import DependencyError, import_video_library
from hos_jax.footage.frames import Frame
from ish_jax.io.errors import InputError
from ish_jax.io.hub import is_hub_id, limit_hub_timeout, parse_hub_id

type Detections = Float[np.ndarray, "boxes 5"]  # left, top, right, bottom, score

_PERSON_LABELS = ("person", "pedestrian", "people", "human")
_MIN_INPUT_SIDE = 480
# A box with this fraction of its area inside a more confident one is a duplicate, a body part or a hidden person.
_MAX_OVERLAP = 0.85
# A frame is unchanged if no cell of its thumbnail differs by this many of 255 levels.
_THUMBNAIL_SIZE, _MIN_CHANGE = (96, 72), 8
_TRACK_TIMEOUT_SECONDS, _MIN_TRACK_TIMEOUT_FRAMES = 1.0, 2.5
# Between sampled frames a runner moves by most of a box's width, so boxes are widened by this fraction for matching.
_MATCH_MARGIN = 0.5
# Far above ByteTrack's default, because a broken track costs re-identification less than one that holds two people.
_MIN_MATCH_IOU = 0.35


class PersonDetector:
    """An object detection model of `transformers`, which is loaded on first use and runs on a GPU if there is one."""

    def __init__(self, location: str, min_score: float) -> None:
        """Checks the form of `location`, which is hf://owner/name or a directory. Boxes need `min_score`."""
        self._location, self._min_score = location, min_score
        self._empty_thumbnail: np.ndarray | None = None
        if is_hub_id(location):
            self._repository, self._revision = parse_hub_id(location)
        elif os.path.isdir(os.path.expanduser(location)):
            self._repository, self._revision = os.path.abspath(os.path.expanduser(location)), "main"
        else:
            raise InputError(f"--detector={location} is not a directory. A model on the hub is hf://owner/name.")

    def detect_people(self, frame: Frame) -> Detections:
        """Returns the people in `frame`, in its pixels. The model is skipped while an empty scene does not change."""
        pixels = frame.load()
        if pixels is None:
            return np.empty((0, 5))
        image = pixels.render().convert("RGB")
        thumbnail = np.asarray(image.resize(_THUMBNAIL_SIZE, Image.Resampling.BOX), np.int16)
        if self._empty_thumbnail is not None and np.abs(thumbnail - self._empty_thumbnail).max() < _MIN_CHANGE:
            return np.empty((0, 5))
        detections = self._run_model(image, pixels.image.size)
        self._empty_thumbnail = None if len(detections) else thumbnail
        return detections

    def _run_model(self, image: Image.Image, frame_size: tuple[int, int]) -> Detections:
        processor, model, person_labels = self._components
        torch, size = import_video_library("torch"), dict(processor.size)
        if size.get("shortest_edge") and size.get("longest_edge"):  # Enlarging 480 rows to 800 would triple the cost.
            size["shortest_edge"] = min(size["shortest_edge"], max(min(image.size), _MIN_INPUT_SIDE))
        with torch.inference_mode():
            outputs = model(**processor(image, size=size, return_tensors="pt").to(model.device))
            [result] = processor.post_process_object_detection(outputs, self._min_score, [frame_size[::-1]])
        detections = torch.column_stack([result["boxes"], result["scores"]]).cpu().numpy()
        return detections[np.isin(result["labels"].cpu().numpy(), person_labels)]

    @functools.cached_property
    def _components(self) -> tuple[Any, Any, list[int]]:
        """The image processor, the model, and its labels of people."""
        torch, transformers = import_video_library("torch"), import_video_library("transformers")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options = {"revision": self._revision, "trust_remote_code": False}
        try:
            limit_hub_timeout()
            processor = transformers.AutoImageProcessor.from_pretrained(self._repository, **options)
            model, report = transformers.AutoModelForObjectDetection.from_pretrained(
                self._repository, dtype=torch.float32, output_loading_info=True, **options
            )
        except Exception as error:  # The hub, its HTTP client and the model classes share no exception type.
            raise DependencyError(f"Cannot load --detector={self._location}: {error}") from error
        if report["missing_keys"]:
            raise DependencyError(f"--detector={self._location} lacks the weights {min(report['missing_keys'])}.")
        labels = [index for index, name in model.config.id2label.items() if name.lower() in _PERSON_LABELS]
        if not labels:
            raise DependencyError(f"--detector={self._location} has none of the labels {', '.join(_PERSON_LABELS)}.")
        return processor, model.to("cuda" if torch.cuda.is_available() else "cpu"), labels


class DetectionJournal:
    """A file with a CRC-32 and the detections on a line for each frame, from which an interrupted run is replayed."""

    def __init__(self, file: BinaryIO) -> None:
        """Takes a file that is open for reading and appending."""
        self._file = file
        file.seek(0)

    def get_detections(self, frame_number: int, detect: Callable[[], Detections]) -> Detections:
        """Returns the next line's detections if they are intact and of this frame, or else stores those of `detect`."""
        offset = self._file.tell()
        checksum, _, line = self._file.readline().partition(b" ")
        if checksum != b"%08x" % zlib.crc32(line) or not line.startswith(b"[%d, " % frame_number):
            line = json.dumps([frame_number, detect().astype(float).round(3).tolist()]).encode() + b"\n"
            self._file.truncate(offset)
            self._file.write(b"%08x %b" % (zlib.crc32(line), line))
            self._file.flush()
        return np.array(json.loads(line)[1]).reshape(-1, 5)


class PersonTracker:
    """ByteTrack, with timestamps, for the sampled frames of one video."""

    def __init__(self, frames_per_second: float, min_score: float) -> None:
        """Takes the rate of the sampled frames, and the score to start or crop a track. Any score keeps it alive."""
        trackers = import_video_library("trackers")
        timeout_seconds = max(_TRACK_TIMEOUT_SECONDS, _MIN_TRACK_TIMEOUT_FRAMES / frames_per_second)
        self._tracker = trackers.ByteTrackTracker(
            lost_track_buffer=math.ceil(30 * timeout_seconds),  # Its unit is 1/30 s at every rate.
            frame_rate=frames_per_second,
            track_activation_threshold=min_score,
            high_conf_det_threshold=min_score,
            minimum_consecutive_frames=1,
            minimum_iou_threshold=_MIN_MATCH_IOU,
            iou=trackers.BIoU(_MATCH_MARGIN),
        )
        self._min_score, self._previous_time = min_score, -math.inf

    def update_tracks(self, detections: Detections, time: float | None) -> tuple[list[int], Detections]:
        """Returns the ids, from 1, and the boxes of confident detections that continue a track, at `time` seconds."""
        if time is not None:
            time = self._previous_time = max(time, self._previous_time + 1e-3)  # The tracker rejects equal times.
        supervision = import_video_library("supervision")
        boxes = supervision.Detections(detections[:, :4], confidence=detections[:, 4])
        boxes = boxes.with_nms(_MAX_OVERLAP, class_agnostic=True, overlap_metric=supervision.OverlapMetric.IOS)
        boxes = self._tracker.update(boxes, timestamp=time)
        boxes = boxes[(boxes.tracker_id >= 0) & (boxes.confidence >= self._min_score)]
        return (boxes.tracker_id + 1).tolist(), np.column_stack([boxes.xyxy, boxes.confidence])
