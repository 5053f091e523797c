"""Batches of P identities with K images of each modality, as a pure function of the seed and the step."""

from typing import Any, NamedTuple

import numpy as np

from hos_jax.data.table import ImageTable
from ish_jax.io.errors import InputError


class Batch(NamedTuple):
    """B = P x K image pairs, with the K pairs of an identity adjacent."""

    visible: Any  # (B,) indices into the table, which the trainer replaces with (B, H, W, 3) uint8 pixels
    infrared: Any
    labels: Any  # (B,) int32 indices into `Sampler.identities`
    seeds: Any  # (B, 2) uint32, for augmentation


class Sampler:
    """Draws batches from the training split of `table`.

    An identity with one modality, as an unlinked track has, supplies both images of a pair from that modality.

    Args:
        table: The images.
        identities_per_batch: P.
        images_per_identity: K.
        seed: The run's seed.

    Attributes:
        identities: The sorted names of the training identities.
        labels: The labels that are drawn.
        steps_per_epoch: The number of images in the larger modality, over the batch size.
    """

    def __init__(self, table: ImageTable, identities_per_batch: int, images_per_identity: int, seed: int) -> None:
        self.identities = table.get_identities("train")
        if len(self.identities) < identities_per_batch:
            raise InputError(
                f"A batch takes {identities_per_batch} people, but only {len(self.identities)} training people appear "
                "in both modalities. Lower --config.data.people (to 2 at the least) or add people."
            )
        self._identities_per_batch, self._images_per_identity = identities_per_batch, images_per_identity
        self._table, self._seed = table, seed
        self.set_links(np.arange(len(self.identities)))
        image_count = self._counts.sum(1, where=self._has_images).max()
        self.steps_per_epoch = max(1, int(image_count) // (identities_per_batch * images_per_identity))

    def set_links(self, links: np.ndarray) -> None:
        """Gives the images of `identities[i]` the label `links[i]`, so that linked identities are drawn as one."""
        indices = self._table.get_indices("train")
        labels = links[np.searchsorted(self.identities, self._table.identity[indices])]
        buckets = self._table.infrared[indices] * len(links) + labels
        counts = np.bincount(buckets, minlength=2 * len(links))
        offsets, counts = (counts.cumsum() - counts).reshape(2, -1), counts.reshape(2, -1)
        self.labels, self._has_images = np.unique(links), counts > 0
        self._indices = indices[np.argsort(buckets, kind="stable")]
        # The offset and count in `_indices`, (2, labels), of each modality and label.
        self._offsets, self._counts = (np.where(self._has_images, x, x[::-1]) for x in (offsets, counts))

    def __call__(self, step: int) -> Batch:
        """Returns the batch of `step`: distinct labels if there are enough, and images drawn with replacement."""
        rng = np.random.default_rng([self._seed, step])
        count = self._identities_per_batch
        labels = rng.choice(self.labels, count, replace=len(self.labels) < count)
        return self.sample_pairs(labels.repeat(self._images_per_identity), rng)

    def sample_pairs(self, labels: np.ndarray, rng: np.random.Generator) -> Batch:
        """Returns a random visible and infrared image of each of `labels`, (B,)."""
        visible, infrared = (
            self._indices[offsets[labels] + rng.integers(counts[labels])]
            for offsets, counts in zip(self._offsets, self._counts, strict=True)
        )
        seeds = rng.integers(2**32, size=(len(labels), 2), dtype=np.uint32)
        return Batch(visible, infrared, labels.astype(np.int32), seeds)
