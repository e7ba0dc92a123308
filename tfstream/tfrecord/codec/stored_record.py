"""One record that stays in its file, and is checked, projected and served a piece at a time, in constant memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
from crc32c import crc32c

from tfstream import limits
from tfstream.schema.batch import Array
from tfstream.tfrecord.codec import example_bytes, framing, varint
from tfstream.tfrecord.codec.example_bytes import FIRST
from tfstream.tfrecord.codec.framing import FOOT, HEAD, OVERHEAD, BadRecord, Records

PIECE_BYTES = 4 * limits.MIB
"""A larger record is worth reading in pieces."""

_WINDOW_BYTES = 16 * limits.KIB  # read at once while looking for keys
_OPENING_BYTES = limits.KEY_BYTES + 64  # enough for a map entry up to the end of its key

Extent = tuple[int, int]
"""A position in a stored record, and a size."""


@dataclass(frozen=True)
class Outline:
    """A framed record that consists of `head`, some extents of a stored record, and `foot`."""

    head: bytes
    extents: list[Extent]
    foot: bytes

    @property
    def size(self) -> int:
        return len(self.head) + sum(size for _, size in self.extents) + len(self.foot)

    def allocate(self) -> tuple[Records, list[tuple[int, Array]]]:
        """The record with its extents left unfilled, and for each of them its position and the bytes to fill."""
        data = np.empty(self.size, np.uint8)
        place = len(self.head)
        data.data[:place] = self.head
        holes = []
        for position, size in self.extents:
            holes.append((position, data[place : place + size]))
            place += size
        data.data[place:] = self.foot
        return Records(data, np.array([len(data)], np.int64)), holes


@dataclass(frozen=True)
class StoredRecord:
    """A framed record of `size` bytes. `read_into(buffer, position)` fills the buffer from that byte of the record."""

    size: int
    read_into: Callable[[Array, int], None]

    def check(self) -> None:
        """Raises `BadRecord` if its length or its CRC is wrong."""
        self._checked_crc(b"", [])

    def entries(self) -> dict[str, Extent]:
        """The map entry of each feature. Nothing is checked, and only the form that tfstream writes is read."""
        found = {}
        end = self.size - FOOT.size
        window = b""
        base = position = HEAD.size
        try:
            position += _field(self._read(position, min(_OPENING_BYTES, end - position)), 0)[0]
            while position < end:
                if min(position + _OPENING_BYTES, end) > base + len(window):
                    base = position
                    window = self._read(base, min(_WINDOW_BYTES, end - base))
                start, stop = _field(window, position - base)
                key = window[slice(*_field(window, start))].decode()
                found[key] = position, base + stop - position
                position = base + stop
        except (IndexError, UnicodeDecodeError):
            position = -1
        if position != end:
            self.check()
            raise example_bytes.not_example(0)
        return found

    def outline(self, features: Collection[str] | None = None) -> Outline:
        """The record, checked, with only these features. If they are nearly all of it: the whole, unchecked."""
        whole = Outline(b"", [(0, self.size)], b"")
        if features is None:
            return whole
        extents: list[Extent] = []
        for position, size in sorted(extent for key, extent in self.entries().items() if key in features):
            adjoins = extents and sum(extents[-1]) == position
            start = extents.pop()[0] if adjoins else position
            extents.append((start, position + size - start))
        kept = sum(size for _, size in extents)
        if kept > self.size - self.size // 8:
            return whole
        opening = example_bytes.opening(FIRST, kept)
        foot = FOOT.pack(framing.mask(self._checked_crc(opening, extents)))
        return Outline(framing.head(len(opening) + kept) + opening, extents, foot)

    def assemble(self, outline: Outline) -> Records:
        records, holes = outline.allocate()
        for position, hole in holes:
            self.read_into(hole, position)
        return records

    def _read(self, position: int, size: int) -> bytes:
        buffer = np.empty(size, np.uint8)
        self.read_into(buffer, position)
        return buffer.tobytes()

    def _checked_crc(self, opening: bytes, extents: list[Extent]) -> int:
        """Checks the record, and in the same pass computes the CRC of `opening` and the sorted `extents`."""
        if self._read(0, HEAD.size) != framing.head(self.size - OVERHEAD):
            raise BadRecord("its length is damaged")
        whole = 0
        kept = crc32c(opening)
        for start, piece in self._payload():
            whole = crc32c(piece, whole)
            for position, size in extents:
                if start < position + size and position < start + len(piece):
                    kept = crc32c(piece[max(position - start, 0) : position + size - start], kept)
        if self._read(self.size - FOOT.size, FOOT.size) != FOOT.pack(framing.mask(whole)):
            raise BadRecord("its CRC does not match")
        return int(kept)

    def _payload(self) -> Iterator[tuple[int, memoryview]]:
        """Each piece with its position. A piece is overwritten by the next."""
        end = self.size - FOOT.size
        buffer = np.empty(min(end, PIECE_BYTES // 2), np.uint8)
        for start in range(HEAD.size, end, len(buffer)):
            piece = buffer[: end - start]
            self.read_into(piece, start)
            yield start, piece.data


def _field(data: bytes, position: int) -> tuple[int, int]:
    """Where the bytes of the protobuf field at `position` start and stop. Raises IndexError unless it is field 1."""
    if data[position] != FIRST[0]:
        raise IndexError("another field is there")
    length, start = varint.length_at(data, position + 1)
    return start, start + length
