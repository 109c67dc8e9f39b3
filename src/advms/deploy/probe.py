"""Valid inputs on which to try a pool before it is put to work."""

import torch
from torch import Tensor

from advms.pool import PoolInfo
from advms.seeds import generator_for

_ROWS = 8


def probe_inputs(info: PoolInfo, shape: tuple[int, ...]) -> Tensor:
    generator = generator_for("probe")
    if table := info.table:
        # The ends of each column's range are valid values, which random features would not be.
        lows = table.each(lambda column: 0 if column.categories else column.low)
        highs = table.each(lambda column: len(column.categories) - 1 if column.categories else column.high)
        return table.inputs_of(lows.where(torch.rand(_ROWS, len(lows), generator=generator) < 0.5, highs))
    low, high = (info.threat and info.threat.bounds) or (0, 1)
    return low + (high - low) * torch.rand(_ROWS, *shape, generator=generator)
