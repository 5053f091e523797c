"""The release recipe in plain PyTorch, doing its work the way the authors' code does.

That means twelve separate graph-attention calls, N x N non-local products and direct convolutions.
Parameters have the names of their checkpoints.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.pytorch_resnet import Block, Stem, create_layers

WIDTH, NODES = 1024, 18 * 9


def _flatten_maps(maps: Tensor) -> Tensor:
    return maps.flatten(2).transpose(1, 2)


def _restore_maps(nodes: Tensor, like: Tensor) -> Tensor:
    return nodes.transpose(1, 2).reshape(len(like), -1, *like.shape[2:])


def _create_conv_norm(inputs: int, outputs: int, *after: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs), *after)


class NonLocal(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.theta, self.phi = nn.Conv2d(channels, 1, 1), nn.Conv2d(channels, 1, 1)
        self.g, self.W = nn.Sequential(nn.Conv2d(channels, 1, 1)), _create_conv_norm(1, channels)

    def forward(self, x: Tensor) -> Tensor:
        affinity = _flatten_maps(self.theta(x)) @ self.phi(x).flatten(2)
        return x + self.W(_restore_maps(affinity / affinity.shape[-1] @ _flatten_maps(self.g(x)), x))


class TransformerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(WIDTH, 3 * WIDTH), "proj": nn.Linear(WIDTH, WIDTH)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(WIDTH, 4 * WIDTH), "fc2": nn.Linear(4 * WIDTH, WIDTH)})

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = (query @ key.transpose(2, 3) * query.shape[-1] ** -0.5).softmax(-1) @ value
        x = x + self.attn["proj"](mixed.transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](functional.gelu(self.mlp["fc1"](self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, NODES, WIDTH))
        self.norm_1, self.norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.blocks = nn.Sequential(TransformerBlock(), TransformerBlock())

    def forward(self, x: Tensor) -> Tensor:
        return _restore_maps(self.norm(self.blocks(self.norm_1(_flatten_maps(x)) + self.pos_embed)), x)


class Whitening(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(WIDTH, 1, 1)), nn.Parameter(torch.zeros(WIDTH, 1, 1))
        self.wh = nn.Module()
        self.wh.register_buffer("running_mean", torch.zeros(1, WIDTH, 1, 1))
        self.wh.register_buffer("running_variance", torch.ones(WIDTH, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        running = mean, variance = tuple(self.wh.buffers())
        if self.training:
            variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0, keepdim=True)
            for average, new in zip(running, (mean, variance[0]), strict=True):
                average.lerp_(new.detach(), 0.1)
        return (x - mean) * (0.999 * variance + 0.001).rsqrt() * self.gamma + self.beta + x


class Hypergraph(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.phi_conv, self.A_conv = nn.Conv2d(WIDTH, 128, 1), nn.Conv2d(WIDTH, 128, 1)
        self.M_conv = nn.Conv2d(WIDTH, 256, 7, padding=3)
        self.weight_2 = nn.Parameter(nn.init.xavier_normal_(torch.empty(WIDTH, WIDTH)))
        self.bias_2 = nn.Parameter(torch.zeros(1, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        psi, metric = _flatten_maps(self.phi_conv(x)), self.A_conv(x.mean((2, 3), keepdim=True)).flatten(1).diag_embed()
        incidence = (psi @ metric @ (psi.transpose(1, 2) @ _flatten_maps(self.M_conv(x)))).abs()
        incidence = incidence * (incidence >= incidence.mean((1, 2), keepdim=True) / 2)
        scaled = incidence * (incidence.sum(2, keepdim=True) + 1e-10).rsqrt()
        smoothing = scaled / (incidence.sum(1, keepdim=True) + 1e-10) @ scaled.transpose(1, 2)
        return _restore_maps((_flatten_maps(x) - smoothing @ _flatten_maps(x)) @ self.weight_2 + self.bias_2, x)


class GraphAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.support = nn.Conv2d(WIDTH, WIDTH, 1), nn.Conv2d(WIDTH, WIDTH, 1)
        self.g = _create_conv_norm(WIDTH, WIDTH, nn.ReLU())

    def forward(self, source: Tensor, other: Tensor) -> Tensor:
        similarity = (_flatten_maps(self.query(source)) @ self.support(other).flatten(2)).softmax(-1)
        return _restore_maps(similarity * (similarity > 1.3 / NODES) @ _flatten_maps(self.g(other)), source)


class HOSNet(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.visible_module, self.thermal_module = (
            nn.ModuleDict({"visible": Stem()}),
            nn.ModuleDict({"thermal": Stem()}),
        )
        self.base_resnet = nn.ModuleDict({"base": nn.ModuleDict(create_layers("resnet50"))})
        self.NL_2, self.NL_3 = (
            nn.ModuleList(NonLocal(width) for _ in range(count)) for width, count in ((512, 2), (WIDTH, 3))
        )
        self.cnn23, self.vit = Block(WIDTH, [(WIDTH, 1, 1), (WIDTH, 3, 1), (WIDTH, 1, 1)]), Transformer()
        self.whiten_o, self.hypergraph, self.gat = Whitening(), Hypergraph(), GraphAttention()
        self.p, self.p1 = nn.Parameter(torch.tensor([3.0])), nn.Parameter(torch.tensor([10.0]))
        self.bottleneck, self.classifier = nn.BatchNorm1d(2048), nn.Linear(2048, num_classes, bias=False)
        self.bottleneck.bias.requires_grad_(False)
        self.local_conv_list = nn.ModuleList(_create_conv_norm(2048, 256, nn.ReLU()) for _ in range(6))
        self.fc_list = nn.ModuleList(nn.Linear(256, num_classes) for _ in range(6))

    def forward(self, visible: Tensor, infrared: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The pooled features, embeddings and logits of all nine groups. `visible` holds both its views."""
        batch_size = len(infrared)
        x = self._apply_trunk(
            torch.cat([self.visible_module["visible"](visible), self.thermal_module["thermal"](infrared)])
        )
        x = torch.cat([self.cnn23(x), self.vit(torch.cat([x[:batch_size], x[-batch_size:]]))])
        x = x + self.hypergraph(self.whiten_o(x))
        short_visible, _, *others = x.split(batch_size)
        sources = [short_visible, *others]
        middle = [
            sum((self.gat(source, other) for other in sources if other is not source), source) for source in sources
        ]
        return self._apply_heads(torch.cat([x, *middle]))

    def embed(self, images: Tensor, infrared: bool) -> Tensor:
        stem = self.thermal_module["thermal"] if infrared else self.visible_module["visible"]
        x = self.cnn23(self._apply_trunk(stem(images)))
        return functional.normalize(self._apply_heads(x + self.hypergraph(self.whiten_o(x)))[1].float())

    def _apply_trunk(self, x: Tensor) -> Tensor:
        x = self.get_submodule("base_resnet.base.layer1")(x)
        for number, non_local in ((2, self.NL_2), (3, self.NL_3)):
            blocks = list(self.get_submodule(f"base_resnet.base.layer{number}").children())
            for index, block in enumerate(blocks, len(non_local) - len(blocks)):
                x = non_local[index](block(x)) if index >= 0 else block(x)
        return x

    def _apply_heads(self, x: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        def pool_gem(maps: Tensor, power: Tensor) -> Tensor:
            return ((maps.float() ** power).mean((2, 3), keepdim=True) + 1e-12) ** (1 / power)

        x = self.get_submodule("base_resnet.base.layer4")(x)
        pooled = pool_gem(x, self.p).flatten(1)
        parts = [self.bottleneck(pooled)]
        parts += [
            reduce(pool_gem(band, self.p1)).flatten(1)
            for reduce, band in zip(self.local_conv_list, x.chunk(6, 2), strict=True)
        ]
        return (
            pooled,
            torch.cat(parts, 1),
            [classify(part) for classify, part in zip([self.classifier, *self.fc_list], parts, strict=True)],
        )
