"""Arrays as PNG and JPEG files. Pillow is imported only when pixels or their header are needed."""

from __future__ import annotations

import importlib
import io
import math
import struct
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema.arrays import BYTES_LIKE, as_array
from tfstream.schema.batch import Array
from tfstream.schema.field import Field, check_shape, fit, is_text

SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff"}

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
FAILURES = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error)  # that Pillow raises


def pack(field: Field, value: Any) -> bytes:
    """The file for an array. A value that is a file already is checked by its header, and kept as it is."""
    if isinstance(value, np.ndarray) and value.dtype == object and not value.ndim:
        value = value.item()
    if isinstance(value, BYTES_LIKE):
        data = bytes(value)
        if is_text(field):
            if field.default is ... or data != field.default.item():
                _check_signature(field, data)
            return data
        try:
            image = _open(field, data)
        except CorruptionError as error:
            raise SchemaError(str(error)) from None
        if _wanted_channels(field, image) == 1 and image.mode == "P":
            # Stored as grey, because TensorFlow would read the brightness of the palette's colours.
            return _encode(field, unpack(field, data))
        if channels_of(image) > _wanted_channels(field, image):
            raise SchemaError(f"an image of {channels_of(image)} channels does not fit the field's shape {field.shape}")
        return data
    if is_text(field):
        value = as_array(value)
        dtype = "uint16" if value.dtype == np.uint16 else "uint8"
        field = Field(dtype, [None] * (2 if value.ndim == 2 else 3), encoding=field.encoding)
    return _encode(field, fit(field, value))


def unpack(field: Field, data: bytes) -> Array:
    """The pixels, converted to the field's number of channels. With one, a palette's colours give their indexes."""
    image = _open(field, data)
    channels = _wanted_channels(field, image)
    shape = (image.height, image.width, -1)[: len(field.shape)]
    try:
        if field.dtype == np.uint16:
            return np.array(image).astype(np.uint16).reshape(shape)
        if channels == 1 and is_indexed(image):
            return np.array(image).reshape(shape)
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        pixels = np.array(image if image.mode == _MODES[channels] else image.convert(_MODES[channels]))
    except FAILURES as error:
        raise CorruptionError(f"a damaged {field.encoding} file: {error}") from None
    return pixels.view(field.dtype).reshape(shape)


def _is_float(field: Field) -> bool:
    """A float32 image has one channel, and its four bytes are stored as RGBA."""
    return bool(field.dtype == np.float32)


def pillow(module: str) -> Any:
    try:
        return importlib.import_module(f"PIL.{module}")
    except ImportError:
        raise SchemaError("images need the Pillow package: pip install pillow") from None


def _encode(field: Field, pixels: Array) -> bytes:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    allowed = (1,) if field.dtype != np.uint8 else (1, 3) if field.encoding == "jpeg" else (1, 2, 3, 4)
    if channels not in allowed or not pixels.size or pixels.nbytes > limits.INFLATED_BYTES:
        raise SchemaError(
            f"{field.dtype.name} of shape {pixels.shape} cannot be a {field.encoding} image, which has the shape "
            f"(height, width, channels), with channels in {allowed}. Use encoding='zlib'"
        )
    pixels = np.ascontiguousarray(pixels).reshape(*pixels.shape[:2], channels)
    pixels = pixels.view(np.uint8) if _is_float(field) else pixels
    image, file = pillow("Image").fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
    try:
        image.save(file, field.encoding, **({"quality": 95} if field.encoding == "jpeg" else {"compress_level": 3}))
    except FAILURES as error:
        raise SchemaError(f"cannot make a {field.encoding} file of shape {pixels.shape}: {error}") from None
    return file.getvalue()


def _check_signature(field: Field, data: bytes) -> None:
    if not data.startswith(SIGNATURES[str(field.encoding)]):
        other = next((name for name, start in SIGNATURES.items() if data.startswith(start)), None)
        raise SchemaError(
            f"not a {field.encoding} file: " + (f"it is a {other}" if other else f"it starts {data[:8]!r}")
        )


def _open(field: Field, data: bytes) -> Any:
    """The image, once its header fits the field. No pixel has been decoded."""
    _check_signature(field, data)
    name = str(field.encoding).title()
    opener = getattr(pillow(f"{name}ImagePlugin"), f"{name}ImageFile")
    try:
        image = opener(io.BytesIO(data))
    except FAILURES as error:
        raise CorruptionError(f"a damaged {field.encoding} file: {error}") from None
    bits = 16 if field.encoding == "png" and data[24] == 16 else 8
    if (bits == 16) != (field.dtype == np.uint16):
        raise SchemaError(f"an image of {bits} bits does not fit {field.dtype.name}")
    if bits == 16 and (data[25] != 0 or _wanted_channels(field, image) != 1):
        raise SchemaError("Pillow reads 16-bit images of one channel only. Declare Field('bytes', encoding='png')")
    if _is_float(field) and image.mode != "RGBA":
        raise SchemaError(f"a float32 image is stored as RGBA, not as {image.mode}")
    shape = (image.height, image.width, 1 if _is_float(field) else _wanted_channels(field, image))
    check_shape(field, shape[: len(field.shape)])
    if math.prod(shape) * field.dtype.itemsize > limits.INFLATED_BYTES:
        raise CorruptionError(f"an image of shape {shape} is over the limit of {limits.INFLATED_BYTES} bytes")
    return image


def is_indexed(image: Any) -> bool:
    """Whether the pixels are numbers in a palette of colours, as the classes of a mask are.

    A palette with nothing but greys is only a smaller way to store a grey image. No pixel is decoded.
    """
    if image.mode != "P" or image.palette is None:
        return False
    layout, data = image.palette.getdata()
    entries = np.frombuffer(data, np.uint8)
    if layout == "RGB;L":  # all the reds, then the greens, then the blues
        colours = entries.reshape(3, -1).T
    else:
        colours = entries[: len(entries) - len(entries) % len(layout)].reshape(-1, len(layout))[:, :3]
    return bool((colours != colours[:, :1]).any())


def channels_of(image: Any) -> int:
    if image.mode in ("P", "PA"):
        return 4 if "transparency" in image.info or image.mode == "PA" else 3
    return 3 if image.mode == "CMYK" else len(image.getbands())


def _wanted_channels(field: Field, image: Any) -> int:
    if _is_float(field):
        return 4
    return 1 if len(field.shape) == 2 else field.shape[2] or channels_of(image)
