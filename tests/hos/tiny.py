"""A config with every module of HOS-Net that takes a step in milliseconds."""

from hos_jax.config import (
    AugmentConfig,
    Config,
    DataConfig,
    ModelConfig,
    OptimizerConfig,
    replace_fields,
    with_variants,
)


def get_config(recipe="paper"):
    if recipe == "strong":
        return create_strong_config()
    model = ModelConfig(
        recipe, "resnet10", 4, height=64, width=32, transformer_blocks=1, hyperedges=6, metric_channels=4, stripes=2
    )
    model.stripe_channels = 8
    return Config(
        name="tiny",
        weights="",
        precision="float32",
        model=model,
        augment=AugmentConfig(padding=2),
        data=DataConfig(people=4, images_per_person=2),
        optimizer=OptimizerConfig(steps=12, learning_rate=0.01),
    )


def create_strong_config():
    """Returns the `strong` recipe with a random ViT of 24 channels and three blocks."""
    model = {
        "channels": 4,
        "depth": 3,
        "height": 56,
        "width": 56,
        "stripes": 4,
        "insert_after": 3,
        "embedding_size": 40,
    }
    values = {
        "weights": "",
        "precision": "float32",
        "data.people": 4,
        "data.images_per_person": 2,
        "optimizer.steps": 12,
        "optimizer.frozen_stages": 2,
    }
    config = with_variants(Config(name="tiny"), "strong,small")
    return replace_fields(config, values | {f"model.{name}": value for name, value in model.items()})
