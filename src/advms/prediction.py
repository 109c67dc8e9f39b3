"""Classifying files with a pool."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advms.attacks.batches import Batches
from advms.attacks.courtesy import evaluating
from advms.attacks.logits import LogitReader, exact_reader, require_numbers
from advms.data.files import input_files, read_inputs
from advms.devices import device_of
from advms.errors import AdvmsError
from advms.inputs import checked_inputs
from advms.pool import Pool, PoolInfo, class_name
from advms.store.files import PathLike
from advms.threat import Threat

_VALUES_AT_ONCE = 2**22
# A member's first pass shows how wide it is, and so how many rows it can take at once.
_FIRST_ROWS, _FIRST_SMALL_ROWS, _SMALL_ROW_VALUES = 8, 64, 2**12


@dataclass(frozen=True)
class Prediction:
    """The answer for one input: `row` counts within `file`, and `name` is the name of class `label`."""

    file: str
    row: int
    label: int
    name: str


class _Piece(NamedTuple):
    file: str
    first_row: int
    x: Tensor


def predict(pool: Pool, files: PathLike | Iterable[PathLike], *, decimal: str | None = None) -> list[Prediction]:
    """Classify images, folders of images, arrays and tables, each input with its own freshly drawn member.

    Images are turned upright, and converted and resized to the pool's input shape. An array holds
    one input or a batch: uint8 pixels, or floats in the pool's own units. A table's columns are
    matched by name, and `decimal` gives its decimal mark where its cells leave that open.
    """
    given = [files] if isinstance(files, str | os.PathLike) else files
    paths = [path for each in given for path in input_files(Path(each).expanduser())]
    predictions: list[Prediction] = []
    with evaluating(pool), torch.no_grad():
        for _, alike in groupby(_inputs(pool, paths, decimal), key=lambda piece: piece.x.shape[1:]):
            readers: dict[int, tuple[LogitReader, Batches]] = {}
            while batch := _next_pieces(alike):
                labels = _classify(pool, torch.cat([piece.x for piece in batch]), readers)
                places = ((file, first + row) for file, first, x in batch for row in range(len(x)))
                predictions += [
                    Prediction(*place, label, class_name(pool.info.class_names, label))
                    for place, label in zip(places, labels, strict=True)
                ]
    return predictions


def checked_for_pool(values: Any, info: PoolInfo) -> Tensor:
    """Inputs inside the pool's bounds or, for a table, encoded rows that keep to its stated rules."""
    bounds = info.threat.bounds if info.threat and not info.table else None
    return checked_inputs(values, Threat(0, bounds=bounds, table=info.table))


def _classify(pool: Pool, x: Tensor, readers: dict[int, tuple[LogitReader, Batches]]) -> list[int]:
    """Read each member's output as evaluation does, so that the two agree on one logit or probabilities."""
    drawn = pool.draw(len(x))
    labels = torch.empty_like(drawn)
    for number in drawn.unique().tolist():
        member, rows = pool.members[number], (drawn == number).nonzero()[:, 0]
        if number not in readers:
            first, rows = rows.tensor_split([_FIRST_ROWS if x[0].numel() > _SMALL_ROW_VALUES else _FIRST_SMALL_ROWS])
            reader, logits, seen = exact_reader(member, probe := x[first].to(device_of(member)))
            readers[number], labels[first] = (reader, Batches(seen, probe)), logits.argmax(1).cpu()
        if len(rows):
            reader, batches = readers[number]
            labels[rows] = torch.cat(batches.run(partial(_labels, reader, x), x.itemsize, rows))
    return labels.tolist()


def _labels(reader: LogitReader, x: Tensor, rows: Tensor) -> Tensor:
    logits = reader(x[rows].to(device_of(reader.module)))
    require_numbers(logits)
    return logits.argmax(1).cpu()


def _next_pieces(pieces: Iterator[_Piece]) -> list[_Piece]:
    """Enough of them to give each member a batch."""
    batch, values = [], 0
    while values < _VALUES_AT_ONCE and (piece := next(pieces, None)):
        batch.append(piece)
        values += piece.x.numel()
    return batch


def _inputs(pool: Pool, paths: list[Path], decimal: str | None) -> Iterator[_Piece]:
    for path in paths:
        values = read_inputs(path, pool.info, decimal)
        try:
            x = checked_for_pool(values, pool.info)
        except AdvmsError as error:
            raise AdvmsError(f"{path}: {error}") from error
        size = max(1, _VALUES_AT_ONCE // x[0].numel())
        yield from (_Piece(str(path), first, x[first : first + size]) for first in range(0, len(x), size))
