"""From a name, a path or an object to the reader for it."""

import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset

from advms.data import arrays, cifar, folders, idx
from advms.data.dataset import Data
from advms.data.downloads import SOURCES, fetch
from advms.data.request import Request
from advms.data.torch_datasets import class_names_of, dataset_pair
from advms.errors import AdvmsError
from advms.store.files import PathLike

SAMPLE = "fashion-sample"
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".csv.gz", ".tsv.gz")


@dataclass(frozen=True)
class _Found:
    """A reader, with the training and test sources to give it."""

    read: Callable[[Any, Any, Request], Data]
    train: Any
    test: Any = None
    class_names: Any = None


def read_source(source: Any, test: Any, request: Request) -> Data:
    found = _find(source)
    if test is not None:
        other = _find(test)
        if found.read != other.read or found.read == _read_whole or other.test is not None:
            raise AdvmsError("test must be one split, of the same kind as the source: a folder, a table or arrays.")
        if other.class_names and found.class_names:
            labels = arrays.read_labels(other.train[1], len(other.train[0]), other.class_names)
            other = replace(other, train=(other.train[0], labels.renumbered(found.class_names).numbers))
        found = replace(found, test=other.train)
    if found.class_names:
        return arrays.read_arrays(found.train, found.test, request, found.class_names)
    return found.read(found.train, found.test, request)


def _find(source: Any) -> _Found:
    if isinstance(source, str | os.PathLike):
        return _find_named(source)
    if isinstance(source, Data):
        return _Found(_read_whole, lambda: source)
    if isinstance(source, tuple) and len(source) == 2:
        return _Found(arrays.read_arrays, source)
    if isinstance(source, list) and source and isinstance(source[0], Mapping):
        source = {name: [row.get(name) for row in source] for name in dict.fromkeys(chain.from_iterable(source))}
    if isinstance(source, Mapping) or hasattr(source, "__arrow_c_stream__"):
        return _Found(_read_tables, source)
    if isinstance(source, DataLoader):
        raise AdvmsError("Give the DataLoader's Dataset, which is its .dataset. advms makes its own batches.")
    if isinstance(source, Dataset) or (hasattr(source, "__getitem__") and not hasattr(source, "dtype")):
        return _Found(arrays.read_arrays, dataset_pair(source), class_names=class_names_of(source))
    raise AdvmsError(f"Expected a name, a path, a pair (x, y), a Dataset or a table, not {type(source).__name__}.")


def _find_named(source: PathLike) -> _Found:
    if source == SAMPLE:
        return _Found(_read_whole, lambda: idx.read_idx(Path(__file__).with_name("sample"), idx.FASHION_CLASSES))
    path = fetch(source) if isinstance(source, str) and source in SOURCES else Path(source).expanduser()
    if path.is_file():
        return _find_in_file(path)
    if path.is_dir():
        return _find_in_folder(path)
    if isinstance(source, str) and re.fullmatch(r"[\w.]{2,}:[\w.]+", source):
        try:
            function = pkgutil.resolve_name(source)
        except (ImportError, AttributeError, ValueError) as error:
            raise AdvmsError(f"Cannot import the data {source!r}: {error}") from error
        return _find(function() if callable(function) else function)
    raise AdvmsError(f"{path} is neither a path that exists nor one of: {', '.join([*SOURCES, SAMPLE])}.")


def _find_in_file(path: Path) -> _Found:
    name = path.name.lower()
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return _Found(_read_whole, lambda: cifar.read_cifar_archive(path))
    if name.endswith(".npz"):
        return _Found(arrays.read_arrays, *arrays.npz_pairs(path))
    if name.endswith(TABLE_SUFFIXES):
        return _Found(_read_tables, [path])
    raise AdvmsError(
        f"{path} is not a CSV, parquet or npz file. Save a spreadsheet as CSV, unpack an archive, and for other "
        "data give the folder that holds it."
    )


def _find_in_folder(path: Path) -> _Found:
    # torchvision, Hugging Face and archives keep the files one or two folders down.
    for depth in ([path], path.glob("[!.]*/"), path.glob("[!.]*/[!.]*/")):
        found = {folder: layout for folder in sorted(depth) if folder.is_dir() and (layout := _layout_of(folder))}
        if len(found) > 1:
            raise AdvmsError(f"{path} holds several data sets. Give one of: {', '.join(map(str, found))}.")
        for layout in found.values():
            return layout
    if folders.holds_classes(path, least=1):
        return _Found(folders.read_folders, path)
    raise AdvmsError(
        f"Found no data set in {path}. Expected a folder of images for each class, train.csv or train-*.parquet, "
        "x_train.npy and y_train.npy, IDX files (train-images-idx3-ubyte) or CIFAR python batches (data_batch_1). "
        "Give a single table or npz file by its own path."
    )


def _layout_of(folder: Path) -> _Found | None:
    if idx.holds_idx(folder):
        return _Found(_read_whole, lambda: idx.read_idx(folder))
    if cifar.holds_cifar(folder):
        return _Found(_read_whole, lambda: cifar.read_cifar(folder))
    if (folder / cifar.ARCHIVE_NAME).is_file():
        return _find_in_file(folder / cifar.ARCHIVE_NAME)
    if (pairs := arrays.npy_pairs(folder))[0]:
        return _Found(arrays.read_arrays, *pairs)
    if splits := folders.split_folders(folder):
        return _Found(folders.read_folders, *splits)
    if train := _table_files(folder, "train"):
        test = next(filter(None, (_table_files(folder, name) for name in ("test", "validation", "val"))), None)
        return _Found(_read_tables, train, test)
    return _Found(folders.read_folders, folder) if folders.holds_classes(folder) else None


def _table_files(folder: Path, split: str) -> list[Path]:
    shards = sorted([*folder.glob(f"{split}.parquet"), *folder.glob(f"{split}-*.parquet")])
    return shards or [file for end in (".csv", ".tsv", ".csv.gz", ".tsv.gz") for file in folder.glob(split + end)][:1]


def _read_tables(train: Any, test: Any, request: Request) -> Data:
    from advms.data import parquet, tables

    if isinstance(train, list) and train[0].suffix.lower() == ".parquet" and parquet.holds_images(train[0]):
        return parquet.read_images(train, test, request)
    return tables.read_tables(train, test, request)


def _read_whole(read: Callable[[], Data], test: None, request: Request) -> Data:
    request.allow()
    if request.test_share is not None:
        raise AdvmsError("The data comes with its own splits, so test_share does not apply.")
    return read()
