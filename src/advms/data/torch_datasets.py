"""A PyTorch `Dataset`, read once into a temporary file."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset

from advms.data.arrays import Pair, channels_first
from advms.data.disk import DiskRows
from advms.errors import AdvmsError
from advms.seeds import private_global_generator

_INPUT_KEYS = ("x", "image", "img", "input", "pixel_values")
_LABEL_KEYS = ("y", "label", "labels", "target")


def dataset_pair(dataset: Any) -> Pair:
    """The inputs, on disk, and the labels. Random transforms are drawn once, with a fixed seed."""
    file, labels, first = tempfile.TemporaryFile(), [], None  # noqa: SIM115
    with private_global_generator(0, torch.device("cpu")):
        for row, item in enumerate(_items(dataset)):
            x, y = _unpacked(item, row)
            first = x if first is None else first
            if (x.shape, x.dtype) != (first.shape, first.dtype):
                raise AdvmsError(
                    f"Item {row} of the Dataset is {x.dtype} of shape {x.shape}, but the first is {first.dtype} of "
                    f"shape {first.shape}. Give the Dataset a transform that makes them alike."
                )
            file.write(x.tobytes())
            labels.append(y)
    if first is None:
        raise AdvmsError("The Dataset has no items.")
    return DiskRows.of_file(file, first.dtype, (len(labels), *first.shape)), labels


def class_names_of(dataset: Any) -> Sequence[str] | None:
    """torchvision's data sets list their classes, and a `Subset` keeps its whole in `dataset`."""
    names = getattr(dataset, "classes", None)
    if isinstance(names, list | tuple) and not getattr(dataset, "target_transform", None):
        return list(map(str, names))
    return class_names_of(dataset.dataset) if hasattr(dataset, "dataset") else None


def _items(dataset: Any) -> Iterable[Any]:
    return dataset if isinstance(dataset, IterableDataset) else (dataset[row] for row in range(len(dataset)))


def _unpacked(item: Any, row: int) -> tuple[NDArray[Any], Any]:
    if isinstance(item, Mapping):
        item = [next((item[key] for key in keys if key in item), None) for keys in (_INPUT_KEYS, _LABEL_KEYS)]
    if not isinstance(item, tuple | list) or len(item) < 2 or item[0] is None or item[1] is None:
        raise AdvmsError(f"Item {row} of the Dataset is not a pair (input, label), or a dict with image and label.")
    x, y = item[:2]
    if isinstance(x, Tensor):
        x = (x.float() if x.is_floating_point() else x).numpy(force=True)
    elif hasattr(x, "getbands"):
        from advms.data.images import pixels_of

        try:
            x = pixels_of(x, None)
        except (ValueError, OSError) as error:
            raise AdvmsError(f"Cannot read item {row} of the Dataset as an image: {error}") from error
    x = np.asarray(x)
    if x.dtype.kind not in "buif" or x.ndim == 0:
        raise AdvmsError(f"The input in item {row} of the Dataset is not a tensor, an array or an image.")
    return channels_first(x[None])[0], y.tolist() if hasattr(y, "tolist") else y
