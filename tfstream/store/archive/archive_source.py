"""A stream in an archive, as a `Source`. It holds whole shards only, so it ends where the last upload did."""

from __future__ import annotations

import bisect
import math
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import CorruptionError, Error, ExpiredError, RefusedError, StorageError
from tfstream.objects.backend import Entry
from tfstream.objects.bucket import Bucket
from tfstream.objects.cache import CHUNK_BYTES, host_cache
from tfstream.objects.prefetch import Gatherer, ReadAhead
from tfstream.objects.workers import DOWNLOADS
from tfstream.schema.batch import Array
from tfstream.schema.field import Field
from tfstream.store.archive.listing import ArchiveListing
from tfstream.store.archive.span_downloads import Download, Span, SpanDownloads
from tfstream.store.format.column_file import ColumnFile, Found
from tfstream.store.format.layout import COLUMNS, INDEX, JOURNAL, SEALED, check_name, is_name, parse_file_name
from tfstream.store.format.record_map import RecordMap
from tfstream.store.fs import named_readers
from tfstream.store.read.base_source import BaseSource, ShardPart
from tfstream.store.read.commit_index import JournalBytes
from tfstream.store.state import Shard, StreamState
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.codec.stored_record import StoredRecord

_POLL_SECONDS = 1.0  # object stores charge for each listing
_LARGE_RECORD = 16 * limits.MIB  # a larger one is not prefetched, since several would be in memory at once
_READER_BYTES = 8 * CHUNK_BYTES  # of the cache, for the chunks that a sequential reader uses and prefetches
_LEAST_SAVING = 128 * limits.KIB  # that is worth a request, which takes about 2 ms of CPU time and is charged for
_WINDOW_BYTES = 4 * limits.GIB  # the most that a shuffle of runs draws from at a time
_SMALLEST_CHUNK = 128 * limits.KIB


class ArchiveSource(BaseSource):
    """Sequential reads and expected spans are prefetched into memory. Other reads go through the host's cache.

    With `shared`, all reads go through the cache, so that many readers at different offsets cost no memory.
    """

    downloads_to_cache = True

    def __init__(self, objects: Bucket, name: str, *, shared: bool = False) -> None:
        super().__init__(name)
        self._journals = self.listing = ArchiveListing(objects, name)
        self.readers = 1
        """How many readers share the host's cache. If it is too small for them, nothing is prefetched into it."""
        self._objects = objects
        self._shared = shared
        self._gatherer = Gatherer(objects)
        self._spans = SpanDownloads()
        self._run_length = 0  # see `expect_runs`
        self._run_gatherer: Gatherer | None = None  # with chunks that suit those runs
        self._polled = -math.inf
        self._prefetch: ReadAhead[int] | None = None
        self._downloaded = np.empty(0, np.uint8)  # the records from the offset `_next` up to `_downloaded_end`
        self._next = self._downloaded_end = self._requested_end = 0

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
            if now >= deadline or (state is not None and state.reaches(until)):
                return state
            time.sleep(min(deadline - now, max(0.01, self._polled + _POLL_SECONDS - now)))

    def relist(self, *, whole: bool = False) -> StreamState | None:
        with self._lock, self._errors(None):
            return self.listing.refresh(whole=whole)

    def commit(self, name: str, offset: int, position: Any) -> None:
        url = f"{self.listing.url}/readers/{check_name(name, 'reader')}"
        if (self.state or self.refresh()) is None:
            raise RefusedError(f"there is no stream {self.name} in {self._objects.url}")
        self._objects.replace(url, named_readers.encode(offset, position))

    def committed(self) -> dict[str, tuple[int, Any]]:
        def load(entry: Entry | None) -> tuple[int, Any] | None:
            while entry is not None:
                try:
                    return named_readers.decode(self._objects.read(entry, 0, limits.POSITION_BYTES), entry.url)
                except FileNotFoundError:
                    stale = entry
                    entry = self._objects.head(entry.url)  # its reader has just committed again
                    if entry == stale:
                        raise StorageError(f"the store lists {stale.url}, but does not give it") from None
            return None

        entries = [e for e in self._objects.list(f"{self.listing.url}/readers").entries if is_name(e.name)]
        return {e.name: found for e, found in zip(entries, DOWNLOADS.map(load, entries), strict=True) if found}

    def expect_spans(self, spans: Sequence[Span], needed: int, apart: int) -> None:
        shard_map = self._map_ahead(spans[0][0]) if spans else None
        saves = shard_map is not None and _bytes_of(apart, shard_map) >= _LEAST_SAVING
        self._spans.expect(spans if saves else [], needed, self._download_span)

    def expect_runs(self, length: int) -> None:
        self._run_length = length
        self._run_gatherer = None

    def close(self) -> None:
        self._spans.close()
        if self._prefetch is not None:
            self._prefetch.close()
        self._prefetch = None
        self._downloaded = np.empty(0, np.uint8)

    @contextmanager
    def _errors(self, offset: int | None) -> Iterator[None]:
        """An object may be missing because a lifecycle rule has just deleted it. That is a gap, and no failure."""
        try:
            yield
        except FileNotFoundError as error:
            url = str(error.filename)
            if offset is not None and (parsed := parse_file_name(url.rpartition("/")[2])):
                with suppress(FileNotFoundError):
                    self._list_all()
                    self._map_with(offset)
                    self._map_with(max(offset, parsed[0]))
            raise StorageError(f"{url} was deleted or replaced while it was being read") from None

    def _list_all(self) -> None:
        with self._lock:
            self.listing.refresh(whole=True)

    def _map_with(self, offset: int) -> RecordMap:
        # A listing of several pages can miss a shard that arrives meanwhile, so a gap has to be seen twice.
        if (shard_map := self._listed_map(offset)) is None:
            self._list_all()
            shard_map = self._listed_map(offset)
        if shard_map is not None:
            return shard_map
        assert self.state is not None
        stop = self.listing.following(offset) or self.state.end
        raise ExpiredError(f"{self.listing.url}: offsets {offset} to {stop} are not in the archive", offset, stop)

    def _listed_map(self, offset: int) -> RecordMap | None:
        firsts = self.listing.firsts
        place = bisect.bisect_right(firsts, offset)
        if not place or not self.listing.has(first := firsts[place - 1], SEALED):
            return None
        shard_map = self.listing.summary_of(first)
        entry = self.listing.entry(first, SEALED)
        if entry.size != shard_map.size:
            raise CorruptionError(f"{entry.url} has {entry.size} bytes, and its journal covers {shard_map.size}")
        return shard_map if offset < shard_map.end else None

    def _read(self, shard_map: RecordMap, position: int, sizes: Array, wanted: range) -> Records:
        size = int(sizes.sum())
        if sizes[0] > _LARGE_RECORD and not self._shared:
            return Records(self._in_ranges(self.listing.entry(shard_map.first, SEALED), position, size), sizes)
        if self._shared:
            entry = self.listing.entry(shard_map.first, SEALED)
            if wanted.start + len(sizes) < wanted.stop:
                self._expect(entry, position + size)
            return Records(np.asarray(self._through_cache(entry, position, size)), sizes)
        if self._prefetch is None or self._prefetch.pid != os.getpid() or wanted.start != self._next:
            self.close()
            self._prefetch = ReadAhead(self._objects, size)
            self._next = self._downloaded_end = self._requested_end = wanted.start
        try:
            if self._next == self._downloaded_end:
                block = self._prefetch.next(partial(self._next_request, wanted.stop))
                assert block is not None
                self._downloaded = np.frombuffer(block[0], np.uint8)
                self._downloaded_end = block[1]
        except BaseException:
            self.close()
            raise
        sizes = sizes[: self._downloaded_end - self._next]
        data, self._downloaded = np.split(self._downloaded, [sizes.sum()])
        self._next += len(sizes)
        if self._next >= wanted.stop:
            self.close()
        return Records(data, sizes)

    def _next_request(self, stop: int, max_bytes: int) -> tuple[Entry, int, int, int] | None:
        """The object, position and size to prefetch next, and the offset at which that request ends."""
        request = self._request_from(self._requested_end, stop, max_bytes)
        if request is not None:
            self._requested_end = request[3]
        return request

    def _download_span(self, span: Span) -> Iterator[Download]:
        start, stop = span
        while request := self._request_from(start, stop, 2 * CHUNK_BYTES):
            entry, position, size, start = request
            read = partial(self._gatherer.read, entry, position, size, self.listing.stored_bytes)
            yield Download(entry.url, position, size, DOWNLOADS.submit(read))

    def _map_ahead(self, offset: int) -> RecordMap | None:
        try:
            return self._listed_map(offset) if self.state and offset < self.state.end else None
        except (Error, FileNotFoundError):
            return None  # it is raised again when the reader gets there

    def _request_from(self, start: int, stop: int, max_bytes: int) -> tuple[Entry, int, int, int] | None:
        if start >= stop or (shard_map := self._map_ahead(start)) is None:
            return None
        position, sizes = shard_map.span(start, stop, max_bytes)
        if not len(sizes) or sizes[0] > _LARGE_RECORD:
            return None
        return self.listing.entry(shard_map.first, SEALED), position, int(sizes.sum()), start + len(sizes)

    def _in_ranges(self, entry: Entry, position: int, size: int) -> Array:
        """Downloads parts of one large range side by side, each into its place."""
        self.close()
        data = np.empty(size, np.uint8)

        def download(start: int) -> None:
            part = data.data[start : start + 2 * CHUNK_BYTES]
            part[:] = self._objects.read(entry, position + start, len(part))

        deque(DOWNLOADS.map(download, range(0, size, 2 * CHUNK_BYTES)), maxlen=0)
        return data

    def _open_record(self, shard_map: RecordMap, position: int, size: int) -> StoredRecord:
        entry = self.listing.entry(shard_map.first, SEALED)

        def read_into(buffer: Array, start: int) -> None:
            if start + len(buffer) < size and len(buffer) > 64 * limits.KIB:
                self._expect(entry, position + start + len(buffer))
            self._gatherer.gather([(entry, [(position + start, len(buffer), 0)])], buffer.data, self._crowd_bytes)

        return StoredRecord(size, read_into)

    def _stored_columns(self, shard_map: RecordMap, start: int, stop: int, fields: Mapping[str, Field]) -> Found:
        if not self.listing.has(shard_map.first, COLUMNS):
            return None
        read = partial(self._through_cache, self.listing.entry(shard_map.first, COLUMNS))
        return ColumnFile(read, self.listing.summary_of(shard_map.first)).columns(start, stop, fields)

    @property
    def _crowd_bytes(self) -> int:
        """How much of the cache the other readers may need."""
        return (self.readers - 1) * _READER_BYTES

    def _through_cache(self, entry: Entry, position: int, size: int) -> memoryview:
        size = max(0, min(size, entry.size - position))
        data = np.empty(size, np.uint8).data
        if size:
            self._gatherer.gather([(entry, [(position, size, 0)])], data, self._crowd_bytes)
        return data

    def _expect(self, entry: Entry, position: int) -> None:
        if self._crowd_bytes <= host_cache().limit:
            self._gatherer.expect(entry, position)

    def _gather(self, data: Array, parts: list[ShardPart]) -> None:
        shard_map, ends, positions, sizes = parts[-1]
        if self._run_length:
            self._gather_runs(data, parts)
            return
        wanted = []
        for part in parts:
            entry = self.listing.entry(part.map.first, SEALED)
            if runs := self._spans.copy(entry, part.runs(), data.data):
                wanted.append((entry, runs))
        if wanted and len(parts) <= 2 and len(ends) > 8 and (ends[1:] > ends[:-1]).all():  # a share of a pass in order
            self._expect(self.listing.entry(shard_map.first, SEALED), int(positions[-1] + sizes[-1]))
        self._gatherer.gather(wanted, data.data, self.listing.stored_bytes)

    def _gather_runs(self, data: Array, parts: list[ShardPart]) -> None:
        if self._run_gatherer is None:
            run_bytes = _bytes_of(self._run_length, parts[0].map)
            self._run_gatherer = Gatherer(self._objects, _chunk_bytes(run_bytes))
        wanted = [(self.listing.entry(part.map.first, SEALED), part.runs()) for part in parts]
        self._run_gatherer.gather(wanted, data.data, min(self.listing.stored_bytes, _WINDOW_BYTES))

    @contextmanager
    def _journal_bytes(self, first: int) -> Iterator[JournalBytes]:
        entry = self.listing.entry(first, JOURNAL)
        yield JournalBytes(entry.url, first, entry, partial(self._through_cache, entry))

    def _describe(self, first: int) -> Shard:
        path = self.listing.file(first, SEALED)
        index = self.listing.file(first, INDEX)
        if not self.listing.has(first, SEALED):
            return Shard(path, index, first, 0, 0, True, 0, 0, 0, 0)
        return self.listing.summary_of(first).describe(path, index, sealed=True)


def _bytes_of(count: int, shard_map: RecordMap) -> int:
    """About the size of so many of this shard's records."""
    return count * shard_map.size // max(1, shard_map.end - shard_map.first - shard_map.lost)


def _chunk_bytes(run_bytes: int) -> int:
    """A run wastes about one chunk at its ends, so that is 20 to 40% of it. A power of two suits later passes too."""
    return min(max(1 << (run_bytes // 5).bit_length(), _SMALLEST_CHUNK), CHUNK_BYTES)
