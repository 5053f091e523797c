"""The config schema, its stored form, and loading configs from files and flags."""

from hos_jax.config.loading import BUNDLED, load_config, with_variants
from hos_jax.config.schema import (
    LAYOUTS,
    AugmentConfig,
    Config,
    DataConfig,
    LossConfig,
    LossTerm,
    ModelConfig,
    OptimizerConfig,
    check_config,
    freeze_config,
    iterate_fields,
    replace_fields,
    reset_host_fields,
)
from hos_jax.config.serialization import Reference, get_equations, get_name, parse_config, serialize_config

__all__ = [
    "BUNDLED",
    "LAYOUTS",
    "AugmentConfig",
    "Config",
    "DataConfig",
    "LossConfig",
    "LossTerm",
    "ModelConfig",
    "OptimizerConfig",
    "Reference",
    "check_config",
    "freeze_config",
    "get_equations",
    "get_name",
    "iterate_fields",
    "load_config",
    "parse_config",
    "replace_fields",
    "reset_host_fields",
    "serialize_config",
    "with_variants",
]
