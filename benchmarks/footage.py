"""Times `hos_jax.crop` and measures its peak memory, on a short video and on one ten times as long.

Both repeat the same frames. Given boxes measure decoding and writing alone. With --video, the detector runs too.
"""

import argparse
import contextlib
import itertools
import tempfile
from pathlib import Path

import av
import numpy as np

from benchmarks.timing import run_command
from ish_jax.io.text import format_table

FRAME_RATE, WIDTH, HEIGHT = 30, 640, 480
BOXES_SECONDS, DETECTOR_SECONDS = 10, 2
PEOPLE_PER_FRAME, TRACK_FRAME_COUNT = 3, 150


def read_images(video: Path | None) -> list[np.ndarray]:
    """Returns the RGB frames of the first `DETECTOR_SECONDS` of `video`, or of a moving texture."""
    frame_count = DETECTOR_SECONDS * FRAME_RATE
    if video is None:
        texture = np.random.default_rng(0).integers(256, size=(HEIGHT // 8, WIDTH // 8, 3), dtype=np.uint8)
        return [np.roll(texture.repeat(8, 0).repeat(8, 1), shift, 1) for shift in range(frame_count)]
    with av.open(video) as container:
        frames = itertools.islice(container.decode(video=0), frame_count)
        return [frame.to_ndarray(width=WIDTH, height=HEIGHT, format="rgb24") for frame in frames]


def write_inputs(images: list[np.ndarray], seconds: int) -> None:
    """Writes video.mp4, which repeats `images`, and boxes.txt to the current directory."""
    with av.open("video.mp4", "w") as container, open("boxes.txt", "w") as boxes:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast"}, width=WIDTH, height=HEIGHT)
        for index, image in enumerate(itertools.islice(itertools.cycle(images), seconds * FRAME_RATE)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            period, offset = divmod(index, TRACK_FRAME_COUNT)
            for person in range(PEOPLE_PER_FRAME):
                print(index + 1, period * PEOPLE_PER_FRAME + person, 150 * person + offset, 100, 64, 160, file=boxes)
        container.mux(stream.encode())


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", type=Path, help="footage of people, for the detector")
    video = parser.parse_args().video
    images = read_images(video)
    cases = [("--boxes", "--boxes=boxes.txt", BOXES_SECONDS)]
    if video:
        cases.append(("Detector", "", DETECTOR_SECONDS))
    rows = []
    for (name, flags, seconds), scale in itertools.product(cases, (1, 10)):
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            write_inputs(images, seconds * scale)
            wall_seconds, peak_gb = run_command(f"hos_jax.crop --out=crops --modality=visible {flags} video.mp4")
            crop_count = len(Path("crops/manifest.csv").read_text().splitlines()) - 1
        rows.append([name, seconds * scale, crop_count, wall_seconds, round(1000 * peak_gb)])
    print(format_table(rows, ["People from", "Video, s", "Crops", "Time, s", "Peak memory, MB"], "markdown", ".1f"))


if __name__ == "__main__":
    main()
