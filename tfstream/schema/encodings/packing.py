"""Values that are stored as one string of bytes. Writers pack them, so the daemon never needs to."""

from __future__ import annotations

import math

import numpy as np

from tfstream import limits
from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.encodings import deflate, images
from tfstream.schema.field import IMAGES, Field, Shape


def is_packed(field: Field) -> bool:
    """Whether the stored bytes are something other than the values themselves."""
    return field.encoding not in (None, "raw")


def pack(field: Field, value: Array) -> bytes:
    """The bytes that stand for `value`, which fits `field`. Images are packed by `images.pack`."""
    if not is_packed(field):
        return value.tobytes()
    if value.nbytes > limits.INFLATED_BYTES:
        raise SchemaError(f"{value.nbytes} bytes are over the limit of {limits.INFLATED_BYTES} for one value")
    if field.encoding == "tensor":
        from tfstream.schema.encodings import tensors

        return tensors.pack(field, value)
    deflated: bytes = deflate.library().compress(value.tobytes(), 1)
    return deflated


def unpack(field: Field, data: bytes | memoryview, shape: Shape) -> Array:
    """A writable array from stored bytes. `shape` is the field's, or the one stored beside the value."""
    if field.encoding == "tensor":
        from tfstream.schema.encodings import tensors

        return tensors.unpack(field, bytes(data))
    if field.encoding in IMAGES:
        return images.unpack(field, bytes(data))
    known = math.prod(n for n in shape if n is not None) * field.dtype.itemsize
    if is_packed(field):
        data = _inflate(data, limits.INFLATED_BYTES if None in shape else min(known, limits.INFLATED_BYTES))
    fits = known and len(data) % known == 0 if None in shape else len(data) == known
    if not fits:
        raise SchemaError(f"{len(data)} bytes do not make {field.dtype.name} of shape {shape}")
    return np.frombuffer(data, field.dtype).reshape([-1 if n is None else n for n in shape]).copy()


def _inflate(data: bytes | memoryview, limit: int) -> bytes:
    zlib = deflate.library()
    inflater = zlib.decompressobj()
    try:
        result: bytes = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise CorruptionError(f"not zlib data: {error}") from None
    if len(result) > limit:
        raise CorruptionError(f"inflates to more than the limit of {limit} bytes")
    if not inflater.eof:
        raise CorruptionError("its zlib data is cut short")
    return result
