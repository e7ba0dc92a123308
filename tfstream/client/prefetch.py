"""Reads ahead on a thread while the trainer computes. `Reader` and `Replay` each have one `Prefetcher`.

Prefetching changes no result. A step that fails is dropped in silence: the caller does that work itself when it gets
there, and so sees the error in its place.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable

from tfstream.client.waiting import never_wait_long
from tfstream.limits import MIB

AHEAD_BYTES = 32 * MIB
LARGEST_BATCH = 256 * MIB  # a larger one is never prefetched

_LEAST_ABSENCE = 50e-6  # seconds. A caller that comes back sooner has nothing to overlap with
_LEAST_SHARE = 0.1  # of the time that it waited for its batch. Freeing a batch of strings takes a few percent
_ABSENCES = 3  # in a row, so that a look at a few batches starts no thread
_IDLE_SECONDS = 2.0

_prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()


class Prefetcher:
    """The caller says when it `arrives` for a batch and `leaves` with one. After `stop`, no step is running."""

    def __init__(self) -> None:
        self.pays = False  # whether the caller tends to stay away between batches
        self._absences = 0
        self._arrived = 0.0
        self._absent_from = math.inf  # a caller that comes back after this time has stayed away
        self._forget_thread()

    def _forget_thread(self) -> None:
        self._thread: threading.Thread | None = None
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._busy = threading.RLock()  # held over each step. A signal handler may call `stop` from inside `stop`
        self._stepping = False
        self._afterwards: list[Callable[[], object]] = []
        self._step: Callable[[], bool] | None = None  # None lets go of the reader, which may then be collected

    def arrives(self) -> None:
        self._arrived = time.perf_counter()
        self._absences = self._absences + 1 if self._arrived >= self._absent_from else 0
        self._absent_from = math.inf
        self.pays = self._absences >= _ABSENCES

    def leaves(self) -> None:
        now = time.perf_counter()
        self._absent_from = now + max(_LEAST_ABSENCE, _LEAST_SHARE * (now - self._arrived))

    def starts_over(self) -> None:
        self._absences = 0

    def start(self, step: Callable[[], bool]) -> None:
        """Runs `step` on the thread again and again, until it returns False."""
        if self._step is None:
            self._step = step
            self._wake.put(None)
        if self._thread is None or not self._thread.is_alive():
            _prefetchers.add(self)
            self._thread = threading.Thread(target=self._run, name="tfstream-prefetch", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread can start
                self._thread.start()

    def stop(self) -> None:
        self._step = None
        with self._busy:
            pass

    def stop_and(self, close: Callable[[], object]) -> None:
        """The garbage collector may close a reader from inside one of its steps. Then `close` runs after the step."""
        self.stop()
        if threading.current_thread() is self._thread and self._stepping:
            self._afterwards.append(close)
        else:
            close()

    def _run(self) -> None:
        never_wait_long()
        with contextlib.suppress(queue.Empty):
            while True:
                self._wake.get(timeout=_IDLE_SECONDS)
                while self._take_step():
                    pass

    def _take_step(self) -> bool:
        goes_on = False
        with self._busy:
            self._stepping = True
            with contextlib.suppress(Exception):
                goes_on = (step := self._step) is not None and step()
            self._stepping = False
            if not goes_on:
                self._step = None
            while self._afterwards:
                self._afterwards.pop()()
        return goes_on

    @staticmethod
    def _stop_all() -> None:
        """So that neither a child of `fork` nor the interpreter's exit finds a reader in the middle of a step."""
        for prefetcher in list(_prefetchers):
            prefetcher.stop()

    @staticmethod
    def _after_fork() -> None:
        for prefetcher in list(_prefetchers):
            prefetcher._forget_thread()

    atexit.register(_stop_all)
    os.register_at_fork(before=_stop_all, after_in_child=_after_fork)
