"""Tensors, NumPy arrays and the files that hold them."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advms.columns.column import cell_text
from advms.columns.rules import listed
from advms.data.dataset import Data
from advms.data.disk import DiskRows, Stored, chosen, pieces
from advms.data.partition import MOST_CLASSES, Labels, Partition, content_keys
from advms.data.request import Request
from advms.errors import AdvmsError
from advms.inputs import as_tensor, checked_labels

Array = TypeVar("Array", Tensor, NDArray[Any])
Pair = tuple[Any, Any]

_LARGEST_BYTES = 8 * 2**30
_SMALLEST_GREY_SIDE = 8
_KINDS = (("x", "y"), ("images", "labels"), ("data", "labels"), ("x", "labels"))
_TEST_NAMES = ("test", "val", "valid")


def read_arrays(train: Pair, test: Pair | None, request: Request, class_names: Sequence[str] | None = None) -> Data:
    request.allow()
    train, test, request = request.sources(train, test)
    pairs = [train] if test is None else [train, test]
    inputs = as_pixels([stored_inputs(x) for x, _ in pairs])
    if inputs[0].shape[1:] != inputs[-1].shape[1:]:
        shapes = [tuple(each.shape[1:]) for each in inputs]
        raise AdvmsError(f"The training inputs have shape {shapes[0]}, but the test inputs have shape {shapes[1]}.")
    labels = [read_labels(y, len(x), class_names) for x, (_, y) in zip(inputs, pairs, strict=True)]
    partition = Partition.of(labels[0], labels[1] if test else None, partial(content_keys, inputs[0]), request)

    def rows_of(rows: Tensor) -> Stored:
        return chosen(inputs[0], rows) if test is None else inputs[-1 if rows is partition.test else 0]

    return partition.data(rows_of, request)


def stored_inputs(x: Any) -> Stored:
    """Images get their channels first. What is memory-mapped stays on disk."""
    return with_flags_kept(_arranged(x))


def _arranged(x: Any) -> Stored:
    if isinstance(x, DiskRows):
        return x
    if isinstance(x, Path):
        return DiskRows.of_map(partial(_map_arranged, x.absolute()), portable=True)
    if isinstance(x, np.memmap):
        return DiskRows.of_map(partial(channels_first, x))
    x = x if isinstance(x, Tensor) and not x.requires_grad else as_tensor(x, "inputs")
    if x.ndim < 2:
        raise AdvmsError(f"The inputs need a batch axis first, as in (N, features), not shape {tuple(x.shape)}.")
    arranged = channels_first(x)
    return x if arranged is x else arranged.contiguous()


def channels_first(x: Array) -> Array:
    """(N, H, W) counts as grey images if it holds bytes or is square. Other shapes stay as they are."""
    if x.ndim == 3 and min(x.shape[1:]) >= _SMALLEST_GREY_SIDE and (x.shape[1] == x.shape[2] or x.itemsize == 1):
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
        return x.swapaxes(1, 3).swapaxes(2, 3)
    return x


def read_labels(y: Any, rows: int, class_names: Sequence[str] | None = None) -> Labels:
    """From class numbers, one-hot rows, text, or -1 and 1."""
    y = map_array(y) if isinstance(y, Path) else y
    array = y.detach().cpu().double().numpy() if isinstance(y, Tensor) else np.asarray(y)
    if array.ndim == 2 and array.shape[1] > 1:
        if (other := ((array == 1).sum(1) != 1) | ((array == 0).sum(1) != array.shape[1] - 1)).any():
            raise AdvmsError(
                f"The labels have shape {array.shape}, and row {other.argmax()} does not mark exactly one class. "
                "A pool gives one class per input, so choose one column of multi-label data."
            )
        class_names, array = class_names or list(map(str, range(array.shape[1]))), array.argmax(1)
    if array.dtype.kind in "USO" or set(np.unique(array).tolist()) == {-1, 1}:
        texts = [cell_text(cell.decode() if isinstance(cell, bytes) else cell) for cell in array.reshape(-1).tolist()]
        if "" in texts:
            raise AdvmsError(f"The label in row {texts.index('')} is empty.")
        names, numbers = np.unique(texts, return_inverse=True)
        return Labels.in_order(checked_labels(numbers, rows).numpy(), names.tolist())
    numbers = checked_labels(array, rows, len(class_names or ()) or MOST_CLASSES).numpy()
    return Labels(numbers, class_names or list(map(str, range(numbers.max(initial=0) + 1))))


def npy_pairs(folder: Path) -> tuple[Any, Any]:
    return _pairs({file.stem: file for file in folder.glob("*.npy")})


def npz_pairs(path: Path) -> tuple[Pair, Pair | None]:
    names = npz_names(path)
    train, test = _pairs({name: name for name in names})
    if train is None:
        raise AdvmsError(
            f"{path} holds {listed(names) or 'nothing'}. Expected x_train and y_train as in Keras, train_images and "
            "train_labels as in MedMNIST, or x and y."
        )
    read = partial(npz_array, path)
    return (read(train[0]), read(train[1])), test and (read(test[0]), read(test[1]))


def npz_names(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, OSError) as error:
        raise AdvmsError(f"Cannot read {path} as an npz file: {error}.") from error
    if sum(entry.file_size for entry in entries) > _LARGEST_BYTES:
        raise AdvmsError(f"{path} unpacks to more than the limit of 8 GiB. Unzip it, and give the folder.")
    return [entry.filename.removesuffix(".npy") for entry in entries]


def npz_array(path: Path, name: str) -> NDArray[Any]:
    try:
        with np.load(path) as archive:
            return archive[name]
    except (ValueError, MemoryError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise AdvmsError(f"Cannot read {name} in {path} as an array: {error}") from error


def map_array(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, OSError) as error:
        raise AdvmsError(f"Cannot read {path} as a NumPy array of numbers: {error}") from error


def _map_arranged(path: Path) -> NDArray[Any]:
    array = map_array(path)
    if array.dtype.kind not in "buif" or array.ndim < 2:
        raise AdvmsError(f"{path} must hold numbers with one input per row, not {array.dtype} of shape {array.shape}.")
    return channels_first(array)


def _pairs(found: dict[str, Any]) -> tuple[Any, Any]:
    """The training and test pairs among named arrays. Either may be None."""
    found = {name.lower(): array for name, array in found.items()}

    def pair(split: str) -> Pair | None:
        for kinds in _KINDS:
            for names in ([f"{kind}_{split}" for kind in kinds], [f"{split}_{kind}" for kind in kinds]):
                if all(name.strip("_") in found for name in names):
                    return found[names[0].strip("_")], found[names[1].strip("_")]
        return None

    train, test = pair("train") or pair(""), next(filter(None, map(pair, _TEST_NAMES)), None)
    return (train, test) if train else (test, None)


def as_pixels(inputs: list[Stored]) -> list[Stored]:
    """Images of whole numbers that count up to 255 are pixels, whatever their dtype."""
    if inputs[0].ndim != 4 or all(stored.dtype == torch.uint8 for stored in inputs):
        return inputs
    most = 0.0
    for piece in (piece.float() for stored in inputs for piece in pieces(stored)):
        if not piece.equal(piece.round().clamp(0, 255)):
            return inputs
        most = max(most, float(piece.max()))
    return [_as_dtype(stored, torch.uint8) for stored in inputs] if most > 1 else inputs


def with_flags_kept(stored: Stored) -> Stored:
    """Features that are all 0 or 1 are no pixels, even as uint8."""
    is_flags = stored.dtype == torch.uint8 and stored.ndim != 4 and all(piece.max() <= 1 for piece in pieces(stored))
    return _as_dtype(stored, torch.float32) if is_flags else stored


def _as_dtype(stored: Stored, dtype: torch.dtype) -> Stored:
    return replace(stored, dtype=dtype) if isinstance(stored, DiskRows) else stored.to(dtype)
