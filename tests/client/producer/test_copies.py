"""A source and its copy share a name and offsets. The target must never take one's samples for the other's."""

import shutil
from contextlib import ExitStack, closing

import numpy as np
import pytest

import tfstream
from tests.support import wait_until
from tfstream import Producer
from tfstream.client.producer.forwarder import Forwarder
from tfstream.client.sources.opening import open_source
from tfstream.client.transport.ingest_channel import link_to
from tfstream.store.format.layout import StreamFolder
from tfstream.store.fs.disk import Disk
from tfstream.store.policy import Policy
from tfstream.store.write.sequencer import Seat, Sequencer
from tfstream.store.write.shard_writer import ShardWriter


def put(root, values):
    with Producer(root, "s") as producer:
        producer.send_batch({"n": np.array(values, np.int64)})


def numbers(root):
    return tfstream.open(root, "s").read()["n"].tolist()


def deliver(forwarder, end):
    wait_until(lambda: forwarder.step() or forwarder.delivered >= end)


@pytest.fixture(params=["daemon", "root"])
def connect(request, serve, tmp_path):
    target = serve(root=str(tmp_path / "central")).ingest if request.param == "daemon" else tmp_path / "central"
    with ExitStack() as stack:

        def forwarder(root):
            source = stack.enter_context(closing(open_source(root, "s")))
            link = stack.enter_context(closing(link_to(target, "s", None, Policy(min_free=0))))
            return Forwarder(source, source.refresh(), link, "s")

        yield forwarder


@pytest.mark.parametrize("count", [1, 3, 6])
def test_a_copy_that_is_already_connected_is_refused(tmp_path, connect, count):
    put(tmp_path / "a", range(5))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, second = connect(tmp_path / "a"), connect(tmp_path / "b")
    deliver(first, 5)
    deliver(second, 5)
    put(tmp_path / "a", [100, 101, 102])
    put(tmp_path / "b", range(200, 200 + count))
    deliver(first, 8)
    with pytest.raises(tfstream.CorruptionError, match="restored or copied"):
        deliver(second, 5 + count)
    assert second.delivered == 5
    assert numbers(tmp_path / "central") == [*range(5), 100, 101, 102]


def test_two_forwarders_of_one_source_store_each_sample_once(tmp_path, connect):
    put(tmp_path / "a", [0])
    both = [connect(tmp_path / "a"), connect(tmp_path / "a")]
    for turn in range(4):
        put(tmp_path / "a", range(1 + 3 * turn, 4 + 3 * turn))
        both.reverse()
        for forwarder in both:
            forwarder.step()
    for forwarder in both:
        deliver(forwarder, 13)
    assert numbers(tmp_path / "central") == list(range(13))


@pytest.mark.parametrize("shard_bytes", range(1, 400, 19))
def test_a_mark_is_stored_wherever_a_shard_ends(tmp_path, shard_bytes):
    put(tmp_path, [0])
    marked, other = (b"f" * 16, True), (b"p" * 16, False)
    with closing(ShardWriter(StreamFolder(tmp_path, "s"), Disk(), lambda first: None)) as writer:
        sequencer = Sequencer(writer.journal.schema)
        sequencer.offer(Seat(marked, 0, 0, sequencer), 0, 3, 1, bytes(24), mark=b"mark")
        sequencer.offer(Seat(other, 0, 0, sequencer), 0, 8, 1, bytes(64))
        writer.append([job.piece for job in sequencer.encode()], shard_bytes)
        assert writer.journal.producers.marks == {marked: b"mark"}


@pytest.mark.parametrize("others", [[7, 7, -1], [1, 2, -1], [1, 2, -1, 4]])
def test_a_cloned_spool_is_refused_and_kept_however_its_samples_end(daemon, tmp_path, others):
    with Producer(daemon.ingest, "s", spool=tmp_path / "a") as producer:
        producer.send({"n": 0})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    put(tmp_path / "b", others)
    with Producer(daemon.ingest, "s", spool=tmp_path / "a") as producer:
        producer.send_batch({"n": np.array([1, 2, -1])})
    with pytest.raises(tfstream.CorruptionError, match="restored or copied"):
        Producer(daemon.ingest, "s", spool=tmp_path / "b").close()
    assert numbers(tmp_path / "b")[-len(others) :] == others
    assert numbers(daemon.root) == [0, 1, 2, -1]
