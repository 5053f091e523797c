"""Preprocessing, and the augmented views of a training batch. Both run on the device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, UInt8

from hos_jax.config import AugmentConfig

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
ERASED = np.array([0.4914, 0.4822, 0.4465], np.float32)  # the fill value of random erasing, in normalised units
# Channel mixes: the identity, each channel copied to all three, and luma.
_MIXES = np.stack([np.eye(3), *(np.tile(row, (3, 1)) for row in [*np.eye(3), (0.2989, 0.587, 0.114)])])
# The probability of each mix in the visible, channel and infrared views.
_MIX_PROBABILITIES = np.array(
    [(1, 0, 0, 0, 0), (0, 1 / 3, 1 / 3, 1 / 3, 0), (1 / 8, 1 / 4, 1 / 4, 1 / 4, 1 / 8)], np.float32
)
_ERASE_ATTEMPTS = 8  # the first rectangle that fits is used
_GRAY_PROBABILITIES = (0.6, 1.0, 0.6)  # of the same views, for `kind="gray"`
# Each view has uniform draws for: the shift (2), flip, invert, gamma, mix, fold, the fold's level, and erasing.
_DRAW_COUNT = 11 + 2 * _ERASE_ATTEMPTS
_FLIP_DRAW, _MIX_DRAW = 2, 5
_WEIGHT_DRAWS = slice(-3, None)  # shared with the last erasing attempts, which are almost never reached


def normalize_pixels(images: Array) -> Array:
    """Returns pixels (..., 3) from 0 to 255 in ImageNet's normalised units."""
    return (images.astype(jnp.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD


def stretch_contrast(images: UInt8[Array, "*B H W 3"]) -> UInt8[Array, "*B H W 3"]:
    """Returns each image with mean 118 and standard deviation 50, so that night and day scenes have one range."""
    pixels = images.astype(jnp.int32)  # an integer sum does not depend on the device's order of addition
    centred = pixels - pixels.sum((-3, -2, -1), keepdims=True) // np.prod(images.shape[-3:])
    deviation = jnp.sqrt(jnp.square(centred).mean((-3, -2, -1), keepdims=True, dtype=jnp.float32) + 1)
    return jnp.clip(118 + centred * (50 / deviation), 0, 255).astype(jnp.uint8)


def create_training_views(
    visible: UInt8[Array, "B H W 3"],
    infrared: UInt8[Array, "B H W 3"],
    seeds: Array,
    config: AugmentConfig,
    stretch: bool = False,
) -> tuple[Float[Array, "B H W 3"], ...]:
    """Preprocesses and augments a batch.

    Args:
        visible: (B, H, W, 3) uint8.
        infrared: (B, H, W, 3) uint8.
        seeds: (B, 2) uint32. Each pair has its own, so the result does not depend on the device count.
        config: The augmentations.
        stretch: `model.stretch_contrast`.

    Returns:
        The visible, channel and infrared views in normalised units, each (B, H, W, 3).
    """
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    draws = jax.vmap(lambda key: jax.random.uniform(key, (3, _DRAW_COUNT), jnp.float32), out_axes=1)(keys)
    if config.kind == "gray":  # Aligned cameras show one pose, which is evidence only if both images flip together.
        draws = draws.at[:, :, _FLIP_DRAW].set(draws[0, :, _FLIP_DRAW])
    augment_image = {"channel": _augment_channels, "gray": _augment_gray}[config.kind]
    return tuple(
        jax.vmap(functools.partial(augment_image, view=view, config=config, stretch=stretch))(images, draws[view])
        for view, images in enumerate((visible, visible, infrared))
    )


def _augment_channels(image: Array, draws: Array, view: int, config: AugmentConfig, stretch: bool) -> Array:
    """Returns one view by the authors' channel augmentation: black padding, and channels copied after normalisation."""
    image = _shift_and_flip(stretch_contrast(image) if stretch else image, draws, config.padding, "constant")
    result = _erase(normalize_pixels(_change_intensities(image.astype(jnp.float32), draws, config)), draws, config)
    mix_index = (draws[_MIX_DRAW] >= _MIX_PROBABILITIES[view].cumsum()[:-1]).sum()
    matrix = jnp.asarray(_MIXES, jnp.float32)[mix_index]
    return sum((result[..., channel, None] * matrix[:, channel] for channel in range(3)), jnp.float32(0))


def _augment_gray(image: Array, draws: Array, view: int, config: AugmentConfig, stretch: bool) -> Array:
    """Returns one view with a random gray mix and tone curve, applied before the contrast is stretched."""
    pixels = _shift_and_flip(image, draws, config.padding, "edge").astype(jnp.float32)
    weights = jax.nn.softmax(2 * jax.scipy.special.ndtri(draws[_WEIGHT_DRAWS].clip(1e-4, 1 - 1e-4)))
    gray = sum((pixels[..., channel, None] * weights[channel] for channel in range(3)), jnp.float32(0))
    pixels = jnp.where(draws[_MIX_DRAW] < _GRAY_PROBABILITIES[view], gray, pixels)
    image = jnp.round(_change_intensities(pixels, draws, config)).clip(0, 255).astype(jnp.uint8)
    return _erase(normalize_pixels(stretch_contrast(image) if stretch else image), draws, config)


def _shift_and_flip(image: Array, draws: Array, padding: int, padding_mode: str) -> Array:
    corner = (draws[:2] * (2 * padding + 1)).astype(int)
    padded = jnp.pad(image, [(padding, padding)] * 2 + [(0, 0)], padding_mode)
    image = lax.dynamic_slice(padded, (*corner, 0), image.shape)
    return jnp.where(draws[_FLIP_DRAW] < 0.5, image[:, ::-1], image)


def _change_intensities(pixels: Array, draws: Array, config: AugmentConfig) -> Array:
    invert, gamma, _, fold, level = draws[3:8]
    if config.gamma != 1:
        pixels = 255 * jnp.exp(config.gamma ** (2 * gamma - 1) * jnp.log(pixels / 255))
    if config.fold:
        pixels = jnp.where(fold < config.fold, jnp.minimum(2 * jnp.abs(pixels - (64 + 128 * level)), 255), pixels)
    if config.invert:
        pixels = jnp.where(invert < config.invert, 255 - pixels, pixels)
    return pixels


def _erase(image: Array, draws: Array, config: AugmentConfig) -> Array:
    if not config.erase:
        return image
    mask = _compute_erase_mask(draws[8:], image.shape[0], image.shape[1], config.erase)
    return jnp.where(mask[..., None], ERASED, image)


def _compute_erase_mask(draws: Array, height: int, width: int, probability: float) -> Array:
    """Returns random erasing's mask, (H, W): 2% to 40% of the area, with an aspect ratio of 0.3 to 3.3."""
    enable, top, left = draws[:3]
    area_draws, aspect_draws = draws[3:].reshape(2, -1)
    area, aspect = (0.02 + 0.38 * area_draws) * height * width, 0.3 + (1 / 0.3 - 0.3) * aspect_draws
    heights, widths = jnp.round(jnp.sqrt(area * aspect)), jnp.round(jnp.sqrt(area / aspect))
    fits = (heights < height) & (widths < width)
    first = fits.argmax()

    def compute_interval_mask(start: Array, length: Array, size: int) -> Array:
        offset = jnp.arange(size) - jnp.floor(start * (size - length + 1))
        return (offset >= 0) & (offset < length)

    mask = compute_interval_mask(top, heights[first], height)[:, None] & compute_interval_mask(
        left, widths[first], width
    )
    return mask & fits.any() & (enable < probability)
