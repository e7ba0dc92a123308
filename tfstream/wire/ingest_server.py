"""The writer's side of the ingest protocol, with no I/O: messages go in, and replies come out.

The daemon runs it behind a socket, and a producer that writes to a root runs it in its own process. A session lasts
from a Welcome to the first refusal. So nothing is taken after a message that was not, until the producer has been told
where to go on.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfstream import limits
from tfstream.errors import Busy, Error
from tfstream.schema import json_form
from tfstream.schema.rows import Buffer
from tfstream.schema.schema import Schema
from tfstream.text import logger
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_client import FIRST_WINDOW
from tfstream.wire.messages import Refused
from tfstream.wire.served import Log, Logs, Seat, state_message
from tfstream.wire.turns import Turns

log = logger("tfstream.ingest")

CREDIT_BYTES = 48 * limits.MIB  # shared among the producers that are sending
_LARGEST_WINDOW = 32 * limits.MIB
_SMALLEST_WINDOW = 16 * limits.KIB
_BUFFER_BYTES = 96 * limits.MIB  # for producers that do not keep to their windows
_SESSION_SECONDS = 60.0
_LAST_NUMBER = 1 << 62
_MARK_BYTES = 16


@dataclass(eq=False)
class _Session:
    peer: bytes
    user: str
    log: Log
    seat: Seat
    dropped: int
    heard: float


@dataclass(frozen=True)
class _Question:
    """A Hello or a Finish whose answer waits for the disk."""

    request: pb.Request
    proposal: Schema | None
    user: str
    log: Log


class Intake:
    """`permit(user, stream)` raises unless the user may write to the stream. `reader` is named to a lost reader."""

    def __init__(
        self,
        logs: Logs,
        send: Callable[[bytes, bytes], None],
        *,
        permit: Callable[[str, str], None] = lambda user, stream: None,
        reader: str = "",
    ) -> None:
        self._logs, self._send, self._permit, self._reader = logs, send, permit, reader
        self._sessions: dict[bytes, _Session] = {}
        self._seated: dict[Seat, list[_Session]] = {}
        self._questions: dict[bytes, _Question] = {}
        self._buffering: set[Log] = set()
        self.buffered_bytes = 0
        self._sending: tuple[set[_Session], set[_Session]] = set(), set()  # in this second, and in the last
        self._turns: Turns[tuple[_Session, int]] = Turns(self._turn_is_over)
        self.producers: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()

    @property
    def idle(self) -> bool:
        return not self._sessions

    def handle(self, peer: bytes, message: Buffer, user: str = "") -> None:
        request_id = 0
        try:
            request, kind, body = messages.parse_request(message)
            request_id = request.id
            if kind in ("hello", "finish"):
                self._ask(peer, request, user)
            elif kind in messages.INGEST_KINDS:
                self._in_session(peer, request, kind, body)
            else:
                raise Refused(f"this is the daemon's ingest socket. Read from {self._reader}", "wrong_socket")
        except Error as error:
            self.refuse(peer, request_id, error)

    def submit(self) -> None:
        """Call after a round of messages: what they brought is encoded together."""
        for each in self._buffering:
            each.submit()
        self._buffering = {each for each in self._buffering if each.buffered_bytes}
        self.buffered_bytes = sum(each.buffered_bytes for each in self._buffering)
        for session, number in self._turns.give(time.monotonic()):
            if (state := session.log.state) is not None:
                self._acknowledge(session, self._ack(session.log, state.end), number + 1)

    def changed(self, changed: Log) -> None:
        """Call when a log has news."""
        # The end is read before the numbers. So it never covers a sample that the same Ack leaves unconfirmed.
        state = changed.state
        seats = changed.advanced()
        if seats and state is not None:
            ack = self._ack(changed, state.end)
            for seat in seats:
                for session in self._seated.get(seat, ()):
                    self._acknowledge(session, ack)
        for peer, question in [item for item in self._questions.items() if item[1].log is changed]:
            try:
                self._answer(peer, question)
            except Error as error:
                self.refuse(peer, question.request.id, error)

    def tick(self) -> None:
        """Call about once a second."""
        self._sending = set(), self._sending[0]
        silent_since = time.monotonic() - _SESSION_SECONDS
        for session in [session for session in self._sessions.values() if session.heard < silent_since]:
            self._end(session.peer)

    def _ask(self, peer: bytes, request: pb.Request, user: str) -> None:
        self._permit(user, request.stream)
        hello = request.hello
        if request.HasField("hello"):
            if len(hello.producer) != 16:
                raise Refused("a producer's id must have 16 bytes")
            known = peer in self._sessions or peer in self._questions
            if not known and len(self._sessions) + len(self._questions) >= limits.PRODUCERS:
                raise Refused(f"the daemon has {limits.PRODUCERS} producers, the limit. Use another daemon", "limit")
        proposal = json_form.loads(hello.schema) if hello.schema else None
        if proposal is not None and not proposal.fields:
            raise Refused("a schema needs at least one field", "schema")
        opened = self._logs.open(request.stream, create=proposal is not None and not request.identity)
        if opened is not None:
            self._answer(peer, _Question(request, proposal, user, opened))
        elif request.HasField("finish"):
            raise Refused(f"there is no stream {request.stream}", "refused")
        else:
            self._absent(peer, request)

    def _answer(self, peer: bytes, question: _Question) -> None:
        request, hello = question.request, question.request.hello
        self._questions[peer] = question
        if request.HasField("finish"):
            if (state := question.log.finish()) is not None:
                del self._questions[peer]
                self._send(peer, pb.Reply(id=request.id, state=state_message(state, 0)).SerializeToString())
            return
        claim: dict[str, Any] = {"confirmed": hello.confirmed, "sent": hello.sent, "seen": hello.seen}
        key = hello.producer, hello.forwarder
        greeted = question.log.greet(key, question.proposal, identity=request.identity, **claim)
        if greeted == "later":
            return
        previous = self._end(peer)
        if isinstance(greeted, str):
            self._absent(peer, request)
            return
        state, seat = greeted
        dropped = max(hello.dropped, previous.dropped if previous and previous.seat is seat else 0)
        session = self._sessions[peer] = _Session(peer, question.user, question.log, seat, dropped, time.monotonic())
        self._seated.setdefault(seat, []).append(session)
        self.producers[question.log.name] += 1
        ack = self._ack(question.log, state.end)
        ack.window, ack.durable, ack.dropped = min(ack.window, FIRST_WINDOW), seat.durable, dropped
        reply = pb.Reply(
            id=request.id,
            state=state_message(state, request.fields),
            ack=ack,
            welcome=_welcome(seat.expected, seat.mark),
        )
        self._send(peer, reply.SerializeToString())

    def _absent(self, peer: bytes, request: pb.Request) -> None:
        if request.identity:
            raise messages.vanished(request.stream)
        self._send(peer, pb.Reply(id=request.id, welcome=_welcome(0)).SerializeToString())

    def _in_session(self, peer: bytes, request: pb.Request, kind: str, body: memoryview) -> None:
        session = self._sessions.get(peer)
        if session is None:
            if kind == "bye":
                self._end(peer)
                return
            raise Busy("a new Hello", "no_session")
        self._permit(session.user, session.log.name)
        session.heard = time.monotonic()
        dropped = getattr(request, kind).dropped
        if dropped > session.dropped:
            self.dropped[session.log.name] += dropped - session.dropped
            session.dropped = dropped
        if kind == "append":
            self._append(session, request, body)
        elif kind == "bye":
            self._end(peer)
        elif (state := session.log.state) is None or not session.log.holds(session.seat):
            raise Busy(f"{session.log.name} to be recovered", "storage")
        elif request.ping.sent > session.seat.expected:
            raise Busy(f"samples from {session.seat.expected} to be sent again", "gap")
        else:
            ping = request.ping
            if ping.wants:
                self._sending[0].add(session)
                self._turns.ask((session, ping.sent), ping.wants)
            turn = ping.sent + 1 if self._turns.has((session, ping.sent)) else 0
            self._acknowledge(session, self._ack(session.log, state.end), turn)

    def _turn_is_over(self, turn: tuple[_Session, int]) -> bool:
        session, number = turn
        return session.seat.durable > number or self._sessions.get(session.peer) is not session

    def _append(self, session: _Session, request: pb.Request, body: memoryview) -> None:
        append = request.append
        if not 0 < append.count <= limits.MESSAGE_SAMPLES:
            raise Refused(f"a message holds 1 to {limits.MESSAGE_SAMPLES} samples, not {append.count}", "limit")
        if not append.skipped <= append.number < _LAST_NUMBER:
            raise Refused(f"{append.number} is not a sample's number")
        if len(append.mark) > _MARK_BYTES:
            raise Refused(f"a mark holds up to {_MARK_BYTES} bytes, not {len(append.mark)}", "limit")
        crowded = self.buffered_bytes and self.buffered_bytes + len(body) > _BUFFER_BYTES
        if crowded and not self._turns.has((session, append.number - append.skipped)):
            raise Busy("the daemon's disk to catch up", "overloaded")
        before, expected = session.log.buffered_bytes, session.seat.expected
        try:
            session.log.offer(
                session.seat, append.number, append.count, request.fields, body, append.skipped, append.mark
            )
        finally:  # a message that is refused may have been taken in part
            self._buffering.add(session.log)
            self.buffered_bytes += max(0, session.log.buffered_bytes - before)
            if append.mark and session.seat.expected > expected:
                # Any other session of this id may be a copy with other samples. It has to see the new mark first.
                for other in [other for other in self._seated[session.seat] if other is not session]:
                    self._end(other.peer)
        self._sending[0].add(session)

    def _ack(self, of: Log, end: int) -> pb.Ack:
        if pause := of.pause():
            return pb.Ack(end=end, pause=messages.as_text(pause))
        share = CREDIT_BYTES // max(1, *map(len, self._sending))
        return pb.Ack(end=end, window=max(_SMALLEST_WINDOW, min(_LARGEST_WINDOW, share)))

    def _acknowledge(self, session: _Session, ack: pb.Ack, turn: int = 0) -> None:
        ack.durable, ack.dropped, ack.turn = session.seat.durable, session.dropped, turn
        self._send(session.peer, pb.Reply(ack=ack).SerializeToString())

    def refuse(self, peer: bytes, request_id: int, error: Error) -> None:
        self._end(peer)
        reason = messages.reason_of(error)
        self.refusals[reason] += 1
        if self._reader and not isinstance(error, Busy):
            log.warning("refused a producer: %s", error)
        self._send(peer, messages.refusal(error, request_id))

    def _end(self, peer: bytes) -> _Session | None:
        self._questions.pop(peer, None)
        session = self._sessions.pop(peer, None)
        if session is not None:
            self.producers[session.log.name] -= 1
            for sending in self._sending:
                sending.discard(session)
            self._seated[session.seat].remove(session)
            if not self._seated[session.seat]:
                del self._seated[session.seat]
        return session


def _welcome(expected: int, mark: bytes = b"") -> pb.Welcome:
    return pb.Welcome(
        expected=expected,
        mark=mark,
        sample_bytes=limits.SAMPLE_BYTES,
        message_bytes=limits.MESSAGE_BYTES,
        message_samples=limits.MESSAGE_SAMPLES,
    )
