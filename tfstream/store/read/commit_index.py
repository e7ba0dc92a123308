"""Finds the commits of one journal by offset or by time, so that a request reads about as much as it returns.

The index grows as requests walk through the journal. It notes a checkpoint every few entries, and where the steps of
each large entry lie. Both depend on the journal's bytes alone: threads that walk at the same time note the same, and
need no lock. Only committed entries are noted, and every byte is checked against a CRC each time that it is read.
"""

from __future__ import annotations

import bisect
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfstream.limits import KIB, MIB
from tfstream.schema.batch import Array
from tfstream.schema.schema import Schema
from tfstream.store.format import journal
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.record_map import records_in
from tfstream.store.state import STEP
from tfstream.tfrecord.codec import framing

_CHECKPOINT_ENTRIES = 8
_LARGE_ENTRY = 16 * KIB  # a larger one is parsed once, and then read by the page
_PAGE = 256 * STEP.itemsize
_ENTRY_BYTES = 64  # of a usual entry, without its steps
_MOST_AHEAD = MIB


@dataclass(frozen=True)
class JournalBytes:
    """An open journal, in a root or an archive. `version` changes when the file is replaced."""

    name: str
    first: int
    version: object
    read: journal.ReadAt
    trailer_commit: Callable[[], pb.Commit | None] = lambda: None


class _Commit(NamedTuple):
    first: int
    end: int
    time: int
    size: int  # of its journal entry
    steps: bytes  # empty if it has none, or if they are to be read by the page
    position: int = 0  # of its steps in the journal
    page_crcs: Sequence[int] = ()

    @property
    def weight(self) -> int:
        """A large entry gets a checkpoint on either side."""
        return _CHECKPOINT_ENTRIES if self.size > _LARGE_ENTRY else 1


class CommitIndex:
    def __init__(self, file: JournalBytes) -> None:
        opened = journal.open_journal(file.name, file.first, file.read)
        self.version = file.version
        self.setbacks = [pb.Setback(offset=s.offset, before=s.before, after=s.after) for s in opened.header.setbacks]
        self.previous_time = opened.header.time  # of the last commit before this journal
        self.earliest = opened.earliest
        # Three numbers for each checkpoint: an entry's first offset, its position, and the time of the entry before.
        self._checkpoints = array("q", [file.first, opened.size, -(1 << 63)])
        self._large: dict[int, _Commit] = {}  # by the entry's position
        self._unfinished: _Commit | None = None  # spares the first reader of a large entry from reading it twice

    @property
    def nbytes(self) -> int:
        unfinished = self._unfinished
        page_crcs = 4 * self._checkpoints[-2] // _PAGE
        return (
            8 * len(self._checkpoints)
            + 512 * len(self._large)
            + page_crcs
            + (len(unfinished.steps) if unfinished else 0)
        )

    def steps(self, file: JournalBytes, start: int, stop: int, schema: Schema) -> Array:
        """The steps from `start` up to `stop`, which must all be committed in this journal."""
        buffer = _ReadBuffer(file.read)
        parts: list[bytes | memoryview] = []
        for commit in self._walk(file, buffer, self._last_checkpoint(0, start + 1), stop, stop):
            if commit.end <= start:
                continue
            if (unfinished := self._unfinished) and unfinished.first == commit.first:
                commit = unfinished
            low = max(start - commit.first, 0) * STEP.itemsize
            high = (min(stop, commit.end) - commit.first) * STEP.itemsize
            if commit.steps:
                parts.append(memoryview(commit.steps)[low:high])
            elif commit.page_crcs:
                parts.append(_read_pages(file.name, buffer, commit, low, high))
            else:
                parts.append(_default_step(schema) * ((high - low) // STEP.itemsize))
            if commit.steps and commit.page_crcs:
                self._unfinished = commit if stop < commit.end else None
        steps = np.frombuffer(bytearray().join(parts), STEP)
        if len(steps) < stop - start:
            raise journal.damaged(file.name, f"it ends before offset {stop}")
        return steps

    def times(self, file: JournalBytes, offsets: Array) -> Array:
        """The time of the commit of each of these sorted offsets, which must all be committed in this journal."""
        stop = int(offsets[-1]) + 1
        commits = self._walk(file, _ReadBuffer(file.read), self._last_checkpoint(0, int(offsets[0]) + 1), stop, stop)
        found = np.fromiter(((commit.end, commit.time) for commit in commits), np.dtype((np.int64, 2)))
        if not len(found) or found[-1, 0] < stop:
            raise journal.damaged(file.name, f"it ends before offset {stop}")
        times: Array = found[found[:, 0].searchsorted(offsets, "right"), 1]
        return times

    def first_since(self, file: JournalBytes, time_ns: int, end: int) -> int:
        """The first offset that was committed at or after the time. If none was: where the journal ends, or `end`."""
        number = self._last_checkpoint(2, time_ns)
        offset, *later = self._checkpoints[3 * number : 3 * number + 4 : 3]
        for commit in self._walk(file, _ReadBuffer(file.read), number, end, later[0] if later else end):
            if commit.time >= time_ns:
                return commit.first
            offset = commit.end
        return min(offset, end)

    def _last_checkpoint(self, column: int, bound: int) -> int:
        """The number of the last checkpoint whose value in this column is below `bound`, or else 0."""
        numbers = range(len(self._checkpoints) // 3)
        return bisect.bisect_left(numbers, bound, 1, key=lambda number: self._checkpoints[3 * number + column]) - 1

    def _walk(self, file: JournalBytes, buffer: _ReadBuffer, number: int, end: int, goal: int) -> Iterator[_Commit]:
        """The commits from a checkpoint on, until the offset `end` or the summary. It prefetches up to `goal`."""
        offset, position, time = self._checkpoints[3 * number : 3 * number + 3]
        small_bytes = 0  # of the small entries so far; the prefetch grows with them
        weight = 0  # of the entries since the last checkpoint
        while offset < end:
            commit = self._large.get(position)
            if commit is None:
                ahead = min(max(0, goal - offset) * (STEP.itemsize + _ENTRY_BYTES), small_bytes, _MOST_AHEAD)
                if (commit := self._parse(file, buffer, offset, position, ahead)) is None:
                    return
            if weight + commit.weight > _CHECKPOINT_ENTRIES:
                number += 1
                weight = 0
                self._checkpoints[3 * number : 3 * number + 3] = array("q", [offset, position, time])
            weight += commit.weight
            small_bytes += commit.size if commit.size <= _LARGE_ENTRY else 0
            offset = commit.end
            position += commit.size
            time = commit.time
            yield commit

    def _parse(self, file: JournalBytes, buffer: _ReadBuffer, offset: int, position: int, ahead: int) -> _Commit | None:
        """The commit of `offset`, whose entry lies at `position`. None if the journal's summary lies there."""
        size = (framing.length_in(buffer.get(position, framing.HEAD.size, ahead + KIB)) or 0) + framing.OVERHEAD
        payload = framing.payload_at(buffer.get(position, size), 0)
        if payload is None:
            commit = file.trailer_commit()
        elif (entry := journal.parse(pb.Entry(), payload, file.name)).HasField("summary"):
            return None
        else:
            commit = entry.commit
        count = 0 if commit is None else records_in(commit.runs.sizes, commit.runs.repeats)
        steps = b"" if commit is None else commit.steps
        if commit is None or commit.first != offset or not count or len(steps) not in (0, count * STEP.itemsize):
            raise journal.damaged(file.name, "an entry is damaged", position)
        found = _Commit(offset, offset + count, commit.time, size, steps)
        if payload is None or size <= _LARGE_ENTRY:
            return found
        place = len(payload) - pb.Commit(marks=commit.marks, term=commit.term).ByteSize() - len(steps)
        if steps.startswith(payload[place : place + len(steps)]):  # as long as only those two fields follow the steps
            view = memoryview(steps)
            crcs = array("I", [framing.masked_crc(view[page : page + _PAGE]) for page in range(0, len(view), _PAGE)])
            found = found._replace(position=position + framing.HEAD.size + place, page_crcs=crcs)
            self._large[position] = found._replace(steps=b"")
        return found


class _ReadBuffer:
    """Serves reads at rising positions, mostly from what it has prefetched."""

    def __init__(self, read: journal.ReadAt) -> None:
        self._read = read
        self._position = 0
        self._data = memoryview(b"")

    def get(self, position: int, size: int, ahead: int = 0) -> memoryview:
        data = self._data[position - self._position :]
        if len(data) < size:
            data = self._data = memoryview(self._read(position, size + ahead))
            self._position = position
        return data[:size]


def _read_pages(name: str, buffer: _ReadBuffer, commit: _Commit, low: int, high: int) -> memoryview:
    """The bytes from `low` up to `high` of a large entry's steps."""
    start = low - low % _PAGE
    stop = min(high + -high % _PAGE, (commit.end - commit.first) * STEP.itemsize)
    data = buffer.get(commit.position + start, stop - start)
    for page in range(start, stop, _PAGE):
        if framing.masked_crc(data[page - start :][:_PAGE]) != commit.page_crcs[page // _PAGE]:
            raise journal.damaged(name, "an entry is damaged", commit.position + page)
    return data[low - start : high - start]


def _default_step(schema: Schema) -> bytes:
    """The step of a sample that was stored before the stream had the episode fields."""
    step = np.zeros((), STEP)
    for key in ("episode_id", "step"):
        if schema.fields[key].default is not ...:
            step[key] = schema.fields[key].default.astype(np.int64)
    return step.tobytes()
