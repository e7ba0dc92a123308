"""`Subscriber`: hands over the newest version that its `Fetcher` has ready. It does no I/O itself."""

from __future__ import annotations

import copy
import functools
import os
import time
import weakref
from typing import Any

from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import absolute, integer, seconds
from tfstream.client.sources.opening import list_streams, open_source
from tfstream.client.waiting import Wait
from tfstream.client.weights.fetcher import ANSWER, Fetcher, Version
from tfstream.errors import BadArgument, RefusedError
from tfstream.tfrecord.discovery.paths import PathLike

# In seconds:
_LONGEST_FETCH = 600.0  # from a daemon that listens; then the request is made anew
_GIL_LOAN = 0.002
_BETWEEN_LOANS = 0.05


class Subscriber(StrictAttributes):
    """Follows a `Publisher`'s stream in the background. Neither the stream nor its daemon has to exist yet.

    A copy in another process, by `fork` or by pickle, is a new subscriber: it gives the newest version first.

    Args:
        source: a daemon's reader address, a root, or an archive's URL.
        name: the stream's name.
        keys: the client's key file, if the daemon asks for one.
    """

    def __init__(self, source: PathLike, name: str, *, keys: PathLike | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise BadArgument(f"a source is a reader address, a root or a URL, got {source!r:.200}")
        self._source = absolute(source)
        self._name = name
        self._keys = absolute(keys) if keys and isinstance(keys, str | os.PathLike) else keys
        self._where = f"stream {name} at {self._source}"
        self._closed = False
        self._next_loan = 0.0
        self._start()

    def poll(self) -> tuple[int, Any] | None:
        """The newest version and its tree, if it is newer than the last one given. It never waits for the source."""
        fetcher = self._current()
        newest = fetcher.newest
        if newest is not None and newest.number > self._given:
            return self._give(newest)
        if fetcher.error is not None:
            raise copy.copy(fetcher.error)
        if (now := time.monotonic()) >= fetcher.overdue_at and now >= self._next_loan:
            # Beside a busy caller, each of the thread's system calls costs it 5 ms. Versions that are trimmed within
            # a few of those would never arrive.
            self._next_loan = now + _BETWEEN_LOANS
            time.sleep(_GIL_LOAN)
        return None

    def wait(self, version: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """Blocks until this version or a later one is here, and gives the newest, even if it was given before."""
        version = integer("version", version, -(2**62))  # as in `wait(rounds - lag)`, in the first rounds
        wait = Wait(seconds(timeout))
        fetcher = self._current()
        try:
            while True:
                fetcher.changed.clear()
                self._current()
                finished = fetcher.finished
                newest = fetcher.newest
                error = fetcher.error
                if newest is not None and newest.number >= version and (error is None or newest.number > self._given):
                    return self._give(newest)
                if error is not None:
                    raise copy.copy(error)
                if finished:
                    raise RefusedError(f"{self._where} is finished, and will never have version {version}")
                wait.check(f"version {max(version, 0)} of {self._where}. {fetcher.status()}")
                if not fetcher.awaited:
                    fetcher.awaited = True
                    fetcher.stirred.set()
                fetcher.changed.wait(wait.remaining(0.1))
        finally:
            fetcher.awaited = False

    def close(self) -> None:
        """Stops the fetching, and frees the version that is held. It does not wait."""
        self._closed = True
        self._stop()

    def __enter__(self) -> Subscriber:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Subscriber, self._source, self._name, keys=self._keys), ()

    def _start(self) -> None:
        source = open_source(
            self._source, self._name, keys=self._keys, timeout=ANSWER, grace=_LONGEST_FETCH, mapped=False
        )
        self._given = -1
        others = functools.partial(list_streams, self._source, keys=self._keys, timeout=ANSWER)
        self._fetcher = Fetcher(source, self._where, others)
        self._stop = weakref.finalize(self, self._fetcher.stop)
        self._stop.atexit = False  # an exit hook may still wait for a version

    def _current(self) -> Fetcher:
        if self._closed:
            raise RefusedError(f"this subscriber of {self._name} is closed. Make a new one")
        if self._fetcher.process != os.getpid():  # a child of `fork` has none of its parent's threads
            self._stop()
            self._start()
        return self._fetcher

    def _give(self, version: Version) -> tuple[int, Any]:
        tree = version.tree()
        self._given = version.number
        return version.number, tree
