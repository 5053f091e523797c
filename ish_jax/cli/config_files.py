"""Runs a config file and applies `--config.field=value` overrides, for the config dataclass of either package."""

import contextlib
import dataclasses
import difflib
import importlib.resources
import runpy
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ish_jax.io.errors import InputError


def load_config_file[ConfigT](
    name: str, overrides: Sequence[str], config_class: type[ConfigT], bundled_names: Sequence[str]
) -> ConfigT:
    """Calls a config file's `get_config` and applies the overrides to its result.

    Args:
        name: A path or one of `bundled_names`. Text after a colon, as in `regdb:small`, is passed to `get_config`.
        overrides: Command-line arguments such as `--config.data.root=DIR`.
        config_class: The dataclass that `get_config` must return. Its package holds the bundled configs.
        bundled_names: The names of the files in `configs/` that belong to that package.

    Returns:
        The config.

    Raises:
        InputError: The file is missing or fails, or an override is malformed or names no field.
    """
    path, variants = find_config_file(name, config_class.__module__.partition(".")[0], bundled_names)
    with report_config_errors(path):
        get_config = runpy.run_path(str(path))["get_config"]
        config = get_config(variants) if variants else get_config()
    if not isinstance(config, config_class):
        expected = f"{config_class.__module__}.{config_class.__name__}"
        raise InputError(f"get_config in {path} returned a {type(config).__name__}; expected a {expected}.")
    return apply_overrides(config, overrides)


@contextlib.contextmanager
def report_config_errors(path: Path, signature: str = "get_config(variants='')") -> Iterator[None]:
    """Converts an exception of the config file `path` to an `InputError` with its line, or the expected `signature`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The file is the user's program, so it can raise anything.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f"{path}, line {lines[-1]}" if lines else f"{path} must define {signature}"
        raise InputError(f"{location}: {type(error).__name__}: {error}") from error


def find_config_file(name: str, package_name: str, bundled_names: Sequence[str]) -> tuple[Path, str]:
    """Returns the file that a `--config` value names, and the variants after its colon ("" if there are none)."""
    location, colon, variants = name.rpartition(":")
    if not colon or variants.endswith(".py"):
        location, variants = name, ""
    if Path(location).is_file():
        return Path(location), variants
    stem = location.removeprefix("configs/").removesuffix(".py")
    if stem not in bundled_names:
        raise InputError(f"There is no config {location}. Give a file, or one of {', '.join(bundled_names)}.")
    package_directory = Path(str(importlib.resources.files(package_name)))
    # A wheel has the configs inside the package, and a checkout has them beside it.
    parent = package_directory if (package_directory / "configs").is_dir() else package_directory.parent
    return parent / "configs" / f"{stem}.py", variants


def _iterate_flags(config: Any, prefix: str) -> Iterator[str]:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            yield from _iterate_flags(value, f"{prefix}.{field.name}")
        else:
            yield f"{prefix}.{field.name}"


def apply_overrides[ConfigT](config: ConfigT, overrides: Sequence[str]) -> ConfigT:
    """Returns the dataclass `config` with the `--config.field=value` arguments in `overrides` applied."""
    if not overrides:
        return config
    from absl import flags
    from ml_collections import config_flags

    known_flags = list(_iterate_flags(config, "--config"))
    for argument in overrides:
        flag = argument.partition("=")[0]
        if f"--config.{flag.removeprefix('config.')}" in known_flags and "=" in argument:
            raise InputError(f"Write the override {argument!r} as --config.{argument.removeprefix('config.')}.")
        if flag.startswith("--") and flag.replace("--noconfig.", "--config.") not in known_flags:
            similar_flags = difflib.get_close_matches(flag, known_flags, 1, 0.7)
            suggestion = f" Did you mean {similar_flags[0]}?" if similar_flags else ""
            raise InputError(f"Unknown option {flag}.{suggestion}")
    flag_values, argv = flags.FlagValues(), ["command", *overrides]
    holder = config_flags.DEFINE_config_dataclass("config", config, flag_values=flag_values, sys_argv=argv)
    try:
        positional_arguments = flag_values(argv)[1:]
    except flags.Error as error:
        raise InputError(str(error)) from error
    if positional_arguments:
        raise InputError(
            f"Unexpected argument {positional_arguments[0]!r}. "
            "An override has the form --config.FIELD=VALUE, in quotes if VALUE has spaces."
        )
    return holder.value
