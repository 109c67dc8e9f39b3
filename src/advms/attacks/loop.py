"""The one loop behind every gradient attack, in evaluation and in training."""

from collections.abc import Callable

import torch
from torch import Tensor

from advms.attacks.rules import Rule
from advms.attacks.sources import Reading, Source
from advms.region import Region, per_row

Confirm = Callable[[Tensor, Tensor], Tensor]

# Stopping rows makes the host wait for the device, which costs an accelerator more than some spare steps.
_STEPS_PER_STOP = {"cpu": 1, "accelerator": 10}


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
        self.finished = not len(start)
        self._confirm, self._seen = confirm, 0
        self._period = _STEPS_PER_STOP["cpu" if start.is_cpu else "accelerator"]

    def see(self, x: Tensor, reading: Reading) -> None:
        higher = (reading.fooled == self.fooled) & (reading.value > self.value)
        better = self.active & (higher | (reading.fooled > self.fooled))
        if self._seen % self._period == 0:
            better[self._stop_successes(x, reading)] = True
        self._seen += 1
        self.x = x.where(per_row(better, x), self.x)
        self.value, self.fooled = (reading.value.where(better, self.value), reading.fooled.where(better, self.fooled))
        self.margins = reading.margins.where(better[:, None], self.margins)

    def _stop_successes(self, x: Tensor, reading: Reading) -> Tensor:
        rows = (self.active & reading.complete).nonzero()[:, 0]
        if len(rows) and self._confirm:
            rows = rows[self._confirm(rows, x[rows])]
        if len(rows):
            # A new tensor, which tells a source that its rows have changed.
            self.active = self.active.index_fill(0, rows, False)
            self.finished = not self.active.any()
        return rows


def climb(
    source: Source, region: Region, rule: Rule, start: Tensor, steps: int, record: Record | None = None
) -> Tensor:
    """Step uphill inside the region. Return the last point or, with a record, the best."""
    x = start
    for number in range(steps):
        reading = source.read(x, record.active if record else None)
        if record:
            record.see(x, reading)
            if record.finished:
                return record.x
        x = region.project(rule.step(number, x, reading))
    if record is None:
        return x
    record.see(x, source.read(x, record.active, gradient=False))
    return record.x
