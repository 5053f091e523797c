"""HOS-Net on SYSU-MM01: all and indoor search, single- and multi-shot.

    python -m hos_jax.train --config=configs/sysu.py --config.data.root=SYSU-MM01

`--config.data.official_galleries=rand_perm_cam.mat` adds the official galleries to the community ones.
The paper prints 75.6 Rank-1 / 74.2 mAP for single-shot all search. That has not been reproduced here.
"""

from hos_jax.config import Config, DataConfig, ModelConfig, with_variants


def get_config(variants: str = "") -> Config:
    data = DataConfig(layout="sysu", root="data/SYSU-MM01")
    return with_variants(Config(name="sysu", model=ModelConfig(shared_gem=True), data=data), variants)
