"""Takes the steps of a run: phase by phase, with validation, checkpoints and a clean stop."""

import contextlib
import enum
import functools
import logging
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from tqdm import tqdm

from hos_jax.config import AugmentConfig, Config, replace_fields
from hos_jax.data.cache import ImageCache
from hos_jax.data.combination import COMBINED_LAYOUT
from hos_jax.data.provenance import compute_provenance
from hos_jax.data.sampler import Batch, Sampler
from hos_jax.data.table import Dataset, ImageTable, create_bidirectional_protocols
from hos_jax.inference.model import Model
from hos_jax.inference.storage import StoredModel, read_model, save_model
from hos_jax.model.network import Variables, get_variable_shapes, initialize_variables
from hos_jax.ops.device import select_compute_policy
from hos_jax.parallel import hosts
from hos_jax.parallel.mesh import create_mesh, get_replicated_sharding, replicate, shard_batch
from hos_jax.scoring.evaluation import embed_protocol_images, score_protocol
from hos_jax.training import initial_weights
from hos_jax.training.adaptation import adapt_augmentation, measure_intensity_correlation
from hos_jax.training.checkpoints import Checkpoints
from hos_jax.training.devices import needs_remat
from hos_jax.training.interruption import Interrupted, handle_stop_signals
from hos_jax.training.logs import Logs
from hos_jax.training.schedule import TrainingPhase, create_phases, get_last_step
from hos_jax.training.step import TrainState, TrainStep

_logger = logging.getLogger(__name__)

# The duration estimate costs two extra steps, so shorter runs have none.
_MIN_STEPS_TO_ESTIMATE = 40


class StepAction(enum.IntEnum):
    """What to do after a step. Processes agree on the maximum."""

    CONTINUE = 0
    SAVE = 1
    STOP = 2


def create_sampler(config: Config, table: ImageTable) -> Sampler:
    """Returns the run's sampler. With `data.shrink_batch`, P is the largest that the identities and devices allow."""
    data, identities_per_batch = config.data, config.data.people
    if data.shrink_batch:
        counts = range(2, min(data.people, len(table.get_identities("train"))) + 1)
        valid = [count for count in counts if count * data.images_per_person % jax.device_count() == 0]
        identities_per_batch = max(valid, default=data.people)
    return Sampler(table, identities_per_batch, data.images_per_person, config.seed)


class Trainer:
    """The data, phases and loop of one run.

    Args:
        config: The run's config.
        dataset: The opened `config.data`.
        workdir: The run directory.
        starting_model: The trained model that `config.weights` names, if it names one.
    """

    def __init__(
        self, config: Config, dataset: Dataset, workdir: epath.Path, starting_model: StoredModel | None = None
    ) -> None:
        self.config, self.table, self.workdir, self.starting_model = config, dataset.table, workdir, starting_model
        self.mesh, self.policy = create_mesh(), select_compute_policy(config.precision)
        self.sampler = create_sampler(config, self.table)
        self.num_classes = len(self.sampler.identities)
        self.image_cache = ImageCache(self.table.path, config.model.height, config.model.width)
        self.trained_on = compute_provenance(dataset)
        if starting_model:
            self.trained_on = self.trained_on.merge(starting_model.trained_on)
        self.phases = create_phases(config, self.sampler.steps_per_epoch)
        self.last_step = get_last_step(config, self.sampler.steps_per_epoch)
        self.intensity_correlation = 0.0
        if config.augment.adaptive:
            is_combined = dataset.layout == COMBINED_LAYOUT
            self.intensity_correlation = measure_intensity_correlation(self.table, self.image_cache, is_combined)
        self._best_file, self._last_validated_step = workdir / "best.safetensors", 0

    def create_initial_state(self) -> TrainState:
        """Returns the state before step 1, and logs which parameters were loaded."""
        variables = self._initialize_variables(self.phases[0], log=True)
        return replicate(self._create_state(self.phases[0], variables), self.mesh)

    def restore_host_state(self, state: TrainState) -> None:
        """Called with the state of a checkpoint, before it is trained or its model is selected."""

    def prepare_step(self, step: int, state: TrainState) -> TrainState:
        """Returns the state that `step` starts from. If that is not `state`, the augmentation may have changed."""
        return state

    def write_outputs(self, completed_steps: int, state: TrainState) -> None:
        """Called in the leader before the model is stored."""

    def get_abstract_state(self, completed_steps: int) -> TrainState:
        """Returns the shapes and shardings of the state after `completed_steps`, for restoring a checkpoint."""
        phase, sharding = self.get_phase(completed_steps), get_replicated_sharding(self.mesh)
        variables = get_variable_shapes(phase.config.model, self.num_classes)
        shapes = jax.eval_shape(functools.partial(self._create_state, phase), variables)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)

    def create_untrained_model(self, completed_steps: int) -> StoredModel:
        """Returns the network that step `completed_steps` trains, with its initial weights."""
        return self._create_stored_model(completed_steps, self._initialize_variables(self.get_phase(completed_steps)))

    def select_model(self, completed_steps: int, state: TrainState) -> StoredModel:
        """Returns the last step's model, or an earlier one of the same phase that validates better."""
        last = self._create_stored_model(completed_steps, state.variables)
        if not len(self.table.get_indices("validation")):
            return last
        best = self._read_best_model(completed_steps)
        if best and self._last_validated_step == completed_steps:  # `best` has already competed with this step.
            return best
        last = self._validate(last)
        return best if best and best.origin["validation_mAP"] >= last.origin["validation_mAP"] else last

    def apply_update_fraction(self, stored: StoredModel) -> StoredModel:
        """Returns `stored` with `optimizer.update_fraction` of the change to the backbone's loaded weights."""
        fraction = self.config.optimizer.update_fraction
        if fraction == 1 or not self.config.weights:
            return stored
        initial = self._initialize_variables(self.get_phase(stored.origin["step"]))
        return stored._replace(variables=initial_weights.interpolate_backbone(initial, stored.variables, fraction))

    def train(self, start_step: int, state: TrainState, checkpoints: Checkpoints) -> TrainState:
        """Takes the steps after `start_step` and returns the final state.

        Raises:
            Interrupted: A signal stopped the run, after a checkpoint was saved.
        """
        config, synchronize_action = self.config, hosts.ActionSynchronizer(self.mesh)
        validation_steps = np.linspace(0, self.phases[-1].stop, config.validations + 1).round()
        has_validation = len(self.table.get_indices("validation")) > 0
        state = self._start_step(start_step, state)
        self._log_plan(start_step, state)
        with (
            contextlib.closing(Logs(self.workdir, start_step, self.last_step)) as logs,
            handle_stop_signals() as is_stop_requested,
        ):
            save_time = time.monotonic() + config.checkpoint_seconds
            take_step = None
            for step in range(start_step, self.last_step):
                completed_steps, previous_state = step + 1, state
                phase = self.get_phase(completed_steps)
                if step > start_step:
                    state = self._start_step(step, state)
                if not take_step or state is not previous_state:
                    take_step = self._create_train_step(phase).jit(self.mesh)
                learning_rate = phase.compute_learning_rate(step)
                state, metrics = take_step(state, self.load_batch(step), np.float32(learning_rate))
                if has_validation and completed_steps in validation_steps:
                    metrics["validation_mAP"] = self._update_best_model(completed_steps, state)
                logs.add(completed_steps, {**metrics, "learning_rate": learning_rate})

                action = StepAction.CONTINUE
                if hosts.is_leader() and time.monotonic() >= save_time:
                    action, save_time = StepAction.SAVE, time.monotonic() + config.checkpoint_seconds
                action = StepAction(synchronize_action(StepAction.STOP if is_stop_requested() else action))
                if action != StepAction.CONTINUE or completed_steps == self.last_step:
                    logs.flush()
                    checkpoints.save(completed_steps, state)
                if action == StepAction.STOP:
                    checkpoints.wait()
                    raise Interrupted(
                        f"Saved step {completed_steps} in {self.workdir}. Run the same command to continue."
                    )
        return state

    def load_batch(self, step: int) -> Batch:
        """Returns the batch of `step` on the devices. Each host reads the images of its own devices."""
        local = Batch(*(column[hosts.get_local_slice(len(column))] for column in self.sampler(step)))
        return shard_batch(self.read_images(local), self.mesh)

    def read_images(self, batch: Batch) -> Batch:
        """Returns a batch of the sampler with pixels in place of the table's indices."""
        return batch._replace(visible=self.image_cache[batch.visible], infrared=self.image_cache[batch.infrared])

    def get_augmentation(self, config: Config) -> AugmentConfig:
        """Returns the augmentation of `config`, adapted to the training images if `augment.adaptive`."""
        if not config.augment.adaptive:
            return config.augment
        return adapt_augmentation(config.augment, self.intensity_correlation)

    def _start_step(self, step: int, state: TrainState) -> TrainState:
        """Returns the result of `prepare_step`, with a new network and optimizer state if `step` starts a phase."""
        phase = self.get_phase(step + 1)
        if step == phase.start > 0:
            trained = jax.device_get(state.variables)
            variables = initial_weights.keep_trained_values(self._initialize_variables(phase, False), trained)
            state = replicate(self._create_state(phase, variables, state), self.mesh)
        return self.prepare_step(step, state)

    def _log_plan(self, start_step: int, state: TrainState) -> None:
        """Logs the augmentation that was selected, and the duration that a trial step on a copy of `state` implies."""
        phase = self.get_phase(start_step + 1)
        train_step = self._create_train_step(phase)
        if phase.config.augment.adaptive:
            augment = train_step.config.augment
            _logger.info(
                "Visible and infrared brightness correlate by %.2f, so augment.invert is %.2g and augment.fold %.2g.",
                self.intensity_correlation,
                augment.invert,
                augment.fold,
            )
        step_count = self.last_step - start_step
        person_count = len(self.sampler.labels)
        _logger.info("Training on %d people for %d steps in %s. Compiling.", person_count, step_count, self.workdir)
        if step_count < _MIN_STEPS_TO_ESTIMATE:
            return
        take_step, state = train_step.jit(self.mesh), jax.tree.map(jnp.copy, state)
        for _ in range(2):  # the first call compiles
            start_time = time.monotonic()
            state, _ = jax.block_until_ready(take_step(state, self.load_batch(start_step), np.float32(0)))
        duration = tqdm.format_interval((time.monotonic() - start_time) * step_count)
        qualifier = "about" if phase is self.get_phase(self.last_step) else "at least"
        _logger.info("Training will take %s %s, followed by scoring.", qualifier, duration)

    def _update_best_model(self, completed_steps: int, state: TrainState) -> float:
        """Stores the model if it is the phase's best on the validation identities, and returns its mAP."""
        stored = self._validate(self._create_stored_model(completed_steps, state.variables))

        def save_if_best() -> None:
            best = self._read_best_model(completed_steps)
            if not best or stored.origin["validation_mAP"] > best.origin["validation_mAP"]:
                save_model(self._best_file, stored)

        hosts.run_on_leader(save_if_best)
        self._last_validated_step = completed_steps
        return stored.origin["validation_mAP"]

    def _validate(self, stored: StoredModel) -> StoredModel:
        """Returns `stored` with the mean validation mAP of both directions in its origin."""
        protocols = create_bidirectional_protocols(self.table, "validation")
        embeddings = embed_protocol_images(
            Model(stored, self.config.precision), self.table, self.image_cache, protocols
        )
        value = float(np.mean([score_protocol(protocol, self.table, embeddings)["mAP"] for protocol in protocols]))
        return stored._replace(origin=stored.origin | {"chosen_by": "validation", "validation_mAP": value})

    def _read_best_model(self, completed_steps: int) -> StoredModel | None:
        """Returns the stored best model if it belongs to the same phase. Earlier phases train other networks."""
        if not self._best_file.exists():
            return None
        best, phase = read_model(self._best_file), self.get_phase(completed_steps)
        if not phase.start < best.origin["step"] <= phase.stop:
            return None
        return best._replace(config=phase.config, trained_on=self.trained_on)

    def _create_stored_model(self, completed_steps: int, variables: Variables) -> StoredModel:
        origin: dict[str, Any] = {"step": completed_steps, "chosen_by": "last step"}
        config = self.get_phase(completed_steps).config
        return StoredModel(config, self.num_classes, jax.device_get(variables), self.trained_on, origin)

    def get_phase(self, completed_steps: int) -> TrainingPhase:
        """Returns the phase that the state belongs to after `completed_steps`."""
        return next(phase for phase in self.phases if completed_steps <= phase.stop)

    def _create_train_step(self, phase: TrainingPhase) -> TrainStep:
        config = replace_fields(phase.config, {})
        config.augment = self.get_augmentation(config)
        remat = needs_remat(config, self.policy, self.mesh.size)
        return TrainStep(config, self.num_classes, self.policy, remat, fine_tuning=self.starting_model is not None)

    def _initialize_variables(self, phase: TrainingPhase, load_pretrained: bool = True, log: bool = False) -> Variables:
        initial = initialize_variables(phase.config.model, self.num_classes, self.config.seed)
        if self.starting_model:
            variables = initial_weights.load_trained_model(initial, phase.config.model, self.starting_model)
        elif self.config.weights and load_pretrained:
            variables = initial_weights.load_pretrained_backbone(initial, phase.config)
        else:
            return initial
        if log:
            initial_weights.log_loaded_parameters(self.config.weights, initial, variables)
        return variables

    def _create_state(self, phase: TrainingPhase, variables: Variables, previous: Any = None) -> TrainState:
        """Returns the first state of `phase`. `previous` is the last state of the phase before it."""
        return self._create_train_step(phase).create_state(variables)
