"""Requests and their replies, over a link that may lose either. Requests are idempotent, so they are retried."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable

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
        self._ahead: tuple[bytes, int] | None = None  # a prefetched request, and its id

    def send_ahead(self, request: pb.Request) -> None:
        """Prefetches: if the next `call` makes the same request, its answer is already on the way."""
        self._ahead = request.SerializeToString(), next(self._ids)
        request.id = self._ahead[1]
        self._linked().send(messages.request_head(request))

    def call(self, request: pb.Request, body: bytes = b"", held: float = 0.0) -> tuple[pb.Reply, Buffer]:
        """Returns the reply's header and body. The daemon may wait for `held` seconds before it answers."""
        link = self._linked()
        ahead, self._ahead = self._ahead, None
        sent = ahead is not None and ahead[0] == request.SerializeToString()
        request.id = ahead[1] if ahead and sent else next(self._ids)
        message = messages.request_head(request) + body
        if not sent:
            link.send(message)
        try:
            return self._await(link, request.id, message, held)
        except KeyboardInterrupt:
            self.close()  # it may have come between the two frames of a reply
            raise

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
        self._link = self._ahead = None

    def _linked(self) -> Link:
        if self._link is None or self._pid != os.getpid():
            self._link = self._connect()
            self._pid = os.getpid()
            self._ahead = None
        return self._link

    def _await(self, link: Link, wanted: int, message: bytes, held: float) -> tuple[pb.Reply, Buffer]:
        limit = self._timeout if self._heard else self._first_timeout
        wait = Wait(None if limit is None else max(limit, held + self._grace))
        probe_at = math.inf if limit is None else time.monotonic() + max(limit, held + _FIRST_PROBE)
        interval = _FIRST_RETRY
        retry_at = time.monotonic() + held + interval
        why = ""
        while True:
            while (received := link.receive()) is not None:
                reply = messages.parse_reply(received[0])
                self._heard = True
                if reply.id not in (wanted, 0):
                    continue
                if not reply.HasField("refusal"):
                    return reply, received[1]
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
            elif now >= retry_at:
                if interval >= _RECONNECT_FROM:
                    link.reset()
                link.send(message)
                interval = min(2 * interval, _LONGEST_RETRY)
                retry_at = time.monotonic() + held + interval
            else:
                wait.check(f"an answer from {link.name}" + (why if self._heard else f". {START_HINT}"))
                link.wait(wait.remaining(min(0.5, retry_at - now, probe_at - now)))
