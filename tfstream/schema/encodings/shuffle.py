"""The encoding `shuffle`: lossless, for arrays whose neighbours are close, such as physical fields and depth images.

The values are read as unsigned words, and each is replaced by its difference from the one before it in its channel.
0x80 is added in every byte, so that a small negative difference does not borrow from the high bytes. Then come all the
first bytes, all the second bytes, and so on, as one zlib stream. docs/schema.md has the exact form.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tfstream import limits
from tfstream.schema.batch import Array
from tfstream.schema.encodings import deflate
from tfstream.schema.encodings.raw import check_size, fixed_bytes
from tfstream.schema.encodings.zlib import Filler, Zlib
from tfstream.schema.field import Field, Shape, check_value_size

_MOST_CHANNELS = 8
_BLOCK_BYTES = 256 * limits.KIB  # of values at a time, which stays inside the processor's cache
_PART_BYTES = limits.MIB  # of a plane at a time, each judged by itself to be noise or not
_SHORT_PLANE = 512  # shorter ones share their Huffman codes


class Point(NamedTuple):
    """The values at one place of a field's grid, as `words` integers of `word_bytes` each. Each byte has a plane."""

    words: int
    word_bytes: int

    @classmethod
    def of(cls, field: Field) -> Point:
        """A short last axis of fixed size holds channels, unless it is the only axis."""
        last = field.shape[-1] if len(field.shape) > 1 else None
        channels = last if last and last <= _MOST_CHANNELS else 1
        word_bytes = min(field.dtype.itemsize, 8)
        return cls(channels * field.dtype.itemsize // word_bytes, word_bytes)

    @property
    def planes(self) -> int:
        return self.words * self.word_bytes

    @property
    def bias(self) -> Any:
        """The word that is added to each difference."""
        return np.frombuffer(b"\x80" * self.word_bytes, f"u{self.word_bytes}")[0]


class Shuffle(Zlib):
    def pack(self, field: Field, value: Array) -> bytes:
        check_value_size(value.nbytes)
        return deflate.deflate_parts(_parts(Point.of(field), value))

    def unpack(self, field: Field, data: bytes | memoryview, shape: Shape) -> Array:
        size = fixed_bytes(field, shape)
        pieces: Iterable[bytes]
        # Deflate shrinks by 1032 at most, so a stored shape cannot make a few bytes allocate much.
        if None in shape or size > min(1032 * len(data), limits.INFLATED_BYTES):
            pieces = list(deflate.inflate(data, limits.INFLATED_BYTES))
            size = sum(map(len, pieces))
            check_size(field, size, shape)
        else:
            pieces = deflate.inflate(data, size)
        value = np.empty(size, np.uint8)
        _restore(field, shape, pieces, value)
        return value.view(field.dtype).reshape([-1 if n is None else n for n in shape])

    def filler(self, field: Field, column: Array) -> Filler:
        size = fixed_bytes(field, field.shape)
        rows = column.reshape(-1).view(np.uint8).reshape(len(column), size)
        return lambda row, data: _restore(field, field.shape, deflate.inflate(data, size), rows[row])


def _parts(point: Point, value: Array) -> Iterable[Array]:
    """The planes of a value, in parts."""
    bias = point.bias
    words = np.ascontiguousarray(value).reshape(-1).view(bias.dtype)
    planes = np.empty((point.planes, len(words) // point.words), np.uint8)
    step = _BLOCK_BYTES // point.planes * point.words
    for start in range(0, len(words), step):
        block = words[start : start + step] + bias
        first = max(start, point.words)  # the first point has none before it
        block[first - start :] -= words[first - point.words : start + len(block) - point.words]
        planes[:, start // point.words : (start + step) // point.words] = (
            block.view(np.uint8).reshape(-1, len(planes)).T
        )
    for plane in planes if planes.shape[1] >= _SHORT_PLANE else [planes.reshape(-1)]:
        yield from (plane[start : start + _PART_BYTES] for start in range(0, len(plane), _PART_BYTES))


def _restore(field: Field, shape: Shape, pieces: Iterable[bytes], out: Array) -> None:
    """Writes the value whose planes are `pieces` into the bytes `out`, which they must not exceed."""
    point = Point.of(field)
    planes = out.reshape(-1, point.planes).T
    size = 0
    for piece in pieces:
        rest = np.frombuffer(piece, np.uint8)
        while len(rest):
            plane, start = divmod(size, planes.shape[1])
            target = planes[plane, start : start + len(rest)]
            target[:] = rest[: len(target)]
            rest = rest[len(target) :]
            size += len(target)
    check_size(field, size, shape)
    bias = point.bias
    words = out.view(bias.dtype).reshape(-1, point.words)
    step = _BLOCK_BYTES // point.planes
    for start in range(0, len(words), step):
        differences = words[start : start + step] - bias
        if start:
            differences[0] += words[start - 1]
        np.add.accumulate(differences, axis=0, dtype=bias.dtype, out=words[start : start + step])


ENCODING = Shuffle()
