"""Builds a config from a file, its variants and `--config.field=value` overrides."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hos_jax.config.schema import Config, replace_fields
from hos_jax.config.serialization import get_name, parse_config
from ish_jax.cli.config_files import apply_overrides, load_config_file
from ish_jax.io.errors import InputError

if TYPE_CHECKING:
    from hos_jax.recipes import Recipe

BUNDLED = ("demo", "regdb", "sysu", "llcm", "vcm", "bupt", "custom")
POD_BATCH_FACTOR = 4


def with_variants(config: Config, variants: str = "", recipe: "Recipe | str" = "paper") -> Config:
    """Applies a recipe and a size to a config.

    Args:
        config: The name, dataset and any fields that the recipe does not set.
        variants: The text after the colon in `--config=regdb:release,small`: at most one recipe, `small` and `pod`.
        recipe: The recipe to use if `variants` names none: a bundled one's name, or a `Recipe`.

    Returns:
        A new config. Its name ends with each variant other than `paper`, and with a bundled `recipe`.

    Raises:
        InputError: `variants` has an unknown word or two recipes.
    """
    from hos_jax.recipes import RECIPES

    words = {word.strip() for word in variants.split(",")} - {""}
    if unknown := words - {*RECIPES, "small", "pod"}:
        raise InputError(f"Unknown variant {', '.join(sorted(unknown))}. Choose from {', '.join(RECIPES)}, small, pod.")
    recipe_names = sorted(words & RECIPES.keys())
    if len(recipe_names) > 1:
        raise InputError(f"The variants {' and '.join(recipe_names)} are different recipes. Choose one.")
    selected = recipe_names[0] if recipe_names else recipe
    definition = RECIPES[selected] if isinstance(selected, str) else selected
    config = replace_fields(config, {"model.recipe": selected, **definition.values})
    if selected in RECIPES and selected != Config().model.recipe:
        config.name += f"-{selected}"
    if "small" in words:
        config = replace_fields(config, definition.small_values)
        config.name += "-small"
    if "pod" in words:
        config.data.people *= POD_BATCH_FACTOR
        # The rate scales with the batch under SGD, and with its square root under Adam.
        config.optimizer.learning_rate *= POD_BATCH_FACTOR ** (1 if config.optimizer.kind == "sgd" else 0.5)
        config.name += "-pod"
    return config


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """Loads a config.

    Args:
        name: A Python file or a bundled config's name, with any variants after a colon, as in `regdb:small`; or the
            config.json of a run.
        overrides: Arguments such as `--config.data.trial=2`. `--config.model.recipe=R` selects the whole recipe, as
            the variant `R` does.

    Returns:
        The config, which the caller may modify.

    Raises:
        InputError: The file cannot be loaded, or an override is invalid.
    """
    base = _read_run_config(name) if name.endswith(".json") else load_config_file(name, (), Config, BUNDLED)
    config = apply_overrides(replace_fields(base, {}), overrides)
    if config.model.recipe == base.model.recipe:
        return config
    separator = "," if ":" in name and not name.endswith(".py") else ":"
    try:
        variant = load_config_file(f"{name}{separator}{config.model.recipe}", (), Config, BUNDLED)
        if variant.model.recipe != config.model.recipe:
            raise InputError("Its get_config ignores the variant.")
    except InputError as error:
        raise InputError(
            f"{name} has the recipe {get_name(base.model.recipe)}, and cannot take model.recipe={config.model.recipe}. "
            f"{error}"
        ) from error
    return apply_overrides(variant, overrides)


def _read_run_config(location: str) -> Config:
    from ish_jax.io.files import resolve_path

    try:
        return parse_config(json.loads(resolve_path(location).read_bytes())["config"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{location} is not the config.json of a run: {error}") from error
