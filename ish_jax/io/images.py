"""Decodes image files, PIL images and arrays to upright 8-bit images."""

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ish_jax.io import high_depth
from ish_jax.io.errors import InputError
from ish_jax.io.files import check_regular_file
from ish_jax.io.text import escape_control_characters

# Incremented when some file decodes to other pixels, so that caches and indexes can detect stale entries.
DECODER_VERSION = 2
MAX_PIXELS = 50_000_000
MAX_SIDE = 65_535
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DECODE_CHUNK_SIZE = 256  # Bounds the number of decoded images that wait in memory.
# Pillow loads lazily and is not thread-safe, so threads that share an image take the lock that its id selects.
_IMAGE_LOCKS = [threading.Lock() for _ in range(61)]

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # MAX_PIXELS is stricter.

type Box = tuple[int, int, int, int]


@dataclasses.dataclass(frozen=True)
class ImageCrop:
    """A region of an image file.

    Attributes:
        path: The image file.
        box: (x, y, width, height) in pixels of the upright image. It is clipped to the image.
    """

    path: str
    box: Box

    def __str__(self) -> str:
        return f"{self.path}#{','.join(map(str, self.box))}"


type ImageSource = str | os.PathLike | ImageCrop | Image.Image | np.ndarray


class _Raster(NamedTuple):
    """Decoded pixels before orientation, cropping and scaling."""

    pixels: Image.Image | np.ndarray  # An array holds high-depth samples.
    orientation: int = 1
    displayed_size: tuple[int, int] | None = None  # The size that boxes refer to, if it is not that of `pixels`.


def get_source_path(source: ImageSource) -> str | None:
    """Returns the file that `source` is read from, or None for an image in memory."""
    if isinstance(source, ImageCrop):
        return source.path
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def load_image(source: ImageSource, box: Box | None = None, draft_size: int | None = None) -> Image.Image:
    """Decodes one image at full size.

    The EXIF orientation is applied, transparent pixels become white, and samples of more than 8 bits are scaled by
    `high_depth.convert_to_8_bits` after cropping. A FLIR radiometric JPEG gives its sensor's image.

    Args:
        source: A path, an `ImageCrop`, a PIL image (its current frame), or a uint8 or uint16 array of shape
            (height, width) or (height, width, channels) with channels in RGB or RGBA order. OpenCV's order is BGR.
        box: (x, y, width, height) of the region to return, in pixels of the upright image.
        draft_size: If given, an uncropped JPEG file may be decoded at a reduced size, with both sides at least this.

    Returns:
        A new image in mode L or RGB, without metadata.

    Raises:
        InputError: If the source is unreadable, empty, too large or a file of several frames. It names the file.
    """
    if isinstance(source, ImageCrop):
        box = box or source.box
    return DecodedImage(source, None if box else draft_size).render(box)


class DecodedImage:
    """An image that is decoded once, for rendering several regions of it. See `load_image` for the arguments."""

    def __init__(self, source: ImageSource, draft_size: int | None = None) -> None:
        path = get_source_path(source)
        self._error_prefix = "" if path is None else f"{source}: "
        if path is not None:
            check_regular_file(path)
        with self._report_errors():
            if path is not None:
                with open(path, "rb") as file:
                    self._raster = _read_file(file, draft_size)
            elif isinstance(source, Image.Image):
                with _IMAGE_LOCKS[id(source) % len(_IMAGE_LOCKS)]:
                    self._raster = _read_pil_image(source)
                    if self._raster.pixels is source:
                        self._raster = self._raster._replace(pixels=source.copy())
            else:
                self._raster = _read_array(np.asarray(source))

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the upright image, which boxes refer to."""
        pixels, orientation, displayed_size = self._raster
        width, height = displayed_size or (pixels.shape[1::-1] if isinstance(pixels, np.ndarray) else pixels.size)
        return (height, width) if orientation in (5, 6, 7, 8) else (width, height)

    def render(self, box: Box | None = None) -> Image.Image:
        """Returns the region `box`, or the whole image, as `load_image` does."""
        with self._report_errors():
            return _render(self._raster, box)

    @contextlib.contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # On damaged data the codecs raise many types that share no base class.
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise InputError(self._error_prefix + cause) from error


def _check_size(width: int, height: int) -> None:
    if not width or not height:
        raise InputError(f"the image is empty: {width} x {height} pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(f"{width} x {height} pixels exceeds the limit of {MAX_PIXELS:,}, or of {MAX_SIDE:,} per side")


def _check_frame_count(frame_count: int) -> None:
    if frame_count > 1:
        raise InputError(f"the file has {frame_count} frames; save each frame as a file, or pass them as PIL images")


def _read_file(file: IO[bytes], draft_size: int | None) -> _Raster:
    try:
        image = Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        file.seek(0)
        signature = file.read(12)
        if signature.startswith(_TIFF_SIGNATURES):  # Pillow has no mode for float16, float64 and other samples.
            return _read_tiff(file, _find_tiff_page(file))
        if signature[8:] not in _HEIF_BRANDS:
            raise InputError(f"not an image in a supported format ({', '.join(FORMATS)}, HEIC)") from None
        import pillow_heif

        file.seek(0)
        image = pillow_heif.HeifImageFile(file)
    # The additional images in a phone's MPO file are previews and gain maps.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        if image.format == "TIFF":
            image.seek(_find_tiff_page(file))
        else:
            _check_frame_count(image.n_frames)  # type: ignore[attr-defined]
    return _read_pil_image(image, draft_size)


def _find_tiff_page(file: IO[bytes]) -> int:
    """Returns the index of the only page that is not a thumbnail or a mask."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="image") as tiff:
        pages = [page.keyframe for page in tiff.pages]
    indices = [index for index, page in enumerate(pages) if page and not (page.is_reduced or page.is_mask)]
    _check_frame_count(len(indices))
    return indices[0] if indices else 0


def _read_tiff(file: IO[bytes], page_index: int) -> _Raster:
    """Reads a gray or RGB page with samples of any real type."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="image") as tiff:
        page: Any = tiff.pages[page_index]
        _check_size(page.imagewidth, page.imagelength)
        _check_frame_count(page.imagedepth)
        is_gray = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
        has_alpha = any(page.extrasamples)
        if page.samplesperpixel > 4 or (is_gray and page.samplesperpixel - has_alpha not in (1, 3)):
            raise InputError(f"the file has {page.samplesperpixel} bands; save each band as a file")
        if not (is_gray or page.photometric == tifffile.PHOTOMETRIC.RGB) or np.dtype(page.dtype).kind not in "uif":
            raise InputError(f"a TIFF of type {page.dtype} must have gray or RGB pixels with real samples")
        # The axes are planes, depth, height, width and interleaved samples.
        samples = np.moveaxis(page.asarray(maxworkers=1, squeeze=False)[:, 0], 0, 2)
        samples = samples.reshape(page.imagelength, page.imagewidth, -1)[..., : 4 if has_alpha else 3]
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            samples[..., 0] = high_depth.invert_samples(samples[..., 0])
        pixels = _read_array(samples).pixels if samples.dtype == np.uint8 else samples
        return _Raster(pixels, int(page.tags.valueof("Orientation", 1)))


def _read_pil_image(image: Image.Image, draft_size: int | None = None) -> _Raster:
    _check_size(*image.size)
    file = getattr(image, "fp", None) if getattr(image, "tile", None) else None  # None once the pixels are loaded.
    if file is not None and image.format == "TIFF":
        tags = image.tag_v2  # type: ignore[attr-defined]
        if max(tags.get(ExifTags.Base.BitsPerSample, [1])) > 8 or max(tags.get(ExifTags.Base.SampleFormat, [1])) > 1:
            return _read_tiff(file, image.tell())
    samples = high_depth.read_flir_samples(image, MAX_PIXELS)
    if samples is None and file is not None:
        samples = high_depth.read_color_samples(image, file)
    if samples is not None:
        return _Raster(samples, _get_orientation(image), image.size)
    if draft_size:
        image.draft(None, (draft_size, draft_size))
    image.load()  # Pillow applies a TIFF's orientation here, and deletes the tag.
    if not image.mode.startswith(("I", "F")):
        return _Raster(image, _get_orientation(image))
    samples = np.asarray(image)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        samples = high_depth.invert_samples(samples)
    return _Raster(samples, _get_orientation(image))


def _get_orientation(image: Image.Image) -> int:
    """Reads only the orientation tag. `ImageOps.exif_transpose` rewrites all tags, and fails on a mistyped one."""
    with contextlib.suppress(Exception):  # Viewers also show an image with unreadable EXIF data as it is stored.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return orientation[0] if isinstance(orientation, bytes | tuple) else int(orientation)
    return 1


def _read_array(array: np.ndarray) -> _Raster:
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if not has_image_shape or array.dtype.kind != "u" or array.dtype.itemsize > 2:
        raise InputError(
            f"an image array must be uint8 or uint16 with shape (H, W), (H, W, 3) or (H, W, 4); "
            f"got {array.dtype} with shape {array.shape}"
        )
    _check_size(array.shape[1], array.shape[0])
    if array.dtype != np.uint8:
        return _Raster(array.astype(np.uint16))
    return _Raster(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def _render(raster: _Raster, box: Box | None) -> Image.Image:
    """Orients, crops and scales a raster, and composites it over white."""
    pixels, orientation, displayed_size = raster
    if isinstance(pixels, np.ndarray):
        samples = np.atleast_3d(pixels)
        if orientation in (5, 6, 7, 8):
            samples = samples.swapaxes(0, 1)
            displayed_size = displayed_size and (displayed_size[1], displayed_size[0])
        samples = samples[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
        if box:
            left, top, right, bottom = _clip_box(box, (samples.shape[1], samples.shape[0]), displayed_size)
            samples = samples[top:bottom, left:right]
        image = high_depth.convert_to_8_bits(samples)
    else:
        image = pixels.transpose(_TRANSPOSITIONS[orientation]) if orientation in _TRANSPOSITIONS else pixels
        if box:
            image = image.crop(_clip_box(box, image.size))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if image.mode == "L" else "RGB")
    image.info.clear()
    return image


def _clip_box(box: Box, size: tuple[int, int], displayed_size: tuple[int, int] | None = None) -> Box:
    """Converts (x, y, width, height) in an image of `displayed_size` to (left, top, right, bottom) in one of `size`."""
    x, y, box_width, box_height = box
    width, height = displayed_size or size
    left, top, right, bottom = max(x, 0), max(y, 0), min(x + box_width, width), min(y + box_height, height)
    if left >= right or top >= bottom:
        raise InputError(f"the box (x, y, w, h) = {box} covers no pixel of the {width} x {height} image")
    return (
        left * size[0] // width,
        top * size[1] // height,
        -(-right * size[0] // width),
        -(-bottom * size[1] // height),
    )


def iterate_image_sources(images: Any) -> Iterator[ImageSource]:
    """Yields the images in an argument that may be one image or many.

    Args:
        images: One `ImageSource`, an array of shape (N, H, W) or (N, H, W, channels), or an iterable of sources. The
            items of a lazy iterable are copied, because it may reuse one object, as `ImageSequence.Iterator` does.

    Raises:
        InputError: If an array is not an image or a batch, or could be one channels-first image.
    """
    if isinstance(images, str | os.PathLike | ImageCrop | Image.Image):
        yield images
    elif hasattr(images, "ndim"):
        yield from _split_array(np.asarray(images))
    elif isinstance(images, list | tuple):
        animated = [id(image) for image in images if getattr(image, "is_animated", False)]
        if len(set(animated)) < len(animated):
            raise InputError(
                "The list holds one multi-frame PIL image several times, so every item is the same frame. "
                "Pass the ImageSequence.Iterator itself, or a copy() of each frame."
            )
        yield from images
    else:
        yield from map(_copy_source, images)


def list_image_sources(images: Any) -> list[ImageSource]:
    """Returns the items of `iterate_image_sources` as a list."""
    return list(iterate_image_sources(images))


def _split_array(array: np.ndarray) -> list[ImageSource]:
    if array.dtype.kind in "OU" or array.ndim == 4:
        return list(array)
    if array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)):
        return [array]
    if array.ndim != 3:
        raise InputError(f"An array of shape {array.shape} is neither an image nor a batch of images.")
    if len(array) in (3, 4):
        raise InputError(
            f"An array of shape {array.shape} is ambiguous. Transpose a channels-first image to (H, W, channels), "
            "or pass a batch of gray images as a list or with shape (N, H, W, 1)."
        )
    return list(array)


def _copy_source(source: ImageSource) -> ImageSource:
    if isinstance(source, Image.Image):
        with contextlib.suppress(InputError):  # The error recurs when the caller decodes it, and is reported there.
            return load_image(source)
    return np.array(source) if hasattr(source, "ndim") else source


def decode(source: ImageSource, height: int, width: int) -> np.ndarray:
    """Returns `load_image(source)` resized with Lanczos, as uint8 RGB of shape (height, width, 3)."""
    return np.asarray(load_image(source).resize((width, height), Image.Resampling.LANCZOS).convert("RGB"))


def decode_images(
    sources: Sequence[ImageSource], height: int, width: int, names: Sequence[str] = ()
) -> Iterator[np.ndarray | str]:
    """Applies `decode` to each source on all cores.

    Args:
        sources: The images.
        height: The output height in pixels.
        width: The output width in pixels.
        names: The name of each source, used in the error line of an image in memory.

    Yields:
        For each source in order, uint8 pixels of shape (height, width, 3), or a "name: cause" line if it is unreadable.
    """

    def try_decode(index: int) -> np.ndarray | str:
        try:
            return decode(sources[index], height, width)
        except InputError as error:
            if get_source_path(sources[index]) is not None:
                return escape_control_characters(str(error))
            return escape_control_characters(f"{names[index] if names else f'image {index}'}: {error}")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(sources), _DECODE_CHUNK_SIZE):
            yield from pool.map(try_decode, range(start, min(start + _DECODE_CHUNK_SIZE, len(sources))))


def create_decode_error(problems: Sequence[str]) -> InputError:
    """Returns one error that lists the "name: cause" lines in `problems`."""
    return InputError(f"{len(problems)} of the images cannot be read:\n  " + "\n  ".join(problems))


def check_readable(sources: Sequence[ImageSource]) -> None:
    """Decodes every source, and raises one InputError that names all of the unreadable ones."""
    problems = [result for result in decode_images(sources, 1, 1) if isinstance(result, str)]
    if problems:
        raise create_decode_error(problems)
