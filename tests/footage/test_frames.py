"""Videos and frame directories give the right crops, or a message that names the cause."""

import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from hos_jax import crop
from ish_jax.io.errors import InputError
from ish_jax.io.images import load_image
from tests.footage.support import (
    assert_crops_show_rectangle,
    draw_frame,
    get_box,
    get_frames,
    read_rows,
    run_crop,
    write_boxes,
    write_frames,
    write_video,
)


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "avi", "ts", "flv", "h264"])
def test_containers_give_same_frames_and_times(tmp_path, output, boxes_flag, suffix):
    rows = run_crop(output, boxes_flag, write_video(tmp_path / f"a %d:b.{suffix}", codec="libx264"))
    assert [float(row["time"]) for row in rows] == [index / 10 for index in range(10)]
    assert_crops_show_rectangle(output, rows, tolerance=3)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_frame_rate_uses_timestamps(tmp_path, output, boxes_flag, suffix):
    milliseconds = [0, 30, 60, 90, 500, 530, 4000, 4100, 4200, 9000]
    video = write_video(tmp_path / f"a.{suffix}", milliseconds=milliseconds)
    rows = run_crop(output, boxes_flag, video)
    assert [round(1000 * float(row["time"])) for row in rows] == milliseconds
    assert_crops_show_rectangle(output, rows)
    assert get_frames(run_crop(tmp_path / "sampled", "--fps=5", boxes_flag, video)) == [0, 4, 6, 8, 9]


def test_time_increases_across_joined_recordings(tmp_path, output):
    video = write_video(tmp_path / "a.ts", 20, "libx264", container_options={"mpegts_flags": "initial_discontinuity"})
    video.write_bytes(2 * video.read_bytes())
    rows = run_crop(output, f"--boxes={write_boxes(tmp_path / 'boxes.txt', [0, 39])}", video)
    assert [row["time"] for row in rows] == ["0.0", "3.9"]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_rotated_video_is_cropped_upright(tmp_path, output, boxes_flag, degrees, is_mirrored):
    frames = [np.rot90(draw_frame(index)[:, :: -1 if is_mirrored else 1], -degrees // 90) for index in range(10)]
    video = write_video(
        tmp_path / "a.mp4", frames, configure=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored)
    )
    assert_crops_show_rectangle(output, run_crop(output, boxes_flag, video))


@pytest.mark.parametrize(("degrees", "expected_size"), [(0, (32, 40)), (90, (16, 80))])
def test_non_square_pixels_are_resampled(tmp_path, output, boxes_flag, degrees, expected_size):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees)

    frames = [np.rot90(draw_frame(index), -degrees // 90) for index in range(10)]
    row = run_crop(output, boxes_flag, write_video(tmp_path / "a.mp4", frames, configure=configure))[0]
    assert (row["frame_width"], row["frame_height"]) == ("16", "40")
    assert Image.open(output / row["path"]).size == expected_size


@pytest.mark.parametrize("fraction", [0.7, 0.85])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_truncated_video_is_reported_and_intact_frames_are_cropped(tmp_path, output, suffix, fraction):
    options = {"movflags": "faststart"} if suffix == "mp4" else {}
    video = write_video(tmp_path / f"a.{suffix}", 200, "libx264", container_options=options)
    content = video.read_bytes()
    video.write_bytes(content[: int(fraction * len(content))])
    arguments = f"--boxes={write_boxes(tmp_path / 'boxes.txt', range(0, 200, 7))}", video
    for _ in range(2):
        with pytest.raises(InputError, match=f"a.{suffix} is truncated"):
            run_crop(output, *arguments)
    assert 5 < len(read_rows(output)) < 29
    video.write_bytes(content)
    rows = run_crop(output, *arguments)
    assert get_frames(rows) == list(range(0, 200, 7))
    assert len({row["track"] for row in rows}) == 1
    assert_crops_show_rectangle(output, rows, tolerance=3)


def test_mp4_without_index_is_reported(tmp_path, output, boxes_flag):
    video = write_video(tmp_path / "a.mp4")
    video.write_bytes(video.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"a\.mp4 cannot be opened.*truncated"):
        run_crop(output, boxes_flag, video)


@pytest.mark.parametrize("packet_index", [11, 13, 15])
@pytest.mark.parametrize("codec", ["libx264rgb", "libx264"])
def test_frames_after_damage_keep_their_numbers(tmp_path, output, codec, packet_index):
    video = write_video(tmp_path / "a.mp4", 30, codec)
    with av.open(video) as container:
        packet = list(container.demux())[packet_index]
    with video.open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    with pytest.raises(InputError, match=r"a\.mp4 is damaged or truncated: \d+ frames were skipped"):
        run_crop(output, f"--boxes={write_boxes(tmp_path / 'boxes.txt', range(30))}", video)
    rows = read_rows(output)
    assert {*range(9), *range(20, 30)} <= set(get_frames(rows)) <= {*range(packet_index), *range(20, 30)}
    assert [round(10 * float(row["time"])) for row in rows] == get_frames(rows)
    assert_crops_show_rectangle(output, rows, tolerance=3)


@pytest.mark.parametrize(("name", "content"), [("a.mp4", b""), ("a.txt", 500 * b"1,2,3\n"), ("a.png", b"")])
def test_other_files_are_rejected(tmp_path, output, boxes_flag, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        run_crop(output, boxes_flag, tmp_path / name)


def test_frame_directory_is_read_in_natural_order(tmp_path, output):
    directory = write_frames(tmp_path / "frames", 12, "frame{}.png")
    (directory / "._frame1.png").write_bytes(b"resource fork")
    boxes_flag = f"--boxes={write_boxes(directory / 'boxes.txt', range(12))}"
    rows = run_crop(output, boxes_flag, directory)
    assert [row["time"] for row in rows] == 12 * [""]
    assert_crops_show_rectangle(output, rows)
    rows = run_crop(tmp_path / "timed", "--frame_rate=8/2", "--fps=1", boxes_flag, directory)
    assert [(row["frame"], row["time"]) for row in rows] == [("0", "0.0"), ("4", "1.0"), ("8", "2.0")]


@pytest.mark.parametrize("location", ["sequence", "sequence/img1"])
def test_sequence_file_gives_frame_rate(tmp_path, output, boxes_flag, location):
    write_frames(tmp_path / "sequence/img1", 10, "{:06d}.png")
    (tmp_path / "sequence/seqinfo.ini").write_text("\ufeff[Sequence]\r\nimDir=img1\r\nframeRate=20\r\n")
    assert run_crop(output, boxes_flag, tmp_path / location)[-1]["time"] == "0.45"


def test_frame_with_exif_rotation_is_cropped_upright(tmp_path, output):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (tmp_path / "frames").mkdir()
    Image.fromarray(np.rot90(draw_frame(59))).save(tmp_path / "frames/1.png", exif=exif)
    (tmp_path / "boxes.txt").write_text("1,1,63,10,16,40")  # beyond the stored image's width of 64
    [row] = run_crop(output, f"--boxes={tmp_path / 'boxes.txt'}", tmp_path / "frames")
    np.testing.assert_array_equal(Image.open(output / row["path"]), draw_frame(59)[10:50, 63:79])


def test_gap_in_frame_names_is_rejected_with_boxes(tmp_path, output, boxes_flag):
    (write_frames(tmp_path / "frames", 12) / "4.png").unlink()
    with pytest.raises(InputError, match=r"5\.png is image 4"):
        run_crop(output, boxes_flag, tmp_path / "frames")


def test_unreadable_frame_is_reported_and_others_are_cropped(tmp_path, output, boxes_flag):
    (write_frames(tmp_path / "frames", 10) / "4.png").write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"4\.png: not an image"):
        run_crop(output, boxes_flag, tmp_path / "frames")
    assert get_frames(read_rows(output)) == [0, 1, 2, 4, 5, 6, 7, 8, 9]


def test_16_bit_thermal_frames_are_scaled_like_images(tmp_path):
    samples = np.random.default_rng(0).integers(7000, 7200, (64, 96), np.uint16)
    samples[0, 0] = 65535
    (tmp_path / "frames").mkdir()
    Image.fromarray(samples).save(tmp_path / "frames/0.tif")
    expected = np.asarray(load_image(samples, get_box(0)))
    assert np.ptp(expected) == 255
    for source in tmp_path / "frames", write_video(tmp_path / "a.mkv", [samples], "ffv1"):
        row = run_crop(tmp_path / "crops", f"--boxes={write_boxes(tmp_path / 'boxes.txt', [0])}", source)[-1]
        np.testing.assert_array_equal(Image.open(tmp_path / "crops" / row["path"]), expected)


def test_memory_does_not_grow_with_length(tmp_path):
    def measure_peak(frame_count):
        video = write_video(tmp_path / f"{frame_count}.mp4", frame_count)
        boxes = write_boxes(tmp_path / "boxes.txt", range(frame_count))
        tracemalloc.start()
        try:
            crop.main([f"--out={tmp_path / str(frame_count)}", "--modality=ir", f"--boxes={boxes}", str(video)])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak(2)  # imports the libraries
    assert measure_peak(300) < measure_peak(30) + 100_000  # One frame has 18,432 bytes.
