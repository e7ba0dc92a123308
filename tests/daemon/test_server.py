"""The daemon as a process: starting, stopping, metrics, and bad input."""

import contextlib
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import yaml
import zmq

import tfstream
from tests.support import COMMAND, Daemon, tfstream_command, wait_until
from tfstream import Producer
from tfstream.schema import json_form
from tfstream.schema.schema import Schema
from tfstream.store.read.root_source import RootSource
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb


@contextlib.contextmanager
def dealer(address):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(address)

        def ask(request, body=b""):
            if isinstance(request, pb.Request):
                request = [messages.request_head(request) + body]
            socket.send_multipart(request)
            return pb.Reply.FromString(socket.recv_multipart()[0])

        yield ask


def hello(stream="s", **fields):
    schema = json_form.dumps(Schema.of({"n": tfstream.Field("int64")}))
    return pb.Request(id=1, stream=stream, hello=pb.Hello(**{"producer": bytes(16), "schema": schema, **fields}))


def append(number, count):
    return pb.Request(fields=1, append=pb.Append(number=number, count=count)), np.arange(
        number, number + count
    ).tobytes()


def test_sigterm_seals_every_stream_and_exits_0(daemon):
    for stream in "abc":
        with Producer(daemon.ingest, stream) as producer:
            producer.send_batch({"n": np.arange(100)})
    assert len(list(daemon.root.glob("*/*.open"))) == 3
    assert daemon.stop() == 0
    assert list(daemon.root.glob("*/*.open")) == []
    assert [len(tfstream.tfrecord.File(path)) for path in daemon.root.glob("*/*.tfrecord")] == [100] * 3
    daemon.start()
    assert daemon.stop() == 0
    assert len(list(daemon.root.glob("*/*.tfrecord"))) == 3  # no sealed shard is empty


def test_shards_rotate_by_size_with_a_bound_for_each_stream(serve):
    daemon = serve(shard={"max_bytes": "64KiB"}, streams={"small": {"shard": {"max_bytes": 5000}}})
    lengths = [n * 37 % 900 for n in range(300)] + [70_000, 1, 2]
    for stream in ("small", "large"):
        with Producer(daemon.ingest, stream) as producer:
            producer.send_batch({"blob": [bytes(n) for n in lengths]})
    assert daemon.stop() == 0
    for stream, bound in (("small", 5000), ("large", 65536)):
        shards = tfstream.open(daemon.root, stream).shards()
        assert all(shard.path.stat().st_size <= bound or shard.count == 1 for shard in shards)
        assert sum(shard.path.stat().st_size > bound - 1000 for shard in shards) >= len(shards) - 2
        assert [len(blob) for blob in tfstream.tfrecord.load(daemon.root / stream)["blob"]] == lengths


def test_a_shard_rotates_by_age_with_no_further_sample(serve):
    daemon = serve(shard={"max_age": "0.2s"})
    with Producer(daemon.ingest, "s") as producer:
        producer.send({"n": 1})
        shard = next(tfstream.open(daemon.reader, "s").shards(follow=True))
    assert (shard.first, shard.count, shard.index_path.read_text()) == (0, 1, f"0 {shard.path.stat().st_size}\n")


def test_both_sockets_work_over_ipc(serve, tmp_path_factory):
    folder = tmp_path_factory.mktemp("i")
    daemon = serve(ingest=f"ipc://{folder}/in", reader=f"ipc://{folder}/out")
    with Producer(daemon.ingest, "s") as producer:
        producer.send({"n": 1})
    daemon.kill()  # leaves its socket files behind
    daemon.start()
    assert next(tfstream.Reader(daemon.reader, "s"))["n"].tolist() == [1]


@pytest.mark.parametrize(
    ("setting", "words"),
    [("root", "is in use by the daemon at"), ("ingest", "--ingest"), ("reader", "--reader"), ("metrics", "--metrics")],
)
def test_what_is_in_use_gets_one_line_and_the_first_daemon_lives(serve, tmp_path_factory, setting, words):
    first = serve(ingest=f"ipc://{tmp_path_factory.mktemp('i')}/in")
    second = Daemon(tmp_path_factory.mktemp("second"), **{setting: first.settings[setting]})
    second.config.write_text(yaml.safe_dump(second.settings))
    result = tfstream_command("serve", "--config", second.config)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert words in result.stderr
    with Producer(first.ingest, "s") as producer:
        producer.send({"n": 1})


def test_metrics_count_what_happened(serve):
    daemon = serve(shard={"max_bytes": 1000})
    with dealer(daemon.ingest) as ask:
        assert ask(hello()).HasField("welcome")
        assert ask(*append(0, 60)).ack.durable == 60
        assert ask(*append(50, 50)).ack.durable == 100
        assert daemon.metric("tfstream_producers", stream="s") == 1
        assert ask(*append(101, 1)).refusal.kind == pb.Refusal.RETRY
    reader = tfstream.Reader(daemon.reader, "s", batch_size=30, name="trainer")
    reader.commit(next(reader).position)
    wait_until(lambda: daemon.metric("tfstream_shards_sealed_total") == 3)
    stored = sum(shard.size for shard in RootSource(daemon.root, "s").shards())
    expected = {"samples_total": 100, "duplicates_trimmed_total": 10, "written_bytes_total": stored, "producers": 0}
    expected.update(buffered_bytes=0, end_offset=100, stream_writable=1, commit_duration_seconds_count=2)
    assert {name: daemon.metric(f"tfstream_{name}") for name in expected} == expected
    wait_until(lambda: daemon.metric("tfstream_reader_lag_samples", stream="s", reader="trainer") == 70)
    assert daemon.metric("tfstream_refusals_total", reason="gap") == 1
    assert daemon.metric("tfstream_sync_duration_seconds_count") >= 4
    assert min(daemon.metric("tfstream_readers"), daemon.metric("tfstream_disk_free_bytes")) > 0
    assert [daemon.get(path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 200, 404]
    assert tfstream.open(daemon.reader, "s").read()["n"].tolist() == list(range(100))


def test_a_malformed_message_never_stops_the_daemon(daemon):
    rng = random.Random(0)
    with Producer(daemon.ingest, "good") as producer:
        producer.send({"n": 0})
        for address in (daemon.ingest, daemon.reader):
            with dealer(address) as ask:
                for frames in [
                    [b""],
                    [b"\xff" * 4],
                    [b"a", b"b", b"c"],
                    [bytes(4)],
                    *([rng.randbytes(n)] for n in range(99)),
                ]:
                    assert ask(frames).refusal.message
                for stream in ("../up", "/tmp", "a\nb", ""):
                    assert ask(hello(stream)).refusal.message
                    assert ask(pb.Request(stream=stream, watch=pb.Watch())).refusal.message
        with dealer(daemon.ingest) as ask:
            assert all(
                ask(bad).refusal.message
                for bad in (hello(producer=b"x"), hello(schema="[" * 10**5), hello(schema="{}"))
            )
            for fields, count, body in (
                (1, 2, bytes(15)),
                (1, 0, b""),
                (1, 2**32 - 1, bytes(8)),
                (2, 1, bytes(8)),
                (0, 1, b""),
            ):
                assert ask(hello()).HasField("welcome")
                assert ask(pb.Request(fields=fields, append=pb.Append(count=count)), body).refusal.message
        with dealer(daemon.reader) as ask:
            for name, text in (("../../x", "1"), ("ok", "{"), ("ok", "[" * 60_000)):
                assert ask(pb.Request(stream="good", commit=pb.Position(name=name, json=text))).refusal.message
            for body in (bytes(7), np.array([-1]).tobytes(), np.array([2**62]).tobytes()):
                assert ask(pb.Request(stream="good", take=pb.Take()), body).refusal.message
            assert ask(pb.Request(stream="good", read=pb.Read(start=2**64 - 1, stop=5))).block.count == 0
            assert ask(pb.Request(stream="good", read=pb.Read(stop=2**64 - 1))).block.count == 1
        producer.send({"n": 1})
    assert tfstream.open(daemon.reader, "good").read()["n"].tolist() == [0, 1]
    assert (tfstream.streams(daemon.root), tfstream.open(daemon.root, "s").end) == (["good", "s"], 0)
    assert "Traceback" not in daemon.log()


_SLOW_DISK = """
import os, sys, time
from tfstream.store.fs.disk import Disk
from tfstream.cli import main
gate, real = sys.argv[1], Disk.sync
def sync(self, fd):
    while os.path.exists(gate):
        open(gate + ".reached", "w").close()
        time.sleep(0.01)
    real(self, fd)
Disk.sync = sync
main(sys.argv[1 + 1 + 3 :])
"""


def test_a_sync_that_hangs_stalls_neither_reads_nor_metrics_and_shows_nothing_early(serve, tmp_path):
    gate = tmp_path / "gate"
    assert len(COMMAND) == 3  # the script above passes over these words
    daemon = serve(prefix=[sys.executable, "-c", _SLOW_DISK, str(gate)])
    with Producer(daemon.ingest, "s") as producer:
        producer.send({"n": 0})
        producer.flush()
        gate.touch()
        producer.send({"n": 1})
        wait_until((tmp_path / "gate.reached").exists)
        for source in (daemon.reader, daemon.root):
            assert tfstream.open(source, "s").read()["n"].tolist() == [0]
        assert daemon.metric("tfstream_buffered_bytes") > 0
        assert (daemon.get("/healthz")[0], producer.stats.unconfirmed) == (200, 1)
        gate.unlink()
    assert tfstream.open(daemon.reader, "s").end == 2


def test_the_daemon_serves_a_stream_that_another_process_writes_into_its_root(daemon):
    reader = tfstream.Reader(daemon.reader, "s", batch_size=1, timeout=60)
    with Producer(daemon.root, "s") as producer:
        for n in range(3):
            threading.Timer(0.05, producer.send, [{"n": n}]).start()
            assert next(reader)["n"].tolist() == [n]
        with pytest.raises(tfstream.StorageError, match="in use"):
            Producer(daemon.ingest, "s").send({"n": 3})
    with Producer(daemon.ingest, "s") as producer:
        producer.send({"n": 3})
    assert next(reader)["n"].tolist() == [3]


@pytest.mark.parametrize("through", ["ingest", "root"])
def test_finish_refuses_producers_and_ends_followers_for_good(daemon, through):
    done, late = Producer(daemon.ingest, "s"), Producer(daemon.ingest, "s")
    for n, producer in enumerate((done, late)):
        producer.send({"n": n})
        producer.flush()
    followers = [tfstream.Reader(source, "s", timeout=60) for source in (daemon.reader, daemon.root)]
    result = tfstream_command("finish", getattr(daemon, through), "s")
    assert (result.returncode, result.stdout) == (0, "s is finished at offset 2\n")
    assert [[n for batch in follower for n in batch["n"].tolist()] for follower in followers] == [[0, 1]] * 2
    done.close()
    with pytest.raises(tfstream.RefusedError, match=r"finished.*1 sample unconfirmed"), late:
        late.send({"n": 2})
    daemon.kill()
    daemon.start()
    with pytest.raises(tfstream.RefusedError, match="finished"):
        Producer(daemon.ingest, "s").send({"n": 2})
    assert "no stream missing" in tfstream_command("finish", getattr(daemon, through), "missing").stderr


def test_importing_tfstream_loads_no_heavy_package():
    script = "import sys, tfstream; print(sorted({'zmq', 'google', 'pydantic', 'click', 'yaml'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
