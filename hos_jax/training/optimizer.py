"""The optimizer. The learning rate is an input of the step, so a new schedule needs no new compilation."""

from typing import Any

import jax
import optax

from hos_jax.config import Config, get_equations
from hos_jax.model.backbones.interface import get_stage_number
from hos_jax.model.heads import CLASSIFIER_NAMES


def split_frozen_parameters(params: dict[str, Any], frozen_stages: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the top-level modules of `params` that train, and those of stages 1 to `frozen_stages`."""
    frozen = {name: value for name, value in params.items() if 0 < (get_stage_number(name) or 0) <= frozen_stages}
    return {name: value for name, value in params.items() if name not in frozen}, frozen


def get_rate_factor(path: str, last_stage: int, config: Config, fine_tuning: bool) -> float:
    """Returns the fraction of the learning rate that a parameter takes.

    Args:
        path: The parameter's path, such as `stage2/block0/conv1/kernel`.
        last_stage: The number of the backbone's last stage.
        config: The optimizer's fields and the recipe.
        fine_tuning: Whether the run started from a trained model, so that only the classifiers are new.
    """
    optimizer, names = config.optimizer, path.split("/")
    factor = optimizer.fine_tune_rate if fine_tuning and CLASSIFIER_NAMES.isdisjoint(names) else 1.0
    if stage := get_stage_number(names[0]):
        return factor * optimizer.backbone_rate * optimizer.stage_decay ** (last_stage - stage)
    # At SGD's full rate the gates open while their branches are still random, which destroys the pretrained features.
    suffixes = ("gem_power", "/gate") if optimizer.kind == "sgd" else ("gem_power",)
    if path.startswith(get_equations(config.model.recipe).backbone_rate_prefixes) or path.endswith(suffixes):
        return factor * optimizer.backbone_rate
    return factor


def create_optimizer(config: Config, fine_tuning: bool = False) -> optax.GradientTransformation:
    """Returns the update rule for a learning rate of 1. The structure of its state is on disk, in checkpoints."""

    def scale_updates(updates: Any, _: Any) -> Any:
        last_stage = max(get_stage_number(name) or 0 for name in updates)

        def scale_update(path: Any, update: jax.Array) -> jax.Array:
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            return -get_rate_factor(name, last_stage, config, fine_tuning) * update

        return jax.tree.map_with_path(scale_update, updates)

    def select_matrices(params: Any) -> Any:
        return jax.tree.map(lambda value: value.ndim > 1, params)

    weight_decay = config.optimizer.weight_decay
    if config.optimizer.kind == "sgd":
        rule = [optax.add_decayed_weights(weight_decay), optax.trace(0.9, nesterov=True)]
    else:
        rule = [optax.scale_by_adam(b2=0.99), optax.add_decayed_weights(weight_decay, select_matrices)]
    return optax.chain(*rule, optax.stateless(scale_updates))
