"""From an encoded image to pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from advms.errors import AdvmsError

# Just under the size from which Pillow itself warns.
MOST_PIXELS = 89_000_000

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODES = {1: "L", 3: "RGB"}


class TooManyPixels(AdvmsError):
    """An image is past the limit on its size. It was not decoded."""


def decode_image(
    source: Path | str | bytes, name: str, shape: tuple[int, ...] | None = None, max_pixels: int | None = None
) -> NDArray[np.uint8]:
    """Upright pixels as (channels, height, width), converted and resized to `shape` if one is given."""
    pixels = own_pixels(source, name, shape and shape[1:], max_pixels)
    return with_channels(pixels, shape[0]) if shape else pixels


def own_pixels(
    source: Path | str | bytes, name: str, size: tuple[int, ...] | None, max_pixels: int | None = None
) -> NDArray[np.uint8]:
    """Upright pixels of this height and width, in one channel if the image is grey and otherwise in three."""
    with _opened(source, name, max_pixels) as opened:
        if size and min(opened.size) >= 4 * max(size):
            # JPEG can skip the detail that resizing would lose, which is several times faster.
            opened.draft(None, (2 * max(size),) * 2)
        ImageOps.exif_transpose(opened, in_place=True)
        return pixels_of(opened, size)


def pixels_of(image: Image.Image, size: tuple[int, ...] | None) -> NDArray[np.uint8]:
    image = _opaque_eight_bit(image)
    if image.mode not in _MODES.values():
        image = image.convert(_MODES[_channels(image)])
    if size and image.size != (size[1], size[0]):
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def with_channels(pixels: NDArray[np.uint8], channels: int) -> NDArray[np.uint8]:
    if len(pixels) <= channels:
        return pixels if len(pixels) == channels else pixels.repeat(channels, axis=0)
    return np.asarray(Image.fromarray(pixels.transpose(1, 2, 0)).convert("L"))[None]


def upright_shape(source: Path | str | bytes, name: str) -> tuple[int, int, int]:
    """The shape that `decode_image` would give, mostly from the header alone."""
    with _opened(source, name, None) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (_channels(image), image.width, image.height) if sideways else (_channels(image), *image.size[::-1])


def is_image_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in _MODES


def encode_png(pixels: NDArray[np.uint8]) -> bytes:
    content = io.BytesIO()
    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(content, "PNG")
    return content.getvalue()


@contextmanager
def _opened(source: Path | str | bytes, name: str, max_pixels: int | None) -> Iterator[Image.Image]:
    limit = min(max_pixels or MOST_PIXELS, MOST_PIXELS)
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS) as image:
            if image.width * image.height > limit:
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise TooManyPixels(f"Cannot read {name} as an image: it is past the limit of {limit:,} pixels.") from error
    except UnidentifiedImageError as error:
        raise AdvmsError(f"Cannot read {name} as an image: it is damaged, or not {', '.join(_FORMATS)}.") from error
    except Exception as error:  # A damaged image can raise anything.
        raise AdvmsError(f"Cannot read {name} as an image: {error}") from error


def _channels(image: Image.Image) -> int:
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def _opaque_eight_bit(image: Image.Image) -> Image.Image:
    # Pillow's own conversions would clip deep pixels and expose whatever lies under transparent ones.
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no agreed range. Save it with 8 or 16 bits.")
    if image.has_transparency_data and np.asarray(image.convert("RGBA").getchannel("A")).min() < 255:
        raise ValueError("it has transparent pixels. Flatten it onto the background that the model expects.")
    return image
