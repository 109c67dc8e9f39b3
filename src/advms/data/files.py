"""Inputs without labels, from image and array files."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advms.data.dataset import to_model_space
from advms.data.images import decode_image, is_image_shape
from advms.errors import AdvmsError
from advms.inputs import as_tensor


def read_inputs(path: Path, shape: tuple[int, ...] | None) -> Tensor:
    """A file's inputs as a float batch, in the pool's input shape if that is known."""
    if not path.is_file():
        raise AdvmsError(f"{path} is not a file.")
    if path.suffix.lower() == ".npy":
        return to_model_space(_as_batch(_read_array(path), shape, path))
    if shape and not is_image_shape(shape):
        raise AdvmsError(f"The pool takes inputs of shape {shape}, not images. Give {path} as a .npy array.")
    return image_input(path, str(path), shape)


def image_input(
    source: Path | bytes, name: str, shape: tuple[int, ...] | None, max_pixels: int | None = None
) -> Tensor:
    """An encoded image as a float batch of one."""
    return to_model_space(torch.tensor(decode_image(source, name, shape, max_pixels))[None])


def _read_array(path: Path) -> Tensor:
    try:
        with path.open("rb") as file:
            return as_tensor(np.lib.format.read_array(file), f"contents of {path}")
    except (ValueError, MemoryError) as error:
        raise AdvmsError(f"Cannot read {path} as a NumPy array of numbers: {error}") from error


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
