"""Trains on tracks without identities, which it links in rounds. See docs/tracks.md."""

import dataclasses
import logging
import sys
from typing import Any

import numpy as np
from etils import epath
from tqdm import tqdm

from hos_jax.config import Config
from hos_jax.data.links import LINKS_FILE, format_links
from hos_jax.data.table import Dataset
from hos_jax.data.tracks import list_tracks
from hos_jax.inference.model import Model
from hos_jax.inference.storage import StoredModel
from hos_jax.model.network import Variables
from hos_jax.parallel.mesh import replicate
from hos_jax.scoring.evaluation import embed_table_images
from hos_jax.training.adaptation import CORRELATION_RANGE, measure_intensity_correlation
from hos_jax.training.linking import link_tracks
from hos_jax.training.schedule import TrainingPhase
from hos_jax.training.step import LinkedTrainState, TrainState
from hos_jax.training.trainer import Trainer
from ish_jax.io.files import write_bytes_atomic

_logger = logging.getLogger(__name__)

# Linking embeds this many images of each track, or as few as two to keep within the total.
_IMAGES_PER_TRACK, _TOTAL_IMAGES = 8, 40_000


class TrackTrainer(Trainer):
    """A trainer with one class for each given identity and each other track. Linked classes share one label.

    The links are part of the state, so that checkpoints hold them.
    """

    def __init__(
        self, config: Config, dataset: Dataset, workdir: epath.Path, starting_model: StoredModel | None = None
    ) -> None:
        super().__init__(config, dataset, workdir, starting_model)
        self._root, self._tracks = dataset.root, list_tracks(self.table)
        first_indices = [track.indices[0] for track in self._tracks]
        self._track_classes = np.searchsorted(self.sampler.identities, self.table.identity[first_indices])
        self._infrared = self.table.infrared[first_indices]
        rounds = 0 if all(track.identity for track in self._tracks) else config.data.link_rounds
        self._link_steps = {self.phases[-1].stop * number // rounds for number in range(rounds)}

    def prepare_step(self, step: int, state: Any) -> TrainState:
        """Links the tracks if `step` starts a round."""
        if step not in self._link_steps:
            return state
        groups, scores = link_tracks(self._tracks, self._embed_tracks(step, state))
        links = self._compute_class_links(groups)
        correlation = self._adopt_links(links)
        if step == 0 and not self.starting_model and correlation < CORRELATION_RANGE[1]:
            # Pretrained features do not match thermal to visible images, and training would confirm the wrong links.
            is_labelled = np.isin(groups, groups[[bool(track.identity) for track in self._tracks]])
            links = self._compute_class_links(2 * groups + (self._infrared & ~is_labelled))
            self.sampler.set_links(links)
        labels = links[self._track_classes]
        with tqdm.external_write_mode(sys.stderr):
            _logger.info(
                "Step %d: %d tracks are linked into %d people, of whom %d are in both modalities.",
                step,
                len(labels),
                len(np.unique(labels)),
                len(np.intersect1d(labels[self._infrared], labels[~self._infrared])),
            )
        values = {"links": links, "link_scores": scores.astype(np.float32), "correlation": np.float32(correlation)}
        return state.replace(**replicate(values, self.mesh))

    def restore_host_state(self, state: Any) -> None:
        """Continues with the links of a checkpoint."""
        self.sampler.set_links(np.asarray(state.links))
        self.intensity_correlation = float(state.correlation)

    def write_outputs(self, completed_steps: int, state: Any) -> None:
        """Writes links.csv. An earlier one, which the user may have edited, is renamed."""
        labels = np.asarray(state.links)[self._track_classes]
        content = format_links(self.table, self._root, self._tracks, labels, np.asarray(state.link_scores)).encode()
        file = self.workdir / LINKS_FILE
        if file.exists() and file.read_bytes() != content:
            file.rename(self.workdir / f"links-before-step-{completed_steps}.csv")
        write_bytes_atomic(file, content)
        _logger.info("Wrote %s. To train with corrections, edit it and pass it as --config.data.links.", file)

    def _embed_tracks(self, step: int, state: TrainState) -> list[np.ndarray]:
        count = np.clip(_TOTAL_IMAGES // len(self._tracks), 2, _IMAGES_PER_TRACK)
        samples = [
            track.indices[np.unique(np.linspace(0, len(track.indices) - 1, count).round().astype(int))]
            for track in self._tracks
        ]
        model = Model(self._create_stored_model(step + 1, state.variables), self.config.precision)
        embeddings = embed_table_images(model, self.table, self.image_cache, np.unique(np.concatenate(samples)), False)
        return [embeddings.get_embeddings(indices) for indices in samples]

    def _compute_class_links(self, groups: np.ndarray) -> np.ndarray:
        """Returns, for each class, the lowest class in the group of its tracks."""
        lowest_classes = np.full(groups.max() + 1, self.num_classes, np.int32)
        np.minimum.at(lowest_classes, groups, self._track_classes.astype(np.int32))
        links = np.empty(self.num_classes, np.int32)
        links[self._track_classes] = lowest_classes[groups]
        return links

    def _adopt_links(self, links: np.ndarray) -> float:
        """Samples and augments by `links` from now on, and returns the correlation of the linked modalities."""
        self.sampler.set_links(links)
        indices, identities = self.table.get_indices("train"), self.table.identity.copy()
        identities[indices] = self.sampler.identities[links[self.sampler.identities.searchsorted(identities[indices])]]
        linked_table = dataclasses.replace(self.table, identity=identities)
        self.intensity_correlation = float(np.float32(measure_intensity_correlation(linked_table, self.image_cache)))
        return self.intensity_correlation

    def _create_state(self, phase: TrainingPhase, variables: Variables, previous: Any = None) -> TrainState:
        state = super()._create_state(phase, variables)
        if previous is not None:
            return previous.replace(**vars(state))
        links, scores = np.arange(self.num_classes, dtype=np.int32), np.full(len(self._tracks), np.nan, np.float32)
        correlation = np.float32(self.intensity_correlation or 0)
        return LinkedTrainState(**vars(state), links=links, link_scores=scores, correlation=correlation)
