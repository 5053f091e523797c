"""Image descriptors: 512-d GIST and the 240-d block DCT of the paper's video experiment."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from PIL import Image

GIST_SIZE = (32, 32)
DCT_SIZE = (80, 64)
_BATCH_SIZE = 64
_BORDER = 4  # Mirrored pixels, so that the periodic filters do not join opposite edges.
_SCALES, _ORIENTATIONS, _GRID_SIZE = 4, 8, 4
_BLOCK_SIZE, _COEFFICIENTS = 16, 12


def _create_gabor_bank(size: int) -> Float[np.ndarray, "filters size size"]:
    """Returns transfer functions with the centers and widths of Oliva and Torralba (2001)."""
    vertical, horizontal = np.meshgrid(*2 * [np.fft.fftfreq(size)], indexing="ij")
    radius, angle = np.hypot(vertical, horizontal), np.arctan2(vertical, horizontal)
    centers = 0.3 / 1.85 ** np.arange(_SCALES)[:, None, None, None]
    relative_angles = angle + np.pi * np.arange(_ORIENTATIONS)[:, None, None] / _ORIENTATIONS
    relative_angles = (relative_angles + np.pi) % (2 * np.pi) - np.pi
    return np.exp(-3.5 * (radius / centers - 1) ** 2 - 2 * np.pi * relative_angles**2).reshape(-1, size, size)


def _normalize_contrast(images: Float[Array, "n size size"]) -> Float[Array, "n size size"]:
    """Removes the illumination and divides by the local contrast."""
    size = images.shape[-1]
    cycles = np.fft.fftfreq(size, 1 / size)
    low_pass = 0.5 ** ((cycles[:, None] ** 2 + cycles**2) / 4**2)

    def blur(x: Array) -> Array:
        return jnp.fft.ifft2(jnp.fft.fft2(x) * low_pass).real

    detail = jnp.log1p(images)
    detail -= blur(detail)
    return detail / (0.2 + jnp.sqrt(jnp.abs(blur(detail**2))))


@jax.jit
def compute_gist(images: UInt8[Array, "n 32 32"]) -> Float[Array, "n 512"]:
    """Returns the mean Gabor energy of gray images at 4 scales and 8 orientations, on a 4 x 4 grid."""
    count, side, _ = images.shape
    padded = jnp.pad(images.astype(jnp.float32), ((0, 0), (_BORDER, _BORDER), (_BORDER, _BORDER)), "symmetric")
    spectra = jnp.fft.fft2(_normalize_contrast(padded))

    def pool_energy(transfer: Array) -> Array:
        energy = jnp.abs(jnp.fft.ifft2(spectra * transfer))[:, _BORDER:-_BORDER, _BORDER:-_BORDER]
        return energy.reshape(count, _GRID_SIZE, side // _GRID_SIZE, _GRID_SIZE, side // _GRID_SIZE).mean((2, 4))

    energies = jax.lax.map(pool_energy, jnp.asarray(_create_gabor_bank(padded.shape[-1]), jnp.float32))
    return energies.swapaxes(0, 1).reshape(count, -1)


@jax.jit
def compute_block_dct(images: UInt8[Array, "n 80 64"]) -> Float[Array, "n 240"]:
    """Returns the 12 lowest frequencies after the mean, in zigzag order, of each of twenty 16 x 16 blocks."""
    count, height, width = images.shape
    blocks = (
        images.reshape(count, height // _BLOCK_SIZE, _BLOCK_SIZE, width // _BLOCK_SIZE, _BLOCK_SIZE).swapaxes(2, 3)
        / 255.0
    )
    zigzag = sorted(np.ndindex(_BLOCK_SIZE, _BLOCK_SIZE), key=lambda index: (sum(index), index[1 - sum(index) % 2]))
    rows, columns = np.array(zigzag[1 : 1 + _COEFFICIENTS]).T
    return jax.scipy.fft.dctn(blocks, axes=(3, 4), norm="ortho")[..., rows, columns].reshape(count, -1)


class DescriptorEncoder:
    """Applies a descriptor to images, after converting them to gray and resizing them.

    Args:
        compute_descriptors: `compute_gist` or `compute_block_dct`.
        size: The (height, width) of its input.
    """

    def __init__(self, compute_descriptors: Callable[..., Array], size: tuple[int, int]) -> None:
        self._compute_descriptors, self._size = compute_descriptors, size
        self.draft_size = 4 * max(size)  # A JPEG decodes much faster at a fraction of its size.

    def __call__(self, images: Sequence[Image.Image]) -> Float[np.ndarray, "images d"]:
        """Returns the (images, d) float32 descriptors."""
        results = []
        for batch in itertools.batched(images, _BATCH_SIZE):
            pixels = np.zeros((_BATCH_SIZE, *self._size), np.uint8)
            pixels[: len(batch)] = [
                image.convert("L").resize(self._size[::-1], Image.Resampling.BICUBIC) for image in batch
            ]
            with jax.enable_x64(False):  # The features must not depend on JAX_ENABLE_X64.
                results.append(self._compute_descriptors(pixels))
        return np.concatenate(results)[: len(images)]
