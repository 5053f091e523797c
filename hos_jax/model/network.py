"""HOS-Net: one network for every backbone, recipe and ablation."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from hos_jax.config import ModelConfig, get_equations
from hos_jax.model.backbones import get_backbone
from hos_jax.model.backbones.interface import Features, get_maps, replace_maps
from hos_jax.model.cfl import Middle
from hos_jax.model.heads import CLASSIFIER_NAMES, HEADS, Outputs
from hos_jax.model.hsl import Hypergraph
from hos_jax.model.initializers import draw_parameters
from hos_jax.model.layers import BATCH_STATS, ExecutionConfig, Layer, apply_remat
from hos_jax.model.sle import LongRange, ShortRange
from hos_jax.ops.groups import LONG_OF, MIDDLE_OF, SOURCES, Group, apply_concatenated
from ish_jax.io.errors import InputError

Images = Float[Array, "B H W 3"]
Variables = dict[str, Any]

# Modules that embedding does not run.
TRAINING_ONLY_NAMES = CLASSIFIER_NAMES | {"long_range", "middle"}


def get_input_groups(config: ModelConfig) -> tuple[Group, ...]:
    """Returns the views of a batch that the training pass takes, in order."""
    if config.channel_view:
        return Group.SHORT_VISIBLE, Group.SHORT_CHANNEL, Group.SHORT_INFRARED
    return Group.SHORT_VISIBLE, Group.SHORT_INFRARED


class HOSNet(Layer):
    """A backbone with SLE, HSL and CFL after the stage `config.insert_after`, and the heads."""

    config: ModelConfig
    num_classes: int

    def setup(self) -> None:
        execution, config = self.execution, self.config
        backbone, equations = get_backbone(config), get_equations(config.recipe)
        if backbone.separate_stems:
            self.visible_stem = backbone.create_stem(execution, config)
            self.infrared_stem = backbone.create_stem(execution, config)
        else:
            self.stem = backbone.create_stem(execution, config)
        stages = backbone.create_stages(execution, config)
        for number, stage in enumerate(stages, 2):
            setattr(self, f"stage{number}", stage)
        self.last_stage = len(stages) + 1
        has_modules = config.sle or config.hypergraph or config.fusion != "none"
        if has_modules and config.insert_after > self.last_stage:
            raise InputError(
                f"model.insert_after is {config.insert_after}; the backbone {backbone.name} has stages 1 to "
                f"{self.last_stage}."
            )
        self.module_stage = min(config.insert_after, self.last_stage)
        self.short_range = apply_remat(ShortRange, execution)(execution, config, equations)
        self.long_range = LongRange(execution, config, equations)
        self.hypergraph = apply_remat(Hypergraph, execution)(execution, config, equations)
        self.middle = apply_remat(Middle, execution)(execution, config, equations)
        self.heads = apply_remat(HEADS[config.head], execution)(execution, config, equations, self.num_classes)

    def __call__(self, views: dict[Group, Images]) -> dict[Group, Outputs]:
        """Runs the training pass.

        Args:
            views: Normalised images (B, H, W, 3) for each group of `get_input_groups`.

        Returns:
            The heads' outputs for those groups, and for the groups that SLE and CFL add.
        """
        config = self.config
        views = {group: views[group] for group in get_input_groups(config)}
        if get_backbone(config).separate_stems:
            visible = {group: images for group, images in views.items() if not group.infrared}
            groups = apply_concatenated(self.visible_stem, visible)
            groups[Group.SHORT_INFRARED] = self.infrared_stem(views[Group.SHORT_INFRARED])
        else:
            groups = apply_concatenated(self.stem, views)
        groups = apply_concatenated(lambda x: self._apply_stages(x, 1, self.module_stage), groups)
        if config.sle:
            inputs = {long: groups[short] for short, long in LONG_OF.items()}
            long_range = apply_concatenated(_lift_to_features(self.long_range), inputs)
            groups = apply_concatenated(_lift_to_features(self.short_range), groups) | long_range
        if config.hypergraph:
            groups = apply_concatenated(_lift_to_features(self.hypergraph), groups)
        if config.fusion != "none":
            sources = [group for group in SOURCES if group in groups]
            middle = self.middle({group: get_maps(groups[group]) for group in sources})
            groups |= {MIDDLE_OF[group]: replace_maps(groups[group], middle[MIDDLE_OF[group]]) for group in sources}
        return apply_concatenated(
            lambda x: self.heads(self._apply_stages(x, self.module_stage, self.last_stage)), groups
        )

    def embed(self, images: Images, infrared: Array | bool) -> Outputs:
        """Runs the test pass on normalised images (B, H, W, 3). `infrared` may be traced."""
        return self.heads(self.extract_features(images, infrared))

    def apply_heads(self, features: Features) -> Outputs:
        """Runs the part of `embed` that follows `extract_features`."""
        return self.heads(features)

    def extract_features(self, images: Images, infrared: Array | bool) -> Features:
        """Returns the last stage's features. The long-range branch and CFL do not run."""
        backbone = get_backbone(self.config)
        last_chunked_stage = min(self.module_stage, 1 + backbone.high_resolution_stages)

        def apply_first_stages(network: HOSNet, carry: None, chunk: Array) -> tuple[None, Features]:
            if backbone.separate_stems:
                x = nn.cond(
                    infrared, lambda net: net.infrared_stem(chunk), lambda net: net.visible_stem(chunk), network
                )
            else:
                x = network.stem(chunk)
            return carry, network._apply_stages(x, 1, last_chunked_stage)

        chunk_count = self.execution.policy.count_chunks(images, self.config.channels)
        if backbone.high_resolution_stages and chunk_count > 1:
            scan = nn.scan(apply_first_stages, variable_broadcast=True, check_constancy_invariants=False)
            _, chunks = scan(self, None, images.reshape(chunk_count, -1, *images.shape[1:]))
            x = jax.tree.map(lambda values: lax.collapse(values, 0, 2), chunks)
        else:
            _, x = apply_first_stages(self, None, images)
        x = self._apply_stages(x, last_chunked_stage, self.module_stage)
        if self.config.sle:
            x = _lift_to_features(self.short_range)(x)
        if self.config.hypergraph:
            x = _lift_to_features(self.hypergraph)(x)
        return self._apply_stages(x, self.module_stage, self.last_stage)

    def _apply_stages(self, x: Features, completed_stage: int, last_stage: int) -> Features:
        for number in range(completed_stage + 1, last_stage + 1):
            x = getattr(self, f"stage{number}")(x)
        return x


def _lift_to_features(module: Callable[[Array], Array]) -> Callable[[Features], Features]:
    """Returns `module` as a function of any `Features`. A class token bypasses it."""
    return lambda features: replace_maps(features, module(get_maps(features)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _initialize(config: ModelConfig, num_classes: int, key: Array) -> Variables:
    images = jnp.zeros((1, config.height, config.width, 3), jnp.float32)
    network = HOSNet(ExecutionConfig(train=True), config, num_classes)
    return dict(network.init(key, dict.fromkeys(get_input_groups(config), images), mutable=["params", BATCH_STATS]))


def initialize_variables(config: ModelConfig, num_classes: int, seed: int) -> Variables:
    """Returns random parameters and initial batch statistics for `num_classes` identities, as NumPy arrays."""
    return draw_parameters(_initialize(config, num_classes, jax.random.key(seed)), seed)


def get_variable_shapes(config: ModelConfig, num_classes: int) -> Variables:
    """Returns the tree of `initialize_variables` with a `ShapeDtypeStruct` for each array."""
    return nn.meta.unbox(_initialize.eval_shape(config, num_classes, jax.random.key(0)))
