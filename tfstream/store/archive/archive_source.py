"""A stream in an archive, as a `Source`. It holds whole shards only, so it ends where the last upload did."""

from __future__ import annotations

import bisect
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import CorruptionError, Error, ExpiredError, RefusedError, StorageError
from tfstream.objects.backend import Entry
from tfstream.objects.bucket import Bucket
from tfstream.objects.prefetch import Gatherer, ReadAhead
from tfstream.objects.workers import DOWNLOADS
from tfstream.schema.batch import Array
from tfstream.store.archive.listing import ArchiveListing
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import INDEX, JOURNAL, SEALED, check_name, is_name, parse_file_name
from tfstream.store.format.record_map import RecordMap
from tfstream.store.fs import named_readers
from tfstream.store.read.base_source import BaseSource, Part, runs_of
from tfstream.store.state import Shard, StreamState
from tfstream.tfrecord.codec.framing import Records

_POLL_SECONDS = 1.0  # every listing is paid for


class ArchiveSource(BaseSource):
    """A reader in order is served from memory, ahead of its calls. Other reads go through the host's cache.

    With `shared`, all reads go through the cache, so that many readers at different offsets cost no memory.
    """

    downloads_to_cache = True
    _catalog: ArchiveListing

    def __init__(self, objects: Bucket, name: str, *, shared: bool = False) -> None:
        super().__init__(name)
        self._objects, self._shared = objects, shared
        self._catalog = ArchiveListing(objects, name)
        self._gatherer = Gatherer(objects)
        self._polled = -math.inf
        self._ahead: ReadAhead[int] | None = None
        self._data = np.empty(0, np.uint8)  # downloaded, from the offset `_next` up to `_until`
        self._next = self._until = self._planned = 0

    @property
    def catalog(self) -> ArchiveListing:
        return self._catalog

    def refresh(self, until: int = 0, wait: float = 0.0) -> StreamState | None:
        """A caller that waits for an offset polls in a loop, so such calls list only now and then."""
        deadline = time.monotonic() + wait
        while True:
            state = self.state
            polling = (wait > 0 or until > 0) and (state is None or state.end < until) and not self._shared
            if not polling or time.monotonic() - self._polled >= _POLL_SECONDS:
                state = self.relist()
                self._polled = time.monotonic() if polling else -math.inf
            now = time.monotonic()
            if now >= deadline or (state is not None and (state.end >= until or state.finished)):
                return state
            time.sleep(min(deadline - now, max(0.01, self._polled + _POLL_SECONDS - now)))

    def relist(self, *, whole: bool = False) -> StreamState | None:
        with self._lock, self._errors(None):
            return self._catalog.refresh(whole=whole)

    def commit(self, name: str, offset: int, position: Any) -> None:
        url = f"{self._catalog.url}/readers/{check_name(name, 'reader')}"
        if (self.state or self.refresh()) is None:
            raise RefusedError(f"there is no stream {self.name} in {self._objects.url}")
        self._objects.replace(url, named_readers.encode(offset, position))

    def committed(self) -> dict[str, tuple[int, Any]]:
        def load(entry: Entry | None) -> tuple[int, Any] | None:
            while entry is not None:
                try:
                    return named_readers.decode(self._objects.read(entry, 0, limits.POSITION_BYTES), entry.url)
                except FileNotFoundError:
                    stale, entry = entry, self._objects.head(entry.url)  # its reader has just committed again
                    if entry == stale:
                        raise StorageError(f"the store lists {stale.url}, but does not give it") from None
            return None

        entries = [e for e in self._objects.list(f"{self._catalog.url}/readers").entries if is_name(e.name)]
        return {e.name: found for e, found in zip(entries, DOWNLOADS.map(load, entries), strict=True) if found}

    def close(self) -> None:
        with self._lock:
            self._stop_reading()
            self._steps.close()

    @contextmanager
    def _errors(self, offset: int | None) -> Iterator[None]:
        """An object may be missing because a lifecycle rule has just deleted it."""
        try:
            yield
        except FileNotFoundError as error:
            url = str(error.filename)
            if offset is not None and (parsed := parse_file_name(url.rpartition("/")[2])):
                with self._lock, suppress(FileNotFoundError):
                    self._catalog.refresh(whole=True)
                    self._map_with(offset)
                    self._map_with(max(offset, parsed[0]))
            raise StorageError(f"{url} was deleted or replaced while it was being read") from None

    def _map_with(self, offset: int) -> RecordMap:
        # A listing of several pages can miss a shard that arrives meanwhile, so a gap has to be seen twice.
        if (shard_map := self._known_map(offset)) is None:
            self._catalog.refresh(whole=True)
            shard_map = self._known_map(offset)
        if shard_map is not None:
            return shard_map
        state = self.state
        assert state is not None
        stop = self._catalog.following(offset) or state.end
        raise ExpiredError(f"{self._catalog.url}: offsets {offset} to {stop} are not in the archive", offset, stop)

    def _known_map(self, offset: int) -> RecordMap | None:
        catalog = self._catalog
        if not (place := bisect.bisect_right(catalog.firsts, offset)):
            return None
        first = catalog.firsts[place - 1]
        if not catalog.has(first, SEALED):
            return None
        shard_map, entry = catalog.summary_of(first)[1], catalog.entry(first, SEALED)
        if entry.size != shard_map.size:
            raise CorruptionError(f"{entry.url} has {entry.size} bytes, and its journal covers {shard_map.size}")
        return shard_map if offset < shard_map.end else None

    def _read(self, shard_map: RecordMap, position: int, sizes: Array, wanted: range) -> Records:
        size = int(sizes.sum())
        if self._shared:
            entry, data = self._catalog.entry(shard_map.first, SEALED), np.empty(size, np.uint8)
            if wanted.start + len(sizes) < wanted.stop:
                self._gatherer.expect(entry, position + size)
            self._gatherer.gather([(entry, [(position, size, 0)])], data.data, 0)
            return Records(data, sizes)
        if self._ahead is None or self._ahead.pid != os.getpid() or wanted.start != self._next:
            self._stop_reading()
            self._ahead = ReadAhead(self._objects, size)
            self._next = self._until = self._planned = wanted.start
        try:
            if self._next == self._until:
                got = self._ahead.next(lambda most: self._plan(wanted.stop, most))
                assert got is not None
                self._data, self._until = np.frombuffer(got[0], np.uint8), got[1]
        except BaseException:
            self._stop_reading()
            raise
        if self._next + len(sizes) > self._until:
            sizes = sizes[: self._until - self._next]
            size = len(self._data)
        data, self._data = self._data[:size], self._data[size:]
        self._next += len(sizes)
        if self._next >= wanted.stop:
            self._stop_reading()
        return Records(data, sizes)

    def _plan(self, stop: int, most: int) -> tuple[Entry, int, int, int] | None:
        """The next request of a read in order, and the offset at which it ends."""
        assert self.state is not None
        start = self._planned
        if start >= min(stop, self.state.end):
            return None
        try:
            with self._lock:
                shard_map = self._known_map(start)
        except (Error, FileNotFoundError):
            return None  # the reader meets it when it gets there
        if shard_map is None:
            return None
        position, sizes = shard_map.span(start, stop, most)
        if not len(sizes):
            return None
        self._planned += len(sizes)
        return self._catalog.entry(shard_map.first, SEALED), position, int(sizes.sum()), self._planned

    def _stop_reading(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
        self._ahead, self._data = None, np.empty(0, np.uint8)

    def _gather(self, data: Array, parts: list[Part]) -> None:
        catalog = self._catalog
        shard_map, _, places, sizes = parts[-1]
        if len(parts) <= 2 and len(places) > 8 and (places[1:] > places[:-1]).all():  # one worker's share of a pass
            self._gatherer.expect(catalog.entry(shard_map.first, SEALED), int(places[-1] + sizes[-1]))
        wanted = [(catalog.entry(part[0].first, SEALED), runs_of(*part[1:])[0]) for part in parts]
        self._gatherer.gather(wanted, data.data, catalog.stored_bytes)

    def _journal(self, first: int) -> _Downloaded:
        entry = self._catalog.entry(first, JOURNAL)
        return _Downloaded(entry.url, self._objects.read(entry))

    def _describe(self, first: int) -> Shard:
        catalog = self._catalog
        path, index = catalog.file(first, SEALED), catalog.file(first, INDEX)
        if not catalog.has(first, SEALED):
            return Shard(path, index, first, 0, 0, True, 0, 0, 0, 0)
        summary, found = catalog.summary_of(first)
        count, times = found.end - first, (summary.started, summary.ended)
        return Shard(path, index, first, count, found.size, True, summary.fields, found.lost, *times)


class _Downloaded:
    """A whole journal in memory."""

    def __init__(self, url: str, data: bytes) -> None:
        self.journal, self._data = Journal(url, data), data

    def rest(self) -> bytes:
        return self._data[self.journal.size :]

    unread = rest

    def close(self) -> None:
        self._data = b""
