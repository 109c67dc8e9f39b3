"""From an encoded image to pixels."""

import io
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from advms.errors import AdvmsError

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODES = {1: "L", 3: "RGB"}


def decode_image(source: Path | bytes, name: str, shape: tuple[int, ...] | None = None) -> NDArray[np.uint8]:
    """Upright pixels as (channels, height, width), converted and resized to `shape` if one is given."""
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS)
        with opened:
            ImageOps.exif_transpose(opened, in_place=True)
            image = _opaque_eight_bit(opened)
            channels = shape[0] if shape else 1 if Image.getmodebase(image.mode) == "L" else 3
            image = image.convert(_MODES[channels])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise AdvmsError(f"Cannot read {name} as an image: {error}") from error
    if shape and image.size != (shape[2], shape[1]):
        image = image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def is_image_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in _MODES


def encode_png(pixels: NDArray[np.uint8]) -> bytes:
    content = io.BytesIO()
    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(content, "PNG")
    return content.getvalue()


def _opaque_eight_bit(image: Image.Image) -> Image.Image:
    # Pillow's own conversions would clip deep pixels and expose whatever lies under transparent ones.
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no agreed range. Save it with 8 or 16 bits.")
    if image.has_transparency_data and np.asarray(image.convert("RGBA").getchannel("A")).min() < 255:
        raise ValueError("it has transparent pixels. Flatten it onto the background that the model expects.")
    return image
