"""CIFAR-10's python batches, in a folder or in their archive."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from advms.data.dataset import Data, Split
from advms.errors import AdvmsError

ARCHIVE_NAME = "cifar-10-python.tar.gz"
_TRAIN_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_FILES = (*_TRAIN_BATCHES, "test_batch", "batches.meta")
_LARGEST_BATCH_BYTES = 2**30


class _ArraysOnly(pickle.Unpickler):
    """A pickle can call anything, so this one may only rebuild NumPy arrays."""

    _ALLOWED = frozenset(
        {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")}
        | {("numpy._core.multiarray", "_reconstruct"), ("numpy._core.numeric", "_frombuffer")}
    )

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


def holds_cifar(folder: Path) -> bool:
    return (folder / _TRAIN_BATCHES[0]).is_file()


def read_cifar(folder: Path) -> Data:
    return _assemble(folder, lambda name: (folder / name).read_bytes())


def read_cifar_archive(path: Path) -> Data:
    contents = {}
    try:
        with tarfile.open(path) as archive:
            for entry in archive:
                if entry.size > _LARGEST_BATCH_BYTES:
                    raise AdvmsError(f"{entry.name} in {path} is larger than the limit of 1 GiB.")
                name = Path(entry.name).name
                if name in _FILES and (file := archive.extractfile(entry)):
                    contents[name] = file.read()
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise AdvmsError(f"Cannot read {path} as a CIFAR-10 archive: {error}") from error
    return _assemble(path, contents.__getitem__)


def _assemble(source: Path, read: Callable[[str], bytes]) -> Data:
    def load(name: str) -> Any:
        try:
            pickled = _ArraysOnly(io.BytesIO(read(name)), encoding="latin1").load()
            batch = {_text(key): value for key, value in pickled.items()}
            if name == "batches.meta":
                return [_text(label) for label in batch["label_names"]]
            return np.asarray(batch["data"], np.uint8).reshape(-1, 3, 32, 32), np.asarray(batch["labels"])
        except Exception as error:  # A damaged pickle can raise anything.
            raise AdvmsError(f"Cannot read {name} in {source} as CIFAR-10 data: {error!r}") from error

    images, labels = zip(*map(load, _TRAIN_BATCHES), strict=True)
    train = Split(np.concatenate(images), np.concatenate(labels))
    return Data(train, Split(*load("test_batch")), load("batches.meta"))


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
