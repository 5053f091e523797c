"""The values of the flags of `python -m hos_jax.crop`. Importing this module imports no library."""

from pathlib import Path
from typing import NamedTuple

DEFAULT_FPS = 5.0


class VideoInput(NamedTuple):
    """A video file or frame directory, with the flags that may differ between videos.

    Attributes:
        path: The absolute path.
        modality: "visible" or "infrared".
        camera: The manifest's `camera`. The default is its `video`.
        boxes: A MOTChallenge file, which replaces the detector.
        frame_rate: Frames per second, if the frames have no timestamps.
    """

    path: Path
    modality: str
    camera: str | None = None
    boxes: Path | None = None
    frame_rate: float | None = None


class CropOptions(NamedTuple):
    """The flags that apply to all videos.

    Attributes:
        fps: The maximum number of frames to use per second. The default is `DEFAULT_FPS`, or all for given boxes.
        detector: A hub id or a directory.
        min_score: The detector's score that a crop needs. Half of it keeps a track alive.
        min_height: The height in pixels below which a detected person is not cropped.
        person_class: The class of people in a MOTChallenge file that has several.
    """

    fps: float | None = None
    detector: str = "hf://facebook/detr-resnet-50"
    min_score: float = 0.8
    min_height: int = 32
    person_class: int | None = None
