"""Decides how long rows gather before they are shipped, and ships them when the caller has gone quiet.

`send` does most of the shipping itself, because a background thread gets little of the GIL beside a busy simulation.
The timer thread ships the last rows of a burst, keeps the session alive, and closes an orphaned sender.
"""

from __future__ import annotations

import contextlib
import threading
from time import monotonic
from typing import TYPE_CHECKING

from tfstream.client.producer import exit_hooks, signals
from tfstream.client.producer.flushing import flush_while_progressing
from tfstream.client.transport.ingest_channel import poll_interval
from tfstream.client.waiting import Flag
from tfstream.errors import Error

if TYPE_CHECKING:
    from tfstream.client.producer.sender import Sender

_LINGER = 0.002  # the shortest time for which rows gather, in seconds
# A caller gets one more linger for each so many rows in its last message. Shipping a message costs the caller's
# process about as much as packing a hundred small rows.
_ROWS_PER_LINGER = 16


class SenderTimer:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender

        # Guarded by `sender.lock`.
        self._idle = False  # the thread is in a long sleep, so `send` must ship each row at once
        self._shipped_at = 0.0

        # Set with no lock, by any thread, a signal handler or the garbage collector.
        self.wakeup = Flag()
        self.orphaned = False  # no caller will close the sender, so the thread must

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread in an exit hook, where `close` follows
            threading.Thread(target=self._run, name="tfstream-producer", daemon=True).start()

    def next_due(self, now: float, count: int) -> float:
        """Under `sender.lock`, after `count` rows were shipped: the time until which the next rows gather."""
        outbox = self._sender.outbox
        least = self._sender.settings.gather_seconds
        in_burst = count and (least or now - self._shipped_at < _LINGER)
        if count:
            self._shipped_at = now
        if self._idle:
            if not (in_burst or outbox.unsent or outbox.flying > 2):
                return 0.0
            self._idle = False
            self.wakeup.set()
        # The faster the caller is, or the further the daemon is behind, the more both gain from larger messages.
        lingers = max(1, min(5, count // _ROWS_PER_LINGER), outbox.flying + outbox.unsent - 1)
        if count >= _ROWS_PER_LINGER:
            now = monotonic()  # on busy cores, shipping may have taken all of the next rows' time
        return now + max(least, _LINGER * min(10, lingers))

    def _run(self) -> None:
        sender = self._sender
        while (channel := sender.channel) is not None and not self.orphaned:
            delay = sender.buffer.due - monotonic()
            if delay <= 0 and sender.lock.acquire(blocking=False):
                try:
                    delay = self._tick()
                except Error:
                    delay = 1.0  # the caller's next call raises it
                finally:
                    sender.lock.release()
            channel.log_warnings()
            signals.renew()
            self.wakeup.wait(max(delay, _LINGER))
            self.wakeup.clear()
        if sender.channel is not None:
            self._close_orphan()

    def _tick(self) -> float:
        """Under `sender.lock`: does what is due, and returns how long the thread may sleep."""
        sender = self._sender
        outbox, channel, buffer = sender.outbox, sender.channel, sender.buffer
        if channel is None:
            return 0.0
        self._idle = False
        if buffer.rows:
            sender.serve()
            return 0.0
        if not channel.waiters:  # or this would take the reply that is to wake them
            channel.pump()
        self._idle = True
        buffer.due = 0.0
        if buffer.rows:
            return 0.0  # a `send` has just added a row, and may have seen the earlier `due`
        if outbox.unsent and not channel.waiters:
            return poll_interval(monotonic() - (outbox.heard or 0.0), _LINGER)
        return 0.1 if outbox.bytes else 1.0

    def _close_orphan(self) -> None:
        sender = self._sender
        sender.seal()
        failure = None
        try:
            flush_while_progressing(sender, sender.settings.timeout, local=True)
            flush_while_progressing(sender, sender.settings.stall_timeout)
        except Error as error:
            failure = error
        exit_hooks.conclude(sender, failure)
