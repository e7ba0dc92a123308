"""Retention, named readers, and the free-space floor."""

import json
import logging
import os
import shutil
import signal

import numpy as np
import pytest
import yaml

import tfstream
from tests.support import blocks_of, run_page, tfstream_command, wait_until, wait_until_sealed
from tfstream import limits
from tfstream.store.fs.disk import Disk


def produce(daemon, start, stop):
    with tfstream.Producer(daemon.ingest, "s") as producer:
        producer.send_batch({"n": np.arange(start, stop), "pad": np.zeros((stop - start, 100), np.uint8)})


def on_disk(daemon):
    try:
        return sum(path.stat().st_size for path in (daemon.root / "s").glob("0*"))
    except FileNotFoundError:
        return float("inf")


@pytest.mark.parametrize("through", ["reader", "root"])
def test_max_bytes_bounds_the_disk_and_an_overtaken_reader_is_told(serve, through, caplog):
    daemon = serve(shard={"max_bytes": "10KiB"}, retention={"max_bytes": "50KiB", "wait_for": ["dead"]})
    source = getattr(daemon, through)
    produce(daemon, 0, 10)
    strict, lenient = (tfstream.Reader(source, "s", on_gap=how, stop=2000, timeout=60) for how in ("raise", "skip"))
    assert next(strict)["n"].tolist() == next(lenient)["n"].tolist() == list(range(10))
    produce(daemon, 10, 2000)
    wait_until_sealed(daemon.root / "s")
    wait_until(lambda: daemon.metric("tfstream_shards_sealed_total") >= 28 and on_disk(daemon) <= 50 * 1024)
    assert on_disk(daemon) > 35 * 1024
    first = tfstream.open(daemon.root, "s").first
    wait_until(lambda: tfstream.open(source, "s").first == first)  # the daemon tells of a deletion once it is durable
    with pytest.raises(tfstream.ExpiredError) as raised:
        next(strict)
    assert (raised.value.start, raised.value.stop) == (10, first)
    with caplog.at_level(logging.WARNING):
        assert [n for batch in lenient for n in batch["n"].tolist()] == list(range(first, 2000))
    assert str(first) in caplog.text
    assert tfstream_command("verify", daemon.root).returncode == 0


def test_max_age_waits_for_named_readers_and_offsets_go_on_after_everything_is_gone(serve):
    daemon = serve(
        shard={"max_bytes": "10KiB", "max_age": "0.2s"}, retention={"max_age": "0.1s", "wait_for": ["a", "b"]}
    )
    produce(daemon, 0, 300)
    stream = tfstream.open(daemon.reader, "s")
    wait_until(lambda: sum(shard.count for shard in stream.shards()) == 300)
    firsts = [shard.first for shard in stream.shards()]

    wait_until(lambda: "a, b of retention.wait_for never committed" in daemon.log())

    def commit(name, source, offset):
        reader = tfstream.Reader(source, "s", name=name, start="committed", stop=offset)
        reader.commit(list(reader)[-1].position)

    commit("a", daemon.reader, 300)
    commit("b", daemon.root, firsts[2] + 1)
    wait_until(lambda: stream.first >= firsts[2])
    [row] = json.loads(tfstream_command("ls", "--json", daemon.reader).stdout)
    assert (row["first"], row["readers"]["a"]["lag"], row["readers"]["b"]["lag"]) == (firsts[2], 0, 299 - firsts[2])
    commit("b", daemon.root, 300)
    wait_until(lambda: len(stream) == 0)
    daemon.kill()
    daemon.start()
    produce(daemon, 300, 301)
    assert stream.read().offsets.tolist() == [300]


def test_below_min_free_producers_wait_are_told_why_and_go_on_by_themselves(serve, tmp_path):
    daemon = serve(min_free=2 * shutil.disk_usage(tmp_path).total)
    with tfstream.Producer(daemon.ingest, "s") as producer:
        producer.send({"n": 0})
        with pytest.raises(tfstream.Timeout, match=r"waiting for free disk space.*min_free"):
            producer.flush(timeout=1)
        assert (tfstream.open(daemon.reader, "s").end, daemon.metric("tfstream_stream_writable")) == (0, 0)
        daemon.config.write_text(yaml.safe_dump({**daemon.settings, "min_free": "1MiB"}))
        daemon.process.send_signal(signal.SIGHUP)
        producer.flush(60)
    assert tfstream.open(daemon.reader, "s").end == 1


def test_the_named_reader_past_the_limit_is_refused_and_the_others_go_on(tmp_path):
    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send({"n": 0})
    known, new = (tfstream.Reader(tmp_path, "s", name=name) for name in ("known", "new"))
    position = next(known).position
    known.commit(position)
    for number in range(limits.NAMED_READERS - 1):
        (tmp_path / f"s/readers/{number}").hardlink_to(tmp_path / "s/readers/known")
    with pytest.raises(tfstream.RefusedError, match=f"{limits.NAMED_READERS} named readers, the limit"):
        new.commit(position)
    known.commit(position)


@pytest.mark.parametrize("by", ["commit", "recovery"])
def test_what_a_killed_commit_left_is_removed_and_a_live_commit_is_left_alone(tmp_path, monkeypatch, by):
    with tfstream.Producer(tmp_path, "s") as producer:
        producer.send({"n": 0})
    reader, readers = tfstream.Reader(tmp_path, "s", name="a"), tmp_path / "s/readers"
    position = next(reader).position
    reader.commit(position)
    with monkeypatch.context() as killed:
        killed.setattr(Disk, "rename", lambda *_: None)
        reader.commit(position)
        reader.commit(position)
    old, live = readers.glob(".*")
    for path in (old, readers / "a"):
        os.utime(path, (0, 0))
    if by == "commit":
        reader.commit(position)
    else:
        with tfstream.Producer(tmp_path, "s") as producer:
            producer.send({"n": 1})
    assert sorted(os.listdir(readers)) == [live.name, "a"]


def test_the_examples_of_the_docs_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("docs/retention.md")
    [settings] = blocks_of("docs/retention.md", "yaml")
    (tmp_path / "tfstream.yaml").write_text(settings)
    assert tfstream_command("serve", "--config", "tfstream.yaml", "--check").returncode == 0
    [row] = json.loads(tfstream_command("ls", "--json", "data").stdout)
    assert row["readers"]["trainer"]["lag"] == 70
