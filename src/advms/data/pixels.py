"""A data set's images at one shape, decoded once and kept in the cache."""

import hashlib
import os
from collections.abc import Callable, Iterable
from typing import IO

import numpy as np

from advms.data.decoding import ColourFound, Named, Shape, choose_shape, parse_size, write_images
from advms.data.disk import DiskRows, cached_pixels, write_pixel_header
from advms.data.images import is_image_shape
from advms.data.request import Request
from advms.errors import AdvmsError
from advms.version import __version__


def decoded(
    place: object,
    files: list[str],
    count: int,
    images: Callable[[], Iterable[Named]],
    sample: Callable[[], Iterable[Named]],
    request: Request,
) -> DiskRows:
    """The pixels of `count` images, which lie in `files`. `sample` gives a few to choose a shape by."""
    size = None if request.size is None else parse_size(request.size)
    taken = request.pool.input_shape if request.pool else None
    if taken and not (is_image_shape(taken) and size in (None, taken[1:])):
        raise AdvmsError(f"The pool takes inputs of shape {taken}, which these images cannot be given.")

    def write_as(file: IO[bytes], shape: Shape) -> None:
        file.seek(0)
        write_pixel_header(file, (count, *shape))
        write_images(file, images(), count, shape, keep_colour=not taken)

    def write(file: IO[bytes]) -> None:
        shape = (taken[0], taken[1], taken[2]) if taken else choose_shape(sample(), size)
        try:
            write_as(file, shape)
        except ColourFound:
            write_as(file, (3, shape[1], shape[2]))

    return cached_pixels((place, taken, size), (__version__, _stamps(files)), write)


def _stamps(files: list[str]) -> str:
    """Whatever changes with a file. Copying can keep its modification time, but not its change time."""
    try:
        stamps = np.array([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)], np.int64)
    except OSError as error:
        raise AdvmsError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return hashlib.sha256(os.fsencode("\0".join(files)) + stamps.tobytes()).hexdigest()
