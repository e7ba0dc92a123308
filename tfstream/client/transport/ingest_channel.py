"""An outbox on a link: the shell that gives the ingest protocol its socket and its clock."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from tfstream.client.transport.local_link import LocalLink
from tfstream.client.waiting import Wait, from_signal_handler
from tfstream.errors import BadArgument, Error
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import check_name
from tfstream.store.policy import Policy
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire.copying import copied
from tfstream.wire.ingest_client import Outbox
from tfstream.wire.sockets import Connection, is_address

_SILENCE = 10.0  # after so long with no answer, connect again
_GLANCE = 0.02  # another thread may take the reply that a waiting one is woken for
_LONGEST_GLANCE = 0.25


def pause_after(waited: float, shortest: float) -> float:
    """How long to sleep between two looks. It grows, or a crowd of waiting producers would starve their daemon."""
    return min(max(shortest, waited / 4), _LONGEST_GLANCE)


def check_target(target: PathLike, stream: str) -> None:
    check_name(stream)
    if not is_address(target) and (not os.fspath(target) or "://" in os.fspath(target)):
        raise BadArgument(f"cannot write to {target!r}. Give a daemon's ingest address, or a folder")


def link_to(target: PathLike, stream: str, keys: PathLike | None, policy: Policy) -> Connection | LocalLink:
    check_target(target, stream)
    if is_address(target):
        return Connection(str(target), keys)
    return LocalLink(Path(target).expanduser(), stream, policy)


class IngestChannel:
    """Calls are made under `lock`, except for `until` and `greet`, which take it themselves."""

    copies = False
    """Whether ZeroMQ gets a copy of each message: in a signal handler, and for all channels once the process exits."""

    def __init__(
        self, link: Connection | LocalLink, outbox: Outbox, lock: AbstractContextManager[object] | None = None
    ) -> None:
        self.link, self.outbox = link, outbox
        self._lock = lock or nullcontext()
        self._asked: float | None = None  # when the oldest message that has had no answer was sent
        self._silence = _SILENCE
        self.pumping = False
        self.waiters: set[int] = set()
        """The threads that are in `until`."""

    def pump(self) -> None:
        """Takes the replies that have come, and sends what is due. Never waits; an error is left in the outbox."""
        outbox, link, now = self.outbox, self.link, time.monotonic()
        try:
            self.pumping = True
            if outbox.error is not None:
                return
            while True:
                while (reply := link.receive()) is not None:
                    outbox.receive(reply[0], now)
                    self._asked, self._silence = None, _SILENCE
                if self._asked is not None and now - self._asked > self._silence:
                    # Twice as long each time, or a large message on a slow link would never get through.
                    self._asked, self._silence = None, min(2 * self._silence, 600 if outbox.ready else 2 * _SILENCE)
                    link.reset()
                    outbox.regreet()
                due = outbox.due(now)
                if not due:
                    return
                self._asked = self._asked or now
                for message in due:
                    link.send(copied(message) if self.copies and isinstance(link, Connection) else message)
        except Error as error:
            if from_signal_handler(error):
                raise
            outbox.error = error.with_traceback(None)  # its frames would keep the caller's objects alive
        finally:
            self.pumping = False

    def until(self, done: Callable[[], bool], wait: Wait, what: Callable[[], str]) -> None:
        """Pumps until `done`, which is called under the lock. `what` is put before the name of the link."""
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
                self.link.wait(wait.remaining(pause_after(time.monotonic() - began, _GLANCE)))
        finally:
            self.waiters.discard(threading.get_ident())

    def greet(self, proposal: Schema | None, wait: Wait) -> Schema | None:
        """Returns the stream's schema, after it has taken on `proposal`."""
        with self._lock:
            self.outbox.propose(proposal)
        self.until(lambda: self.outbox.ready, wait, lambda: "an answer from ")
        return self.outbox.schema

    def explain(self) -> str:
        """The link, and why it is slow, as far as is known."""
        heard, name = self.outbox.heard, self.link.name
        if isinstance(self.link, Connection):
            if heard is None:
                return f"{name}. Is it running? Start it with `tfstream serve`, or check the address"
            if time.monotonic() - heard > 2:
                return f"{name}, which has not answered for {time.monotonic() - heard:.0f} s"
        return f"{name}, which is waiting for {self.outbox.pause}" if self.outbox.pause else name

    def close(self) -> None:
        if self.outbox.heard is not None:
            self.link.send(self.outbox.bye())
        self.link.close(linger=0.1)
