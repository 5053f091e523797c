"""Imports TensorFlow Datasets, which is not installed on every supported Python version."""

import importlib.util
import sys
from typing import Any

from ish_jax.io.errors import InputError


def import_tfds(feature: str) -> Any:
    """Imports `tensorflow_datasets` with its Google Cloud Storage lookups disabled.

    Args:
        feature: The subject of the error message, such as "hos_jax.prepare".

    Returns:
        The `tensorflow_datasets` module.

    Raises:
        InputError: If TFDS, or the `array_record` package that stores its records, is not installed.
    """
    if importlib.util.find_spec("tensorflow_datasets") is None:
        if sys.version_info >= (3, 15):
            cause = "its dependencies dm-tree and array_record have no build for Python 3.15. Use Python 3.12 to 3.14"
        else:
            cause = "run `pip install tensorflow-datasets`"
        raise InputError(f"{feature} requires tensorflow-datasets, which is not installed: {cause}.")
    if importlib.util.find_spec("array_record") is None:
        raise InputError(
            f"{feature} requires array_record, which is not installed. tensorflow-datasets installs it on Linux only: "
            "use Linux, or run `pip install array_record` if your platform has a build."
        )
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Otherwise each builder queries a public bucket.
    return tfds
