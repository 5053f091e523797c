"""Converts the PyTorch checkpoints of HOS-Net's authors."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from hos_jax.config import ModelConfig
from hos_jax.model.backbones.resnet import get_torchvision_key
from hos_jax.model.network import Variables, get_variable_shapes
from ish_jax.io.errors import InputError

Weights = Mapping[str, np.ndarray]

_SYSU_IDENTITY_COUNT = 395
_STRIPES = ",".join(map(str, range(6)))
_STEM_PREFIXES = {"visible_stem": "visible_module.visible.", "infrared_stem": "thermal_module.thermal."}
# Substitutions that turn a key in torchvision's style into the authors', in order. {a,b} concatenates several arrays.
_RENAMES = [
    (r"^layer", "base_resnet.base.layer"),
    (r"^stage(\d)\.non_local", lambda match: f"NL_{int(match[1]) - 1}."),
    (r"theta_phi_g", "{theta,phi,g.0}"),
    (r"expand", "W.0"),
    (r"^(NL_.*)norm", r"\1W.1"),
    (r"^short_range", "cnn23"),
    (r"^(long_range.*)\.bn", r"\1.norm"),
    (r"^long_range\.input_norm", "vit.norm_1"),
    (r"^long_range\.output_norm", "vit.norm"),
    (r"^long_range\.positions", "vit.pos_embed"),
    (r"^long_range\.block", "vit.blocks."),
    (r"\.(qkv|proj)\.", r".attn.\1."),
    (r"\.(fc\d)\.", r".mlp.\1."),
    (r"^hypergraph\.whitening\.running_mean", "whiten_o.wh.running_mean"),
    (r"^hypergraph\.whitening\.running_var", "whiten_o.wh.running_variance"),
    (r"^hypergraph\.whitening", "whiten_o"),
    (r"^hypergraph\.psi", "hypergraph.phi_conv"),
    (r"^hypergraph\.metric", "hypergraph.A_conv"),
    (r"^hypergraph\.omega", "hypergraph.M_conv"),
    (r"^hypergraph\.theta", "hypergraph.weight_2"),
    (r"^hypergraph\.bias", "hypergraph.bias_2"),
    (r"^middle\.query", "gat.query"),
    (r"^middle\.key", "gat.support"),
    (r"^middle\.value_norm", "gat.g.1"),
    (r"^middle\.value", "gat.g.0"),
    (r"^heads\.gem_power", "p"),
    (r"^heads\.stripe_gem_power", "p1"),
    (r"^heads\.neck", "bottleneck"),
    (r"^heads\.classifier", "classifier"),
    (r"^heads\.stripes", f"local_conv_list.{{{_STRIPES}}}.0"),
    (r"^heads\.stripe_norm", f"local_conv_list.{{{_STRIPES}}}.1"),
    (r"^heads\.stripe_classifiers", f"fc_list.{{{_STRIPES}}}"),
]


def get_checkpoint_keys(path: tuple[str, ...]) -> list[str]:
    """Returns the keys in the authors' checkpoint that make up the variable at `path`, within its collection."""
    key = _STEM_PREFIXES.get(path[0], "") + get_torchvision_key(path)
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
    prefix, *rest = re.split(r"[{}]", key)
    return [prefix + part + rest[1] for part in rest[0].split(",")] if rest else [key]


def _convert_variable(weights: Weights, keys: list[str], path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
    if missing := [key for key in keys if key not in weights]:
        raise InputError(f"it has no entry {missing[0]}")
    parts = [np.asarray(weights[key], np.float32) for key in keys]
    if path[-1] == "kernel":  # (out, in, ...) to (..., in, out)
        parts = [np.moveaxis(part, (0, 1), (-1, -2)) for part in parts]
    joined = np.concatenate(parts, -1) if "theta_phi_g" in path else np.stack(parts)
    flattened = "stripe_norm" in path and joined.size == np.prod(shape)
    if np.squeeze(joined).shape != tuple(size for size in shape if size != 1) and not flattened:
        raise InputError(f"{keys[0]} has shape {weights[keys[0]].shape}, which does not fit {shape}")
    if not np.isfinite(joined).all():
        raise InputError(f"{keys[0]} holds NaN or infinity")
    return np.ascontiguousarray(joined).reshape(shape)


def read_checkpoint(file: Path) -> dict[str, np.ndarray]:
    """Returns the weights in an authors' `.t` file. Nothing but tensors and NumPy numbers is unpickled."""
    if not file.is_file():
        raise InputError(f"The checkpoint {file} does not exist.")
    try:
        import torch
    except ImportError as error:
        raise InputError("Reading a PyTorch checkpoint needs PyTorch: pip install torch") from error

    builders = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    numbers = [type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64)]
    numpy1_names = [(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in builders]  # type: ignore[union-attr]
    try:
        with torch.serialization.safe_globals([*builders, *numpy1_names, *numbers, np.dtype, np.ndarray]):  # type: ignore[list-item]
            stored = torch.load(file, map_location="cpu", weights_only=True)
        return {key.removeprefix("module."): value.float().numpy() for key, value in stored.get("net", stored).items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, LookupError, OSError) as error:
        raise InputError(f"{file} is damaged, or holds more than a network's weights and scores.") from error


def convert_checkpoint(weights: Weights, shared_gem: bool = False) -> tuple[ModelConfig, int, Variables]:
    """Returns the config, class count and variables of a checkpoint from the release recipe's last phase."""
    try:
        if "classifier.weight" not in weights:
            raise InputError("it has no entry classifier.weight")
        num_classes = len(weights["classifier.weight"])
        shared_gem = shared_gem or "p1" not in weights or num_classes == _SYSU_IDENTITY_COUNT
        config = ModelConfig(recipe="release", height=288, width=144, shared_gem=shared_gem)
        shapes = flatten_dict(get_variable_shapes(config, num_classes))
        flat = {
            path: _convert_variable(weights, get_checkpoint_keys(path[1:]), path, spec.shape)
            for path, spec in shapes.items()
        }
    except InputError as error:
        raise InputError(f"This is not a checkpoint of the full HOS-Net: {error}.") from error
    return config, num_classes, unflatten_dict(flat)
