"""Reading a shard's files, under whichever name the shard has at the moment."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tfstream.errors import CorruptionError
from tfstream.limits import MIB
from tfstream.schema.batch import Array
from tfstream.store.format import journal
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.journal import Journal, ShardSummary
from tfstream.store.format.layout import JOURNAL, OPEN, SEALED, StreamFolder, file_name
from tfstream.store.format.record_map import RecordMap
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.framing import BadRecord, Records


@contextmanager
def opened(folder: StreamFolder, first: int) -> Iterator[int]:
    """A descriptor of the shard. It may be sealed between two tries, so the sealed name is tried twice."""
    for suffix in (SEALED, OPEN, SEALED):
        try:
            fd = os.open(folder.file(first, suffix), os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            yield fd
        finally:
            os.close(fd)
        return
    raise FileNotFoundError(2, "No such file", str(folder.file(first, SEALED)))


def read_into(buffer: Array, fd: int, position: int, name: object) -> None:
    """Fills `buffer` with committed bytes, which must all be there."""
    view = buffer.data
    while len(view):
        got = os.preadv(fd, [view], position)
        if not got:
            raise CorruptionError(f"{name} ends before byte {position + len(view)}, which its journal covers")
        view, position = view[got:], position + got


def check_records(folder: StreamFolder, shard_map: RecordMap, start: int = 0) -> None:
    """Raises if any record that the map covers, from the offset `start` on, is missing or damaged."""
    if not shard_map.size:
        return
    name = f"shard {shard_map.first} of {folder.path}"
    with opened(folder, shard_map.first) as fd:
        for offset, position, sizes in shard_map.blocks(2 * MIB, start):
            if position + int(sizes.sum()) > os.fstat(fd).st_size:
                raise CorruptionError(f"{name} ends before byte {shard_map.size}, which its journal covers")
            records = Records(np.empty(int(sizes.sum()), np.uint8), sizes)
            read_into(records.data, fd, position, name)
            try:
                framing.check(records)
            except BadRecord as error:
                byte = position + int(sizes[: error.index].sum())
                raise CorruptionError(f"{name}, byte {byte}: offset {offset + error.index} is damaged") from None


class JournalFile:
    """A shard's journal, open for reading inside a `with` block. `status` is that of the moment it was opened."""

    def __init__(self, folder: StreamFolder, first: int) -> None:
        self.first = first
        self.name = f"{folder.path}/{file_name(first, JOURNAL)}"

    def __enter__(self) -> JournalFile:
        self.fd = os.open(self.name, os.O_RDONLY)
        try:
            self.status = os.fstat(self.fd)
        except OSError:
            os.close(self.fd)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def read(self, position: int, size: int) -> bytes:
        size = min(size, self.status.st_size - position)
        return os.pread(self.fd, size, position) if size > 0 else b""

    def journal(self) -> Journal:
        opened = journal.open_journal(self.name, self.first, self.read)
        opened.map.inode = self.status.st_ino
        return opened


def open_journal(folder: StreamFolder, first: int) -> Journal:
    """A shard's journal, with only its schema and header read."""
    with JournalFile(folder, first) as file:
        return file.journal()


def replay_journal(folder: StreamFolder, first: int) -> tuple[Journal, memoryview]:
    """A shard's journal with every whole entry applied, and all bytes of its file."""
    path = folder.file(first, JOURNAL)
    data = memoryview(path.read_bytes())
    return journal.replay(str(path), first, data), data


def read_summary(folder: StreamFolder, first: int) -> ShardSummary:
    """What the journal of a complete shard says about the whole of it."""
    with JournalFile(folder, first) as file:
        summary = journal.read_summary(file.name, first, file.read, file.status.st_size)
    summary.inode = file.status.st_ino
    return summary


def load_journal(folder: StreamFolder, first: int) -> tuple[Journal, memoryview]:
    loaded = open_journal(folder, first)
    return loaded, memoryview(folder.file(first, JOURNAL).read_bytes())[loaded.size :]


def load_header(folder: StreamFolder, first: int) -> pb.Header:
    return open_journal(folder, first).header


def load_summary(folder: StreamFolder, first: int) -> tuple[ShardSummary, ShardSummary]:
    summary = read_summary(folder, first)
    return summary, summary
