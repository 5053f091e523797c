"""Products, convolutions and the max-pool, in the precision and form that suit a device."""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array, lax

from hos_jax.ops.device import cpu
from ish_jax.io.errors import InputError

_CACHED_VALUES = 4 * 288 * 144 * 64  # input pixels times stem channels whose feature maps fit a CPU's cache


@dataclasses.dataclass(frozen=True)
class ComputePolicy:
    """How products and convolutions are computed.

    Attributes:
        bfloat16: Whether operands are rounded to bfloat16.
        cpu_forms: Whether to use the forms of `cpu.py`, which keep activations in float32.
    """

    bfloat16: bool = False
    cpu_forms: bool = False

    @property
    def precision(self) -> str:
        """`bfloat16` or `float32`."""
        return "bfloat16" if self.bfloat16 else "float32"

    @property
    def activation_dtype(self) -> jnp.dtype:
        """The dtype of feature maps. A CPU has no bfloat16 instructions besides products."""
        return jnp.dtype(jnp.bfloat16 if self.bfloat16 and not self.cpu_forms else jnp.float32)

    @property
    def batch_pixels(self) -> int:
        """The number of pixels that a device should embed at a time."""
        return 288 * 144 * (32 if self.cpu_forms else 256)

    def get_training_compiler_options(self) -> dict[str, str]:
        """Returns XLA's options for a training step, without those that this version of XLA lacks."""
        if not self.cpu_forms:
            return {}
        # The default schedule keeps more activations alive.
        options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
        if not self.bfloat16:  # Eigen has the faster float32 products, and YNNPACK the faster reductions.
            options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
        return {name: value for name, value in options.items() if _has_compiler_option(name, value)}

    @property
    def _lax_precision(self) -> lax.Precision | None:
        return None if self.bfloat16 or self.cpu_forms else lax.Precision.HIGHEST

    def count_chunks(self, images: Array, channels: int) -> int:
        """Returns the number of equal chunks of `images`, (B, H, W, 3), whose first stages each fit a CPU's cache."""
        if not self.cpu_forms:
            return 1
        batch_size, height, width, _ = images.shape
        max_size = max(1, _CACHED_VALUES // (height * width * channels))
        return next(n for n in range(1, batch_size + 1) if batch_size % n == 0 and batch_size // n <= max_size)

    def matmul(self, left: Array, right: Array, float32_output: bool = False) -> Array:
        """Returns `left @ right`.

        Args:
            left: (..., M, K).
            right: (K, N), or (..., K, N) with the leading axes of `left`.
            float32_output: Whether to return the float32 sums unrounded, as logits need, whatever the activation dtype.
        """
        if right.ndim == 2 and left.ndim > 2:
            product = self.matmul(left.reshape(-1, left.shape[-1]), right, float32_output)
            return product.reshape(*left.shape[:-1], -1)
        if self.bfloat16 and (self.cpu_forms or float32_output):
            return bfloat16_matmul(left.astype(jnp.float32), right.astype(jnp.float32), self.cpu_forms)
        dtype = self.activation_dtype
        return jnp.matmul(left.astype(dtype), right.astype(dtype), precision=self._lax_precision)

    def uses_transform(self, kernel: Array, stride: int) -> bool:
        """Returns whether a convolution with `kernel`, (size, size, in, out), runs in Winograd's or Fourier's basis."""
        min_channels = 256 if self.bfloat16 and len(kernel) == 3 else 64  # narrower ones are faster without
        return self.cpu_forms and stride == 1 and kernel.shape[2] >= min_channels

    def prepare_kernel(self, kernel: Array, images: Array, stride: int) -> Array:
        """Returns the part of `convolve` that does not depend on the pixels, so that embedding computes it once."""
        if self.uses_transform(kernel, stride):
            return cpu.transform_kernel(kernel, *images.shape[1:3])
        return kernel.astype(self.activation_dtype)

    def convolve(self, images: Array, prepared: Array, kernel_size: int, stride: int) -> Array:
        """Convolves (B, H, W, C) with a kernel from `prepare_kernel`, padded by `kernel_size // 2` as in PyTorch."""
        if prepared.ndim == 3:
            return cpu.convolve_transformed(images, prepared, kernel_size)
        if self.cpu_forms:
            is_wide = images.shape[-1] >= 64  # narrower ones, and the stem, gain no speed from rounding
            return cpu.convolve_patches(images, prepared, stride, self.bfloat16 and is_wide)
        return lax.conv_general_dilated(
            images.astype(prepared.dtype),
            prepared,
            (stride, stride),
            [(kernel_size // 2, kernel_size // 2)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=self._lax_precision,
        )

    def max_pool(self, images: Array) -> Array:
        """Returns the 3x3 max-pool of (B, H, W, C) with stride 2 and padding 1."""
        if self.cpu_forms:
            return cpu.max_pool(images)
        padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        return lax.reduce_window(images, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


FLOAT32 = ComputePolicy()


@functools.cache
def _has_compiler_option(name: str, value: str) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _multiply_bfloat16(left: Array, right: Array, cpu_forms: bool) -> Array:
    if cpu_forms:
        return cpu.multiply_bfloat16(left, right)
    return jnp.matmul(left.astype(jnp.bfloat16), right.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def bfloat16_matmul(left: Array, right: Array, cpu_forms: bool) -> Array:
    """Multiplies float32 arrays as bfloat16, with float32 sums.

    The backward pass rounds the cotangent too, because a product is fast only if both operands are bfloat16.
    """
    return _multiply_bfloat16(left, right, cpu_forms)


def _matmul_forward(left: Array, right: Array, cpu_forms: bool) -> tuple[Array, tuple[Array, Array]]:
    operands = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return _multiply_bfloat16(*operands, cpu_forms), operands


def _matmul_backward(cpu_forms: bool, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    (left, right), cotangent = operands, cotangent.astype(jnp.bfloat16)
    left_gradient = _multiply_bfloat16(cotangent, right.mT, cpu_forms)
    if cpu_forms and cotangent.size < left.size:  # there a transpose is a copy, so take it of the smaller operand
        return left_gradient, _multiply_bfloat16(cotangent.mT, left, cpu_forms).mT
    return left_gradient, _multiply_bfloat16(left.mT, cotangent, cpu_forms)


bfloat16_matmul.defvjp(_matmul_forward, _matmul_backward)


def select_compute_policy(precision: str = "auto") -> ComputePolicy:
    """Returns the fastest forms for the default device. `auto` selects bfloat16 where the hardware has it."""
    if precision not in ("auto", "float32", "bfloat16"):
        raise InputError(f"precision is {precision!r}; choose from auto, float32, bfloat16.")
    bfloat16 = _has_bfloat16() if precision == "auto" else precision == "bfloat16"
    return ComputePolicy(bfloat16=bfloat16, cpu_forms=jax.default_backend() == "cpu")


@functools.cache
def _has_bfloat16() -> bool:
    if jax.default_backend() == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return not capability.startswith(("5.", "6.", "7."))  # NVIDIA before Ampere, such as Colab's T4
