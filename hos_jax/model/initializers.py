"""Initial values of parameters.

NumPy draws the random ones on the host. It gives the same values with every JAX version and device, and needs no
compilation for each shape. An initializer therefore returns a placeholder, which `draw_parameters` fills.
"""

import zlib
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.nn.initializers import Initializer


class _Placeholder(struct.PyTreeNode, nn.meta.AxisMetadata):
    value: jax.Array
    scale: float = struct.field(pytree_node=False)
    uniform: bool = struct.field(pytree_node=False)

    def unbox(self) -> jax.Array:
        return self.value

    def replace_boxed(self, val: Any) -> Self:
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self


def draw_parameters(variables: Any, seed: int) -> Any:
    """Returns the result of `Module.init` as NumPy arrays, with each placeholder drawn from `seed` and its path."""

    def draw_leaf(path: Any, leaf: Any) -> np.ndarray:
        if not isinstance(leaf, _Placeholder):
            return np.asarray(leaf)
        rng = np.random.default_rng([seed, zlib.crc32(jax.tree_util.keystr(path, simple=True, separator="/").encode())])
        shape = leaf.value.shape
        values = 2 * rng.random(shape, np.float32) - 1 if leaf.uniform else rng.standard_normal(shape, np.float32)
        return np.float32(leaf.scale) * values

    return jax.tree.map_with_path(draw_leaf, variables, is_leaf=lambda node: isinstance(node, _Placeholder))


def constant(value: float) -> Initializer:
    """Returns an initializer that fills a float32 array with `value`."""
    return jax.nn.initializers.constant(value, jnp.float32)


def _create_initializer(compute_scale: Callable[[tuple[int, ...]], float], uniform: bool = False) -> Initializer:
    def initialize(key: Any, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Any:
        return _Placeholder(jnp.zeros(shape, jnp.float32), compute_scale(shape), uniform)

    return initialize


PYTORCH = _create_initializer(lambda shape: float(np.prod(shape[:-1])) ** -0.5, uniform=True)
LECUN = _create_initializer(lambda shape: shape[-2] ** -0.5)
KAIMING = _create_initializer(lambda shape: (2 / shape[-2]) ** 0.5)
XAVIER_NORMAL = _create_initializer(lambda shape: (2 / sum(shape)) ** 0.5)
XAVIER_UNIFORM = _create_initializer(lambda shape: (6 / sum(shape)) ** 0.5, uniform=True)
CLASSIFIER = _create_initializer(lambda _: 0.001)
CLASS_CENTRES = _create_initializer(lambda _: 0.01)
POSITIONS = _create_initializer(lambda _: 0.02)
