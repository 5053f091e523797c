"""Configs as JSON values. A user's own objects are stored by name, so a stored file never runs code."""

import dataclasses
from typing import TYPE_CHECKING, Any

from hos_jax.config.schema import Config, LossTerm, iterate_fields, replace_fields
from ish_jax.io.errors import InputError

if TYPE_CHECKING:
    from hos_jax.recipes import Equations


@dataclasses.dataclass(frozen=True)
class Reference:
    """The stored form of a user's backbone, recipe, schedule or loss term.

    Attributes:
        name: The object's name.
        weight: A loss term's weight.
        equations: For a recipe, the name of the bundled recipe whose equations it has, if there is one.
    """

    name: str
    weight: float | None = None
    equations: str | None = None


def get_name(value: Any) -> str:
    """Returns the name of a `model.recipe`, `model.backbone` or `optimizer.schedule`, bundled or not."""
    return value if isinstance(value, str) else value.name


def get_equations(recipe: Any) -> "Equations":
    """Returns the equations of a `model.recipe` value.

    Raises:
        InputError: `recipe` is the stored form of a recipe with equations of its own.
    """
    from hos_jax.recipes import RECIPES

    if not isinstance(recipe, Reference):
        return (RECIPES[recipe] if isinstance(recipe, str) else recipe).equations
    if recipe.equations is None:
        raise InputError(
            f"The recipe {recipe.name!r} has its own equations, which a model file does not hold. "
            "Pass it as hos_jax.load(run, recipe=...)."
        )
    return RECIPES[recipe.equations].equations


def serialize_config(config: Any) -> dict[str, Any]:
    """Returns a config, or one section of it, as nested dictionaries of JSON values."""
    serialized: dict[str, Any] = {}
    for name, value, _ in iterate_fields(config):
        section, _, key = name.rpartition(".")
        (serialized.setdefault(section, {}) if section else serialized)[key] = _serialize_value(value)
    return serialized


def _serialize_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_serialize_value(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    return {key: item for key, item in dataclasses.asdict(_create_reference(value)).items() if item is not None}


def _create_reference(value: Any) -> Reference:
    from hos_jax.recipes import RECIPES, Recipe

    if isinstance(value, Reference):
        return value
    if isinstance(value, LossTerm):
        return Reference(value.name, weight=value.weight)
    if isinstance(value, Recipe):
        matches = (name for name, recipe in RECIPES.items() if recipe.equations == value.equations)
        return Reference(value.name, equations=next(matches, None))
    return Reference(value.name)


def parse_config(serialized: dict[str, Any]) -> Config:
    """Returns the config that `serialize_config` stored, with defaults for the fields that were added since.

    Raises:
        InputError: `serialized` has an unknown field.
    """
    values: dict[str, Any] = {}
    for name, value in serialized.items():
        fields = {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
        values |= {key: _parse_value(item) for key, item in fields.items()}
    return replace_fields(Config(), values)


def _parse_value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_parse_value(item) for item in value)
    return Reference(**value) if isinstance(value, dict) else value
