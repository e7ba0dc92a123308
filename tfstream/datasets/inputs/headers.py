"""What the header of an image file says, as far as it decides how the image is stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from tfstream.schema.encodings import images

_ORIENTATION = 0x0112


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    dtype: str
    format: str
    mode: str  # Pillow's
    deep: bool  # whether the file has 16 bits a channel, which Pillow keeps only for grey
    indexed: bool  # whether its pixels are numbers in a palette of colours, as the classes of a mask are
    transparent: bool
    turned: bool
    frames: bool  # whether it has more than one
    narrowed: bool  # whether it holds float64, which Pillow reads as float32
    maximum: int | None  # that a PPM or PGM file states, if Pillow stretches its values to the full range


def header_of(image: Any) -> Header:
    turn = orientation(image)
    width, height = image.size if turn < 5 else image.size[::-1]
    dtype = "float32" if image.mode == "F" else "uint16" if image.mode.startswith("I") else "uint8"
    format = "jpeg" if image.format == "MPO" else image.format.lower()  # an MPO is a JPEG with more views after it
    stored = image.tile[0][3] if image.tile else None  # the decoder's arguments: the file's own mode comes first
    maximum = stored[-1] if format == "ppm" and isinstance(stored, tuple) and dtype != "float32" else None
    maximum = maximum if isinstance(maximum, int) and image.tile[0][0] != "raw" else None
    return Header(
        height=height,
        width=width,
        channels=images.channels_of(image),
        dtype=dtype,
        format=format,
        mode=image.mode,
        deep=dtype == "uint16" or (format != "bmp" and ";16" in str(stored)) or (maximum or 0) > 255,
        indexed=format != "gif" and images.is_indexed(image),
        transparent="transparency" in image.info or image.mode in ("LA", "PA", "RGBA"),
        turned=turn != 1,
        frames=format != "jpeg" and getattr(image, "is_animated", False),
        narrowed=";64" in str(stored),
        maximum=None if maximum in (255, 65535) else maximum,
    )


def orientation(image: Any) -> int:
    """How the camera was held, as EXIF numbers it. 1 is upright, and from 5 on the sides are swapped."""
    found = image.getexif().get(_ORIENTATION, 1) if "exif" in image.info else 1
    return int(found) if found in range(1, 9) else 1
