"""The writer's side of the ingest protocol, with no sockets: messages go in, and replies come out.

The daemon runs it behind a socket, and a producer that writes to a root runs it in its own process. A session lasts
from a Welcome to the first refusal. So no message is taken after a refused one, until the producer has been told where
to go on. The work for a message or a commit does not depend on the number of streams.
"""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable

from tfstream import limits
from tfstream.errors import Busy, Error, StorageError
from tfstream.schema import json_form
from tfstream.schema.rows import Buffer
from tfstream.store.state import StreamState, removed
from tfstream.store.write.commit_log import Log, NoSeat
from tfstream.store.write.registry import LogRegistry
from tfstream.store.write.sequencer import Seat
from tfstream.text import logger
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.flow_control import FlowControl, has_left_memory, is_hung
from tfstream.wire.ingest_client import FIRST_WINDOW
from tfstream.wire.messages import Message, Refused
from tfstream.wire.peers import TRANSITIONS, PeerEvent, PeerPhase, Question, Session
from tfstream.wire.roster import Roster

log = logger("tfstream.ingest")

_SESSION_SECONDS = 60.0
_PROBE_SECONDS = 2.0  # after so long a silence, the daemon tries whether the connection is still there
_MARK_BYTES = 16

Handler = Callable[[bytes, pb.Request, str], None]


class Intake:
    """All fields belong to the ingest thread, so there is no lock. Metrics read the counters from another thread,
    and the daemon's thread that admits keys adds to `refusals`, under a reason that only it uses.

    `permit(user, stream)` raises unless the user may write to the stream. `reader` is the daemon's reader address,
    which is named to a reader that has connected here by mistake. `annotate`, `manage` and `producers`
    get the peer, the request and the user for requests of those kinds, check the grant, and answer.
    `piece_bytes` is the size in which producers are to send large samples. `reaches(peer)` says whether a connection is
    still open. The owner may set `admit(stream, identity)`, which raises if the stream may not be written, or not yet.
    """

    def __init__(
        self,
        logs: LogRegistry,
        send: Callable[[bytes, bytes], None],
        *,
        permit: Callable[[str, str], None] = lambda user, stream: None,
        reader: str = "",
        annotate: Handler | None = None,
        manage: Handler | None = None,
        producers: Handler | None = None,
        reaches: Callable[[bytes], bool] = lambda peer: True,
        piece_bytes: int = messages.PIECE_BYTES,
    ) -> None:
        self._logs = logs
        self._send = send
        self._permit = permit
        self._reader = reader
        self._handlers = {"annotate": annotate, "manage": manage, "producers": producers}
        self._reaches = reaches
        self.admit: Callable[[str, bytes], None] = lambda stream, identity: None
        self._piece_bytes = piece_bytes

        # Peers. Only `_move` removes from these.
        self._phases: dict[bytes, PeerPhase] = {}
        self._sessions: dict[bytes, Session] = {}
        self._sessions_by_seat: dict[Seat, list[Session]] = {}
        self._questions: dict[bytes, Question] = {}
        self._questions_by_log: dict[Log, dict[bytes, Question]] = {}
        self.roster = Roster()

        self._unsubmitted: set[Log] = set()
        self.flow = FlowControl()
        self._turns = self.flow.turns

        # Counters: by stream, by stream, and by reason.
        self.producers: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        self.refusals: Counter[str] = Counter()

    def phase(self, peer: bytes) -> PeerPhase:
        return self._phases.get(peer, PeerPhase.UNKNOWN)

    def handle(self, peer: bytes, message: Message, user: str = "") -> None:
        request_id = 0
        try:
            request, kind, body = messages.parse_request(message)
            request_id = request.id
            if kind in ("hello", "finish"):
                self._ask(peer, request, user)
            elif (handler := self._handlers.get(kind)) is not None:
                handler(peer, request, user)
            elif kind not in ("append", "ping", "bye"):
                raise Refused(f"this is the daemon's ingest socket. Read from {self._reader}", "wrong_socket")
            elif (session := self._sessions.get(peer)) is not None:
                self._in_session(session, request, kind, body)
            elif kind == "bye":
                self._bye(peer, request)
            else:
                raise Busy("a new Hello", "no_session")
        except Error as error:
            self.refuse(peer, request_id, error)

    def submit(self) -> None:
        """Call after a round of messages: their rows are encoded together."""
        while self._unsubmitted:
            stream = self._unsubmitted.pop()
            stream.submit()
            self.flow.count(stream)
        for session, number in self._turns.give(time.monotonic()):
            if (state := session.log.state) is not None:
                self._acknowledge(session, self._ack(session.log, state.end), number + 1)

    def changed(self, stream: Log) -> None:
        """Call when a log has news."""
        self.flow.count(stream)
        # The end is read before the numbers. So it never covers a sample that the same Ack leaves unconfirmed.
        state = stream.state
        seats = stream.advanced()
        if seats and state is not None:
            ack = self._ack(stream, state.end)
            for seat in seats:
                for session in self._sessions_by_seat.get(seat, ()):
                    self._acknowledge(session, ack)
        for peer, question in list(self._questions_by_log.get(stream, {}).items()):
            self._answer_or_refuse(peer, question)

    def tick(self) -> None:
        """Call about once a second."""
        self.flow.tick()
        now = time.monotonic()
        for session in [session for session in self._sessions.values() if now - session.heard > _PROBE_SECONDS]:
            if now - session.heard > _SESSION_SECONDS:
                self._move(session.peer, PeerEvent.END)
            elif not session.probed and session.member.process:  # other clients may not expect an empty reply
                session.probed = True
                member = session.member
                if member.peer == session.peer and not member.ending and not self._reaches(session.peer):
                    member.ending = "lost"

    def connected(self, stream: str) -> list[str]:
        """The names of the producers that have a session on the stream, and are not known to be gone."""
        members = dict.fromkeys(session.member for session in self._sessions.values() if session.log.name == stream)
        return [member.label for member in members if not member.ending]

    def forget(self, stream: Log) -> None:
        """Call when a stream is removed. Its producers are refused, and nothing is kept of it."""
        request_ids = {peer: 0 for peer, session in self._sessions.items() if session.log is stream}
        request_ids |= {peer: question.request.id for peer, question in self._questions_by_log.get(stream, {}).items()}
        for peer, request_id in request_ids.items():
            self.refuse(peer, request_id, removed(stream.name))
        self._unsubmitted.discard(stream)
        self.flow.forget(stream)
        self.producers.pop(stream.name, None)
        self.dropped.pop(stream.name, None)
        self.roster.forget(stream.name)

    def refuse(self, peer: bytes, request_id: int, error: Exception) -> None:
        if not isinstance(error, Error):  # one producer's message must not take the other streams down
            log.error("failed to handle a producer's message", exc_info=error)
            error = StorageError(f"the daemon failed to handle a message: {error!r}")
        self._move(peer, PeerEvent.END)
        if (member := self.roster.last_of(peer)) is not None and isinstance(error, Busy):
            member.hear(time.monotonic())
        self.refusals[messages.reason_of(error)] += 1
        if self._reader and not isinstance(error, Busy):
            log.warning("refused a producer: %s", error)
        self._send(peer, messages.refusal(error, request_id))

    def _move(self, peer: bytes, event: PeerEvent) -> None:
        """Every event ends the peer's question, and WELCOME and END also end its session."""
        self._phases[peer] = TRANSITIONS[self.phase(peer), event]
        if self._phases[peer] is PeerPhase.UNKNOWN:
            del self._phases[peer]
        if (question := self._questions.pop(peer, None)) is not None:
            del self._questions_by_log[question.log][peer]
            if not self._questions_by_log[question.log]:
                del self._questions_by_log[question.log]
        if event in (PeerEvent.WELCOME, PeerEvent.END) and (session := self._sessions.pop(peer, None)) is not None:
            self.producers[session.log.name] -= 1
            self.roster.leave(session.member)
            self.flow.leave(session)
            self._sessions_by_seat[session.seat].remove(session)
            if not self._sessions_by_seat[session.seat]:
                del self._sessions_by_seat[session.seat]

    def _ask(self, peer: bytes, request: pb.Request, user: str) -> None:
        self._permit(user, request.stream)
        hello = request.hello
        if request.HasField("hello"):
            if len(hello.producer) != 16:
                raise Refused("a producer's id must have 16 bytes")
            if peer not in self._phases and len(self._phases) >= limits.PRODUCERS:
                raise Refused(f"the daemon has {limits.PRODUCERS} producers, the limit. Use another daemon", "limit")
        proposal = json_form.loads(hello.schema) if hello.schema else None
        if proposal is not None and not proposal.fields:
            raise Refused("a schema needs at least one field", "schema")
        if request.HasField("hello"):
            self._admit(peer, request, user)
        stream = self._logs.open(request.stream, create=proposal is not None and not request.identity)
        if stream is not None:
            self._move(peer, PeerEvent.ASK)
            question = self._questions[peer] = Question(request, proposal, user, stream)
            self._questions_by_log.setdefault(stream, {})[peer] = question
            self._answer_or_refuse(peer, question)
        elif request.HasField("finish"):
            raise Refused(f"there is no stream {request.stream}", "refused")
        else:
            self._answer_absent(peer, request)

    def _admit(self, peer: bytes, request: pb.Request, user: str) -> None:
        try:
            self.admit(request.stream, request.identity)
        except Busy:
            if request.identity:  # its stream awaits a restore. It gets no session, but operators must see it
                member = self.roster.join(peer, user, request.stream, request.identity, request.hello, time.monotonic())
                member.durable = request.hello.confirmed
                self.roster.leave(member)
            raise

    def _answer_or_refuse(self, peer: bytes, question: Question) -> None:
        try:
            self._answer(peer, question)
        except Exception as error:
            self.refuse(peer, question.request.id, error)

    def _answer(self, peer: bytes, question: Question) -> None:
        """Leaves the question open if the answer still waits for the disk."""
        request = question.request
        if request.HasField("finish"):
            if (state := question.log.finish()) is not None:
                self._move(peer, PeerEvent.FINISHED)
                self._send(peer, pb.Reply(id=request.id, state=state_message(state, 0)).SerializeToString())
            return
        hello = request.hello
        greeted = question.log.greet(
            (hello.producer, hello.forwarder),
            question.proposal,
            identity=request.identity,
            confirmed=hello.confirmed,
            sent=hello.sent,
            seen=hello.seen,
            keep=hello.keep,
        )
        if greeted is NoSeat.ABSENT:
            self._answer_absent(peer, request)
        elif greeted is not NoSeat.LATER:
            self._begin_session(peer, question, *greeted)

    def _answer_absent(self, peer: bytes, request: pb.Request) -> None:
        if request.identity:
            raise removed(request.stream)
        self._move(peer, PeerEvent.END)
        self._send(peer, pb.Reply(id=request.id, welcome=self._welcome(request.hello)).SerializeToString())

    def _begin_session(self, peer: bytes, question: Question, state: StreamState, seat: Seat) -> None:
        request = question.request
        previous = self._sessions.get(peer)
        dropped = max(request.hello.dropped, previous.dropped if previous and previous.seat is seat else 0)
        now = time.monotonic()
        member = self.roster.join(peer, question.user, question.log.name, state.identity, request.hello, now)
        member.made = max(member.made, seat.expected)
        member.durable = seat.durable
        member.dropped = dropped
        self._move(peer, PeerEvent.WELCOME)
        session = self._sessions[peer] = Session(peer, question.user, question.log, seat, dropped, now, member)
        self._sessions_by_seat.setdefault(seat, []).append(session)
        self.producers[question.log.name] += 1
        ack = self._ack(question.log, state.end)
        ack.window = min(ack.window, FIRST_WINDOW)
        ack.durable = seat.durable
        ack.own_end = seat.end
        ack.dropped = dropped
        welcome = self._welcome(request.hello, seat.expected, seat.mark)
        reply = pb.Reply(id=request.id, state=state_message(state, request.fields), ack=ack, welcome=welcome)
        self._send(peer, reply.SerializeToString())

    def _in_session(self, session: Session, request: pb.Request, kind: str, body: memoryview) -> None:
        self._permit(session.user, session.log.name)
        session.heard = time.monotonic()
        session.probed = False
        session.member.hear(session.heard)
        dropped = getattr(request, kind).dropped
        if dropped > session.dropped:
            self.dropped[session.log.name] += dropped - session.dropped
            session.dropped = session.member.dropped = dropped
        if kind == "append":
            self._append(session, request, body)
        elif kind == "ping":
            self._ping(session, request.ping)
        else:
            self._bye(session.peer, request)

    def _bye(self, peer: bytes, request: pb.Request) -> None:
        session = self._sessions.get(peer)
        if (member := session.member if session else self.roster.last_of(peer)) is not None:
            self.roster.bye(member, request.bye, time.monotonic())
        self._move(peer, PeerEvent.END)
        if request.id:
            self._send(peer, pb.Reply(id=request.id).SerializeToString())

    def _ping(self, session: Session, ping: pb.Ping) -> None:
        stream = session.log
        session.member.made = max(ping.made, session.seat.expected)
        if (state := stream.state) is None or not stream.holds(session.seat):
            raise Busy(f"{stream.name} to be recovered", "storage")
        if ping.sent > session.seat.expected:
            raise Busy(f"samples from {session.seat.expected} to be sent again", "gap")
        ack = self._ack(stream, state.end)
        if ping.wants:
            ack.pause = self._ask_for_turn(session, ping) or ack.pause
        turn = ping.sent + 1 if ping.wants and self._turns.has(session, ping.wants) else 0
        ack.in_line = self._turns.in_line(session) and not ack.pause and not is_hung(stream)
        self._acknowledge(session, ack, turn)

    def _ask_for_turn(self, session: Session, ping: pb.Ping) -> str:
        """Returns why the producer cannot get in line, if it cannot."""
        if ping.wants > limits.SAMPLE_BYTES + limits.KIB:  # with its header
            raise Refused(f"a message of {ping.wants} bytes is over the limit of {limits.SAMPLE_BYTES}", "limit")
        stream = session.log
        # A stream whose commit hangs gets no more turns, which the other streams would have to wait out.
        pause = f"a commit of {stream.name} that hangs" if is_hung(stream) else stream.pause(ping.wants)
        if pause:
            self._turns.cancel(session)
        else:
            self.flow.sending.add(session)
            self._turns.ask(session, ping.sent, ping.wants, session.heard)
        return messages.as_text(pause)

    def _append(self, session: Session, request: pb.Request, body: Buffer) -> None:
        append = request.append
        stream = session.log
        if not 0 < append.count <= limits.MESSAGE_SAMPLES:
            raise Refused(f"a message holds 1 to {limits.MESSAGE_SAMPLES} samples, not {append.count}", "limit")
        if not append.skipped <= append.number < messages.LAST_NUMBER:
            raise Refused(f"{append.number} is not a sample's number")
        if len(append.mark) > _MARK_BYTES:
            raise Refused(f"a mark holds up to {_MARK_BYTES} bytes, not {len(append.mark)}", "limit")
        if append.size:
            if (rows := self._join(session, append, body)) is None:
                return
            body = rows
        has_turn = self._turns.has(session, len(body))
        if not has_turn:
            self._turns.cancel(session)  # the window has grown meanwhile
            if not self.flow.has_room(stream, len(body)):
                raise Busy("the daemon's disk to catch up", "overloaded")
        expected = session.seat.expected
        try:
            stream.offer(session.seat, append.number, append.count, request.fields, body, append.skipped, append.mark)
        finally:  # a message that is refused may have been taken in part
            self._unsubmitted.add(stream)
            self.flow.count(stream)
            session.member.took(max(0, session.seat.expected - max(expected, append.number)), session.seat.expected)
            if has_turn:
                self._turns.arrived(session, functools.partial(has_left_memory, session, session.seat.expected))
            if append.mark and session.seat.expected > expected:
                # Any other session of this id may be a copy with other samples. It has to see the new mark first.
                for other in [other for other in self._sessions_by_seat[session.seat] if other is not session]:
                    self._move(other.peer, PeerEvent.END)
        self.flow.sending.add(session)

    def _join(self, session: Session, append: pb.Append, piece: Buffer) -> Buffer | None:
        """Takes a piece. Returns the rows if it was their last."""
        if append.size > (limit := limits.SAMPLE_BYTES if append.count == 1 else limits.MESSAGE_BYTES):
            raise Refused(f"a message of {append.size} bytes is over the limit of {limit}", "limit")
        if append.position + len(piece) > append.size:
            raise Refused(f"a piece of {len(piece)} bytes at {append.position} is not a part of {append.size} bytes")
        rows = self._turns.join(session, append.number, append.size, append.position, piece, session.heard)
        if rows is None and (state := session.log.state) is not None:
            # The producer's Pings are behind its pieces, and it would take a long silence for a dead connection.
            ack = self._ack(session.log, state.end)
            ack.in_line = True
            self._acknowledge(session, ack)
        return rows

    def _ack(self, stream: Log, end: int) -> pb.Ack:
        if pause := stream.pause():
            return pb.Ack(end=end, pause=messages.as_text(pause))
        return pb.Ack(end=end, window=self.flow.window())

    def _acknowledge(self, session: Session, ack: pb.Ack, turn: int = 0) -> None:
        ack.durable = session.member.durable = session.seat.durable
        ack.own_end = session.seat.end  # read after `durable`, so it is never that of an earlier sample
        ack.dropped = session.dropped
        ack.turn = turn
        self._send(session.peer, pb.Reply(ack=ack).SerializeToString())

    def _welcome(self, hello: pb.Hello, expected: int = 0, mark: bytes = b"") -> pb.Welcome:
        return pb.Welcome(
            expected=expected,
            mark=mark,
            sample_bytes=limits.SAMPLE_BYTES if hello.pieces else limits.MESSAGE_BYTES - limits.MIB,
            message_bytes=limits.MESSAGE_BYTES,
            message_samples=limits.MESSAGE_SAMPLES,
            piece_bytes=self._piece_bytes,
            takes_keep=True,
            takes_options=True,
            answers_bye=True,
            reader=self._reader,
        )


def state_message(state: StreamState, known_fields: int) -> pb.State:
    """The schema is left out if the client knows all its fields."""
    schema = json_form.dumps(state.schema) if len(state.schema) > known_fields else ""
    return pb.State(identity=state.identity, schema=schema, first=state.first, end=state.end, finished=state.finished)
