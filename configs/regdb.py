"""HOS-Net on one trial of RegDB.

    python -m hos_jax.train --config=configs/regdb.py --config.data.root=RegDB [--config.data.trial=2]

Add `:release` to the file's name for the authors' recipe, `:strong` for DINOv2, or `:small` for a CPU.
The paper prints 94.7 Rank-1 / 90.4 mAP, visible to infrared, over ten trials. That has not been reproduced here.
"""

from hos_jax.config import Config, DataConfig, with_variants


def get_config(variants: str = "") -> Config:
    return with_variants(Config(name="regdb", data=DataConfig(layout="regdb", root="data/RegDB")), variants)
