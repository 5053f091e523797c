"""Fits the closed-form metric that follows the network, for `model.embedding_size`. See docs/model.md."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from tqdm import tqdm

from hos_jax.config import AugmentConfig
from hos_jax.data.augment import create_training_views
from hos_jax.data.sampler import Batch
from hos_jax.inference.model import Model
from hos_jax.inference.storage import PART_NORMS, PROJECTION, StoredModel
from hos_jax.model.network import HOSNet, Variables
from hos_jax.ops.normalization import l2_normalize, normalize_parts
from hos_jax.training.trainer import Trainer

_PAIR_COUNT = 1024  # augmented visible and infrared pairs that the metric is fitted on
_MIN_PAIRS_PER_IDENTITY, _MAX_PAIRS_PER_IDENTITY = 2, 32
_BATCH_SIZE = 32
_CHANNEL_SHRINKAGE = 3.0  # as `shrinkage` in `fit_projection`, for the reduction of the channels


def add_projection(stored: StoredModel, trainer: Trainer) -> StoredModel:
    """Returns `stored` with a projection that is fitted on augmented views of the training images."""
    config = stored.config.model
    embeddings, labels, infrared = embed_training_pairs(stored, trainer)
    part_count = 1 + config.stripes if config.head == "joint" else 1
    norms = np.full(part_count, part_count**-0.5, np.float32)  # so that no unusual stripe outweighs the others
    embeddings = np.asarray(normalize_parts(embeddings, norms))
    projection = fit_projection(embeddings, labels, part_count, config.embedding_size, infrared=infrared)
    projection[PART_NORMS] = norms
    return stored._replace(variables={**stored.variables, PROJECTION: projection})


def embed_training_pairs(stored: StoredModel, trainer: Trainer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns unit embeddings, (2, N, D), of N augmented pairs, their labels, (N,), and which are infrared, (2, N)."""
    rng, sampler = np.random.default_rng(stored.config.seed), trainer.sampler
    pair_count = min(_PAIR_COUNT, -(-_MAX_PAIRS_PER_IDENTITY * len(sampler.labels) // _BATCH_SIZE) * _BATCH_SIZE)
    labels = np.resize(rng.permutation(sampler.labels)[: pair_count // _MIN_PAIRS_PER_IDENTITY], pair_count)
    network, variables = Model(stored, stored.config.precision).network, jax.device_put(stored.variables)
    augment, embeddings, infrared = trainer.get_augmentation(stored.config), [], []
    for batch_labels in tqdm(labels.reshape(-1, _BATCH_SIZE), "Fitting the metric", unit="batch", leave=False, delay=5):
        batch = sampler.sample_pairs(batch_labels, rng)
        infrared.append(trainer.table.infrared[np.stack([batch.visible, batch.infrared])])
        embeddings.append(np.asarray(_embed_augmented(network, augment, variables, trainer.read_images(batch))))
    return np.concatenate(embeddings, 1), labels, np.concatenate(infrared, 1)


@functools.partial(jax.jit, static_argnames=("network", "augment"))
def _embed_augmented(network: HOSNet, augment: AugmentConfig, variables: Variables, batch: Batch) -> Array:
    stretch = network.config.stretch_contrast
    visible, _, infrared = create_training_views(batch.visible, batch.infrared, batch.seeds, augment, stretch)

    def embed_view(view: tuple[Array, Array]) -> Array:
        outputs: Any = network.apply(variables, *view, method="embed")
        return l2_normalize(outputs.embedding.astype(jnp.float32))

    return jax.lax.map(embed_view, (jnp.stack([visible, infrared]), jnp.array([False, True])))


def fit_projection(
    embeddings: np.ndarray,
    labels: np.ndarray,
    part_count: int,
    max_size: int,
    shrinkage: float = 1.0,
    infrared: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Fits the map `(embedding - mean[infrared]) @ kernel`, which reduces the dimension and whitens within identities.

    A few hundred identities cannot determine a projection of thousands of values. The reduction is therefore one
    discriminant projection of the channels, which all parts share and which has `part_count` times as many samples.

    Args:
        embeddings: (2, N, D) visible and infrared embeddings, each the concatenation of `part_count` equal parts.
        labels: (N,) identities.
        part_count: The number of parts.
        max_size: The largest output dimension K. Each part keeps at least one value.
        shrinkage: What is added to the within-identity variances before whitening, as a multiple of their mean.
        infrared: (2, N) each embedding's modality, if some pairs have only one.

    Returns:
        `mean`, (2, D), and `kernel`, (D, K), in float32.
    """
    modalities = np.indices(embeddings.shape[:2])[0] if infrared is None else infrared.astype(int)
    masks = [modalities == modality for modality in (0, 1)]
    mean = np.stack([embeddings[mask if mask.any() else ~mask].mean(0, dtype=np.float64) for mask in masks])
    centred = (embeddings - mean[modalities]).reshape(-1, embeddings.shape[-1])
    _, label_indices = np.unique(np.tile(labels, 2), return_inverse=True)
    membership = np.eye(label_indices.max() + 1)[label_indices]
    residuals = centred - membership @ ((membership / membership.sum(0)).T @ centred)

    channels = embeddings.shape[-1] // part_count
    parts, part_residuals = centred.reshape(-1, channels), residuals.reshape(-1, channels)
    _, directions = scipy.linalg.eigh(parts.T @ parts, _estimate_covariance(part_residuals, _CHANNEL_SHRINKAGE))
    reduction = directions[:, -max(1, max_size // part_count) :]

    reduced_residuals = (part_residuals @ reduction).reshape(len(residuals), -1)
    variances, axes = np.linalg.eigh(_estimate_covariance(reduced_residuals, shrinkage))
    whitening = (axes * variances**-0.5).reshape(part_count, reduction.shape[1], -1)
    kernel = (reduction @ whitening).reshape(-1, whitening.shape[-1])
    return {"mean": mean.astype(np.float32), "kernel": (kernel / np.abs(kernel).max()).astype(np.float32)}


def _estimate_covariance(residuals: np.ndarray, shrinkage: float) -> np.ndarray:
    covariance = residuals.T @ residuals / len(residuals)
    return covariance + (shrinkage * np.diagonal(covariance).mean() + 1e-12) * np.eye(len(covariance))
