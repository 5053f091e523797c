"""HOS-Net on LLCM, in both directions.

    python -m hos_jax.train --config=configs/llcm.py --config.data.root=LLCM

The paper prints 64.9 Rank-1 / 67.9 mAP, visible to infrared. That has not been reproduced here.
"""

from hos_jax.config import Config, DataConfig, with_variants


def get_config(variants: str = "") -> Config:
    return with_variants(Config(name="llcm", data=DataConfig(layout="llcm", root="data/LLCM")), variants)
