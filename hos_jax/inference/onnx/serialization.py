"""Writes a graph in the ONNX format, with a dynamic batch size."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hos_jax.inference.onnx.graph import TRACED_BATCH_SIZE, Graph, Node, sort_nodes

_OPSET = helper.make_opsetid("", 20)


def serialize_graph(graph: Graph, **metadata: str) -> bytes:
    """Returns the content of an ONNX file, with `metadata` as its `metadata_props`."""
    writer = _GraphWriter(next(iter(graph.inputs)))
    proto = writer.write_graph(graph.outputs, {node: name for name, node in graph.inputs.items()})
    proto.input.extend(_describe_value(name, node) for name, node in graph.inputs.items())
    ir_version = helper.find_min_ir_version_for([_OPSET])
    model = helper.make_model(proto, opset_imports=[_OPSET], ir_version=ir_version, producer_name="hos_jax")
    helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _describe_value(name: str, node: Node) -> onnx.ValueInfoProto:
    dynamic_sizes = {TRACED_BATCH_SIZE: "batch"}  # other multiples stay unnamed
    shape = [size if size % TRACED_BATCH_SIZE else dynamic_sizes.get(size) for size in node.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), shape)


class _GraphWriter:
    def __init__(self, batch_input: str) -> None:
        self._batch_input, self._numbers = batch_input, itertools.count()

    def write_graph(self, outputs: Mapping[str, Node], outer_names: Mapping[Node, str]) -> onnx.GraphProto:
        """Returns the graph or branch that computes `outputs` from the nodes that have `outer_names`."""
        graph, names = onnx.GraphProto(name=self._create_name("graph")), dict(outer_names)
        for node in sort_nodes(outputs.values(), enter_branches=False):
            if node not in names:
                names[node] = self._write_node(graph, node, names)
        for name, node in outputs.items():
            graph.node.append(helper.make_node("Identity", [names[node]], [name]))
            graph.output.append(_describe_value(name, node))
        return graph

    def _create_name(self, prefix: str) -> str:
        return f"{prefix}_{next(self._numbers)}"

    def _write_node(self, graph: onnx.GraphProto, node: Node, names: Mapping[Node, str]) -> str:
        if node.is_constant:
            return self._add_constant(graph, node.value)
        inputs, attributes = [names[x] for x in node.inputs], node.attributes
        if node.operator == "If":
            inputs = inputs[:1]
            attributes = {key: self.write_graph({self._create_name(key): x}, names) for key, x in node.branches.items()}
        elif node.operator == "Reshape":
            sizes = [size if size % TRACED_BATCH_SIZE else -1 for size in node.shape]
            inputs.append(self._add_constant(graph, np.array(sizes, np.int64)))
        elif node.operator == "Expand":
            shape = np.array(node.shape, np.int64)
            multiples = np.where(shape % TRACED_BATCH_SIZE, 0, shape // TRACED_BATCH_SIZE)
            batch_size = self._add_node(graph, "Shape", [self._batch_input], end=1)
            dynamic = self._add_node(graph, "Mul", [batch_size, self._add_constant(graph, multiples)])
            static = self._add_constant(graph, np.where(multiples, 0, shape))
            inputs.append(self._add_node(graph, "Add", [dynamic, static]))
        return self._add_node(graph, node.operator, inputs, **attributes)

    def _add_constant(self, graph: onnx.GraphProto, value: np.ndarray) -> str:
        name = self._create_name("constant")
        graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def _add_node(self, graph: onnx.GraphProto, operator: str, inputs: list[str], **attributes: Any) -> str:
        name = self._create_name(operator)
        graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name
