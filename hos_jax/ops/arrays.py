"""Array types for shape annotations. `hos_jax.ops` lists the axis names."""

from typing import TypeAlias

import numpy as np
from jax import Array
from jaxtyping import Float

InputArray: TypeAlias = Array | np.ndarray  # noqa: UP040  jaxtyping needs the union itself
ScalarInput = Float[InputArray, ""] | float
Scalar = Float[Array, ""]
