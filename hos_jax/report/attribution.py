"""Attributes the similarity of two images to positions in one of them, by element-wise Grad-CAM."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hos_jax.inference.model import Model, embed_pixels, preprocess_pixels, select_inference_variables
from hos_jax.model.backbones import get_backbone
from hos_jax.model.backbones.interface import TokenGrid, get_maps, replace_maps
from hos_jax.model.network import HOSNet, Variables


class Explanation(NamedTuple):
    """Maps on the (h, w) grid of the network's features, for B images.

    Attributes:
        grad_cam: Shape `[B, h, w]`, at least 0: how much each position raises the similarity.
        incidence: Shape `[B, h, w, M]`: the hyperedges, or None if the model has no HSL.
    """

    grad_cam: np.ndarray
    incidence: np.ndarray | None


def explain_similarity(model: Model, pixels: np.ndarray, infrared: bool, target_embeddings: np.ndarray) -> Explanation:
    """Computes the first-order loss of cosine similarity from replacing each position's features with the image's mean.

    The features are the last stage's output. For a ViT they are its last block's input, because only there do the
    patch tokens also reach the class token.

    Args:
        model: The model.
        pixels: uint8 images of the model's size, shape `[B, H, W, 3]`.
        infrared: The modality of all the images.
        target_embeddings: The embedding that each image is compared with, shape `[B, D]`.

    Returns:
        The maps of each image.
    """
    variables = select_inference_variables(model.stored)
    return Explanation(*jax.device_get(_explain(model.network, variables, pixels, infrared, target_embeddings)))


@functools.partial(jax.jit, static_argnames="network")
def _explain(network: HOSNet, variables: Variables, pixels: Array, infrared: bool, targets: Array) -> Any:
    images = preprocess_pixels(network.config, pixels)
    features: Any
    features, sown = network.apply(variables, images, infrared, method="extract_features", mutable="intermediates")
    last_stage = 1 + len(get_backbone(network.config).create_stages(network.execution, network.config))
    module_path = (f"stage{last_stage}" if isinstance(features, TokenGrid) else "heads",)

    def compute_similarity(gates: Array) -> Array:
        def scale_input(method: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
            if context.method_name == "__call__" and context.module.path == module_path:
                maps = get_maps(args[0])
                scaled = maps + gates[..., None] * (maps - maps.mean((1, 2), keepdims=True))
                args = (replace_maps(args[0], scaled.astype(maps.dtype)),)
            return method(*args, **kwargs)

        with nn.intercept_methods(scale_input):
            return (embed_pixels(network, variables, pixels, infrared, flip=False) * targets).sum()

    # The stripes give each row its own gradient, so it is not averaged over positions as in the original Grad-CAM.
    gradients = jax.grad(compute_similarity)(jnp.zeros(get_maps(features).shape[:3], jnp.float32))
    hypergraph = sown.get("intermediates", {}).get("hypergraph")
    return jax.nn.relu(gradients), hypergraph["incidence"][0] if hypergraph else None
