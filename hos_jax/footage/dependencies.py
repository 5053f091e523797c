"""Imports the libraries of the extra `video`."""

import importlib
from typing import Any

from ish_jax.io.errors import InputError


class DependencyError(InputError):
    """A library or the detector cannot be loaded, so the remaining videos would fail too."""


def import_video_library(name: str) -> Any:
    """Returns the module `name`, or raises a DependencyError that says how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise DependencyError(
            f'Cropping needs the package {error.name}. In the project\'s directory, run: pip install ".[video]"'
        ) from error
    except ImportError as error:  # The tracker depends on OpenCV's desktop build, which servers cannot load as is.
        raise DependencyError(
            f"Cannot import {name}: {error}. On a server without OpenGL, run: apt install libgl1 libglib2.0-0"
        ) from error
