"""Classifying files with a pool."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advms.attacks.logits import exact_reader
from advms.attacks.panel import evaluating
from advms.data.files import input_files, read_inputs
from advms.devices import device_of
from advms.errors import AdvmsError
from advms.inputs import checked_inputs
from advms.pool import Pool, PoolInfo
from advms.store.files import PathLike
from advms.threat import Threat

_BATCH_ROWS = 256


@dataclass(frozen=True)
class Prediction:
    """The answer for one input: `row` counts within `file`, and `name` is the name of class `label`."""

    file: str
    row: int
    label: int
    name: str


def predict(pool: Pool, files: PathLike | Iterable[PathLike], *, decimal: str | None = None) -> list[Prediction]:
    """Classify images, folders of images, arrays and tables, each input with its own freshly drawn member.

    Images are turned upright, and converted and resized to the pool's input shape. An array holds
    one input or a batch: uint8 pixels, or floats in the pool's own units. A table's columns are
    matched by name, and `decimal` gives its decimal mark where its cells leave that open.
    """
    given = [files] if isinstance(files, str | os.PathLike) else files
    paths = [path for each in given for path in input_files(Path(each).expanduser())]
    predictions = []
    with evaluating(pool):
        for _, alike in groupby(_inputs(pool, paths, decimal), key=lambda item: item[2].shape):
            while batch := list(islice(alike, _BATCH_ROWS)):
                x = torch.stack([x for _, _, x in batch]).to(device_of(pool))
                labels = _classify(pool, x).tolist()
                predictions += [
                    Prediction(str(path), row, label, class_name(pool.info, label))
                    for (path, row, _), label in zip(batch, labels, strict=True)
                ]
    return predictions


def checked_for_pool(values: Any, info: PoolInfo) -> Tensor:
    """Inputs inside the pool's bounds or, for a table, encoded rows that keep to its stated rules."""
    bounds = info.threat.bounds if info.threat and not info.table else None
    return checked_inputs(values, Threat(0, bounds=bounds, table=info.table))


def class_name(info: PoolInfo, label: int) -> str:
    names = info.class_names or ()
    return names[label] if label < len(names) else str(label)


@torch.no_grad()
def _classify(pool: Pool, x: Tensor) -> Tensor:
    """Read each member's output as evaluation does, so that the two agree on one logit or probabilities."""
    drawn = pool.draw(len(x))
    labels = torch.empty_like(drawn)
    for number in drawn.unique().tolist():
        _, logits, _ = exact_reader(pool.members[number], x[drawn == number])
        labels[drawn == number] = logits.argmax(1).cpu()
    return labels


def _inputs(pool: Pool, paths: list[Path], decimal: str | None) -> Iterator[tuple[Path, int, Tensor]]:
    for path in paths:
        values = read_inputs(path, pool.info, decimal)
        try:
            values = checked_for_pool(values, pool.info)
        except AdvmsError as error:
            raise AdvmsError(f"{path}: {error}") from error
        yield from ((path, row, x) for row, x in enumerate(values))
