"""`Dinov2Encoder`: image features from the pretrained DINOv2 (Oquab et al. 2023)."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from PIL import Image

from ish_jax.encoders import vit
from ish_jax.io.errors import InputError
from ish_jax.io.hub import download_file

# The commit is fixed because stored codes depend on the weights.
HUB_ID = "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
_MAX_SCALE = 4
_CHANNELS_PER_HEAD = 64
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The (rows, columns) of patches at scale 1. Each grid is compiled once, so there are few of them.
_PORTRAIT_GRIDS = ((9, 7), (10, 6), (12, 5), (14, 4))
_GRIDS = ((8, 8), *_PORTRAIT_GRIDS, *(grid[::-1] for grid in _PORTRAIT_GRIDS))
_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 8, 64

# Accelerators would otherwise round the operands, and an index would depend on the device that built it.
_matmul = partial(jnp.matmul, precision="highest")
_apply_block = jax.jit(partial(vit.apply_block, matmul=_matmul), static_argnames="head_count")


@jax.jit
def _embed_pixels(stem: vit.Parameters, pixels: UInt8[Array, "B H W 3"]) -> Float[Array, "B N C"]:
    return vit.embed_patches(stem, (pixels / 255 - jnp.array(_IMAGENET_MEAN)) / jnp.array(_IMAGENET_STD), _matmul)


@jax.jit
def _pool_tokens(norm: vit.Parameters, tokens: Float[Array, "B N C"]) -> Float[Array, "B 2*C"]:
    tokens = vit.normalize_tokens(tokens) * norm["scale"] + norm["bias"]
    parts = tokens[:, 0], tokens[:, 1:].mean(1)
    return jnp.hstack([part / jnp.linalg.norm(part, axis=1, keepdims=True) for part in parts]) * 0.5**0.5


class Dinov2Encoder:
    """Maps an image to a unit vector: DINOv2's class token and its mean patch token, with equal weights.

    Each image is resized to the grid of about `64 * scale ** 2` patches that is nearest to its aspect ratio.
    The weights are downloaded on first use.

    Args:
        scale: 1 resizes a square image to 112 pixels, and 2 to 224, which takes four times as long.
        hub_id: A repository of a `transformers` Dinov2Model of size small, base or large, as `owner/name@revision`.

    Attributes:
        cache_key: Identifies the encoder's features in the cache.
        draft_size: The side in pixels to which a large JPEG may be reduced while it is decoded.
    """

    def __init__(self, scale: int = 1, hub_id: str = HUB_ID) -> None:
        if scale not in range(1, _MAX_SCALE + 1):
            raise InputError(f"scale must be an integer from 1 to {_MAX_SCALE}; got {scale!r}.")
        self._scale, self._hub_id = int(scale), hub_id
        self.cache_key, self.draft_size = f"dinov2 1 {hub_id} {scale}", 256 * scale
        self._stems: dict[tuple[int, int], vit.Parameters] = {}

    @cached_property
    def _weights(self) -> dict[str, np.ndarray]:
        from safetensors.numpy import load_file

        return load_file(download_file(self._hub_id, "model.safetensors", "The features 'gist' need no download."))

    @cached_property
    def _parameters(self) -> vit.Parameters:
        depth = sum(name.endswith(".norm1.weight") for name in self._weights)
        return jax.device_put(vit.convert_weights(self._weights, 1, 1, depth))

    def _select_grid(self, image: Image.Image) -> tuple[int, int]:
        rows, columns = min(_GRIDS, key=lambda grid: abs(math.log(grid[0] * image.width / (grid[1] * image.height))))
        return self._scale * rows, self._scale * columns

    def _encode_batch(self, images: Sequence[Image.Image], grid: tuple[int, int], batch_size: int) -> Array:
        if grid not in self._stems:
            self._stems[grid] = jax.device_put(vit.convert_weights(self._weights, *grid, depth=0)["stem"])
        height, width = vit.PATCH_SIZE * grid[0], vit.PATCH_SIZE * grid[1]
        pixels = np.zeros((batch_size, height, width, 3), np.uint8)
        pixels[: len(images)] = [
            image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC) for image in images
        ]
        tokens = _embed_pixels(self._stems[grid], pixels)
        for block in self._parameters["blocks"]:
            tokens = _apply_block(block, tokens, head_count=tokens.shape[-1] // _CHANNELS_PER_HEAD)
        return _pool_tokens(self._parameters["norm"], tokens)

    def __call__(self, images: Sequence[Image.Image]) -> Float[np.ndarray, "images d"]:
        """Returns the (images, d) float32 features of one or more images. d is 768 for the default weights."""
        batch_size = _CPU_BATCH_SIZE if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH_SIZE
        grids = [self._select_grid(image) for image in images]
        order = sorted(range(len(images)), key=grids.__getitem__)
        results = []
        with jax.enable_x64(False):
            for grid, group in itertools.groupby(order, grids.__getitem__):
                for indices in itertools.batched(group, batch_size):
                    results.append(
                        (self._encode_batch([images[index] for index in indices], grid, batch_size), len(indices))
                    )
        return np.concatenate([np.asarray(features)[:count] for features, count in results])[np.argsort(order)]
