"""Which rows are for training and which for testing, and the class of each.

A held-out split is drawn from the rows' own keys and not from their order. With its record, rows that
were trained on stay out of the test split even after the data has been sorted or has grown.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advms.columns.rules import listed
from advms.data.dataset import Data, Split
from advms.data.disk import Stored, pieces
from advms.data.request import Request
from advms.errors import AdvmsError
from advms.seeds import derive_seed

Keys = NDArray[np.uint64]

MOST_CLASSES = 10**6

_DEFAULT_SHARE = 0.2
_LANDMARKS = 16


@dataclass(frozen=True)
class Labels:
    """Each row's class, as a position in `names`."""

    numbers: NDArray[np.int64]
    names: Sequence[str]

    @classmethod
    def in_order(cls, numbers: NDArray[Any], names: Sequence[str]) -> "Labels":
        """With the names sorted, as numbers if they all are. Names may repeat."""
        numeric = all(re.fullmatch(r"-?\d+", name) for name in names)
        order = sorted(set(names), key=lambda name: (int(name) if numeric else 0, name))
        return cls(numbers, names).renumbered(order)

    def renumbered(self, names: Sequence[str]) -> "Labels":
        positions = {name: position for position, name in enumerate(names)}
        numbers = np.array([positions.get(name, -1) for name in self.names], np.int64)[self.numbers]
        if (numbers < 0).any():
            unknown = [self.names[number] for number in np.unique(self.numbers[numbers < 0])]
            raise AdvmsError(f"The test split has classes that the training split lacks: {listed(unknown)}.")
        return Labels(numbers, names)


@dataclass(frozen=True)
class Partition:
    """`train` and `test` number the rows of the training source, followed by those of the test source."""

    labels: Labels
    train: Tensor
    test: Tensor
    holdout: dict[str, Any] | None = None
    note: str = ""
    test_start: int = 0

    @classmethod
    def of(cls, labels: Labels, test: Labels | None, keys: Callable[[], Keys], request: Request) -> "Partition":
        rows = torch.arange(len(labels.numbers))
        if not len(rows):
            raise AdvmsError("The data has no rows.")
        if test is not None:
            both = np.concatenate([labels.numbers, test.renumbered(labels.names).numbers])
            return cls(Labels(both, labels.names), rows, torch.arange(len(rows), len(both)), test_start=len(rows))
        share, holdout = request.test_share, None
        if request.pool and share != 1:
            holdout = (request.pool.training or {}).get("holdout")
            if holdout and share not in (None, holdout["share"]):
                raise AdvmsError(
                    f"The pool held out {holdout['share']:.0%} of its data, and another share could test it on "
                    "training rows. Leave out test_share, or set it to 1 for all rows."
                )
            share = holdout["share"] if holdout else share or 1
        if share == 0:
            return cls(labels, rows, rows[:0])
        if share != 1:
            ranks = _ranks(keys(), holdout["seed"] if holdout else request.split_seed)
            holdout = holdout or _draw(ranks, labels, share or _DEFAULT_SHARE, request.split_seed)
            # Data with hardly any of the pool's training rows is other data, and all of it is for testing.
            if np.isin(holdout["landmarks"], ranks).mean() >= 0.25:
                limits = np.array([holdout["limits"].get(name, np.inf) for name in labels.names])
                held = torch.from_numpy(ranks < limits[labels.numbers])
                tested = rows[held]
                note = f"{len(tested):,} of the {len(rows):,} rows are held out for testing (seed {holdout['seed']})."
                return cls(labels, rows[~held], tested, holdout, note)
        return cls(labels, rows, rows, note=f"All {len(rows):,} rows are test rows.")

    def data(
        self,
        inputs: Callable[[Tensor], Any],
        request: Request,
        notes: Iterable[str] = (),
        place: Callable[[int], str] = "row {}".format,
    ) -> Data:
        """`inputs` gives the inputs of numbered rows, and `place` says where a test row lies in its own source."""
        if request.pool and not len(self.test):
            raise AdvmsError(
                "The data has no rows that the pool was not trained on. To use them all, set test_share=1."
            )
        y = torch.from_numpy(self.labels.numbers)
        test = Split(inputs(self.test), y[self.test], [place(row) for row in (self.test - self.test_start).tolist()])
        train = test if request.pool else Split(inputs(self.train), y[self.train])
        return Data(train, test, self.labels.names, holdout=self.holdout, notes=[*filter(None, [*notes, self.note])])


def keys_of(contents: Iterable[Any]) -> Keys:
    """One key for each bytes-like content."""
    return np.frombuffer(b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in contents), "<u8")


def content_keys(stored: Stored) -> Keys:
    return keys_of(row for piece in pieces(stored) for row in piece.cpu().flatten(1).float().contiguous().numpy())


def mixed(keys: Keys) -> Keys:
    """SplitMix64's output function, which NumPy's releases cannot change as they may its generators."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def _ranks(keys: Keys, seed: int) -> NDArray[np.int64]:
    """Random numbers that JSON holds exactly. Equal rows are told apart by counting them."""
    order = keys.argsort(kind="stable")
    repeats = np.empty_like(keys)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return (mixed(mixed(keys ^ np.uint64(derive_seed(seed, "holdout"))) + repeats) >> np.uint64(12)).astype(np.int64)


def _draw(ranks: NDArray[np.int64], labels: Labels, share: float, seed: int) -> dict[str, Any]:
    """Hold out the lowest ranks of each class, and keep some of the highest to know the data by."""
    ordered = ranks[np.lexsort((ranks, labels.numbers))]
    groups = np.split(ordered, np.bincount(labels.numbers, minlength=len(labels.names)).cumsum()[:-1])
    limits = {
        name: int(group[min(max(1, round(share * len(group))), len(group) - 1)])
        for name, group in zip(labels.names, groups, strict=True)
        if len(group)
    }
    return {"share": share, "seed": seed, "limits": limits, "landmarks": np.sort(ranks)[-_LANDMARKS:].tolist()}
