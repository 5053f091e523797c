"""One optimizer step, written for one device of a named axis."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from hos_jax.config import Config, reset_host_fields
from hos_jax.data.augment import create_training_views
from hos_jax.data.sampler import Batch
from hos_jax.model.layers import BATCH_STATS, ExecutionConfig
from hos_jax.model.network import HOSNet, Variables
from hos_jax.ops.device import ComputePolicy
from hos_jax.ops.groups import Group
from hos_jax.parallel.mesh import AXIS
from hos_jax.training.objective import compute_loss_terms, compute_modality_distance
from hos_jax.training.optimizer import create_optimizer, split_frozen_parameters

Metrics = dict[str, Array]


class TrainState(struct.PyTreeNode):
    """What a checkpoint holds. The field names are on disk."""

    params: Any
    statistics: Any  # BatchNorm's running statistics
    optimizer: Any

    @property
    def variables(self) -> Variables:
        """The network's variables."""
        return {"params": self.params, BATCH_STATS: self.statistics}


class LinkedTrainState(TrainState):
    """The state of a run on tracks without identities."""

    links: Any  # (num_classes,) int32: the label that each class's images have, which is a class linked to itself
    link_scores: Any  # (tracks,) float32, for links.csv
    correlation: Any  # of the linked tracks' brightness, for `augment.adaptive`


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """All that a step is compiled for. Runs that differ only in data, seed or schedule compare equal, and share it.

    Attributes:
        config: The phase's config, with defaults in the fields that only the host reads.
        num_classes: The number of training identities.
        policy: The precision and device forms.
        remat: Whether the backward pass recomputes activations.
        fine_tuning: Whether the run started from a trained model.
    """

    config: Config
    num_classes: int
    policy: ComputePolicy
    remat: bool = False
    fine_tuning: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", reset_host_fields(self.config))

    def create_state(self, variables: Variables) -> TrainState:
        """Returns `variables` with a new optimizer state."""
        trainable, _ = split_frozen_parameters(variables["params"], self.config.optimizer.frozen_stages)
        optimizer_state = jax.jit(create_optimizer(self.config).init)(trainable)
        return TrainState(variables["params"], variables[BATCH_STATS], optimizer_state)

    def compute_loss(self, params: Any, state: TrainState, batch: Batch) -> tuple[Array, tuple[Any, Metrics]]:
        """Returns the loss of this device's part of a batch, with the updated batch statistics and the metrics."""
        config = self.config
        network = HOSNet(ExecutionConfig(True, self.policy, AXIS, self.remat), config.model, self.num_classes)
        groups = Group.SHORT_VISIBLE, Group.SHORT_CHANNEL, Group.SHORT_INFRARED
        images = create_training_views(
            batch.visible, batch.infrared, batch.seeds, config.augment, config.model.stretch_contrast
        )
        views = dict(zip(groups, images, strict=True))
        outputs: Any
        outputs, updated = network.apply(state.variables | {"params": params}, views, mutable=BATCH_STATS)
        if isinstance(state, LinkedTrainState):  # A class that was merged into another must not be its negative.
            is_label = state.links == jnp.arange(self.num_classes)
            outputs = {group: value.mask_logits(is_label) for group, value in outputs.items()}
        terms = compute_loss_terms(outputs, batch.labels, config, AXIS)
        loss = sum(terms.values(), jnp.float32(0))
        metrics = {"loss": loss, **terms, "modality_distance": compute_modality_distance(outputs, AXIS)}
        return loss, (updated[BATCH_STATS], metrics)

    def update_state(self, state: TrainState, batch: Batch, learning_rate: Any) -> tuple[TrainState, Metrics]:
        """Takes the step under `pmap` or `shard_map` over `AXIS`. NaN or infinity leaves the state unchanged."""
        config = self.config.optimizer
        trainable, frozen = split_frozen_parameters(state.params, config.frozen_stages)
        gradients, (batch_stats, metrics) = jax.grad(
            lambda params: self.compute_loss(params | frozen, state, batch), has_aux=True
        )(trainable)
        gradients = lax.pmean(gradients, AXIS)
        norm = optax.tree.norm(gradients)
        if config.max_gradient_norm:
            gradients = optax.tree.scale(jnp.minimum(1, config.max_gradient_norm / norm), gradients)
        optimizer = create_optimizer(self.config, self.fine_tuning)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, trainable)
        finite = jnp.isfinite(metrics["loss"] + norm + optax.tree.sum(batch_stats))
        trainable, batch_stats, optimizer_state = optax.tree.where(
            finite,
            (optax.tree.add_scale(trainable, learning_rate, updates), batch_stats, optimizer_state),
            (trainable, state.statistics, state.optimizer),
        )
        metrics |= {"gradient_norm": norm, "skipped": ~finite}
        return state.replace(params=trainable | frozen, statistics=batch_stats, optimizer=optimizer_state), metrics

    @functools.lru_cache(4)  # noqa: B019 (the cache is meant to outlive the instance)
    def jit(self, mesh: Mesh | AbstractMesh) -> Any:
        """Returns `update_state` jitted for `mesh`. The state is replicated and donated, and the batch is sharded."""
        replicated_spec, batch_spec = PartitionSpec(), PartitionSpec(AXIS)
        # With check_vma=False, collectives differentiate as they do under pmap, so one function serves both.
        mapped = jax.shard_map(
            self.update_state,
            mesh=mesh,
            in_specs=(replicated_spec, batch_spec, replicated_spec),
            out_specs=replicated_spec,
            check_vma=False,
        )
        return jax.jit(mapped, donate_argnums=0, compiler_options=self.policy.get_training_compiler_options())
