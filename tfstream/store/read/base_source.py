"""A stream of shards and journals, as a `Source`, wherever they lie. Subclasses do all the reading of bytes."""

from __future__ import annotations

import bisect
import os
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from tfstream.errors import ExpiredError, RefusedError, SchemaError
from tfstream.limits import MIB
from tfstream.schema.batch import Array
from tfstream.store.format.record_map import RecordMap
from tfstream.store.read.episode_steps import OpenJournal, StepCursor
from tfstream.store.read.summary_cache import Summary
from tfstream.store.read.time_search import TimeSearch
from tfstream.store.source import Source
from tfstream.store.state import STEP, Shard, StreamState, has_steps
from tfstream.tfrecord.codec.framing import Records

BLOCK_BYTES = 4 * MIB  # repays the decoder's fixed cost, and stays in the processor's last cache
_STEPS = 1 << 18

Part = tuple[RecordMap, Array, Array, Array]
"""Records of one shard: where each ends in the result, where it lies in the shard, and its size."""


class Contents(Protocol):
    """What is known of the journals. `firsts` are the shards' first offsets, sorted."""

    state: StreamState | None
    firsts: list[int]

    def summary_of(self, first: int) -> Summary: ...


class BaseSource(Source):
    """Threads may share a view: they take turns at its catalog, but not at reading records."""

    _catalog: Contents

    def __init__(self, name: str) -> None:
        self.name = name
        self._steps = StepCursor()
        self._locks = {os.getpid(): threading.RLock()}

    @property
    def state(self) -> StreamState | None:
        return self._catalog.state

    def read(
        self,
        start: int,
        stop: int,
        keys: Sequence[str] | None = None,
        wait: float = 0.0,
        *,
        max_bytes: int | None = None,
        max_count: int | None = None,
    ) -> Records:
        state = self.state
        if state is None or start >= state.end:
            state = self.refresh(start + 1, wait)
        if state is None or start >= min(stop, state.end):
            return Records.join([])
        with self._errors(start):
            with self._lock:
                shard_map = self._map_with(start)
                position, sizes = shard_map.span(
                    start, min(stop, start + (max_count or stop)), max_bytes or BLOCK_BYTES
                )
                if not len(sizes):
                    raise self._lost(shard_map, start)
            return self._read(shard_map, position, sizes, range(start, stop))

    def take(self, offsets: Array, keys: Sequence[str] | None = None, max_bytes: int | None = None) -> Records:
        """With `max_bytes`, gives only the first records that fit, and at least one."""
        if not len(offsets):
            return Records.join([])
        low, high = self._extent(offsets)
        with self._errors(low):
            with self._lock:
                groups, places, sizes = self._locate(offsets, low, high)
            ends = np.cumsum(sizes)
            if max_bytes is not None and ends[-1] > max_bytes and len(offsets) > 1:
                return self.take(offsets[: max(1, int(ends.searchsorted(max_bytes, "right")))])
            data = np.empty(int(ends[-1]), np.uint8)
            self._gather(data, [(shard_map, ends[own], places[own], sizes[own]) for shard_map, own in groups])
        return Records(data, sizes)

    def steps(self, start: int, stop: int) -> Array:
        state = self.state if self.state is not None and start < self.state.end else self.refresh()
        if state is None or start >= min(stop, state.end):
            return np.empty(0, STEP)
        if not has_steps(state.schema):
            raise SchemaError(f"{self.name} has no episodes: it needs the integer fields episode_id and step")
        with self._lock, self._errors(start):
            shard_map = self._map_with(start)
            stop = min(stop, shard_map.end, start + _STEPS, *(low for low, high in shard_map.gaps() if high > start))
            if stop <= start:
                raise self._lost(shard_map, start)
            return self._steps.read(self._journal, shard_map.first, start, stop, state)

    def offset_at(self, time_ns: int) -> int:
        while True:
            state = self.refresh()
            if state is None:
                return 0
            try:
                with self._lock, self._errors(state.first):
                    catalog = self._catalog
                    search = TimeSearch(list(catalog.firsts), state.end, catalog.summary_of, self._journal)
                    return search.offset_at(time_ns)
            except ExpiredError:
                continue

    def shards(self, start: int = 0, most: int | None = None) -> list[Shard]:
        if self.refresh() is None:
            return []
        found: list[Shard] = []
        with self._lock:
            firsts = self._catalog.firsts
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
        """Names what an `OSError` means while `offset` is being read."""

    @abstractmethod
    def _map_with(self, offset: int) -> RecordMap:
        """The map that has this offset, which lies before the stream's end."""

    @abstractmethod
    def _read(self, shard_map: RecordMap, position: int, sizes: Array, wanted: range) -> Records:
        """Records of these sizes from `position`, or at least the first. The caller means to go on through `wanted`."""

    @abstractmethod
    def _gather(self, data: Array, parts: list[Part]) -> None:
        """Fills `data`."""

    @abstractmethod
    def _journal(self, first: int) -> OpenJournal: ...

    @abstractmethod
    def _describe(self, first: int) -> Shard: ...

    @property
    def _lock(self) -> threading.RLock:
        # A lock that another thread held at a fork would stay held in the child.
        return self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), threading.RLock())

    def _extent(self, offsets: Array) -> tuple[int, int]:
        """The lowest and the highest of offsets that the stream must have reached."""
        low, high = int(offsets.min()), int(offsets.max())
        state = self.state
        if state is None or high >= state.end:
            state = self.refresh()
        if state is None or low < 0 or high >= state.end:
            end = state.end if state else 0
            raise RefusedError(f"{self.name} has no offset {low if low < 0 else high}: it ends at {end}")
        return low, high

    def _locate(self, offsets: Array, low: int, high: int) -> tuple[list[tuple[RecordMap, Any]], Array, Array]:
        """For each shard, which of the offsets it has. For each offset, its position and size."""
        shard_map = self._map_with(low)
        groups: list[tuple[RecordMap, Any]] = []
        if high < shard_map.end:
            groups.append((shard_map, slice(None)))
            places, sizes = shard_map.locate(offsets)
        else:
            order = np.argsort(offsets)
            ordered, places, sizes, done = offsets[order], np.empty_like(offsets), np.empty_like(offsets), 0
            while done < len(order):
                shard_map = self._map_with(int(ordered[done]))
                stop = int(ordered.searchsorted(shard_map.end))
                members = order[done:stop]
                places[members], sizes[members] = shard_map.locate(ordered[done:stop])
                groups.append((shard_map, members))
                done = stop
        if not sizes.all():
            offset = int(offsets[sizes.argmin()])
            raise self._lost(self._map_with(offset), offset)
        return groups, places, sizes

    def _expired(self, offset: int, first: int) -> ExpiredError:
        return ExpiredError(f"{self.name}: retention has deleted offsets {offset} to {first}", offset, first)

    def _lost(self, shard_map: RecordMap, offset: int) -> ExpiredError:
        stop = next(high for _, high in shard_map.gaps() if high > offset)
        return ExpiredError(f"{self.name}: offsets {offset} to {stop} were lost to damage", offset, stop)


def runs_of(ends: Array, places: Array, sizes: Array) -> tuple[Iterator[tuple[int, int, int]], int]:
    """Joins records that are neighbours on both sides. Gives each run's place, size and start, and their count."""
    starts = ends - sizes
    apart = (places[1:] != places[:-1] + sizes[:-1]) | (starts[1:] != ends[:-1])
    heads, tails = np.append(True, apart), np.append(apart, True)
    starts = starts[heads]
    return zip(places[heads].tolist(), (ends[tails] - starts).tolist(), starts.tolist(), strict=True), len(starts)
