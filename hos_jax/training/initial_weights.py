"""The weights that training starts from: random, pretrained, a trained model's, or the previous phase's."""

import logging
import re
from collections.abc import Iterable

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from hos_jax.config import Config, ModelConfig, get_equations, get_name, serialize_config
from hos_jax.inference.storage import MODEL_FILE, StoredModel, read_model
from hos_jax.model.backbones import get_backbone
from hos_jax.model.backbones.interface import FlatVariables, get_stage_number
from hos_jax.model.heads import CLASSIFIER_NAMES
from hos_jax.model.network import Variables
from ish_jax.io.errors import InputError
from ish_jax.io.files import is_bucket_path, resolve_path
from ish_jax.io.hub import HUB_PREFIX, download_file, is_hub_id

_logger = logging.getLogger(__name__)

# The publishers of the bundled backbones' weights. Other hub ids need the prefix, as a mistyped path could name one.
_BUNDLED_HUB_ID = re.compile(r"(timm|facebook)/[\w.-]+(?<!\.safetensors)")


def read_trained_model(weights: str) -> StoredModel | None:
    """Returns the model that `config.weights` names, or None if it names pretrained backbone weights or is empty."""
    if not weights or _is_bundled_hub_id(weights):
        return None
    if is_bucket_path(weights) and not is_hub_id(weights):
        return read_model(weights)
    file = _find_weights_file(weights)
    if file.is_dir():
        return read_model(file)
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return read_model(file) if "hos_jax" in (opened.metadata() or {}) else None
    except safetensors.SafetensorError as error:
        raise InputError(
            f"weights={weights} is not a .safetensors file. For a checkpoint of HOS-Net's authors, run "
            "python -m hos_jax.convert first."
        ) from error


def load_pretrained_backbone(variables: Variables, config: Config) -> Variables:
    """Returns `variables` with the backbone's values from the file or hub id `config.weights`.

    Raises:
        InputError: The file is missing, or is not for this backbone.
    """
    backbone, flat = get_backbone(config.model), flatten_dict(variables)
    if backbone.load_weights is None:
        raise InputError(f'The backbone {backbone.name} has no load_weights, so weights must be "" or a trained model.')
    file = _find_weights_file(config.weights)
    try:
        loaded = backbone.load_weights(safetensors.numpy.load_file(file), config.model, flat)
        for path, value in loaded.items():
            if value.shape != flat[path].shape:
                raise InputError(f"{'/'.join(path[1:])} has shape {value.shape}; expected {flat[path].shape}")
            if not np.isfinite(value).all():
                raise InputError(f"{'/'.join(path[1:])} holds NaN or infinity")
    except (InputError, safetensors.SafetensorError) as error:
        raise InputError(f"{config.weights} is not a .safetensors file of {backbone.name}: {error}.") from error
    return unflatten_dict(flat | {path: np.ascontiguousarray(value, np.float32) for path, value in loaded.items()})


def load_trained_model(variables: Variables, config: ModelConfig, source: StoredModel) -> Variables:
    """Returns `variables` with every value that `source` has in the same shape, except the classifiers'.

    Raises:
        InputError: `source` has other equations, or lacks a part of the backbone.
    """
    flat = flatten_dict(variables)
    loaded = {
        path: value
        for path, value in flatten_dict(source.variables).items()
        if path in flat and flat[path].shape == value.shape and CLASSIFIER_NAMES.isdisjoint(path)
    }
    stored, current = serialize_config(source.config.model), serialize_config(config)
    same_equations = stored["recipe"] == current["recipe"] or (
        get_equations(source.config.model.recipe) == get_equations(config.recipe)
    )
    if not same_equations or any(get_stage_number(path[1]) for path in flat.keys() - loaded.keys()):
        fields = ("recipe", "backbone", "channels", "depth", "height", "width")
        differences = [
            f"model.{name} is {stored[name]!r} there and {current[name]!r} here"
            for name in fields
            if stored[name] != current[name]
        ]
        raise InputError(
            f"The model in weights has another network: {'; '.join(differences) or 'its backbone differs'}. "
            f"Use the recipe ({get_name(source.config.model.recipe)}) and the size that it was trained with."
        )
    return unflatten_dict(flat | loaded)


def keep_trained_values(variables: Variables, trained: Variables) -> Variables:
    """Returns `variables` with each value that the previous phase's variables, `trained`, also have."""
    kept = flatten_dict(trained)
    return unflatten_dict({path: kept.get(path, value) for path, value in flatten_dict(variables).items()})


def interpolate_backbone(initial: Variables, trained: Variables, fraction: float) -> Variables:
    """Returns `trained` with the backbone's parameters only `fraction` of the way from those of `initial`."""
    start, values = flatten_dict(initial), flatten_dict(trained)
    for path in values:
        if path[0] == "params" and get_stage_number(path[1]):
            values[path] = start[path] + np.float32(fraction) * (values[path] - start[path])
    return unflatten_dict(values)


def log_loaded_parameters(weights: str, initial: Variables, result: Variables) -> None:
    """Logs which modules of `result` were loaded from `weights`, and which still hold their `initial` arrays."""
    before: FlatVariables = flatten_dict(initial["params"])
    loaded = {path for path, value in flatten_dict(result["params"]).items() if value is not before[path]}
    new = before.keys() - loaded
    loaded_count = sum(before[path].size for path in loaded)
    _logger.info("Loaded %s parameters from %s: %s.", f"{loaded_count:,}", weights, _summarize_paths(loaded, new))
    _logger.info("Not loaded, and initialised anew: %s.", _summarize_paths(new, loaded))


def _summarize_paths(paths: Iterable[tuple[str, ...]], others: Iterable[tuple[str, ...]]) -> str:
    """Returns the shortest prefixes that cover `paths` and none of `others`."""
    shared = {path[:length] for path in others for length in range(len(path))}
    prefixes = {next(path[:n] for n in range(1, len(path) + 1) if path[:n] not in shared) for path in paths}
    return ", ".join("/".join(prefix) for prefix in sorted(prefixes, key=lambda p: (get_stage_number(p[0]) or 99, p)))


def _is_bundled_hub_id(weights: str) -> bool:
    return bool(_BUNDLED_HUB_ID.fullmatch(weights)) and not resolve_path(weights).exists()


def _find_weights_file(weights: str) -> epath.Path:
    if is_hub_id(weights) or _is_bundled_hub_id(weights):
        advice = f"Download its {MODEL_FILE} elsewhere and pass --config.weights=FILE."
        return resolve_path(download_file(weights, MODEL_FILE, advice))
    if not resolve_path(weights).exists():
        raise InputError(f"weights={weights} does not exist. A hub id has the form {HUB_PREFIX}owner/name.")
    return resolve_path(weights)
