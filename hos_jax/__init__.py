"""HOS-Net: visible-infrared person re-identification in JAX."""

import lazy_loader

from ish_jax.io.errors import InputError

__version__ = "0.2.0"

# __init__.pyi lists the public names. Each is imported on first use, so that `--help` does not import JAX.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["InputError"]


def __dir__() -> list[str]:
    return sorted(__all__)
