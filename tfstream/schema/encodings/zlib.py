"""The encoding `zlib`: the bytes of `raw`, as one zlib stream."""

from __future__ import annotations

from tfstream import limits
from tfstream.errors import CorruptionError
from tfstream.schema.batch import Array
from tfstream.schema.encodings import deflate
from tfstream.schema.encodings.raw import Raw, as_value, fixed_bytes
from tfstream.schema.field import Field, Shape, check_value_size
from tfstream.schema.rows import array_bytes

_STEP_BYTES = 64 * limits.KIB  # of zlib data at a time, so that a large value is not in memory twice


class Zlib(Raw):
    compresses = True

    def pack(self, field: Field, value: Array) -> bytes:
        check_value_size(value.nbytes)
        deflated: bytes = deflate.library().compress(array_bytes(value), 1)
        return deflated

    def unpack(self, field: Field, data: bytes | memoryview, shape: Shape) -> Array:
        limit = limits.INFLATED_BYTES if None in shape else min(fixed_bytes(field, shape), limits.INFLATED_BYTES)
        library = deflate.library()
        inflater = library.decompressobj()
        inflated = bytearray()
        try:
            for start in range(0, len(data), _STEP_BYTES):
                inflated += inflater.decompress(data[start : start + _STEP_BYTES], limit + 1 - len(inflated))
                if len(inflated) > limit or inflater.eof:
                    break
        except library.error as error:
            raise CorruptionError(f"not zlib data: {error}") from None
        if len(inflated) > limit:
            raise CorruptionError(f"inflates to more than the limit of {limit} bytes")
        if not inflater.eof:
            raise CorruptionError("its zlib data is cut short")
        return as_value(field, inflated, shape)


ENCODING = Zlib()
