"""Labelled inputs."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from advms.columns import TableSchema
from advms.columns.origins import encoded, original_values, table_of
from advms.data.disk import DiskRows, Stored, chosen, pieces
from advms.errors import AdvmsError
from advms.inputs import as_tensor, checked_labels
from advms.store.files import digest


def to_model_space(stored: Tensor) -> Tensor:
    """uint8 holds pixels, which models see in [0, 1]. Anything else is already in the model's units."""
    return stored.float().div_(255) if stored.dtype == torch.uint8 else stored.float()


class Split:
    """Inputs `x` and their class numbers `y`.

    Args:
        x: A tensor or array with one input per row, or a function that reads one when it is first
            needed. uint8 means pixels from 0 to 255.
        y: One class number per row.
        origins: Where each row came from, such as an image's path.
    """

    def __init__(self, x: Any, y: Any, origins: Sequence[str] | None = None) -> None:
        self._source, self.table, self.origins = x, table_of(x), origins
        self.y = checked_labels(y, len(y if callable(x) else x))

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def stored(self) -> Stored:
        """The inputs as they are kept: uint8 for images, and perhaps on disk. Indexing gives a tensor."""
        values = self._source() if callable(self._source) else self._source
        if not (self.table or isinstance(values, DiskRows)):
            values = as_tensor(values, "inputs")
        if len(values) != len(self):
            raise AdvmsError(f"There are {len(values)} inputs but {len(self)} labels.")
        return values

    @cached_property
    def x(self) -> Tensor:
        """All inputs in memory, as float32; images are (N, C, H, W) in [0, 1]."""
        return to_model_space(self.stored[:])

    def first(self, rows: int | None) -> "Split":
        """The first `rows` rows, or all for None. If they are sorted by class, each class gives its share."""
        classes, counts = self.y.unique_consecutive(return_counts=True)
        if not rows or rows >= len(self) or len(classes) > len(classes.unique()):
            return Split(chosen(self.stored, slice(rows)), self.y[:rows], self.origins and self.origins[:rows])
        shares = torch.cat([(torch.arange(count) + 0.5) / count for count in counts.tolist()])
        kept = shares.argsort(stable=True)[:rows].sort().values
        x = encoded(self._values(self.table)[kept], self.table) if self.table else chosen(self.stored, kept)
        return Split(x, self.y[kept], self.origins and [self.origins[row] for row in kept.tolist()])

    def digest(self) -> str:
        """A name for exactly these rows. Only rows on disk are read just once, since a tensor may be edited."""
        return digest([self.stored, self.y]) if isinstance(self.stored, Tensor) else self._digest_of_disk

    @cached_property
    def _digest_of_disk(self) -> str:
        return digest(chain(pieces(self.stored), [self.y]))

    def __reduce__(self) -> Any:
        if self.table:
            return _table_split, (self._values(self.table), self.table, self.y, self.origins)
        return Split, (self.stored, self.y, self.origins)

    def _values(self, table: TableSchema) -> Tensor:
        return original_values(self.x, self.x, table)


def _table_split(values: Tensor, table: TableSchema, y: Tensor, origins: Sequence[str] | None) -> Split:
    return Split(encoded(values, table), y, origins)


class Data:
    """A training split, a test split, and a name for each class number.

    Args:
        train: The rows to train on. They decide the classes.
        test: The rows to evaluate on. The default is none.
        class_names: The default is the class numbers as text.
        holdout: The record of which rows were set aside as `test`, if the source had no test split.
        notes: What the reader chose or left out, in plain words.
    """

    def __init__(
        self,
        train: Split,
        test: Split | None = None,
        class_names: Sequence[str] | None = None,
        *,
        holdout: dict[str, Any] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        if len(train) == 0:
            raise AdvmsError("The training split has no rows.")
        self.train = train
        self.test = train.first(0) if test is None else test
        self.class_names = tuple(map(str, class_names or range(int(train.y.max()) + 1)))
        self.holdout, self.notes = holdout, tuple(notes)
        checked_labels(self.train.y, len(self.train), len(self.class_names), "training labels")
        checked_labels(self.test.y, len(self.test), len(self.class_names), "test labels")

    @property
    def table(self) -> TableSchema | None:
        """The columns and their rules, if the rows come from a table."""
        return self.train.table

    def test_split_for(self, class_names: Sequence[str] | None) -> Split:
        """The test split, numbered as a pool with these class names numbers its classes."""
        if len(self.test) == 0:
            raise AdvmsError("The data set has no test rows.")
        own, theirs = self.class_names, tuple(class_names or ())
        # Names that are only the class numbers say nothing about which class is which.
        if own == theirs or _match_by_position(own, theirs) or _match_by_position(theirs, own):
            return self.test
        numbers = {name: n for n, name in enumerate(theirs)} or {name: int(name) for name in own if name.isdecimal()}
        if unknown := [own[n] for n in self.test.y.unique().tolist() if own[n] not in numbers]:
            raise AdvmsError(f"The data has classes that the pool was not trained on: {unknown}.")
        y = torch.tensor([numbers.get(name, -1) for name in own])[self.test.y]
        return Split(self.test.stored, y, self.test.origins)


def _match_by_position(numbers: tuple[str, ...], words: tuple[str, ...]) -> bool:
    return numbers == tuple(map(str, range(len(numbers)))) and not all(name.isdecimal() for name in words)
