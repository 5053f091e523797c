"""Forms that XLA runs faster on a CPU than the plain ones, above all in the backward pass."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from hos_jax.ops.device.transforms import create_axis_transform


def _constrain_row_major(x: Array) -> Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def multiply_bfloat16(left: Array, right: Array) -> Array:
    """Returns the float32 product of operands rounded to bfloat16.

    The layouts are constrained, or XLA folds neighbouring transposes into the product and then runs it in float32.
    """
    left, right = (_constrain_row_major(operand.astype(jnp.bfloat16)) for operand in (left, right))
    return _constrain_row_major(jnp.matmul(left, right, preferred_element_type=jnp.float32))


def transform_kernel(kernel: Array, height: int, width: int) -> Array:
    """Returns `kernel`, (size, size, in, out), in the basis for maps of `height` x `width`: (points, in, out)."""
    kernel_size = len(kernel)
    basis = np.kron(create_axis_transform(height, kernel_size).kernel, create_axis_transform(width, kernel_size).kernel)
    return jnp.matmul(basis, kernel.reshape(kernel_size * kernel_size, -1)).reshape(-1, *kernel.shape[2:])


def convolve_transformed(images: Array, kernel: Array, kernel_size: int) -> Array:
    """Convolves (B, H, W, C) with a transformed kernel, in float32 because Winograd's basis amplifies rounding."""
    batch_size, height, width, channels = images.shape
    vertical, horizontal = create_axis_transform(height, kernel_size), create_axis_transform(width, kernel_size)
    points, tiles = vertical.data.shape[:2]

    def transform_width(matrix: np.ndarray, rows: Array) -> Array:
        rows = rows.reshape(points * tiles, matrix.shape[1], -1)
        return jnp.broadcast_to(matrix, (len(rows), *matrix.shape)) @ rows

    x = vertical.data.reshape(-1, height) @ images.transpose(1, 2, 0, 3).reshape(height, -1)
    x = transform_width(horizontal.data.reshape(-1, width), x)
    x = x.reshape(points, tiles, len(horizontal.data), -1).swapaxes(1, 2).reshape(len(kernel), -1, channels)
    y = (x @ kernel).reshape(points, len(horizontal.data), tiles, -1).swapaxes(1, 2)
    y = transform_width(horizontal.output.reshape(width, -1), y)
    y = vertical.output.reshape(height, -1) @ y.reshape(points * tiles, -1)
    return y.reshape(height, width, batch_size, -1).transpose(2, 0, 1, 3)


def _extract_patches(images: Array, kernel_size: int, stride: int) -> Array:
    """Returns one row of `kernel_size * kernel_size * channels` values for each output pixel."""
    batch_size, height, width, channels = images.shape
    padded = jnp.pad(images, [(0, 0), *[(kernel_size // 2, kernel_size // 2)] * 2, (0, 0)])
    rows, columns = np.arange(0, height, stride), np.arange(0, width, stride)
    line = np.arange(batch_size)[:, None, None, None] * padded.shape[1] + rows[:, None, None] + jnp.arange(kernel_size)
    starts = jnp.stack(jnp.broadcast_arrays(line, columns[:, None] * channels), -1).reshape(-1, 2)
    lines = padded.reshape(-1, padded.shape[2] * channels)
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0, 1))
    patches = lax.gather(lines, starts, numbers, (1, kernel_size * channels), mode="promise_in_bounds")
    return patches.reshape(-1, kernel_size * kernel_size * channels)


def _extract_bfloat16_patches(images: Array, kernel_size: int, stride: int) -> Array:
    """Returns `_extract_patches` in bfloat16. Slices are faster here, on a uint16 view that XLA does not widen."""
    _, height, width, channels = images.shape
    bits = images.astype(jnp.bfloat16).view(jnp.uint16)
    padded = _constrain_row_major(jnp.pad(bits, [(0, 0), *[(kernel_size // 2, kernel_size // 2)] * 2, (0, 0)]))
    lines = jnp.stack([padded[:, :, offset : offset + width : stride] for offset in range(kernel_size)], 3)
    lines = _constrain_row_major(lines.reshape(*lines.shape[:3], -1))
    patches = jnp.stack([lines[:, offset : offset + height : stride] for offset in range(kernel_size)], 3)
    return patches.reshape(-1, kernel_size * kernel_size * channels).view(jnp.bfloat16)


def convolve_patches(images: Array, kernel: Array, stride: int, bfloat16: bool) -> Array:
    """Convolves (B, H, W, C). The kernel's gradient, and bfloat16, are faster as products with patches."""
    kernel_size = len(kernel)

    def convolve_plain(images: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            images,
            kernel,
            (stride, stride),
            [(kernel_size // 2, kernel_size // 2)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )

    def convolve_bfloat16(images: Array, kernel: Array) -> Array:
        batch_size, height, width, _ = images.shape
        patches = _extract_bfloat16_patches(images, kernel_size, stride)
        product = multiply_bfloat16(patches, kernel.reshape(patches.shape[1], -1))
        return product.reshape(batch_size, -(-height // stride), -(-width // stride), -1)

    def compute_gradients(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
        images, kernel = operands
        flat = cotangent.reshape(-1, cotangent.shape[-1])
        if bfloat16:
            kernel_gradient = multiply_bfloat16(flat.T, _extract_bfloat16_patches(images, kernel_size, stride)).T
        else:
            kernel_gradient = _extract_patches(images, kernel_size, stride).T @ flat
        if bfloat16 and stride == 1:
            image_gradient = convolve_bfloat16(cotangent, kernel[::-1, ::-1].mT)
        else:
            (image_gradient,) = jax.linear_transpose(lambda x: convolve_plain(x, kernel), images)(cotangent)
        return image_gradient, kernel_gradient.reshape(kernel.shape)

    forward = convolve_bfloat16 if bfloat16 else convolve_plain
    convolve = jax.custom_vjp(forward)
    convolve.defvjp(lambda *operands: (forward(*operands), operands), compute_gradients)
    return convolve(images, kernel)


def max_pool(images: Array) -> Array:
    """Returns the 3x3, stride 2 max-pool of (B, H, W, C) by selection, whose gradient needs no scatter."""
    for axis in (1, 2):
        before, size, after = images.shape[:axis], images.shape[axis], images.shape[axis + 1 :]
        lines = jnp.pad(
            images.reshape(np.prod(before), size, -1), [(0, 0), (0, size % 2), (0, 0)], constant_values=-jnp.inf
        )
        pairs = lines.reshape(len(lines), -1, 2, lines.shape[-1])
        best = jnp.pad(pairs[:, :-1, 1], [(0, 0), (1, 0), (0, 0)], constant_values=-jnp.inf)
        for candidate in (pairs[:, :, 0], pairs[:, :, 1]):
            best = jnp.where(candidate > best, candidate, best)
        images = best.reshape(*before, -1, *after)
    return images
