"""ReLU and 2x2 max-pooling on a CPU, worked out on the bits of bfloat16 values.

Floats that are not negative sort as their bits do, and negative ones read as negative integers. Integer kernels skip
the conversions that bfloat16 needs and the 64-bit positions that pooling keeps, so they take about half the time.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

# Below this, the extra calls cost more than they save. It is per row, so that the probe takes the batches' route.
_FEWEST_VALUES = 2**13


class BitReLU(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        if not _suits_bits(input):
            return super().forward(input)
        return _Rectify.apply(input, self.inplace)


class RectifiedPooling(nn.Module):
    """`MaxPool2d(2)` and a ReLU in one."""

    def forward(self, input: Tensor) -> Tensor:
        is_even = input.ndim == 4 and input.shape[2] % 2 == input.shape[3] % 2 == 0
        if not (is_even and _suits_bits(input) and input.is_contiguous(memory_format=torch.channels_last)):
            return torch.max_pool2d(input, 2).relu_()
        return _Pool.apply(input)


def halves_both_sides(layer: nn.Module) -> bool:
    if type(layer) is not nn.MaxPool2d or layer.ceil_mode or layer.return_indices:
        return False
    settings = (layer.kernel_size, 2), (layer.stride, 2), (layer.padding, 0), (layer.dilation, 1)
    return all(setting in (wanted, (wanted, wanted)) for setting, wanted in settings)


def _suits_bits(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.bfloat16 and x.shape[1:].numel() >= _FEWEST_VALUES


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int16)


def _where_positive(gradient: Tensor, rectified: Tensor) -> Tensor:
    return _bits(rectified).clamp_max(1).mul_(_bits(gradient))


class _Rectify(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, in_place: bool) -> Tensor:
        if in_place:
            context.mark_dirty(x)
        rectified = x if in_place else torch.empty_like(x)
        torch.clamp_min(_bits(x), 0, out=_bits(rectified))
        context.save_for_backward(rectified)
        return rectified

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _where_positive(gradient, *context.saved_tensors).view(gradient.dtype), None


class _Pool(torch.autograd.Function):
    """Pairs of rows compete, then pairs of columns."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        winners, second_won = _bits(x).permute(0, 2, 3, 1), []
        for axis in (1, 2):
            first, second = winners.unflatten(axis, (-1, 2)).unbind(axis + 1)
            first = first.relu()
            winners = first.maximum(second)
            if context.needs_input_grad[0]:
                # A mask: -1 has all bits set.
                second_won.append(first.sub_(winners).clamp_min_(-1))
        pooled = winners.permute(0, 3, 1, 2).view(x.dtype)
        context.save_for_backward(pooled, *second_won)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        pooled, *second_won = context.saved_tensors
        shares = _where_positive(gradient, pooled).permute(0, 2, 3, 1)
        for axis in (2, 1):
            pairs = shares.new_empty(*shares.shape[: axis + 1], 2, *shares.shape[axis + 1 :])
            first, second = pairs.unbind(axis + 1)
            torch.bitwise_xor(shares, torch.bitwise_and(shares, second_won[axis - 1], out=second), out=first)
            shares = pairs.flatten(axis, axis + 1)
        return shares.permute(0, 3, 1, 2).view(gradient.dtype)
