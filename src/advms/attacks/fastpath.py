"""Faster copies of a module for searching. Verdicts never come from them."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advms.attacks.folding import fold
from advms.attacks.logits import LogitReader, Observer
from advms.attacks.rewrites import StridedImageConv2d, rewrite
from advms.devices import has_native_bfloat16
from advms.region import TINY, per_row, row_norms

PRECISIONS = ("auto", "float32", "bfloat16")

_FEWEST_WEIGHTS_FOR_BFLOAT16 = 200_000
# On short sequences, the backward pass of the CPU's fused bfloat16 attention is up to six times the slower.
_MOST_PLAIN_TOKENS = 150


class Form(NamedTuple):
    """A way to run a module. With `fused`, batch normalisation is folded and pixels stay unrounded where possible."""

    dtype: torch.dtype
    layout: torch.memory_format
    fused: bool = False


def candidates(exact: LogitReader, seen: Observer, device: torch.device, precision: str) -> Iterator[Form]:
    """The forms that are worth a try, the fastest first."""
    convolves = "conv2d" in seen.operations
    heavy = convolves or sum(p.numel() for p in exact.module.parameters()) >= _FEWEST_WEIGHTS_FOR_BFLOAT16
    halve = precision == "bfloat16" or (precision == "auto" and heavy and has_native_bfloat16(device))
    for dtype in [torch.bfloat16] * halve + [torch.float32]:
        if convolves and device.type != "mps":
            yield Form(dtype, torch.channels_last, fused=True)
            yield Form(dtype, torch.channels_last)
        if dtype != exact.dtype:
            yield Form(dtype, torch.contiguous_format)


def converted(exact: LogitReader, form: Form, probe: Tensor, seen: Observer) -> LogitReader:
    """A reader of a private, frozen copy of the module."""
    dtype, layout, fused = form

    def convert(tensor: Tensor) -> Tensor:
        wanted = dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(wanted, memory_format=layout if tensor.ndim == 4 else torch.preserve_format)

    # With the converted weights in its memo, deepcopy copies only the structure.
    memo = {id(p): nn.Parameter(convert(p), requires_grad=False) for p in exact.module.parameters()}
    module = copy.deepcopy(exact.module, memo).to(dtype).eval()
    plain_attention = probe.is_cpu and dtype == torch.bfloat16 and 0 < seen.most_tokens <= _MOST_PLAIN_TOKENS
    reader = replace(exact, module=module, dtype=dtype, layout=layout, plain_attention=plain_attention)
    if fused:
        fold(reader, exact.module, probe[:1])
    rewrite(module)
    takes_float32 = fused and any(isinstance(part, StridedImageConv2d) for part in module.modules())
    return _UnroundedReader(**vars(reader)) if takes_float32 and dtype == torch.bfloat16 else reader


class _UnroundedReader(LogitReader):
    """Gives a bfloat16 module float32 inputs. Rounding moves a pixel by up to 0.5/255, which blunts small steps."""

    def __call__(self, x: Tensor, observer: Observer | None = None) -> Tensor:
        return LogitReader.__call__(replace(self, dtype=torch.float32), x, observer)


def agrees(fast: tuple[Tensor, Tensor], exact: tuple[Tensor, Tensor]) -> bool:
    """Whether two pairs of logits and input gradients differ by no more than bfloat16 rounding explains."""
    error = (fast[0] - exact[0]).square().mean().sqrt()
    first, second = (g / per_row(row_norms(g, torch.inf).clamp_min(TINY), g) for g in (fast[1], exact[1]))
    similarity = torch.cosine_similarity(first.flatten(), second.flatten(), dim=0)
    return bool(error <= 0.04 * exact[0].std(dim=1).mean() and (similarity > 0.8 or not exact[1].any()))


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the system, only to fault them in again.

    It keeps as much as twice the largest block that was ever freed, up to 32 MiB (mallopt(3)).
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
