"""The nine feature groups that the network derives from a training batch. Each holds P * K samples."""

import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp


class Group(enum.StrEnum):
    """A feature group, named by its branch and by the view of the images that it comes from."""

    SHORT_VISIBLE = enum.auto()
    SHORT_CHANNEL = enum.auto()  # the visible images after channel augmentation: one channel copied to all three
    SHORT_INFRARED = enum.auto()
    LONG_VISIBLE = enum.auto()
    LONG_INFRARED = enum.auto()
    MIDDLE_SHORT_VISIBLE = enum.auto()
    MIDDLE_SHORT_INFRARED = enum.auto()
    MIDDLE_LONG_VISIBLE = enum.auto()
    MIDDLE_LONG_INFRARED = enum.auto()

    @property
    def infrared(self) -> bool:
        """Whether the group comes from the infrared images."""
        return self.endswith("infrared")

    @property
    def branch(self) -> str:
        """`short`, `long`, `middle_short` or `middle_long`. Triplets are mined within a branch."""
        return self.rpartition("_")[0]


LONG_OF = {Group.SHORT_VISIBLE: Group.LONG_VISIBLE, Group.SHORT_INFRARED: Group.LONG_INFRARED}
SOURCES = (*LONG_OF, *LONG_OF.values())  # the inputs of CFL, which the paper calls Q
MIDDLE_OF = {source: Group(f"middle_{source}") for source in SOURCES}


def apply_concatenated(function: Callable[[Any], Any], groups: Mapping[Group, Any]) -> dict[Group, Any]:
    """Applies `function` once to the concatenation of all groups, so that they share batch statistics.

    Args:
        function: Maps a pytree of arrays of shape `[len(groups) * B, ...]` to a pytree with the same leading axis.
        groups: An array of shape `[B, ...]` for each group, or a pytree of them. All have the same structure.

    Returns:
        For each group, its slice of the pytree that `function` returned.
    """
    concatenated = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *groups.values())
    leaves, tree_definition = jax.tree.flatten(function(concatenated))
    leaves_by_group = zip(*(jnp.split(leaf, len(groups)) for leaf in leaves), strict=True)
    return {
        group: jax.tree.unflatten(tree_definition, group_leaves)
        for group, group_leaves in zip(groups, leaves_by_group, strict=True)
    }
