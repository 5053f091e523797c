"""Writes small videos in which a rectangle stands for a person, and reads the command's output."""

import csv
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from hos_jax import crop

WIDTH, HEIGHT = 96, 64


def get_box(frame_number):
    """Returns the rectangle's (left, top, width, height), which moves to the right."""
    return 4 + frame_number % 60, 10, 16, 40


def get_color(frame_number):
    return 250, frame_number * 4 % 256, 100


def draw_frame(frame_number):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    left, top, width, height = get_box(frame_number)
    pixels[top : top + height, left : left + width] = get_color(frame_number)
    return pixels


def write_video(path, frames=10, codec="libx264rgb", milliseconds=None, configure=None, container_options=None):
    """Writes 10 frames per second, or frames at `milliseconds`. `frames` is a count or arrays. RGB is lossless."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = list(map(draw_frame, range(frames))) if isinstance(frames, int) else frames
    source_format = "gray16le" if frames[0].dtype == np.uint16 else "rgb24"
    with av.open(path, "w", container_options=container_options or {}) as container:
        x264_parameters = f"keyint=10:scenecut=0:{'qp=0' if codec == 'libx264rgb' else 'qp=5:bframes=2:b-adapt=0'}"
        options = {"x264-params": x264_parameters} if codec.startswith("libx264") else {}
        stream = container.add_stream(codec, 10, options)
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = source_format if codec in ("libx264rgb", "ffv1") else "yuv420p"
        if milliseconds:
            context.time_base = Fraction(1, 1000)
        if configure:
            configure(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), source_format)
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else 100 * index, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_frames(directory, frame_count, name="{}.png"):
    directory.mkdir(parents=True)
    for index in range(frame_count):
        Image.fromarray(draw_frame(index)).save(directory / name.format(index + 1))
    return directory


def write_boxes(path, frame_numbers=range(10), track_id=7):
    lines = [f"{number + 1},{track_id},{','.join(map(str, get_box(number)))},0.9,-1,-1,-1" for number in frame_numbers]
    path.write_text("\n".join(lines) + "\n")
    return path


def read_rows(output_directory):
    with (output_directory / "manifest.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def run_crop(output_directory, *arguments):
    """Runs the command on visible videos, unless `arguments` give another modality, and returns the manifest's rows."""
    crop.main([f"--out={output_directory}", "--modality=visible", *map(str, arguments)])
    return read_rows(output_directory)


def get_frames(rows):
    return [int(row["frame"]) for row in rows]


def assert_crops_show_rectangle(output_directory, rows, tolerance=0):
    """Checks that each row has its frame's box, and that its crop has that frame's color."""
    assert rows
    for row in rows:
        number = int(row["frame"])
        assert tuple(int(row[f"frame_{name}"]) for name in ("left", "top", "width", "height")) == get_box(number)
        pixels = np.asarray(Image.open(output_directory / row["path"]), int)
        assert pixels.shape == (40, 16, 3)
        error = pixels[4:-4, 4:-4].mean((0, 1)) - get_color(number) if tolerance else pixels - get_color(number)
        assert np.abs(error).max() <= tolerance, number
