"""How many rows a module runs on at once."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from advms.attacks.logits import Observer

Piece = TypeVar("Piece")

# The widest activation of one batch. On a CPU this keeps a layer's input and output in the cache.
_BATCH_BYTES = {"cpu": 15 * 2**20, "accelerator": 256 * 2**20}
_FEWEST_ROWS, _MOST_ROWS = 4, 4096


class Batches:
    """Sized by what one pass over `probe` showed, and halved for good whenever the device runs out of memory."""

    def __init__(self, seen: Observer, probe: Tensor) -> None:
        # Nothing can be seen inside a scripted module, so a usual width stands in.
        widest = max(seen.widest or 32 * probe[0].numel(), probe[0].numel())
        self._room = _BATCH_BYTES["cpu" if probe.is_cpu else "accelerator"] // widest
        self._limit = 2 * _MOST_ROWS

    def best_rows(self, bytes_per_value: int) -> int:
        return 2 ** (min(max(self._room // bytes_per_value, _FEWEST_ROWS), _MOST_ROWS).bit_length() - 1)

    def run(self, work: Callable[..., Piece], bytes_per_value: int, *columns: Tensor) -> list[Piece]:
        """`work` on equal pieces of the columns, so that no call is spent on a few rows left over."""
        rows = len(columns[0])
        while True:
            count = max(round(rows / self.best_rows(bytes_per_value)), -(-rows // self._limit))
            pieces = zip(*(each.tensor_split(count) for each in columns), strict=True) if count > 1 else [columns]
            try:
                return [work(*piece) for piece in pieces]
            except torch.OutOfMemoryError:
                if rows <= max(1, count):
                    raise
                self._limit = -(-rows // max(1, count)) // 2
