"""Turns many small reads into few large requests: `ReadAhead` for sequential reads, `Gatherer` for scattered ones."""

from __future__ import annotations

import itertools
import os
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import ClassVar, Generic, TypeVar

from tfstream.limits import KIB, MIB
from tfstream.objects.backend import Entry
from tfstream.objects.bucket import Bucket
from tfstream.objects.cache import CHUNK_BYTES, Cache, Run, copy_pieces, host_cache
from tfstream.objects.workers import DOWNLOADS

T = TypeVar("T")

_REQUEST_BYTES = 16 * MIB  # botocore spends as long on a request as on receiving 8 MiB
_DEPTH = 8
_AHEAD_BYTES = 256 * MIB  # shared among the readers of a process
_CHUNKS_AHEAD = 4
_SMALLEST_KEPT = 32 * KIB  # smaller ranges would fill the cache with millions of files
_NEAR = 256 * KIB  # to read across a hole of this size takes less time than another request


class ReadAhead(Generic[T]):
    """Prefetches for a sequential reader. Requests start small and few, so that a short read wastes little.

    After an error or a fork, make a new one.
    """

    _readers: ClassVar[weakref.WeakSet[object]] = weakref.WeakSet()

    def __init__(self, bucket: Bucket, first_bytes: int) -> None:
        self._bucket = bucket
        self._size = first_bytes
        self._depth = 1
        self._pending: deque[tuple[Future[bytes], T]] = deque()
        self.pid = os.getpid()
        self._readers.add(self)

    def next(self, plan: Callable[[int], tuple[Entry, int, int, T] | None]) -> tuple[bytes, T] | None:
        """The bytes and the label of the oldest request, or None if there is none.

        `plan(size)` returns a further request of about that size as (entry, position, size, label), or None.
        """
        share = _AHEAD_BYTES // (_DEPTH * max(1, len(self._readers)))
        while len(self._pending) < self._depth and (request := plan(max(32 * KIB, min(self._size, share)))):
            self._pending.append((DOWNLOADS.submit(partial(self._bucket.read, *request[:3])), request[3]))
        if not self._pending:
            return None
        self._size = min(4 * self._size, _REQUEST_BYTES)
        self._depth = min(2 * self._depth, _DEPTH)
        future, label = self._pending.popleft()
        return future.result(), label

    def close(self) -> None:
        self._readers.discard(self)
        while self._pending and self.pid == os.getpid():
            self._pending.pop()[0].cancel()


class Gatherer:
    """Reads scattered ranges, through the cache where that pays. Any thread may use it."""

    def __init__(self, bucket: Bucket, chunk_bytes: int | None = None) -> None:
        self._bucket = bucket
        self._cache = host_cache()
        self._chunk_bytes = chunk_bytes or CHUNK_BYTES
        self._missed: OrderedDict[str, None] = OrderedDict()  # chunks that were lately read without the cache
        self._prefetched: deque[str] = deque(maxlen=16 * _CHUNKS_AHEAD)

    def gather(self, wanted: Iterable[tuple[Entry, Iterable[Run]]], target: memoryview, working_set: int) -> None:
        """Fills `target`. `working_set` is the total size of the data that the caller reads from.

        If that does not fit the cache, a whole chunk is fetched only when it is wanted repeatedly.
        """
        jobs: list[Callable[[], None]] = []
        for entry, runs in wanted:
            limit = self._cache_limit(entry)
            for number, pieces in _by_chunk(runs, self._chunk_bytes).items():
                name, size = self._chunk(entry, number)
                if limit and self._cache.copy(name, size, pieces, target):
                    continue
                if limit and (working_set <= limit or len(pieces) > 2 or self._missed_before(name)):
                    jobs.append(partial(self._through_cache, entry, number, pieces, target))
                else:
                    jobs += [partial(self._directly, entry, number, near, target) for near in _neighbours(pieces)]
        for _ in DOWNLOADS.map(lambda job: job(), jobs):
            pass

    def read(self, entry: Entry, position: int, size: int, working_set: int) -> bytes | bytearray:
        """Exactly this range. If `working_set` fits the cache, it is kept there for a later read of the same range."""
        download = partial(self._bucket.read, entry, position, size)
        if working_set > self._cache_limit(entry) or size < _SMALLEST_KEPT:
            return download()
        return self._cache.fetch(self._name(entry, position, size), size, download)

    def expect(self, entry: Entry, position: int) -> None:
        """Prefetches the chunks from `position` on into the cache."""
        if self._cache_limit(entry) < 4 * _CHUNKS_AHEAD * self._chunk_bytes:
            return
        first = position // self._chunk_bytes
        for number in range(first, min(first + _CHUNKS_AHEAD, -(-entry.size // self._chunk_bytes))):
            name = self._chunk(entry, number)[0]
            if name not in list(self._prefetched) and not self._cache.has(name):
                self._prefetched.append(name)
                DOWNLOADS.submit(partial(self._fetch, entry, number))  # an error recurs when the chunk is read

    def _cache_limit(self, entry: Entry) -> int:
        """An object with no version is not cached, since a change to it could not be seen."""
        return self._cache.limit if entry.version else 0

    def _chunk(self, entry: Entry, number: int) -> tuple[str, int]:
        """The name in the cache and the size of a chunk."""
        position = number * self._chunk_bytes
        size = min(self._chunk_bytes, entry.size - position)
        return self._name(entry, position, size), size

    def _name(self, entry: Entry, position: int, size: int) -> str:
        return Cache.name(self._bucket.endpoint, entry.url, entry.size, entry.version, position, size)

    def _missed_before(self, name: str) -> bool:
        if self._missed.pop(name, False) is None:
            return True
        self._missed[name] = None
        if len(self._missed) > self._cache.limit // self._chunk_bytes // 2 + 1:
            self._missed.popitem(last=False)
        return False

    def _fetch(self, entry: Entry, number: int) -> bytes | bytearray:
        name, size = self._chunk(entry, number)
        return self._cache.fetch(name, size, partial(self._bucket.read, entry, number * self._chunk_bytes, size))

    def _through_cache(self, entry: Entry, number: int, pieces: list[Run], target: memoryview) -> None:
        copy_pieces(self._fetch(entry, number), 0, pieces, target)

    def _directly(self, entry: Entry, number: int, pieces: list[Run], target: memoryview) -> None:
        start = pieces[0][0]
        stop = max(position + size for position, size, _ in pieces)
        copy_pieces(self._bucket.read(entry, number * self._chunk_bytes + start, stop - start), start, pieces, target)


def _by_chunk(runs: Iterable[Run], chunk_bytes: int) -> dict[int, list[Run]]:
    """The runs, cut at the edges of chunks, with positions that count from their chunk."""
    chunks: dict[int, list[Run]] = {}
    for position, size, place in runs:
        number, start = divmod(position, chunk_bytes)
        while start + size > chunk_bytes:
            part = chunk_bytes - start
            chunks.setdefault(number, []).append((start, part, place))
            number += 1
            start = 0
            size -= part
            place += part
        chunks.setdefault(number, []).append((start, size, place))
    return chunks


def _neighbours(pieces: list[Run]) -> Iterator[list[Run]]:
    """Groups of pieces that lie close enough together for one request."""
    ordered = sorted(pieces)
    cuts = [i for i in range(1, len(ordered)) if ordered[i][0] - ordered[i - 1][0] - ordered[i - 1][1] > _NEAR]
    return (ordered[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(ordered)]))
