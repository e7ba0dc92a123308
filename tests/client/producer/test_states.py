"""A producer's life cycle. The target is a root, so no socket is opened."""

import os
import threading

import pytest

import tfstream
from tests.support import wait_until
from tfstream import Producer
from tfstream.client.producer.producer import NamedProducer, declare_fields
from tfstream.client.producer.sender import TRANSITIONS, SenderEvent, SenderState
from tfstream.schema.schema import Schema


def test_every_state_can_be_closed_and_none_reopens():
    for state in SenderState:
        assert TRANSITIONS[TRANSITIONS[state, SenderEvent.SEAL], SenderEvent.RELEASE] is SenderState.CLOSED
    for event in SenderEvent:
        assert TRANSITIONS[SenderState.CLOSING, event] in (SenderState.CLOSING, SenderState.CLOSED)
        assert TRANSITIONS[SenderState.CLOSED, event] is SenderState.CLOSED


def test_a_transition_runs_no_python_function_where_a_signal_handler_could_start():
    assert SenderState.__hash__ is SenderEvent.__hash__ is int.__hash__
    assert type(TRANSITIONS) is dict and len(TRANSITIONS) == len(SenderState) * len(SenderEvent)


def test_the_states_of_a_whole_life(tmp_path):
    producer = Producer(tmp_path, "s")
    sender = producer._sender
    assert sender.state is SenderState.UNCONNECTED
    with pytest.raises(tfstream.SchemaError):
        producer.send({"t": None})
    assert sender.state is SenderState.AGREEING
    producer.send({"t": 0})
    assert sender.state is SenderState.SENDING
    sender.seal()
    assert sender.state is SenderState.CLOSING
    with pytest.raises(tfstream.RefusedError, match="closed"):
        producer.send_batch({"t": [1]})
    producer.close()
    assert sender.state is SenderState.CLOSED
    assert tfstream.open(tmp_path, "s").read()["t"].tolist() == [0]


def test_a_child_of_fork_starts_unconnected(tmp_path):
    with Producer(tmp_path, "s") as producer:
        producer.send({"t": 0})
        if not (child := os.fork()):
            os._exit(producer._sender.state)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == SenderState.UNCONNECTED
        assert producer._sender.state is SenderState.SENDING


def test_ctrl_c_in_the_first_send_does_not_leave_a_producer_without_its_timer(tmp_path, monkeypatch):
    start = threading.Thread.start

    def interrupt(thread):
        if thread.name == "tfstream-producer":
            monkeypatch.undo()
            raise KeyboardInterrupt
        start(thread)

    with Producer(tmp_path, "s") as producer:
        monkeypatch.setattr(threading.Thread, "start", interrupt)
        with pytest.raises(KeyboardInterrupt):
            producer.send({"t": -1})
        for t in range(100):
            producer.send({"t": t})
        wait_until(lambda: producer.stats.confirmed == 100)


def test_a_named_producer_goes_on_after_the_samples_of_its_id(tmp_path):
    for stored in (0, 2):
        with NamedProducer(b"n" * 16, tmp_path, "s") as producer:
            declare_fields(producer, lambda known: Schema(()))
            assert producer.resume() == stored
            producer.send_batch({"t": [stored, stored + 1]})
    assert tfstream.open(tmp_path, "s").read()["t"].tolist() == [0, 1, 2, 3]
