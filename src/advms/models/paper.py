"""The two convolutional networks of the AdvMS paper."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from advms.errors import AdvmsError
from advms.models.named import NamedLayers

SMALLEST_SIDE = 16


class PaperCNN(NamedLayers):
    """The paper's MNIST network for one-channel images, and its CIFAR-10 network for others."""

    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        if len(input_shape) != 3 or min(input_shape[1:]) < SMALLEST_SIDE:
            raise AdvmsError(
                f"paper-cnn takes images of shape (channels, height, width), at least {SMALLEST_SIDE} pixels "
                f"a side, not {input_shape}. The default model, auto, takes any shape."
            )
        channels, height, width = input_shape
        filters, units = (32, 200) if channels == 1 else (64, 256)
        super().__init__(
            *_block(channels, filters),
            *_block(filters, 2 * filters),
            nn.Flatten(),
            nn.Linear(2 * filters * _side_after_blocks(height) * _side_after_blocks(width), units),
            nn.ReLU(inplace=True),
            nn.Linear(units, units),
            nn.ReLU(inplace=True),
            nn.Linear(units, classes),
        )
        self._finish("paper-cnn", input_shape, classes)
        for layer in self:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.clone(memory_format=torch.channels_last))

    @staticmethod
    def input_shape_of(weights: Mapping[str, Tensor]) -> tuple[int, ...] | None:
        """The smallest square that fits. Pooling drops odd rows, so sides up to three pixels longer fit too."""
        if not all(name in weights and weights[name].ndim > 1 for name in ("0.weight", "7.weight", "11.weight")):
            return None
        cells = weights["11.weight"].shape[1] // len(weights["7.weight"])
        side = 4 * math.isqrt(cells) + 12
        return (weights["0.weight"].shape[1], side, side) if _side_after_blocks(side) ** 2 == cells else None


def _block(channels: int, filters: int) -> list[nn.Module]:
    # Pooling before the ReLU gives the same function with a quarter of the ReLU work.
    return [
        nn.Conv2d(channels, filters, 3),
        nn.ReLU(inplace=True),
        nn.Conv2d(filters, filters, 3),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
    ]


def _side_after_blocks(side: int) -> int:
    return ((side - 4) // 2 - 4) // 2
