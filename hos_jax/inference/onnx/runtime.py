"""Runs a graph of images on the CPU with OpenVINO."""

import collections
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import openvino

from hos_jax.inference.onnx.graph import Graph
from hos_jax.inference.onnx.serialization import serialize_graph


class CompiledGraph:
    """A graph that takes one image on each core at a time, so that no result depends on the other images."""

    def __init__(self, graph: Graph) -> None:
        core = openvino.Core()
        model = core.read_model(serialize_graph(graph))
        model.reshape({"images": (1, *graph.inputs["images"].shape[1:])})
        # The default precision is bfloat16 or float16 on some processors, which cannot hold the sum of an image.
        options = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
        self._model = core.compile_model(model, "CPU", options)

    def iterate_outputs(self, images: Iterable[np.ndarray], infrared: bool) -> Iterator[list[np.ndarray]]:
        """Yields the graph's outputs, with a batch size of 1, for each uint8 image of shape (H, W, 3)."""
        max_pending = 2 * self._model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        requests = itertools.cycle(self._model.create_infer_request() for _ in range(max_pending))
        pending: collections.deque[openvino.InferRequest] = collections.deque()
        for image in images:
            if len(pending) == max_pending:
                yield _wait_for_outputs(pending.popleft())
            pending.append(next(requests))
            pending[-1].start_async({"images": image[None], "infrared": np.array(infrared, bool)})
        yield from map(_wait_for_outputs, pending)


def _wait_for_outputs(request: openvino.InferRequest) -> list[np.ndarray]:
    request.wait()
    return [tensor.data.copy() for tensor in request.output_tensors]
