"""A graph of ONNX operators, and the constructors that keep it free of redundant transposes, reshapes and copies.

Shapes are those of a batch of `TRACED_BATCH_SIZE` images. A size that is a multiple of this prime grows with the batch.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

TRACED_BATCH_SIZE = 10_007

type Shape = tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Node:
    """An operator and its one output.

    Attributes:
        operator: An ONNX operator's name, or `Input`.
        inputs: The operands. The target shapes of `Reshape` and `Expand` are implied by `shape`.
        shape: The output's shape.
        dtype: The output's dtype.
        attributes: The ONNX attributes. A `Constant` has its array as `value`, and an `If` has two nodes as branches.
    """

    operator: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: np.dtype
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_constant(self) -> bool:
        """Whether the node has a `value`."""
        return self.operator == "Constant"

    @property
    def value(self) -> np.ndarray:
        """A constant's array."""
        return self.attributes["value"]

    @property
    def branches(self) -> dict[str, "Node"]:
        """The outputs of an `If`'s branches, by attribute name."""
        return self.attributes if self.operator == "If" else {}

    def replace_with(self, other: "Node") -> None:
        """Makes this node compute what `other` does, for all of its consumers."""
        self.operator, self.inputs, self.attributes = other.operator, other.inputs, other.attributes


class Graph(NamedTuple):
    """The inputs and outputs by name. The first axis of the first input is the batch."""

    inputs: dict[str, Node]
    outputs: dict[str, Node]


def sort_nodes(outputs: Iterable[Node], enter_branches: bool = True) -> list[Node]:
    """Returns the nodes that `outputs` depend on, each after its inputs."""
    visited: set[Node] = set()
    ordered: list[Node] = []
    stack = [(node, False) for node in outputs]  # An unrolled loop is deeper than Python's recursion limit.
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            ordered.append(node)
        elif node not in visited:
            visited.add(node)
            operands = (*node.inputs, *node.branches.values()) if enter_branches else node.inputs
            stack += [(node, True), *((operand, False) for operand in reversed(operands))]
    return ordered


def create_constant(value: Any, dtype: Any = None) -> Node:
    """Returns a constant with the array `value`."""
    array = np.asarray(value, dtype)
    return Node("Constant", (), array.shape, array.dtype, {"value": array})


def apply_operator(operator: str, inputs: Sequence[Node], shape: Sequence[int], **attributes: Any) -> Node:
    """Returns a node whose output has `shape` and the dtype of its first input."""
    return Node(operator, tuple(inputs), tuple(shape), inputs[0].dtype, attributes)


def transpose(x: Node, permutation: Sequence[int]) -> Node:
    """Returns `x` with its axes permuted, as `np.transpose` does."""
    axes = [int(axis) for axis in permutation]
    if axes == sorted(axes):
        return x
    if x.is_constant:
        return create_constant(x.value.transpose(axes))
    if x.operator == "Transpose":
        return transpose(x.inputs[0], [x.attributes["perm"][axis] for axis in axes])
    return apply_operator("Transpose", [x], [x.shape[axis] for axis in axes], perm=axes)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """Returns `x` with a new shape."""
    if x.operator == "Reshape":
        x = x.inputs[0]
    if x.shape == tuple(shape):
        return x
    return create_constant(x.value.reshape(shape)) if x.is_constant else apply_operator("Reshape", [x], shape)


def expand(x: Node, shape: Sequence[int]) -> Node:
    """Returns `x` broadcast to `shape`."""
    if x.shape == tuple(shape):
        return x
    if x.is_constant and math.prod(shape) % TRACED_BATCH_SIZE:
        return create_constant(np.broadcast_to(x.value, shape))
    return apply_operator("Expand", [x], shape)


def keep_layout(operands: Sequence[Node], create: Callable[[list[Node], list[int]], Node]) -> Node:
    """Applies an operator before the largest operand's transpose, so that maps stay NCHW between convolutions.

    Args:
        operands: Scalars, and nodes of one rank.
        create: Given the operands in that layout and the position there of each axis, returns the operator's node.

    Returns:
        The result in the operands' layout.
    """
    largest = max(operands, key=lambda node: (math.prod(node.shape), len(node.shape), node.operator == "Transpose"))
    positions = largest.attributes["perm"] if largest.operator == "Transpose" else list(range(len(largest.shape)))
    inputs = [transpose(node, np.argsort(positions)) if node.shape else node for node in operands]
    return transpose(create(inputs, positions), positions)


def apply_elementwise(operator: str, *operands: Node, dtype: Any = None, **attributes: Any) -> Node:
    """Returns a broadcasting operator's node, whose dtype is by default that of the last operand."""

    def create(inputs: list[Node], _positions: list[int]) -> Node:
        shape = np.broadcast_shapes(*(node.shape for node in inputs))
        return Node(operator, tuple(inputs), shape, np.dtype(dtype or inputs[-1].dtype), attributes)

    result = keep_layout([node.inputs[0] if node.operator == "Expand" else node for node in operands], create)
    return expand(result, np.broadcast_shapes(*(node.shape for node in operands)))


def slice_axes(x: Node, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int] | None = None) -> Node:
    """Returns the slice of `x` that has a start, a stop and a step on each axis. A step of -1 stops at -1."""
    ranges = [range(*values) for values in zip(starts, stops, steps or [1] * len(x.shape), strict=True)]
    axes = [axis for axis, indices in enumerate(ranges) if indices != range(x.shape[axis])]
    if any(x.shape[axis] % TRACED_BATCH_SIZE == 0 for axis in axes):
        raise NotImplementedError("a slice of the batch axis")

    def create(inputs: list[Node], positions: list[int]) -> Node:
        bounds = [
            (indices.start, indices.stop if indices.stop >= 0 else -x.shape[axis] - 1, positions[axis], indices.step)
            for axis, indices in enumerate(ranges)
            if axis in axes
        ]
        arguments = [create_constant(values, np.int64) for values in zip(*bounds, strict=True)]
        return apply_operator("Slice", inputs + arguments, [len(ranges[axis]) for axis in np.argsort(positions)])

    return keep_layout([x], create) if axes else x
