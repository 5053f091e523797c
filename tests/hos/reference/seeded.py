"""The seeded weights and images that the reference numbers were computed from."""

import json
import zlib
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent


def _normal(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def weights():
    manifest = json.loads((FOLDER / "checkpoint_manifest.json").read_text())
    return {
        key: np.asarray(mean + scale * _normal(key, shape), kind)
        for key, (shape, kind, mean, scale) in manifest.items()
    }


def images(name, count):
    blocks = _normal(name, (count, 12, 6, 3)).repeat(24, 1).repeat(24, 2)
    return (128 + 55 * blocks + 15 * _normal(f"{name}/fine", blocks.shape)).clip(0, 255).astype(np.uint8)
