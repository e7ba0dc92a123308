"""The loop behind the reader socket. It holds requests until their samples exist, and leaves the disk to workers.

The daemon keeps nothing for a reader between requests, so a slow or dead one costs only the replies it has not taken.
"""

from __future__ import annotations

import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfstream import limits
from tfstream.daemon.archiver import Archiver
from tfstream.daemon.poller import Poller
from tfstream.daemon.read_requests import Answer, answer
from tfstream.daemon.read_throttle import BEHIND_BYTES, ReadThrottle
from tfstream.errors import Busy, Error, ExpiredError, StorageError
from tfstream.objects.workers import Workers
from tfstream.schema.rows import Buffer
from tfstream.store.archive.tiered_source import NeedsArchive, TieredSource
from tfstream.store.format.layout import check_name, stream_names
from tfstream.store.read.root_source import RootSource
from tfstream.store.state import StreamState
from tfstream.store.write.commit_log import Log
from tfstream.store.write.registry import LogRegistry
from tfstream.text import logger
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.messages import Refused
from tfstream.wire.sockets import Listener

log = logger("tfstream.reads")

_WORKERS = 4
_ARCHIVE_WORKERS = 8  # apart from the others, so that a slow store holds up no reader of the root
_LONGEST_WAIT = 5.0
_LOOK_AGAIN = 0.05  # for a stream that another process writes, or that does not exist yet
_READER_SECONDS = 15.0
_BLOCK_BYTES = 4 * limits.MIB  # a reply costs as much of the interpreter as it takes to send a megabyte
_REPLY_BYTES = 48 * limits.MIB  # shared among the readers
_REQUEST_BYTES = 32 * limits.MIB  # of all requests that are not answered yet; each counts as at least 2 KiB


@dataclass(eq=False)
class _Asked:
    peer: bytes
    request: pb.Request
    kind: str
    body: Buffer
    user: str
    cost: int
    until: int  # the end that it waits for
    deadline: float


_Result = Answer | Error | NeedsArchive | None
_Done = tuple[_Asked, _Result]


class ReaderLoop:
    """`permit(user, stream)` raises unless the user may read the stream. `ingest` is named to a lost producer."""

    def __init__(
        self,
        listener: Listener,
        logs: LogRegistry,
        permit: Callable[[str, str | None], None],
        ingest: str,
        pace: ReadThrottle,
        archiver: Archiver,
    ) -> None:
        self._archiver, self._archive_workers = archiver, Workers("tfstream-read-archive", _ARCHIVE_WORKERS)
        self._listener, self._logs, self._permit, self._ingest = listener, logs, permit, ingest
        self._pace = pace
        self._open: dict[tuple[bytes, int], _Asked] = {}
        self._open_bytes = 0
        self._held: dict[str, list[_Asked]] = {}
        self._views: dict[str, RootSource] = {}
        self._heard: dict[tuple[bytes, str], float] = {}
        self._work: queue.SimpleQueue[_Asked] = queue.SimpleQueue()
        self._paced: deque[tuple[float, _Asked, Answer]] = deque()  # answers, and when each is due
        self._swept = 0.0
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="tfstream-reads", daemon=True)
        self.loop: Poller[str | _Done] = Poller(listener)
        self.refusals: Counter[str] = Counter()
        self.sent_bytes: Counter[str] = Counter()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def readers(self) -> Counter[str]:
        """For each stream, the readers that have asked for something lately."""
        return Counter(stream for _, stream in list(self._heard))

    def start(self) -> None:
        self._thread.start()
        for number in range(_WORKERS):
            threading.Thread(target=self._serve, name=f"tfstream-read-{number}", daemon=True).start()

    def changed(self, changed: Log) -> None:
        """Safe on any thread."""
        if changed.name in self._held:
            self.loop.post(changed.name)

    def stop(self) -> bool:
        """False if the loop is stuck, and still has its socket."""
        self._stopping = True
        self.loop.ring()
        self._thread.join(0.5)
        return not self.alive

    def _run(self) -> None:
        while not self._stopping:
            seconds = _LOOK_AGAIN if self._held else 1.0 if self._heard or self._views else None
            self.loop.sleep(min(_LOOK_AGAIN, self._paced[0][0] - time.monotonic()) if self._paced else seconds)
            while self._paced and self._paced[0][0] <= time.monotonic():
                self._send(*self._paced.popleft()[1:])
            for news in self.loop.news():
                if isinstance(news, str):
                    self._release(news)
                else:
                    self._reply(*news)
            for peer, message, user in self._listener.messages(64, 4 * limits.MIB):
                self._receive(peer, message, user)
            if time.monotonic() - self._swept >= _LOOK_AGAIN:
                self._sweep()
        self._listener.close()

    def _receive(self, peer: bytes, message: Buffer, user: str) -> None:
        request_id = 0
        try:
            request, kind, body = messages.parse_request(message)
            request_id, cost, now = request.id, max(len(message), 2048), time.monotonic()
            if kind in messages.INGEST_KINDS:
                raise Refused(f"this is the daemon's reader socket. Write to {self._ingest}", "wrong_socket")
            if kind != "list":
                self._permit(user, check_name(request.stream))
            if self._open_bytes + cost > _REQUEST_BYTES:
                raise Busy("the daemon to answer other readers", "overloaded")
        except Error as error:
            self._refuse(peer, request_id, error)
            return
        if (peer, request_id) in self._open:
            return  # the client has repeated it
        wait_ms = request.read.wait_ms or request.watch.wait_ms
        until = request.read.start + 1 if kind == "read" else request.watch.until
        asked = _Asked(peer, request, kind, body, user, cost, until, now + min(wait_ms / 1000, _LONGEST_WAIT))
        self._open[peer, request_id] = asked
        self._open_bytes += cost
        self._dispatch(asked, self._durable(request.stream), {})

    def _durable(self, stream: str) -> StreamState | None:
        writing = self._logs.get(stream)
        return None if writing is None else writing.state

    def _early(self, asked: _Asked, state: StreamState | None, *, unknown: bool) -> bool:
        """Whether the request should still wait. `unknown` is the answer when there is no state to go by."""
        if time.monotonic() >= asked.deadline:
            return False
        if state is None:
            return unknown
        return state.end < asked.until and not state.finished and asked.request.identity in (b"", state.identity)

    def _hold(self, asked: _Asked) -> None:
        stream = asked.request.stream
        self._held.setdefault(stream, []).append(asked)
        # A commit may have come before the stream was on the list of those to be told about.
        if not self._early(asked, self._durable(stream), unknown=True):
            self.loop.post(stream)

    def _release(self, stream: str) -> None:
        state = self._durable(stream)
        answers: dict[tuple[Any, ...], _Result] = {}
        for asked in self._held.pop(stream, []):
            self._dispatch(asked, state, answers)

    def _dispatch(self, asked: _Asked, state: StreamState | None, answers: dict[tuple[Any, ...], _Result]) -> None:
        """Holds the request, answers it here, or gives it to a worker. Tailing readers share their `answers`."""
        request = asked.request
        tails = request.read.wait_ms or request.watch.wait_ms
        if self._early(asked, state, unknown=False):
            self._hold(asked)
        elif tails and state is not None and request.stream in self._views and state.end - asked.until < 64:
            key: tuple[Any, ...] = (
                asked.user,
                request.identity,
                request.fields,
                request.terms,
                asked.kind,
                asked.until,
                request.read.stop,
            )
            key += tuple(request.read.keys)
            if not isinstance(answers.get(key), tuple):
                answers[key] = self._answer(asked)  # just written, so in memory: a worker would only add delay
            self._reply(asked, answers[key])
        else:
            self._work.put(asked)

    def _sweep(self) -> None:
        now = self._swept = time.monotonic()
        for stream in list(self._held):
            self._release(stream)
        self._heard = {key: heard for key, heard in self._heard.items() if now - heard < _READER_SECONDS}
        wanted = {stream for _, stream in self._heard} | {asked.request.stream for asked in self._open.values()}
        for stream in set(self._views) - wanted:
            self._views.pop(stream, None)

    def _serve(self) -> None:
        while True:
            asked = self._work.get()
            self.loop.post((asked, self._answer(asked)))

    def _answer(self, asked: _Asked, *, patient: bool = False) -> _Result:
        """None if the request should wait. Only with `patient` is the archive called."""
        request = asked.request
        try:
            self._permit(asked.user, None if asked.kind == "list" else request.stream)  # it may have been revoked
            if asked.kind == "list":
                names = [name for name in stream_names(self._logs.root) if self._permitted(asked.user, name)]
                return pb.Reply(id=request.id, streams=names), None
            view = self._view(request.stream)
            if asked.deadline > time.monotonic() and self._early(asked, view.refresh(), unknown=not request.identity):
                return None
            share = _REPLY_BYTES // (2 * max(1, len(self._heard)))
            history = TieredSource(view, self._archiver.view(request.stream), patient=patient)
            most = _BLOCK_BYTES if asked.kind == "read" else limits.MIB
            return answer(history, request, asked.kind, asked.body, max(32 * limits.KIB, min(most, share)))
        except NeedsArchive as need:
            return need
        except Error as error:
            if isinstance(error, StorageError):
                self._views.pop(request.stream, None)  # the folder may hold another stream now
            return error
        except Exception as error:
            log.exception("failed to answer a reader")
            return StorageError(f"the daemon failed to answer: {error!r}")

    def _view(self, stream: str) -> RootSource:
        view = self._views.get(stream)
        if view is None:
            view = RootSource(self._logs.root, stream, trusted=lambda: self._durable(stream), mapped=False)
            if view.refresh() is not None:
                view = self._views.setdefault(stream, view)
        return view

    def _permitted(self, user: str, stream: str) -> bool:
        try:
            self._permit(user, stream)
        except Error:
            return False
        return True

    def _reply(self, asked: _Asked, result: _Result) -> None:
        if result is None:
            self._hold(asked)
            return
        if isinstance(result, NeedsArchive):
            self._archive_workers.submit(lambda: self.loop.post((asked, self._answer(asked, patient=True))))
            return
        if not isinstance(result, Error) and (size := _catch_up_bytes(asked.request, result)):
            now = time.monotonic()
            if (due := self._pace.due(size, now)) > now:
                self._paced.append((due, asked, result))
                return
        self._send(asked, result)

    def _send(self, asked: _Asked, result: Answer | Error) -> None:
        request = asked.request
        del self._open[asked.peer, request.id]
        self._open_bytes -= asked.cost
        if isinstance(result, Error):
            self._refuse(asked.peer, request.id, result)
            return
        reply, body = result
        reply.id = request.id
        if reply.HasField("state"):
            self._heard[asked.peer, request.stream] = time.monotonic()
            self.sent_bytes[request.stream] += 0 if body is None else len(body)
        self._listener.send(asked.peer, reply.SerializeToString(), body)

    def _refuse(self, peer: bytes, request_id: int, error: Error) -> None:
        self.refusals[messages.reason_of(error)] += 1
        if not isinstance(error, (Busy, ExpiredError)):
            log.warning("refused a reader: %s", error)
        self._listener.send(peer, messages.refusal(error, request_id))


def _catch_up_bytes(request: pb.Request, result: Answer) -> int:
    """The size of an answer to a read that is far from the stream's end; 0 for any other."""
    reply, body = result
    if body is None or not request.HasField("read") or not reply.block.count:
        return 0
    behind = (reply.state.end - request.read.start) * len(body) // reply.block.count
    return len(body) if behind > BEHIND_BYTES else 0
