"""Quantizes a graph's convolutions and dense layers to int8, from the weights alone.

A dense layer scales each row of its input at run time. Convolutions need fixed ranges to stay in int8 from one to the
next, and take them from generated images. The stem, the heads and the products of two activations stay in float32.
"""

import copy
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from hos_jax.inference.onnx.graph import (
    TRACED_BATCH_SIZE,
    Graph,
    Node,
    apply_elementwise,
    apply_operator,
    create_constant,
    reshape,
    sort_nodes,
    transpose,
)
from hos_jax.inference.onnx.runtime import CompiledGraph

# Without VNNI, x86 adds the uint8 x int8 products of adjacent input channels in 16 bits, which saturate if the two
# weights sum to more than 128. Rounding adds up to 2.
_MAX_PAIR_SUM = 126
_MIN_INPUT_CHANNELS = 8  # narrower layers gain no speed
_CALIBRATION_IMAGES = 4  # of each modality
_ELLIPSES_PER_IMAGE = 100


class _Statistics(NamedTuple):
    minimum: float
    maximum: float
    channel_means: np.ndarray


def quantize_graph(graph: Graph) -> None:
    """Rewrites the result of `create_embedding_graph` in place, with QuantizeLinear and DequantizeLinear nodes."""
    layers = [
        node
        for node in sort_nodes(graph.outputs.values(), enter_branches=False)
        if node.operator in ("Conv", "Gemm") and node.inputs[1].shape[1] >= _MIN_INPUT_CHANNELS
    ]
    convolutions = [node for node in layers if node.operator == "Conv" and node.attributes["group"] == 1]
    statistics = _measure_activations(graph, list(dict.fromkeys(node.inputs[0] for node in convolutions)))
    for node in convolutions:
        _quantize_convolution(node, statistics[node.inputs[0]].channel_means)
    for maps, (minimum, maximum, _) in statistics.items():
        scale = max(maximum - minimum, 1e-12) / 255
        maps.replace_with(_quantize_activations(copy.copy(maps), scale, round(-minimum / scale)))
    for node in layers:
        # A head has one row for an image and one for its mirror image.
        if node.operator == "Gemm" and node.shape[0] > 2 * TRACED_BATCH_SIZE:
            _quantize_dense(node)


def _draw_calibration_images(height: int, width: int, infrared: bool) -> np.ndarray:
    """Returns images of overlapping ellipses, which have the edges and scales of photographs. Half are blurred."""
    rng, (rows, columns) = np.random.default_rng(infrared), np.ogrid[:height, :width]
    images = np.full((_CALIBRATION_IMAGES, height, width, 3), 128.0)
    for image in images:
        for radius in 0.03 * width / np.sort(rng.uniform(0.05, 1, _ELLIPSES_PER_IMAGE)):
            mask = np.hypot((rows - rng.uniform(0, height)) / 2, columns - rng.uniform(0, width)) < radius
            image[mask] = rng.uniform(30, 225) + rng.normal(0, 0 if infrared else 15, 3)
    images[::2] = gaussian_filter(images[::2], 1, axes=(1, 2))
    return images.clip(0, 255).astype(np.uint8)


def _measure_activations(graph: Graph, nodes: list[Node]) -> dict[Node, _Statistics]:
    """Returns the statistics of each of the NCHW `nodes` on the calibration images. Each range includes 0."""
    if not nodes:
        return {}
    compiled = CompiledGraph(graph._replace(outputs={f"maps_{index}": node for index, node in enumerate(nodes)}))
    _, height, width, _ = graph.inputs["images"].shape
    samples = [
        [(maps.min(initial=0), maps.max(initial=0), maps.mean((0, 2, 3))) for maps in outputs]
        for infrared in (False, True)
        for outputs in compiled.iterate_outputs(_draw_calibration_images(height, width, infrared), infrared)
    ]
    statistics = {}
    for node, node_samples in zip(nodes, zip(*samples, strict=True), strict=True):
        minima, maxima, means = zip(*node_samples, strict=True)
        statistics[node] = _Statistics(min(minima), max(maxima), np.mean(means, 0))
    return statistics


def _quantize_activations(x: Node, scale: float, zero_point: int) -> Node:
    parameters = create_constant(scale, np.float32), create_constant(zero_point, np.uint8)
    quantized = Node("QuantizeLinear", (x, *parameters), x.shape, np.dtype(np.uint8))
    return Node("DequantizeLinear", (quantized, *parameters), x.shape, x.dtype)


def _round_windows(windows: np.ndarray) -> np.ndarray:
    """Rounds weights so that each window, the last axis, keeps its sum, which matters most for similar inputs."""
    if windows.shape[-1] == 1:
        return windows.round()
    levels = np.floor(windows)
    fractions = windows - levels
    rounded_up_counts = fractions.sum(-1, keepdims=True).round().astype(int)
    thresholds = np.take_along_axis(np.sort(fractions), -np.maximum(rounded_up_counts, 1), -1)
    return levels + ((fractions >= thresholds) & (rounded_up_counts > 0))


def _quantize_kernel(kernel: np.ndarray) -> tuple[Node, np.ndarray]:
    """Returns the node of an OIHW kernel with a scale for each output channel, and the error of each weight."""
    kernel = np.ascontiguousarray(kernel)
    bounds = np.maximum(np.abs(kernel), np.abs(kernel + np.roll(kernel, 1, 1)))
    scales = bounds.max((1, 2, 3), initial=1e-12) / _MAX_PAIR_SUM
    levels = _round_windows(kernel.reshape(*kernel.shape[:2], -1) / scales[:, None, None]).reshape(kernel.shape)
    inputs = create_constant(levels, np.int8), create_constant(scales), create_constant(np.zeros(len(scales), np.int8))
    node = Node("DequantizeLinear", inputs, kernel.shape, kernel.dtype, {"axis": 0})
    return node, levels * scales[:, None, None, None] - kernel


def _quantize_convolution(node: Node, channel_means: np.ndarray) -> None:
    """Quantizes the kernel, and subtracts from the bias the mean error that this causes."""
    maps, kernel, bias = node.inputs
    quantized, errors = _quantize_kernel(kernel.value)
    node.inputs = maps, quantized, create_constant(bias.value - errors.sum((2, 3)) @ channel_means, np.float32)


def _quantize_dense(node: Node) -> None:
    """Replaces a Gemm by a 1x1 convolution, for which OpenVINO has the faster int8 kernel."""
    x, kernel, bias = node.inputs
    (row_count, input_count), output_count = x.shape, node.shape[1]
    last_axis = create_constant([1], np.int64)
    maxima = apply_operator("ReduceMax", [apply_elementwise("Abs", x), last_axis], (row_count, 1))
    maxima = apply_elementwise("Max", maxima, create_constant(1e-12, np.float32))
    maps = transpose(reshape(apply_elementwise("Div", x, maxima), (1, row_count, 1, input_count)), (0, 3, 1, 2))
    inputs = _quantize_activations(maps, 1 / 127, 128), _quantize_kernel(kernel.value[..., None, None])[0]
    product = transpose(apply_operator("Conv", inputs, (1, output_count, row_count, 1)), (0, 2, 3, 1))
    node.replace_with(apply_elementwise("Add", apply_elementwise("Mul", reshape(product, node.shape), maxima), bias))
