"""The stored model: one safetensors file with the weights, the config and the provenance of the training data."""

import hashlib
import json
import re
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from hos_jax.config import Config, check_config, parse_config, serialize_config
from hos_jax.data.provenance import Provenance
from ish_jax.io.errors import InputError
from ish_jax.io.files import PathLike, resolve_path, write_bytes_atomic
from ish_jax.io.hub import HUB_PREFIX, download_snapshot, is_hub_id

# Format 1 has no digest, and hashes the training images' names in place of their content. Format 3 adds
# `COLUMN_WEIGHTS` and `PART_NORMS`, and a model with neither is written in format 2.
FORMAT_VERSION = 3
MODEL_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
CALIBRATION_FILE = "calibration.json"
PROJECTION = "projection"  # the variable collection of the fitted metric: `mean` (2, D) and `kernel` (D, K)
COLUMN_WEIGHTS = "column_weights"  # optional in that collection: a factor for each column of the last feature map
PART_NORMS = "part_norms"  # optional too: the L2 norm that each of the embedding's equal parts is given first


class StoredModel(NamedTuple):
    """The content of a model file.

    Attributes:
        config: The config of the run, or of the training phase that produced these weights.
        num_classes: The number of training identities.
        variables: The Flax variable collections, as NumPy arrays.
        trained_on: The training data, so that the model is never scored on it.
        origin: The step and how it was selected, or the name of the checkpoint that was converted.
    """

    config: Config
    num_classes: int
    variables: dict[str, Any]
    trained_on: Provenance
    origin: dict[str, Any]


def save_model(file: PathLike, model: StoredModel) -> None:
    """Writes `model` atomically to a local or bucket `file`. The mode is 0600 if it names training identities."""
    provenance_record, provenance_tensors = model.trained_on.to_stored()
    record = {
        "format": 2 if {COLUMN_WEIGHTS, PART_NORMS}.isdisjoint(model.variables.get(PROJECTION, ())) else FORMAT_VERSION,
        "config": serialize_config(model.config),
        "classes": model.num_classes,
        "origin": model.origin,
        **provenance_record,
    }
    tensors = flatten_dict({**model.variables, **provenance_tensors}, sep="/")
    tensors = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    record_text = json.dumps(record)
    metadata = {"hos_jax": record_text, "sha256": _compute_digest(record_text, tensors)}
    write_bytes_atomic(file, safetensors.numpy.save(tensors, metadata), private=bool(model.trained_on.identities))


def download_model(hub_id: str) -> epath.Path:
    """Downloads a model and its thresholds from one commit of `hf://owner/name`, and returns their directory."""
    return resolve_path(download_snapshot(hub_id, MODEL_FILE, [CALIBRATION_FILE]))


def resolve_model_path(location: PathLike) -> epath.Path:
    """Returns the path of a run directory, an export or a model file. A hub id is downloaded first."""
    return download_model(str(location)) if is_hub_id(location) else resolve_path(location)


def read_model(location: PathLike) -> StoredModel:
    """Reads a model.

    Args:
        location: A model file, a directory that has one, or `hf://owner/name`.

    Returns:
        The file's content.

    Raises:
        InputError: If the file is missing, is damaged, is not a model, or has a newer format.
    """
    model_file = _find_model_file(location)
    content = model_file.read_bytes()
    try:
        return _parse_model(content, model_file)
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        message = f"{model_file} is damaged, or is not a model of hos_jax."
        if model_file.suffix != ".safetensors":
            message += " For a PyTorch checkpoint, run python -m hos_jax.convert first."
        raise InputError(message) from error


def _find_model_file(location: PathLike) -> epath.Path:
    path = resolve_model_path(location)
    model_file = path / MODEL_FILE if path.is_dir() else path
    if model_file.exists():
        return model_file
    if (path / CONFIG_FILE).exists():
        raise InputError(f"There is no model at {path}. Its training has not finished: run the same command again.")
    if path.exists():
        raise InputError(f"There is no model at {path}: the directory has no {MODEL_FILE}.")
    message = f"There is no model at {path}: no such file or directory."
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(location)):
        message += f" A model on the Hugging Face hub is named {HUB_PREFIX}owner/name."
    raise InputError(message)


def _parse_model(content: bytes, model_file: epath.Path) -> StoredModel:
    tensors = safetensors.numpy.load(content)
    # The library reads metadata only from local files. It is in the JSON header, which follows its 8-byte length.
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
    record = json.loads(metadata["hos_jax"])
    if record["format"] > FORMAT_VERSION:
        raise InputError(f"{model_file} has format {record['format']}, which needs a newer release of hos_jax.")
    has_digest = record["format"] != 1 or "sha256" in metadata
    if has_digest and metadata["sha256"] != _compute_digest(metadata["hos_jax"], tensors):
        raise InputError(f"{model_file} is damaged: its content does not match its SHA-256 digest.")
    trained_on = Provenance.from_stored(record, tensors)
    variables = unflatten_dict(tensors, sep="/")
    try:
        config = parse_config(record["config"])
        if not has_digest:
            check_config(config)
    except InputError as error:
        raise InputError(f"{model_file} is damaged, or needs a newer release of hos_jax. {error}") from error
    return StoredModel(config, record["classes"], variables, trained_on, record["origin"])


def _compute_digest(record_text: str, tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(record_text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        digest.update(tensor.reshape(-1).view(np.uint8))
    return digest.hexdigest()
