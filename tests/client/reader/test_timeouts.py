"""Calls to a daemon that is down. None waits for ever unless it follows, and a timeout of 0 does not wait."""

import inspect
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import tfstream
from tests.client.reading import counters, numbers, write
from tests.support import free_port, wait_until
from tfstream import Reader
from tfstream.client import waiting
from tfstream.client.producer.finish import finish
from tfstream.client.reader import reader
from tfstream.client.sources import source_set
from tfstream.client.transport import requests
from tfstream.wire import messages_pb2 as pb

NEVER = 3600  # a call that waits for this long fails by the test's own time limit

pytestmark = pytest.mark.timeout(180)


@pytest.fixture(params=["tcp", "ipc"])
def filled(request, serve, tmp_path_factory, monkeypatch):
    """A daemon with ten samples, which may take any time to answer."""
    monkeypatch.setattr(source_set, "LEAST_TIMEOUT", NEVER)
    monkeypatch.setattr(source_set, "DOWN_AFTER", NEVER)
    daemon = serve(**{"reader": f"ipc://{tmp_path_factory.mktemp('ipc')}/r"} if request.param == "ipc" else {})
    write(daemon.ingest, "s", counters(0, 10))
    return daemon


def test_a_timeout_of_0_gives_what_a_daemon_has_and_does_not_wait_for_one_that_is_down(filled, tmp_path):
    write(tmp_path / "other", "s", counters(100, 103))
    following = Reader(filled.reader, "s", batch_size=5, timeout=0)
    assert numbers([next(following), next(following)]) == list(range(10))
    stream = tfstream.open(filled.reader, "s", timeout=0)
    assert stream.end == 10
    filled.kill()

    calls = [
        lambda: next(following),
        lambda: next(Reader(filled.reader, "s", timeout=0)),
        lambda: tfstream.open(filled.reader, "s", timeout=0),
        lambda: tfstream.streams(filled.reader, timeout=0),
        *(lambda name=name: getattr(stream, name) for name in ("schema", "first", "end", "finished")),
        *(stream.__len__, stream.read, stream.shards, stream.episodes, lambda: stream.take([0])),
    ]
    for call in calls:
        with pytest.raises(tfstream.Timeout, match="Is it running"):
            call()
    assert numbers([next(Reader([filled.reader, tmp_path / "other"], "s", timeout=0))]) == [100, 101, 102]

    write(filled.start().ingest, "s", counters(10, 15))
    assert numbers([next(following)]) == list(range(10, 15))
    assert stream.end == 15


def test_a_daemon_that_listens_and_never_answers_is_a_timeout_too(daemon):
    write(daemon.ingest, "s", counters(0, 10))
    daemon.process.send_signal(signal.SIGSTOP)
    with pytest.raises(tfstream.Timeout):
        tfstream.open(daemon.reader, "s", timeout=0)


def test_only_following_waits_without_a_limit(daemon, monkeypatch, caplog):
    for function in (tfstream.open, tfstream.Stream, tfstream.streams):
        assert inspect.signature(function).parameters["timeout"].default == 10
    monkeypatch.setattr(reader, "BOUNDED_TIMEOUT", 0.1)
    monkeypatch.setattr(source_set, "LEAST_TIMEOUT", NEVER)
    write(daemon.ingest, "s", counters(0, 10))
    bounded = Reader(daemon.reader, "s", follow=False)
    shards = tfstream.open(daemon.reader, "s", timeout=0).shards(follow=True)
    daemon.kill()
    with pytest.raises(tfstream.Timeout):
        next(bounded)

    monkeypatch.setattr(waiting, "FIRST_NOTICE", 0.1)
    with ThreadPoolExecutor() as threads:
        followed = threads.submit(list, shards)
        wait_until(lambda: "so far" in caplog.text or followed.done())
        finish(daemon.start().ingest, "s", timeout=60)
        assert sum(shard.count for shard in followed.result()) == 10
    assert numbers(bounded) == list(range(10))


def test_an_assignment_to_a_reader_or_a_stream_is_refused(tmp_path):
    write(tmp_path, "s", counters(0, 1))
    for target in (Reader(tmp_path, "s"), tfstream.open(tmp_path, "s")):
        for name in ("timeout", "batch_size", "end"):
            with pytest.raises(AttributeError, match="cannot be set"):
                setattr(target, name, 1)

    class Counting(Reader):
        pass

    counting = Counting(tmp_path, "s")
    counting.seen = 1
    assert counting.seen == 1


def test_a_daemon_that_keeps_dying_is_asked_again_without_ever_longer_pauses(monkeypatch):
    monkeypatch.setattr(requests, "_FIRST_RETRY", 0.001)
    monkeypatch.setattr(requests, "_RECONNECT_FROM", 0.008)
    link = mock.Mock(wait=time.sleep)
    link.receive = lambda: (pb.Reply(id=1, offset=7).SerializeToString(), b"") if link.send.call_count > 30 else None
    requester = requests.Requester(lambda: link, 60, None, f"tcp://127.0.0.1:{free_port()}")
    assert requester.call(pb.Request())[0].offset == 7
