"""Image data sets in Hugging Face's parquet layout."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advms.data.dataset import Data, Split
from advms.errors import AdvmsError

_IMAGE_COLUMNS = ("image", "img")


def holds_parquet(folder: Path) -> bool:
    return bool(_shards(folder, "train"))


def read_parquet(folder: Path) -> Data:
    train = _shards(folder, "train")
    test = _shards(folder, "test") or _shards(folder, "validation")
    names = _class_names(train[0])
    return Data(_split(train, names), _split(test, names) if test else None, names)


def _shards(folder: Path, split: str) -> list[Path]:
    return sorted([*folder.glob(f"{split}.parquet"), *folder.glob(f"{split}-*.parquet")])


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise AdvmsError(f"Cannot read {path} as parquet: {error}") from error


def _column(path: Path, names: tuple[str, ...]) -> list[Any]:
    with _opened(path) as file:
        present = file.schema_arrow.names
        for name in names:
            if name in present:
                return file.read([name])[name].to_pylist()
    raise AdvmsError(f"{path} has no column named {' or '.join(names)}. Its columns are {present}.")


def _class_names(path: Path) -> list[str] | None:
    with _opened(path) as file:
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features", {}).get("label", {}).get("names")


def _split(shards: list[Path], class_names: list[str] | None) -> Split:
    labels = [label for shard in shards for label in _labels(shard, class_names)]
    return Split(lambda: _images(shards, len(labels)), np.array(labels, np.int64))


def _labels(path: Path, class_names: list[str] | None) -> list[int]:
    """The shard's labels, numbered as in the training split."""
    labels, own_names = _column(path, ("label",)), _class_names(path)
    for row, label in enumerate(labels):
        if not isinstance(label, int) or label < 0 or (own_names and label >= len(own_names)):
            raise AdvmsError(f"Row {row} of {path} has the label {label!r}, which is not a class number.")
    if not (own_names and class_names) or own_names == class_names:
        return labels
    if unknown := {own_names[label] for label in labels} - set(class_names):
        raise AdvmsError(f"{path} has classes that the training split lacks: {sorted(unknown)}.")
    numbers = {name: number for number, name in enumerate(class_names)}
    return [numbers[own_names[label]] for label in labels]


def _images(shards: list[Path], rows: int) -> NDArray[np.uint8]:
    decoded = _decoded(shards)
    _, first = next(decoded, ("", np.empty((0, 0, 0), np.uint8)))
    images = np.empty((rows, *first.shape), np.uint8)
    images[:1] = first
    for row, (name, pixels) in enumerate(decoded, start=1):
        if pixels.shape[1:] != first.shape[1:]:
            raise AdvmsError(f"The image in {name} has size {pixels.shape[1:]}, unlike the first {first.shape[1:]}.")
        if len(pixels) > images.shape[1]:
            images = images.repeat(len(pixels), axis=1)  # The earlier images were grey ones of a colour set.
        images[row] = pixels
    return images


def _decoded(shards: list[Path]) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    from advms.data.images import decode_image

    for shard in shards:
        for row, cell in enumerate(_column(shard, _IMAGE_COLUMNS)):
            name = f"row {row} of {shard}"
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(content, bytes):
                raise AdvmsError(f"There is no encoded image in {name}.")
            yield name, decode_image(content, name)
