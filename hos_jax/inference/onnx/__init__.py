"""The embedding as an ONNX graph: translation from JAX, fusion, int8 quantization and execution.

The submodules import the packages of the extras `onnx` and `int8`.
"""

import importlib.util
import os

from ish_jax.io.errors import InputError

# `import openvino` otherwise sends a usage event to Intel.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")


def check_int8_extra() -> None:
    """Raises InputError if a package that int8 embedding needs is not installed."""
    if missing := [name for name in ("onnx", "openvino") if not importlib.util.find_spec(name)]:
        raise InputError(f'precision=int8 needs {" and ".join(missing)}. In the checkout, run: pip install ".[int8]"')
