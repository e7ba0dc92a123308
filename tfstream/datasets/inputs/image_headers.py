"""What the header of an image file says, as far as it decides how the image is stored."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from tfstream.schema.encodings import images

_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm")
_ORIENTATION = 0x0112  # the EXIF tag


class ImageHeader(NamedTuple):
    height: int
    width: int
    channels: int
    dtype: str
    format: str
    mode: str  # Pillow's
    has_16_bits: bool  # for each channel of the file; Pillow keeps them only for grey
    indexed: bool  # whether its pixels are numbers in a palette of colours, as the classes of a mask are
    transparent: bool
    turned: bool  # whether its EXIF data asks for a rotation or a flip
    animated: bool  # whether it has more than one frame
    narrowed: bool  # whether it holds float64, which Pillow reads as float32
    maximum: int | None  # that a PPM or PGM file states, if Pillow stretches its values to the full range


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not os.path.basename(name).startswith(".")


def header_of(image: Any) -> ImageHeader:
    """`image` is opened by Pillow, and not yet loaded."""
    turn = orientation(image)
    width, height = image.size if turn < 5 else image.size[::-1]
    dtype = "float32" if image.mode == "F" else "uint16" if image.mode.startswith("I") else "uint8"
    format = "jpeg" if image.format == "MPO" else image.format.lower()  # an MPO is a JPEG with more views after it
    stored = image.tile[0][3] if image.tile else None  # the decoder's arguments: the file's own mode comes first
    maximum = stored[-1] if format == "ppm" and isinstance(stored, tuple) and dtype != "float32" else None
    maximum = maximum if isinstance(maximum, int) and image.tile[0][0] != "raw" else None
    return ImageHeader(
        height=height,
        width=width,
        channels=images.channels_of(image),
        dtype=dtype,
        format=format,
        mode=image.mode,
        has_16_bits=dtype == "uint16" or (format != "bmp" and ";16" in str(stored)) or (maximum or 0) > 255,
        indexed=format != "gif" and images.is_indexed(image),
        transparent="transparency" in image.info or image.mode in ("LA", "PA", "RGBA"),
        turned=turn != 1,
        animated=format != "jpeg" and getattr(image, "is_animated", False),
        narrowed=";64" in str(stored),
        maximum=None if maximum in (255, 65535) else maximum,
    )


def orientation(image: Any) -> int:
    """How the camera was held, as EXIF numbers it. 1 is upright, and from 5 on the sides are swapped."""
    found = image.getexif().get(_ORIENTATION, 1) if "exif" in image.info else 1
    return int(found) if found in range(1, 9) else 1
