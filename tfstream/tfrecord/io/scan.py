"""Reads a file from start to end, as blocks of whole records.

Memory use is bounded by a few blocks, or by one record. A length is trusted only if its CRC holds, and a buffer
grows only as far as the file has bytes to fill it. All records before any damage are delivered before the error.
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
from tfstream.tfrecord.codec import framing, scratch
from tfstream.tfrecord.codec.example_bytes import Mismatch, NotExample
from tfstream.tfrecord.codec.framing import HEAD, OVERHEAD, BadRecord, Records
from tfstream.tfrecord.io import other_formats
from tfstream.tfrecord.io.compression import Decompressed
from tfstream.tfrecord.io.storage import storage_of

T = TypeVar("T")

BLOCK_BYTES = limits.MIB
_LENGTH = struct.Struct("<Q")
_RECORDS_PER_BLOCK = 192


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
        """Yields `decode(records)`. If a record is bad, yields the result for the records before it, then raises."""
        failure = None
        records = self.records
        while len(records):
            try:
                result = decode(records)
            except (BadRecord, Mismatch) as error:
                failure = error
                records = records.slice(0, min(error.index, len(records) - 1))
            else:
                yield result
                break
        if failure is not None:
            bad = self.slice(failure.index, failure.index)
            raise located(failure, self.path, self.compression, bad.first, bad.position) from None


def located(error: BadRecord | Mismatch, path: str, compression: str | None, record: int, position: int) -> Error:
    """The error that a user sees: `error` with the file, the record's number and its byte."""
    message = f"{path}: record {record} at byte {position}{' of the inflated data' if compression else ''}: {error}"
    if isinstance(error, (Mismatch, NotExample)):
        return SchemaError(message)
    return DamagedFile(message, record, position, str(error))


def blocks(path: str, block_bytes: int = BLOCK_BYTES) -> Iterator[RecordBlock]:
    """The blocks of one file. Pass each through `RecordBlock.apply`, with a function that checks CRCs."""
    storage = storage_of(path)
    first = position = 0
    with storage.stream(path) as file:
        try:
            content = Decompressed(file)
            total = None if content.compression else storage.size(path)
            for records in _split(content, total, block_bytes):
                yield RecordBlock(path, content.compression, first, position, records)
                first += len(records)
                position += len(records.data)
        except CorruptionError as error:
            if not first:
                other_formats.refuse(path)
            cure = f". `tfstream repair` would keep the {first} records before it ({position} bytes)"
            advice = cure if first else ", or this is not a TFRecord file"
            raise located(BadRecord(f"{error}{advice}"), path, content.compression, first, position) from None
        except OSError as error:
            raise StorageError(f"cannot read {path} after byte {position}: {error}") from error


def checked_blocks(path: str, block_bytes: int = BLOCK_BYTES) -> Iterator[Records]:
    """The records of one file, with their CRCs checked."""
    for block in blocks(path, block_bytes):
        yield from block.apply(checked)


def checked(records: Records) -> Records:
    framing.check(records)
    return records


def _split(content: Decompressed, total: int | None, block_bytes: int) -> Iterator[Records]:
    """Cuts `content`, whose size is `total` if that is known, into blocks of whole records."""
    rest = np.empty(0, np.uint8)  # the start of a record that the last block did not hold whole
    position = 0
    step = block_bytes
    while True:
        needed = _size_of_first(rest.data)
        if total is not None and needed > step and position + len(rest) <= total < position + needed:
            raise BadRecord(f"it is cut short, with only {total - position} of its {needed} bytes")
        # If the file's size is unknown, a length may be false, so the buffer at most doubles at each step.
        missing = min(needed - len(rest), len(rest) if total is None else total - position)
        data = scratch.empty(len(rest) + max(step, missing))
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
            # Blocks of large records are made larger, so that enough records share the fixed cost of a block.
            step = min(max(block_bytes, _RECORDS_PER_BLOCK * end // len(sizes)), 4 * block_bytes)
        rest = data[end:have]
        position += end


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
    total = len(data)
    position = previous = streak = 0
    patience = 8
    while position + HEAD.size <= total:
        size = _LENGTH.unpack_from(data, position)[0] + OVERHEAD
        if position + size > total:
            break
        streak = streak + 1 if size == previous else 0
        if streak < patience:
            sizes.append(size)
            position += size
            previous = size
            continue
        # Fast path: numpy measures a run of one size. Each try waits for a longer streak, in case runs are short.
        lengths = np.ndarray((total - position) // size, np.int64, data, position, (size,))
        run = int((lengths != size - OVERHEAD).argmax()) or len(lengths)
        parts += [np.array(sizes, np.int64), np.full(run, size, np.int64)]
        sizes = []
        position += run * size
        streak = 0
        patience *= 2
    return np.concatenate([*parts, np.array(sizes, np.int64)]), position
