"""What the image encodings share. Pillow is imported only when pixels or a header must be read."""

from __future__ import annotations

import importlib
import io
import math
import struct
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tfstream import limits
from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema.arrays import BYTES_LIKE, as_array
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import IMAGES, Encoding, load, options_of
from tfstream.schema.field import Field, Shape, check_shape, fit, is_text

FAILURES = (OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, struct.error)  # that Pillow raises
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


@dataclass
class ImageEncoding(Encoding):
    """An image file format. Its field holds either pixels or, as `bytes`, the file itself."""

    name: str  # also Pillow's name for the format
    signature: bytes  # how every file starts
    channels: dict[str, tuple[int, ...]]  # for each dtype, the channel counts that a field may declare
    save_options: dict[str, Any]  # for Pillow, which also gets the field's options

    compresses = holds_shape = takes_files = True

    def check(self, field: Field) -> None:
        dtype, shape = field.dtype.name, field.shape
        if (dtype, shape) == ("bytes", ()):
            return
        allowed = self.channels.get(dtype, self.channels["uint8"])
        declared = shape[2] if len(shape) == 3 else None
        if dtype not in self.channels or len(shape) not in (2, 3) or declared not in (None, *allowed) or 0 in shape:
            raise SchemaError(
                f"{dtype} of shape {shape} cannot be a {self.name} image. Use {' or '.join(self.channels)} with a "
                f"shape of (height, width) or (height, width, channels), channels in {allowed}; "
                "or 'bytes' for the file itself"
            )

    def pack(self, field: Field, value: Any) -> bytes:
        """Encodes pixels. A value that is a file already has its header checked, and is stored unchanged."""
        if isinstance(value, np.ndarray) and value.dtype == object and not value.ndim:
            value = value.item()
        if isinstance(value, BYTES_LIKE):
            return self._checked_file(field, bytes(value))
        if is_text(field):
            value = as_array(value)
            dtype = "uint16" if value.dtype == np.uint16 else "uint8"
            field = Field(dtype, [None] * (2 if value.ndim == 2 else 3), encoding=self.name, options=field.options)
        return self._encode(field, fit(field, value))

    def unpack(self, field: Field, data: bytes | memoryview, shape: Shape) -> Array:
        """Converts the pixels to the field's channel count. In one channel, an indexed image gives its indexes."""
        image = self._open(field, bytes(data))
        channels = _wanted_channels(field, image)
        axes = (image.height, image.width, -1)[: len(field.shape)]
        try:
            if field.dtype == np.uint16:
                return np.array(image).astype(np.uint16).reshape(axes)
            if channels == 1 and is_indexed(image):
                return np.array(image).reshape(axes)
            if image.mode == "P" and "transparency" in image.info:
                image = image.convert("RGBA")
            pixels = np.array(image if image.mode == _MODES[channels] else image.convert(_MODES[channels]))
        except FAILURES as error:
            raise CorruptionError(f"a damaged {self.name} file: {error}") from None
        return pixels.view(field.dtype).reshape(axes)

    def _checked_file(self, field: Field, data: bytes) -> bytes:
        if is_text(field):
            if field.default is ... or data != field.default.item():
                self._check_signature(data)
            return data
        try:
            image = self._open(field, data)
        except CorruptionError as error:
            raise SchemaError(str(error)) from None
        if _wanted_channels(field, image) == 1 and image.mode == "P":
            # Store the indexes as grey, because TensorFlow would read the brightness of the palette's colours.
            return self._encode(field, self.unpack(field, data, field.shape))
        if channels_of(image) > _wanted_channels(field, image):
            raise SchemaError(f"an image of {channels_of(image)} channels does not fit the field's shape {field.shape}")
        return data

    def _encode(self, field: Field, pixels: Array) -> bytes:
        channels = pixels.shape[2] if pixels.ndim == 3 else 1
        allowed = self.channels["uint8"] if pixels.dtype == np.uint8 else (1,)  # Pillow writes no deep colour
        if channels not in allowed or not pixels.size or pixels.nbytes > limits.INFLATED_BYTES:
            raise SchemaError(
                f"{pixels.dtype.name} of shape {pixels.shape} cannot be a {self.name} image, which has the shape "
                f"(height, width, channels), with channels in {allowed}. Use encoding='zlib'"
            )
        pixels = np.ascontiguousarray(pixels).reshape(*pixels.shape[:2], channels)
        if pixels.dtype == np.float32:
            pixels = pixels.view(np.uint8)
        image = pillow("Image").fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
        file = io.BytesIO()
        try:
            image.save(file, self.name, **self.save_options, **options_of(field))
        except FAILURES as error:
            raise SchemaError(f"cannot make a {self.name} file of shape {pixels.shape}: {error}") from None
        return file.getvalue()

    def _check_signature(self, data: bytes) -> None:
        if not data.startswith(self.signature):
            other = format_of(data)
            raise SchemaError(
                f"not a {self.name} file: " + (f"it is a {other}" if other else f"it starts {data[:8]!r}")
            )

    def _open(self, field: Field, data: bytes) -> Any:
        """Pillow's image, after checking its header against the field. Decodes no pixels."""
        self._check_signature(data)
        opener = getattr(pillow(f"{self.name.title()}ImagePlugin"), f"{self.name.title()}ImageFile")
        try:
            image = opener(io.BytesIO(data))
        except FAILURES as error:
            raise CorruptionError(f"a damaged {self.name} file: {error}") from None
        bits = 16 if self.name == "png" and data[24] == 16 else 8  # bytes 24 and 25: the depth and the colour type
        if (bits == 16) != (field.dtype == np.uint16):
            raise SchemaError(f"an image of {bits} bits does not fit {field.dtype.name}")
        if bits == 16 and (data[25] != 0 or _wanted_channels(field, image) != 1):
            raise SchemaError("Pillow reads 16-bit images of one channel only. Declare Field('bytes', encoding='png')")
        if field.dtype == np.float32 and image.mode != "RGBA":
            raise SchemaError(f"a float32 image is stored as RGBA, not as {image.mode}")
        shape = (image.height, image.width, 1 if field.dtype == np.float32 else _wanted_channels(field, image))
        check_shape(field, shape[: len(field.shape)])
        if math.prod(shape) * field.dtype.itemsize > limits.INFLATED_BYTES:
            raise CorruptionError(f"an image of shape {shape} is over the limit of {limits.INFLATED_BYTES} bytes")
        return image


def format_of(data: bytes) -> str | None:
    """The name of the image encoding whose signature `data` starts with."""
    return next((name for name in IMAGES if data.startswith(cast(ImageEncoding, load(name)).signature)), None)


def pillow(module: str) -> Any:
    try:
        return importlib.import_module(f"PIL.{module}")
    except ImportError:
        raise SchemaError("images need the Pillow package: pip install pillow") from None


def is_indexed(image: Any) -> bool:
    """Whether the pixels are indexes into a colour palette, as in a segmentation mask. Decodes no pixels.

    A palette of greys does not count: it is only a smaller way to store a grey image.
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
    if field.dtype == np.float32:
        return 4
    return 1 if len(field.shape) == 2 else field.shape[2] or channels_of(image)
