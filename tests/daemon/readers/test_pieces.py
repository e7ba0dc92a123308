"""A large record is served in pieces, or whole within a budget, so that readers cost the daemon little memory."""

import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tfstream
from tests.client.reading import damage, write
from tests.store.archive.streams import upload
from tests.support import Daemon, wait_until
from tfstream import Field
from tfstream.client.sources.opening import open_source
from tfstream.client.transport.requests import Requester
from tfstream.daemon.readers import reply_budget
from tfstream.limits import MIB
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.sockets import Connection

SCHEMA = {"a": Field("uint8", (None,)), "t": Field("int64"), "b": Field("uint8", (None,)), "note": Field("bytes")}
SIZES = [10, 18 * MIB, 10, 3 * MIB, 10]


def sample(t):
    a = np.random.default_rng(t).integers(0, 256, SIZES[t], np.uint8)
    return {"a": a, "t": t, "b": a[::-2], "note": a[: SIZES[t] // 3].tobytes()}


def check(batch, offsets):
    assert batch.offsets.tolist() == offsets
    for key in batch:
        assert all(np.array_equal(value, sample(t)[key]) for t, value in zip(offsets, batch[key], strict=True)), key


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    with tfstream.Producer(root, "s", schema=SCHEMA, shard_bytes=34 * MIB) as producer:
        for t in range(len(SIZES)):
            producer.send(sample(t))
    yield root
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def served(original, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), root=str(original)) as daemon:
        yield daemon


@pytest.fixture
def root(original, tmp_path):
    yield shutil.copytree(original, tmp_path / "root")
    shutil.rmtree(tmp_path / "root")


@pytest.fixture
def replies(monkeypatch):
    """The size of the body of each reply that this process receives."""
    sizes = []
    receive = Connection.receive

    def noting(connection):
        if (received := receive(connection)) is not None:
            sizes.append(len(received[1]))
        return received

    monkeypatch.setattr(Connection, "receive", noting)
    return sizes


def call(daemon, **request):
    caller = Requester(lambda: Connection(daemon.reader), 60, 60)
    try:
        return caller.call(pb.Request(stream="s", **request))
    finally:
        caller.close()


def remove_first_shard(root):
    for path in sorted(root.glob(f"s/{0:020d}.*"), key=lambda path: path.suffix != ".journal"):
        path.unlink()


@pytest.mark.parametrize("fields", [None, ["t"], ["b"], ["note", "a"]])
def test_large_samples_come_in_small_replies(served, replies, fields):
    for offset, batch in enumerate(tfstream.Reader(served.reader, "s", batch_size=1, fields=fields, follow=False)):
        check(batch, [offset])
    assert offset == 4 and max(replies) <= 8 * MIB
    if fields == ["t"]:
        assert sum(replies) < 1000


def test_a_take_of_small_and_large_samples_from_the_archive_and_the_root(root, serve, tmp_path, replies):
    url = upload(root, f"file://{tmp_path}/archive")
    remove_first_shard(root)
    daemon = serve(root=str(root), archive={"url": url})
    wait_until(lambda: tfstream.open(daemon.reader, "s").first == 0)
    offsets = [4, 1, 3, 0, 3, 2]
    for source in (daemon.reader, url):
        check(tfstream.open(source, "s").take(offsets), offsets)
        check(tfstream.open(source, "s").read(), [0, 1, 2, 3, 4])
        assert open_source(source, "s").columns(1, 2, ["note"])["note"].tolist() == [sample(1)["note"]]
    assert max(replies) <= 8 * MIB
    shutil.rmtree(tmp_path / "archive")


def test_a_record_that_is_deleted_in_mid_transfer_still_arrives(root, serve, monkeypatch):
    daemon = serve(root=str(root))
    send_ahead = Requester.send_ahead
    monkeypatch.setattr(Requester, "send_ahead", lambda *both: (remove_first_shard(root), send_ahead(*both)))
    source = open_source(daemon.reader, "s", timeout=60)
    framing.check(source.read(1, 2))
    with pytest.raises(tfstream.ExpiredError):
        source.read(1, 2)


def test_a_transfer_outlasts_a_restart_of_the_daemon(original, serve, root, monkeypatch):
    daemon = serve(root=str(root))
    send_ahead = Requester.send_ahead
    asked = itertools.count()

    def restarting(*both):
        if next(asked) == 6:
            daemon.kill()
            daemon.start()
        send_ahead(*both)

    monkeypatch.setattr(Requester, "send_ahead", restarting)
    records = open_source(daemon.reader, "s", timeout=60).read(1, 2)
    assert np.array_equal(records.data, open_source(original, "s").read(1, 2).data)


@pytest.mark.parametrize("fields", [None, ["t"]])
def test_damage_to_a_large_record_is_found(root, serve, fields):
    damage(root, "s", 1)
    with pytest.raises(tfstream.CorruptionError, match="offset 1 is damaged"):
        list(tfstream.Reader(serve(root=str(root)).reader, "s", fields=fields, follow=False))


@pytest.mark.parametrize("extent", [(1, 0, 0), (1, 1 << 63, 9), (0, 50, 1000), (5, 0, 1), ((1 << 64) - 1, 0, 1)])
def test_an_extent_outside_its_record_is_refused(served, extent):
    with pytest.raises(tfstream.RefusedError):
        call(served, extent=pb.Extent(**dict(zip(("offset", "position", "size"), extent, strict=True))))


@pytest.mark.parametrize("takes_outline", [True, False])
def test_many_readers_cost_the_daemon_little_memory(root, serve, takes_outline):
    daemon = serve(root=str(root))

    def peak():
        return int(Path(f"/proc/{daemon.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10

    def read(_):
        if takes_outline:
            records = open_source(daemon.reader, "s", timeout=60).read(1, 2)
        else:
            reply, body = call(daemon, read=pb.Read(start=1, stop=2))
            records = messages.records_of(reply.block, body)
        return Decoder(Schema.of({"t": SCHEMA["t"]})).decode(records)["t"].tolist()

    before = peak()
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(read, range(10))) == [[1]] * 10
    assert peak() - before < 150  # ten whole records are 330 MiB


def test_the_budget_waits_for_a_reply_to_be_sent_or_to_stall(monkeypatch):
    budget = reply_budget.ReplyBudget()

    def spend(**options):
        return budget.spend(40 * MIB, lambda: framing.frame_all([b""]), **options)

    replies = [spend(wait=False)]
    assert replies[0] is not None and spend(wait=False) is None
    threading.Timer(0.01, replies.clear).start()
    monkeypatch.setattr(reply_budget, "_STALLED_SECONDS", 0.01)
    stalled = spend(wait=True)
    assert stalled is not None and spend(wait=True) is not None


def test_readers_that_have_gone_keep_few_descriptors(serve, tmp_path):
    with tfstream.Producer(tmp_path / "root", "s") as producer:
        producer.send_batch({"x": np.arange(80)})
    daemon = serve(root=str(tmp_path / "root"))

    def open_shards():
        return sum(".tfrecord" in os.path.realpath(fd) for fd in Path(f"/proc/{daemon.process.pid}/fd").iterdir())

    for offsets, most in (([0] * 5, 1), (range(80), 32)):
        for offset in offsets:
            call(daemon, extent=pb.Extent(offset=offset, size=1))
        call(daemon, watch=pb.Watch())
        wait_until(lambda most=most: open_shards() <= most, 5)  # before they expire


@pytest.mark.parametrize(("key", "dropped"), [("t", True), ("x", False)])
def test_a_take_drops_other_fields_only_if_they_are_large(serve, replies, key, dropped):
    daemon = serve()
    columns = {"t": np.arange(3), "x": np.ones((3, 2000), np.uint8)}
    write(daemon.ingest, "s", columns)
    sizes = {}
    for fields in (None, key):
        batch = tfstream.open(daemon.reader, "s").take([2], fields=fields)
        np.testing.assert_array_equal(batch[key], columns[key][2:])
        sizes[fields] = replies[-1]
    assert (sizes[key] < sizes[None]) == dropped
