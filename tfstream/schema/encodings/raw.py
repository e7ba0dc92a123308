"""The encoding `raw`: an array's little-endian values, in C order."""

from __future__ import annotations

import math

import numpy as np

from tfstream.errors import SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import Encoding
from tfstream.schema.field import Field, Shape, is_text


class Raw(Encoding):
    def check(self, field: Field) -> None:
        if is_text(field):
            raise SchemaError(
                f"a {field.dtype.name} field takes no encoding {field.encoding!r}. Send a uint8 array to use it"
            )

    def pack(self, field: Field, value: Array) -> bytes:
        return value.tobytes()

    def unpack(self, field: Field, data: bytes | memoryview, shape: Shape) -> Array:
        return as_value(field, data, shape).copy()


def as_value(field: Field, data: bytes | bytearray | memoryview, shape: Shape) -> Array:
    """A view of raw bytes as a value of the field."""
    check_size(field, len(data), shape)
    return np.frombuffer(data, field.dtype).reshape([-1 if n is None else n for n in shape])


def check_size(field: Field, size: int, shape: Shape) -> None:
    """Raises `SchemaError` unless so many raw bytes make a value of this shape."""
    known = fixed_bytes(field, shape)
    fits = known and size % known == 0 if None in shape else size == known
    if not fits:
        raise SchemaError(f"{size} bytes do not make {field.dtype.name} of shape {shape}")


def fixed_bytes(field: Field, shape: Shape) -> int:
    """The size of a value of this shape, with each varying axis counted as 1."""
    return math.prod(n for n in shape if n is not None) * field.dtype.itemsize


ENCODING = Raw()
