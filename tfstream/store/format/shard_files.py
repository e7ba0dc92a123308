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
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import JOURNAL, OPEN, SEALED, StreamFolder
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


def load_journal(folder: StreamFolder, first: int) -> tuple[Journal, memoryview]:
    """A journal with only its header read, and the bytes that follow the header."""
    path = folder.file(first, JOURNAL)
    data = memoryview(path.read_bytes())
    loaded = Journal(str(path), data)
    if loaded.header.first != first:
        raise loaded.damage(f"it is the journal of offset {loaded.header.first}", 0)
    return loaded, data[loaded.size :]


def load_header(folder: StreamFolder, first: int) -> pb.Header:
    path = folder.file(first, JOURNAL)
    with open(path, "rb", buffering=0) as file:
        fd = file.fileno()
        return journal.read_header(str(path), lambda at, n: os.pread(fd, n, at), os.fstat(fd).st_size)


def load_summary(folder: StreamFolder, first: int) -> tuple[pb.Summary, RecordMap]:
    """What the journal of a complete shard says about the whole of it."""
    path = folder.file(first, JOURNAL)
    with open(path, "rb", buffering=0) as file:
        fd = file.fileno()
        status = os.fstat(fd)
        summary, shard_map = journal.read_summary(str(path), status.st_size, lambda at, n: os.pread(fd, n, at))
    shard_map.inode = status.st_ino
    if summary.first != first:
        raise CorruptionError(f"{path} is the journal of offset {summary.first}")
    return summary, shard_map
