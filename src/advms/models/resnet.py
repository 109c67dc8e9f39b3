"""Pre-activation residual networks (He et al., 2016), the usual choice for adversarial training."""

from torch import Tensor, nn

from advms.errors import AdvmsError
from advms.models.named import NamedModel

# Blocks in each of the four stages, and filters in the first.
SIZES = {"preact-resnet": (1, 32), "preact-resnet18": (2, 64)}
_LARGEST_FIRST_SIDE = 56


class PreActResNet(NamedModel):
    """Four stages that halve the image and double the filters. The first convolution shrinks large images."""

    def __init__(self, name: str, input_shape: tuple[int, ...], classes: int) -> None:
        if len(input_shape) != 3:
            raise AdvmsError(f"{name} takes images of shape (channels, height, width), not {input_shape}. Use mlp.")
        super().__init__()
        blocks, filters = SIZES[name]
        stride = first_stride(input_shape)
        self.conv1 = nn.Conv2d(input_shape[0], filters, 2 * stride + 1, stride, padding=stride, bias=False)
        self.layer1 = _stage(filters, filters, blocks)
        self.layer2 = _stage(filters, 2 * filters, blocks)
        self.layer3 = _stage(2 * filters, 4 * filters, blocks)
        self.layer4 = _stage(4 * filters, 8 * filters, blocks)
        self.bn = nn.BatchNorm2d(8 * filters)
        self.linear = nn.Linear(8 * filters, classes)
        self._finish(name, input_shape, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.conv1(x)))))
        return self.linear(self.bn(x).relu_().mean((2, 3)))


def first_stride(input_shape: tuple[int, ...]) -> int:
    """By how much to shrink a large image, so that the work stays near that for a small one."""
    stride = 1
    while max(input_shape[1:]) > stride * _LARGEST_FIRST_SIDE:
        stride *= 2
    return stride


class _Block(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv1 = nn.Conv2d(channels, filters, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(filters)
        self.conv2 = nn.Conv2d(filters, filters, 3, padding=1, bias=False)
        self.shortcut = nn.Sequential(nn.Conv2d(channels, filters, 1, stride, bias=False)) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu_()
        residual = self.conv2(self.bn2(self.conv1(active)).relu_())
        return residual + (x if self.shortcut is None else self.shortcut(active))


def _stage(channels: int, filters: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(_Block(channels, filters), *(_Block(filters, filters) for _ in range(blocks - 1)))
