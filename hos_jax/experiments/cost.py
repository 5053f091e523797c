"""The cost of a model: its parameter and operation counts, and its run time without compilation."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from scipy.ndimage import median_filter

from hos_jax.config import ModelConfig
from hos_jax.inference.model import Model
from hos_jax.model.layers import ExecutionConfig
from hos_jax.model.network import HOSNet, get_input_groups, get_variable_shapes

_MEDIAN_WINDOW = 9  # steps
_MAX_TIMED_IMAGES = 1024


class Cost(NamedTuple):
    """Counts that do not depend on the device.

    Attributes:
        parameters: Without the classifiers, whose size depends on the dataset.
        embedding_flops: To embed one image without its mirror image.
        training_flops: Of the training forward pass, for one visible and one infrared image.
    """

    parameters: int
    embedding_flops: int
    training_flops: int


def count_cost(config: ModelConfig) -> Cost:
    """Returns the parameter and operation counts of the network that `config` describes, by tracing it."""
    variables = get_variable_shapes(config, 1)
    image = jax.ShapeDtypeStruct((1, config.height, config.width, 3), jnp.float32)
    inference_network, training_network = (HOSNet(ExecutionConfig(train), config, 1) for train in (False, True))
    embed = jax.make_jaxpr(lambda v, x: inference_network.apply(v, x, False, method="embed"))(variables, image)
    train = jax.make_jaxpr(
        lambda v, x: training_network.apply(v, dict.fromkeys(get_input_groups(config), x), mutable=True)
    )(variables, image)
    leaves = jax.tree.leaves_with_path(variables["params"])
    parameter_count = sum(leaf.size for path, leaf in leaves if "classifier" not in jax.tree_util.keystr(path))
    return Cost(parameter_count, count_flops(embed.jaxpr), count_flops(train.jaxpr))


def count_flops(jaxpr: Jaxpr) -> int:
    """Returns the operations in the matrix products and convolutions of `jaxpr`, at two for a multiply-add."""
    total = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in ("dot_general", "conv_general_dilated"):
            rhs_shape, output_shape = equation.invars[1].aval.shape, equation.outvars[0].aval.shape  # type: ignore[attr-defined]
            dimensions = equation.params["dimension_numbers"]
            contracted_axes = dimensions[0][1] if name == "dot_general" else dimensions.rhs_spec[1:]
            # The gradient of a strided convolution dilates its input with zeros, which are not counted.
            dilation = math.prod(equation.params.get("lhs_dilation", ()))
            total += 2 * math.prod(output_shape) * math.prod(rhs_shape[axis] for axis in contracted_axes) // dilation
        nested_flops = [count_flops(nested) for nested in jaxprs_in_params(equation.params)]
        total += max(nested_flops) if name == "cond" else sum(nested_flops) * equation.params.get("length", 1)
    return total


def estimate_warm_training_seconds(step_seconds: Sequence[float]) -> float:
    """Returns the total of a run's logged `step_seconds` without compilation, validation and checkpoints.

    Those prolong isolated steps, so each step counts as the median of its neighbours. A running median, unlike a
    global one, keeps the different step times of a recipe's phases.
    """
    return float(median_filter(np.array(step_seconds, float), _MEDIAN_WINDOW, mode="mirror").sum())


def measure_warm_embedding_seconds(model: Model, image_count: int) -> float:
    """Returns the time that this process takes to embed `image_count` decoded images, once the model is compiled.

    The time does not depend on the pixels, so it is measured on up to 1,024 random images and scaled.
    """
    image = np.random.default_rng(0).integers(0, 256, (model.height, model.width, 3), np.uint8)
    timed_count = min(image_count, _MAX_TIMED_IMAGES)
    model.embed_decoded([image], timed_count, False)  # compiles for the batch size of the next call
    start_time = time.perf_counter()
    model.embed_decoded([image] * timed_count, timed_count, False)
    return (time.perf_counter() - start_time) * image_count / timed_count
