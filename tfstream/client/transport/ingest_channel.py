"""Gives an `Outbox` its I/O: a link and a clock. A link that stays silent is reconnected."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from tfstream.client.transport.local_link import LocalLink
from tfstream.client.waiting import Wait, from_signal_handler
from tfstream.errors import BadArgument, Error, RefusedError
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import check_name
from tfstream.store.policy import Policy
from tfstream.text import logger
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire import messages
from tfstream.wire.ingest_client import Outbox
from tfstream.wire.sockets import Connection, is_address

log = logger()

Link = Connection | LocalLink

START_HINT = "Is it running? Start it with `tfstream serve`, or check the address"

# In seconds:
_RECONNECT_AFTER = 10.0
_SHORTEST_POLL = 0.02  # a waiting thread must poll, since another thread may take the reply that would wake it
_LONGEST_POLL = 0.25
_BYE_WAIT = 0.25
_WARN_AFTER = 5.0  # of being turned away

_BYE_ID = 1 << 62  # no Hello has it
_bye_unanswered: dict[str, float] = {}  # by link: when last. Many producers of a dead daemon must not each wait


def poll_interval(waited: float, shortest: float) -> float:
    """How long to sleep between two polls. It grows, or many waiting producers would starve their daemon of CPU."""
    return min(max(shortest, waited / 4), _LONGEST_POLL)


def check_target(target: PathLike, stream: str) -> None:
    check_name(stream)
    if not is_address(target) and (not os.fspath(target) or "://" in os.fspath(target)):
        raise BadArgument(f"cannot write to {target!r}. Give a daemon's ingest address, or a folder")


def link_to(target: PathLike, stream: str, keys: PathLike | None, policy: Policy) -> Link:
    check_target(target, stream)
    if is_address(target):
        return Connection(str(target), keys)
    return LocalLink(Path(target).expanduser(), stream, policy)


class IngestChannel:
    """Call its methods under `lock`, except for `log_warnings`, and for `until` and `greet`, which take it."""

    def __init__(self, link: Link, outbox: Outbox, lock: AbstractContextManager[object] | None = None) -> None:
        self.link = link
        self.outbox = outbox
        self._lock = lock or nullcontext()
        self.waiters: set[int] = set()  # the threads in `until`, which add and remove themselves with no lock
        self._warnings: deque[str] = deque(maxlen=1)  # `pump` appends, and `log_warnings` pops with no lock

        # Guarded by the lock.
        self.pumping = False
        self._unanswered_since: float | None = None
        self._reconnect_after = _RECONNECT_AFTER
        self._warn_at: float | None = None  # None unless the target turns this producer away

    def pump(self) -> None:
        """Takes the replies that have come, and sends what is due. Never waits; an error is left in the outbox."""
        outbox, link = self.outbox, self.link
        now = time.monotonic()
        try:
            self.pumping = True
            if outbox.error is not None:
                return
            while True:
                had_pieces = outbox.sending_pieces
                while (reply := link.receive()) is not None:
                    outbox.receive(reply[0], now)
                    self._unanswered_since = None
                    self._reconnect_after = _RECONNECT_AFTER
                if had_pieces and not outbox.ready:
                    link.reset()  # or the Hello would wait behind the rest of them
                if self._unanswered_since is not None and now - self._unanswered_since > self._reconnect_after:
                    self._unanswered_since = None
                    # Twice as long each time, or a large message on a slow link would never get through.
                    self._reconnect_after = min(
                        2 * self._reconnect_after, 600 if outbox.ready else 2 * _RECONNECT_AFTER
                    )
                    link.reset()
                    outbox.regreet()
                due = outbox.due(now)
                if not due:
                    self._note_if_turned_away(now)
                    return
                self._unanswered_since = self._unanswered_since or now
                for message in due:
                    link.send(message)
        except Error as error:
            if from_signal_handler(error):
                raise
            outbox.fail(error.with_traceback(None))  # its frames would keep the caller's objects alive
        finally:
            self.pumping = False

    def _note_if_turned_away(self, now: float) -> None:
        """Once for each wait. `send` goes on until the buffer is full, so nothing else would say it for long."""
        if not self.outbox.pause or self.outbox.ready:
            self._warn_at = None
        elif self._warn_at is None:
            self._warn_at = now + _WARN_AFTER
        elif now >= self._warn_at and not self.waiters:  # those say it themselves
            self._warn_at = math.inf
            self._warnings.append(f"holding the samples of {self.outbox.stream} for {self.explain()}")

    def log_warnings(self) -> None:
        """For one thread, without the lock: a signal handler may wait for that while its thread holds the logger's."""
        if self._warnings:
            log.warning("tfstream: %s", self._warnings.popleft())

    def until(self, done: Callable[[], bool], wait: Wait, what: Callable[[], str]) -> None:
        """Pumps until `done`, which is called under the lock. In messages, `what` precedes the link's name."""
        began = time.monotonic()
        try:
            self.waiters.add(threading.get_ident())
            while True:
                with self._lock:
                    self.pump()
                    if done():
                        return
                    if self.outbox.error is not None:
                        raise self.outbox.error
                    why = self.explain()
                wait.check(f"{what()}{why}")
                self.link.wait(wait.remaining(poll_interval(time.monotonic() - began, _SHORTEST_POLL)))
        finally:
            self.waiters.discard(threading.get_ident())

    def greet(self, proposal: Schema | None, wait: Wait) -> Schema | None:
        """Returns the stream's schema, after it has taken on `proposal`."""
        with self._lock:
            self.outbox.propose(proposal)
        self.until(lambda: self.outbox.ready, wait, lambda: "an answer from ")
        return self.outbox.schema

    def explain(self) -> str:
        """The link's name, and why it is slow if that is known."""
        heard = self.outbox.heard
        name = self.link.name
        if isinstance(self.link, Connection):
            if heard is None:
                return f"{name}. {START_HINT}"
            if time.monotonic() - heard > 2:
                return f"{name}, which has not answered for {time.monotonic() - heard:.0f} s"
        return f"{name}, which is waiting for {self.outbox.pause}" if self.outbox.pause else name

    def say_bye(self) -> None:
        """Waits briefly for the answer. Or else the process might exit with the Bye unsent, and look as if killed."""
        link = self.link
        if self.outbox.heard is None:
            return
        link.send(self.outbox.bye(_BYE_ID))
        began = time.monotonic()
        answers = isinstance(link, Connection) and self.outbox.welcome and self.outbox.welcome.answers_bye
        if not answers or began - _bye_unanswered.get(link.name, -math.inf) < _RECONNECT_AFTER:
            return
        while (left := began + _BYE_WAIT - time.monotonic()) > 0:
            with suppress(RefusedError):  # for its keys, after a reconnect
                if (reply := link.receive()) is None:
                    link.wait(min(left, _SHORTEST_POLL))
                elif messages.parse_reply(reply[0]).id == _BYE_ID:
                    return
        _bye_unanswered[link.name] = began

    def close(self) -> None:
        try:
            self.say_bye()
        finally:
            self.link.close(linger=0.1)
