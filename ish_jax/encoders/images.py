"""Computes the feature vectors of image files, PIL images and arrays."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from PIL import Image
from tqdm import tqdm

from ish_jax.encoders.cache import BatchEncoder, CachedEncoder
from ish_jax.encoders.descriptors import DCT_SIZE, GIST_SIZE, DescriptorEncoder, compute_block_dct, compute_gist
from ish_jax.encoders.dinov2 import Dinov2Encoder
from ish_jax.io.errors import InputError
from ish_jax.io.images import ImageSource, create_decode_error, get_source_path, iterate_image_sources, load_image

type ImageEncoder = Callable[[Sequence[Image.Image]], ArrayLike]
_ENCODER_FACTORIES: dict[str, Callable[[], ImageEncoder]] = {
    "dinov2": Dinov2Encoder,
    "gist": partial(DescriptorEncoder, compute_gist, GIST_SIZE),
    "dct": partial(DescriptorEncoder, compute_block_dct, DCT_SIZE),
}
_MAX_BATCH_IMAGES, _MAX_BATCH_PIXELS = 256, 2**27


@cache
def get_image_encoder(name: str) -> ImageEncoder:
    """Returns the encoder called `name`. It is created once, so that its weights are loaded once."""
    if name not in _ENCODER_FACTORIES:
        raise InputError(f"features must be one of {', '.join(_ENCODER_FACTORIES)}, or a function; got {name!r}.")
    return _ENCODER_FACTORIES[name]()


def _encode_and_check(encoder: ImageEncoder, images: Sequence[Image.Image]) -> Float[np.ndarray, "images d"]:
    vectors = np.array(encoder(images), np.float32)
    if vectors.ndim != 2 or len(vectors) != len(images) or not vectors.size or not np.isfinite(vectors).all():
        raise InputError(f"The encoder must return finite values of shape ({len(images)}, d); got {vectors.shape}.")
    return vectors


def _decode_batches(sources: Iterable[ImageSource], draft_size: int | None) -> Iterator[list[Image.Image]]:
    """Yields decoded images. After an unreadable one it only checks the rest, and raises an error that names all."""
    batch, pixel_count, problems = [], 0, []
    for index, source in enumerate(sources):
        try:
            batch.append(load_image(source, draft_size=draft_size))
        except InputError as error:
            problems.append(str(error) if get_source_path(source) else f"image {index}: {error}")
            continue
        pixel_count += batch[-1].width * batch[-1].height
        if len(batch) == _MAX_BATCH_IMAGES or pixel_count > _MAX_BATCH_PIXELS:
            if not problems:
                yield batch
            batch, pixel_count = [], 0
    if problems:
        raise create_decode_error(problems)
    if batch:
        yield batch


def image_features(
    images: Iterable[ImageSource], features: str | ImageEncoder = "gist"
) -> Float[np.ndarray, "images d"]:
    """Computes a feature vector of each image, with a progress bar on a terminal.

    Args:
        images: Paths, PIL images, or uint8 or uint16 arrays of shape (H, W) or (H, W, channels), of any size.
            Channels are in RGB or RGBA order, so reverse OpenCV's BGR.
        features: "dinov2" (d = 768), "gist" (d = 512), "dct" (d = 240), or a function from a list of upright RGB PIL
            images to an (images, d) array. The features of "dinov2", and of a function that has a string attribute
            `cache_key`, are cached on disk.

    Returns:
        (images, d) float32 vectors.

    Raises:
        InputError: If there is no image, or some cannot be read. The message names them all.
    """
    encoder = features if callable(features) else get_image_encoder(features)
    encode: BatchEncoder = partial(_encode_and_check, encoder)
    if hasattr(encoder, "cache_key"):
        encode = CachedEncoder(encode, encoder.cache_key)
    results = []
    total = None if isinstance(images, str) else operator.length_hint(images)
    with tqdm(desc="Features", total=total, unit="image", disable=None, leave=False, delay=1) as progress:
        for batch in _decode_batches(iterate_image_sources(images), getattr(encoder, "draft_size", None)):
            results.append(encode([image.convert("RGB") for image in batch] if callable(features) else batch))
            progress.update(len(batch))
    if not results:
        raise InputError("There are no images.")
    return np.concatenate(results)
