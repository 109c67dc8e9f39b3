"""The IDX files of MNIST and Fashion-MNIST, gzipped or not."""

import gzip
import hashlib
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from advms.data.dataset import Data, Split
from advms.errors import AdvmsError

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# Fashion-MNIST shares MNIST's file names, so only its labels tell it apart.
_FASHION_TRAIN_LABELS_SHA256 = "657fbd221bfc9f4198cc14b5619cc33ec57c58dd0e47af4d99d6650759e869a7"
_LARGEST_BYTES = 8 * 2**30


def holds_idx(folder: Path) -> bool:
    return any(folder.glob("*-idx[13]-ubyte*")) or any(folder.glob("*.idx[13]-ubyte*"))


def read_idx(folder: Path, class_names: tuple[str, ...] | None = None) -> Data:
    train, test = _split(folder, "train"), _split(folder, "t10k")
    if hashlib.sha256(train.y.byte().numpy().data).hexdigest() == _FASHION_TRAIN_LABELS_SHA256:
        class_names = FASHION_CLASSES
    return Data(train, test, class_names)


def _split(folder: Path, prefix: str) -> Split:
    images, labels = _find(folder, f"{prefix}-images", 3), _find(folder, f"{prefix}-labels", 1)
    return Split(lambda: _read_array(images, 3)[:, None], _read_array(labels, 1))


def _find(folder: Path, stem: str, axes: int) -> Path:
    # Some unpackers turn the dash before "idx" into a dot.
    names = [f"{stem}{joint}idx{axes}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise AdvmsError(f"{folder} lacks {names[0]} (or {names[1]}).")


def _read_array(path: Path, axes: int) -> NDArray[np.uint8]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + axes}I", file.read(4 + 4 * axes))
            if magic != 0x800 + axes:
                raise ValueError(f"its header does not announce {axes}-dimensional bytes")
            size = math.prod(shape)
            if size > _LARGEST_BYTES:
                raise ValueError(f"it announces {size:,} bytes, and the limit is 8 GiB")
            content = file.read(size + 1)
        if len(content) != size:
            raise ValueError(f"its length is not the {size:,} bytes that its header announces")
    except (OSError, EOFError, zlib.error, struct.error, ValueError) as error:
        raise AdvmsError(f"Cannot read {path} as an IDX file: {error}.") from error
    return np.frombuffer(content, np.uint8).reshape(shape)
