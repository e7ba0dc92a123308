"""A producer's link to a root: the daemon's own protocol and store, run in this process.

The daemon's side runs on a thread of its own. So no signal handler interrupts it, and a handler may use any link.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from tfstream.client.waiting import Flag
from tfstream.errors import StorageError
from tfstream.schema.rows import Buffer
from tfstream.store.policy import Policy
from tfstream.store.write.commit_log import Log
from tfstream.store.write.registry import LogRegistry
from tfstream.text import logger
from tfstream.wire.ingest_server import Intake

log = logger()

_STARVED_SECONDS = 0.005
_HANDOVER_SECONDS = 1.0
_CLOSE_SECONDS = 60.0


class _Host:
    """One stream's writer. The producers of a process share it, since a stream has one writing process.

    `previous` is the stream's last host, which may still be sealing its shard.
    """

    def __init__(self, root: Path, policy: Policy, previous: _Host | None) -> None:
        self.links: dict[bytes, LocalLink] = {}
        self.logs = LogRegistry(root, lambda stream: policy, self._changed)
        self.closing = False
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Flag | None] | None] = queue.SimpleQueue()
        self._intake = Intake(self.logs, self._send)  # only the host's thread uses it
        self._previous = previous
        self._busy_since = math.inf  # when the oldest message came that is not yet submitted; only a hint
        self._thread = threading.Thread(target=self._run, name="tfstream-ingest", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise StorageError(f"cannot open {root} for writing: {error}") from None

    def handle(self, peer: bytes, message: bytes) -> None:
        """Waits only if the host's thread is behind: beside a busy caller it gets little of the interpreter."""
        job = functools.partial(self._handle, peer, message)
        if monotonic() - self._busy_since > _STARVED_SECONDS:
            self.call(job, _HANDOVER_SECONDS)
        else:
            self._busy_since = min(self._busy_since, monotonic())
            self._jobs.put((job, None))

    def call(self, job: Callable[[], object], seconds: float) -> None:
        """Runs `job` on the host's thread, and waits for it for at most `seconds`."""
        done = Flag()
        self._jobs.put((job, done))
        done.wait(seconds)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        if self._previous is not None:
            self._previous.close()
            self._previous = None
        while (entry := self._jobs.get()) is not None:
            self._do(*entry)
            del entry  # or its message would stay in memory while the stream rests
        self.logs.close(_CLOSE_SECONDS)

    def _do(self, job: Callable[[], object], done: Flag | None) -> None:
        try:
            job()
            if done is not None or self._jobs.empty():  # messages that have piled up are encoded together
                self._intake.submit()
                self._busy_since = math.inf
        except Exception as error:
            log.exception("tfstream: writing to %s failed, and will be tried again", self.logs.root)
            # Samples may be counted and not stored. Trust only the disk: the producers send the rest again.
            for each in self.logs.all():
                each.abandon(error)
            self._intake = Intake(self.logs, self._send)
        if done is not None:
            done.set()

    def _handle(self, peer: bytes, message: bytes) -> None:
        self._intake.handle(peer, message)

    def _changed(self, changed: Log) -> None:
        self._jobs.put((lambda: self._intake.changed(changed), None))

    def _send(self, peer: bytes, reply: bytes) -> None:
        if (link := self.links.get(peer)) is not None:
            link.replies.append(reply)
            link.stirred.set()


_hosts: dict[tuple[Path, str], _Host] = {}
_hosts_lock = threading.RLock()  # a signal handler may open a link while its thread holds this


class LocalLink:
    """Has the methods of a `Connection`. The stream follows the policy of the first link to it."""

    def __init__(self, root: Path, stream: str, policy: Policy) -> None:
        self.name = f"the disk of {root}"
        self.replies: deque[bytes] = deque()
        self.stirred = Flag()
        self._key = (root.resolve(), stream)
        self._peer = os.urandom(8)
        with _hosts_lock:
            host = _hosts.get(self._key)
            if host is None or host.closing:
                host = _hosts[self._key] = _Host(self._key[0], policy, host)
            host.links[self._peer] = self
            self._host = host

    @property
    def log(self) -> Log | None:
        return self._host.logs.get(self._key[1])

    def open_existing(self) -> None:
        """Starts recovering the stream, if there is one, without waiting for a Hello."""
        self._host.call(lambda: self._host.logs.open(self._key[1], create=False), 2 * _CLOSE_SECONDS)

    def send(self, message: bytes) -> None:
        if not self._host.closing:
            self._host.handle(self._peer, message)

    def receive(self) -> tuple[Buffer, Buffer] | None:
        self.stirred.clear()
        with contextlib.suppress(IndexError):
            return self.replies.popleft(), b""
        return None

    def wait(self, seconds: float) -> None:
        self.stirred.wait(seconds)

    def reset(self) -> None:
        """Nothing can cut this link."""

    def close(self, linger: float = 0.0) -> None:
        """The last link to go seals the open shard, and releases the stream."""
        host = self._host
        with _hosts_lock:
            if host.links.pop(self._peer, None) is None or host.links:
                return
            host.closing = True
        host.close()
        with _hosts_lock:
            if _hosts.get(self._key) is host:
                del _hosts[self._key]


def _forget_parent() -> None:
    global _hosts_lock
    _hosts.clear()
    _hosts_lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
