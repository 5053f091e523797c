"""The default model: the first blocks of DINOv2-small, with a fixed metric and no training on real people.

`pretrained.npz` holds the metric, which `python -m benchmarks.pretrained --fit` fits on synthetic people. It also holds
the interpolated position embeddings, so that the model's fingerprint does not depend on a machine's rounding.
"""

import importlib.resources
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from hos_jax.config import Config, replace_fields, with_variants
from hos_jax.data.provenance import Provenance
from hos_jax.inference.storage import COLUMN_WEIGHTS, MODEL_FILE, PROJECTION, StoredModel, save_model
from ish_jax.io.errors import InputError
from ish_jax.io.files import get_cache_directory
from ish_jax.io.hub import download_file

_log = logging.getLogger(__name__)

VERSION = 1  # Indexes are bound to the model, so any change to it needs a new version.
CONSTANTS_FILE = importlib.resources.files(__package__) / "pretrained.npz"
# The middle blocks match people across cameras best. A larger input is no more accurate.
_MODEL_FIELDS = {"model.depth": 5, "model.height": 126, "model.width": 70, "model.stripes": 9}


def create_pretrained_config() -> Config:
    """Returns the config of the `strong` recipe, in the default model's size."""
    return replace_fields(with_variants(Config(name="pretrained"), "strong"), _MODEL_FIELDS)


def download_backbone(config: Config) -> dict[str, np.ndarray]:
    """Returns the tensors of the hub model `config.weights`. Raises InputError if they cannot be fetched or read."""
    file = download_file(config.weights, MODEL_FILE, "The default model needs it once. Or pass --model=RUN.")
    try:
        return safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise InputError(f"{file} is damaged. Delete it, and run the command again.") from error


def create_pretrained_model(weights: Mapping[str, np.ndarray], constants: Mapping[str, np.ndarray]) -> StoredModel:
    """Assembles the default model.

    Args:
        weights: The tensors of DINOv2-small.
        constants: `positions` (rows, columns, C), `column_weights` (columns,), `mean` (rows, C), and the Kronecker
            factors of the metric: `row_kernel` (rows, rows) and `channel_kernel` (C, K).

    Returns:
        A model with rows * K values in an embedding, which treats both modalities alike.
    """
    from flax.traverse_util import unflatten_dict

    from hos_jax.model.backbones import get_backbone
    from hos_jax.model.layers import BATCH_STATS

    config = create_pretrained_config()
    load_weights = get_backbone(config.model).load_weights
    assert load_weights is not None
    variables = unflatten_dict(load_weights(weights, config.model, {}))
    constants = {name: value.astype(np.float32) for name, value in constants.items()}
    parameters, channels = variables["params"], len(constants["channel_kernel"])
    parameters["stem"]["positions"] = constants["positions"]
    # The final LayerNorm's parameters belong to block 12, and the neck has no statistics. Both become the identity.
    last_block = parameters[f"stage{config.model.depth + 1}"]
    last_block |= {"final_scale": np.ones(channels, np.float32), "final_bias": np.zeros(channels, np.float32)}
    ones = np.ones((1 + config.model.stripes) * channels, np.float32)
    parameters["heads"] = {"neck": {"scale": ones}}
    variables[BATCH_STATS] = {"heads": {"neck": {"mean": 0 * ones, "bias": 0 * ones, "variance": ones}}}
    # The head's first part is the class token, which the metric ignores.
    mean = np.pad(constants["mean"].ravel(), (channels, 0))
    variables[PROJECTION] = {
        COLUMN_WEIGHTS: constants["column_weights"],
        "mean": np.stack([mean, mean]),
        "kernel": np.kron(np.pad(constants["row_kernel"], ((1, 0), (0, 0))), constants["channel_kernel"]),
    }
    return StoredModel(config, 0, variables, Provenance(), {"pretrained": VERSION})


def ensure_pretrained_model() -> Path:
    """Returns the default model's directory in the cache. The first call downloads DINOv2-small and converts it."""
    directory = get_cache_directory("pretrained") / str(VERSION)
    if not (directory / MODEL_FILE).exists():
        config = create_pretrained_config()
        _log.info("Creating the default model from %s in %s.", config.weights, directory)
        with CONSTANTS_FILE.open("rb") as file, np.load(file) as constants:
            save_model(directory / MODEL_FILE, create_pretrained_model(download_backbone(config), constants))
    return directory
