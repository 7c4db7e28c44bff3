"""Decodes an image the same way for checking, training and prediction."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .arrays import Array
from .files import FormatError

# What resampling adds to the ends of a scale, and the least peak that an image of 0 to 255 has.
_OVERSHOOT, _DARKEST = 0.02, 16


def decode_image(content: bytes, at_least: int) -> Image.Image:
    """Decode an image as upright RGB. A large JPEG is reduced, to no side below `at_least`."""
    try:
        opened = Image.open(io.BytesIO(content))
        opened.draft(None, (at_least, at_least))
        opened.load()
        return _as_rgb(ImageOps.exif_transpose(opened) or opened)
    except UnidentifiedImageError:
        raise FormatError("not an image in a format that Pillow reads") from None
    except Exception as error:
        # Pillow's decoders raise many kinds of error for a damaged file.
        raise FormatError(str(error) or type(error).__name__) from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip 16-bit grey to white, and floats to black.
        image = Image.fromarray(_as_bytes(np.asarray(image)).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_bytes(pixels: Array) -> Array:
    """Scale deep pixels to 8 bits. Raise if the image alone does not show their range."""
    low, high = pixels.min().item(), pixels.max().item()
    if pixels.dtype.kind != "f":
        if low >= 0 and (not high or 255 < high < 2**16):
            return pixels >> 8
    elif -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        return np.asarray(np.rint(pixels * 255))
    elif low >= -255 * _OVERSHOOT and _DARKEST <= high <= 255 * (1 + _OVERSHOOT):
        return pixels
    raise FormatError(
        f"its values range from {low:g} to {high:g}, which fits no known scale: 0 to 1 or to 255 "
        "for floats, and 0 to 65,535 for whole numbers. Save it with 8 bits"
    )
