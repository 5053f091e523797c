"""The loss, term by term: Eq. 14, the contrastive term, and the user's own terms."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hos_jax import ops
from hos_jax.config import Config, LossConfig, get_equations
from hos_jax.model.heads import Outputs
from hos_jax.ops.groups import Group
from hos_jax.ops.losses import gather_batch
from hos_jax.ops.normalization import l2_normalize
from ish_jax.io.errors import InputError

# Keys of metrics.jsonl that a user's loss term cannot have.
_RESERVED_NAMES = frozenset(
    {"step", "seconds", "skipped", "learning_rate", "loss", "gradient_norm", "modality_distance", "validation_mAP"}
)


class LossInputs(NamedTuple):
    """What a `LossTerm`'s function receives: the whole batch of B = P x K pairs, gathered from all devices.

    Attributes:
        outputs: The heads' outputs for each group, each with B rows.
        labels: (B,) identity indices, the same for every group. The K pairs of an identity are adjacent.
    """

    outputs: Mapping[Group, Outputs]
    labels: Array

    @property
    def visible(self) -> Outputs:
        """The outputs for the visible images, from the branch that embedding uses."""
        return self.outputs[Group.SHORT_VISIBLE]

    @property
    def infrared(self) -> Outputs:
        """The outputs for the infrared images, from the branch that embedding uses."""
        return self.outputs[Group.SHORT_INFRARED]


def compute_loss_terms(
    outputs: Mapping[Group, Outputs], labels: Array, config: Config, axis_name: str | None = None
) -> dict[str, Array]:
    """Computes the weighted terms, whose sum is the loss.

    Args:
        outputs: The network's outputs for this device's B pairs.
        labels: (B,) identity indices.
        config: The loss's fields, the recipe and K.
        axis_name: The mapped axis whose devices hold the rest of the batch.

    Returns:
        A scalar for each term, equal on all devices.

    Raises:
        InputError: A user's term has a name that is taken, or does not return a scalar.
    """
    loss = config.loss
    terms: dict[str, Array] = {}
    for branch in dict.fromkeys(group.branch for group in outputs):
        members = {group: value for group, value in outputs.items() if group.branch == branch}
        branch_terms = _compute_branch_terms(members, labels, loss, axis_name)
        terms = {name: value + terms.get(name, 0) for name, value in branch_terms.items()}

    if loss.mric_weight:
        embeddings = {group: value.embedding for group, value in outputs.items()}
        distance = get_equations(config.model.recipe).centre_distance
        mric = ops.mric_terms(embeddings, config.data.images_per_person, distance, axis_name)
        terms |= {name: loss.mric_weight * value for name, value in mric.items() if getattr(loss, name)}

    for term in loss.terms:
        if term.name in terms or term.name in _RESERVED_NAMES:
            raise InputError(f"loss.terms has a term named {term.name!r}, which is already a key of the logs.")
        value = term.function(jax.tree.map(lambda x: gather_batch(x, axis_name), LossInputs(outputs, labels)))
        if jnp.ndim(value):
            raise InputError(f"The loss term {term.name!r} returned shape {jnp.shape(value)}; expected a scalar.")
        terms[term.name] = term.weight * value
    return terms


def _compute_branch_terms(
    members: Mapping[Group, Outputs], labels: Array, loss: LossConfig, axis_name: str | None
) -> dict[str, Array]:
    outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), *members.values())
    branch_labels = jnp.tile(labels, len(members))
    terms = {}
    for name, logits in (("ce_global", outputs.global_logits), ("ce_stripes", outputs.stripe_logits)):
        if loss.identity_weight and logits is not None:
            value = ops.cross_entropy(logits, branch_labels, axis_name, loss.label_smoothing)
            terms[name] = loss.identity_weight * value
    if loss.triplet_weight:
        if loss.triplet == "hard":
            value = ops.hard_triplet(outputs.pooled, branch_labels, loss.margin, axis_name)
        else:
            value = ops.weighted_triplet(outputs.pooled, branch_labels, axis_name)
        terms["triplet"] = loss.triplet_weight * value
    if loss.contrastive_weight:
        visible, infrared = (
            next(value.embedding for group, value in members.items() if group.infrared == side)
            for side in (False, True)
        )
        value = ops.cross_modal_contrast(visible, infrared, labels, loss.temperature, axis_name)
        terms["contrastive"] = loss.contrastive_weight * value
    return terms


def compute_modality_distance(outputs: Mapping[Group, Outputs], axis_name: str) -> Array:
    """Returns the mean distance between the unit embeddings of each visible and infrared pair, for the logs."""
    visible, infrared = (
        l2_normalize(outputs[group].embedding) for group in (Group.SHORT_VISIBLE, Group.SHORT_INFRARED)
    )
    return lax.pmean(jnp.linalg.norm(lax.stop_gradient(visible - infrared), axis=-1).mean(), axis_name)
