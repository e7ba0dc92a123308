"""TFRecord framing: length (u64), its masked CRC-32C, the payload, its masked CRC-32C."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from crc32c import crc32c

from tfstream.errors import CorruptionError
from tfstream.schema.batch import Array
from tfstream.schema.rows import Buffer

HEAD = struct.Struct("<QI")
FOOT = struct.Struct("<I")
OVERHEAD = HEAD.size + FOOT.size
CACHE_BYTES = 256 * 1024  # work that passes over a block several times goes in pieces of this size

_DELTA = 0xA282EAD8
_SMALL = 4096  # below this size, to copy a record costs less than a call for its CRC
_FEW = 12  # so many records are checked faster one by one


class BadRecord(CorruptionError):
    """Record number `index` of a block is damaged. Whoever knows the file or the offset adds it."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


@dataclass(frozen=True)
class Records:
    """Framed records, back to back: `data` is a 1-D uint8 array, `sizes` (int64) includes the framing."""

    data: Array
    sizes: Array

    def __len__(self) -> int:
        return len(self.sizes)

    def slice(self, start: int, stop: int) -> Records:
        if start == 0 and stop >= len(self):
            return self
        position, sizes = int(self.sizes[:start].sum()), self.sizes[start:stop]
        return Records(self.data[position : position + int(sizes.sum())], sizes)

    def take(self, numbers: list[int]) -> Records:
        sizes = self.sizes[numbers]
        view, ends = self.data.data, np.cumsum(self.sizes)[numbers].tolist()
        data = b"".join([view[end - size : end] for end, size in zip(ends, sizes.tolist(), strict=True)])
        return Records(np.frombuffer(data, np.uint8), sizes)

    def payloads(self) -> Iterator[memoryview]:
        """Each record without its framing. Nothing is checked."""
        view, position = self.data.data, 0
        for size in self.sizes.tolist():
            yield view[position + 12 : position + size - 4]
            position += size

    def common_size(self) -> int:
        """The size of every record, or 0 if they differ or there are none."""
        sizes = self.sizes
        if not len(sizes) or len(sizes) * int(sizes[0]) != len(self.data):
            return 0
        return int(sizes[0]) if len(sizes) == 1 or sizes.tobytes() == sizes[:1].tobytes() * len(sizes) else 0

    @staticmethod
    def join(parts: Sequence[Records]) -> Records:
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return Records(np.empty(0, np.uint8), np.empty(0, np.int64))
        return Records(np.concatenate([p.data for p in parts]), np.concatenate([p.sizes for p in parts]))


def masked_crc(data: Buffer) -> int:
    crc = crc32c(data)
    return (((crc >> 15) | (crc << 17)) + _DELTA) & 0xFFFFFFFF


def masked_crcs(messages: Sequence[Buffer]) -> Array:
    crcs = np.fromiter(map(crc32c, messages), np.uint32, len(messages))
    masked: Array = ((crcs >> _LEFT) | (crcs << _RIGHT)) + _OFFSET
    return masked


def views(data: Array, starts: Array, stops: Array) -> list[memoryview]:
    """The bytes of `data` from each start to its stop."""
    view = data.data
    return [view[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


@functools.lru_cache(maxsize=8192)
def head(length: int) -> bytes:
    """What stands before a payload of `length` bytes."""
    return HEAD.pack(length, masked_crc(length.to_bytes(8, "little")))


def length_in(data: Buffer) -> int | None:
    """The length of the payload, if `data` starts with a sound header."""
    if len(data) < HEAD.size:
        return None
    length: int = HEAD.unpack_from(data)[0]
    return length if HEAD.unpack_from(data)[1] == masked_crc(data[:8]) else None


def frame(payload: Buffer) -> bytes:
    """One record."""
    return b"".join((head(len(payload)), payload, FOOT.pack(masked_crc(payload))))


def frame_all(payloads: Sequence[Buffer]) -> Records:
    framed = [frame(payload) for payload in payloads]
    return Records(np.frombuffer(b"".join(framed), np.uint8), np.fromiter(map(len, framed), np.int64, len(framed)))


def sign(records: Records) -> None:
    """Fills in the CRC of each payload."""
    data, count = records.data, len(records)
    if count <= _FEW:
        position = 0
        for payload in records.payloads():
            position += len(payload) + OVERHEAD
            FOOT.pack_into(data.data, position - FOOT.size, masked_crc(payload))
        return
    size = records.common_size()
    if OVERHEAD < size < _SMALL:
        # numpy makes small bytes objects faster than Python makes views.
        payloads = np.ndarray(count, f"V{size - OVERHEAD}", data, HEAD.size, (size,)).tolist()
        _words(data, np.uint32)[size - FOOT.size :: size] = masked_crcs(payloads)
    else:
        feet = records.sizes.cumsum() - FOOT.size
        _words(data, np.uint32)[feet] = masked_crcs(views(data, feet - records.sizes + OVERHEAD, feet))


def payload_at(data: memoryview, position: int) -> memoryview | None:
    """The payload of the record at `position`, or None unless a whole and undamaged record is there."""
    start = position + HEAD.size
    if start > len(data):
        return None
    length, crc = HEAD.unpack_from(data, position)
    if start + length + FOOT.size > len(data) or crc != masked_crc(data[position : position + 8]):
        return None
    payload = data[start : start + length]
    return payload if FOOT.unpack_from(data, start + length)[0] == masked_crc(payload) else None


def check(records: Records) -> None:
    """Raises `BadRecord` for the first record whose length or CRCs are wrong."""
    count, total = len(records), len(records.data)
    if count > _FEW and (_all_sound if total < count * _SMALL else _each_sound)(records):
        return
    view, position = records.data.data, 0
    for index, size in enumerate(records.sizes.tolist()):
        start, end = position + HEAD.size, position + size - FOOT.size
        if size < OVERHEAD or position + size > total:
            raise BadRecord("it is cut short", index)
        if view[position:start].tobytes() != head(size - OVERHEAD):
            raise BadRecord("its length is damaged", index)
        if FOOT.unpack_from(view, end)[0] != masked_crc(view[start:end]):
            raise BadRecord("its CRC does not match", index)
        position += size
    if position != total:
        raise BadRecord(f"{total - position} bytes follow it that belong to no record", max(count - 1, 0))


def _restart() -> np.uint32:
    """The word that takes the CRC register back to its initial value, when it is xored into a message's CRC."""
    state = 0xFFFFFFFF
    for _ in range(32):  # the register, run backwards
        state = ((state ^ 0x82F63B78) << 1 | 1) if state >> 31 else state << 1
    return np.uint32(state ^ 0xFFFFFFFF)


# As arrays, which numpy takes in half the time of scalars.
_RESTART, _OFFSET, _LEFT, _RIGHT = (np.array(word, np.uint32) for word in (_restart(), _DELTA, 15, 17))


def _words(data: Array, dtype: type[np.generic]) -> Array:
    """The word that starts at each byte."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, 0, (1,))


def _each_sound(records: Records) -> bool:
    """Checks large records where they lie, with a CRC call for each length and each payload."""
    data, sizes = records.data, records.sizes
    ends = sizes.cumsum()
    if sizes.min() < OVERHEAD or not sizes.max() <= len(data) == ends[-1]:
        return False
    starts, feet, words = ends - sizes, ends - FOOT.size, _words(data, np.uint32)
    lengths = _words(data, np.int64)[starts]
    if lengths.tobytes() != (sizes - OVERHEAD).tobytes():
        return False
    crcs = masked_crcs(lengths.view("V8").tolist() + views(data, starts + HEAD.size, feet))
    return bool(crcs.tobytes() == words[starts + 8].tobytes() + words[feet].tobytes())


def _all_sound(records: Records) -> bool:
    """Checks many records with one CRC call.

    A block is a chain of messages (lengths and payloads), each followed by its CRC. In a copy, each CRC is
    unmasked and xored with `_RESTART`. A sound message then leaves the register as it found it, so the CRC of
    the whole copy is that of no bytes: zero. Any other message spoils it for good.
    """
    data, sizes, size = records.data, records.sizes, records.common_size()
    step = max(CACHE_BYTES * len(sizes) // max(len(data), 1), 1)
    if int(size or sizes.min()) < OVERHEAD or not (size or (sizes.max() <= len(data) == sizes.sum())):
        return False
    position = 0
    for first in range(0, len(sizes), step):
        part = sizes[first : first + step]
        if size:
            copy = data[position : position + size * len(part)].copy()
            lengths = np.ndarray(len(part), np.int64, copy, 0, (size,))
            if lengths.tobytes() != (size - OVERHEAD).to_bytes(8, "little") * len(part):
                return False
            crcs: Array = np.ndarray((2, len(part)), np.uint32, copy, 8, (size - HEAD.size, size))
            crcs[...] = _restarting(crcs.copy())
        else:
            ends = np.cumsum(part)
            copy = data[position : position + int(ends[-1])].copy()
            if (_words(copy, np.int64)[ends - part] != part - OVERHEAD).any():
                return False
            places = np.concatenate([ends - part + 8, ends - FOOT.size])
            crcs = _words(copy, np.uint32)
            crcs[places] = _restarting(crcs[places])
        if crc32c(copy.data):
            return False
        position += len(copy)
    return True


def _restarting(masked: Array) -> Array:
    masked -= _OFFSET
    crcs: Array = masked << _LEFT
    masked >>= _RIGHT
    crcs |= masked
    crcs ^= _RESTART
    return crcs
