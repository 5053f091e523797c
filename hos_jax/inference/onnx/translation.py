"""Translates a traced JAX function into a graph of ONNX operators, primitive by primitive."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from onnx.helper import np_dtype_to_tensor_dtype

from hos_jax.inference.onnx.graph import (
    TRACED_BATCH_SIZE,
    Node,
    apply_elementwise,
    apply_operator,
    create_constant,
    expand,
    keep_layout,
    reshape,
    slice_axes,
    sort_nodes,
    transpose,
)

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
_ARITHMETIC = {
    **{name: name.title() for name in ("abs", "add", "and", "div", "erf", "exp", "floor", "log", "min", "mul", "neg")},
    **{name: name.title() for name in ("not", "or", "sign", "sqrt", "sub", "tanh")},
    "logistic": "Sigmoid",
}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
_IDENTITIES = ("copy", "stop_gradient", "optimization_barrier", "name")


def translate_function(function: Callable[..., jax.Array], inputs: Sequence[Node]) -> Node:
    """Traces `function` on the shapes and dtypes of `inputs`, and returns the node of its one result.

    Raises:
        NotImplementedError: The function uses a primitive that has no translation. The message names it.
    """
    traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(node.shape, node.dtype) for node in inputs))
    return _translate_jaxpr(traced, inputs)[0]


def _translate_jaxpr(closed: Any, inputs: Sequence[Node]) -> list[Node]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), map(create_constant, getattr(closed, "consts", ()))
    nodes = dict(zip(jaxpr.constvars, constants, strict=True)) | dict(zip(jaxpr.invars, inputs, strict=True))

    def get_node(variable: Any) -> Node:
        dtype = variable.aval.dtype
        return create_constant(variable.val, dtype) if isinstance(variable, Literal) else nodes[variable]

    for equation in jaxpr.eqns:
        results = _translate_equation(equation, [get_node(variable) for variable in equation.invars])
        nodes.update(zip(equation.outvars, [results] if isinstance(results, Node) else results, strict=True))
    return [get_node(variable) for variable in jaxpr.outvars]


def _translate_equation(equation: Any, inputs: list[Node]) -> Node | list[Node]:
    name, parameters, shape = equation.primitive.name, equation.params, equation.outvars[0].aval.shape
    if name in _CALLS:
        return _translate_jaxpr(parameters.get("jaxpr") or parameters["call_jaxpr"], inputs)
    if name in _IDENTITIES:
        return inputs
    if name == "scan":
        return _unroll_scan(equation, inputs)
    if name == "cond":
        return _translate_cond(parameters["branches"], *inputs)
    if name == "broadcast_in_dim":
        sizes = dict(zip(parameters["broadcast_dimensions"], inputs[0].shape, strict=True))
        return expand(reshape(inputs[0], [sizes.get(axis, 1) for axis in range(len(shape))]), shape)
    if name == "squeeze" or (name == "reshape" and parameters["dimensions"] is None):
        return reshape(inputs[0], shape)
    if name == "transpose":
        return transpose(inputs[0], parameters["permutation"])
    if all(node.is_constant for node in inputs) and math.prod(shape) % TRACED_BATCH_SIZE:
        values = equation.primitive.bind(*(node.value for node in inputs), **parameters)
        return [create_constant(value) for value in jax.tree.leaves(values)]
    if name in _ARITHMETIC:
        return apply_elementwise(_ARITHMETIC[name], *inputs)
    if name in _COMPARISONS:
        return apply_elementwise(_COMPARISONS[name], *inputs, dtype=bool)
    if name not in _RULES:
        raise NotImplementedError(f"the JAX primitive {name}")
    return _RULES[name](*inputs, **parameters)


def _unroll_scan(equation: Any, inputs: list[Node]) -> list[Node]:
    body, length = equation.params["jaxpr"], equation.params["length"]
    if equation.params["reverse"] or length % TRACED_BATCH_SIZE == 0:
        raise NotImplementedError("a scan in reverse or over the batch")
    # The scanned inputs and the stacked outputs come last, and have one more axis than in the body.
    carry_end = sum(len(node.shape) == aval.ndim for node, aval in zip(inputs, body.in_avals, strict=True))
    carry_count = sum(out.aval.ndim == aval.ndim for out, aval in zip(equation.outvars, body.out_avals, strict=True))
    constants, carry = inputs[: carry_end - carry_count], inputs[carry_end - carry_count : carry_end]
    scanned, steps = [_unstack(node, 0) for node in inputs[carry_end:]], []
    for index in range(length):
        results = _translate_jaxpr(body, [*constants, *carry, *(slices[index] for slices in scanned)])
        carry = results[:carry_count]
        steps.append(results[carry_count:])
    return carry + [_stack(*nodes, axis=0) for nodes in zip(*steps, strict=True)]


def _translate_cond(branches: Sequence[Any], index: Node, *operands: Node) -> list[Node]:
    if index.is_constant:
        return _translate_jaxpr(branches[int(index.value)], operands)
    if len(branches) != 2:
        raise NotImplementedError(f"a switch with {len(branches)} branches")
    condition = _convert_element_type(index, np.dtype(bool))

    def create(outputs: list[Node], _positions: list[int]) -> Node:
        attributes = {"else_branch": outputs[0], "then_branch": outputs[1]}
        # The operands count as inputs, so that they are computed once, before the branches.
        used = set(sort_nodes(outputs))
        inputs = (condition, *(node for node in sort_nodes(operands) if node in used and not node.is_constant))
        return Node("If", inputs, outputs[0].shape, outputs[0].dtype, attributes)

    results = [_translate_jaxpr(branch, operands) for branch in branches]
    return [keep_layout(outputs, create) for outputs in zip(*results, strict=True)]


def _convert_element_type(x: Node, new_dtype: np.dtype, **_: Any) -> Node:
    if x.dtype == new_dtype:
        return x
    if x.dtype.kind == "f" and new_dtype.kind == "u":  # Runtimes drop casts to an integer and back.
        x = apply_elementwise("Floor", x)
    return apply_elementwise("Cast", x, dtype=new_dtype, to=np_dtype_to_tensor_dtype(new_dtype))


def _maximum(*operands: Node, **_: Any) -> Node:
    for x, bound in (operands, operands[::-1]):
        if bound.is_constant and not bound.shape and x.dtype.kind == "f" and bound.value in (0, -np.inf):
            return x if bound.value else apply_elementwise("Relu", x)
    return apply_elementwise("Max", *operands)


def _select(condition: Node, *cases: Node) -> Node:
    if condition.dtype != bool:
        raise NotImplementedError("select_n with an integer index")
    return apply_elementwise("Where", condition, cases[1], cases[0])


def _reduce(operator: str, x: Node, axes: Sequence[int], **_: Any) -> Node:
    def create(inputs: list[Node], positions: list[int]) -> Node:
        # One axis at a time, because runtimes add in sequence, and a sum over a whole image would lose precision.
        result = inputs[0]
        for axis in sorted((positions[axis] for axis in axes), reverse=True):
            shape = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
            result = apply_operator(operator, [result, create_constant([axis], np.int64)], shape)
        return result

    return reshape(keep_layout([x], create), [size for axis, size in enumerate(x.shape) if axis not in axes])


def _concatenate(*operands: Node, dimension: int, **_: Any) -> Node:
    shape = list(operands[0].shape)
    shape[dimension] = sum(node.shape[dimension] for node in operands)
    return apply_operator("Concat", operands, shape, axis=dimension)


def _stack(*operands: Node, axis: int, **_: Any) -> Node:
    shape = (*operands[0].shape[:axis], 1, *operands[0].shape[axis:])
    return _concatenate(*(reshape(node, shape) for node in operands), dimension=axis)


def _split(x: Node, sizes: Sequence[int], axis: int) -> list[Node]:
    if x.is_constant:
        return [create_constant(part) for part in np.split(x.value, np.cumsum(sizes)[:-1], axis)]
    starts, stops, parts = [0] * len(x.shape), list(x.shape), []
    for size in sizes:
        stops[axis] = starts[axis] + size
        parts.append(slice_axes(x, starts, stops))
        starts[axis] += size
    return parts


def _unstack(x: Node, axis: int) -> list[Node]:
    return [reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in _split(x, [1] * x.shape[axis], axis)]


def _reverse(x: Node, dimensions: Sequence[int]) -> Node:
    bounds = [(size - 1, -1, -1) if axis in dimensions else (0, size, 1) for axis, size in enumerate(x.shape)]
    return slice_axes(x, *zip(*bounds, strict=True))


def _dynamic_slice(x: Node, *indices: Node, slice_sizes: Sequence[int]) -> Node:
    if not all(index.is_constant for index in indices):
        raise NotImplementedError("a dynamic_slice whose indices depend on the image")
    starts = np.clip([index.value for index in indices], 0, np.subtract(x.shape, slice_sizes))
    return slice_axes(x, starts, starts + slice_sizes)


def _dot_general(left: Node, right: Node, dimension_numbers: Any, **_: Any) -> Node:
    (left_contracted, right_contracted), (left_batch, right_batch) = dimension_numbers
    left_free = [axis for axis in range(len(left.shape)) if axis not in (*left_contracted, *left_batch)]
    right_free = [axis for axis in range(len(right.shape)) if axis not in (*right_contracted, *right_batch)]
    batch_shape = [left.shape[axis] for axis in left_batch]
    rows, columns = [left.shape[axis] for axis in left_free], [right.shape[axis] for axis in right_free]
    depth = math.prod(left.shape[axis] for axis in left_contracted)
    left = reshape(transpose(left, [*left_batch, *left_free, *left_contracted]), (*batch_shape, math.prod(rows), depth))
    right = transpose(right, [*right_batch, *right_contracted, *right_free])
    right = reshape(right, (*batch_shape, depth, math.prod(columns)))
    shape, maps = (*left.shape[:-1], right.shape[-1]), left.inputs[0] if left.operator == "Reshape" else left
    if batch_shape or not right.is_constant:
        product = apply_operator("MatMul", [left, right], shape)
    elif maps.attributes.get("perm") == list(_TO_NHWC) and maps.shape[-1] == depth:  # a 1x1 convolution
        product = transpose(_create_convolution(maps.inputs[0], right.value.T[..., None, None]), _TO_NHWC)
    else:
        bias = create_constant(np.zeros(shape[-1], right.dtype))
        product = apply_operator("Gemm", [left, transpose(right, (1, 0)), bias], shape, transB=1)
    return reshape(product, (*batch_shape, *rows, *columns))


def _create_window(
    operator: str, inputs: list[Node], channels: int, window: Sequence[int], strides: Sequence[int], padding: Any
) -> Node:
    """Returns the node of an operator that slides `window` over the NCHW maps `inputs[0]`."""
    sizes = (np.add(inputs[0].shape[2:], np.sum(padding, 1)) - window) // strides + 1
    shape, pads = (inputs[0].shape[0], channels, *sizes.tolist()), np.transpose(padding).ravel().tolist()
    return apply_operator(operator, inputs, shape, kernel_shape=list(window), strides=list(strides), pads=pads)


def _create_convolution(
    maps: Node, kernel: np.ndarray, strides: Sequence[int] = (1, 1), padding: Any = ((0, 0), (0, 0))
) -> Node:
    inputs = [maps, create_constant(kernel), create_constant(np.zeros(len(kernel), kernel.dtype))]
    node = _create_window("Conv", inputs, len(kernel), kernel.shape[2:], strides, padding)
    node.attributes["group"] = maps.shape[1] // kernel.shape[1]
    return node


def _convolve(x: Node, kernel: Node, dimension_numbers: Any, window_strides: Any, padding: Any, **others: Any) -> Node:
    if not kernel.is_constant or {*others["lhs_dilation"], *others["rhs_dilation"], others["batch_group_count"]} != {1}:
        raise NotImplementedError("a convolution that is dilated, transposed, or has a computed kernel")
    input_axes, kernel_axes, output_axes = dimension_numbers
    maps = _create_convolution(transpose(x, input_axes), kernel.value.transpose(kernel_axes), window_strides, padding)
    return transpose(maps, np.argsort(output_axes))


def _max_pool(x: Node, window_dimensions: Any, window_strides: Any, padding: Any, **others: Any) -> Node:
    if len(x.shape) != 4 or {*window_dimensions[::3], *others["base_dilation"], *others["window_dilation"]} != {1}:
        raise NotImplementedError("a max-pool that is dilated, or is not over the H and W of NHWC maps")
    window = window_dimensions[1:3], window_strides[1:3], padding[1:3]
    return transpose(_create_window("MaxPool", [transpose(x, _TO_NCHW)], x.shape[3], *window), _TO_NHWC)


_RULES: dict[str, Callable[..., Node | list[Node]]] = {
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert_element_type,
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "erfc": lambda x, **_: apply_elementwise("Sub", create_constant(1, x.dtype), apply_elementwise("Erf", x)),
    "integer_pow": lambda x, y: apply_elementwise("Pow", x, create_constant(y, x.dtype)),
    "max": _maximum,
    "ne": lambda *operands: apply_elementwise("Not", apply_elementwise("Equal", *operands, dtype=bool)),
    "reduce_max": functools.partial(_reduce, "ReduceMax"),
    "reduce_sum": functools.partial(_reduce, "ReduceSum"),
    "reduce_window_max": _max_pool,
    "rem": lambda x, y: apply_elementwise("Mod", x, y, fmod=1),
    "rev": _reverse,
    "rsqrt": lambda x, **_: apply_elementwise("Reciprocal", apply_elementwise("Sqrt", x)),
    "select_n": _select,
    "slice": lambda x, start_indices, limit_indices, strides: slice_axes(x, start_indices, limit_indices, strides),
    "split": _split,
    "square": lambda x, **_: apply_elementwise("Mul", x, x),
    "stack": _stack,
    "unstack": _unstack,
}
