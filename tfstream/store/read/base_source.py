"""A stream of shards and journals as a `Source`: it turns offsets into byte ranges, and subclasses read the bytes.

Threads may share a source. Its lock is held to catch up with the writer, and never to read records, steps or summaries.
"""

from __future__ import annotations

import bisect
import functools
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from tfstream.errors import ExpiredError, RefusedError, SchemaError, StorageError
from tfstream.limits import MIB
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema
from tfstream.store.format.column_file import BadColumnFile, Found
from tfstream.store.format.journal import ShardSummary
from tfstream.store.format.record_map import RecordMap
from tfstream.store.read.commit_index import CommitIndex, JournalBytes
from tfstream.store.read.shard_cache import ShardCache
from tfstream.store.read.time_search import TimeSearch
from tfstream.store.scalars import ScalarDecoders, damaged
from tfstream.store.source import Source, add_gap
from tfstream.store.state import STEP, Shard, StreamState, has_steps
from tfstream.tfrecord.codec import scratch
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.codec.stored_record import StoredRecord

_BLOCK_BYTES = 4 * MIB  # repays the decoder's fixed cost, and stays in the processor's last cache
_MOST_STEPS = 1 << 18
_TRIES = 8

_Method = TypeVar("_Method", bound=Callable[..., Any])


class ShardPart(NamedTuple):
    """The records of a `take` that lie in one shard."""

    map: RecordMap
    ends: Array  # in the result
    positions: Array  # in the shard
    sizes: Array

    def runs(self) -> list[tuple[int, int, int]]:
        """Joins records that are adjacent in both. Gives each run's position, its size, and its start in the result."""
        _, ends, positions, sizes = self
        starts = ends - sizes
        apart = (positions[1:] != positions[:-1] + sizes[:-1]) | (starts[1:] != ends[:-1])
        heads = np.append(True, apart)
        lengths = ends[np.append(apart, True)] - starts[heads]
        return list(zip(positions[heads].tolist(), lengths.tolist(), starts[heads].tolist(), strict=True))


class KnownJournals(Protocol):
    """What is known of a stream's journals. `firsts` are the shards' first offsets, sorted."""

    indexes: ShardCache[CommitIndex]

    @property
    def state(self) -> StreamState | None: ...
    @property
    def firsts(self) -> list[int]: ...
    def refresh(self) -> StreamState | None: ...
    def summary_of(self, first: int) -> ShardSummary: ...


class Oversize(Exception):
    """The record at `offset` is larger than the caller wants to have in memory. It can use `open_record`."""

    def __init__(self, offset: int) -> None:
        super().__init__(offset)
        self.offset = offset


class FileReplaced(StorageError):
    """A file is not the one that was opened, or that a record map was made from."""


def retried(method: _Method) -> _Method:
    """Reopens the stream and starts the call again, when a repair or a recovery has replaced a file under it."""

    @functools.wraps(method)
    def call(source: BaseSource, /, *arguments: Any, **options: Any) -> Any:
        for _ in range(_TRIES):
            try:
                return method(source, *arguments, **options)
            except FileReplaced as error:
                why = str(error)
                with source._lock, suppress(OSError):  # the next try names what is wrong
                    source.close()
                    source._journals.refresh()
        raise StorageError(why)

    return cast(_Method, call)


class BaseSource(Source):
    _journals: KnownJournals

    def __init__(self, name: str) -> None:
        self.name = name
        self._scalars = ScalarDecoders(name)
        self._locks = {os.getpid(): threading.RLock()}

    @property
    def state(self) -> StreamState | None:
        return self._journals.state

    @retried
    def read(
        self,
        start: int,
        stop: int,
        keys: Sequence[str] | None = None,
        wait: float = 0.0,
        *,
        max_bytes: int | None = None,
        strict: bool = False,
    ) -> Records:
        """If `strict`, raises `Oversize` when even the first record is over `max_bytes`."""
        state = self._reaching(start, start + 1, wait)
        if state is None or start >= min(stop, state.end):
            return Records.join([])
        with self._errors(start):
            shard_map = self._map_with(start)
            position, sizes = self._span(shard_map, start, min(stop, state.end), max_bytes or _BLOCK_BYTES)
            if strict and sizes[0] > (max_bytes or _BLOCK_BYTES):
                raise Oversize(start)
            return self._read(shard_map, position, sizes, range(start, stop))

    @retried
    def take(self, offsets: Array, keys: Sequence[str] | None = None, max_bytes: int | None = None) -> Records:
        """With `max_bytes`, gives only the first records that fit. If none does, raises `Oversize`."""
        if not len(offsets):
            return Records.join([])
        low, high = self._extent(offsets)
        with self._errors(low):
            groups, positions, sizes = self._locate(offsets, low, high)
            ends = np.cumsum(sizes)
            if max_bytes is not None and ends[-1] > max_bytes:
                if ends[0] > max_bytes:
                    raise Oversize(int(offsets[0]))
                return self.take(offsets[: int(ends.searchsorted(max_bytes, "right"))])
            data = scratch.empty(int(ends[-1]))
            self._gather(data, [ShardPart(own, ends[rows], positions[rows], sizes[rows]) for own, rows in groups])
        return Records(data, sizes)

    @retried
    def steps(self, start: int, stop: int) -> Array:
        state = self._reaching(start)
        if state is None or start >= min(stop, state.end):
            return np.empty(0, STEP)
        if not has_steps(state.schema):
            raise SchemaError(f"{self.name} has no episodes: it needs the integer fields episode_id and step")
        with self._errors(start):
            shard_map = self._map_with(start)
            gap_starts = (low for low, high in shard_map.gaps() if high > start)
            stop = min(stop, state.end, shard_map.end, start + _MOST_STEPS, *gap_starts)
            if stop <= start:
                raise self._lost(shard_map, start)
            with self._commits_of(shard_map.first) as (index, file):
                return index.steps(file, start, stop, state.schema)

    @retried
    def open_record(self, offset: int) -> StoredRecord:
        """One record, to be read in pieces. In a root it stays readable for a while after retention has deleted it."""
        self._extent(np.array([offset]))
        with self._errors(offset):
            shard_map = self._map_with(offset)
            position, sizes = self._span(shard_map, offset, offset + 1, 0)
            read_into = self._open_record(shard_map, position, int(sizes[0])).read_into

        def read_or_explain(buffer: Array, position: int) -> None:
            with self._errors(offset):
                read_into(buffer, position)

        return StoredRecord(int(sizes[0]), read_or_explain)

    @retried
    def columns(self, start: int, stop: int, keys: Sequence[str], *, strict: bool = False) -> Columns:
        """If `strict`, raises `Oversize` rather than go through a record of over 4 MiB."""
        state = self._reaching(start)
        if state is None or start >= min(stop, state.end):
            return self._scalars.decode(state.schema if state else None, keys, Records.join([]), start)
        chosen = self._scalars.of(state.schema, keys).schema
        stop = min(stop, state.end, start + chosen.affordable)
        with self._errors(start):
            shard_map = self._map_with(start)
            if (found := self._kept_columns(shard_map, start, stop, state.schema, chosen)) is not None:
                return found
            position, sizes = self._span(shard_map, start, stop, _BLOCK_BYTES)
            if sizes[0] <= _BLOCK_BYTES:
                with self._glance(shard_map, position, sizes, range(start, stop)) as records:
                    return self._scalars.decode(state.schema, keys, records, start)
        if strict:
            raise Oversize(start)
        record = self.open_record(start)
        try:
            return self._scalars.decode(state.schema, keys, record.assemble(record.outline(keys)), start)
        except BadRecord as error:
            raise damaged(self.name, start, error) from None

    @retried
    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        state = self._reaching(stop - 1)
        if state is None:
            return []
        found: list[tuple[int, int]] = []
        offset = max(start, state.first)
        stop = min(stop, state.end)
        while offset < stop:
            try:
                with self._errors(offset):
                    shard_map = self._map_with(offset)
            except ExpiredError as error:
                if self.state and offset >= self.state.first:
                    add_gap(found, offset, min(error.stop, stop))
                offset = error.stop
                continue
            for low, high in shard_map.gaps():
                add_gap(found, max(low, offset), min(high, stop))
            offset = shard_map.end
        return found

    @retried
    def times(self, offsets: Array) -> Array:
        times = np.full(len(offsets), -1, np.int64)
        state = self._reaching(int(offsets[-1])) if len(offsets) else None
        done, stop = offsets.searchsorted([state.first, state.end]).tolist() if state else (0, 0)
        while done < stop:
            offset = int(offsets[done])
            try:
                with self._errors(offset):
                    shard_map = self._map_with(offset)
                    own = offsets[done : min(stop, int(offsets.searchsorted(shard_map.end)))]
                    with self._commits_of(shard_map.first) as (index, file):
                        found = index.times(file, own)
                times[done : done + len(own)] = np.where(shard_map.locate(own)[1], found, -1)
                done += len(own)
            except ExpiredError as error:
                done = int(offsets.searchsorted(error.stop))
        return times

    def shards_end(self, start: int, count: int) -> int:
        """Where `count` shards end, from the one that has `start` on: a bound for the work of one request."""
        firsts = self._journals.firsts
        place = bisect.bisect_right(firsts, start) + count - 1
        return firsts[place] if place < len(firsts) else 1 << 62

    @retried
    def offset_at(self, time_ns: int) -> int:
        while (state := self.refresh()) is not None:
            search = TimeSearch(self._journals.firsts, state.end, self._journals.summary_of, self._commits_of)
            with suppress(ExpiredError), self._errors(state.first):
                return search.offset_at(time_ns)
        return 0

    @retried
    def shards(self, start: int = 0, most: int | None = None) -> list[Shard]:
        if self.refresh() is None:
            return []
        found: list[Shard] = []
        firsts = self._journals.firsts
        for first in firsts[max(0, bisect.bisect_right(firsts, start) - 1) :]:
            try:
                with self._errors(first):
                    shard = self._describe(first)
            except ExpiredError:
                found = [kept for kept in found if self.state and kept.first >= self.state.first]
                continue
            if shard.count and shard.first + shard.count > start:
                found.append(shard)
            if len(found) == most:
                break
        return found

    @abstractmethod
    def _errors(self, offset: int | None) -> AbstractContextManager[None]:
        """Translates an `OSError` that comes while `offset` is being read."""

    @abstractmethod
    def _map_with(self, offset: int) -> RecordMap:
        """The record map that has this offset, which lies before the stream's end."""

    @abstractmethod
    def _read(self, shard_map: RecordMap, position: int, sizes: Array, wanted: range) -> Records:
        """Records of these sizes from `position`, or at least the first. The caller means to go on through `wanted`."""

    @contextmanager
    def _glance(self, shard_map: RecordMap, position: int, sizes: Array, wanted: range) -> Iterator[Records]:
        """As `_read`, for records that are used only inside the block, and so need not be a copy."""
        yield self._read(shard_map, position, sizes, wanted)

    @abstractmethod
    def _open_record(self, shard_map: RecordMap, position: int, size: int) -> StoredRecord: ...

    @abstractmethod
    def _stored_columns(self, shard_map: RecordMap, start: int, stop: int, fields: Mapping[str, Field]) -> Found:
        """As `ColumnFile.columns`. None if the shard has no column file."""

    @abstractmethod
    def _gather(self, data: Array, parts: list[ShardPart]) -> None:
        """Fills `data`. The parts come oldest first."""

    @abstractmethod
    def _journal_bytes(self, first: int) -> AbstractContextManager[JournalBytes]: ...

    @abstractmethod
    def _describe(self, first: int) -> Shard: ...

    @property
    def _lock(self) -> threading.RLock:
        # A lock that another thread held at a fork would stay held in the child.
        return self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), threading.RLock())

    def _reaching(self, offset: int, until: int = 0, wait: float = 0.0) -> StreamState | None:
        """The state, refreshed unless it is known to have this offset."""
        state = self.state
        return state if state is not None and offset < state.end else self.refresh(until, wait)

    def _kept_columns(
        self, shard_map: RecordMap, start: int, stop: int, schema: Schema, chosen: Schema
    ) -> Columns | None:
        """The columns from `start` on, if they can be had without the records."""
        later = set(list(schema.fields)[shard_map.fields :]) if isinstance(shard_map, ShardSummary) else set()
        stored = {key: field for key, field in chosen.fields.items() if key not in later}
        try:
            kept = self._stored_columns(shard_map, start, stop, stored)
        except (OSError, BadColumnFile):
            return None
        if kept is None:
            return None
        count, found = kept
        return {key: found[key] if key in found else np.repeat(f.default, count) for key, f in chosen.fields.items()}

    def _span(self, shard_map: RecordMap, start: int, stop: int, max_bytes: int) -> tuple[int, Array]:
        """As `RecordMap.span`, but raises if `start` was lost."""
        position, sizes = shard_map.span(start, stop, max_bytes)
        if not len(sizes):
            raise self._lost(shard_map, start)
        return position, sizes

    @contextmanager
    def _commits_of(self, first: int) -> Iterator[tuple[CommitIndex, JournalBytes]]:
        indexes = self._journals.indexes
        with self._journal_bytes(first) as file:
            index = indexes.get(first)
            if index is None or index.version != file.version:
                index = indexes.add(first, CommitIndex(file))
            yield index, file
        indexes.get(first)  # counts what the index has gained

    def _extent(self, offsets: Array) -> tuple[int, int]:
        """The lowest and the highest of these offsets. Raises unless the stream has reached them all."""
        low = int(offsets.min())
        high = int(offsets.max())
        state = self._reaching(high)
        if state is None or low < 0 or high >= state.end:
            end = state.end if state else 0
            raise RefusedError(f"{self.name} has no offset {low if low < 0 else high}: it ends at {end}")
        return low, high

    def _locate(self, offsets: Array, low: int, high: int) -> tuple[list[tuple[RecordMap, Any]], Array, Array]:
        """For each shard, the rows of `offsets` that it has. For each offset, its position and its size."""
        shard_map = self._map_with(low)
        if high < shard_map.end and (found := shard_map.locate(offsets))[1].all():
            return [(shard_map, slice(None))], *found
        groups: list[tuple[RecordMap, Any]] = []
        positions = np.empty_like(offsets)
        sizes = np.empty_like(offsets)
        order = np.argsort(offsets)
        ordered = offsets[order]
        done = 0
        while done < len(order):
            shard_map = self._map_with(int(ordered[done]))
            stop = int(ordered.searchsorted(shard_map.end))
            rows = order[done:stop]
            positions[rows], sizes[rows] = shard_map.locate(ordered[done:stop])
            groups.append((shard_map, rows))
            done = stop
        if not sizes.all():
            offset = int(offsets[sizes.argmin()])
            raise self._lost(self._map_with(offset), offset)
        return groups, positions, sizes

    def _lost(self, shard_map: RecordMap, offset: int) -> ExpiredError:
        stop = next(high for _, high in shard_map.gaps() if high > offset)
        return ExpiredError(f"{self.name}: offsets {offset} to {stop} were lost to damage", offset, stop)
