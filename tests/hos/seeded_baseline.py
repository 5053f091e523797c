"""The benchmark's PyTorch baseline with the reference's weights and images."""

import numpy as np
import torch

from benchmarks.pytorch_hos import HOSNet
from hos_jax.data.augment import normalize_pixels
from tests.hos.reference import seeded


def create_seeded_network():
    network = HOSNet(206)
    weights = {key: torch.from_numpy(value) for key, value in seeded.weights().items()}
    assert not network.load_state_dict(weights, strict=False).missing_keys
    return network


def create_seeded_batch(*names, count):
    pixels = np.concatenate([seeded.images(name, count) for name in names])
    return torch.tensor(np.array(normalize_pixels(pixels))).permute(0, 3, 1, 2)
