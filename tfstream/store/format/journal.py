"""A shard's journal, as bytes in and bytes out. A sample is committed once the journal names it.

Every journal is opened by `open_journal`, wherever its bytes lie. `replay` also applies all entries, and `read_summary`
reads only the last entry of a complete journal. All damage is raised as `DamagedJournal`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from tfstream.errors import CorruptionError, SchemaError, StorageError
from tfstream.schema import json_form
from tfstream.schema.schema import Schema
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.producer_table import ProducerTable
from tfstream.store.format.record_map import RecordMap, bytes_in, records_in
from tfstream.store.state import STEP, Shard
from tfstream.store.terms import Terms
from tfstream.tfrecord.codec import framing

VERSION = 2
"""The newest version that is read. A journal is written in the oldest version that has its schema's encodings."""
_VERSION_1_ENCODINGS = (None, "raw", "zlib", "tensor", "png", "jpeg")
IDENTITY_BYTES = 16
_LAST_OFFSET = 1 << 62
_LARGEST_SHARD = 1 << 52
_PEEK_BYTES = 4096  # holds most openings and most summaries

_Message = TypeVar("_Message", pb.Header, pb.Entry)
_StandIn = Callable[["Journal", memoryview], "bytes | None"]

ReadAt = Callable[[int, int], "bytes | memoryview"]
"""Takes a position and a length, and gives those bytes of a file. It gives fewer at the file's end."""

# A stream of weights has hundreds of fields, and repeats them in a new journal for each version.
_parsed_schema = functools.lru_cache(maxsize=4)(json_form.loads)


class DamagedJournal(CorruptionError):
    """`what` is the message without the file's name. `position` is the byte at fault, if it is known."""

    what = ""
    position: int | None = None


class UnreadableSchema(SchemaError):
    """A journal's schema passes its checksum, but cannot be loaded. `what` is the message without the file's name."""

    what = ""


def damaged(name: str, what: str, position: int | None = None) -> DamagedJournal:
    error = DamagedJournal(f"{name}: {what}" if position is None else f"{name}, byte {position}: {what}")
    error.what = what
    error.position = position
    return error


class ShardSummary(RecordMap):
    """The record map of a complete shard, with the other facts in its journal's last entry."""

    def __init__(self, name: str, entry: pb.Entry) -> None:
        summary = entry.summary
        super().__init__(summary.first)
        _extend(self, summary.runs, name)
        self.identity = summary.identity
        self.fields = summary.fields
        self.started = summary.started
        self.ended = summary.ended
        self.terms = Terms(entry.terms)

    def describe(self, path: Path | str, index: Path | str, sealed: bool) -> Shard:
        count = self.end - self.first
        return Shard(
            path, index, self.first, count, self.size, sealed, self.fields, self.lost, self.started, self.ended
        )


class Journal:
    """What a journal's bytes say, as far as they have been fed. `size` counts the bytes that were understood."""

    def __init__(self, name: str, data: bytes | memoryview) -> None:
        """Parses the schema and the header, with which `data` begins. `name` is for errors."""
        self.name = name
        view = memoryview(data)
        text = framing.payload_at(view, 0)
        payload = None if text is None else framing.payload_at(view, len(text) + framing.OVERHEAD)
        if text is None or payload is None:
            raise self.damage("its header is damaged", 0)
        self.header = parse(pb.Header(), payload, name)
        if self.header.version > VERSION:
            raise StorageError(
                f"{name} has format version {self.header.version}, and this tfstream reads up to {VERSION}. "
                "Upgrade tfstream"
            )
        if not self.header.version or len(self.header.identity) != IDENTITY_BYTES or self.header.first > _LAST_OFFSET:
            raise self.damage("its header is not valid", 0)
        try:
            self.schema = _parsed_schema(bytes(text))
        except SchemaError as error:
            unreadable = UnreadableSchema(f"{name}: {error}")
            unreadable.what = str(error)
            raise unreadable from None
        self.size = len(text) + len(payload) + 2 * framing.OVERHEAD
        self.map = RecordMap(self.header.first)
        self.producers = ProducerTable(self.header)
        try:
            self.terms = Terms(self.header.terms)
        except CorruptionError as error:
            raise self.damage(str(error), 0) from None
        self.started = self.ended = self.header.time
        self.complete = False

    @property
    def earliest(self) -> int:
        """No commit in this journal is earlier."""
        setbacks = self.header.setbacks
        return setbacks[-1].after if setbacks and setbacks[-1].offset == self.map.first else self.header.time

    @property
    def latest(self) -> int:
        """The next commit in this journal must not be earlier."""
        return self.ended if self.map.end > self.map.first else self.earliest

    def feed(self, data: bytes | memoryview, until: int | None = None, stand_in: _StandIn | None = None) -> None:
        """Applies the entries in `data`, which begins at `size`.

        Stops at a record that is not whole, and before a commit at or past the offset `until`.
        `stand_in` gives the payload that belongs in a bad last record, if there is a copy of it.
        """
        view = memoryview(data)
        base = self.size
        while self.size - base < len(view):
            payload: bytes | memoryview | None = framing.payload_at(view, self.size - base)
            if payload is None and stand_in and (until is None or self.map.end < until):
                payload = stand_in(self, view[self.size - base :])
            if payload is None:
                return
            entry = parse(pb.Entry(), payload, self.name)
            if until is not None and self.map.end >= until and not entry.HasField("summary"):
                return
            self.apply(entry, len(payload) + framing.OVERHEAD)

    def apply(self, entry: pb.Entry, size: int) -> None:
        """Applies one entry, whose record has `size` bytes."""
        commit = entry.commit
        if self.complete:
            raise self.damage("an entry follows the summary")
        if entry.HasField("summary"):
            if entry.summary != self.summary().summary:
                raise self.damage("its summary disagrees with its commits")
            self.complete = True
        else:
            if (commit.first, commit.position) != (self.map.end, self.map.size):
                raise self.damage(f"a commit at offset {commit.first} follows one that ended at {self.map.end}")
            if self.map.end == self.map.first:
                self.started = commit.time
            _extend(self.map, commit.runs, self.name)
            if len(commit.steps) not in (0, (self.map.end - commit.first) * STEP.itemsize):
                raise self.damage("a commit has the wrong number of steps")
            try:
                self.producers.apply(commit, self.map.end)
            except CorruptionError as error:
                raise self.damage(str(error)) from None
            self.terms = self.terms.extended(commit.first, commit.term)
            self.ended = commit.time
        self.size += size

    def check_tail(self, rest: bytes | memoryview) -> None:
        """Raises unless `rest`, the bytes that `feed` left, can be one torn entry.

        An entry is synced before the next is written, so a bad entry with a good entry after it is damage.
        """
        view = memoryview(rest)
        data = np.frombuffer(view, np.uint8)
        if len(data) <= framing.OVERHEAD:
            return
        lengths = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        for position in np.flatnonzero((lengths > 0) & (lengths < len(data))).tolist():
            if framing.payload_at(view, position) is not None:
                raise self.damage("an entry is damaged, and whole ones follow it")

    def damage(self, what: str, position: int | None = None) -> DamagedJournal:
        return damaged(self.name, what, self.size if position is None else position)

    def describe(self, path: Path, index: Path) -> Shard:
        own = self.map
        count = own.end - own.first
        return Shard(
            path, index, own.first, count, own.size, False, len(self.schema), own.lost, self.started, self.ended
        )

    def summary(self) -> pb.Entry:
        """The entry that completes this journal."""
        entry = pb.Entry(size=1, terms=self.terms.since(self.map.first).table)
        entry.summary.CopyFrom(
            pb.Summary(
                identity=self.header.identity,
                first=self.map.first,
                runs=runs_of(*self.map.runs()),
                started=self.started,
                ended=self.ended,
                fields=len(self.schema),
            )
        )
        entry.size = entry.ByteSize() + framing.OVERHEAD
        return entry

    def successor(self) -> pb.Header:
        """The header of the journal that goes on where this one ends."""
        header = pb.Header(
            identity=self.header.identity,
            first=self.map.end,
            time=self.ended,
            finished=self.header.finished,
            terms=self.terms.table,
            setbacks=self.header.setbacks,
            keep=self.header.keep,
        )
        if self.map.end == self.map.first:
            header.boot = self.header.boot
            header.uptime = self.header.uptime
        self.producers.carry(header)
        return header


def opening(schema: Schema, header: pb.Header) -> bytes:
    """The bytes with which a journal begins. Sets the header's version."""
    # Code that does not know an encoding would take the schema for damaged, and its `repair` would replace it.
    header.version = 1 if all(field.encoding in _VERSION_1_ENCODINGS for field in schema.fields.values()) else 2
    return framing.frame(json_form.dumps(schema).encode()) + framing.frame(header.SerializeToString())


def open_journal(name: str, first: int, read: ReadAt) -> Journal:
    """The journal of the shard that begins at offset `first`, with only its schema and header read."""
    data = read(0, _PEEK_BYTES)
    end = 0
    for _ in ("schema", "header"):
        end += (framing.length_in(data[end : end + framing.HEAD.size]) or 0) + framing.OVERHEAD
        if len(data) < end + framing.HEAD.size and len(data) >= _PEEK_BYTES:
            data = read(0, end + _PEEK_BYTES)
    journal = Journal(name, data)
    if journal.header.first != first:
        raise journal.damage(f"it is the journal of offset {journal.header.first}", 0)
    return journal


def replay(name: str, first: int, data: bytes | memoryview) -> Journal:
    """The journal in `data`, with every whole entry applied. `data[journal.size :]` is what was not understood."""
    view = memoryview(data)
    journal = open_journal(name, first, lambda position, size: view[position : position + size])
    journal.feed(view[journal.size :])
    return journal


def read_summary(name: str, first: int, read: ReadAt, size: int) -> ShardSummary:
    """The summary of a complete journal of `size` bytes, from its end alone."""
    data = read(max(0, size - _PEEK_BYTES), min(size, _PEEK_BYTES))
    length = int.from_bytes(data[-8:-4], "little")
    if len(data) < length <= size:
        data = read(size - length, length)
    payload = framing.payload_at(memoryview(data), len(data) - length) if length <= len(data) else None
    entry = None if payload is None else parse(pb.Entry(), payload, name)
    if entry is None or not entry.HasField("summary"):
        raise damaged(name, "its summary is missing or damaged", size)
    if entry.summary.first != first:
        raise damaged(name, f"it is the journal of offset {entry.summary.first}")
    return ShardSummary(name, entry)


def runs_of(sizes: Sequence[int], repeats: Sequence[int]) -> pb.Runs:
    return pb.Runs(sizes=sizes, repeats=repeats if sum(repeats) > len(sizes) else ())


def _extend(shard_map: RecordMap, runs: pb.Runs, name: str) -> None:
    sizes = runs.sizes[:]
    repeats = runs.repeats[:]
    valid = (
        sizes
        and len(repeats) in (0, len(sizes))
        and all(repeats)
        and min(filter(None, sizes), default=framing.OVERHEAD) >= framing.OVERHEAD
        and shard_map.end + records_in(sizes, repeats) < _LAST_OFFSET
        and shard_map.size + bytes_in(sizes, repeats) < _LARGEST_SHARD
    )
    if not valid:
        raise damaged(name, "an entry's record sizes are not valid")
    shard_map.extend(sizes, repeats)


def parse(message: _Message, payload: bytes | memoryview, name: str) -> _Message:
    try:
        message.ParseFromString(bytes(payload))
    except DecodeError:
        raise damaged(name, "a record is not a journal's") from None
    return message
