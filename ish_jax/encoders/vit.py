"""DINOv2's vision transformer (Oquab et al. 2023) as pure functions of a parameter tree.

Axes: B images, H and W pixels, N tokens (the class token, then the patches row by row), C channels.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ish_jax.io.errors import InputError

PATCH_SIZE = 14

type Parameters = dict[str, Any]
# `matmul(left, right)` with a float32 result. The caller's choice sets the precision of every product.
type Matmul = Callable[[Array, Array], Array]


def get_stem_shapes(channels: int, grid_height: int, grid_width: int) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each parameter of `embed_patches`."""
    return {
        "patch_kernel": (PATCH_SIZE * PATCH_SIZE * 3, channels),
        "positions": (grid_height, grid_width, channels),
        "class_token": (channels,),
    }


def get_block_shapes(channels: int) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each parameter of `apply_block`."""
    vectors = ("norm1_scale", "norm1_bias", "norm2_scale", "norm2_bias", "attention_scale", "mlp_scale")
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(vectors, (channels,))
    for name, inputs, outputs in (("qkv", 1, 3), ("output", 1, 1), ("fc1", 1, 4), ("fc2", 4, 1)):
        shapes[f"{name}_kernel"] = (inputs * channels, outputs * channels)
        shapes[f"{name}_bias"] = (outputs * channels,)
    return shapes


def embed_patches(parameters: Parameters, images: Float[Array, "B H W 3"], matmul: Matmul) -> Float[Array, "B N C"]:
    """Turns images into tokens.

    Args:
        parameters: Arrays with the shapes of `get_stem_shapes`.
        images: (B, H, W, 3) in ImageNet's normalised units. H and W are multiples of `PATCH_SIZE`.
        matmul: The matrix product.

    Returns:
        The tokens, (B, N, C).
    """
    grid_height, grid_width, channels = parameters["positions"].shape
    patches = images.reshape(-1, grid_height, PATCH_SIZE, grid_width, PATCH_SIZE * 3).swapaxes(2, 3)
    tokens = matmul(patches.reshape(-1, PATCH_SIZE * PATCH_SIZE * 3), parameters["patch_kernel"])
    tokens = tokens.reshape(len(images), -1, channels) + parameters["positions"].reshape(-1, channels)
    return jnp.concatenate([jnp.broadcast_to(parameters["class_token"], (len(images), 1, channels)), tokens], 1)


def apply_block(
    parameters: Parameters, tokens: Float[Array, "B N C"], head_count: int, matmul: Matmul
) -> Float[Array, "B N C"]:
    """Applies one pre-norm transformer block with LayerScale. The residual stream stays in float32.

    Args:
        parameters: Arrays with the shapes of `get_block_shapes`.
        tokens: (B, N, C).
        head_count: The number of attention heads, which divides C.
        matmul: The matrix product.

    Returns:
        The updated tokens, (B, N, C).
    """

    def apply_dense(name: str, x: Array) -> Array:
        return matmul(x, parameters[f"{name}_kernel"]) + parameters[f"{name}_bias"]

    def apply_norm(name: str, x: Array) -> Array:
        return normalize_tokens(x) * parameters[f"{name}_scale"] + parameters[f"{name}_bias"]

    batch_size, token_count, channels = tokens.shape
    x = tokens.reshape(-1, channels)
    projected = apply_dense("qkv", apply_norm("norm1", x)).reshape(batch_size, token_count, 3, head_count, -1)
    query, key, value = projected.transpose(2, 0, 3, 1, 4)
    attention = jax.nn.softmax(matmul(query, key.mT) * (channels / head_count) ** -0.5)
    mixed = matmul(attention, value).swapaxes(1, 2).reshape(x.shape)
    x += parameters["attention_scale"] * apply_dense("output", mixed)
    hidden = apply_dense("fc1", apply_norm("norm2", x))
    x += parameters["mlp_scale"] * apply_dense("fc2", hidden * (0.5 + 0.5 * jax.lax.erf(hidden * 0.5**0.5)))
    return x.reshape(tokens.shape)


def normalize_tokens(tokens: Float[Array, "*B C"]) -> Float[Array, "*B C"]:
    """Returns LayerNorm of the last axis, without parameters and with DINOv2's epsilon."""
    centred = tokens - tokens.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-6)


def convert_weights(weights: Mapping[str, np.ndarray], grid_height: int, grid_width: int, depth: int) -> Parameters:
    """Converts the tensors of a `transformers` Dinov2Model.

    Args:
        weights: The tensors by their names in model.safetensors.
        grid_height: The number of patch rows that the position embeddings are interpolated to.
        grid_width: The number of patch columns.
        depth: How many blocks to take, from the first.

    Returns:
        `stem` for `embed_patches`, a list of `blocks` for `apply_block`, and the final `norm`'s `scale` and `bias`.

    Raises:
        InputError: A tensor is missing.
    """

    def get_tensor(name: str) -> np.ndarray:
        if name not in weights:
            raise InputError(f"it has no entry {name}")
        return np.asarray(weights[name], np.float32)

    def convert_block(prefix: str) -> Parameters:
        layers = {
            "qkv": [f"attention.attention.{name}" for name in ("query", "key", "value")],
            "output": ["attention.output.dense"],
            "fc1": ["mlp.fc1"],
            "fc2": ["mlp.fc2"],
        }
        block = {}
        for name, sources in layers.items():
            block[f"{name}_kernel"] = np.concatenate([get_tensor(f"{prefix}{key}.weight").T for key in sources], 1)
            block[f"{name}_bias"] = np.concatenate([get_tensor(f"{prefix}{key}.bias") for key in sources])
        for number, branch in enumerate(("attention", "mlp"), 1):
            block[f"norm{number}_scale"] = get_tensor(f"{prefix}norm{number}.weight")
            block[f"norm{number}_bias"] = get_tensor(f"{prefix}norm{number}.bias")
            block[f"{branch}_scale"] = get_tensor(f"{prefix}layer_scale{number}.lambda1")
        return block

    positions = get_tensor("embeddings.position_embeddings")[0]
    side, channels = round((len(positions) - 1) ** 0.5), positions.shape[1]
    rows, columns = _compute_bicubic_matrix(side, grid_height), _compute_bicubic_matrix(side, grid_width)
    grid = np.einsum("hy,wx,yxc->hwc", rows, columns, positions[1:].reshape(side, side, channels), optimize=True)
    patch_kernel = get_tensor("embeddings.patch_embeddings.projection.weight").transpose(2, 3, 1, 0)
    return {
        "stem": {
            "patch_kernel": patch_kernel.reshape(-1, channels),
            "positions": grid + get_tensor("embeddings.patch_embeddings.projection.bias"),
            "class_token": get_tensor("embeddings.cls_token")[0, 0] + positions[0],
        },
        "blocks": [convert_block(f"encoder.layer.{index}.") for index in range(depth)],
        "norm": {"scale": get_tensor("layernorm.weight"), "bias": get_tensor("layernorm.bias")},
    }


def _compute_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Returns PyTorch's bicubic weights, (output_size, input_size). They have a = -0.75; jax.image has -0.5."""
    centres = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    sources = np.arange(-2, input_size + 2)
    distance = np.abs(centres[:, None] - sources)
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (distance - 1) * (distance - 2) ** 2
    weights = np.select([distance <= 1, distance < 2], [near, far])
    return (weights @ np.eye(input_size)[sources.clip(0, input_size - 1)]).astype(np.float32)
