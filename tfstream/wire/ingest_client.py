"""The producer's side of the ingest protocol, with no I/O: replies and the time go in, messages come out.

A message stays queued until the daemon confirms that it is durable. Every fault (a lost message, a restart, a full
disk) has the same cure: send Hello again, and resume from the sample number in the Welcome.

An `Outbox` has no lock and no thread. Its owner makes one call at a time; for a `Producer`, under `Sender.lock`.
A signal handler that has interrupted a call may only read the counters, call `copy`, and raise `confirmed` to what
that copy was told.
"""

from __future__ import annotations

import enum
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfstream import limits
from tfstream.errors import Busy, Error, RefusedError, SchemaError
from tfstream.schema import json_form
from tfstream.schema.packer import too_large
from tfstream.schema.rows import Buffer, concatenate
from tfstream.schema.schema import Schema
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.messages import Message, TwoFrames

FIRST_WINDOW = 256 * limits.KIB

# In seconds:
_REPEAT_HELLO = 0.25
_PING_WHEN_WAITING = 0.5
_PING_WHEN_IDLE = 10.0
_PING_WHEN_BEHIND = 1.0  # tells the daemon how many samples wait here, for operators
_WINDOW_LIFETIME = 2.0
_SESSION_LIFETIME = 30.0

_ATTEMPTS = 3  # after so many lost sessions with nothing confirmed, sending the same samples again is no progress


class OutboxState(enum.IntEnum):
    GREETING = enum.auto()  # repeats Hello, and holds samples back
    READY = enum.auto()  # sends samples as the window allows
    REJECTED = enum.auto()  # `error` is a SchemaError. Sends nothing until the next proposal
    FAILED = enum.auto()  # `error` is final. Sends nothing


class OutboxEvent(enum.IntEnum):
    PROPOSAL = enum.auto()  # the owner has called `propose`
    WELCOME = enum.auto()  # the daemon has answered the latest Hello
    SESSION_LOST = enum.auto()  # the daemon asks for a retry, the link was reset, or it has been silent for long
    SCHEMA_ERROR = enum.auto()
    OTHER_ERROR = enum.auto()


_CHANGES = {
    (OutboxState.GREETING, OutboxEvent.WELCOME): OutboxState.READY,
    (OutboxState.GREETING, OutboxEvent.SCHEMA_ERROR): OutboxState.REJECTED,
    (OutboxState.GREETING, OutboxEvent.OTHER_ERROR): OutboxState.FAILED,
    (OutboxState.READY, OutboxEvent.PROPOSAL): OutboxState.GREETING,
    (OutboxState.READY, OutboxEvent.SESSION_LOST): OutboxState.GREETING,
    (OutboxState.READY, OutboxEvent.SCHEMA_ERROR): OutboxState.REJECTED,
    (OutboxState.READY, OutboxEvent.OTHER_ERROR): OutboxState.FAILED,
    (OutboxState.REJECTED, OutboxEvent.PROPOSAL): OutboxState.GREETING,
}
TRANSITIONS = {pair: _CHANGES.get(pair, pair[0]) for pair in itertools.product(OutboxState, OutboxEvent)}
"""The next state, by state and event. An event that `_CHANGES` does not list leaves the state as it is."""


class _QueuedMessage(NamedTuple):
    end: int  # one past the number of its last sample
    data: bytes | TwoFrames


class Outbox:
    """One producer's unconfirmed messages. `vet` sees each Welcome first, and may raise to refuse it."""

    def __init__(
        self,
        stream: str,
        producer: bytes,
        *,
        forwarder: bool = False,
        vet: Callable[[pb.Welcome], None] = lambda welcome: None,
    ) -> None:
        self.stream = stream
        self._vet = vet
        self.state = OutboxState.GREETING
        self.error: Error | None = None  # set through `fail`

        # The samples. They are numbered from 0, and these fields outlast any session.
        self._queue: deque[_QueuedMessage] = deque()
        self.bytes = 0  # in the queue
        self.number = 0  # of the next sample to be added
        self.sent = 0  # one past the greatest number that was ever sent
        self.confirmed = 0  # every sample below this number is durable
        self.dropped = 0  # the owner counts these, and the daemon reports them
        self.progress = 0  # grows while a large message is on its way, which may take long to be confirmed
        self._lost_sessions = 0  # since `confirmed` last grew

        # The handshake.
        self._hello = pb.Hello(producer=producer, forwarder=forwarder, pieces=True)  # `dropped`: as the daemon counts
        self._hello.process = messages.as_text(f"{os.uname().nodename}:{os.getpid()}")
        self._hello_id = 1  # a Welcome or a refusal with another id is stale
        self._proposal = ""
        self.keep = 0  # the owner sets this, as in `Hello`

        # For operators. The owner sets these.
        self.name = ""
        self.sporadic = False  # as in `Hello`
        self.source_end = 0  # of a forwarder: the samples below this number are its to send
        self.crashed = False  # the owner ends because of an error of its program's

        # What the daemon has said.
        self.welcome: pb.Welcome | None = None
        self.identity = b""  # of the stream
        self.schema: Schema | None = None  # of the stream; None if it does not exist
        self.finished = False
        self.seen = 0  # the stream's greatest end so far
        self.own_end = 0  # as in `Ack`
        self.pause = ""  # what the daemon is waiting for
        self._window = 0  # how many bytes may be in flight

        # The session. Each Welcome resets these.
        self.flying = 0  # how many messages at the front of the queue are sent and unconfirmed
        self._flying_bytes = 0
        self._session_end = 0  # one past the last number sent
        # A message that is larger than the window needs a turn. A turn is named by `_session_end + 1`.
        self._turn_asked = 0
        self._turn_granted = 0
        self._pieces_end = 0  # the end of the last message that was sent in pieces

        # Times, by the owner's clock.
        self.heard: float | None = None  # of the last reply
        self._sent_at = self._pinged_at = self._hello_at = self._acked_at = -math.inf

    @property
    def ready(self) -> bool:
        return self.state is OutboxState.READY

    @property
    def unsent(self) -> int:
        """How many messages wait for the window or for a Welcome."""
        return len(self._queue) - self.flying

    @property
    def made(self) -> int:
        """As in `Ping`."""
        return max(self.number, self.source_end)

    @property
    def sending_pieces(self) -> bool:
        """Whether the link may still hold pieces. If the session is lost, they are of no use."""
        return self.ready and self._pieces_end > self.confirmed

    @property
    def message_bytes(self) -> int:
        """A good size for a message."""
        return max(16 * limits.KIB, min(limits.MIB, self._window // 2))

    def copy(self) -> Outbox:
        """An outbox for a new link, with the same producer id and messages. Safe while another call is under way."""
        twin = Outbox(self.stream, self._hello.producer, forwarder=self._hello.forwarder, vet=self._vet)
        twin._queue = deque(self._queue)
        twin._hello.dropped = twin.dropped = self.dropped  # the original reports them
        twin.bytes = sum(len(message.data) for message in twin._queue)
        for name in ("identity", "schema", "welcome", "number", "sent", "confirmed", "seen", "name"):
            setattr(twin, name, getattr(self, name))
        return twin

    def propose(self, schema: Schema | None) -> None:
        """Sends a new Hello, which asks the stream to take on `schema`. None only asks for the stream's schema."""
        self._proposal = "" if schema is None else json_form.dumps(schema)
        self._hello_id += 1
        self._hello_at = -math.inf
        self._apply(OutboxEvent.PROPOSAL)
        if isinstance(self.error, SchemaError):
            self.error = None

    def regreet(self) -> None:
        """Starts a new session, because messages may have been lost."""
        self._lost_sessions += self.ready and bool(self._queue)
        self._apply(OutboxEvent.SESSION_LOST)

    def fail(self, error: Error) -> None:
        """Stops sending. The first error is the one that is kept."""
        self.error = self.error or error
        self._apply(OutboxEvent.SCHEMA_ERROR if isinstance(self.error, SchemaError) else OutboxEvent.OTHER_ERROR)

    def add(self, rows: Sequence[Buffer], count: int, fields: int, *, skipped: int = 0, mark: bytes = b"") -> None:
        """Queues one message of `count` rows. The other arguments are as in `Append` in messages.proto.

        A large row that is given as one buffer is not copied, and must never change.
        """
        number = self.number + skipped
        append = pb.Append(number=number, count=count, skipped=skipped, dropped=self.dropped, mark=mark)
        head = messages.request_head(pb.Request(fields=fields, append=append))
        large = count == 1 and sum(map(len, rows)) > messages.PIECE_BYTES
        data = TwoFrames(head, rows[0] if len(rows) == 1 else concatenate(rows)) if large else b"".join([head, *rows])
        message = _QueuedMessage(number + count, data)
        # No call follows `len`, so KeyboardInterrupt cannot come between these three changes.
        self.bytes += len(data)
        self.number = number + count
        self._queue += (message,)

    def receive(self, data: Buffer, now: float) -> None:
        if not len(data):
            return  # the daemon has tried the connection. That may be long ago, so it is no sign of a session
        reply = messages.parse_reply(data)
        self.heard = now
        if reply.HasField("refusal"):
            error = messages.error_of(reply.refusal)
            if isinstance(error, Busy):
                self.pause = str(error)
                self.regreet()
            elif self.welcome and self.welcome.piece_bytes and messages.refuses_two_frames(reply.refusal):
                self.regreet()  # an older daemon has taken over, and its Welcome will say so
            elif reply.id in (0, self._hello_id):
                self.fail(error)
            return
        if reply.HasField("welcome"):
            self._vet(reply.welcome)  # even a stale Welcome, since the Acks that follow it count
            if reply.id != self._hello_id:
                return
            self._on_welcome(reply)
        if reply.HasField("ack") and self.identity:
            self._on_ack(reply.ack, now)
        if self.finished and self._queue and self.ready:
            self.fail(self.finished_error())

    def due(self, now: float) -> list[Message]:
        """The messages to send now."""
        if self.error is not None:
            return []
        if not self.flying and self.heard is not None and now - self.heard > _SESSION_LIFETIME:
            self.regreet()  # the stream may have forgotten this producer, which is harmless with nothing in flight
        due = self._due_in_session(now) if self.ready else self._due_hello(now)
        if due:
            self._sent_at = now
        return due

    def bye(self, request_id: int = 0) -> bytes:
        bye = pb.Ping(dropped=self.dropped, made=self.made, failed=self.crashed)
        return messages.request_head(pb.Request(id=request_id, bye=bye))

    def finished_error(self) -> Error:
        return RefusedError(f"{self.stream} is finished, and takes no more samples")

    def _apply(self, event: OutboxEvent) -> None:
        self.state = TRANSITIONS[self.state, event]

    def _due_hello(self, now: float) -> list[Message]:
        if now - self._hello_at < _REPEAT_HELLO:
            return []
        self._hello_at = self._pinged_at = now
        self._hello.schema = self._proposal
        self._hello.confirmed = self.confirmed
        self._hello.sent = self.sent
        self._hello.seen = self.seen
        self._hello.keep = self.keep
        self._hello.name = self.name
        self._hello.sporadic = self.sporadic
        self._hello.made = self.made
        request = pb.Request(id=self._hello_id, stream=self.stream, identity=self.identity, hello=self._hello)
        request.fields = len(self.schema or ())
        return [messages.request_head(request)]

    def _due_in_session(self, now: float) -> list[Message]:
        # After a rest the window starts small again, since the daemon may have given that credit to other producers.
        window = self._window if now - self._acked_at < _WINDOW_LIFETIME else min(self._window, FIRST_WINDOW)
        assert self.welcome is not None
        due: list[Message] = []
        oversized = 0  # the size of the next message, if it has to wait for a turn
        while window and self.flying < len(self._queue):
            message = self._queue[self.flying]
            size = len(message.data)
            needs_turn = size > max(window, FIRST_WINDOW)
            if needs_turn:
                # Only a forwarder, or a producer whose daemon was replaced, can have queued such a sample.
                if isinstance(message.data, TwoFrames) and len(message.data.body) > self.welcome.sample_bytes:
                    if not self.flying:
                        self.fail(too_large(len(message.data.body), self.welcome.sample_bytes))
                    break
                if self._turn_granted != self._session_end + 1:
                    oversized = size
                    break
            elif self.flying and self._flying_bytes + size > window:
                break
            self.sent = max(self.sent, message.end)
            self.flying += 1
            self._flying_bytes += size
            self._session_end = message.end
            if not isinstance(message.data, TwoFrames):
                due.append(message.data)
            elif not self.welcome.piece_bytes:
                due.append(message.data.head + message.data.body)
            elif needs_turn and size > self.welcome.piece_bytes:
                self._pieces_end = message.end
                due += messages.pieces(message.data, self.welcome.piece_bytes)
            else:
                due.append(message.data)
        waiting = self._queue or self.dropped > self._hello.dropped
        silent = not due and now - self._sent_at >= (_PING_WHEN_WAITING if waiting else _PING_WHEN_IDLE)
        behind = now - self._pinged_at >= _PING_WHEN_BEHIND and self.made > self._session_end
        if silent or behind or (oversized and self._turn_asked != self._session_end + 1):
            self._turn_asked = self._session_end + 1 if oversized else 0
            self._pinged_at = now
            ping = pb.Ping(sent=self._session_end, dropped=self.dropped, wants=oversized, made=self.made)
            due.append(messages.request_head(pb.Request(ping=ping)))
        return due

    def _on_welcome(self, reply: pb.Reply) -> None:
        if reply.state.schema:
            self.schema = json_form.loads(reply.state.schema)
        self.identity = reply.state.identity
        self.finished = reply.state.finished
        self.welcome = reply.welcome
        # Messages that the daemon has received but not yet synced stay queued, and count as in flight.
        received = [len(message.data) for message in self._queue if message.end <= reply.welcome.expected]
        self.flying = len(received)
        self._flying_bytes = sum(received)
        self._session_end = reply.welcome.expected
        self._turn_asked = self._turn_granted = self._pieces_end = 0
        self._proposal = self.pause = ""
        self._hello_id += 1  # Hello is repeated, so this Welcome may come again
        self._apply(OutboxEvent.WELCOME)

    def _on_ack(self, ack: pb.Ack, now: float) -> None:
        self.own_end = max(self.own_end, ack.own_end)
        if ack.durable > self.confirmed:
            self.confirmed = ack.durable
            self._lost_sessions = 0
        self.progress += ack.in_line and self._lost_sessions < _ATTEMPTS
        self.seen = max(self.seen, ack.end)
        self._hello.dropped = max(self._hello.dropped, ack.dropped)
        self._session_end = max(self._session_end, ack.durable)  # a copy of this outbox may have sent more
        self._turn_granted = max(self._turn_granted, ack.turn)
        self._window = ack.window
        self._acked_at = now
        if self.ready:
            self.pause = ack.pause
        while self._queue and self._queue[0].end <= self.confirmed:
            size = len(self._queue[0].data)
            if self.flying:
                self.flying -= 1
                self._flying_bytes -= size
            self.bytes -= size
            del self._queue[0]
