"""Requests and their replies, over a link that may lose either. Requests are idempotent, so they are retried."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from tfstream.client.transport.ingest_channel import START_HINT, Link
from tfstream.client.waiting import Wait
from tfstream.errors import Timeout
from tfstream.schema.rows import Buffer
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.hosts import refuses

# In seconds:
GRACE = 1.0  # however short the timeout, a daemon that listens has this long to answer
_FIRST_PROBE = 0.01  # no sooner than this is a late answer a reason to probe whether the daemon listens
_PROBE_INTERVAL = 0.25
_BUSY_RETRY = 0.1
_FIRST_RETRY = 1.0  # the interval then doubles
_LONGEST_RETRY = 60.0
_RECONNECT_FROM = 8.0  # from this interval on, each retry also reconnects


@dataclass
class _Sent:
    id: int
    message: bytes
    answer: tuple[pb.Reply, Buffer] | None = None


class Requester:
    """A call raises `Timeout` after `timeout` seconds with no answer, or after `first_timeout` if none has ever come.

    A shorter limit is extended to `grace`, unless nothing listens at `address`. One thread uses it at a time. A child
    of `fork` opens a link of its own.
    """

    def __init__(
        self,
        connect: Callable[[], Link],
        timeout: float | None,
        first_timeout: float | None,
        address: str | None = None,
        grace: float = GRACE,
    ) -> None:
        self._connect = connect
        self._timeout = timeout
        self._first_timeout = min((limit for limit in (timeout, first_timeout) if limit is not None), default=None)
        self._address = address
        self._grace = grace
        self._link: Link | None = None
        self._pid = 0  # of the process that opened the link
        self._ids = itertools.count(1)
        self._heard = False
        self._ahead: dict[bytes, _Sent] = {}  # the prefetched requests, by their bytes without an id

    def send_ahead(self, request: pb.Request) -> None:
        """Prefetches: a `call` of the same request finds its answer on the way. A call of another forgets them all."""
        link = self._linked()
        key = request.SerializeToString()
        sent = self._ahead[key] = self._numbered(request, b"")
        link.send(sent.message)

    def is_ahead(self, request: pb.Request) -> bool:
        return self._pid == os.getpid() and request.SerializeToString() in self._ahead

    def call(self, request: pb.Request, body: bytes = b"", held: float = 0.0) -> tuple[pb.Reply, Buffer]:
        """Returns the reply's header and body. The daemon may wait for `held` seconds before it answers."""
        link = self._linked()
        sent = self._ahead.pop(request.SerializeToString(), None) if self._ahead else None
        if sent is None:
            self._ahead.clear()
            sent = self._numbered(request, body)
            link.send(sent.message)
        try:
            return self._await(link, sent, held)
        except KeyboardInterrupt:
            self.close()  # it may have come between the two frames of a reply
            raise

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
        self._link = None
        self._ahead = {}

    def _linked(self) -> Link:
        if self._link is None or self._pid != os.getpid():
            self._link = self._connect()
            self._pid = os.getpid()
            self._ahead = {}
        return self._link

    def _numbered(self, request: pb.Request, body: bytes) -> _Sent:
        """The request itself is left as it is."""
        numbered = pb.Request(id=next(self._ids))
        numbered.MergeFrom(request)
        return _Sent(numbered.id, messages.request_head(numbered) + body)

    def _receive(self, link: Link, wanted: _Sent) -> tuple[pb.Reply, Buffer] | None:
        """The answer to `wanted`, if it has come. Those to prefetched requests are kept, and others are dropped."""
        while wanted.answer is None and (received := link.receive()) is not None:
            reply = messages.parse_reply(received[0])
            self._heard = True
            for sent in (wanted, *self._ahead.values()):
                if reply.id in (sent.id, 0):
                    sent.answer = reply, received[1]
                    break
        answer = wanted.answer
        wanted.answer = None
        return answer

    def _await(self, link: Link, wanted: _Sent, held: float) -> tuple[pb.Reply, Buffer]:
        limit = self._timeout if self._heard else self._first_timeout
        wait = Wait(None if limit is None else max(limit, held + self._grace))
        probe_at = math.inf if limit is None else time.monotonic() + max(limit, held + _FIRST_PROBE)
        interval = _FIRST_RETRY
        retry_at = time.monotonic() + held + interval
        look_at = 0.0
        why = ""
        while True:
            while (answer := self._receive(link, wanted)) is not None:
                reply = answer[0]
                if not reply.HasField("refusal"):
                    return answer
                if reply.refusal.kind != pb.Refusal.RETRY:
                    raise messages.error_of(reply.refusal)
                interval = _FIRST_RETRY
                retry_at = time.monotonic() + _BUSY_RETRY
                why = f", which is waiting for {reply.refusal.message}"
            now = time.monotonic()
            if now >= probe_at:
                if self._address is not None and refuses(self._address, _PROBE_INTERVAL):
                    self.close()  # or the requests of a caller that polls would pile up in the link
                    raise Timeout(f"gave up after {limit:.1f} s waiting for an answer from {link.name}. {START_HINT}")
                probe_at = time.monotonic() + _PROBE_INTERVAL
            elif interval > _RECONNECT_FROM and now >= look_at:
                # Long pauses spare a daemon that is slow. One that has died has lost the request.
                look_at = now + _FIRST_RETRY
                if self._address is not None and refuses(self._address, _PROBE_INTERVAL):
                    interval = _FIRST_RETRY
                    retry_at = now + interval
            elif now >= retry_at:
                if interval >= _RECONNECT_FROM:
                    link.reset()
                for sent in (wanted, *self._ahead.values()):
                    if sent.answer is None:
                        link.send(sent.message)
                interval = min(2 * interval, _LONGEST_RETRY)
                retry_at = time.monotonic() + held + interval
            else:
                wait.check(f"an answer from {link.name}" + (why if self._heard else f". {START_HINT}"))
                link.wait(wait.remaining(min(0.5, retry_at - now, probe_at - now)))
