"""Makes and reads zlib streams: with ISA-L, which is several times faster, where it has a build; zlib elsewhere."""

from __future__ import annotations

import functools
import importlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from tfstream import limits
from tfstream.errors import CorruptionError
from tfstream.schema.batch import Array
from tfstream.schema.rows import Buffer

INFLATE_BYTES = limits.MIB  # inflated at a time, so that a large value is not in memory twice
_STEP_BYTES = 256 * limits.KIB  # of zlib data at a time, since the library copies what it has not yet used
_RUN_BYTES = 512
_HEADER = b"\x78\x01"
_LAST_BLOCK = b"\x03\x00"  # an empty one


@functools.cache
def library() -> Any:
    """A module with the interface of `zlib`, for the levels 1 to 3."""
    try:
        return importlib.import_module("isal.isal_zlib")
    except ImportError:
        return zlib


def inflate(data: Buffer, limit: int) -> Iterator[bytes]:
    """What one zlib stream holds, in pieces. Raises `CorruptionError` for damage, and for more than `limit` bytes."""
    limit = min(limit, limits.INFLATED_BYTES)
    inflater = library().decompressobj()
    size = 0
    for start in range(0, len(data), _STEP_BYTES):
        rest = data[start : start + _STEP_BYTES]
        while True:
            try:
                piece = inflater.decompress(rest, min(INFLATE_BYTES, limit + 1))
            except library().error as error:
                raise CorruptionError(f"not zlib data: {error}") from None
            size += len(piece)
            if size > limit:
                raise CorruptionError(f"inflates to more than the limit of {limit} bytes")
            yield piece
            if inflater.eof:
                return
            rest = inflater.unconsumed_tail
            if not rest and len(piece) < INFLATE_BYTES:
                break
    raise CorruptionError("its zlib data is cut short")


def deflate_parts(parts: Iterable[Array]) -> bytes:
    """One zlib stream of these bytes, with Huffman codes of its own for each part. Noise is stored as it is."""
    return b"".join(_deflated(parts))


def _deflated(parts: Iterable[Array]) -> Iterator[bytes]:
    """A generator, so that the parts are freed before the pieces are joined."""
    yield _HEADER
    checksum = 1
    for part in parts:
        checksum = library().adler32(part, checksum)
        deflater = zlib.compressobj(0, wbits=-15) if _is_noise(part) else library().compressobj(2, wbits=-15)
        yield deflater.compress(part.data)
        yield deflater.flush(zlib.Z_SYNC_FLUSH)
    yield _LAST_BLOCK + checksum.to_bytes(4, "big")


def _is_noise(part: Array) -> bool:
    """Whether deflate would save under 2%, judged by 16 runs from all over a long part."""
    if len(part) < 64 * _RUN_BYTES:
        return False
    sample = part[: len(part) // 16 * 16].reshape(16, -1)[:, :_RUN_BYTES].tobytes()
    return len(library().compress(sample, 1)) > 0.98 * len(sample)
