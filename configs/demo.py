"""The whole of HOS-Net, made narrow, on synthetic people. It needs no dataset and no download.

    python -m hos_jax.train --config=configs/demo.py

It takes a few minutes on 2 CPU cores; docs/results.md gives the score to expect. `:release` uses the authors' network.
`:small` and `:strong` train a pretrained backbone on the same people.
"""

from hos_jax.config import AugmentConfig, Config, DataConfig, ModelConfig, OptimizerConfig, with_variants


def get_config(variants: str = "") -> Config:
    config = with_variants(Config(name="demo", data=DataConfig(layout="synthetic")), variants)
    if config.model.backbone != "resnet50":
        return config
    config.weights = ""
    config.model = ModelConfig(
        config.model.recipe,
        "resnet10",
        channels=16,
        height=96,
        width=48,
        hyperedges=16,
        metric_channels=16,
        stripe_channels=32,
    )
    config.augment = AugmentConfig(padding=3, erase=0.0)
    config.data.people, config.data.images_per_person = 2 * config.data.people, 2
    config.optimizer = OptimizerConfig(
        "adamw", "cosine", steps=200, learning_rate=8e-3, backbone_rate=1.0, weight_decay=0.05
    )
    return config
