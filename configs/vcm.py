"""HOS-Net on the video benchmark HITSZ-VCM, in both directions.

    python -m hos_jax.train --config=configs/vcm.py --config.data.root=HITSZ-VCM

The model is trained on single frames, and a tracklet's embedding is the mean over 6 of them. The paper has no score
for this benchmark.
"""

from hos_jax.config import Config, DataConfig, with_variants


def get_config(variants: str = "") -> Config:
    return with_variants(Config(name="vcm", data=DataConfig(layout="vcm", root="data/HITSZ-VCM")), variants)
