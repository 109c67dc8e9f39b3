"""The one place where callers' inputs and labels are checked."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advms.errors import AdvmsError
from advms.threat import Threat

_ROUNDING_SLACK = 1e-4


def as_tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        # torch refuses negative strides and warns about read-only memory.
        return torch.from_numpy(np.require(values, requirements=["C", "W", "E"]))
    except (TypeError, ValueError) as error:
        raise AdvmsError(f"The {what} must be a tensor or an array of numbers: {error}") from error


def checked_inputs(values: Any, threat: Threat | None, first_row: int = 0) -> Tensor:
    """A float32 batch with no NaN, inside the threat's bounds. It may share the caller's memory."""
    x = as_tensor(values, "inputs")
    if x.numel() == 0:
        raise AdvmsError(f"There are no inputs: the batch has shape {tuple(x.shape)}.")
    if x.ndim < 2:
        raise AdvmsError(f"The inputs need a batch axis first, as in (N, features), not shape {tuple(x.shape)}.")
    x = x.float()
    least, most = float(x.min()), float(x.max())
    if not math.isfinite(least + most):
        raise AdvmsError(f"Input row {first_row + _first(~x.isfinite().flatten(1).all(1))} holds NaN or infinity.")
    if threat is None:
        return x
    if threat.table:
        threat.table.require_inputs(x)
        return x
    low, high = threat.limits
    slack = _ROUNDING_SLACK * (high - low)
    if least < low - slack or most > high + slack:
        raise AdvmsError(
            f"The inputs range over [{least:.4g}, {most:.4g}], but the bounds are [{low:g}, {high:g}]. "
            "Divide 8-bit pixels by 255 and put any normalisation inside the model, or give the "
            "threat the true bounds (--bounds)."
        )
    diameter = (high - low) * math.sqrt(x[0].numel())
    if threat.eps > diameter:
        raise AdvmsError(
            f"The radius {threat.eps:g} is larger than any distance between such inputs ({diameter:.4g}). "
            f"If it counts 8-bit levels, write {threat.eps:g}/255."
        )
    if threat.eight_bit:
        return _on_grid(x)
    return x.clamp(low, high) if least < low or most > high else x


def checked_labels(values: Any, rows: int, classes: int | None = None, what: str = "labels") -> Tensor:
    """One int64 class number per row, on the CPU."""
    y = as_tensor(values, what).cpu()
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim != 1:
        raise AdvmsError(f"The {what} must be one class number per row, not of shape {tuple(y.shape)}.")
    if len(y) != rows:
        raise AdvmsError(f"There are {rows} inputs but {len(y)} {what}: row {min(rows, len(y))} has no partner.")
    numbers = y.long()
    bad = (numbers.to(y.dtype) != y) | (numbers < 0)
    if classes is not None:
        bad |= numbers >= classes
    if bad.any():
        row = _first(bad)
        span = "of at least 0" if classes is None else f"from 0 to {classes - 1}"
        raise AdvmsError(f"The {what} must be whole numbers {span}, but row {row} is {y[row].item():g}.")
    return numbers


def _on_grid(x: Tensor) -> Tensor:
    snapped = (x * 255).round_().div_(255)
    off_grid = ((snapped - x).abs_() > _ROUNDING_SLACK).flatten(1).any(1)
    if off_grid.any():
        raise AdvmsError(f"Input row {_first(off_grid)} is not on the 8-bit grid of multiples of 1/255.")
    return snapped


def _first(flags: Tensor) -> int:
    return int(flags.nonzero()[0])
