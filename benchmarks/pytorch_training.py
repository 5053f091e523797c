"""The release recipe's losses, and the baselines' training step and embedding, as released or tuned."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.pytorch_hos import HOSNet
from benchmarks.pytorch_strong import StrongNet


def compute_loss_terms(
    outputs: tuple[Tensor, Tensor, list[Tensor]], labels: Tensor, images_per_identity: int
) -> dict[str, Tensor]:
    pooled, embeddings, logits = outputs
    sizes = [count * len(labels) for count in (3, 2, 2, 2)]
    targets = labels.repeat(9).split(sizes)

    def sum_cross_entropies(heads: list[Tensor]) -> Tensor:
        parts = [
            functional.cross_entropy(features, branch_labels)
            for head in heads
            for features, branch_labels in zip(head.float().split(sizes), targets, strict=True)
        ]
        return torch.stack(parts).sum()

    def compute_triplet_loss(features: Tensor, branch_labels: Tensor) -> Tensor:
        squares, same = features.square().sum(1), branch_labels[:, None] == branch_labels
        distances = (squares[:, None] + squares - 2 * features @ features.T).clamp(min=1e-12).sqrt()
        return (
            (distances.masked_fill(~same, 0).amax(1) - distances.masked_fill(same, torch.inf).amin(1) + 0.3)
            .relu()
            .mean()
        )

    identities = functional.normalize(embeddings.float()).unflatten(0, (9, -1, images_per_identity))
    centres = functional.normalize(
        ((identities @ identities.mT).sum(-1, keepdim=True).softmax(2) * identities).sum(2), dim=-1
    )
    merged = [functional.normalize(centres[groups].mean(0)) for groups in ([0, 3], [2, 4], [5, 6, 7, 8])]

    def contrast_centres(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
        order = torch.arange(identities.shape[1], device=labels.device)
        parts = [
            functional.cross_entropy(a @ b.T, order)
            + functional.cross_entropy(b @ a.T, order)
            + (a - b).norm(dim=1).mean()
            for a, b in pairs
        ]
        return torch.stack(parts).sum()

    return {
        "ce_global": sum_cross_entropies(logits[:1]),
        "ce_stripes": sum_cross_entropies(logits[1:]),
        "triplet": torch.stack(
            [
                compute_triplet_loss(features, branch_labels)
                for features, branch_labels in zip(pooled.split(sizes), targets, strict=True)
            ]
        ).sum(),
        "mric_sl": contrast_centres([(centres[0], centres[2]), (centres[3], centres[4])]),
        "mric_mid": contrast_centres(list(itertools.combinations(centres[5:], 2))),
        "mric_vim": contrast_centres(list(itertools.combinations(merged, 2))),
    }


class Tuning(NamedTuple):
    """How a baseline runs. The defaults are eager float32, as the authors' code is released."""

    channels_last: bool = False
    bfloat16: bool = False  # autocast
    compiled: bool = False


class Baseline:
    """The `release` or `strong` network. Its inputs are already normalised and on the device, which ours are not."""

    def __init__(self, config: Mapping[str, Any], num_classes: int, device: str, tuning: Tuning) -> None:
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        self.config, self.device, self.tuning = config, device, tuning
        self.layout = torch.channels_last if tuning.channels_last else torch.contiguous_format
        network = StrongNet(config, num_classes) if config["model"]["recipe"] == "strong" else HOSNet(num_classes)
        self.network = network.to(device, memory_format=self.layout)

    def create_images(self, count: int) -> Tensor:
        """Returns `count` random NCHW images."""
        shape = count, 3, self.config["model"]["height"], self.config["model"]["width"]
        return torch.randn(shape, device=self.device).contiguous(memory_format=self.layout)

    def create_train_step(self, identity_count: int) -> Callable[[], object]:
        """Returns a call that updates the weights on one batch of `identity_count` identities."""
        network, images_per_identity = self.network.train(), self.config["data"]["images_per_person"]
        labels = torch.arange(identity_count, device=self.device).repeat_interleave(images_per_identity)
        images, infrared = self.create_images(2 * len(labels)), self.create_images(len(labels))
        is_strong, max_norm = isinstance(network, StrongNet), self.config["optimizer"]["max_gradient_norm"]
        if is_strong:
            optimizer = network.create_optimizer()
        else:
            optimizer = torch.optim.SGD(network.parameters(), 1e-3, 0.9, weight_decay=5e-4, nesterov=True)

        @torch.compile(disable=not self.tuning.compiled)
        def compute_loss() -> Tensor:
            with torch.autocast(self.device, torch.bfloat16, self.tuning.bfloat16):
                if is_strong:
                    return network.compute_loss(images, labels)
                outputs = network(images, infrared)
            return torch.stack(list(compute_loss_terms(outputs, labels, images_per_identity).values())).sum()

        def take_step() -> float:
            loss = compute_loss()
            loss.backward()
            if max_norm:
                torch.nn.utils.clip_grad_norm_(network.parameters(), max_norm, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return take_step

    def create_embed_call(self, count: int, batch_size: int) -> Callable[[], object]:
        """Returns a call that embeds `count` images, `batch_size` at a time."""
        images = self.create_images(count)
        # Freezing lets the compiler fold BatchNorm and pack the weights.
        embed = torch.compile(self.network.eval().embed, options={"freezing": True}, disable=not self.tuning.compiled)

        def embed_images() -> Tensor:
            with torch.no_grad(), torch.autocast(self.device, torch.bfloat16, self.tuning.bfloat16):
                return torch.cat([embed(batch, False).cpu() for batch in images.split(batch_size)])

        return embed_images
