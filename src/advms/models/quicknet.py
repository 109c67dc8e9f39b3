"""A small residual network that gains the most robustness per minute of training on a CPU."""

from torch import Tensor, nn

from advms.errors import AdvmsError
from advms.models.named import NamedLayers
from advms.models.resnet import first_stride

_FILTERS = 48


class QuickNet(NamedLayers):
    """It halves the image at once, since work at full size buys little. SiLU suits adversarial training."""

    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        if len(input_shape) != 3 or min(input_shape[1:]) < 2:
            raise AdvmsError(f"quicknet takes images of shape (channels, height, width), not {input_shape}. Use mlp.")
        stride = min(2 * first_stride(input_shape), *input_shape[1:]) // 2 * 2
        # The last map is averaged over its quarters. MPS has no adaptive pooling for odd sides.
        tall, wide = (-(-(side // stride) // 4) for side in input_shape[1:])
        super().__init__(
            *_layer(input_shape[0], _FILTERS, stride, 2 * stride),
            *_layer(_FILTERS, 2 * _FILTERS, 2),
            _Residual(*_layer(2 * _FILTERS, 2 * _FILTERS)),
            *_layer(2 * _FILTERS, 4 * _FILTERS, 2),
            _Residual(*_layer(4 * _FILTERS, 4 * _FILTERS)),
            nn.AvgPool2d((-(-tall // 2), -(-wide // 2)), (max(1, tall // 2), max(1, wide // 2))),
            nn.Flatten(),
            nn.Linear(min(2, tall) * min(2, wide) * 4 * _FILTERS, classes),
        )
        self._finish("quicknet", input_shape, classes)


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def _layer(channels: int, filters: int, stride: int = 1, size: int = 3) -> list[nn.Module]:
    convolution = nn.Conv2d(channels, filters, size, stride, padding=(size - stride + 1) // 2, bias=False)
    return [convolution, nn.BatchNorm2d(filters), nn.SiLU()]
