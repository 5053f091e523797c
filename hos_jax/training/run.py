"""A whole run: from a config to a scored model, resuming from the newest checkpoint."""

import contextlib
import logging

import jax
from etils import epath

from hos_jax.config import Config, check_config, freeze_config, replace_fields, serialize_config
from hos_jax.data.dataset import open_dataset
from hos_jax.data.provenance import compute_provenance
from hos_jax.data.table import Dataset
from hos_jax.inference.model import Model
from hos_jax.inference.storage import MODEL_FILE, StoredModel, read_model, save_model
from hos_jax.ops.device import select_compute_policy
from hos_jax.parallel import hosts
from hos_jax.scoring.evaluation import describe_conditions, evaluate
from hos_jax.scoring.results import RESULTS_FILE, Results, compute_scores_digest, read_results_history, save_results
from hos_jax.training.checkpoints import Checkpoints
from hos_jax.training.devices import check_batch, describe_devices
from hos_jax.training.initial_weights import read_trained_model
from hos_jax.training.projection import add_projection
from hos_jax.training.schedule import get_last_step
from hos_jax.training.trainer import Trainer, create_sampler
from hos_jax.training.workdir import check_same_run, get_default_workdir, has_checkpoint, lock_workdir, read_data_digest
from ish_jax.io.files import PathLike, resolve_path

_logger = logging.getLogger(__name__)

# A fine-tuning run's copy of its starting model, so that it resumes even if the original has changed or moved.
STARTING_MODEL_FILE = "initial.safetensors"


def _get_trainer_class(needs_linking: bool) -> type[Trainer]:
    if not needs_linking:
        return Trainer
    from hos_jax.training.track_trainer import TrackTrainer  # imports scikit-learn, which takes a second

    return TrackTrainer


def fit(config: Config, workdir: PathLike | None = None) -> Results:
    """Trains, stores and scores a model. Calling it again with the same arguments resumes the run.

    Args:
        config: The run's config, which is not modified.
        workdir: The run directory, local or in a bucket. The default is under `runs/`.

    Returns:
        The content of results.json. It has no scores if the dataset has unlabelled tracks and no test split.

    Raises:
        InputError: The config or the dataset is invalid, or `workdir` holds another run.

    Examples:
        Two steps of the demo's network without SLE, HSL and CFL, on a directory of synthetic people:

        >>> import hos_jax
        >>> hos_jax.draw_people("people", people=12, frames=2)
        >>> config = hos_jax.load_config("demo", ["--config.data.layout=custom", "--config.data.root=people"])
        >>> config.model.sle, config.model.hypergraph, config.model.fusion = False, False, "none"
        >>> config.data.people, config.max_steps = 4, 2
        >>> results = hos_jax.fit(config, "runs/example")
        >>> results["steps"], 0 < results["mAP"] <= 1
        (2, True)
    """
    check_config(config)
    check_batch(config.data, jax.device_count())
    _logger.info("Devices: %s.", describe_devices(select_compute_policy(config.precision)))
    directory = resolve_path(workdir or get_default_workdir(config))
    with hosts.synchronize_failures():
        config, dataset, starting_model = _open_inputs(config, directory)
        trainer = _get_trainer_class(dataset.needs_linking)(config, dataset, directory, starting_model)

    with lock_workdir(directory, config, trainer.trained_on):
        with contextlib.closing(Checkpoints(directory / "checkpoints")) as checkpoints:
            start_step, state = checkpoints.restore(trainer.get_abstract_state)
            if start_step:
                _logger.info("Continuing %s from step %d.", directory, start_step)
                trainer.restore_host_state(state)
            else:
                state = trainer.create_initial_state()
                hosts.run_on_leader(lambda: _store_starting_model(directory, starting_model))
            if start_step < trainer.last_step:
                state = trainer.train(start_step, state, checkpoints)
        last_step = max(start_step, trainer.last_step)
        previous_results = _read_results(directory, last_step)
        if previous_results:  # The model stays as it is, because indexes hold its fingerprint.
            stored = read_model(directory)._replace(config=trainer.get_phase(last_step).config)
            start_step = previous_results.get("resumed_from_step", start_step)
        else:
            stored = trainer.apply_update_fraction(trainer.select_model(last_step, state))
            if config.model.embedding_size:
                stored = add_projection(stored, trainer)
            hosts.run_on_leader(lambda: trainer.write_outputs(last_step, state))
            hosts.run_on_leader(lambda: save_model(directory / MODEL_FILE, stored))
        state = None  # frees device memory for scoring

        model = Model(stored, config.precision)
        results = (
            evaluate(model, config.data) if dataset.protocols else describe_conditions(model, config.data, dataset)
        )
        results |= {"steps": last_step, "resumed_from_step": start_step}
        if config.data.layout == "synthetic":
            untrained = Model(trainer.create_untrained_model(last_step), config.precision)
            results["untrained_rank1"] = evaluate(untrained, config.data)["rank1"]
        hosts.run_on_leader(lambda: save_results(directory / RESULTS_FILE, results))
    return results


def read_finished_results(config: Config, workdir: epath.Path) -> Results | None:
    """Returns what `fit` would, without decoding an image, if `workdir` holds this run and it has finished."""
    if not (workdir / RESULTS_FILE).exists():
        return None
    config, dataset, _ = _open_inputs(config, workdir)
    check_same_run(workdir, config, compute_provenance(dataset))
    sampler = create_sampler(config, dataset.table)
    results = _read_results(workdir, get_last_step(config, sampler.steps_per_epoch))
    if not results or results.get("scores_sha256") != compute_scores_digest(results):  # `fit` scores the model again.
        return None
    return results if results["data"] == serialize_config(config.data) and results["flip"] else None


def _open_inputs(config: Config, workdir: epath.Path) -> tuple[Config, Dataset, StoredModel | None]:
    """Returns the frozen config with the dataset's absolute root, the dataset, and the starting model if any."""
    if not has_checkpoint(workdir):
        starting_model = read_trained_model(config.weights)
    elif (workdir / STARTING_MODEL_FILE).exists():
        starting_model = read_model(workdir / STARTING_MODEL_FILE)
    else:
        starting_model = None
    trained_on = starting_model.trained_on if starting_model else None
    dataset = open_dataset(config.data, trained_on, read_data_digest(workdir))
    return freeze_config(replace_fields(config, {"data.root": dataset.root})), dataset, starting_model


def _store_starting_model(workdir: epath.Path, starting_model: StoredModel | None) -> None:
    if starting_model:
        save_model(workdir / STARTING_MODEL_FILE, starting_model)
    else:  # An earlier start with other weights may have stopped before its first checkpoint.
        (workdir / STARTING_MODEL_FILE).unlink(missing_ok=True)


def _read_results(workdir: epath.Path, last_step: int) -> Results | None:
    """Returns the stored results if they are those of `last_step` or a later step."""
    history = read_results_history(workdir / RESULTS_FILE)
    is_finished = history and history[-1].get("steps", 0) >= last_step and (workdir / MODEL_FILE).exists()
    return history[-1] if is_finished else None
