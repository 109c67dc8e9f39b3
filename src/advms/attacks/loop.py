"""The one loop behind every gradient attack, in evaluation and in training."""

from collections.abc import Callable

import torch
from torch import Tensor

from advms.attacks.rules import Rule
from advms.attacks.sources import Reading, Source
from advms.region import Region, per_row

Confirm = Callable[[Tensor, Tensor], Tensor]


class Record:
    """The best point of each row so far: most weight fooled first, then the highest value.

    Args:
        confirm: Given row numbers and their points, which seem to fool every member that counts,
            says which of them really do. Those rows stop. By default all of them do.
    """

    def __init__(self, start: Tensor, confirm: Confirm | None = None) -> None:
        self.x = start
        self.value = start.new_full((len(start),), -torch.inf)
        self.fooled = self.value.clone()
        self.margins = self.value[:, None]
        self.active = torch.ones_like(self.value, dtype=torch.bool)
        self._confirm = confirm

    def see(self, x: Tensor, reading: Reading) -> None:
        higher = (reading.fooled == self.fooled) & (reading.value > self.value)
        better = self.active & (higher | (reading.fooled > self.fooled))
        finished = (self.active & reading.complete).nonzero()[:, 0]
        if len(finished) and self._confirm:
            finished = finished[self._confirm(finished, x[finished])]
        better[finished], self.active[finished] = True, False
        self.x = x.where(per_row(better, x), self.x)
        self.value, self.fooled = (reading.value.where(better, self.value), reading.fooled.where(better, self.fooled))
        self.margins = reading.margins.where(better[:, None], self.margins)


def climb(
    source: Source, region: Region, rule: Rule, start: Tensor, steps: int, record: Record | None = None
) -> Tensor:
    """Step uphill inside the region. Return the last point or, with a record, the best."""
    x = start
    for number in range(steps):
        reading = source.read(x, record.active if record else None)
        if record:
            record.see(x, reading)
            if not record.active.any():
                return record.x
        x = region.project(rule.step(number, x, reading))
    if record is None:
        return x
    record.see(x, source.read(x, record.active, gradient=False))
    return record.x
