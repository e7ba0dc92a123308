"""A spool, and `tfstream forward`, which is the same code."""

import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner

import tfstream
from tests.support import COMMAND, Daemon, tfstream_command, wait_until
from tfstream import Field, Producer
from tfstream.cli import main
from tfstream.client.producer.forwarder import Forwarder
from tfstream.client.sources.opening import open_source
from tfstream.client.transport.ingest_channel import link_to
from tfstream.store.policy import Policy


def numbers(source, stream="s"):
    return tfstream.open(source, stream).read()["n"].tolist()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.suffix in (".tfrecord", ".open"))


@pytest.fixture
def absent(tmp_path):
    daemon = Daemon(tmp_path / "daemon")
    yield daemon
    daemon.kill()


def test_it_starts_with_no_daemon_and_delivers_when_one_comes(absent, tmp_path):
    with Producer(absent.ingest, "s", spool=tmp_path / "spool") as producer:
        for n in range(500):
            producer.send({"n": n})
        producer.flush(local=True)
        assert numbers(tmp_path / "spool") == list(range(500))
        assert producer.stats.unconfirmed == 500
        with pytest.raises(tfstream.Timeout, match=r"500 samples, safe in the spool"):
            producer.flush(timeout=0.2)
        absent.start()
        producer.flush()
        assert (numbers(absent.reader), producer.stats.unconfirmed) == (list(range(500)), 0)
    assert size_of(tmp_path / "spool") == 0


def test_it_is_bounded_and_frees_what_was_delivered(absent, tmp_path):
    spool, bound, row = tmp_path / "spool", 400_000, np.zeros(1000, np.uint8)
    producer = Producer(absent.ingest, "s", spool=spool, spool_bytes=bound, buffer_bytes=20_000, timeout=3)
    with pytest.raises(tfstream.Timeout, match=f"has reached its bound of {bound} bytes"):
        for taken in range(10_000):
            producer.send({"n": taken, "row": row})
    assert bound * 0.8 < size_of(spool) < bound + 20_000
    absent.start()
    producer.flush(60)
    for n in range(taken, taken + 2000):
        producer.send({"n": n, "row": row})
        if n % 10 == 0:
            producer.flush(60, local=True)
    producer.flush(60)
    producer.close()
    assert numbers(absent.reader) == list(range(taken + 2000))


def test_what_a_killed_producer_left_is_delivered_once_by_the_next(absent, tmp_path):
    script = """
import os, sys, tfstream
producer = tfstream.Producer(sys.argv[1], "s", spool=sys.argv[2])
start = int(sys.argv[3])
for n in range(start, start + 100):
    producer.send({"n": n})
producer.flush(local=sys.argv[4] == "local")
os.kill(os.getpid(), 9)
"""

    def run(start, how):
        arguments = [absent.ingest, str(tmp_path / "spool"), str(start), how]
        assert subprocess.run([sys.executable, "-c", script, *arguments], timeout=120).returncode == -9

    run(0, "local")
    absent.start()
    run(100, "delivered")
    absent.kill()
    run(200, "local")
    absent.start()
    Producer(absent.ingest, "s", spool=tmp_path / "spool").close()
    assert numbers(absent.reader) == list(range(300))


def test_a_schema_conflict_is_raised_and_the_samples_stay_in_the_spool(daemon, tmp_path):
    with Producer(daemon.ingest, "s", schema={"n": Field("float32")}) as producer:
        producer.send({"n": 0.5})
    daemon.kill()
    blind = Producer(daemon.ingest, "s", spool=tmp_path / "blind")
    blind.send({"n": 7})
    daemon.start()
    with pytest.raises(tfstream.SchemaError, match=r"n is Field\('float32'\).*undelivered samples stay in the spool"):
        blind.close()
    assert numbers(tmp_path / "blind") == [7]


def test_a_daemon_that_lost_its_root_is_an_error_for_a_spool(daemon, tmp_path):
    with Producer(daemon.ingest, "s", spool=tmp_path / "spool") as producer:
        producer.send({"n": 0})
    daemon.kill()
    shutil.rmtree(daemon.root)
    daemon.start()
    with (
        pytest.raises(tfstream.StorageError, match="emptied"),
        Producer(daemon.ingest, "s", spool=tmp_path / "spool") as p,
    ):
        p.send({"n": 1})
    assert tfstream.streams(daemon.reader) == []


def test_an_edge_daemon_feeds_a_central_one_through_kills_new_fields_and_the_finish(serve):
    edge, central = serve(shard={"max_bytes": "8KiB"}), serve()
    command = [*COMMAND, "forward", edge.reader, central.ingest, "s", "--to", "all", "--name", "central"]

    def reached(end):
        wait_until(
            lambda: "all" in tfstream.streams(central.reader) and tfstream.open(central.reader, "all").end >= end
        )

    forwarding = subprocess.Popen(command)
    try:
        with Producer(edge.ingest, "s", schema={"z": Field("uint8", (None,), encoding="zlib")}) as producer:
            producer.send_batch({"n": np.arange(1000), "z": [np.ones(n % 5, np.uint8) for n in range(1000)]})
            reached(500)
            forwarding.kill()
            central.kill()
            central.start()
            forwarding = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            reached(1000)
        with Producer(edge.ingest, "s", schema={"extra": Field("int8", default=-1)}) as producer:
            producer.send({"n": 1000, "z": [], "extra": 5})
        assert tfstream_command("finish", edge.ingest, "s").returncode == 0
        assert forwarding.communicate(timeout=60)[0] == "s is forwarded up to offset 1001\n"
    finally:
        forwarding.kill()
    batch = tfstream.open(central.reader, "all").read()
    assert batch["n"].tolist() == list(range(1001))
    assert [len(z) for z in batch["z"]] == [n % 5 for n in range(1001)]
    assert batch["extra"].tolist() == [-1] * 1000 + [5]
    assert edge.metric("tfstream_reader_lag_samples", reader="central") == 0


def test_forward_starts_where_retention_has_left_the_source_and_reports_a_later_gap(serve, tmp_path):
    edge = serve(shard={"max_bytes": "2KiB"}, retention={"max_bytes": "10KiB"})

    def produce(start):
        with Producer(edge.ingest, "s") as producer:
            producer.send_batch({"n": np.arange(start, start + 1000)})
        wait_until(
            lambda: edge.metric("tfstream_stored_bytes") <= 10240 and tfstream.open(edge.reader, "s").first > start
        )
        assert edge.stop() == 0
        return list(range(tfstream.open(edge.root, "s").first, start + 1000))

    expected = produce(0)
    command = ["forward", edge.root, tmp_path / "copy", "s", "--no-follow"]
    assert [tfstream_command(*command).returncode for _ in range(2)] == [0, 0]
    edge.start()
    expected += produce(1000)
    refused = tfstream_command(*command)
    assert (refused.returncode, "deleted offsets 1000 to" in refused.stderr) == (1, True)
    assert tfstream_command(*command, "--on-gap", "skip").returncode == 0
    assert numbers(tmp_path / "copy") == expected
    assert "one stream" in tfstream_command("forward", edge.root, edge.root, "s", "--no-follow").stderr


def test_forward_names_the_fields_that_the_source_lacks_and_checks_its_name_before_it_writes(tmp_path):
    for root, sample in (("edge", {"n": 1}), ("central", {"n": 0, "more": 0})):
        with Producer(tmp_path / root, "s") as producer:
            producer.send(sample)
    refused = tfstream_command("forward", tmp_path / "edge", tmp_path / "central", "s", "--no-follow")
    assert refused.returncode == 1 and "needs more, which the source does not have" in refused.stderr
    refused = tfstream_command("forward", tmp_path / "edge", tmp_path / "new", "s", "--name", "a/b")
    assert "not a valid reader name" in refused.stderr and not (tmp_path / "new").exists()


def test_what_a_spooling_producer_drops_is_counted_by_the_daemon(absent, tmp_path):
    options = {"spool": tmp_path / "spool", "buffer_bytes": 800, "when_full": "drop"}
    with Producer(absent.ingest, "s", **options) as producer:
        producer.send({"n": 0})
        while not producer.stats.dropped:
            producer.send_batch({"n": np.arange(1000)})
        absent.start()
        producer.flush(60)
        wait_until(lambda: absent.metric("tfstream_dropped_samples_total") == producer.stats.dropped)
    assert len(numbers(absent.reader)) == producer.stats.sent


@pytest.mark.parametrize("command", ["forward edge/s central s", "forward edge edge/s s", "finish edge/s s"])
def test_a_streams_folder_is_not_taken_for_a_root(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    with Producer("edge", "s") as producer:
        producer.send({"n": 0})
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 2 and f"Give its root, {tmp_path / 'edge'}" in result.output


def test_asking_an_absent_daemon_for_its_schema_does_not_use_up_the_timeout(absent, tmp_path, monkeypatch):
    monkeypatch.setattr("tfstream.client.producer.spool._ASK_SECONDS", 5.0)
    with Producer(absent.ingest, "s", spool=tmp_path / "spool", timeout=5) as producer:
        producer.send({"n": 0})
        absent.start()
        producer.flush(60)
    assert numbers(absent.reader) == [0]


def test_relative_folders_stay_where_they_were_when_the_working_directory_changes(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with Producer("central", "s", spool="spool", timeout=30) as spooling, Producer("plain", "s") as plain:
        monkeypatch.chdir("elsewhere")
        spooling.send({"n": 1})
        plain.send({"n": 2})
    assert (numbers(tmp_path / "central"), numbers(tmp_path / "plain")) == ([1], [2])
    assert not list((tmp_path / "elsewhere").iterdir())


@pytest.mark.parametrize("count", [2, 5, 8])
@pytest.mark.parametrize("shard_bytes", [1, 100, 10_000])
def test_a_restored_spool_is_refused_and_keeps_its_new_samples(tmp_path, count, shard_bytes):
    spool, central = tmp_path / "spool", tmp_path / "central"

    def deliver(values):
        with Producer(central, "s", spool=spool, shard_bytes=shard_bytes, timeout=60) as producer:
            producer.send_batch({"n": np.array(values, int)})

    deliver(range(5))
    shutil.copytree(spool, tmp_path / "backup")
    deliver(range(5, 10))
    shutil.rmtree(spool)
    shutil.copytree(tmp_path / "backup", spool)
    with Producer(spool, "s") as offline:
        offline.send_batch({"n": np.arange(100, 100 + count)})
    with pytest.raises(tfstream.CorruptionError, match="restored or copied"):
        deliver([])
    assert (numbers(central), numbers(spool)) == (list(range(10)), list(range(100, 100 + count)))


def test_a_forwarder_holds_few_samples_that_a_default_makes_large(tmp_path):
    with Producer(tmp_path / "edge", "s") as producer:
        producer.send_batch({"n": np.arange(200)})
    with Producer(tmp_path / "edge", "s", schema={"image": Field("uint8", 1 << 20, default=0)}) as producer:
        producer.send({"n": 200})
    source = open_source(tmp_path / "edge", "s")
    with closing(source), closing(link_to(tmp_path / "central", "s", None, Policy(min_free=0))) as link:
        forwarder = Forwarder(source, source.refresh(), link, "s")
        wait_until(lambda: forwarder.step() or forwarder.outbox.number)
        assert forwarder.outbox.number < 16
