"""Reading float32 logits of shape (N, classes) from any classifier."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from advms.errors import AdvmsError
from advms.pool import with_batch_axis
from advms.region import TINY

_ROUNDINGS = ("round", "floor", "ceil", "trunc")
_TOKEN_AXES = {"scaled_dot_product_attention": -2, "multi_head_attention_forward": 0}


class Observer(TorchFunctionMode):
    """Watches one forward pass. It can also let gradients pass through rounding, which blocks them."""

    def __init__(self, rows: int, through_rounding: bool = False) -> None:
        self.rows, self.through_rounding = rows, through_rounding
        self.widest = self.most_tokens = 0
        self.operations: set[str] = set()
        self.squashed: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        output, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in _TOKEN_AXES and args:
            self.most_tokens = max(self.most_tokens, args[0].shape[_TOKEN_AXES[name]])
        if not (isinstance(output, Tensor) and output.ndim and args and isinstance(args[0], Tensor)):
            return output
        self.operations.add(name)
        if len(output) == self.rows:
            self.widest = max(self.widest, output.numel() // self.rows)
        if name in ("softmax", "sigmoid"):
            self.squashed = (args[0], output)
        if self.through_rounding and name in _ROUNDINGS and args[0].requires_grad:
            return output.detach() + (args[0] - args[0].detach())
        return output

    def before_squashing(self, output: Tensor) -> Tensor | None:
        """The logits behind `output`, if it came straight from a softmax or a lone sigmoid."""
        if self.squashed is None or self.squashed[1].data_ptr() != output.data_ptr():
            return None
        logits, squashed = self.squashed
        return logits.reshape(output.shape) if squashed.numel() == output.numel() else None


@dataclass(frozen=True)
class LogitReader:
    """Calls a module with the dtype and layout that it needs."""

    module: nn.Module
    dtype: torch.dtype
    layout: torch.memory_format = torch.contiguous_format
    gives_probabilities: bool = False
    through_rounding: bool = False
    plain_attention: bool = False

    def __call__(self, x: Tensor, observer: Observer | None = None) -> Tensor:
        if observer is None and (self.gives_probabilities or self.through_rounding):
            observer = Observer(len(x), self.through_rounding)
        # A copy, because some models change their input in place.
        x = x.to(self.dtype, memory_format=self.layout, copy=True)
        with sdpa_kernel(SDPBackend.MATH) if self.plain_attention else nullcontext(), observer or nullcontext():
            output = with_batch_axis(self.module(x), len(x))
        if not isinstance(output, Tensor) or output.ndim not in (1, 2) or len(output) != len(x):
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise AdvmsError(f"A model must return logits of shape ({len(x)}, classes) here, but returned {found}.")
        if self.gives_probabilities and observer:
            # Probabilities round to 0 and 1, so the logits themselves are better where they can be had.
            logits = observer.before_squashing(output)
            output = _log_of(output.float().reshape(len(x), -1)) if logits is None else logits
        output = output.float().reshape(len(x), -1)
        return torch.cat([torch.zeros_like(output), output], dim=1) if output.shape[1] == 1 else output


@torch.no_grad()
def exact_reader(module: nn.Module, x: Tensor) -> tuple[LogitReader, Tensor, Observer]:
    """A reader of the module as it is served, its logits for `x`, and what that pass showed."""
    reader, seen = LogitReader(module, _stored_dtype(module)), Observer(len(x))
    try:
        logits = reader(x, seen)
    except (AdvmsError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Layers refuse a shape with all kinds of errors.
        raise AdvmsError(
            f"The model cannot take inputs of shape {tuple(x.shape[1:])} on {x.device}: {error}"
        ) from error
    if _gives_probabilities(logits, seen):
        reader = replace(reader, gives_probabilities=True)
        logits = reader(x)
    require_numbers(logits)
    return reader, logits, seen


def require_numbers(logits: Tensor) -> None:
    if logits.isnan().any():
        raise AdvmsError("The model returns NaN for valid inputs.")


def _gives_probabilities(logits: Tensor, observer: Observer) -> bool:
    """Whether what a plain `LogitReader` returned under this observer is really probabilities."""
    if observer.squashed is not None:
        squashed = observer.squashed[1].detach().float()
        # One probability may be a sigmoid or the last column of a softmax, perhaps clamped a little.
        last = squashed.reshape(len(logits), -1)[:, -1] if squashed.numel() % len(logits) == 0 else None
        if last is not None and torch.allclose(last, logits[:, -1], atol=1e-4) and logits.min() >= 0:
            return True
    return bool((logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-2).all() and logits[:, 0].any())


def _log_of(probabilities: Tensor) -> Tensor:
    if probabilities.shape[1] == 1:
        probabilities = torch.cat([1 - probabilities, probabilities], dim=1)
    return probabilities.clamp_min(TINY).log()


def _stored_dtype(module: nn.Module) -> torch.dtype:
    """The dtype of the input that the module takes."""
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
