"""Waits that end on time, and never pass in silence."""

from __future__ import annotations

import math
import time

from tfstream.errors import Timeout
from tfstream.text import logger

log = logger()

FIRST_NOTICE = 3.0
LONGEST_SILENCE = 300.0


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
        if now >= self._deadline:
            raise Timeout(f"gave up after {waited:.1f} s waiting for {what}")
        if waited >= self._notice:
            self._notice = waited + min(3 * waited, LONGEST_SILENCE)
            log.warning("tfstream: waiting %.0f s so far for %s", waited, what)
