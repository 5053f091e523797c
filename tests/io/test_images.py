import os
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps, ImageSequence

from ish_jax.io.errors import InputError
from ish_jax.io.images import ImageCrop, decode, decode_images, list_image_sources, load_image

FILES = Path(__file__).parent / "files"
GRAY = np.linspace(0, 255, 32 * 16).reshape(32, 16).round().astype(np.uint8)
COLOR = np.stack([GRAY, GRAY[::-1], GRAY // 2], -1)
COUNTS = 29000 + 4 * GRAY.astype(np.uint16)


def load_pixels(source, **options):
    return np.asarray(load_image(source, **options)).astype(int)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *[(mode, "png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
        *[(mode, "tif") for mode in ("1", "L", "P", "RGB", "CMYK")],
        *[(mode, "jpg") for mode in ("L", "RGB", "CMYK")],
        *[("RGB", suffix) for suffix in ("bmp", "gif", "ppm", "webp", "avif", "jfif")],
    ],
)
def test_8_bit_file_decodes_to_pillow_pixels(mode, suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(COLOR).convert(mode).save(path)
    with Image.open(path) as image:
        expected = image.convert("RGB").resize((12, 20), Image.Resampling.LANCZOS)
    np.testing.assert_array_equal(decode(path, 20, 12), expected)


def test_heic_file_is_decoded(tmp_path):
    pillow_heif.from_pillow(Image.fromarray(COLOR)).save(tmp_path / "a.heic", quality=-1, chroma=444)
    np.testing.assert_allclose(load_pixels(tmp_path / "a.heic"), COLOR, atol=3)


@pytest.mark.parametrize("path", sorted((FILES / "thermal").iterdir()), ids=lambda path: path.name)
def test_thermal_file_matches_clean_file_except_at_defects(path):
    defect_count = {"dead_pixel": 1, "one_nan": 1, "no_data_column": 128}.get(path.stem, 0)
    difference = np.abs(load_pixels(path) - load_pixels(FILES / "thermal/clean.png"))
    assert np.count_nonzero(difference > 1) <= defect_count


@pytest.mark.parametrize("name", ["three_channels.png", "white_is_zero.tif", "celsius.tif"])
def test_opened_pil_image_matches_its_file(name):
    with Image.open(FILES / "thermal" / name) as image:
        np.testing.assert_array_equal(load_pixels(image), load_pixels(FILES / "thermal" / name))


@pytest.mark.parametrize(
    ("dtype", "offset", "gain"),
    [
        ("int8", -128, 1),
        ("int16", -500, 4),
        ("uint16", 0, 257),
        ("uint32", 2**31 - 500, 4),
        ("int32", -(2**30), 1),
        ("float16", 0, 0.25),
        ("float32", 20, 0.05),
        (">f8", 293, 0.05),
    ],
)
@pytest.mark.parametrize("layout", ["gray", "white_is_zero", "three_channels", "planar", "lzw"])
def test_tiff_of_any_sample_type_is_scaled_by_its_range(dtype, offset, gain, layout, tmp_path):
    samples = (offset + gain * (255 - GRAY if layout == "white_is_zero" else GRAY).astype(float)).astype(dtype)
    samples, options = {
        "gray": (samples, {}),
        "white_is_zero": (samples, {"photometric": "miniswhite"}),
        "three_channels": (np.dstack([samples] * 3), {"photometric": "rgb"}),
        "planar": (np.stack([samples] * 3), {"photometric": "rgb", "planarconfig": "separate"}),
        "lzw": (samples, {"compression": "lzw"}),
    }[layout]
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    np.testing.assert_array_equal(load_pixels(tmp_path / "a.tif"), GRAY)


def test_16_bit_png_ppm_and_array_keep_their_low_bits(tmp_path):
    three_channels, opaque = np.dstack([COUNTS] * 3), np.full_like(COUNTS, 65535)
    contents = [
        imagecodecs.png_encode(samples)
        for samples in (COUNTS, three_channels, np.dstack([COUNTS, opaque]), np.dstack([three_channels, opaque]))
    ]
    contents.append(b"P6 16 32 65535\n" + three_channels.astype(">u2").tobytes())
    contents.append(b"P5 16 32 65535\n" + COUNTS.astype(">u2").tobytes())
    for content in contents:
        (tmp_path / "a").write_bytes(content)
        np.testing.assert_array_equal(decode(tmp_path / "a", 32, 16)[..., 1], GRAY)
    np.testing.assert_array_equal(load_pixels(three_channels), GRAY)


def test_16_bit_color_photograph_keeps_its_exposure():
    np.testing.assert_array_equal(load_pixels((COLOR // 2 + 40).astype(np.uint16) * 257), COLOR // 2 + 40)


@pytest.mark.parametrize("seed", range(30))
def test_random_defects_do_not_set_the_range(seed):
    rng = np.random.default_rng(seed)
    with Image.open(FILES / "thermal/clean.png") as image:
        clean = np.asarray(image, np.float32) * rng.uniform(0.01, 1)
    span, damaged = np.ptp(clean), clean.copy()
    count = rng.integers(1, 40)
    damaged.flat[rng.integers(clean.size, size=count)] += (
        span * rng.uniform(1.2, 40, count) * rng.choice([-1, 1], count)
    )
    damaged[:, : rng.integers(0, 8)] = rng.choice([0, -9999, 65535, np.nan, np.inf, np.finfo(np.float32).min])
    difference = np.abs(load_pixels(Image.fromarray(damaged)) - load_pixels(Image.fromarray(clean)))
    assert difference[damaged == clean].max() <= 12


def test_thin_defects_are_filled_and_wider_regions_are_clipped():
    counts = COUNTS.astype(np.float32)
    counts[5, 5], counts[9, 9], counts[2:30, -2:], counts[20:23, 4:7] = 0, np.nan, -9999, 65535
    actual, expected = load_pixels(Image.fromarray(counts)), GRAY.copy()
    expected[20:23, 4:7] = 255
    assert np.abs(actual - expected).max() <= 9  # Adjacent rows differ by 8.


def test_masked_background_and_small_warm_object_keep_their_contrast():
    masked = np.zeros((64, 64), np.uint16)
    masked[:32, :16] = COUNTS
    np.testing.assert_array_equal(load_pixels(masked)[:32, :16], GRAY)
    scene = np.random.default_rng(0).integers(29000, 29020, (100, 100)).astype(np.uint16)
    scene[:20, :20] = np.linspace(29000, 30000, 400).reshape(20, 20)
    assert np.count_nonzero(load_pixels(scene) == 255) < 100


@pytest.mark.parametrize(("name", "size"), [("flir_e60.jpg", (320, 240)), ("flir_i7.jpg", (120, 120))])
def test_flir_jpeg_gives_sensor_image(name, size):
    image = load_image(FILES / name)
    assert (image.mode, image.size) == ("L", size)
    assert np.abs(np.diff(np.asarray(image, int))).mean() < 6  # The wrong byte order gives noise.


def test_flir_box_is_in_jpeg_coordinates():
    assert load_image(FILES / "flir_i7.jpg", (0, 120, 60, 120)).size == (30, 60)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_orientation_is_applied_before_the_box(orientation, suffix, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    reference = Image.fromarray(GRAY)
    reference.info["exif"] = exif.tobytes()
    expected = np.asarray(ImageOps.exif_transpose(reference))
    for pixels in (GRAY, COUNTS):
        Image.fromarray(pixels).save(path, exif=exif)
        np.testing.assert_array_equal(load_pixels(path), expected)
        assert load_image(ImageCrop(str(path), (2, 3, 5, 7))).size == (5, 7)
    Image.fromarray(GRAY).save(path, exif=exif)
    np.testing.assert_array_equal(load_pixels(path, box=(-4, 3, 9, 7)), expected[3:10, :5])
    np.testing.assert_array_equal(load_pixels(load_image(path)), expected)


def test_mistyped_exif_tag_does_not_affect_rotation():
    expected = load_pixels(FILES / "containers/rotated.jpg")
    assert expected.shape == (128, 64, 3)
    np.testing.assert_array_equal(load_pixels(FILES / "containers/rotated_mistyped_exif.jpg"), expected)


def test_transparent_pixels_become_white():
    with Image.open(FILES / "containers/alpha_0.png") as image:
        np.testing.assert_array_equal(load_pixels(image)[..., 0], 255 - np.asarray(image)[..., 3])


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tif"])
def test_multi_frame_file_is_rejected_with_frame_count(suffix, tmp_path):
    first, *others = (Image.fromarray(GRAY // divisor) for divisor in (1, 2, 3))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=others)
    with pytest.raises(InputError, match="has 3 frames"):
        load_image(tmp_path / f"a.{suffix}")


def test_thumbnails_do_not_count_as_frames(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(GRAY[::4, ::4], subfiletype=1)
        tiff.write(COUNTS)
    np.testing.assert_array_equal(load_pixels(tmp_path / "a.tif"), GRAY)
    image = Image.fromarray(COLOR)
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    assert load_image(tmp_path / "a.jpg").size == (16, 32)


def test_iterator_that_reuses_its_object_yields_each_frame():
    with Image.open(FILES / "containers/four_pages.tif") as image:
        frames = [load_pixels(frame) for frame in list_image_sources(ImageSequence.Iterator(image))]
        with pytest.raises(InputError, match="same frame"):
            list_image_sources(list(ImageSequence.Iterator(image)))
    np.testing.assert_array_equal(frames, tifffile.imread(FILES / "containers/four_pages.tif", key=range(4)))
    buffer = np.zeros((8, 8), np.uint8)
    arrays = list_image_sources(np.add(buffer, 1, out=buffer) for _ in range(3))
    assert [array[0, 0] for array in arrays] == [1, 2, 3]


def test_unloaded_pil_image_can_be_repeated_in_a_batch(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)).save(tmp_path / "a.png")
    expected = decode(tmp_path / "a.png", 8, 8)
    for _ in range(20):
        with Image.open(tmp_path / "a.png") as image:
            np.testing.assert_array_equal(list(decode_images([image] * 4, 8, 8)), [expected] * 4)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (Image.new("RGB", (8, 8)).crop((2, 2, 2, 6)), "empty"),
        (np.zeros((0, 8), np.uint8), "empty"),
        (np.zeros((3, 32, 16), np.uint8), "ambiguous"),
        (np.zeros((2, 3, 32, 16), np.uint8), "must be uint8 or uint16"),
        (np.zeros((32, 16, 3)), "got float64"),
        (Image.new("F", (8, 8), np.nan), "every pixel is NaN"),
        (ImageCrop(str(FILES / "thermal/clean.png"), (64, 0, 5, 5)), "covers no pixel"),
    ],
)
def test_invalid_source_is_rejected(source, cause):
    with pytest.raises(InputError, match=cause):
        load_image(list_image_sources(source)[0])


def test_eps_fifo_and_oversized_files_are_rejected(tmp_path):
    Image.fromarray(COLOR).save(tmp_path / "eps.jpg", "EPS")
    os.mkfifo(tmp_path / "fifo.jpg")
    Image.new("1", (1, 70_000)).save(tmp_path / "tall.png")
    Image.new("1", (8000, 8000)).save(tmp_path / "large\x1b.png")
    paths = [tmp_path / name for name in ("eps.jpg", "fifo.jpg", "tall.png", "large\x1b.png")]
    causes = ["eps.jpg: not an image", "fifo.jpg: not a regular", "tall.png: 1 x 70000", r"large\x1b.png: 8000 x 8000"]
    for line, cause in zip(decode_images(paths, 8, 8), causes, strict=True):
        assert cause in line


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["thermal/float64.tif", "thermal/three_channels.png", "containers/rotated.jpg", "flir_i7.jpg"]
)
def test_randomly_damaged_file_gives_an_image_or_input_error(name, tmp_path):
    rng, original, failure_count = np.random.default_rng(0), np.fromfile(FILES / name, np.uint8), 0
    for trial in range(60):
        content = original[: rng.integers(1, len(original))].copy() if trial % 3 == 0 else original.copy()
        content[rng.integers(min(len(content), 400 if trial % 2 else len(content)), size=4)] = rng.integers(256, size=4)
        content.tofile(tmp_path / "damaged")
        (result,) = decode_images([tmp_path / "damaged"], 8, 4)
        if isinstance(result, str):
            assert result.startswith(f"{tmp_path}/damaged: ")
            failure_count += 1
        else:
            assert result.shape == (8, 4, 3)
    assert failure_count >= 10


def test_io_package_does_not_import_jax():
    modules = ", ".join(f"ish_jax.io.{name}" for name in ("csv_reader", "discovery", "files", "images", "text", "tfds"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'jax' not in sys.modules"], check=True)
