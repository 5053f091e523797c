"""Common feature space learning (CFL): the middle features of Eq. 5 to 7, and Table 4's alternatives."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from hos_jax import ops
from hos_jax.config import ModelConfig
from hos_jax.model import initializers
from hos_jax.model.layers import BatchNorm, Dense, Layer
from hos_jax.ops.groups import MIDDLE_OF, Group, apply_concatenated
from hos_jax.ops.normalization import layer_norm
from hos_jax.recipes import Equations


def is_partner(target: Group, other: Group, fuse_across: str) -> bool:
    """Returns whether the group `other` contributes to the middle feature of `target`."""
    differences = (target.infrared != other.infrared, target.branch != other.branch)
    return {
        "both": any(differences),
        "modalities": differences == (True, False),
        "ranges": differences == (False, True),
    }[fuse_across]


class Middle(Layer):
    """Maps each source group's maps (B, H, W, C) to its middle group's. Only training uses it."""

    config: ModelConfig
    equations: Equations

    @nn.compact
    def __call__(self, sources: dict[Group, Array]) -> dict[Group, Array]:
        partners = {
            target: [other for other in sources if is_partner(target, other, self.config.fuse_across)]
            for target in sources
        }
        if self.config.fusion == "attention":
            branches = self._apply_attention(sources, partners)
        elif self.config.fusion == "addition":
            branches = {target: jnp.stack([sources[other] for other in partners[target]]).sum(0) for target in sources}
        else:
            project = self._create_projection(sources[Group.SHORT_VISIBLE].shape[-1])
            branches = {
                target: project(jnp.concatenate([sources[group] for group in (target, *partners[target])], -1))
                for target in sources
            }
        if self.equations.gated:
            branches = apply_concatenated(self.apply_gate, branches)
        return {MIDDLE_OF[target]: sources[target] + branches[target] for target in sources}

    def _create_projection(self, channels: int) -> nn.Sequential:
        """Returns a 1x1 convolution, BatchNorm and ReLU. Its batch statistics are those of one group."""
        dense = Dense(self.execution, channels, kernel_init=initializers.KAIMING, name="value")
        return nn.Sequential([dense, BatchNorm(self.execution, track_running_stats=False, name="value_norm"), nn.relu])

    def _apply_attention(self, sources: dict[Group, Array], partners: dict[Group, list[Group]]) -> dict[Group, Array]:
        """Each source is projected once, not once for each of the twelve alignments."""
        normalize = self.equations.normalize_attention
        shape = sources[Group.SHORT_VISIBLE].shape
        batch_size, channels = shape[0], shape[-1]
        nodes = {group: maps.reshape(batch_size, -1, channels) for group, maps in sources.items()}
        inputs = apply_concatenated(layer_norm, nodes) if normalize else nodes
        kernel_init = initializers.LECUN if normalize else initializers.KAIMING
        queries = apply_concatenated(Dense(self.execution, channels, kernel_init=kernel_init, name="query"), inputs)
        keys = apply_concatenated(Dense(self.execution, channels, kernel_init=kernel_init, name="key"), inputs)
        project = self._create_projection(channels)
        values = {group: project(nodes[group]) for group in nodes}
        return {
            target: ops.align(
                queries[target],
                [keys[other] for other in others],
                [values[other] for other in others],
                self.config.attention_cutoff,
                scale=channels**-0.5 if normalize else 1.0,
                subtract=self.equations.subtract_cutoff,
                policy=self.execution.policy,
            ).reshape(shape)
            for target, others in partners.items()
        }
