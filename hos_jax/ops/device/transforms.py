"""Convolution with fewer products: Winograd's tiles for kernel size 3, a real Fourier basis above.

Along one axis both compute `output @ ((kernel @ weights) * (data @ signal))` with three constant matrices.
"""

import functools
from typing import NamedTuple

import numpy as np

# Small values, with reciprocals, keep the interpolation well conditioned. Infinity is the last point.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0, 2.0, -0.5)


class AxisTransform(NamedTuple):
    """A zero-padded, stride-1 correlation along one axis."""

    data: np.ndarray  # (points, tiles, size)
    kernel: np.ndarray  # (points, kernel_size)
    output: np.ndarray  # (size, points, tiles)


@functools.cache
def create_axis_transform(size: int, kernel_size: int) -> AxisTransform:
    """Returns the float32 matrices for an axis of length `size`."""
    transform = _create_winograd_transform(size) if kernel_size == 3 else _create_fourier_transform(size, kernel_size)
    return AxisTransform(*(matrix.astype(np.float32) for matrix in transform))


def _create_winograd_transform(size: int) -> AxisTransform:
    tile = min((2, 3, 4, 6), key=lambda tile: (tile + 2) * -(-size // tile))
    points, tiles = tile + 2, -(-size // tile)

    def create_vandermonde(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1]])

    data = np.zeros((points, tiles, tiles * tile + 2))
    output = np.zeros((tiles * tile, points, tiles))
    for index in range(tiles):
        start = index * tile
        data[:, index, start : start + points] = np.linalg.inv(create_vandermonde(points)).T
        output[start : start + tile, :, index] = create_vandermonde(tile).T
    return AxisTransform(data[..., 1 : size + 1], create_vandermonde(3), output[:size])


def _create_fourier_transform(size: int, kernel_size: int) -> AxisTransform:
    period = size + kernel_size // 2  # long enough that the circular convolution does not wrap
    data, kernel, output = [], [], []
    for frequency in range(period // 2 + 1):
        signal = np.exp(-2j * np.pi * frequency * np.arange(size) / period)
        weight = np.exp(2j * np.pi * frequency * (np.arange(kernel_size) - kernel_size // 2) / period)
        cos, sin = signal.real / period, -signal.imag / period
        if 2 * frequency % period == 0:
            data += [signal.real]
            kernel += [weight.real]
            output += [cos]
        else:  # Gauss's three real products for a complex one; the conjugate frequency doubles it
            data += [signal.real + signal.imag, signal.real, signal.imag]
            kernel += [weight.real, weight.imag - weight.real, weight.real + weight.imag]
            output += [2 * (cos - sin), -2 * sin, -2 * cos]
    return AxisTransform(np.array(data)[:, None], np.array(kernel), np.array(output).T[..., None])
