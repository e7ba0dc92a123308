"""The loop behind the ingest socket. It receives and encodes; the disk is left to the commit tasks."""

from __future__ import annotations

import time
from collections.abc import Callable

from tfstream import limits
from tfstream.daemon.poller import Poller
from tfstream.daemon.read_throttle import ReadThrottle
from tfstream.store.write.commit_log import Log
from tfstream.store.write.registry import LogRegistry
from tfstream.wire.ingest_server import Intake
from tfstream.wire.sockets import Listener

_ROUND_MESSAGES = 512
_ROUND_BYTES = 2 * limits.MIB


class IngestLoop:
    """Runs on the daemon's main thread, which calls `turn` again and again."""

    def __init__(self, listener: Listener, logs: LogRegistry, permit: Callable[[str, str], None], reader: str) -> None:
        self._listener = listener
        self._ticked = time.monotonic()
        self.loop: Poller[Log] = Poller(listener)
        self.throttle = ReadThrottle()
        self.intake = Intake(logs, listener.send, permit=permit, reader=reader)

    def turn(self, seconds: float | None) -> int:
        """Sleeps for at most `seconds`, and handles one round. Returns the number of messages."""
        self.loop.sleep(seconds if self.intake.idle else min(1.0, seconds or 1.0))
        began = time.monotonic()
        count = size = 0
        self.answer()
        for peer, message, user in self._listener.messages(_ROUND_MESSAGES, _ROUND_BYTES):
            count += 1
            size += len(message)
            try:
                self.intake.handle(peer, message, user)
            except Exception as error:
                self.intake.refuse(peer, 0, error)
        self.intake.submit()
        now = time.monotonic()
        self.throttle.worked(began, now, size, self.intake.backlog_bytes)
        if now - self._ticked >= 1:
            self._ticked = now
            self.intake.tick()
        return count

    def answer(self) -> None:
        """Tells producers what has become durable."""
        for changed in dict.fromkeys(self.loop.news()):
            self.intake.changed(changed)
