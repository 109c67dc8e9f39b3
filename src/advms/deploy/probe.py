"""Valid inputs on which to try a pool before it is put to work."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advms.errors import AdvmsError
from advms.models import checked_shape
from advms.pool import PoolInfo
from advms.seeds import generator_for

_ROWS = 8


def settled_shape(info: PoolInfo, member: nn.Module, given: Sequence[int] | None) -> tuple[int, ...]:
    """The shape of one input. A given one may fill a gap in what the pool records, but not change it."""
    recorded = (info.table.width,) if info.table else info.input_shape
    shape = recorded or getattr(member, "input_shape", None) if given is None else given
    if shape is None:
        raise AdvmsError("The pool does not record its input shape. Give input_shape=, or --input-shape 3,32,32.")
    shape = checked_shape(shape)
    if recorded not in (None, shape):
        raise AdvmsError(f"The pool takes inputs of shape {recorded}, not {shape}.")
    return shape


def probe_inputs(info: PoolInfo, shape: tuple[int, ...]) -> Tensor:
    generator = generator_for("probe")
    if table := info.table:
        # The ends of each column's range are valid values, which random features would not be.
        lows = table.each(lambda column: 0 if column.categories else column.low)
        highs = table.each(lambda column: len(column.categories) - 1 if column.categories else column.high)
        return table.inputs_of(lows.where(torch.rand(_ROWS, len(lows), generator=generator) < 0.5, highs))
    low, high = (info.threat and info.threat.bounds) or (0, 1)
    return low + (high - low) * torch.rand(_ROWS, *shape, generator=generator)
