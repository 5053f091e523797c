"""A plain PyTorch ResNet with torchvision's parameter names and a last stride of 1."""

from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, convolutions: list[tuple[int, int, int]]) -> None:
        """Each convolution is (outputs, kernel_size, stride)."""
        super().__init__()
        self.depth, channels = len(convolutions), inputs
        for number, (outputs, kernel_size, stride) in enumerate(convolutions, 1):
            self.add_module(
                f"conv{number}", nn.Conv2d(channels, outputs, kernel_size, stride, kernel_size // 2, bias=False)
            )
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            channels = outputs
        stride = max(stride for _, _, stride in convolutions)
        self.downsample = nn.Sequential()
        if stride > 1 or channels != inputs:
            self.downsample.extend([nn.Conv2d(inputs, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)])

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(y))
            y = y.relu_() if number < self.depth else y
        return y.add_(self.downsample(x)).relu_()


class Stem(nn.Module):
    def __init__(self, channels: int = 64) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, channels, 7, 2, 3, bias=False), nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)


def create_layers(backbone: str, channels: int = 64) -> dict[str, nn.Sequential]:
    built, inputs = {}, channels
    for level, count in enumerate((3, 4, 6, 3) if backbone == "resnet50" else (2, 2, 2, 2)):
        built[f"layer{level + 1}"] = layer = nn.Sequential()
        for index in range(count):
            width, stride = channels * 2**level, 2 if index == 0 and level in (1, 2) else 1
            if backbone == "resnet50":
                convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                convolutions = [(width, 3, stride), (width, 3, 1)]
            layer.append(Block(inputs, convolutions))
            inputs = convolutions[-1][0]
    return built


class ResNet(Stem):
    def __init__(self, backbone: str, channels: int = 64) -> None:
        super().__init__(channels)
        for name, layer in create_layers(backbone, channels).items():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        for number in range(1, 5):
            x = self.get_submodule(f"layer{number}")(x)
        return x
