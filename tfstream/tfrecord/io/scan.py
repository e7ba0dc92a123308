"""Reads a file from start to end, as blocks of whole records.

Memory is one block or one record. A length is believed only when its CRC holds, and room is made only for
bytes that have been read. All that lies before damage is delivered before the error.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tfstream import limits
from tfstream.errors import CorruptionError, Error, SchemaError, StorageError
from tfstream.schema.batch import Array
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.example_bytes import Mismatch, NotExample
from tfstream.tfrecord.codec.framing import HEAD, OVERHEAD, BadRecord, Records
from tfstream.tfrecord.io.compression import Decompressed
from tfstream.tfrecord.io.storage import storage_of

T = TypeVar("T")

BLOCK_BYTES = limits.MIB
_LENGTH = struct.Struct("<Q")
_RECORDS = 192  # that a block should hold


class DamagedFile(CorruptionError):
    """The file is intact up to record number `record`, at byte `position` (of the inflated data, if compressed).

    `reason` says what is wrong there, without the file and the place.
    """

    def __init__(self, message: str, record: int = 0, position: int = 0, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        self.record = record
        self.position = position


@dataclass(frozen=True)
class RecordBlock:
    """Records of a file, from number `first` at byte `position`. Their CRCs are not checked yet."""

    path: str
    compression: str | None
    first: int
    position: int
    records: Records

    def slice(self, start: int, stop: int) -> RecordBlock:
        position = self.position + int(self.records.sizes[:start].sum())
        return RecordBlock(self.path, self.compression, self.first + start, position, self.records.slice(start, stop))

    def apply(self, decode: Callable[[Records], T]) -> Iterator[T]:
        """Yields `decode(records)`. If a record is bad, yields that of those before it, and raises with its place."""
        failure, records = None, self.records
        while len(records):
            try:
                result = decode(records)
            except (BadRecord, Mismatch) as error:
                failure, records = error, records.slice(0, min(error.index, len(records) - 1))
            else:
                yield result
                break
        if failure is not None:
            raise self.locate(failure) from None

    def locate(self, error: BadRecord | Mismatch) -> Error:
        """`error` with the file, the record's number and its byte."""
        record, position = self.first + error.index, self.position + int(self.records.sizes[: error.index].sum())
        inflated = " of the inflated data" if self.compression else ""
        message = f"{self.path}: record {record} at byte {position}{inflated}: {error}"
        if isinstance(error, (Mismatch, NotExample)):
            return SchemaError(message)
        return DamagedFile(message, record, position, str(error))


def blocks(path: str, block_bytes: int = BLOCK_BYTES, *, borrowed: bool = False) -> Iterator[RecordBlock]:
    """The blocks of one file. Pass each through `RecordBlock.apply`, with a function that checks CRCs.

    With `borrowed`, each block overwrites the one before, which spares the page faults of fresh memory.
    """
    storage = storage_of(path)
    first = position = 0
    with storage.stream(path) as file:
        try:
            content = Decompressed(file)
            total = None if content.compression else storage.size(path)
            for records in _split(content, total, block_bytes, borrowed):
                yield RecordBlock(path, content.compression, first, position, records)
                first, position = first + len(records), position + len(records.data)
        except CorruptionError as error:
            cure = f". `tfstream repair` would keep the {first} records before it ({position} bytes)" if first else ""
            block = RecordBlock(path, content.compression, first, position, Records.join([]))
            if not first:
                raise block.locate(BadRecord(f"{error}, or this is not a TFRecord file")) from None
            raise block.locate(BadRecord(f"{error}{cure}")) from None
        except OSError as error:
            raise StorageError(f"cannot read {path} after byte {position}: {error}") from error


def checked_blocks(path: str, block_bytes: int = BLOCK_BYTES) -> Iterator[Records]:
    """The records of one file, with their CRCs checked."""
    for block in blocks(path, block_bytes):
        yield from block.apply(checked)


def checked(records: Records) -> Records:
    framing.check(records)
    return records


def _split(content: Decompressed, total: int | None, block_bytes: int, borrowed: bool) -> Iterator[Records]:
    room = np.empty(0, np.uint8)
    rest, position, step = np.empty(0, np.uint8), 0, block_bytes
    while True:
        needed = _size_of_first(rest.data)
        if total is not None and needed > step and position + len(rest) <= total < position + needed:
            raise BadRecord(f"it is cut short, with only {total - position} of its {needed} bytes")
        # Where the size of the file cannot vouch for a length, room at most doubles with the bytes that came.
        missing = min(needed - len(rest), len(rest) if total is None else total - position)
        size = len(rest) + max(step, missing)
        if not borrowed or len(room) < size:
            room = np.empty(size + (block_bytes if borrowed else 0), np.uint8)
        data = room[:size]
        data[: len(rest)] = rest
        have = len(rest)
        while have < min(needed, len(data)):
            count = content.read_into(data.data[have:])
            if not count and not have:
                return
            if not count:
                of = f" of its {needed}" if needed > HEAD.size else ""
                raise BadRecord(f"it is cut short, with only {have}{of} bytes")
            have += count
        sizes, end = _sizes(data.data[:have])
        if end:
            yield Records(data[:end], sizes)
            # Each block has a fixed cost, which large records would otherwise bear among too few.
            step = min(max(block_bytes, _RECORDS * end // len(sizes)), 4 * block_bytes)
        rest, position = data[end:have], position + end


def _size_of_first(data: memoryview) -> int:
    """The size of the record that `data` begins, or of a header while there is none yet."""
    if len(data) < HEAD.size:
        return HEAD.size
    length = framing.length_in(data)
    if length is None:
        raise BadRecord("its length is damaged")
    if length > limits.RECORD_BYTES:
        raise BadRecord(f"its length of {length} bytes is over the limit of {limits.RECORD_BYTES}")
    return length + OVERHEAD


def _sizes(data: memoryview) -> tuple[Array, int]:
    """The sizes of the whole records at the start of `data`, going by their lengths alone; and their sum."""
    parts: list[Array] = []
    sizes: list[int] = []
    position, total, unpack = 0, len(data), _LENGTH.unpack_from
    previous, streak, patience = 0, 0, 8
    while position + HEAD.size <= total:
        size = unpack(data, position)[0] + OVERHEAD
        if position + size > total:
            break
        streak = streak + 1 if size == previous else 0
        if streak < patience:
            sizes.append(size)
            position, previous = position + size, size
            continue
        # A run of one size is measured by numpy. Where runs prove short, we wait longer before trying again.
        lengths = np.ndarray((total - position) // size, np.int64, data, position, (size,))
        run = int((lengths != size - OVERHEAD).argmax()) or len(lengths)
        parts += [np.array(sizes, np.int64), np.full(run, size, np.int64)]
        sizes, position, streak, patience = [], position + run * size, 0, patience * 2
    return np.concatenate([*parts, np.array(sizes, np.int64)]), position
