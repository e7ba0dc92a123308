"""Reads a root's next block on another core, while the caller checks and decodes the last one.

It changes no result: a read that fails is dropped, and the caller then makes it and sees the error.
"""

from __future__ import annotations

import contextlib
import os
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from tfstream.limits import MIB
from tfstream.objects.workers import Workers
from tfstream.schema.encodings import parallel
from tfstream.store.source import Source
from tfstream.tfrecord.codec.framing import Records

# Of the block before. After a smaller one the reader may have caught up, and a larger one is a single record.
_LEAST_BYTES = 2 * MIB
_MOST_BYTES = 16 * MIB
_WORKERS = Workers("tfstream-read", 2)


class _Begun(NamedTuple):
    pid: int  # a child of fork has no thread that would complete `future`
    start: int
    stop: int
    future: Future[Records]


class NextBlock:
    """Threads share `source`, so it must be a root's."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._begun: _Begun | None = None

    def take(self, start: int, stop: int) -> Records | None:
        """What `source.read(start, stop)` gave, if that was begun."""
        if (future := self._running(wanted=(start, stop))) is None or future.exception() is not None:
            return None
        return future.result()

    def begin(self, last: Records, start: int, stop: int) -> None:
        """`last` is the block that ends at `start`."""
        state = self._source.state
        is_stored = state is not None and start < min(stop, state.end)
        if is_stored and _LEAST_BYTES <= len(last.data) <= _MOST_BYTES and parallel.thread_count() > 1:
            with contextlib.suppress(RuntimeError):  # no thread can start
                future = _WORKERS.submit(partial(self._source.read, start, stop))
                self._begun = _Begun(os.getpid(), start, stop, future)

    def close(self) -> None:
        """Does not wait, since the garbage collector may call it on the worker."""
        if (future := self._running()) is not None and not future.done():
            source = self._source
            future.add_done_callback(lambda _: source.close())

    def _running(self, wanted: tuple[int, int] | None = None) -> Future[Records] | None:
        """Gives up the read that was begun. Returns it if a worker has taken it, and it is the wanted one."""
        begun = self._begun
        self._begun = None
        if begun is None or begun.pid != os.getpid() or begun.future.cancel():
            return None
        return begun.future if wanted in (None, (begun.start, begun.stop)) else None
