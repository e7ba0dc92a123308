"""Signal handlers, other threads and the end of the process may all come in the middle of a producer's work."""

import contextlib
import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest

import tfstream
from tfstream import Producer


@pytest.fixture(params=["daemon", "root"])
def target(request, serve, tmp_path):
    return serve(root=str(tmp_path / "root")).ingest if request.param == "daemon" else tmp_path / "root"


def at_call(number, handler):
    """Runs `handler` as the product's `number`-th function is entered or left: Python runs signal handlers there."""
    left = [number]

    def watch(frame, event, _):
        if event in ("call", "return") and frame.f_globals.get("__name__", "").startswith("tfstream."):
            left[0] -= 1
            if not left[0]:
                sys.setprofile(None)
                handler()

    sys.setprofile(watch)


def test_an_interrupt_anywhere_loses_no_sample_of_a_call_that_returned(target, tmp_path):
    returned, interrupted = [], 0

    def interrupt():
        raise KeyboardInterrupt

    with Producer(target, "s", timeout=60) as producer:
        producer.send({"t": -1})
        for number in range(1, 330, 5):
            first = 1000 * number
            at_call(number, interrupt)
            try:
                producer.send({"t": first})
                returned.append(first)
                producer.send_batch({"t": first + np.arange(1, 100)})
                returned += range(first + 1, first + 100)
            except KeyboardInterrupt:
                interrupted += 1
            finally:
                sys.setprofile(None)
            producer.send({"t": first + 100})
            returned.append(first + 100)
            producer.flush()
    stored = tfstream.open(tmp_path / "root", "s").read()["t"]
    assert interrupted > 10 and (np.diff(stored) > 0).all() and set(returned) <= set(stored.tolist())


def test_an_interrupt_in_the_first_send_leaves_the_producer_usable(target, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    numbers = [*range(1, 20), *range(20, 400, 15)]
    for number in numbers:
        with Producer(target, "s", timeout=60) as producer:
            at_call(number, interrupt)
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    producer.send({"t": 0})
            finally:
                sys.setprofile(None)
            producer.send({"t": number})
    assert [t for t in tfstream.open(tmp_path / "root", "s").read()["t"].tolist() if t] == numbers


def test_close_in_a_signal_handler_has_flushed_when_it_returns(target, tmp_path):
    returned = []

    def handler():
        producer.close()
        seen.extend(tfstream.open(tmp_path / "root", "s").read()["t"].tolist())
        assert set(returned) <= set(seen)
        if number % 2:
            sys.exit()

    for number in range(1, 130, 3):
        seen, numbers = [], itertools.count(1000 * number)
        with pytest.raises((SystemExit, tfstream.RefusedError)), Producer(target, "s") as producer:
            for turn in itertools.count():
                if turn == 4:
                    at_call(number, handler)
                batch = list(itertools.islice(numbers, 100 if turn % 2 else 1))
                producer.send_batch({"t": batch}) if turn % 2 else producer.send({"t": batch[0]})
                returned += batch
        assert seen
    stored = tfstream.open(tmp_path / "root", "s").read()["t"]
    assert (np.diff(stored) > 0).all() and set(returned) <= set(stored.tolist())


def test_a_signal_handler_may_send_and_flush_through_any_producer_of_the_stream(target, tmp_path):
    numbers, sent = itertools.count(), []

    def send(through, count):
        batch = list(itertools.islice(numbers, count))
        through.send_batch({"t": batch}) if count > 1 else through.send({"t": batch[0]})
        sent.extend(batch)

    def handler():
        with Producer(target, "s", timeout=60) as new:
            for through in (producer, other, new):
                send(through, 1)
                send(through, 100)
                through.flush()
        assert set(sent) <= set(tfstream.open(tmp_path / "root", "s").read()["t"].tolist())

    with Producer(target, "s", timeout=60) as producer, Producer(target, "s", timeout=60) as other:
        send(producer, 1)
        for number in range(1, 200, 3):
            at_call(number, handler)
            send(producer, 1)
            send(producer, 100)
            producer.flush()
            sys.setprofile(None)
    assert len(sent) > 15_000
    assert sorted(tfstream.open(tmp_path / "root", "s").read()["t"].tolist()) == sorted(sent)


def test_a_tfstream_error_that_leaves_a_signal_handler_does_not_end_the_producer(target, tmp_path):
    returned, escaped = [], 0

    def handler():
        raise tfstream.Timeout("of something else")

    with Producer(target, "s", timeout=60) as producer:
        producer.send({"t": -1})
        for number in range(1, 130):
            at_call(number, handler)
            try:
                producer.send_batch({"t": np.full(100, number)})
                returned.append(number)
                producer.flush()
            except tfstream.Timeout:
                escaped += 1
            finally:
                sys.setprofile(None)
            producer.send({"t": -number})
            returned.append(-number)
            producer.flush()
    assert escaped > 20 and set(returned) <= set(tfstream.open(tmp_path / "root", "s").read()["t"].tolist())


@pytest.mark.parametrize("other", ["close", "flush", "send_batch"])
def test_another_thread_may_come_between_any_two_steps_of_a_send(target, tmp_path, other):
    """A sample is stored if, and only if, its `send` returned."""
    expected, met = [], 0
    for number in range(1, 70):
        producer, left = Producer(target, "s", timeout=60), [number]
        batch = {"t": 1000 * number + np.arange(100, 200)}
        thread = threading.Thread(target=getattr(producer, other), args=[batch] * (other == "send_batch"))

        def watch(frame, event, _, left=left, thread=thread):
            frame.f_trace_opcodes = True
            left[0] -= event == "opcode"
            if not left[0] and thread.ident is None:
                thread.start()
                thread.join()
            return watch if frame.f_code is Producer.send.__code__ else None

        with producer, contextlib.suppress(tfstream.RefusedError):
            for t in range(1000 * number, 1000 * number + 5):
                sys.settrace(watch if t % 5 == 3 else None)
                try:
                    producer.send({"t": t})
                finally:
                    sys.settrace(None)
                expected.append(t)
        met += thread.ident is not None
        expected += batch["t"].tolist() if thread.ident and other == "send_batch" else []
    assert met > 25 and sorted(tfstream.open(tmp_path / "root", "s").read()["t"]) == expected


def test_a_spool_still_frees_its_room_after_its_writer_has_failed_once(tmp_path, monkeypatch, caplog):
    def interrupt(*_):
        monkeypatch.undo()
        raise MemoryError

    rows = {"x": np.zeros((100, 1000), np.uint8)}
    with Producer(tmp_path / "root", "s", spool=tmp_path / "spool", spool_bytes=1 << 19, timeout=60) as producer:
        producer.send_batch(rows)
        producer.flush()
        monkeypatch.setattr("tfstream.store.write.sequencer.Sequencer._encode", interrupt)
        for _ in range(19):
            producer.send_batch(rows)
    assert len(tfstream.open(tmp_path / "root", "s")) == 2000 and "MemoryError" in caplog.text


def test_a_batch_larger_than_the_buffer_gets_its_turn_beside_a_busy_thread(target):
    done = threading.Event()

    def chatter():
        while not done.wait(0.0003):
            producer.send_batch({"t": np.zeros(100, int)})

    with Producer(target, "s", buffer_bytes=1 << 20, timeout=60) as producer:
        thread = threading.Thread(target=chatter)
        thread.start()
        try:
            for _ in range(3):
                producer.send_batch({"t": np.ones(200_000, int)})
        finally:
            done.set()
            thread.join()
    assert producer.stats.confirmed >= 600_000


_CHILD = """
import multiprocessing, sys, threading, tfstream

def work():
    producer = tfstream.Producer(sys.argv[1], "s")
    producer.send({"t": 0})
    threading.Timer(0.2, producer.send, [{"t": 1}]).start()

multiprocessing.get_context("fork").Process(target=work).start()
"""


def test_a_child_process_flushes_only_after_its_threads_have_ended(target, tmp_path):
    subprocess.run([sys.executable, "-c", _CHILD, target], check=True, timeout=120)
    assert tfstream.open(tmp_path / "root", "s").read()["t"].tolist() == [0, 1]
