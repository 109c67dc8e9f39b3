"""Rows that stay on disk, and the cache of decoded images."""

import math
import os
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advms.errors import AdvmsError, AdvmsWarning
from advms.store.cache import cache_folder
from advms.store.files import digest

Read = Callable[[NDArray[np.int64]], NDArray[Any]]

_PIECE_VALUES = 2**21
_MOST_PICKLED_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class DiskRows:
    """Chosen rows of an array on disk. Indexing reads them into a tensor, and keeps nothing in memory.

    Attributes:
        read: Gives the array's numbered rows.
        read_elsewhere: The same, for another process.
    """

    read: Read
    index: NDArray[np.int64]
    row_shape: tuple[int, ...]
    dtype: torch.dtype
    read_elsewhere: Read | None = None

    @classmethod
    def of_map(cls, mapped: Callable[[], NDArray[Any]], portable: bool = False) -> "DiskRows":
        """`mapped` is called for each read, since a map that stays open keeps every page that was touched."""
        read = partial(_read_map, mapped)
        return cls._whole(read, len(mapped()), read if portable else None)

    @classmethod
    def of_file(
        cls, file: IO[bytes], dtype: Any, shape: tuple[int, ...], start: int = 0, path: Path | None = None
    ) -> "DiskRows":
        """Rows that follow each other from `start`. The file is closed when they are dropped."""
        file.flush()
        read = partial(_read_file, file, np.dtype(dtype), shape, start)
        weakref.finalize(read, file.close)
        return cls._whole(read, shape[0], partial(_read_map, partial(np.load, path, mmap_mode="r")) if path else None)

    @classmethod
    def _whole(cls, read: Read, rows: int, read_elsewhere: Read | None) -> "DiskRows":
        empty = _tensor(read(np.arange(0)))
        return cls(read, np.arange(rows), tuple(empty.shape[1:]), empty.dtype, read_elsewhere)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), *self.row_shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        return _tensor(self.read(self.chosen(rows).index)).to(self.dtype)

    def chosen(self, rows: Tensor | slice) -> "DiskRows":
        """Some of the rows, still on disk."""
        return replace(self, index=self.index[rows.cpu().numpy() if isinstance(rows, Tensor) else rows])

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Other machines do not share this disk, so the rows themselves travel unless they are too many.
        if self.read_elsewhere and self.shape.numel() * self.dtype.itemsize > _MOST_PICKLED_BYTES:
            return DiskRows, (self.read_elsewhere, self.index, self.row_shape, self.dtype, self.read_elsewhere)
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
        lock = filelock.FileLock(path.with_name(f"{prefix}.lock")).acquire()
    except OSError as error:
        message = f"Cannot keep decoded images in {path.parent} ({error.strerror}). Set ADVMS_CACHE to another folder."
        warnings.warn(message, AdvmsWarning, stacklevel=1)
        file = tempfile.TemporaryFile()  # noqa: SIM115
        write(file)
        return _pixel_rows(file, None)
    with lock:
        with suppress(OSError, ValueError):  # Another run may have held the lock for the same work.
            return _pixel_rows(path.open("rb"), path)
        _replace_files(prefix, path, write)
        return _pixel_rows(path.open("rb"), path)


def write_pixel_header(file: IO[bytes], shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})


def _replace_files(prefix: str, path: Path, write: Callable[[IO[bytes]], None]) -> None:
    def clear() -> None:
        # This includes the drafts of runs that were killed. A run that still reads a file has it open.
        for stale in set(path.parent.glob(f"{prefix}-*")) - {path}:
            with suppress(OSError):
                stale.unlink()

    clear()
    try:
        # Unlike an ordinary file, this copy of the user's images is closed to other users.
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f"{prefix}-", delete=False) as draft:
            write(draft)
            draft.flush()
            os.fsync(draft.fileno())
        Path(draft.name).replace(path)
    except OSError as error:
        raise AdvmsError(f"Cannot write {path}: {error.strerror}. Set ADVMS_CACHE to another folder.") from error
    finally:
        clear()


def _pixel_rows(file: IO[bytes], path: Path | None) -> DiskRows:
    with ExitStack() as unless_sound:
        unless_sound.enter_context(file).seek(0)
        np.lib.format.read_magic(file)
        shape, start = np.lib.format.read_array_header_1_0(file)[0], file.tell()
        if file.seek(0, os.SEEK_END) != start + math.prod(shape):
            raise ValueError("The file was cut short.")
        unless_sound.pop_all()
    return DiskRows.of_file(file, np.uint8, shape, start, path)


def _read_map(mapped: Callable[[], NDArray[Any]], rows: NDArray[np.int64]) -> NDArray[Any]:
    return mapped()[rows]


def _read_file(
    file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], start: int, rows: NDArray[np.int64]
) -> NDArray[Any]:
    """For scattered rows, reading at a position is several times faster than a map. Windows cannot do it."""
    if not hasattr(os, "pread"):
        return np.memmap(file, dtype, "r", start, shape)[rows]
    size, descriptor = math.prod(shape[1:]) * dtype.itemsize, file.fileno()
    content = bytearray().join(os.pread(descriptor, size, start + row * size) for row in rows.tolist())
    return np.frombuffer(content, dtype).reshape(len(rows), *shape[1:])


def _tensor(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"]))
