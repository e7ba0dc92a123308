"""Requests and their replies, over a link that may lose either. Every request can be repeated without harm."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable

from tfstream.client.transport.local_link import LocalLink
from tfstream.client.waiting import Wait
from tfstream.errors import Busy, Timeout
from tfstream.schema.rows import Buffer
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.listening import refuses
from tfstream.wire.sockets import Connection

GRACE = 1.0  # however short the timeout, a daemon that listens has this long to answer
_PROMPT = 0.01  # an answer that takes longer is a reason to look whether the daemon listens
_LOOK = 0.25
_START_IT = ". Is it running? Start it with `tfstream serve`, or check the address"
_REPEAT = 1.0
_RECONNECT = 8.0
_LONGEST_REPEAT = 60.0


class Requester:
    """A call raises `Timeout` after `timeout` seconds with no answer, or after `patience` if none has ever come.

    A shorter limit is stretched to `grace`, unless nothing listens at `address`.
    """

    def __init__(
        self,
        connect: Callable[[], Connection | LocalLink],
        timeout: float | None,
        patience: float | None,
        address: str | None = None,
        grace: float = GRACE,
    ) -> None:
        self._address = address
        self._grace = grace
        self._connect, self._timeout = connect, timeout
        self._patience = min((limit for limit in (timeout, patience) if limit is not None), default=None)
        self._link: Connection | LocalLink | None = None
        self._pid = 0
        self._ids = itertools.count(1)
        self._heard = False
        self._ahead: tuple[bytes, int] | None = None  # a request that was sent early, and its id

    def send_ahead(self, request: pb.Request) -> None:
        """Sends a request now. If it is the next to be called, its answer will be on the way."""
        self._ahead = request.SerializeToString(), next(self._ids)
        request.id = self._ahead[1]
        self._linked().send(messages.request_head(request))

    def call(self, request: pb.Request, body: bytes = b"", held: float = 0.0) -> tuple[pb.Reply, Buffer]:
        """The daemon may hold the request for `held` seconds."""
        link = self._linked()
        ahead, self._ahead = self._ahead, None
        sent = ahead is not None and ahead[0] == request.SerializeToString()
        request.id = ahead[1] if ahead and sent else next(self._ids)
        message = messages.request_head(request) + body
        if not sent:
            link.send(message)
        try:
            reply, data = self._await(link, request.id, message, held)
        except KeyboardInterrupt:
            self.close()  # it may have come between the two frames of a reply
            raise
        if reply.HasField("refusal"):
            raise messages.error_of(reply.refusal)
        return reply, data

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
        self._link = self._ahead = None

    def _linked(self) -> Connection | LocalLink:
        if self._link is None or self._pid != os.getpid():
            self._link, self._pid, self._ahead = self._connect(), os.getpid(), None
        return self._link

    def _await(self, link: Connection | LocalLink, wanted: int, message: bytes, held: float) -> tuple[pb.Reply, Buffer]:
        limit = self._timeout if self._heard else self._patience
        wait = Wait(None if limit is None else max(limit, held + self._grace))
        look = math.inf if limit is None else time.monotonic() + max(limit, held + _PROMPT)
        interval, repeat, why = _REPEAT, time.monotonic() + held + _REPEAT, ""
        while True:
            while (received := link.receive()) is not None:
                reply = messages.parse_reply(received[0])
                self._heard = True
                if reply.id not in (wanted, 0):
                    continue
                if not reply.HasField("refusal") or not isinstance(messages.error_of(reply.refusal), Busy):
                    return reply, received[1]
                interval, repeat, why = (
                    _REPEAT,
                    time.monotonic() + 0.1,
                    f", which is waiting for {reply.refusal.message}",
                )
            if time.monotonic() >= look:
                if self._address is not None and refuses(self._address, _LOOK):
                    self.close()  # or the requests of a caller that polls would pile up in the link
                    raise Timeout(f"gave up after {limit:.1f} s waiting for an answer from {link.name}{_START_IT}")
                look = time.monotonic() + _LOOK
                continue
            if time.monotonic() >= repeat:
                if interval >= _RECONNECT:
                    link.reset()
                link.send(message)
                interval = min(2 * interval, _LONGEST_REPEAT)
                repeat = time.monotonic() + held + interval
                continue
            hint = why if self._heard else _START_IT
            wait.check(f"an answer from {link.name}{hint}")
            link.wait(min(wait.remaining(), max(0.0, min(repeat, look) - time.monotonic())))
