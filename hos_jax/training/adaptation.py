"""Chooses the intensity augmentation from the training images, for `augment.adaptive`.

Near-infrared cameras measure reflected light, so a person's brightness pattern resembles the visible one, and inverting
it destroys evidence. Thermal cameras measure emitted heat, so the model must learn to ignore that pattern.
"""

import numpy as np

from hos_jax.config import AugmentConfig, replace_fields
from hos_jax.data.cache import ImageCache
from hos_jax.data.combination import get_dataset_prefixes
from hos_jax.data.table import ImageTable

_MAX_IDENTITIES, _MAX_IMAGES = 500, 8
_BAND_COUNT = 16
# The augmentation applies in full below the first correlation, and not at all above the second.
CORRELATION_RANGE = (0.1, 0.3)


def measure_intensity_correlation(table: ImageTable, image_cache: ImageCache, is_combined: bool = False) -> float:
    """Returns the correlation between the training identities' visible and infrared brightness profiles.

    A profile is the mean intensity of each horizontal band of the image's central half. Each modality's average profile
    is subtracted, so only what distinguishes an identity counts. It is 0 if no identity is in both modalities.
    If the table `is_combined` from several datasets, each has its own average profiles.
    """
    rng = np.random.default_rng(0)
    identities = rng.permutation(table.get_paired_identities("train"))[:_MAX_IDENTITIES]
    if not len(identities):
        return 0.0
    datasets = get_dataset_prefixes(identities) if is_combined else np.zeros(len(identities))
    residuals = []
    for infrared in (False, True):
        indices = table.get_indices("train", infrared)
        names = table.identity[indices]
        samples = (rng.permutation(indices[names == identity])[:_MAX_IMAGES] for identity in identities)
        profiles = np.array([_compute_profile(image_cache[sample]) for sample in samples])
        for dataset in np.unique(datasets):
            profiles[datasets == dataset] -= profiles[datasets == dataset].mean(0)
        residuals.append(profiles.ravel())
    visible, infrared_residual = residuals
    return float(visible @ infrared_residual / (np.linalg.norm(visible) * np.linalg.norm(infrared_residual) + 1e-9))


def _compute_profile(images: np.ndarray) -> np.ndarray:
    width = images.shape[2]
    rows = images[:, :, width // 4 : width - width // 4].mean((2, 3))
    standardized = (rows - rows.mean(1, keepdims=True)) / (images.std((1, 2, 3))[:, None] + 1)
    return np.array([band.mean() for band in np.array_split(standardized, _BAND_COUNT, 1)])


def adapt_augmentation(config: AugmentConfig, correlation: float) -> AugmentConfig:
    """Returns `config` with `invert`, `fold` and `gamma` reduced as `measure_intensity_correlation` rises."""
    strength = round(float(np.interp(correlation, CORRELATION_RANGE, (1, 0))), 1)
    return replace_fields(
        config,
        {
            "invert": strength * config.invert,
            "fold": strength * config.fold,
            "gamma": config.gamma ** ((1 + strength) / 2),
            "adaptive": False,
        },
    )
