"""The loop behind the ingest socket. It receives and encodes; the disk is left to the commit tasks."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from tfstream import limits
from tfstream.daemon.annotator import Annotator, annotated_stream
from tfstream.daemon.auth import Grants
from tfstream.daemon.fair_workers import FairWorkers
from tfstream.daemon.poller import Poller
from tfstream.daemon.readers.read_throttle import ReadThrottle
from tfstream.errors import Busy
from tfstream.store.write.commit_log import Log
from tfstream.store.write.registry import LogRegistry
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_server import Intake
from tfstream.wire.manager import Manager
from tfstream.wire.sockets import Listener

_ROUND_MESSAGES = 512
_ROUND_BYTES = 2 * limits.MIB
_ANNOTATING_THREADS = 3
_ANNOTATING_PEERS = 8  # of one stream at once; the others try again
_ANNOTATING_BYTES = 32 * limits.MIB  # of all such requests. One stream may have a quarter


class IngestLoop:
    """Runs on the daemon's main thread, which calls `turn` again and again."""

    def __init__(
        self,
        listener: Listener,
        logs: LogRegistry,
        grants: Grants,
        reader: str,
        annotator: Annotator,
    ) -> None:
        self._listener = listener
        self._logs = logs
        self._grants = grants
        self._annotator = annotator
        self._workers = FairWorkers("tfstream-annotate", _ANNOTATING_THREADS)
        # By stream and forwarder: the size of the request that is with a worker.
        self._annotating: dict[str, dict[bytes, int]] = {}
        self._annotating_bytes = 0
        self._ticked = time.monotonic()
        self.loop: Poller[Log | Callable[[], None]] = Poller(listener)
        self.throttle = ReadThrottle()
        self.intake = Intake(
            logs,
            listener.send,
            permit=grants.write,
            reader=reader,
            annotate=self._annotate,
            manage=self._manage,
            producers=self._list_producers,
            reaches=listener.reaches,
        )
        self.manager = Manager(logs, lambda: self.intake, self.loop.post)

    def turn(self, seconds: float | None) -> int:
        """Sleeps for at most `seconds`, and handles one round. Returns the number of messages."""
        self.loop.sleep(min(self.manager.poll(), seconds or 1.0))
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
        self.throttle.worked(began, now, size, self.intake.flow.backlog_bytes)
        if now - self._ticked >= 1:
            self._ticked = now
            self.intake.tick()
        return count

    def answer(self) -> None:
        """Tells producers what has become durable."""
        for news in dict.fromkeys(self.loop.news()):
            if isinstance(news, Log):
                self.intake.changed(news)
            else:
                news()

    def producers(self, request: pb.Request, user: str) -> pb.Reply:
        """Answers a request for the list of producers. Safe on any thread."""
        grants = self._grants
        grants.read(user, None)
        return self.intake.roster.page(request, time.monotonic(), partial(grants.may_read, user), grants.name_of)

    def _list_producers(self, peer: bytes, request: pb.Request, user: str) -> None:
        reply = self.producers(request, user)
        reply.id = request.id
        self._listener.send(peer, reply.SerializeToString())

    def _manage(self, peer: bytes, request: pb.Request, user: str) -> None:
        """Sealing deletes nothing, so a writer may ask for it too. Anyone may send the empty request."""
        asked = request.manage
        if asked.HasField("seal"):
            if not self._grants.may(user, request.stream, "admin"):
                self._grants.write(user, request.stream)
        elif asked.ByteSize():
            self._grants.admin(user, request.stream, self._listener.address)
        self.manager.handle(request, partial(self._listener.send, peer))

    def _annotate(self, peer: bytes, request: pb.Request, user: str) -> None:
        """Hands a forwarder's annotations to a worker."""
        self._grants.write(user, request.stream)
        stream = self._logs.open(request.stream, create=False)
        if stream is not None and stream.state is None and not stream.writable:
            raise Busy(f"{stream.name} to be recovered", "storage")
        state = annotated_stream(request, None if stream is None else stream.state)
        peers = self._annotating.get(request.stream, {})
        size = request.ByteSize()
        room = min(_ANNOTATING_BYTES - self._annotating_bytes, _ANNOTATING_BYTES // 4 - sum(peers.values()))
        if peer in peers or len(peers) >= _ANNOTATING_PEERS or (self._annotating and size > room):
            raise Busy("the daemon to store other annotations", "overloaded")
        self._annotating.setdefault(request.stream, peers)[peer] = size
        self._annotating_bytes += size

        def work() -> None:
            result: pb.Reply | Exception
            try:
                result = self._annotator.answer(user, request, state)
            except Exception as error:
                result = error
            self.loop.post(partial(self._annotated, peer, request, result))

        self._workers.submit(request.stream, work)

    def _annotated(self, peer: bytes, request: pb.Request, result: pb.Reply | Exception) -> None:
        self._annotating_bytes -= self._annotating[request.stream].pop(peer)
        if not self._annotating[request.stream]:
            del self._annotating[request.stream]
        if isinstance(result, Exception):
            self.intake.refuse(peer, request.id, result)
        else:
            result.id = request.id
            self._listener.send(peer, result.SerializeToString())
