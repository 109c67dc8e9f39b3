"""Parquet files: their shards, and image data sets in Hugging Face's layout."""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from torch import Tensor

from advms.data.dataset import Data
from advms.data.decoding import SAMPLED_IMAGES, Named
from advms.data.disk import DiskRows, Stored
from advms.data.partition import MOST_CLASSES, Labels, Partition, content_keys
from advms.data.pixels import decoded
from advms.data.request import Request
from advms.data.sheets import require_size
from advms.errors import AdvmsError

_IMAGE_COLUMNS = ("image", "img")
_LARGEST_TABLE_BYTES = 8 * 2**30
_MOST_VALUES_IN_MEMORY = 2**28


def holds_images(shard: Path) -> bool:
    with _opened(shard) as file:
        return _image_column(file) is not None


def read_shards(shards: list[Path]) -> tuple[Any, Callable[[int], str]]:
    """One Arrow table, and a function that says where a row of it is."""
    tables, rows, size = [], 0, 0
    for shard in shards:
        with _opened(shard) as file:
            about = file.metadata
            rows += about.num_rows
            size += sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
            require_size(str(shard), rows, about.num_columns)
            if size > _LARGEST_TABLE_BYTES:
                raise AdvmsError(f"{shard} unpacks to more than the limit of 8 GiB.")
            tables.append(file.read())
    starts = [0, *accumulate(map(len, tables))]

    def place(row: int) -> str:
        number = bisect_right(starts, row) - 1
        return f"row {row - starts[number]} of {shards[number]}"

    try:
        return pyarrow.concat_tables(tables, promote_options="permissive"), place
    except pyarrow.ArrowException as error:
        raise AdvmsError(f"The shards beside {shards[0]} do not have the same columns: {error}") from error


def read_images(train: list[Path], test: list[Path] | None, request: Request) -> Data:
    request.allow("label", "size")
    train, test, request = request.sources(train, test)
    labels = _labels(train, request.label or "label")
    test_labels = _labels(test, request.label or "label") if test else None
    shards, count = train + (test or []), len(labels.numbers) + (len(test_labels.numbers) if test_labels else 0)

    @cache
    def pixels() -> DiskRows:
        place = [str(shard.resolve()) for shard in shards]
        return decoded(
            place, place, count, lambda: _images(shards), lambda: islice(_images(train), SAMPLED_IMAGES), request
        )

    def read(rows: Tensor) -> Stored:
        chosen = pixels().chosen(rows)
        return chosen[:] if chosen.shape.numel() <= _MOST_VALUES_IN_MEMORY else chosen

    partition = Partition.of(labels, test_labels, lambda: content_keys(pixels()), request)
    return partition.data(lambda rows: lambda: read(rows), request)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise AdvmsError(f"Cannot read {path} as parquet: {error}") from error


def _image_column(file: Any) -> str | None:
    encoded = (pyarrow.types.is_struct, pyarrow.types.is_binary, pyarrow.types.is_large_binary)
    fields = (field for field in file.schema_arrow if any(holds(field.type) for holds in encoded))
    return next((field.name for field in fields if field.name in _IMAGE_COLUMNS), None)


def _labels(shards: list[Path], label: str) -> Labels:
    """Numbered as in the first shard."""
    parts = [_shard_labels(shard, label) for shard in shards]
    names = max((part.names for part in parts), key=len)
    return Labels(np.concatenate([part.renumbered(names).numbers for part in parts]), names)


def _shard_labels(path: Path, label: str) -> Labels:
    with _opened(path) as file:
        if label not in file.schema_arrow.names:
            raise AdvmsError(f"{path} has no column named {label}. Its columns are {file.schema_arrow.names}.")
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        numbers = file.read([label])[label].to_pylist()
    names = described.get("info", {}).get("features", {}).get(label, {}).get("names")
    for row, number in enumerate(numbers):
        if not isinstance(number, int) or not 0 <= number < (len(names) if names else MOST_CLASSES):
            raise AdvmsError(f"Row {row} of {path} has the label {number!r}, which is not a class number.")
    return Labels(np.array(numbers, np.int64), names or list(map(str, range(max(numbers, default=0) + 1))))


def _images(shards: list[Path]) -> Iterator[Named]:
    for shard in shards:
        with _opened(shard) as file:
            column = _image_column(file)
            if column is None:
                raise AdvmsError(f"{shard} has no column of images named {' or '.join(_IMAGE_COLUMNS)}.")
            batches = file.iter_batches(256, columns=[column])
            for row, cell in enumerate(cell for batch in batches for cell in batch[column].to_pylist()):
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                yield content if isinstance(content, bytes) else b"", f"row {row} of {shard}"
