"""Appends to one stream, in the order that the disk must see. It has no thread and no timer.

When a method returns, what it did is durable. After an `OSError` the state of the page cache is unknown, so the writer
must be closed and replaced by a new one, which recovers the stream.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tfstream import limits
from tfstream.schema.rows import Buffer
from tfstream.schema.schema import Schema
from tfstream.store.format import journal, trailer
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import JOURNAL, OPEN, StreamFolder
from tfstream.store.format.producer_table import ProducerKey
from tfstream.store.format.record_map import as_runs
from tfstream.store.format.scalar_copy import Scalars
from tfstream.store.fs import clock
from tfstream.store.fs.disk import Disk
from tfstream.store.policy import holds_weights
from tfstream.store.state import STEP
from tfstream.store.terms import new_term
from tfstream.store.write import recovery
from tfstream.store.write.housekeeping.scalar_copies import ScalarCopies
from tfstream.store.write.large_record import LargeRecord
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.framing import FOOT, Records

_REMEMBERED_SETBACKS = 64


@dataclass(frozen=True)
class Piece:
    """Encoded samples. `spans` says whose they are, in order: a producer, its first number, and a count."""

    records: Records | LargeRecord
    spans: Sequence[tuple[ProducerKey, int, int]]
    steps: bytes = b""
    marks: Mapping[tuple[ProducerKey, int], bytes] = field(default_factory=dict)
    """Forwarders' marks, by producer and the number at which a span ends. The commit with that end stores the mark."""
    scalars: Scalars | None = None
    """For the shard's column file. If any piece lacks them, sealing reads the shard."""

    @property
    def size(self) -> int:
        """The bytes that it takes in a shard."""
        return self.records.size if isinstance(self.records, LargeRecord) else len(self.records.data)

    @property
    def memory(self) -> int:
        """The bytes that it holds until it is written."""
        return self.records.row_bytes if isinstance(self.records, LargeRecord) else len(self.records.data)

    def slice(self, start: int, stop: int) -> Piece:
        spans = []
        at = 0
        for key, number, count in self.spans:
            low = max(start, at)
            high = min(stop, at + count)
            if low < high:
                spans.append((key, number + low - at, high - low))
            at += count
        steps = self.steps[start * STEP.itemsize : stop * STEP.itemsize]
        scalars = self.scalars and self.scalars.slice(start, stop)
        return Piece(self.records.slice(start, stop), spans, steps, self.marks, scalars)


def _writes(group: Sequence[Piece], last: bytes) -> Iterator[list[Buffer]]:
    """The records of a group, and then `last`, as the buffers of each write. Only a large record takes several."""
    buffers: list[Buffer] = []
    for piece in group:
        if isinstance(piece.records, LargeRecord):
            for parts in piece.records.drain():
                yield buffers + parts
                buffers = []
        else:
            buffers.append(piece.records.data.data)
    yield [*buffers, last]


class ShardWriter:
    """The caller holds the stream's lock. `completed` gets the first offset of each shard that is ready for sealing.

    `resumed` is the newest journal, known to be just as a writer left it after a call that succeeded. This writer then
    goes on in that one's term, and recovers nothing.
    """

    def __init__(
        self,
        folder: StreamFolder,
        disk: Disk,
        completed: Callable[[int], None],
        clock: Callable[[], int] = time.time_ns,
        *,
        resumed: Journal | None = None,
        scalars: ScalarCopies | None = None,
    ) -> None:
        self._folder = folder
        self._disk = disk
        self._completed = completed
        self._clock = clock
        self._scalars = scalars
        self._journal_fd: int | None = None
        self._shard_fd: int | None = None
        # Whether the open shard ends in a copy of the last journal entry.
        self._has_trailer = resumed is not None and resumed.map.size > 0
        self._term = (resumed.terms.before(resumed.map.end) if resumed else 0) or new_term()
        self._committed_at: int | None = None  # the uptime at the last commit
        self._journal = resumed or recovery.recover(folder, disk)
        if self._journal is not None and self._journal.complete:
            self._begin(self._journal.schema, self._successor())
        self._status: os.stat_result | None = None
        self._last_crc = b""  # of the journal's last record
        if self.exists:
            self._status, self._last_crc = self._inspect_journal()
        for first in () if resumed else folder.scan()[OPEN]:
            if first < self.journal.map.first:
                completed(first)

    @property
    def exists(self) -> bool:
        return self._journal is not None

    @property
    def journal(self) -> Journal:
        """The newest journal."""
        assert self._journal is not None
        return self._journal

    @property
    def has_open_files(self) -> bool:
        return self._journal_fd is not None

    def in_place(self) -> bool:
        """False if the journal was deleted, moved or replaced. Writes could still succeed, but would be lost.

        Safe on another thread. It is False by mistake while the writer is at work, and after a `touch`.
        """
        known = self._status
        if known is None:
            return True
        try:
            found = os.stat(self.journal.name)
        except FileNotFoundError:
            return False
        # Once the journal is closed and deleted, another file can get its inode number.
        unchanged = (found.st_size, found.st_mtime_ns) == (known.st_size, known.st_mtime_ns)
        return os.path.samestat(known, found) and (self.has_open_files or unchanged)

    def check_place(self) -> None:
        """Raises `FileNotFoundError` if the journal was really deleted, moved or replaced."""
        if self._status is None or self.in_place():
            return
        found, last_crc = self._inspect_journal()
        if not os.path.samestat(self._status, found) or (found.st_size, last_crc) != (
            self.journal.size,
            self._last_crc,
        ):
            raise FileNotFoundError(errno.ENOENT, "its files were removed", self.journal.name)
        self._status = found  # only its time has changed

    def set_schema(self, schema: Schema, identity: bytes | None = None) -> None:
        """Creates the stream, or starts a new shard: all records of a shard have the same fields."""
        if self._journal is None:
            identity = identity or os.urandom(journal.IDENTITY_BYTES)
            self._begin(schema, pb.Header(identity=identity, time=self._clock()))
        else:
            self.check_place()
            self.rotate()
            self._begin(schema, self.journal.successor())

    def set_keep(self, keep: int) -> None:
        """Stores how many versions a stream of weights keeps, so that the bound holds with no publisher connected."""
        if keep != self.journal.header.keep:
            self.check_place()
            self.rotate()
            header = self.journal.successor()
            header.keep = keep
            self._begin(self.journal.schema, header)

    def finish(self) -> None:
        self.check_place()
        self.rotate()
        header = self.journal.successor()
        header.finished = True
        self._begin(self.journal.schema, header)

    def append(self, pieces: Sequence[Piece], shard_bytes: int) -> None:
        """Commits the pieces: as one group, or as one for each shard that they reach."""
        if len(self.journal.producers) >= 3 * limits.REMEMBERED_PRODUCERS:
            self.rotate()  # only a new header forgets producers
        self._note_setback()
        if holds_weights(self.journal.schema):
            self._append_versions(pieces, shard_bytes)
            return
        group: list[Piece] = []
        used = self.journal.map.size
        for piece in pieces:
            while used + piece.size > shard_bytes:
                sizes = piece.records.sizes[: shard_bytes // framing.OVERHEAD + 1]
                fit = max(int(np.cumsum(sizes).searchsorted(shard_bytes - used, "right")), 0 if used else 1)
                self._commit([*group, piece.slice(0, fit)] if fit else group)
                self.rotate()
                piece = piece.slice(fit, len(piece.records))
                group = []
                used = 0
            if len(piece.records):
                group.append(piece)
                used += piece.size
        self._commit(group)

    def rotate(self) -> None:
        """Completes the open shard, if it holds anything, and begins the next."""
        old = self.journal
        if old.map.end > old.map.first:
            self._check_before_opening()
            if self._has_trailer:
                if self._shard_fd is None:
                    self._shard_fd = self._disk.open(self._folder.file(old.map.first, OPEN))
                self._disk.truncate(self._shard_fd, old.map.size)
                self._disk.sync(self._shard_fd)
                self._has_trailer = False
            summary = old.summary()
            self._write_entry(summary, summary.SerializeToString())
            self._begin(old.schema, self._successor())
            if old.map.size:
                self._completed(old.map.first)

    def close(self) -> None:
        """Closes the files. The next write opens them again."""
        with contextlib.ExitStack() as closing:
            journal_fd = self._journal_fd
            for fd in (journal_fd, self._shard_fd):
                if fd is not None:
                    closing.callback(self._disk.close, fd)
            self._journal_fd = self._shard_fd = None
            if journal_fd is not None:
                self._status = os.fstat(journal_fd)

    def _append_versions(self, pieces: Sequence[Piece], shard_bytes: int) -> None:
        """Commits each by itself, so that a producer's `end` in the journal says exactly which version it stored."""
        for piece in pieces:
            for index in range(len(piece.records)):
                version = piece.slice(index, index + 1)
                shard = self.journal.map
                if shard.size + version.size > shard_bytes or 0 < self.journal.header.keep <= shard.end - shard.first:
                    self.rotate()
                self._commit([version])

    def _inspect_journal(self) -> tuple[os.stat_result, bytes]:
        """The status of the file that has the journal's name, and its bytes where the last record's CRC belongs."""
        with open(self.journal.name, "rb", buffering=0) as file:
            return os.fstat(file.fileno()), os.pread(file.fileno(), FOOT.size, self.journal.size - FOOT.size)

    def _check_before_opening(self) -> None:
        """Files are opened by name, and the name may belong to another stream by now."""
        if not self.has_open_files:
            self.check_place()

    def _successor(self) -> pb.Header:
        """The header that follows a complete shard."""
        header = self.journal.successor()
        header.boot = clock.BOOT
        header.uptime = self._committed_at or clock.uptime()
        return header

    def _note_setback(self) -> None:
        """Begins a shard if the clock has gone back. After a small step, or with an unset clock, times only stall."""
        now = self._clock()
        if not clock.EARLIEST <= now < self.journal.latest - clock.SECOND:
            return
        self.check_place()
        self.rotate()
        header = self.journal.successor()
        earlier = [each for each in self.journal.header.setbacks if each.offset < header.first]
        del header.setbacks[:]
        header.setbacks.extend(earlier[1 - _REMEMBERED_SETBACKS :])
        header.setbacks.add(offset=header.first, before=header.time, after=now)
        self._begin(self.journal.schema, header)

    def _commit(self, group: Sequence[Piece]) -> None:
        if not group:
            return
        disk = self._disk
        current = self.journal
        self._check_before_opening()
        if self._shard_fd is None:
            self._shard_fd = disk.open(self._folder.file(current.map.first, OPEN), fresh=not current.map.size)
            if not current.map.size:
                disk.sync_folder(self._folder.path)
        entry = pb.Entry(commit=self._describe(group))
        payload = entry.SerializeToString()
        start = position = current.map.size
        try:
            for buffers in _writes(group, trailer.pack(payload)):
                if start < position:
                    disk.write_back(self._shard_fd, start, position)
                disk.write(self._shard_fd, position, buffers)
                start = position
                position += sum(map(len, buffers))
            disk.sync(self._shard_fd)
        except OSError:
            # Nobody has seen this commit. If it stayed, recovery would have to copy the shard on a failing disk.
            with contextlib.suppress(OSError):
                disk.truncate(self._shard_fd, current.map.size)
            raise
        self._has_trailer = True
        self._write_entry(entry, payload)
        self._committed_at = clock.uptime()
        if self._scalars is not None:
            self._scalars.add(current, entry.commit.first, [piece.scalars for piece in group])

    def _describe(self, group: Sequence[Piece]) -> pb.Commit:
        current = self.journal
        commit = pb.Commit(
            first=current.map.end,
            position=current.map.size,
            time=max(self._clock(), current.latest),
            runs=journal.runs_of(*as_runs(np.concatenate([piece.records.sizes for piece in group]))),
            steps=b"".join([piece.steps for piece in group]),
            term=self._term,
        )
        numbers = {key: number + count for piece in group for key, number, count in piece.spans}
        marks = {
            key: mark
            for piece in group
            if piece.marks
            for key, number, count in piece.spans
            if (mark := piece.marks.get((key, number + count)))
        }
        current.producers.note(commit, numbers, marks)
        return commit

    def _write_entry(self, entry: pb.Entry, payload: bytes) -> None:
        current = self.journal
        record = framing.frame(payload)
        if self._journal_fd is None:
            self._journal_fd = self._disk.open(self._folder.file(current.map.first, JOURNAL))
        self._disk.write(self._journal_fd, current.size, [record])
        self._disk.sync(self._journal_fd)
        self.check_place()
        current.apply(entry, len(record))
        self._last_crc = record[-FOOT.size :]

    def _begin(self, schema: Schema, header: pb.Header) -> None:
        """Starts a journal, or replaces one that has no commit."""
        self.close()
        path = self._folder.file(header.first, JOURNAL)
        data = journal.opening(schema, header)
        self._disk.replace(path, [data])
        self._journal = Journal(str(path), data)
        self._status = os.stat(path)
        self._last_crc = data[-FOOT.size :]
