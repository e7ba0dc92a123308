"""Few and large requests for many small reads: ahead of a reader that goes in order, or through the cache."""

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
_NEAR = 256 * KIB  # to read across a hole of this size takes less time than another request


class ReadAhead(Generic[T]):
    """Keeps requests under way for a reader that goes in order. It starts small, so that a short read wastes little.

    `plan(size)` gives the next request, of about that size, or None if there is none now. Its last item comes back with
    the bytes. After an error or a fork, make a new one.
    """

    _all: ClassVar[weakref.WeakSet[object]] = weakref.WeakSet()

    def __init__(self, objects: Bucket, first_bytes: int) -> None:
        self._objects, self._size, self._depth = objects, first_bytes, 1
        self._pending: deque[tuple[Future[bytes], T]] = deque()
        self.pid = os.getpid()
        self._all.add(self)

    def next(self, plan: Callable[[int], tuple[Entry, int, int, T] | None]) -> tuple[bytes, T] | None:
        share = _AHEAD_BYTES // (_DEPTH * max(1, len(self._all)))
        while len(self._pending) < self._depth and (request := plan(max(32 * KIB, min(self._size, share)))):
            self._pending.append((DOWNLOADS.submit(partial(self._objects.read, *request[:3])), request[3]))
        if not self._pending:
            return None
        self._size, self._depth = min(4 * self._size, _REQUEST_BYTES), min(2 * self._depth, _DEPTH)
        future, label = self._pending.popleft()
        return future.result(), label

    def close(self) -> None:
        self._all.discard(self)
        while self._pending and self.pid == os.getpid():
            self._pending.pop()[0].cancel()


class Gatherer:
    """Reads scattered ranges. Any thread may use it."""

    def __init__(self, objects: Bucket) -> None:
        self._objects, self._cache = objects, host_cache()
        self._missed: OrderedDict[str, None] = OrderedDict()
        self._ahead: deque[str] = deque(maxlen=16 * _CHUNKS_AHEAD)

    def gather(self, wanted: Iterable[tuple[Entry, Iterable[Run]]], target: memoryview, working_set: int) -> None:
        """Fills `target`. `working_set` is the size of all that the caller draws from.

        If the cache cannot hold that, a chunk is fetched only once it proves to be wanted more than once.
        """
        jobs: list[Callable[[], None]] = []
        for entry, runs in wanted:
            limit = self._limit(entry)
            for number, pieces in _by_chunk(runs).items():
                name, size = self._chunk(entry, number)
                if limit and self._cache.copy(name, size, pieces, target):
                    continue
                if limit and (working_set <= limit or len(pieces) > 2 or self._again(name)):
                    jobs.append(partial(self._through_cache, entry, number, pieces, target))
                else:
                    jobs += [partial(self._directly, entry, number, near, target) for near in _neighbours(pieces)]
        for _ in DOWNLOADS.map(lambda job: job(), jobs):
            pass

    def expect(self, entry: Entry, position: int) -> None:
        """Begins to fetch what follows `position` into the cache."""
        if self._limit(entry) < 4 * _CHUNKS_AHEAD * CHUNK_BYTES:
            return
        first = position // CHUNK_BYTES
        for number in range(first, min(first + _CHUNKS_AHEAD, -(-entry.size // CHUNK_BYTES))):
            name = self._chunk(entry, number)[0]
            if name not in list(self._ahead) and not self._cache.has(name):
                self._ahead.append(name)
                DOWNLOADS.submit(partial(self._fetch, entry, number))  # whoever needs the chunk will meet any error

    def _limit(self, entry: Entry) -> int:
        """An object with no version is not cached, since a change to it could not be seen."""
        return self._cache.limit if entry.version else 0

    def _chunk(self, entry: Entry, number: int) -> tuple[str, int]:
        name = Cache.name(self._objects.endpoint, entry.url, entry.size, entry.version, number)
        return name, min(CHUNK_BYTES, entry.size - number * CHUNK_BYTES)

    def _again(self, name: str) -> bool:
        if self._missed.pop(name, False) is None:
            return True
        self._missed[name] = None
        if len(self._missed) > self._cache.limit // CHUNK_BYTES // 2 + 1:
            self._missed.popitem(last=False)
        return False

    def _fetch(self, entry: Entry, number: int) -> bytes | bytearray:
        name, size = self._chunk(entry, number)
        return self._cache.fetch(name, size, partial(self._objects.read, entry, number * CHUNK_BYTES, size))

    def _through_cache(self, entry: Entry, number: int, pieces: list[Run], target: memoryview) -> None:
        copy_pieces(self._fetch(entry, number), 0, pieces, target)

    def _directly(self, entry: Entry, number: int, pieces: list[Run], target: memoryview) -> None:
        start, stop = pieces[0][0], max(position + size for position, size, _ in pieces)
        copy_pieces(self._objects.read(entry, number * CHUNK_BYTES + start, stop - start), start, pieces, target)


def _by_chunk(runs: Iterable[Run]) -> dict[int, list[Run]]:
    """The runs, cut at the edges of chunks, with positions that count from their chunk."""
    chunks: dict[int, list[Run]] = {}
    for position, size, place in runs:
        number, start = divmod(position, CHUNK_BYTES)
        while start + size > CHUNK_BYTES:
            part = CHUNK_BYTES - start
            chunks.setdefault(number, []).append((start, part, place))
            number, start, size, place = number + 1, 0, size - part, place + part
        chunks.setdefault(number, []).append((start, size, place))
    return chunks


def _neighbours(pieces: list[Run]) -> Iterator[list[Run]]:
    ordered = sorted(pieces)
    cuts = [i for i in range(1, len(ordered)) if ordered[i][0] - ordered[i - 1][0] - ordered[i - 1][1] > _NEAR]
    return (ordered[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(ordered)]))
