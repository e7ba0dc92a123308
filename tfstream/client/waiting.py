"""Waiting with a timeout and a log of long waits, and the means to wait safely beside signal handlers."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import traceback
from types import FrameType

from tfstream.errors import Timeout
from tfstream.text import logger

log = logger()

FIRST_NOTICE = 3.0  # seconds before a wait is first logged
LONGEST_SILENCE = 300.0  # between two such notices
_BRIEF = 1.0

_this_thread = threading.local()


class GaveUp(Exception):
    """Ends a long wait of a thread that nobody can interrupt. It is no `Timeout`: nothing counts as down for it."""


def never_wait_long() -> None:
    """From now on, this thread's waits raise `GaveUp` after a second."""
    _this_thread.impatient = True


class Wait:
    """One wait: call `check` whenever the thing waited for has not come yet."""

    def __init__(self, timeout: float | None) -> None:
        self._began = time.monotonic()
        self._deadline = math.inf if timeout is None else self._began + timeout
        self._notice = FIRST_NOTICE

    def remaining(self, most: float = 0.5) -> float:
        """How long to block before the next `check`."""
        return max(0.0, min(most, self._deadline - time.monotonic()))

    def check(self, what: str) -> None:
        """Raises `Timeout` if the time is up, and logs ever more rarely until then. `what` follows "waiting for"."""
        now = time.monotonic()
        waited = now - self._began
        if waited >= _BRIEF and hasattr(_this_thread, "impatient"):
            raise GaveUp
        if now >= self._deadline:
            raise Timeout(f"gave up after {waited:.1f} s waiting for {what}")
        if waited >= self._notice:
            self._notice = waited + min(3 * waited, LONGEST_SILENCE)
            log.warning("tfstream: waiting %.0f s so far for %s", waited, what)


class Flag:
    """An event that signal handlers and finalizers may use. They could deadlock on `threading.Event`'s inner lock."""

    def __init__(self) -> None:
        self._gate = threading.Lock()  # held while the flag is clear
        self._gate.acquire()

    def set(self) -> None:
        if self._gate.locked():
            with contextlib.suppress(RuntimeError):  # another thread was faster
                self._gate.release()

    def clear(self) -> None:
        self._gate.acquire(blocking=False)

    def wait(self, seconds: float) -> None:
        if self._gate.acquire(timeout=seconds):
            self.set()  # for the other threads that wait


def from_signal_handler(error: BaseException) -> bool:
    """Whether `error` was raised by a signal handler, and so says nothing about the code that it interrupted.

    A handler is recognised by its argument: Python passes it the frame that it interrupts.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)  # as in `lambda *_: ...`
            if any(type(argument) is FrameType for argument in arguments):
                return True
    return False
