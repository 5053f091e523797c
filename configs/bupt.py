"""HOS-Net on the video benchmark BUPTCampus, in both directions.

    python -m hos_jax.train --config=configs/bupt.py --config.data.root=BUPTCampus

The model is trained on single frames, and a tracklet's embedding is the mean over 10 of them. The paper has no score
for this benchmark.
"""

from hos_jax.config import Config, DataConfig, with_variants


def get_config(variants: str = "") -> Config:
    return with_variants(Config(name="bupt", data=DataConfig(layout="bupt", root="data/BUPTCampus")), variants)
