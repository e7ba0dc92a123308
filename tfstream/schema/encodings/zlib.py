"""The encoding `zlib`: the bytes of `raw`, as one zlib stream."""

from __future__ import annotations

from tfstream import limits
from tfstream.errors import CorruptionError
from tfstream.schema.batch import Array
from tfstream.schema.encodings import deflate
from tfstream.schema.encodings.raw import Raw, fixed_bytes
from tfstream.schema.field import Field, Shape, check_value_size


class Zlib(Raw):
    compresses = True

    def pack(self, field: Field, value: Array) -> bytes:
        check_value_size(value.nbytes)
        deflated: bytes = deflate.library().compress(value.tobytes(), 1)
        return deflated

    def unpack(self, field: Field, data: bytes | memoryview, shape: Shape) -> Array:
        limit = limits.INFLATED_BYTES if None in shape else min(fixed_bytes(field, shape), limits.INFLATED_BYTES)
        library = deflate.library()
        inflater = library.decompressobj()
        try:
            inflated = inflater.decompress(data, limit + 1)
        except library.error as error:
            raise CorruptionError(f"not zlib data: {error}") from None
        if len(inflated) > limit:
            raise CorruptionError(f"inflates to more than the limit of {limit} bytes")
        if not inflater.eof:
            raise CorruptionError("its zlib data is cut short")
        return super().unpack(field, inflated, shape)


ENCODING = Zlib()
