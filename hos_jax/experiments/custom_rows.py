"""Reads the rows of a user's own table from the function `get_rows` of a config file."""

import itertools
import runpy
from collections.abc import Mapping
from typing import Any

from hos_jax.config import BUNDLED, Config, check_config, iterate_fields, serialize_config
from hos_jax.experiments.tables import Variant, find_changes
from ish_jax.cli.config_files import find_config_file, report_config_errors
from ish_jax.io.errors import InputError

# These select the test identities and the repetitions, which rows must share to be comparable.
_SHARED_FIELDS = ("seed", "data.layout", "data.root", "data.trial", "data.test_share", "data.split_seed")


def load_custom_rows(config_name: str, base_config: Config) -> list[Variant]:
    """Calls the `get_rows()` of a config file, which maps each row's label to its changes or to a whole `Config`.

    Args:
        config_name: The value of `--config`.
        base_config: That config with the command's overrides. A whole `Config` changes the fields in which it differs
            from the file's `get_config`, so that the overrides of other fields apply to it too.

    Returns:
        The rows, whose keys are their labels. The list is empty if the file has no `get_rows`.

    Raises:
        InputError: If `get_rows` fails or a row is invalid.
    """
    if config_name.endswith(".json"):
        return []
    path, variants = find_config_file(config_name, "hos_jax", BUNDLED)
    with report_config_errors(path, "get_rows()"):
        namespace = runpy.run_path(str(path))
        if "get_rows" not in namespace:
            return []
        definitions = namespace["get_rows"]()
        file_config = namespace["get_config"](variants) if variants else namespace["get_config"]()
    if not isinstance(definitions, Mapping) or not definitions:
        raise InputError(f'get_rows in {path} must return a dictionary such as {{"No SLE": {{"model.sle": False}}}}.')

    rows = []
    for label, definition in definitions.items():
        try:
            row = Variant(str(label), str(label), _parse_changes(definition, file_config))
            check_config(row.apply(base_config))
        except InputError as error:
            raise InputError(f"{path}, row {label!r}: {error}") from error
        rows.append(row)
    _check_distinct_names(rows, base_config)
    return rows


def _parse_changes(definition: Any, file_config: Config) -> dict[str, Any]:
    if isinstance(definition, Config):
        changes = find_changes(file_config, definition)
    elif not isinstance(definition, Mapping):
        raise InputError(f"expected a dictionary of changes or a Config; got a {type(definition).__name__}.")
    elif "model.recipe" in definition:
        raise InputError('a recipe sets many fields. Give the row as a whole Config, such as get_config("strong").')
    else:
        changes = dict(definition)

    for name, _, declaration in iterate_fields(file_config):
        if name not in changes:
            continue
        if name in _SHARED_FIELDS:
            raise InputError(f"{name} must be equal in all rows. Set it in get_config or on the command line.")
        value, expected_type = changes[name], type(declaration.default)
        accepted_types = {float: (int, float), tuple: (list, tuple)}.get(expected_type, expected_type)
        if not declaration.metadata.get("extensible") and not isinstance(value, accepted_types):
            raise InputError(f"{name} is {value!r}; expected a value of type {expected_type.__name__}.")
    return changes


def _check_distinct_names(rows: list[Variant], base_config: Config) -> None:
    """Rejects rows that differ only in a user's objects with equal names, because they would share their runs."""
    for first, second in itertools.combinations(rows, 2):
        first_config, second_config = first.apply(base_config), second.apply(base_config)
        fields = find_changes(first_config, second_config)
        if fields and serialize_config(first_config) == serialize_config(second_config):
            raise InputError(
                f"The rows {first.label!r} and {second.label!r} have different objects with the same name in "
                f"{', '.join(fields)}. A run records only the name, so give each object its own."
            )
