"""The backbone interface and the bundled backbones."""

from hos_jax.config import ModelConfig, Reference
from hos_jax.model.backbones import resnet, vit
from hos_jax.model.backbones.interface import Backbone
from ish_jax.io.errors import InputError

BACKBONES = {backbone.name: backbone for backbone in (*resnet.BACKBONES, *vit.BACKBONES)}


def get_backbone(config: ModelConfig) -> Backbone:
    """Returns the backbone that `config.backbone` names or holds.

    Raises:
        InputError: `config` comes from a stored model with a user's own backbone.
    """
    if isinstance(config.backbone, Reference):
        raise InputError(
            f"The backbone {config.backbone.name!r} is not bundled, and a model file holds no code. "
            "Pass it as hos_jax.load(run, backbone=...)."
        )
    return BACKBONES[config.backbone] if isinstance(config.backbone, str) else config.backbone
