"""Image Set Hashing: short binary codes for sets of points, and search over them."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that a command's --help does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
