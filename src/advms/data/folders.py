"""Images in one folder per class."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from pathlib import Path

import numpy as np
from torch import Tensor

from advms.columns.rules import listed
from advms.data.dataset import Data
from advms.data.partition import Keys, Labels, Partition, keys_of
from advms.data.request import Request
from advms.errors import AdvmsError

# The second line cannot be read. They count as images so that they are reported, and not passed over.
_IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".nef", ".arw"),
)
_SYSTEM_NAMES = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def holds_classes(folder: Path, least: int = 2) -> bool:
    """Whether this many folders in it hold images."""
    return len(list(islice(filter(_holds_images, _subfolders(folder)), least))) == least


def split_folders(folder: Path) -> tuple[Path, Path | None] | None:
    """The training and test folders, if there are such. A class that is called "train" holds no classes."""

    def named(words: set[str], classes: int) -> list[Path]:
        inside = [inner for inner in _subfolders(folder) if words & set(re.split(r"[\W_]+", inner.name.lower()))]
        return [inner for inner in inside if holds_classes(inner, classes)]

    train = named({"train", "training"}, 2)
    classes = 1 if train else 2
    test = named({"test", "testing"}, classes) or named({"val", "valid", "validation"}, classes)
    if len(train) > 1 or len(test) > 1:
        raise AdvmsError(f"{folder} holds several training or test folders. Give one, and the other as test.")
    if train:
        return train[0], next(iter(test), None)
    return (test[0], None) if test else None


def read_folders(train: Path, test: Path | None, request: Request) -> Data:
    from advms.data.decoding import SAMPLED_IMAGES, Named
    from advms.data.pixels import decoded

    request.allow("size")
    train, test, request = request.sources(train, test)
    first, second = _Listing.of(train), _Listing.of(test) if test else None
    partition = Partition.of(first.labels, second.labels if second else None, first.keys, request)
    files, strays = (
        (first.files + second.files, first.strays + second.strays) if second else (first.files, first.strays)
    )
    if request.pool:
        files = [files[row] for row in partition.test.tolist()]

    def sample() -> Iterator[Named]:
        return ((file, file) for file in first.files[:: max(1, len(first.files) // SAMPLED_IMAGES)])

    place = (train.resolve(), test and test.resolve(), bool(request.pool))
    pixels = decoded(place, files, len(files), lambda: zip(files, files, strict=True), sample, request)

    def inputs(rows: Tensor) -> object:
        return pixels if request.pool else pixels.chosen(rows)

    channels, height, width = pixels.row_shape
    notes = [
        f"Images are read in {'grey' if channels == 1 else 'colour'}, at a height of {height} and a width of {width}.",
        f"Passed over, as no images of a class: {listed(strays)}." * bool(strays),
    ]
    return partition.data(inputs, request, notes, (second or first).files.__getitem__)


def images_under(folder: str, strays: list[str], above: tuple[str, ...] = ()) -> Iterator[str]:
    """The images at any depth, in order of their names. Other files are added to `strays`."""
    real = os.path.realpath(folder)
    if real in above:
        raise AdvmsError(f"{folder} is a link to a folder that holds it.")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from images_under(entry.path, strays, (*above, real))
        elif entry.name.lower().endswith(_IMAGE_SUFFIXES):
            yield entry.path
        else:
            strays.append(entry.path)


@dataclass(frozen=True)
class _Listing:
    root: str
    files: list[str]
    labels: Labels
    strays: list[str]

    @classmethod
    def of(cls, folder: Path) -> "_Listing":
        root, strays, classes = str(folder.absolute()), list[str](), {}
        for entry in _entries(root):
            if entry.is_dir() and (images := list(images_under(entry.path, strays))):
                classes[entry.name] = images
            else:
                strays.append(entry.path)
        if not classes:
            raise AdvmsError(f"{folder} holds no folders of images. Put each class in a folder of its own.")
        _require_classes(folder, list(classes))
        numbers = np.repeat(np.arange(len(classes)), [len(images) for images in classes.values()])
        files = [file for images in classes.values() for file in images]
        strays = [os.path.relpath(stray, root) for stray in strays]
        return cls(root, files, Labels.in_order(numbers, list(classes)), strays)

    def keys(self) -> Keys:
        return keys_of(os.fsencode(file[len(self.root) :].replace(os.sep, "/")) for file in self.files)


def _require_classes(folder: Path, names: list[str]) -> None:
    """Folders that all hold the same folders, and no images, are more likely data sets than classes."""
    if any(_has_own_images(folder / name) for name in names):
        return
    inside = [{inner.name for inner in _subfolders(folder / name) if _holds_images(inner)} for name in names]
    if len(shared := set.intersection(*inside)) > 1:
        raise AdvmsError(
            f"{folder} holds several data sets or splits, as each of {listed(names)} holds {listed(sorted(shared))}. "
            "Give one of them, or name them train and test."
        )


def _holds_images(folder: Path) -> bool:
    return _has_own_images(folder) or any(images_under(str(folder), []))


def _has_own_images(folder: Path) -> bool:
    """This stops at the first image, where a sorted listing would read the whole folder."""
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entry.name.lower().endswith(_IMAGE_SUFFIXES) and entry.name[0] != "." for entry in entries)
    return False


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [entry for entry in entries if entry.name[0] != "." and entry.name not in _SYSTEM_NAMES]
    except OSError as error:
        raise AdvmsError(f"Cannot read {folder}: {error.strerror}.") from error
    return sorted(shown, key=attrgetter("name"))
