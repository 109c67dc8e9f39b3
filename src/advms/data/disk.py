"""Rows that stay on disk, and the cache of decoded images."""

import math
import os
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advms.errors import AdvmsError, AdvmsWarning
from advms.store.cache import cache_folder
from advms.store.files import digest

_PIECE_VALUES = 2**21
_MOST_PICKLED_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class DiskRows:
    """Chosen rows of a memory-mapped array. Indexing reads them into a tensor.

    Attributes:
        mapped: Maps the array afresh. A map that stayed open would keep every page that was ever read.
        reopen: The same, for another process.
    """

    mapped: Callable[[], NDArray[Any]]
    index: NDArray[np.int64]
    row_shape: tuple[int, ...]
    dtype: torch.dtype
    reopen: Callable[[], NDArray[Any]] | None = None

    @classmethod
    def of(cls, mapped: Callable[[], NDArray[Any]], reopen: Callable[[], NDArray[Any]] | None = None) -> "DiskRows":
        array = mapped()
        return cls(mapped, np.arange(len(array)), array.shape[1:], _tensor(array[:0].copy()).dtype, reopen)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), *self.row_shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        return _tensor(self.mapped()[self.chosen(rows).index]).to(self.dtype)

    def chosen(self, rows: Tensor | slice) -> "DiskRows":
        """Some of the rows, still on disk."""
        return replace(self, index=self.index[rows.cpu().numpy() if isinstance(rows, Tensor) else rows])

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Other machines do not share this disk, so the rows themselves travel unless they are too many.
        if self.reopen and self.shape.numel() * self.dtype.itemsize > _MOST_PICKLED_BYTES:
            return DiskRows, (self.reopen, self.index, self.row_shape, self.dtype, self.reopen)
        return torch.from_numpy, (self[:].numpy(),)


Stored = Tensor | DiskRows


def pieces(stored: Stored) -> Iterator[Tensor]:
    """All rows, a few megabytes at a time."""
    size = max(1, _PIECE_VALUES // max(1, math.prod(stored.shape[1:])))
    return (stored[start : start + size] for start in range(0, len(stored), size))


def chosen(stored: Stored, rows: Tensor | slice) -> Stored:
    return stored.chosen(rows) if isinstance(stored, DiskRows) else stored[rows]


def cached_pixels(place: object, content: object, write: Callable[[IO[bytes]], None]) -> DiskRows:
    """The uint8 `.npy` file that `write` makes, kept until the `content` at this `place` changes."""
    prefix = digest([], place)[:16]
    path = cache_folder() / "decoded" / f"{prefix}-{digest([], content)[:16]}.npy"
    with suppress(OSError, ValueError):
        return _pixel_rows(path.open("rb"), path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # This also clears the drafts of runs that were killed. Readers keep their files open.
        for stale in path.parent.glob(f"{prefix}-*"):
            stale.unlink(missing_ok=True)
        file: IO[bytes] = tempfile.NamedTemporaryFile(dir=path.parent, prefix=f"{prefix}-", delete=False)  # noqa: SIM115
    except OSError as error:
        message = f"Cannot keep decoded images in {path.parent} ({error.strerror}). Set ADVMS_CACHE to another folder."
        warnings.warn(message, AdvmsWarning, stacklevel=1)
        file = tempfile.TemporaryFile()  # noqa: SIM115
        write(file)
        return _pixel_rows(file, None)
    draft = Path(file.name)
    try:
        write(file)
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileNotFoundError):  # Another run is decoding the same images, and will keep its own file.
            draft.replace(path)
    except OSError as error:
        raise AdvmsError(f"Cannot write {path}: {error.strerror}. Set ADVMS_CACHE to another folder.") from error
    finally:
        draft.unlink(missing_ok=True)
    return _pixel_rows(file, path)


def write_pixel_header(file: IO[bytes], shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})


def _pixel_rows(file: IO[bytes], path: Path | None) -> DiskRows:
    file.seek(0)
    np.lib.format.read_magic(file)
    shape = np.lib.format.read_array_header_1_0(file)[0]
    reopen = partial(np.load, path, mmap_mode="r") if path else None
    return DiskRows.of(mapper(file, np.uint8, shape, file.tell()), reopen)


def mapper(file: IO[bytes], dtype: Any, shape: tuple[int, ...], offset: int = 0) -> Callable[[], NDArray[Any]]:
    """A function that maps the open file. The file closes when the function is dropped."""

    def mapped() -> NDArray[Any]:
        return np.memmap(file, dtype, "r", offset, shape)

    weakref.finalize(mapped, file.close)
    return mapped


def _tensor(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"]))
