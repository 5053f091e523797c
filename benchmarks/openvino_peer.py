"""Embedding in OpenVINO, with its settings for throughput and its default precision: bfloat16 where the CPU has it."""

from collections.abc import Callable
from typing import Any

import numpy as np

import hos_jax.inference.onnx  # noqa: F401 (turns OpenVINO's telemetry off)


def create_embed_call(network: Any, images: np.ndarray) -> Callable[[], object]:
    """Converts a PyTorch baseline's `embed`, and returns a call that embeds the normalised NCHW `images`."""
    import openvino
    import torch

    class Embedding(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, batch: torch.Tensor) -> torch.Tensor:
            return self.network.embed(batch, False)

    program = torch.export.export(Embedding().eval(), (torch.from_numpy(images[:1]),))
    diag_embed = torch.ops.aten.diag_embed.default  # OpenVINO has no rule for it
    decomposition = {diag_embed: torch.export.default_decompositions()[diag_embed]}
    model = openvino.convert_model(program.run_decompositions(decomposition))
    model.reshape(images[:1].shape)
    queue = openvino.AsyncInferQueue(openvino.compile_model(model, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}))

    def embed_images() -> None:
        for image in images:
            queue.start_async(image[None], share_inputs=True)
        queue.wait_all()

    return embed_images
