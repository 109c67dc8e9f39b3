"""Labelled inputs in memory."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advms.errors import AdvmsError
from advms.inputs import as_tensor, checked_labels


def to_model_space(stored: Tensor) -> Tensor:
    """uint8 holds pixels, which models see in [0, 1]. Anything else is already in the model's units."""
    return stored.float().div_(255) if stored.dtype == torch.uint8 else stored.float()


class Split:
    """Inputs `x` and their class numbers `y`.

    Args:
        x: A tensor or array with one input per row, or a function that reads one when it is first
            needed. uint8 means pixels from 0 to 255.
        y: One class number per row.
    """

    def __init__(self, x: Any, y: Any) -> None:
        self._read: Callable[[], Any] = x if callable(x) else lambda: x
        self.y = checked_labels(y, len(y if callable(x) else x))

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def stored(self) -> Tensor:
        """The inputs as they are kept: uint8 for images, a quarter of the size of `x`."""
        values = as_tensor(self._read(), "inputs")
        if len(values) != len(self):
            raise AdvmsError(f"There are {len(values)} inputs but {len(self)} labels.")
        return values

    @cached_property
    def x(self) -> Tensor:
        """The inputs as float32; images are (N, C, H, W) in [0, 1]."""
        return to_model_space(self.stored)

    def first(self, rows: int | None) -> "Split":
        """The first `rows` rows, or all of them for None."""
        return Split(self.stored[:rows], self.y[:rows])


class Data:
    """A training split, a test split, and a name for each class number.

    Args:
        train: The rows to train on. They decide the classes.
        test: The rows to evaluate on. The default is none.
        class_names: The default is the class numbers as text.
    """

    def __init__(self, train: Split, test: Split | None = None, class_names: Sequence[str] | None = None) -> None:
        if len(train) == 0:
            raise AdvmsError("The training split has no rows.")
        self.train = train
        self.test = train.first(0) if test is None else test
        self.class_names = tuple(map(str, class_names or range(int(train.y.max()) + 1)))
        checked_labels(self.train.y, len(self.train), len(self.class_names), "training labels")
        checked_labels(self.test.y, len(self.test), len(self.class_names), "test labels")

    def test_split_for(self, class_names: Sequence[str] | None) -> Split:
        """The test split, numbered as a pool with these class names numbers its classes."""
        if len(self.test) == 0:
            raise AdvmsError("The data set has no test rows.")
        # Names that are only the class numbers say nothing about which class is which.
        if not class_names or any(_are_numbers(names) for names in (class_names, self.class_names)):
            return self.test
        numbers = {name: number for number, name in enumerate(class_names)}
        if unknown := [
            self.class_names[n] for n in self.test.y.unique().tolist() if self.class_names[n] not in numbers
        ]:
            raise AdvmsError(f"The data has classes that the pool was not trained on: {unknown}.")
        if tuple(class_names) == self.class_names:
            return self.test
        return Split(self.test.stored, torch.tensor([numbers.get(name, -1) for name in self.class_names])[self.test.y])


def _are_numbers(class_names: Sequence[str]) -> bool:
    return all(name == str(number) for number, name in enumerate(class_names))
