"""Finds and tracks the people in videos, and writes their crops and a manifest."""

import argparse
import itertools
import math
from pathlib import Path
from typing import Any

from hos_jax.cli import command
from hos_jax.footage.options import DEFAULT_FPS, CropOptions, VideoInput
from ish_jax.io.errors import InputError
from ish_jax.io.text import parse_name

_VIDEO_FLAGS = VideoInput._fields[1:]


def main(arguments: list[str] | None = None) -> None:
    """Runs the command with `arguments`, or with those of the process."""
    options, groups = _parse_arguments(arguments)

    from hos_jax.footage.cropping import crop_video
    from hos_jax.footage.dependencies import DependencyError
    from hos_jax.footage.detection import PersonDetector
    from hos_jax.footage.store import open_store
    from ish_jax.io.files import is_bucket_path

    if not options.out or is_bucket_path(options.out):
        raise InputError(f"--out must be a local directory; got {options.out!r}.")
    sources = [source for locations, flags in groups for source in _list_videos(locations, **flags)]
    crop_options = CropOptions(*(getattr(options, name) for name in CropOptions._fields))
    detector = PersonDetector(options.detector, options.min_score / 2)
    track_count, crop_count, problems = 0, 0, list[str]()
    with open_store(Path(options.out).expanduser()) as store:
        for source in sources:
            try:
                result = crop_video(store, source, crop_options, detector)
            except DependencyError:
                raise
            except InputError as error:
                problems.append(str(error))
                continue
            except KeyboardInterrupt:
                raise KeyboardInterrupt("Interrupted. Run the same command to resume.") from None
            track_count, crop_count = track_count + result.track_count, crop_count + result.crop_count
            problems += result.problems
    if store.manifest.exists():
        print(f"Added {track_count} tracks with {crop_count} crops to {store.manifest}.")
    if problems:
        raise InputError("\n  ".join(problems))


def _create_parser() -> argparse.ArgumentParser:
    parser = command.create_parser("crop", __doc__)
    parser.usage = "%(prog)s --out=DIR [options] --modality=MODALITY VIDEO... [--modality=MODALITY VIDEO...]"
    parser.add_argument(
        "remainder", nargs=argparse.REMAINDER, metavar="VIDEO", help="a video, or a directory of videos or of frames"
    )
    parser.add_argument("--out", metavar="DIR", help="receives the crops and manifest.csv; what it holds is kept")
    parser.add_argument(
        "--fps", type=_parse_rate, help=f"frames to use per second (default: {DEFAULT_FPS:g}; with --boxes, all)"
    )
    group = parser.add_argument_group("flags for the videos that follow them")
    group.add_argument("--modality", help="visible or infrared")
    group.add_argument("--camera", metavar="NAME", help="default: each video is its own camera")
    group.add_argument("--frame_rate", type=_parse_rate, help="frames per second of a directory of frames")
    group.add_argument("--boxes", metavar="FILE", help="the next video's MOTChallenge file, in place of the detector")
    group = parser.add_argument_group("finding people")
    group.add_argument("--detector", metavar="MODEL", help="a hub id or a directory (default: %(default)s)")
    group.add_argument("--min_score", type=float, help="the score that a crop needs (default: %(default)s)")
    group.add_argument("--min_height", type=int, help="of a detected person, in pixels (default: %(default)s)")
    group.add_argument("--person_class", type=int, help="the class to keep, if --boxes has several")
    parser.set_defaults(**CropOptions()._asdict())
    return parser


def _parse_rate(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    try:
        rate = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        rate = math.nan
    if not 0 < rate < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, such as 7.5 or 30000/1001; got {text!r}")
    return rate


def _parse_arguments(arguments: list[str] | None) -> tuple[argparse.Namespace, list[tuple[list[str], dict[str, Any]]]]:
    """Returns the options, and each run of consecutive VIDEO arguments with its values of `_VIDEO_FLAGS`."""
    parser = _create_parser()
    options = parser.parse_args(arguments)
    groups: list[tuple[list[str], dict[str, Any]]] = []
    flags = dict.fromkeys(_VIDEO_FLAGS)
    while True:
        given_flags = {name: getattr(options, name) for name in _VIDEO_FLAGS if getattr(options, name) is not None}
        if not options.remainder:
            break
        flags = flags | {"boxes": None} | given_flags
        locations = list(itertools.takewhile(lambda argument: not argument.startswith("--"), options.remainder))
        remainder = options.remainder[len(locations) :]
        if remainder[:1] == ["--"]:
            locations, remainder = locations + remainder[1:], []
        groups.append((locations, flags))
        vars(options).update(dict.fromkeys(_VIDEO_FLAGS))
        parser.parse_args(remainder, options)
    for name, value in given_flags.items():  # A flag that is given only after the last video applies to all.
        if any(flags[name] is not None for _, flags in groups) or (name == "boxes" and len(groups) > 1):
            parser.error(f"--{name}={value} is followed by no video; put each --{name} before its videos")
        for _, flags in groups:
            flags[name] = value
    if options.out is None or not groups or any(flags["modality"] is None for _, flags in groups):
        parser.error("--out, --modality and a VIDEO after it are required")
    if not 0 < options.min_score < 1 or options.min_height < 1:
        parser.error("--min_score must be between 0 and 1, and --min_height at least 1")
    return options, groups


def _list_videos(
    locations: list[str], modality: str, camera: str | None, boxes: str | None, frame_rate: float | None
) -> list[VideoInput]:
    from hos_jax.data.table import get_modality_name, is_infrared, is_modality
    from hos_jax.footage.frames import expand_video_path
    from ish_jax.io.files import check_regular_file

    paths = [path for location in locations for path in expand_video_path(location)]
    infrared = is_infrared(modality)
    for path in paths:
        directory_name = path.name if path.is_dir() and is_modality(path.name) else path.parent.name
        if is_modality(directory_name) and directory_name != "Nir" and is_infrared(directory_name) != infrared:
            raise InputError(f"The directory name {directory_name!r} says that {path} is not --modality={modality}.")
    boxes_file = None if boxes is None else Path(boxes).expanduser()
    if boxes_file:
        check_regular_file(boxes_file)
        if len(paths) != 1:
            raise InputError(f"--boxes={boxes} is followed by {len(paths)} videos. Put one --boxes before each video.")
    camera = parse_name(camera or "", "--camera") or None
    return [VideoInput(path, get_modality_name(infrared), camera, boxes_file, frame_rate) for path in paths]


if __name__ == "__main__":
    command.run(main)
