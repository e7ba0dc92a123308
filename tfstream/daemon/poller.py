"""What the daemon's two socket loops share: sleeping until a message comes, or another thread has news."""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

import zmq

from tfstream.daemon import malloc
from tfstream.wire.sockets import Listener

_News = TypeVar("_News")
_TRIM_SECONDS = 1.0  # after so many seconds with no work, freed memory goes back to the kernel


class Poller(Generic[_News]):
    """`post` and `ring` wake the loop from any thread, and so does a byte written to `bell`. The rest is the loop's."""

    def __init__(self, listener: Listener) -> None:
        self._news: deque[_News] = deque()
        self._bell_reader, self.bell = os.pipe()
        os.set_blocking(self._bell_reader, False)
        os.set_blocking(self.bell, False)
        self._poller = zmq.Poller()
        self._poller.register(listener.socket, zmq.POLLIN)
        self._poller.register(self._bell_reader, zmq.POLLIN)
        self._rung = self._worked = False
        self.busy_since: float | None = None
        """When the loop last woke, by the monotonic clock; None while it sleeps."""

    def post(self, news: _News) -> None:
        self._news.append(news)
        self.ring()

    def ring(self) -> None:
        if not self._rung:
            self._rung = True
            with contextlib.suppress(BlockingIOError):
                os.write(self.bell, b"!")

    def sleep(self, seconds: float | None) -> None:
        self.busy_since = None
        trims = self._worked and (seconds is None or seconds >= _TRIM_SECONDS)
        seconds = _TRIM_SECONDS if trims else seconds
        ready = self._poller.poll(None if seconds is None else max(1, int(seconds * 1000)))
        self.busy_since = time.monotonic()
        if ready:
            self._worked = True
        elif trims:
            self._worked = False
            malloc.release()
        if any(source == self._bell_reader for source, _ in ready):
            os.read(self._bell_reader, 4096)
            self._rung = False

    def news(self) -> Iterator[_News]:
        for _ in range(len(self._news)):
            yield self._news.popleft()
