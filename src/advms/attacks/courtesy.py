"""Running a caller's model without being affected by the caller's torch settings, or changing the model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from advms.models.compact import is_compact_weight
from advms.seeds import private_global_generator


@contextmanager
def plain_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Undo the caller's no_grad, inference_mode and autocast, and shield the global generator."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        private_global_generator(seed, device),
    ):
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, with every flag and buffer put back afterwards."""
    flags = [(part, part.training) for part in model.modules()]
    buffers = [
        (part, name, buffer, buffer.clone())
        for part, _ in flags
        for name, buffer in part._buffers.items()
        if buffer is not None and not buffer.is_inference() and not is_compact_weight(part, name)
    ]
    try:
        if any(flag for _, flag in flags):
            model.eval()
        yield
    finally:
        for part, flag in flags:
            if part.training != flag:
                part.training = flag
        for part, name, buffer, values in buffers:
            # Through .data, which leaves a graph that the caller has built on this buffer valid.
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
            if getattr(part, name, None) is not buffer:
                setattr(part, name, buffer)
