"""A producer's link to a root: the daemon's own protocol and store, run in this process.

The daemon's side runs on its own ingest thread. So no signal handler interrupts it, and a handler may use any link.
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

from tfstream import limits
from tfstream.client.waiting import Flag
from tfstream.errors import StorageError
from tfstream.schema.rows import Buffer
from tfstream.store.policy import Policy
from tfstream.store.write.commit_log import Log
from tfstream.store.write.registry import LogRegistry
from tfstream.text import logger
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_server import Intake
from tfstream.wire.manager import Manager
from tfstream.wire.messages import Message

log = logger()

LOCAL_POLICY = Policy(min_free=64 * limits.MIB)
"""For a producer or a publisher that writes a root itself."""

_STARVED_SECONDS = 0.005
_HANDOVER_SECONDS = 1.0
_CLOSE_SECONDS = 60.0


class _LocalWriter:
    """One stream's writer. The producers of a process share it, since a stream has one writing process.

    `previous` is the stream's last writer, which may still be sealing its shard.
    """

    def __init__(self, root: Path, policy: Policy, previous: _LocalWriter | None) -> None:
        # Changed under `_writers_lock`.
        self.links: dict[bytes, LocalLink] = {}
        self.closing = False

        # The ingest thread's. Other threads reach it through `_jobs`.
        self.logs = LogRegistry(root, lambda stream: policy, self._changed)
        self._intake = self._new_intake()
        self._manager = Manager(self.logs, lambda: self._intake, lambda job: self._jobs.put((job, None)))
        self._previous = previous

        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Flag | None] | None] = queue.SimpleQueue()
        self._busy_since = math.inf  # when the oldest message came that is not yet submitted; only a hint
        self._thread = threading.Thread(target=self._run, name="tfstream-ingest", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise StorageError(f"cannot open {root} for writing: {error}") from None

    def handle(self, peer: bytes, message: Message) -> None:
        """Waits only if the ingest thread is behind, as it is when a busy caller keeps the GIL from it."""
        job = functools.partial(self._handle, peer, message)
        if monotonic() - self._busy_since > _STARVED_SECONDS:
            self.call(job, _HANDOVER_SECONDS)
        else:
            self._busy_since = min(self._busy_since, monotonic())
            self._jobs.put((job, None))

    def call(self, job: Callable[[], object], seconds: float) -> None:
        """Runs `job` on the ingest thread, and waits for it for at most `seconds`."""
        done = Flag()
        self._jobs.put((job, done))
        done.wait(seconds)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _new_intake(self) -> Intake:
        # A large row is shared with its producer, where pieces would be joined into a copy.
        return Intake(self.logs, self._send, manage=self._manage, piece_bytes=2 * limits.SAMPLE_BYTES)

    def _run(self) -> None:
        if self._previous is not None:
            self._previous.close()
            self._previous = None
        closing = False
        while not (closing and self._manager.idle):
            try:
                entry = self._jobs.get(timeout=None if closing else self._manager.poll())
            except queue.Empty:
                continue
            if entry is None:
                closing = True
            else:
                self._do(*entry)
            del entry  # or its message would stay in memory while the stream is idle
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
            self._intake = self._new_intake()
        if done is not None:
            done.set()

    def _handle(self, peer: bytes, message: Message) -> None:
        self._intake.handle(peer, message)

    def _manage(self, peer: bytes, request: pb.Request, user: str) -> None:
        self._manager.handle(request, functools.partial(self._send, peer))

    def _changed(self, changed: Log) -> None:
        self._jobs.put((lambda: self._intake.changed(changed), None))

    def _send(self, peer: bytes, reply: bytes) -> None:
        if (link := self.links.get(peer)) is not None:
            link.replies.append(reply)
            link.stirred.set()


_writers: dict[tuple[Path, str], _LocalWriter] = {}
_writers_lock = threading.RLock()  # a signal handler may open a link while its thread holds this


class LocalLink:
    """Has the methods of a `Connection`. The stream follows the policy of the first link to it."""

    def __init__(self, root: Path, stream: str, policy: Policy) -> None:
        self.name = f"the disk of {root}"
        self.replies: deque[bytes] = deque()
        self.stirred = Flag()
        self._key = (root.resolve(), stream)
        self._peer = os.urandom(8)
        with _writers_lock:
            writer = _writers.get(self._key)
            if writer is None or writer.closing:
                writer = _writers[self._key] = _LocalWriter(self._key[0], policy, writer)
            writer.links[self._peer] = self
            self._writer = writer

    @property
    def log(self) -> Log | None:
        return self._writer.logs.get(self._key[1])

    def open_existing(self) -> None:
        """Starts recovering the stream, if there is one, without waiting for a Hello."""
        self._writer.call(lambda: self._writer.logs.open(self._key[1], create=False), 2 * _CLOSE_SECONDS)

    def send(self, message: Message) -> None:
        if not self._writer.closing:
            self._writer.handle(self._peer, message)

    def receive(self) -> tuple[Buffer, Buffer] | None:
        self.stirred.clear()
        with contextlib.suppress(IndexError):
            return self.replies.popleft(), b""
        return None

    def wait(self, seconds: float) -> None:
        self.stirred.wait(seconds)

    def reset(self) -> None:
        """Does nothing: this link cannot be disconnected."""

    def close(self, linger: float = 0.0) -> None:
        """The last link to close seals the open shard, and releases the stream."""
        writer = self._writer
        with _writers_lock:
            if writer.links.pop(self._peer, None) is None or writer.links:
                return
            writer.closing = True
        writer.close()
        with _writers_lock:
            if _writers.get(self._key) is writer:
                del _writers[self._key]


def _forget_parent() -> None:
    global _writers_lock
    _writers.clear()
    _writers_lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
