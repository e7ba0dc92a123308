"""The producer's side of the ingest protocol, with no I/O: replies and the time go in, messages come out.

A message is kept until the daemon says that it is durable. Whatever goes wrong (a lost message, a restart, a full
disk), the cure is the same: say Hello again, and go on from the number that the Welcome names.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfstream import limits
from tfstream.errors import Busy, Error, RefusedError, SchemaError
from tfstream.schema import json_form
from tfstream.schema.rows import Buffer
from tfstream.schema.schema import Schema
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb

FIRST_WINDOW = 256 * limits.KIB
_HELLO_AGAIN = 0.25
_PING_WAITING = 0.5
_PING_IDLE = 10.0
_OUT_OF_TOUCH = 30.0


class _Message(NamedTuple):
    end: int  # one past the number of its last sample
    data: bytes


class Outbox:
    """`vet` sees every Welcome before anything in it is believed, and may raise."""

    def __init__(
        self,
        stream: str,
        producer: bytes,
        *,
        forwarder: bool = False,
        vet: Callable[[pb.Welcome], None] = lambda welcome: None,
    ) -> None:
        self.stream, self._vet = stream, vet
        self._hello = pb.Hello(producer=producer, forwarder=forwarder)
        self._queue: deque[_Message] = deque()
        self._next = 0  # the place in the queue of the first message that was not sent since the Welcome
        self._flying_bytes = 0
        self._greeting = 1  # a Welcome counts only if it answers this greeting; 0 once it has come
        self._greetings = 1
        self._proposal = ""
        self._spoke = self._greeted = self._acked = float("-inf")
        self._window = 0
        self._through = 0  # one past the last number sent since the Welcome
        self._asked = self._turn = 0  # `_through` + 1 when a turn was last asked for, and given
        self.identity = b""
        self.schema: Schema | None = None
        """The stream's, as of the last Welcome. None if there is no such stream."""
        self.welcome: pb.Welcome | None = None
        self.finished = False
        self.number = self.sent = self.confirmed = self.seen = self.dropped = self.bytes = 0
        self.pause = ""
        """What the daemon last said that it is waiting for."""
        self.heard: float | None = None
        self.error: Error | None = None

    @property
    def ready(self) -> bool:
        return not self._greeting

    @property
    def flying(self) -> int:
        """How many messages are sent and not confirmed."""
        return self._next

    @property
    def unsent(self) -> int:
        return len(self._queue) - self._next

    @property
    def message_bytes(self) -> int:
        """A good size for a message."""
        return max(16 * limits.KIB, min(limits.MIB, self._window // 2))

    def copy(self) -> Outbox:
        """An outbox for a new link, with the same producer and messages. Safe while another call is under way."""
        twin = Outbox(self.stream, self._hello.producer, forwarder=self._hello.forwarder, vet=self._vet)
        twin._queue = deque(self._queue)
        twin._hello.dropped = twin.dropped = self.dropped  # this outbox reports them
        twin.bytes = sum(len(message.data) for message in twin._queue)
        for name in ("identity", "schema", "welcome", "number", "sent", "confirmed", "seen"):
            setattr(twin, name, getattr(self, name))
        return twin

    def propose(self, schema: Schema | None) -> None:
        """Greets again, to have the stream take on `schema`, or with None to learn the stream's."""
        self._proposal = "" if schema is None else json_form.dumps(schema)
        self._greeted = float("-inf")
        if isinstance(self.error, SchemaError):
            self.error = None
        self.regreet(force=True)

    def regreet(self, *, force: bool = False) -> None:
        if force or not self._greeting:
            self._greetings += 1
            self._greeting = self._greetings

    def add(self, rows: Sequence[Buffer], count: int, fields: int, *, skipped: int = 0, mark: bytes = b"") -> None:
        number = self.number + skipped
        append = pb.Append(number=number, count=count, skipped=skipped, dropped=self.dropped, mark=mark)
        data = b"".join([messages.request_head(pb.Request(fields=fields, append=append)), *rows])
        message, size = _Message(number + count, data), len(data)
        # No call comes between these, so Ctrl-C cannot leave one done without the others.
        self.number, self.bytes = number + count, self.bytes + size
        self._queue += (message,)

    def receive(self, data: Buffer, now: float) -> None:
        reply = messages.parse_reply(data)
        self.heard = now
        if reply.HasField("refusal"):
            error = messages.error_of(reply.refusal)
            if isinstance(error, Busy):
                self.pause = str(error)
                self.regreet()
            elif reply.id in (0, self._greeting):
                self.error = self.error or error
            return
        if reply.HasField("welcome"):
            self._vet(reply.welcome)  # a late one too, since the Acks that follow it count
            if reply.id != self._greeting:
                return
            self._welcomed(reply)
        if reply.HasField("ack") and self.identity:
            self._acknowledged(reply.ack, now)
        if self.finished and self._queue and self.ready:
            self.error = self.error or RefusedError(f"{self.stream} is finished, and takes no more samples")

    def due(self, now: float) -> list[bytes]:
        """The messages to send now."""
        if self.error is not None:
            return []
        if not self._next and self.heard is not None and now - self.heard > _OUT_OF_TOUCH:
            self.regreet()  # the stream may have forgotten this producer, which is harmless while nothing is in doubt
        if self._greeting:
            if now - self._greeted < _HELLO_AGAIN:
                return []
            self._greeted = self._spoke = now
            return [self._greet()]
        # A window is for a producer that is sending. After a rest it starts small, as the others may have grown.
        window = self._window if now - self._acked < 2 else min(self._window, FIRST_WINDOW)
        out, wants = [], 0
        while window and self._next < len(self._queue):
            message = self._queue[self._next]
            size = len(message.data)
            if size > max(window, FIRST_WINDOW):
                if self._turn != self._through + 1:
                    wants = size
                    break
            elif self._next and self._flying_bytes + size > window:
                break
            self.sent = max(self.sent, message.end)
            self._next, self._flying_bytes, self._through = self._next + 1, self._flying_bytes + size, message.end
            out.append(message.data)
        waiting = self._queue or self.dropped > self._hello.dropped
        silent = not out and now - self._spoke >= (_PING_WAITING if waiting else _PING_IDLE)
        if silent or (wants and self._asked != self._through + 1):
            self._asked = self._through + 1 if wants else 0
            ping = pb.Ping(sent=self._through, dropped=self.dropped, wants=wants)
            out.append(messages.request_head(pb.Request(ping=ping)))
        if out:
            self._spoke = now
        return out

    def bye(self) -> bytes:
        return messages.request_head(pb.Request(bye=pb.Ping(dropped=self.dropped)))

    def _greet(self) -> bytes:
        hello = self._hello
        hello.schema, hello.confirmed, hello.sent, hello.seen = self._proposal, self.confirmed, self.sent, self.seen
        known = len(self.schema) if self.schema is not None else 0
        request = pb.Request(id=self._greeting, stream=self.stream, identity=self.identity, fields=known, hello=hello)
        return messages.request_head(request)

    def _welcomed(self, reply: pb.Reply) -> None:
        if reply.state.schema:
            self.schema = json_form.loads(reply.state.schema)
        self.identity, self.finished, self.welcome = reply.state.identity, reply.state.finished, reply.welcome
        # What the daemon has taken but not yet synced stays in the queue, as if it had just been sent.
        taken = [len(message.data) for message in self._queue if message.end <= reply.welcome.expected]
        self._next, self._flying_bytes, self._through = len(taken), sum(taken), reply.welcome.expected
        self._greeting, self._proposal, self.pause = 0, "", ""
        self._asked = self._turn = 0

    def _acknowledged(self, ack: pb.Ack, now: float) -> None:
        self.confirmed, self.seen = max(self.confirmed, ack.durable), max(self.seen, ack.end)
        self._hello.dropped = max(self._hello.dropped, ack.dropped)
        self._through = max(self._through, ack.durable)  # a copy of this outbox may have sent more
        self._window, self._acked, self._turn = ack.window, now, max(self._turn, ack.turn)
        if self.ready:
            self.pause = ack.pause
        while self._queue and self._queue[0].end <= self.confirmed:
            size = len(self._queue[0].data)
            if self._next:
                self._next, self._flying_bytes = self._next - 1, self._flying_bytes - size
            self.bytes -= size
            del self._queue[0]
