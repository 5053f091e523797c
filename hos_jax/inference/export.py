"""Exports a model for distribution: what embedding needs, without identities or paths."""

import dataclasses
import importlib.util
import json
import logging

import jax
import jax.numpy as jnp
from etils import epath
from jax import Array

from hos_jax.config import DataConfig, serialize_config
from hos_jax.data.dataset import anonymize_provenance
from hos_jax.inference.model import Model, select_inference_variables
from hos_jax.inference.storage import CALIBRATION_FILE, CONFIG_FILE, MODEL_FILE, StoredModel, read_model, save_model
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike, resolve_path, write_bytes_atomic, write_json

_logger = logging.getLogger(__name__)

STABLEHLO_FILE = "model.stablehlo"
ONNX_FILE = "model.onnx"
INT8_FILE = "model.int8.onnx"


def export_stablehlo(model: Model, flip: bool = True) -> jax.export.Exported:
    """Lowers the embedding to float32 StableHLO for CPU, CUDA and TPU, with the weights as constants.

    Args:
        model: The model.
        flip: Whether the program averages each embedding with that of the mirror image.

    Returns:
        A program whose `call(images, infrared)` maps uint8 images of shape (batch, height, width, 3), for any batch
        size, and a scalar bool to float32 unit vectors of shape (batch, dimension).
    """
    embed_batch = model.create_plain_embedding(flip)

    def embed(images: Array, infrared: Array) -> Array:
        return jax.vmap(lambda image: embed_batch(image[None], infrared)[0])(images)

    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), model.height, model.width, 3), jnp.uint8)
    export = jax.export.export(jax.jit(embed), platforms=("cpu", "cuda", "tpu"))
    frame_limit = jax.config.jax_traceback_in_locations_limit  # type: ignore[attr-defined]
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Source locations contain absolute paths.
    try:
        return export(images, jax.ShapeDtypeStruct((), bool))
    finally:
        jax.config.update("jax_traceback_in_locations_limit", frame_limit)


def export_onnx(model: Model, flip: bool = True) -> dict[str, bytes]:
    """Translates the embedding to ONNX, with the inputs and the output of `export_stablehlo`.

    Args:
        model: The model.
        flip: Whether the graphs average each embedding with that of the mirror image.

    Returns:
        The content of model.onnx and, if `model.precision` is int8, of model.int8.onnx, by file name. For another
        precision it is empty, with a warning, if the extra `onnx` is missing or an operation has no translation.
    """
    if not importlib.util.find_spec("onnx"):
        _logger.warning('%s is not written, because it needs the extra onnx: pip install ".[onnx]"', ONNX_FILE)
        return {}
    from hos_jax.inference.onnx.embedding import UnsupportedOperationError, create_embedding_graph
    from hos_jax.inference.onnx.serialization import serialize_graph

    try:
        graph = create_embedding_graph(model.create_plain_embedding(flip), model.height, model.width)
    except UnsupportedOperationError as error:
        if model.precision == "int8":
            raise
        _logger.warning("%s is not written. %s", ONNX_FILE, error)
        return {}
    metadata = {"fingerprint": model.fingerprint, "flip": json.dumps(flip)}
    files = {ONNX_FILE: serialize_graph(graph, **metadata)}
    if model.precision == "int8":
        from hos_jax.inference.onnx.quantization import quantize_graph

        quantize_graph(graph)
        files[INT8_FILE] = serialize_graph(graph, **metadata)
    return files


def export_model(model: Model, out: PathLike, flip: bool = True) -> None:
    """Writes model.safetensors, config.json, model.stablehlo, the files of `export_onnx`, and any calibration.json.

    Args:
        model: The model.
        out: The output directory, local or in a bucket.
        flip: Whether the StableHLO and ONNX files average each embedding with that of the mirror image.

    Raises:
        InputError: If `out` holds a run or another model's export, or the model's calibration.json is damaged.
    """
    output_directory = resolve_path(out)
    _check_output_directory(output_directory, model)
    # Thresholds that were calibrated on an earlier export of these weights stay, unless the model has its own.
    calibration = _read_calibration(model.directory, model) or _read_calibration(output_directory, model)
    programs = {STABLEHLO_FILE: bytes(export_stablehlo(model, flip).serialize()), **export_onnx(model, flip)}

    output_directory.mkdir(parents=True, exist_ok=True)
    save_model(output_directory / MODEL_FILE, _remove_training_data(model))
    for name, program in programs.items():
        write_bytes_atomic(output_directory / name, program, private=False)
    summary = {
        "fingerprint": model.fingerprint,
        "dimension": model.dimension,
        "stablehlo_flip": flip,
        "model": serialize_config(model.stored.config.model),
    }
    write_json(output_directory / CONFIG_FILE, summary, private=False)
    if calibration:
        write_bytes_atomic(output_directory / CALIBRATION_FILE, calibration, private=False)
    else:
        (output_directory / CALIBRATION_FILE).unlink(missing_ok=True)


def _check_output_directory(output_directory: epath.Path, model: Model) -> None:
    filenames = (MODEL_FILE, STABLEHLO_FILE, ONNX_FILE, INT8_FILE, CONFIG_FILE, CALIBRATION_FILE)
    existing_names = [name for name in filenames if (output_directory / name).exists()]
    if MODEL_FILE in existing_names and read_model(output_directory).origin.get("exported") == model.fingerprint:
        return
    if existing_names:
        raise InputError(
            f"{output_directory} already holds a {existing_names[0]} that is not this model's export. "
            "Pass another --out."
        )


def _read_calibration(directory: epath.Path | None, model: Model) -> bytes | None:
    """Returns the content of calibration.json in `directory`, or None if it is missing or belongs to other weights."""
    if directory is None or not (directory / CALIBRATION_FILE).exists():
        return None
    calibration_file = directory / CALIBRATION_FILE
    content = calibration_file.read_bytes()
    try:
        fingerprint = json.loads(content)["model"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{calibration_file} is damaged. Run python -m hos_jax.calibrate again.") from error
    if fingerprint != model.fingerprint:
        _logger.warning(
            "%s was made for other weights and is not exported. Run python -m hos_jax.calibrate.", calibration_file
        )
        return None
    return content


def _remove_training_data(model: Model) -> StoredModel:
    """Returns the stored model without training-only modules, identities and paths."""
    stored = model.stored
    data_config = dataclasses.replace(stored.config.data, root=DataConfig.root, official_galleries="", links="")
    origin = {key: value for key, value in stored.origin.items() if key != "started_from"}
    return stored._replace(
        config=dataclasses.replace(stored.config, weights="", data=data_config),
        variables=select_inference_variables(stored),
        trained_on=anonymize_provenance(stored.trained_on, stored.config.data),
        origin=origin | {"exported": model.fingerprint},
    )
