"""Opens a shard's files for reading, under whichever name the shard has at the moment."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from tfstream.errors import CorruptionError
from tfstream.limits import MIB
from tfstream.schema.batch import Array
from tfstream.store.format import journal
from tfstream.store.format.column_file import BadColumnFile, ColumnFile
from tfstream.store.format.journal import Journal, ShardSummary
from tfstream.store.format.layout import COLUMNS, JOURNAL, OPEN, SEALED, StreamFolder
from tfstream.store.format.record_map import RecordMap
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.codec.stored_record import PIECE_BYTES, StoredRecord


@contextmanager
def opened(folder: StreamFolder, first: int) -> Iterator[int]:
    """A descriptor of the shard. It may be sealed between two tries, so the sealed name is tried twice."""
    for suffix in (SEALED, OPEN, SEALED):
        try:
            fd = os.open(folder.file_path(first, suffix), os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            yield fd
        finally:
            os.close(fd)
        return
    raise FileNotFoundError(2, "No such file", folder.file_path(first, SEALED))


def read_into(buffer: Array, fd: int, position: int, name: object) -> None:
    """Fills `buffer` with committed bytes, which must all be there."""
    view = buffer.data
    while len(view):
        got = os.preadv(fd, [view], position)
        if not got:
            raise CorruptionError(f"{name} ends before byte {position + len(view)}, which its journal covers")
        view = view[got:]
        position += got


def blocks(folder: StreamFolder, shard_map: RecordMap, start: int = 0) -> Iterator[tuple[int, Records | StoredRecord]]:
    """The records that the map covers from the offset `start` on, unchecked, each block with its first offset.

    A large record is left in the file, and can be read until the next block is asked for.
    """
    if not shard_map.size:
        return
    name = f"shard {shard_map.first} of {folder.path}"
    with opened(folder, shard_map.first) as fd:
        for offset, position, sizes in shard_map.blocks(2 * MIB, start):
            size = int(sizes.sum())
            if position + size > os.fstat(fd).st_size:
                raise CorruptionError(f"{name} ends before byte {shard_map.size}, which its journal covers")
            if size > PIECE_BYTES:
                yield offset, stored_record(fd, position, size, name)
            else:
                records = Records(np.empty(size, np.uint8), sizes)
                read_into(records.data, fd, position, name)
                yield offset, records


def stored_record(fd: int, start: int, size: int, name: str) -> StoredRecord:
    """The record at the byte `start` of a shard."""
    return StoredRecord(size, lambda buffer, position: read_into(buffer, fd, start + position, name))


def check_records(folder: StreamFolder, shard_map: RecordMap, start: int = 0) -> None:
    """Raises if any record that the map covers, from the offset `start` on, is missing or damaged."""
    for offset, block in blocks(folder, shard_map, start):
        try:
            if isinstance(block, StoredRecord):
                block.check()
            else:
                framing.check(block)
        except BadRecord as error:
            raise damaged(folder, shard_map, offset + error.index) from None


def damaged(folder: StreamFolder, shard_map: RecordMap, offset: int) -> CorruptionError:
    byte = shard_map.locate(np.array([offset]))[0][0]
    return CorruptionError(f"shard {shard_map.first} of {folder.path}, byte {byte}: offset {offset} is damaged")


@contextmanager
def column_bytes(folder: StreamFolder, first: int) -> Iterator[journal.ReadAt]:
    """Reads the shard's column file. Raises `FileNotFoundError` if it has none."""
    fd = os.open(folder.file_path(first, COLUMNS), os.O_RDONLY)
    try:
        yield lambda position, size: os.pread(fd, size, position)
    finally:
        os.close(fd)


def sound_columns(folder: StreamFolder, summary: ShardSummary) -> bytes | None:
    """The bytes of the shard's column file, if it has one that is its own and undamaged."""
    try:
        data = folder.file(summary.first, COLUMNS).read_bytes()
        ColumnFile(lambda position, size: data[position : position + size], summary).check()
    except (OSError, BadColumnFile):
        return None
    return data


class JournalFile:
    """A shard's journal, open for reading until it is closed or dropped. `size` is that of the moment it was opened."""

    def __init__(self, folder: StreamFolder, first: int) -> None:
        self._first = first
        self.name = folder.file_path(first, JOURNAL)
        self.fd = os.open(self.name, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self.fd)
        self.close.atexit = False  # a spooling producer still reads its journal while it flushes at exit
        status = os.fstat(self.fd)
        self.inode = status.st_ino
        self.modified = status.st_mtime_ns
        self.size = status.st_size

    def read(self, position: int, size: int) -> bytes:
        size = min(size, self.size - position)
        return os.pread(self.fd, size, position) if size > 0 else b""

    def sync(self) -> None:
        os.fsync(self.fd)

    def journal(self) -> Journal:
        opened = journal.open_journal(self.name, self._first, self.read)
        opened.map.inode = self.inode
        return opened


def open_journal(folder: StreamFolder, first: int) -> Journal:
    """A shard's journal, with only its schema and header read."""
    with closing(JournalFile(folder, first)) as file:
        return file.journal()


def replay_journal(folder: StreamFolder, first: int) -> tuple[Journal, memoryview]:
    """A shard's journal with every whole entry applied, and all bytes of its file."""
    data = memoryview(folder.file(first, JOURNAL).read_bytes())
    return journal.replay(folder.file_path(first, JOURNAL), first, data), data


def read_summary(folder: StreamFolder, first: int) -> ShardSummary:
    """What the journal of a complete shard says about the whole of it."""
    with closing(JournalFile(folder, first)) as file:
        summary = journal.read_summary(file.name, first, file.read, file.size)
    summary.inode = file.inode
    summary.modified = file.modified
    return summary
