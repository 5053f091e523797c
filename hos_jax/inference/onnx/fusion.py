"""Rewrites a graph into the operators that runtimes have fast kernels for."""

import collections
from typing import Any

import numpy as np

from hos_jax.inference.onnx.graph import Node, apply_operator, create_constant, sort_nodes

# A pattern is (operator, *operand patterns), a name that binds any node, or a number that matches a scalar constant.
_CENTRED = ("Sub", "x", ("Div", ("ReduceSum", "x", "axes"), "count"))
_VARIANCE = ("Div", ("ReduceSum", ("Mul", _CENTRED, _CENTRED), "axes"), "count")
_LAYER_NORM = ("Mul", _CENTRED, ("Reciprocal", ("Sqrt", ("Add", _VARIANCE, "epsilon"))))
_EXPONENTIALS = ("Exp", ("Sub", "x", ("ReduceMax", "x", "axes")))
_SOFTMAX = ("Div", _EXPONENTIALS, ("ReduceSum", _EXPONENTIALS, "axes"))
_GELU = ("Mul", "x", ("Add", 0.5, ("Mul", 0.5, ("Erf", ("Mul", "x", 0.5**0.5)))))
# Operators whose inputs are (x, weight, bias), with an output channel on the first axis of `weight`.
_AFFINE_OPERATORS = ("Conv", "Gemm", "LayerNormalization")


def fuse_operators(output: Node) -> None:
    """Fuses LayerNorm, softmax and GELU, and folds BatchNorm, biases, scales and strides into weights, in place."""
    for node in sort_nodes([output]):
        if fused := _fuse_pattern(node):
            node.replace_with(fused)
    nodes = sort_nodes([output])
    consumer_counts = collections.Counter(x for node in nodes for x in (*node.inputs, *node.branches.values()))
    for node in nodes:
        if node.operator in ("Add", "Sub", "Mul"):
            _fold_affine(node, consumer_counts)
        elif node.operator == "Conv":
            _fold_stride(node)


def _match_pattern(node: Node, pattern: Any) -> dict[str, Node]:
    """Returns the node of each name in `pattern`, or nothing if `node` does not match."""
    bindings: dict[str, Node] = {}
    return bindings if _bind_pattern(node, pattern, bindings) else {}


def _bind_pattern(node: Node, pattern: Any, bindings: dict[str, Node]) -> bool:
    if isinstance(pattern, str):
        bound = bindings.setdefault(pattern, node)
        return bound is node or (bound.is_constant and node.is_constant and np.array_equal(bound.value, node.value))
    if isinstance(pattern, float):
        return node.is_constant and not node.shape and node.value == np.float32(pattern)
    operator, *operands = pattern
    return node.operator == operator and all(
        _bind_pattern(x, operand, bindings) for x, operand in zip(node.inputs, operands, strict=True)
    )


def _fuse_pattern(node: Node) -> Node | None:
    if bindings := _match_pattern(node, _GELU):
        return apply_operator("Gelu", [bindings["x"]], node.shape)
    if bindings := _match_pattern(node, _SOFTMAX):
        return apply_operator("Softmax", [bindings["x"]], node.shape, axis=bindings["axes"].value.item())
    if bindings := _match_pattern(node, _LAYER_NORM):
        x, epsilon, channels = bindings["x"], bindings["epsilon"], node.shape[-1]
        is_last_axis = bindings["axes"].value.item() == len(x.shape) - 1
        if is_last_axis and _bind_pattern(bindings["count"], float(channels), {}) and epsilon.is_constant:
            scale, bias = (create_constant(np.full(channels, value, x.dtype)) for value in (1, 0))
            return apply_operator("LayerNormalization", [x, scale, bias], x.shape, epsilon=epsilon.value.item())
    return None


def _fold_affine(node: Node, consumer_counts: collections.Counter[Node]) -> None:
    """Folds a per-channel constant into the operator that `node` alone consumes."""
    layer, constant = node.inputs[::-1] if node.inputs[0].is_constant and node.operator != "Sub" else node.inputs
    if layer.operator not in _AFFINE_OPERATORS or not constant.is_constant or consumer_counts[layer] > 1:
        return
    channel_count = constant.shape[1 if layer.operator == "Conv" else -1] if constant.shape else 1
    if constant.value.size != channel_count or layer.shape != node.shape:
        return
    values, weight, bias = constant.value.ravel(), layer.inputs[1].value, layer.inputs[2].value
    if node.operator == "Mul":
        weight, bias = (weight.T * values).T, bias * values
    else:
        bias = bias + values if node.operator == "Add" else bias - values
    node.replace_with(layer)
    node.inputs = layer.inputs[0], create_constant(weight), create_constant(bias)


def _fold_stride(node: Node) -> None:
    """Turns a 1x1 convolution of every n-th position into a strided one."""
    maps, attributes = node.inputs[0], node.attributes
    if maps.operator != "Slice" or {*attributes["kernel_shape"], *attributes["strides"]} != {1}:
        return
    source, (starts, stops, axes, steps) = maps.inputs[0], (x.value.tolist() for x in maps.inputs[1:])
    if (starts, stops, axes) == ([0, 0], list(source.shape[2:]), [2, 3]) and not any(attributes["pads"]):
        node.inputs, node.attributes = (source, *node.inputs[1:]), attributes | {"strides": steps}
