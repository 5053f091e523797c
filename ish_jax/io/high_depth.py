"""Reads samples of more than 8 bits, as thermal cameras write them, and scales them to 8 bits."""

import io
import struct
from typing import IO

import numpy as np
from PIL import Image

from ish_jax.io.errors import InputError

# The pixels in each tail of the histogram widen the range of the other pixels by at most _TAIL_MARGIN of it.
_TAIL_FRACTION, _TAIL_MARGIN = 0.01, 0.05
# Gaps are in units of the range of the other pixels.
_MAX_OUTLIER_FRACTION, _OUTLIER_GAP = 0.05, 2
_BACKGROUND_GAP = 10  # For a constant value that fills most of the image, and so may be a real background.
_MAX_DEFECT_WIDTH = 2  # in pixels


def estimate_range(values: np.ndarray) -> tuple[float, float]:
    """Estimates the range of a scene, excluding no-data values and dead or hot pixels.

    Args:
        values: Samples of any shape and real dtype. NaN and infinity are ignored.

    Returns:
        The values that map to black and to white. For an image without outliers, its minimum and maximum.

    Raises:
        InputError: If no value is finite.
    """
    ordered = np.sort(values[np.isfinite(values)]).astype(np.float64)
    if not ordered.size:
        raise InputError("every pixel is NaN, infinite or transparent")
    with np.errstate(over="ignore"):  # A no-data value can be the most negative float64.
        ordered = _drop_outlier_clusters(_drop_no_data_values(ordered))
        low, high = _get_inner_range(ordered, _TAIL_FRACTION)
        if high > low:
            margin = _TAIL_MARGIN * (high - low)
            ordered = ordered[(ordered >= low - margin) & (ordered <= high + margin)]
    return float(ordered[0]), float(ordered[-1])


def _get_inner_range(ordered: np.ndarray, tail_fraction: float) -> tuple[float, float]:
    tail_count = int(tail_fraction * len(ordered))
    return ordered[tail_count], ordered[-1 - tail_count]


def _drop_no_data_values(ordered: np.ndarray) -> np.ndarray:
    """Drops a frequent value at either end, with the tail beyond it, if it is far from the other values."""
    lowest, highest = _get_inner_range(ordered, _TAIL_FRACTION)
    start, stop = ordered.searchsorted(lowest, "right"), ordered.searchsorted(highest, "left")
    if start >= stop:
        return ordered
    low, high = _get_inner_range(ordered[start:stop], _TAIL_FRACTION)

    def is_no_data(value: float, gap: float) -> bool:
        fraction = np.mean(ordered == value)
        min_gap = (_OUTLIER_GAP if fraction < 0.5 else _BACKGROUND_GAP) * (high - low)
        return bool(fraction > _TAIL_FRACTION and gap > min_gap > 0)

    drops_lowest, drops_highest = is_no_data(lowest, low - lowest), is_no_data(highest, highest - high)
    return ordered[start if drops_lowest else 0 : stop if drops_highest else None]


def _drop_outlier_clusters(ordered: np.ndarray) -> np.ndarray:
    """Drops the values beyond a wide gap in either tail. The blurred edge of a real hot object leaves no such gap."""
    low, high = _get_inner_range(ordered, _MAX_OUTLIER_FRACTION)
    if high == low:
        return ordered
    clusters = np.split(ordered, np.flatnonzero(np.diff(ordered) > _OUTLIER_GAP * (high - low)) + 1)
    return max(clusters, key=len)


def convert_to_8_bits(samples: np.ndarray) -> Image.Image:
    """Scales high-depth samples by the image's own range, since a thermal camera uses a small part of its dtype.

    Args:
        samples: Shape (height, width, channels): gray, gray and alpha, RGB or RGBA.

    Returns:
        An image in mode L, LA, RGB or RGBA. Three equal channels are reduced to one. Thin defects are filled by
        `_fill_thin_defects`, and other NaN pixels are black.
    """
    has_alpha = samples.shape[2] in (2, 4)
    color = samples[..., :-1] if has_alpha else samples
    if all(np.array_equal(color[..., 0], color[..., index], equal_nan=True) for index in range(1, color.shape[2])):
        color = color[..., :1]
    low, high = estimate_range(color[samples[..., -1] > 0] if has_alpha else color)
    if color.shape[2] == 3 and color.dtype == np.uint16 and high - low >= 2**14:
        pixels = (color >> 8).astype(np.uint8)  # A color photograph that uses the 16-bit range keeps its exposure.
    else:
        values = color.astype(np.float64)
        _fill_thin_defects(values, low, high)
        clipped = np.nan_to_num(values, copy=False, nan=low).clip(low, high)
        pixels = np.rint((clipped - low) * (255 / (high - low or 1))).astype(np.uint8)
    if has_alpha:
        opaque = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
        pixels = np.dstack([pixels, np.rint(np.clip(samples[..., -1] / opaque, 0, 1) * 255).astype(np.uint8)])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _fill_thin_defects(values: np.ndarray, low: float, high: float) -> None:
    """Replaces dead or hot pixels, and no-data lines, with the nearest valid pixel, since clipping them leaves edges.

    Args:
        values: Shape (height, width, channels), modified in place.
        low: The start of the scene's range. A pixel is invalid if it is NaN, or more than that range outside it.
        high: The end of the range.
    """
    is_invalid = ~((values >= low - (high - low)) & (values <= high + (high - low))).all(2)
    if not is_invalid.any() or is_invalid.all():
        return
    from scipy import ndimage

    # A wider region is a masked background or a real object, and is only clipped.
    is_defect = is_invalid & ~ndimage.binary_opening(is_invalid, np.ones((_MAX_DEFECT_WIDTH + 1,) * 2, bool))
    if is_defect.any():
        rows, columns = ndimage.distance_transform_edt(is_invalid, return_distances=False, return_indices=True)
        values[is_defect] = values[rows[is_defect], columns[is_defect]]


def invert_samples(samples: np.ndarray) -> np.ndarray:
    """Reverses the order of the values of a white-is-zero image, keeping its dtype."""
    return -samples if samples.dtype.kind == "f" else ~samples


def read_flir_samples(image: Image.Image, max_pixels: int) -> np.ndarray | None:
    """Extracts the sensor's image from a FLIR radiometric JPEG, whose visible picture is a false-color rendering.

    The APP1 segments that start with "FLIR" hold an FFF file: a header, a directory of 32-byte entries, and records.

    Args:
        image: An opened JPEG.
        max_pixels: The size limit of the sensor's image.

    Returns:
        uint16 counts of shape (height, width), which increase with temperature, or None if the file has none.
    """
    segments = [data for name, data in getattr(image, "applist", ()) if name == "APP1" and data.startswith(b"FLIR\0")]
    container = b"".join(data[8:] for data in sorted(segments, key=lambda data: data[6]))
    if not container.startswith((b"FFF\0", b"AFF\0")):
        return None
    order = ">" if 100 <= int.from_bytes(container[20:24]) < 200 else "<"  # The format version shows the byte order.
    directory_offset, entry_count = struct.unpack_from(f"{order}II", container, 24)
    for index in range(entry_count):
        record_type, offset, length = struct.unpack_from(f"{order}H10xII", container, directory_offset + 32 * index)
        if record_type == 1:
            return _read_flir_record(container[offset : offset + length], max_pixels)
    return None


def _read_flir_record(record: bytes, max_pixels: int) -> np.ndarray:
    order = "<" if record.startswith(b"\2\0") else ">"
    width, height = struct.unpack_from(f"{order}HH", record, 2)
    data = record[32:]
    if not data.startswith(b"\x89PNG"):
        if len(data) < 2 * width * height:
            raise InputError("its FLIR sensor data is truncated or has an unsupported compression")
        return np.frombuffer(data, f"{order}u2", width * height).reshape(height, width).astype(np.uint16)
    png = Image.open(io.BytesIO(data), formats=["PNG"])
    if png.size != (width, height) or width * height > max_pixels:
        raise InputError("its FLIR sensor data is damaged")
    samples = np.asarray(png, np.uint16)
    # Most cameras write little-endian samples into the big-endian PNG. The wrong order is the noisier one.
    return min(samples, samples.byteswap(), key=lambda candidate: np.abs(np.diff(candidate.astype(np.int32))).sum())


def read_color_samples(image: Image.Image, file: IO[bytes]) -> np.ndarray | None:
    """Reads a multi-channel 16-bit PNG or PPM, which Pillow truncates to 8 bits.

    Args:
        image: The opened, not yet loaded image.
        file: The file that `image` was opened from.

    Returns:
        uint16 samples of shape (height, width, channels), or None if `image` is of another kind.
    """
    _, _, offset, arguments = image.tile[0]  # type: ignore[attr-defined]
    if image.format == "PNG" and arguments in ("RGB;16B", "RGBA;16B", "LA;16B"):
        import imagecodecs

        file.seek(0)
        return imagecodecs.png_decode(file.read())
    if image.format == "PPM" and image.mode == "RGB" and isinstance(arguments, tuple) and arguments[-1] > 255:
        file.seek(0)
        is_binary = file.read(2) == b"P6"
        file.seek(offset)
        count = image.height * image.width * 3
        samples = np.frombuffer(file.read(), ">u2", count) if is_binary else np.array(file.read().split()[:count], int)
        return samples.astype(np.uint16).reshape(image.height, image.width, 3)
    return None
