"""The graph of a model's embedding, with the inputs and the output that model.onnx has."""

from collections.abc import Callable

import numpy as np
from jax import Array

from hos_jax.inference.onnx.fusion import fuse_operators
from hos_jax.inference.onnx.graph import TRACED_BATCH_SIZE, Graph, Node
from hos_jax.inference.onnx.translation import translate_function
from ish_jax.io.errors import InputError


class UnsupportedOperationError(InputError):
    """A user's backbone or recipe has an operation that has no translation to ONNX."""


def create_embedding_graph(embed: Callable[[Array, Array], Array], height: int, width: int) -> Graph:
    """Translates an embedding function.

    Args:
        embed: The result of `Model.create_plain_embedding`.
        height: The height of its images.
        width: The width of its images.

    Returns:
        A float32 graph from `images`, uint8 (batch, height, width, 3), and `infrared`, a scalar bool, to `embeddings`.

    Raises:
        UnsupportedOperationError: `embed` has an operation with no translation. The message names it.
    """
    inputs = {
        "images": Node("Input", (), (TRACED_BATCH_SIZE, height, width, 3), np.dtype(np.uint8)),
        "infrared": Node("Input", (), (), np.dtype(bool)),
    }
    try:
        output = translate_function(embed, list(inputs.values()))
    except NotImplementedError as error:
        raise UnsupportedOperationError(f"The model uses {error}, which has no translation to ONNX.") from error
    fuse_operators(output)
    return Graph(inputs, {"embeddings": output})
