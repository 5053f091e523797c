"""Your own cameras: a CSV manifest, or directories `<modality>/<identity>/*`. docs/datasets.md describes both.

    python -m hos_jax.train --config=configs/custom.py --config.data.root=manifest.csv

The recipe is `strong`. Add `:small` to the file's name on a CPU, or `:paper` for HOS-Net as published.
"""

from hos_jax.config import Config, DataConfig, with_variants


def get_config(variants: str = "") -> Config:
    return with_variants(Config(name="custom", data=DataConfig(layout="custom")), variants, recipe="strong")
