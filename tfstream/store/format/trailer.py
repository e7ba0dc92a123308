"""The copy of a commit's entry that follows its records in the open shard, until the next commit overwrites it.

It is synced with the records, before the entry goes into the journal. So a last entry that is torn, damaged, or lost to
a failed sync can be put back exactly, with its producers' numbers, and a commit that anyone has seen is never undone.
"""

from __future__ import annotations

import os
import struct
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from tfstream.limits import MIB
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import OPEN, StreamFolder
from tfstream.store.format.record_map import bytes_in
from tfstream.tfrecord.codec import framing

_MAGIC = b"\xfftfentry"  # as a record's length it is far too large, so nothing takes a trailer for a sample
_HEAD = struct.Struct("<8sII")  # the magic, and the entry's length and masked CRC


@dataclass(frozen=True)
class Trailer:
    payload: bytes
    commit: pb.Commit
    position: int  # in the shard, where the commit's records end

    def follows(self, journal: Journal) -> bool:
        """Whether this is the entry that the journal would take next."""
        return (self.commit.first, self.commit.position) == (journal.map.end, journal.map.size)


def pack(payload: bytes) -> bytes:
    return _HEAD.pack(_MAGIC, len(payload), framing.masked_crc(payload)) + payload


def find(folder: StreamFolder, first: int, start: int = 0) -> Trailer | None:
    """The last whole trailer in the open shard, from byte `start` on. Remains of a longer one may follow it."""
    try:
        fd = os.open(folder.file(first, OPEN), os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        size = os.fstat(fd).st_size
        for low in reversed(range(start, size, MIB)):
            block = os.pread(fd, min(MIB + len(_MAGIC) - 1, size - low), low)  # the writer may be adding to the file
            while (place := block.rfind(_MAGIC)) >= 0:
                if (found := _read(fd, low + place, size)) is not None:
                    return found
                block = block[:place]
    finally:
        os.close(fd)
    return None


def stand_in(folder: StreamFolder, journal: Journal, rest: memoryview) -> bytes | None:
    """The payload that belongs in `rest`, the bytes after the journal's last good entry, if they are one bad entry."""
    if _is_cut_short(rest):
        return None
    found = find(folder, journal.map.first, journal.map.size)
    if found is None or not found.follows(journal) or len(found.payload) + framing.OVERHEAD != len(rest):
        return None
    return found.payload


def check_end(folder: StreamFolder, journal: Journal, rest: bytes | memoryview) -> Trailer | None:
    """The trailer of the commit that follows the journal's last good entry, if the shard has one.

    Raises if the journal has lost entries that may have been confirmed, and that no trailer can replace.
    """
    journal.check_tail(rest)
    if journal.complete:
        return None
    found = find(folder, journal.map.first, journal.map.size)
    if found is not None and found.follows(journal):
        return found
    if found is not None and found.commit.first > journal.map.end:
        raise journal.damage(f"it ends at offset {journal.map.end}, but offsets to {found.commit.first} were committed")
    interrupted = _is_cut_short(memoryview(rest)) or not any(rest)
    if not interrupted and has_uncovered_record(folder, journal):
        raise journal.damage("its last entry is damaged, and the shard has that entry's records")
    return None


def has_uncovered_record(folder: StreamFolder, journal: Journal) -> bool:
    """Whether a whole record follows the last that the journal covers."""
    try:
        with open(folder.file(journal.map.first, OPEN), "rb") as file:
            file.seek(journal.map.size)
            head = file.read(framing.HEAD.size)
            length = framing.length_in(memoryview(head))
            if length is None or length > os.fstat(file.fileno()).st_size:
                return False
            return framing.payload_at(memoryview(head + file.read(length + framing.FOOT.size)), 0) is not None
    except FileNotFoundError:
        return False


def _is_cut_short(rest: memoryview) -> bool:
    """Whether these bytes are only the start of a record, as a write leaves them that is under way or was stopped."""
    length = framing.length_in(rest)
    return len(rest) <= framing.OVERHEAD or (length is not None and len(rest) < length + framing.OVERHEAD)


def _read(fd: int, position: int, size: int) -> Trailer | None:
    _, length, crc = _HEAD.unpack(os.pread(fd, _HEAD.size, position).ljust(_HEAD.size, b"\0"))
    payload = os.pread(fd, min(length, size - position), position + _HEAD.size)
    if not payload or len(payload) != length or framing.masked_crc(payload) != crc:
        return None
    try:
        commit = pb.Entry.FromString(payload).commit
    except DecodeError:
        return None
    covered = bytes_in(commit.runs.sizes, commit.runs.repeats)
    # Otherwise these bytes are part of a sample.
    return Trailer(payload, commit, position) if commit.position + covered == position else None
