"""The strong recipe's network, loss and optimizer in PyTorch. `config` is the result of `serialize_config`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

PATCH_SIZE, COSINE_SCALE = 14, 20.0
HEAD_COUNTS = {"vit_small": 6, "vit_base": 12}


class Block(nn.Module):
    """A pre-norm transformer block with LayerScale."""

    def __init__(self, channels: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm1, self.norm2 = nn.LayerNorm(channels, 1e-6), nn.LayerNorm(channels, 1e-6)
        self.qkv, self.output = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.fc1, self.fc2 = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)
        self.attention_scale, self.mlp_scale = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = x + self.attention_scale * self.output(mixed)
        return x + self.mlp_scale * self.fc2(functional.gelu(self.fc1(self.norm2(x))))


class StrongNet(nn.Module):
    """DINOv2's first blocks and the joint head. The stages that `optimizer.frozen_stages` names need no gradient."""

    def __init__(self, config: Mapping[str, Any], num_classes: int) -> None:
        super().__init__()
        self.config, model = config, config["model"]
        head_count, self.stripes = HEAD_COUNTS[model["backbone"]], model["stripes"]
        channels, patch_count = head_count * model["channels"], model["height"] * model["width"] // PATCH_SIZE**2
        self.patches = nn.Conv2d(3, channels, PATCH_SIZE, PATCH_SIZE, bias=False)
        self.positions = nn.Parameter(0.02 * torch.randn(patch_count, channels))
        self.class_token = nn.Parameter(0.02 * torch.randn(channels))
        self.blocks = nn.Sequential(*(Block(channels, head_count) for _ in range(model["depth"])))
        self.final = nn.LayerNorm(channels, 1e-6)
        self.neck = nn.BatchNorm1d((1 + self.stripes) * channels)
        self.centres = nn.Parameter(0.02 * torch.randn(num_classes, self.neck.num_features))
        stages = [[self.patches.weight, self.positions, self.class_token], *(x.parameters() for x in self.blocks)]
        for parameters in ([self.neck.bias], *stages[: config["optimizer"]["frozen_stages"]]):
            for parameter in parameters:
                parameter.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """Returns the embeddings, before L2 normalization, of normalised NCHW images."""
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        tokens = self.final(self.blocks(torch.cat([self.class_token.expand(len(images), 1, -1), tokens], 1)))
        stripes = tokens[:, 1:].unflatten(1, (self.stripes, -1)).mean(2)
        return self.neck(torch.cat([tokens[:, 0], stripes.flatten(1)], 1))

    def embed(self, images: Tensor, _infrared: bool) -> Tensor:
        """Returns unit vectors."""
        return functional.normalize(self(images).float())

    def compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Returns the loss of B visible images followed by B infrared ones, for B `labels`."""
        loss, embeddings = self.config["loss"], functional.normalize(self(images).float())
        logits = COSINE_SCALE * (embeddings @ functional.normalize(self.centres).T).float()
        identity = functional.cross_entropy(logits, labels.repeat(2), label_smoothing=loss["label_smoothing"])
        visible, infrared = embeddings.chunk(2)
        similarities, is_match = (visible @ infrared.T).float() / loss["temperature"], labels[:, None] == labels
        log_probabilities = (similarities.log_softmax(0) + similarities.log_softmax(1)) / 2
        contrastive = -((log_probabilities * is_match).sum(1) / is_match.sum(1)).mean()
        return loss["identity_weight"] * identity + loss["contrastive_weight"] * contrastive

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Returns fused AdamW, with the backbone's own rate and with weight decay on matrices only."""
        config = self.config["optimizer"]
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                factor = 1.0 if name.startswith(("neck", "centres")) else config["backbone_rate"]
                weight_decay = config["weight_decay"] if parameter.ndim > 1 else 0.0
                groups.setdefault((factor * config["learning_rate"], weight_decay), []).append(parameter)
        options = [{"params": values, "lr": rate, "weight_decay": decay} for (rate, decay), values in groups.items()]
        return torch.optim.AdamW(options, betas=(0.9, 0.99), fused=True)
