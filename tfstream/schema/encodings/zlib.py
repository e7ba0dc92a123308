"""The encoding `zlib`: the bytes of `raw`, as one zlib stream."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tfstream import limits
from tfstream.schema.batch import Array
from tfstream.schema.encodings import deflate
from tfstream.schema.encodings.raw import Raw, as_value, check_size, fixed_bytes
from tfstream.schema.field import Field, Shape, check_value_size
from tfstream.schema.rows import array_bytes

Filler = Callable[[int, bytes | memoryview], None]


class Zlib(Raw):
    compresses = True

    def pack(self, field: Field, value: Array) -> bytes:
        check_value_size(value.nbytes)
        deflated: bytes = deflate.library().compress(array_bytes(value), 1)
        return deflated

    def unpack(self, field: Field, data: bytes | memoryview, shape: Shape) -> Array:
        limit = limits.INFLATED_BYTES if None in shape else fixed_bytes(field, shape)
        inflated = bytearray()
        for piece in deflate.inflate(data, limit):
            inflated += piece
        return as_value(field, inflated, shape)

    def filler(self, field: Field, column: Array) -> Filler:
        """For a fixed shape: a function of a row's number and its data, which unpacks straight into `column`."""
        size = fixed_bytes(field, field.shape)
        target = column.reshape(-1).view(np.uint8).data
        new_inflater = deflate.library().decompressobj
        failure = deflate.library().error

        def fill(row: int, data: bytes | memoryview) -> None:
            end = row * size
            for piece in deflate.inflate(data, size):
                target[end : end + len(piece)] = piece
                end += len(piece)
            check_size(field, end - row * size, field.shape)

        def fill_small(row: int, data: bytes | memoryview) -> None:
            """Fast path: one call inflates the value. It leaves every error to `fill`."""
            inflater = new_inflater()
            try:
                target[row * size : (row + 1) * size] = inflater.decompress(data, size + 1)
            except (failure, ValueError):  # the assignment refuses any other size
                return fill(row, data)
            return None if inflater.eof else fill(row, data)

        return fill_small if size < deflate.INFLATE_BYTES else fill


ENCODING = Zlib()
