"""The states of an `Outbox`, driven by replies that are built by hand. No socket is opened."""

import pytest

from tfstream import Field, RefusedError, SchemaError, StorageError
from tfstream.errors import Busy
from tfstream.limits import MIB
from tfstream.schema.schema import Schema
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_client import FIRST_WINDOW, Outbox, OutboxState

SCHEMA = Schema.of({"t": Field("int64")})


def requests(outbox, now):
    return [messages.parse_request(message)[0] for message in outbox.due(now)]


def kinds(outbox, now):
    return [request.WhichOneof("kind") for request in requests(outbox, now)]


def welcome(hello, expected=0, finished=False, **fields):
    state = pb.State(identity=b"i" * 16, finished=finished)
    reply = pb.Reply(
        id=hello.id, state=state, welcome=pb.Welcome(expected=expected, **fields), ack=pb.Ack(window=FIRST_WINDOW)
    )
    return reply.SerializeToString()


def ack(**fields):
    return pb.Reply(ack=pb.Ack(window=FIRST_WINDOW, **fields)).SerializeToString()


def outbox_in(state):
    outbox = Outbox("s", bytes(16))
    if state is OutboxState.READY:
        outbox.receive(welcome(*requests(outbox, 0)), 0)
    elif state is not OutboxState.GREETING:
        error = SchemaError("no") if state is OutboxState.REJECTED else StorageError("no")
        outbox.receive(messages.refusal(error, 0), 0)
    assert outbox.state is state
    return outbox


@pytest.mark.parametrize(
    ("happens", "after"),
    [
        (lambda outbox: outbox.propose(SCHEMA), "GREETING GREETING GREETING FAILED"),
        (lambda outbox: outbox.regreet(), "GREETING GREETING REJECTED FAILED"),
        (lambda outbox: outbox.receive(messages.refusal(Busy("a disk"), 0), 1), "GREETING GREETING REJECTED FAILED"),
        (lambda outbox: outbox.receive(messages.refusal(SchemaError("x"), 0), 1), "REJECTED REJECTED REJECTED FAILED"),
        (lambda outbox: outbox.fail(RefusedError("x")), "FAILED FAILED REJECTED FAILED"),
        (lambda outbox: outbox.receive(ack(), 1), "GREETING READY REJECTED FAILED"),
        (lambda outbox: outbox.due(1000), "GREETING GREETING REJECTED FAILED"),
    ],
    ids=["proposal", "reset", "busy", "schema error", "other error", "ack", "silence"],
)
def test_each_event_in_each_state(happens, after):
    for state, expected in zip(OutboxState, after.split(), strict=True):
        outbox = outbox_in(state)
        happens(outbox)
        assert outbox.state.name == expected
        assert (outbox.error is None) == (expected in ("GREETING", "READY"))


@pytest.mark.parametrize("state", OutboxState)
def test_samples_leave_only_when_it_is_ready(state):
    outbox = outbox_in(state)
    outbox.add([bytes(8)], 1, 1)
    assert kinds(outbox, 1) == {OutboxState.GREETING: ["hello"], OutboxState.READY: ["append"]}.get(state, [])


def test_an_answer_to_an_earlier_hello_is_ignored():
    outbox = outbox_in(OutboxState.GREETING)
    [earlier] = requests(outbox, 0)
    outbox.propose(SCHEMA)
    outbox.receive(welcome(earlier), 0)
    outbox.receive(messages.refusal(SchemaError("late"), earlier.id), 0)
    assert outbox.state is OutboxState.GREETING
    [latest] = requests(outbox, 0)
    outbox.receive(welcome(latest), 0)
    outbox.add([bytes(8)], 1, 1)
    assert kinds(outbox, 0) == ["append"]
    outbox.receive(welcome(latest), 0)  # a repeat must not rewind the session
    assert kinds(outbox, 0) == []
    outbox.regreet()
    outbox.receive(welcome(latest), 0)  # nor stand for the next one
    assert outbox.state is OutboxState.GREETING


def test_a_new_session_resends_only_what_the_daemon_lacks_and_keeps_all_until_it_is_durable():
    outbox = outbox_in(OutboxState.READY)
    for _ in range(3):
        outbox.add([bytes(8)], 1, 1)
    assert kinds(outbox, 1) == ["append"] * 3
    outbox.regreet()
    [hello] = requests(outbox, 2)
    assert (hello.hello.confirmed, hello.hello.sent) == (0, 3)
    outbox.receive(welcome(hello, expected=2), 2)
    assert [request.append.number for request in requests(outbox, 2)] == [2]
    assert outbox.flying == 3
    outbox.receive(ack(durable=3), 2)
    assert (outbox.confirmed, outbox.flying, outbox.bytes) == (3, 0, 0)


def test_a_message_larger_than_the_window_waits_for_its_turn():
    outbox = outbox_in(OutboxState.READY)
    outbox.add([bytes(2 * FIRST_WINDOW)], 1, 1)
    [asking] = requests(outbox, 0)
    assert asking.ping.wants == outbox.bytes
    assert kinds(outbox, 0) == []
    outbox.receive(ack(turn=asking.ping.sent + 1), 0)
    assert kinds(outbox, 0) == ["append"]


def test_a_finished_stream_fails_an_outbox_that_has_samples():
    outbox = outbox_in(OutboxState.GREETING)
    outbox.add([bytes(8)], 1, 1)
    outbox.receive(welcome(*requests(outbox, 0), finished=True), 0)
    assert outbox.state is OutboxState.FAILED and "is finished" in str(outbox.error)


def large_outbox(size, **fields):
    outbox = outbox_in(OutboxState.GREETING)
    outbox.add([bytes(size)], 1, 1)
    outbox.receive(welcome(*requests(outbox, 0), **fields), 0)
    return outbox


def test_a_daemon_that_takes_no_pieces_gets_one_frame_even_if_it_replaces_one_that_does():
    outbox = large_outbox(3 * MIB - 1, sample_bytes=64 * MIB, piece_bytes=MIB)
    outbox.receive(ack(turn=1), 0)
    assert [request.append.position for request in requests(outbox, 0)] == [0, MIB, 2 * MIB]
    said = "not a tfstream request: it must be one frame, which begins with the length of its header"
    outbox.receive(messages.refusal(RefusedError(said), 0), 0)
    outbox.receive(welcome(*requests(outbox, 1), sample_bytes=64 * MIB), 1)
    outbox.receive(ack(turn=1), 1)
    [whole] = outbox.due(1)
    assert isinstance(whole, bytes) and len(messages.parse_request(whole)[2]) == 3 * MIB - 1


def test_a_queued_sample_over_the_daemons_limit_is_an_error():
    outbox = large_outbox(3 * MIB, sample_bytes=2 * MIB)
    assert outbox.due(0) == [] and "Upgrade the daemon" in str(outbox.error)


def test_waiting_in_line_is_progress_but_not_for_ever():
    outbox = large_outbox(3 * MIB, sample_bytes=64 * MIB, piece_bytes=MIB)
    progress = []
    for now in range(1, 6):
        outbox.receive(ack(in_line=True), now)
        progress.append(outbox.progress)
        outbox.regreet()
        outbox.receive(welcome(*requests(outbox, now)), now)
    assert progress == [1, 2, 3, 3, 3]
