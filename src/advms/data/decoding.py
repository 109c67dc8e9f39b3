"""Many images as one array. Worker processes import this, so it must not import torch."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import IO

import numpy as np
from numpy.typing import NDArray

from advms.data.images import own_pixels, upright_shape, with_channels
from advms.errors import AdvmsError
from advms.progress import progress_bar

# A path or an encoded image, and what to call it.
Named = tuple[str | bytes, str]
Shape = tuple[int, int, int]

SAMPLED_IMAGES = 100
_LARGEST_KEPT_SIDE = 256
_RESIZED_SIDE = 64
_LARGEST_SIDE = 4096
_JOB_IMAGES, _JOB_BYTES = 256, 2**23
# Starting workers takes about as long as decoding this many small images.
_FEWEST_IMAGES_FOR_WORKERS = 2000
_FAULTS_SHOWN = 5


class ColourFound(Exception):
    """The images were taken to be grey, and one is not."""


def parse_size(size: int | str | Sequence[int]) -> tuple[int, int]:
    """Height and width, from 64, "48x64" or (48, 64)."""
    parts = size.lower().split("x") if isinstance(size, str) else size if isinstance(size, Sequence) else [size]
    sides = [int(side) if str(side).strip().isdecimal() else 0 for side in parts]
    if len(sides) not in (1, 2) or not all(1 <= side <= _LARGEST_SIDE for side in sides):
        raise AdvmsError(f"size is one side or HEIGHTxWIDTH, from 1 to {_LARGEST_SIDE} pixels, not {size!r}.")
    return sides[0], sides[-1]


def choose_shape(sample: Iterable[Named], size: tuple[int, int] | None) -> Shape:
    """Keep the usual size of small images, and bring large or varied photos down to one that trains quickly."""
    shapes = []
    for source, name in sample:
        try:
            shapes.append(upright_shape(source, name))
        except AdvmsError:  # Decoding reports it, together with any others.
            continue
    channels, heights, widths = zip(*shapes or [(3, _RESIZED_SIDE, _RESIZED_SIDE)], strict=True)
    height, width = statistics.median_low(heights), statistics.median_low(widths)
    alike = sum(shape[1:] == (height, width) for shape in shapes) >= 0.9 * len(shapes)
    longest = max(height, width)
    factor = 1 if alike and longest <= _LARGEST_KEPT_SIDE else min(1, _RESIZED_SIDE / longest)
    return max(channels), *(size or (max(1, round(height * factor)), max(1, round(width * factor))))


def write_images(file: IO[bytes], images: Iterable[Named], count: int, shape: Shape, keep_colour: bool) -> None:
    """Append each image's pixels to the file, in order."""
    from joblib import Parallel, delayed

    workers = -1 if count * max(1, shape[1] * shape[2] / 32**2) >= _FEWEST_IMAGES_FOR_WORKERS else 1
    size = max(1, min(_JOB_IMAGES, _JOB_BYTES // int(np.prod(shape)), count // 16))
    jobs = (delayed(_decode)(batch, shape, keep_colour) for batch in _batches(images, size))
    faults: list[str] = []
    with progress_bar("Reading images", count, None) as advance:
        for pixels, own_faults in Parallel(workers, return_as="generator", batch_size=1)(jobs):
            file.write(pixels.data)
            faults += own_faults
            advance(len(pixels))
    if faults:
        more = f" {len(faults):,} images cannot be read in all." * (len(faults) > _FAULTS_SHOWN)
        raise AdvmsError(" ".join(fault.rstrip(".") + "." for fault in faults[:_FAULTS_SHOWN]) + more)


def _decode(images: list[Named], shape: Shape, keep_colour: bool) -> tuple[NDArray[np.uint8], list[str]]:
    decoded, faults = np.zeros((len(images), *shape), np.uint8), []
    for row, (source, name) in enumerate(images):
        try:
            pixels = own_pixels(source, name, shape[1:])
        except AdvmsError as error:
            faults.append(str(error))
            continue
        if keep_colour and len(pixels) > shape[0]:
            raise ColourFound
        decoded[row] = with_channels(pixels, shape[0])
    return decoded, faults


def _batches(images: Iterable[Named], size: int) -> Iterator[list[Named]]:
    remaining = iter(images)
    while batch := list(islice(remaining, size)):
        yield batch
