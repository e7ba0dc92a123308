"""TFRecord framing: length (u64), its masked CRC-32C, the payload, its masked CRC-32C.

`check` must accept a block before any value from it reaches a user.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from crc32c import crc32c

from tfstream.errors import CorruptionError
from tfstream.schema.batch import Array
from tfstream.schema.dtypes import opaque
from tfstream.schema.rows import Buffer
from tfstream.tfrecord.codec import scratch

HEAD = struct.Struct("<QI")
FOOT = struct.Struct("<I")
OVERHEAD = HEAD.size + FOOT.size
CACHE_BYTES = 256 * 1024  # work that passes over a block several times is done in pieces of this size
LARGE_RECORD = 4096  # from this size on, a Python call for each record costs less than an extra copy of the record

_FEW = 12  # up to this many records, a Python loop is faster than numpy
_HEAD_FIELDS = np.dtype([("length", "<i8"), ("crc", "<u4")])
_MASK_DELTA = 0xA282EAD8
# As 0-d arrays, which numpy takes in half the time of scalars.
_DELTA, _15, _17 = (np.array(word, np.uint32) for word in (_MASK_DELTA, 15, 17))
# A CRC that is xored with this word, and fed to the CRC register after its message, resets the register.
_RESET = np.array(0x9BE09BAB, np.uint32)


class BadRecord(CorruptionError):
    """Record number `index` of a block is damaged. The message is only the reason: the caller adds the place."""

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

    @property
    def starts(self) -> Array:
        starts: Array = self.sizes.cumsum() - self.sizes
        return starts

    def slice(self, start: int, stop: int) -> Records:
        if start == 0 and stop >= len(self):
            return self
        position = int(self.sizes[:start].sum())
        sizes = self.sizes[start:stop]
        return Records(self.data[position : position + int(sizes.sum())], sizes)

    def take(self, numbers: list[int] | Array) -> Records:
        return gather(self.data, self.starts[numbers], self.sizes[numbers])

    def payloads(self) -> Iterator[memoryview]:
        """Each record without its framing. Nothing is checked."""
        view = self.data.data
        position = 0
        for size in self.sizes.tolist():
            yield view[position + 12 : position + size - 4]
            position += size

    def common_size(self) -> int:
        """The size of every record, or 0 if they differ or there are none."""
        size = common_size(self.sizes)
        return size if size * len(self) == len(self.data) else 0

    def sizes_fit(self, size: int) -> bool:
        """Whether `sizes`, which may come from a damaged index, tile the data. `size` is their common size, or 0."""
        if size:
            return size >= OVERHEAD and size * len(self) == len(self.data)
        return bool(OVERHEAD <= self.sizes.min() <= self.sizes.max() <= len(self.data) == self.sizes.sum())

    @staticmethod
    def join(parts: Sequence[Records]) -> Records:
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return Records(np.empty(0, np.uint8), np.empty(0, np.int64))
        return Records(np.concatenate([p.data for p in parts]), np.concatenate([p.sizes for p in parts]))


def common_size(sizes: Array) -> int:
    """The value of all `sizes`, or 0 if they differ or there are none."""
    return int(sizes[0]) if len(sizes) and sizes.tobytes() == sizes[:1].tobytes() * len(sizes) else 0


def at_each_byte(data: Array, dtype: Any) -> Array:
    """A view of the bytes `data` whose item number i is the `dtype` value at byte i."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, 0, (1,))


def gather(data: Array, starts: Array, sizes: Array) -> Records:
    """A copy, back to back, of the records at the bytes `starts` of `data`."""
    if size := common_size(sizes):
        return Records(at_each_byte(data, opaque(size))[starts].view(np.uint8), sizes)
    return Records(np.frombuffer(b"".join(views(data, starts, starts + sizes)), np.uint8), sizes)


def masked_crc(data: Buffer) -> int:
    return mask(crc32c(data))


def mask(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + _MASK_DELTA) & 0xFFFFFFFF


def masked(crcs: Array) -> Array:
    result: Array = ((crcs >> _15) | (crcs << _17)) + _DELTA
    return result


def views(data: Array, starts: Array, stops: Array) -> list[memoryview]:
    """The bytes of `data` from each start to its stop."""
    view = data.data
    return [view[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


@functools.lru_cache(maxsize=8192)
def head(length: int) -> bytes:
    """The header of a payload of `length` bytes."""
    return HEAD.pack(length, masked_crc(length.to_bytes(8, "little")))


def length_in(data: Buffer) -> int | None:
    """The length of the payload, if `data` starts with an intact header."""
    if len(data) < HEAD.size:
        return None
    length, crc = HEAD.unpack_from(data)
    return int(length) if crc == masked_crc(data[:8]) else None


def frame(payload: Buffer) -> bytes:
    return b"".join((head(len(payload)), payload, FOOT.pack(masked_crc(payload))))


def frame_all(payloads: Sequence[Buffer]) -> Records:
    framed = [frame(payload) for payload in payloads]
    return Records(np.frombuffer(b"".join(framed), np.uint8), np.fromiter(map(len, framed), np.int64, len(framed)))


def sign(records: Records) -> None:
    """Fills in the CRC of each payload."""
    data, sizes = records.data, records.sizes
    if len(records) <= _FEW:
        end = 0
        for payload in records.payloads():
            end += len(payload) + OVERHEAD
            FOOT.pack_into(data.data, end - FOOT.size, masked_crc(payload))
        return
    # Fast path: numpy masks and stores the CRCs. It also makes small bytes objects faster than Python makes views.
    feet = sizes.cumsum() - FOOT.size
    if OVERHEAD < (size := records.common_size()) < LARGE_RECORD:
        payloads = np.ndarray(len(records), f"V{size - OVERHEAD}", data, HEAD.size, (size,)).tolist()
    else:
        payloads = views(data, feet - sizes + OVERHEAD, feet)
    at_each_byte(data, np.uint32)[feet] = masked(np.fromiter(map(crc32c, payloads), np.uint32, len(payloads)))


def payload_at(data: memoryview, position: int) -> memoryview | None:
    """The payload of the record at `position`, or None unless a whole and undamaged record is there."""
    start = position + HEAD.size
    length = length_in(data[position:start])
    if length is None or start + length + FOOT.size > len(data):
        return None
    payload = data[start : start + length]
    return payload if FOOT.unpack_from(data, start + length)[0] == masked_crc(payload) else None


def check(records: Records) -> None:
    """Raises `BadRecord` for the first record whose length or CRCs are wrong."""
    count = len(records)
    if count > _FEW and _intact(records):
        return
    view = records.data.data
    position = 0
    for index, size in enumerate(records.sizes.tolist()):
        start = position + HEAD.size
        end = position + size - FOOT.size
        if size < OVERHEAD or position + size > len(view):
            raise BadRecord("it is cut short", index)
        if view[position:start].tobytes() != head(size - OVERHEAD):
            raise BadRecord("its length is damaged", index)
        if FOOT.unpack_from(view, end)[0] != masked_crc(view[start:end]):
            raise BadRecord("its CRC does not match", index)
        position += size
    if position != len(view):
        raise BadRecord(f"{len(view) - position} bytes follow it that belong to no record", max(count - 1, 0))


def _intact(records: Records) -> bool:
    """Fast path: checks many small records with one CRC call. On False, the loop in `check` finds the damage.

    A block is a chain of messages (lengths and payloads), each followed by its CRC. In a copy, each CRC is
    unmasked and xored with `_RESET`. An intact message then leaves the CRC register as it found it, so the CRC of
    the whole copy is that of no bytes: zero.
    """
    data, sizes = records.data, records.sizes
    size = records.common_size()
    if not records.sizes_fit(size):
        return False
    if len(data) >= len(sizes) * LARGE_RECORD:
        return _intact_in_place(records)
    step = max(CACHE_BYTES * len(sizes) // len(data), 1)
    position = 0
    for first in range(0, len(sizes), step):
        part = sizes[first : first + step]
        copy = scratch.temporary(size * len(part) or int(part.sum()))
        copy[:] = data[position : position + len(copy)]
        if size:  # strided views take the place of index arrays
            lengths: Array = np.ndarray(len(part), np.int64, copy, 0, (size,))
            crcs: Array = np.ndarray((2, len(part)), np.uint32, copy, 8, (size - HEAD.size, size))
            crcs[...] = _resetting(crcs.copy())
        else:
            ends = part.cumsum()
            lengths = at_each_byte(copy, np.int64)[ends - part]
            places = np.concatenate([ends - part + 8, ends - FOOT.size])
            crcs = at_each_byte(copy, np.uint32)
            crcs[places] = _resetting(crcs[places])
        if lengths.tobytes() != (part - OVERHEAD).tobytes() or crc32c(copy.data):
            return False
        position += len(copy)
    return True


def _intact_in_place(records: Records) -> bool:
    """`_intact` for large records. Only their headers are copied and chained; each payload gets a CRC call."""
    data, sizes = records.data, records.sizes
    ends = sizes.cumsum()
    starts = ends - sizes
    heads = at_each_byte(data, opaque(HEAD.size))[starts].view(_HEAD_FIELDS)
    heads["crc"] = _resetting(heads["crc"].copy())
    if heads["length"].tobytes() != (sizes - OVERHEAD).tobytes() or crc32c(heads.tobytes()):
        return False
    feet = ends - FOOT.size
    crcs = np.fromiter(map(crc32c, views(data, starts + HEAD.size, feet)), np.uint32, len(sizes))
    return bool(masked(crcs).tobytes() == at_each_byte(data, np.uint32)[feet].tobytes())


def _resetting(stored: Array) -> Array:
    stored -= _DELTA
    crcs: Array = stored << _15
    stored >>= _17
    crcs |= stored
    crcs ^= _RESET
    return crcs


def intact_copy(copy: Array, size: int) -> bool:
    """Fast path: `_intact` for records of one size that are already a copy. Overwrites their payloads' CRCs.

    With those CRCs unmasked, the CRC of intact records depends only on their size and their number.
    """
    return size >= OVERHEAD and _unmasked_crc(copy, size) == _intact_crc(size, len(copy) // size)


def _unmasked_crc(copy: Array, size: int) -> int:
    feet: Array = np.ndarray(len(copy) // size, np.uint32, copy, size - FOOT.size, (size,))
    rotated = feet - _DELTA
    np.bitwise_or(rotated << _15, rotated >> _17, feet)
    return int(crc32c(copy.data))


@functools.lru_cache(maxsize=1024)
def _intact_crc(size: int, count: int) -> int:
    return _unmasked_crc(np.frombuffer(bytearray(frame(bytes(size - OVERHEAD))) * count, np.uint8), size)
