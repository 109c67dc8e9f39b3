"""Cheaper forms of standard layers, for a frozen private copy. The function stays the same."""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from advms.attacks.folding import Folded
from advms.attacks.rectifiers import BitReLU, RectifiedPooling, halves_both_sides
from advms.models.named import NamedLayers


def rewrite(module: nn.Module) -> None:
    for part in module.modules():
        if type(part) is nn.Sequential or isinstance(part, NamedLayers):
            _cheapen_activations(part)
        elif type(part) is nn.ReLU:
            part.__class__ = BitReLU
        elif type(part) is nn.Conv2d and _reads_an_image_on_the_cpu(part):
            if part.stride[0] == part.stride[1] > 1:
                part.__class__ = StridedImageConv2d
            elif part.stride == (1, 1) and part.kernel_size == (3, 3):
                part.__class__ = _ImageConv2d


def _cheapen_activations(layers: nn.Sequential) -> None:
    """Run a ReLU after the max-pooling that follows it, and in place."""
    for at in range(1, len(layers)):
        if type(layers[at]) is not nn.ReLU:
            continue
        if at + 1 < len(layers) and type(layers[at + 1]) is nn.MaxPool2d:
            layers[at], layers[at + 1] = layers[at + 1], layers[at]
        elif halves_both_sides(layers[at - 1]):
            layers[at - 1], layers[at] = RectifiedPooling(), nn.Identity()
        elif type(layers[at - 1]) in (nn.Conv2d, nn.Linear, nn.MaxPool2d, nn.BatchNorm2d, Folded):
            layers[at] = nn.ReLU(inplace=True)


def _reads_an_image_on_the_cpu(layer: nn.Conv2d) -> bool:
    plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return plain and layer.dilation == (1, 1) and layer.weight.is_cpu and layer.in_channels <= 3


class _ImageConv2d(nn.Conv2d):
    """With so few input channels, the built-in backward pass leaves most vector lanes empty."""

    def forward(self, input: Tensor) -> Tensor:
        return _FoldedBackward.apply(input, self) if input.ndim == 4 else super().forward(input)


class _FoldedBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: nn.Conv2d) -> Tensor:
        context.layer = layer
        return nn.Conv2d.forward(layer, x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """One matrix product gives each of the nine taps' share, and shifted sums put them in place."""
        (rows, filters, height, width), (above, beside) = gradient.shape, context.layer.padding
        taps = context.layer.weight.permute(2, 3, 1, 0).reshape(-1, filters)
        shares = (taps @ gradient.permute(0, 2, 3, 1).reshape(-1, filters).T).float().view(9, -1, rows, height, width)
        total = shares.new_zeros(shares.shape[1], rows, height + 2, width + 2)
        for share, (top, left) in zip(shares, product(range(3), repeat=2), strict=True):
            total[:, :, top : top + height, left : left + width].add_(share)
        return total[:, :, above : height + 2 - above, beside : width + 2 - beside].transpose(0, 1), None


class StridedImageConv2d(nn.Conv2d):
    """It has the same trouble. Being a small part of its network's work, it can also afford a float32 input."""

    def forward(self, input: Tensor) -> Tensor:
        return _ShuffledBackward.apply(input, self)


class _ShuffledBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: nn.Conv2d) -> Tensor:
        context.layer, context.size = layer, x.shape[-2:]
        bias = None if layer.bias is None else layer.bias.to(x.dtype)
        return layer._conv_forward(x, layer.weight.to(x.dtype), bias).to(layer.weight.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """An unstrided convolution gives each position within a stride as a channel, which fills the lanes."""
        layer, (height, width) = context.layer, context.size
        stride, (above, beside), (tall, wide) = layer.stride[0], layer.padding, layer.kernel_size
        taps = functional.pixel_unshuffle(functional.pad(layer.weight, (0, -wide % stride, 0, -tall % stride)), stride)
        phases = functional.conv2d(gradient, taps.flip(2, 3).transpose(0, 1), padding=[n - 1 for n in taps.shape[2:]])
        total = functional.pixel_shuffle(phases, stride)
        # This cuts the padding off, and gives zeros to the last pixels if no window reached them.
        margins = (-beside, width + beside - total.shape[-1], -above, height + above - total.shape[-2])
        return functional.pad(total, margins), None
