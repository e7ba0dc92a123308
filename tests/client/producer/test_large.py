"""Samples that travel in pieces, and that the daemon encodes while it writes them."""

import collections
import os
import re
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import tfstream
from tests.daemon.test_auth import Keyring
from tests.support import Daemon, tfstream_command, wait_until
from tfstream import Field, Producer, SchemaError, limits
from tfstream.limits import GIB, MIB
from tfstream.schema.rows import RowLayout
from tfstream.schema.schema import Schema
from tfstream.wire import messages
from tfstream.wire.ingest_client import Outbox
from tfstream.wire.sockets import Connection

BLOB = {"blob": Field("uint8", (None,))}
NOISE = np.frombuffer(np.random.default_rng(0).bytes(33 * MIB + 5), np.uint8)  # more than any window


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), shard={"max_bytes": "20MiB"}) as running:
        yield running


def assert_blobs(source, stream, expected):
    found = tfstream.open(source, stream).read()["blob"]
    assert len(found) == len(expected) and all(map(np.array_equal, found, expected))


class ByHand:
    """A producer of `NOISE` that has its turn, and sends only the pieces that it is told to."""

    def __init__(self, address, stream):
        self.link = Connection(address)
        self.outbox = Outbox(stream, os.urandom(16))
        self.outbox.propose(Schema.of(BLOB))
        self.outbox.add([len(NOISE).to_bytes(4, "little"), NOISE.data], 1, 1)
        self.now = 0
        self.pieces = wait_until(self.exchange)

    def exchange(self):
        self.now += 0.05
        while (reply := self.link.receive()) is not None:
            self.outbox.receive(reply[0], self.now)
        due = self.outbox.due(self.now)
        if len(due) > 2:
            return due
        self.send(due)
        return None

    def send(self, due):
        for message in due:
            self.link.send(message)

    def send_some(self):
        before = self.outbox.progress
        self.send(self.pieces[:5])
        while self.outbox.progress < before + 5:
            self.outbox.receive(wait_until(self.link.receive)[0], self.now)

    def close(self):
        self.link.close()


def test_a_sample_of_1_gib_is_stored_and_the_daemon_holds_it_once(daemon):
    field = np.zeros(GIB // 4, np.float32)
    field[:: 1 << 18] = np.arange(1024)
    with Producer(daemon.ingest, "s", schema={"field": Field("float32", (None,))}, timeout=None) as producer:
        producer.send({"field": field, "t": 7})
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    assert int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 < GIB + 300e6
    [record] = wait_until(tfstream.open(daemon.root, "s").shards)  # it is confirmed before its shard is sealed
    stored = np.memmap(record.path, np.float32, "r", record.size - 4 - GIB, field.shape)
    assert np.array_equal(stored[:: 1 << 18], field[:: 1 << 18])
    os.unlink(record.path)


@pytest.mark.parametrize("way", ["daemon", "root", "spool"])
def test_large_and_small_samples_keep_their_order(shared, tmp_path, way):
    target, root = (tmp_path, tmp_path) if way == "root" else (shared.ingest, shared.root)
    blobs = [NOISE[:1], NOISE, NOISE[1 : 5 * MIB], NOISE[:0], NOISE[7:], NOISE[: 2 * MIB]]
    with Producer(target, way, schema=BLOB, spool=tmp_path if way == "spool" else None, timeout=None) as producer:
        for step, blob in enumerate(blobs[:3]):
            reused = blob.copy()
            producer.send({"blob": reused, "episode_id": 5, "step": step, "is_last": False})
            reused[:] = 0
        last = [False, False, True]
        producer.send_batch({"blob": blobs[3:], "episode_id": [5] * 3, "step": [3, 4, 5], "is_last": last})
    assert_blobs(root, way, blobs)
    [episode] = tfstream.open(root, way).episodes()
    assert episode.offsets.tolist() == list(range(6))


def test_they_are_forwarded_from_a_daemon_and_sent_with_keys(serve, tmp_path):
    keys = Keyring(tmp_path)
    locked = serve(auth=keys.auth())
    with Producer(locked.ingest, "s", schema=BLOB, keys=keys["admin"], timeout=None) as producer:
        producer.send({"blob": NOISE})
    assert tfstream_command("finish", locked.ingest, "s", "--keys", keys["admin"]).returncode == 0
    other = serve(auth=keys.auth())
    both = ["--source-keys", keys["admin"], "--target-keys", keys["admin"]]
    done = tfstream_command("forward", locked.reader, other.ingest, "s", *both)
    assert done.returncode == 0, done.stderr
    assert_blobs(other.root, "s", [NOISE])


@pytest.mark.parametrize("batched", [False, True])
def test_a_sample_is_copied_once_and_one_over_the_limit_never(tmp_path, batched):
    schema = {**BLOB, "weights": Field("float32", (2, 2 * MIB))}
    sample = collections.OrderedDict(blob=NOISE[: 16 * MIB], weights=np.ones((2, 2 * MIB), np.float32))
    with Producer(tmp_path, "s", schema=schema, timeout=None) as producer:

        def send(sample):
            if batched:
                return producer.send_batch({key: value[None] for key, value in sample.items()})
            return producer.send(sample)

        tracemalloc.start()
        try:
            with pytest.raises(SchemaError, match=r"blob: a sample of .* is over the limit"):
                send({**sample, "blob": np.broadcast_to(np.uint8(0), GIB)})
            assert tracemalloc.get_traced_memory()[1] < 8 * MIB
            send(sample)
            producer.flush()
            assert tracemalloc.get_traced_memory()[1] < 56 * MIB  # the sample has 32
        finally:
            tracemalloc.stop()


def test_a_large_sample_is_dropped_only_while_another_fills_the_buffer(serve):
    daemon = serve()
    with Producer(daemon.ingest, "s", schema=BLOB, buffer_bytes=MIB, when_full="drop", timeout=None) as producer:
        producer.send({"blob": NOISE})
        producer.flush()
        daemon.kill()
        producer.send({"blob": NOISE[1:]})
        producer.send({"blob": NOISE[2:]})
        assert producer.stats.dropped == 1
        daemon.start()
    assert_blobs(daemon.root, "s", [NOISE, NOISE[1:]])


def test_a_restart_in_the_middle_of_a_sample_stores_it_once(daemon):
    with closing(ByHand(daemon.ingest, "s")) as producer:
        producer.send_some()
        daemon.kill()
        daemon.start()
        assert len(tfstream.open(daemon.root, "s")) == 0
        producer.send(producer.pieces[5:])
        wait_until(lambda: producer.send(producer.exchange() or []) or producer.outbox.confirmed)
    assert_blobs(daemon.root, "s", [NOISE])


def test_a_producer_that_stalls_in_the_middle_of_a_sample_holds_up_no_other(shared):
    with closing(ByHand(shared.ingest, "stalled")) as stalled:
        stalled.send_some()
        with Producer(shared.ingest, "stalled", timeout=None) as producer:
            producer.send_batch({"blob": [NOISE[:9], NOISE[1:]]})
    assert_blobs(shared.root, "stalled", [NOISE[:9], NOISE[1:]])


def test_a_producer_that_lacks_a_field_gets_its_default(tmp_path):
    added = {"scale": Field("int32", (3,), default=-2), "grid": Field("uint8", (None, None), default=[[1, 2]])}
    with Producer(tmp_path, "s", schema=BLOB) as old:
        old.send({"blob": NOISE[:1]})
        with Producer(tmp_path, "s", schema=added) as new:
            new.send({"blob": NOISE[:1], "scale": [1, 2, 3]})
        old.send({"blob": NOISE[: 5 * MIB]})
    batch = tfstream.open(tmp_path, "s").read(2)
    assert np.array_equal(batch["blob"][0], NOISE[: 5 * MIB])
    assert (batch["scale"].tolist(), batch["grid"][0].tolist()) == ([[-2] * 3], [[1, 2]])


def test_ctrl_c_between_two_frames_does_not_join_two_requests(shared):
    with Producer(shared.ingest, "torn", schema=BLOB, timeout=None) as producer:
        producer.send({"blob": NOISE[:1]})
        link = producer._sender.channel.link

        class Interrupting(messages.TwoFrames):
            @property
            def body(self):
                raise KeyboardInterrupt

            def __init__(self, head):
                object.__setattr__(self, "head", head)

        head = messages.request_head(messages.pb.Request(fields=1, append=messages.pb.Append(number=1, count=1)))
        with producer._sender.lock, pytest.raises(KeyboardInterrupt):
            link.send(Interrupting(head))
        producer.send({"blob": NOISE[:2]})
    assert_blobs(shared.root, "torn", [NOISE[:1], NOISE[:2]])


def test_a_sample_that_the_target_would_refuse_does_not_end_its_producer(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SAMPLE_STRINGS", 10)
    monkeypatch.setattr(limits, "RECORD_BYTES", 5000)
    schema = {"a": Field(str, (None,)), "b": Field(bytes, (None,)), "n": Field("int32", (None,))}
    sample = {"a": ["é"] * 5, "b": [b""] * 5, "n": [1] * 1000}
    with Producer(tmp_path, "s", schema=schema) as producer:
        producer.send(sample)
        with pytest.raises(SchemaError, match="b: a sample has more strings than the limit of 10"):
            producer.send_batch(
                {key: [value] * 2 for key, value in {**sample, "b": [b""] * 6, "n": np.ones(MIB, "i4")}.items()}
            )
        with pytest.raises(SchemaError, match="n: its integers make a record"):
            producer.send({**sample, "n": np.full(MIB, -1, np.int32)})
        producer.send(sample)
    assert len(tfstream.open(tmp_path, "s")) == 2


def test_long_text_is_checked_across_the_parts_that_it_is_checked_in():
    layout = RowLayout(Schema.of({"text": Field(str)}))
    text = ("a" + "€" * MIB).encode()
    assert layout.parse(len(text).to_bytes(4, "little") + text, 1).count == 1
    for wrong in (text[:-1], text[:MIB] + b"\xff" + text[MIB + 1 :]):
        with pytest.raises(SchemaError, match="not valid UTF-8"):
            layout.parse(len(wrong).to_bytes(4, "little") + wrong, 1)
