"""Inputs without labels, from image, array and table files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from advms.columns.rules import listed
from advms.data.arrays import as_pixels, map_array, npz_array, npz_names, with_flags_kept
from advms.data.dataset import to_model_space
from advms.data.finding import TABLE_SUFFIXES
from advms.data.folders import images_under
from advms.data.images import decode_image, is_image_shape
from advms.errors import AdvmsError
from advms.inputs import as_tensor
from advms.pool import PoolInfo

_TEST_ARRAYS = ("x_test", "test_x", "test_images", "x", "images")


def input_files(path: Path) -> Iterator[Path]:
    """A file itself, or the images at any depth in a folder."""
    if path.is_file():
        return iter([path])
    if not (images := list(images_under(str(path), [])) if path.is_dir() else []):
        raise AdvmsError(f"{path} is not a file, or a folder that holds images.")
    return map(Path, images)


def read_inputs(path: Path, info: PoolInfo, decimal: str | None = None) -> Tensor:
    """A file's inputs as a float batch, in the pool's input shape if that is known."""
    name, shape = path.name.lower(), info.input_shape
    if name.endswith(TABLE_SUFFIXES):
        return _read_table(path, info, decimal)
    if info.table:
        raise AdvmsError(f"The pool takes the rows of a table by column name. Give {path} as a CSV or parquet file.")
    if name.endswith((".npy", ".npz")):
        array = map_array(path) if name.endswith(".npy") else _array_in_npz(path)
        batch = with_flags_kept(_as_batch(as_tensor(array, f"contents of {path}"), shape, path))
        # An npz file is a data set, and is read as `load_data` reads it.
        return to_model_space((as_pixels([batch])[0] if name.endswith(".npz") else batch)[:])
    if shape and not is_image_shape(shape):
        raise AdvmsError(f"The pool takes inputs of shape {shape}, not images. Give {path} as a .npy array.")
    return image_input(path, str(path), shape)


def image_input(
    source: Path | bytes, name: str, shape: tuple[int, ...] | None, max_pixels: int | None = None
) -> Tensor:
    """An encoded image as a float batch of one."""
    return to_model_space(torch.tensor(decode_image(source, name, shape, max_pixels))[None])


def _read_table(path: Path, info: PoolInfo, decimal: str | None) -> Tensor:
    from advms.data.tables import open_sheet, pixel_rows, values_in

    sheet = open_sheet([path], info.table.names if info.table else ["pixel1"], decimal)
    if info.table:
        return info.table.inputs_of(values_in(sheet, info.table))
    pixels = pixel_rows([sheet], [name for name in sheet.names if name.lower().startswith("pixel")])
    if pixels is None:
        raise AdvmsError(f"The pool was not trained on a table, so it cannot match the columns of {path}.")
    return to_model_space(_as_batch(pixels, info.input_shape, path))


def _array_in_npz(path: Path) -> NDArray[Any]:
    names = npz_names(path)
    wanted = names if len(names) == 1 else [name for usual in _TEST_ARRAYS for name in names if name.lower() == usual]
    if not wanted:
        raise AdvmsError(f"{path} holds {listed(names) or 'nothing'}. Expected one array, x_test, test_images or x.")
    return npz_array(path, wanted[0])


def _as_batch(values: Tensor, shape: tuple[int, ...] | None, path: Path) -> Tensor:
    """Accept one input or a batch, and images with their channels first, last or left out."""
    if shape is None:
        return values
    for batch in (values, values[None]):
        layouts = [batch]
        if len(shape) == 3 and batch.ndim in (3, 4):
            layouts.append(batch[:, None] if batch.ndim == 3 else batch.permute(0, 3, 1, 2))
        for layout in layouts:
            if layout.shape[1:] == shape:
                return layout
    raise AdvmsError(f"{path} has shape {tuple(values.shape)}, but the pool takes inputs of shape {shape}.")
