"""No reader stalls another or makes it cost more, and a stream that nobody is reading costs nothing."""

import contextlib
import os
import resource
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import zmq

import tfstream
from tests.store.archive.streams import upload
from tests.support import Daemon, wait_until
from tfstream.client.sources.opening import open_source
from tfstream.objects import prefetch
from tfstream.objects.bucket import Bucket
from tfstream.objects.cache import CHUNK_BYTES, Cache
from tfstream.store.archive import archive_source
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb

# The daemon, with caches that keep one entry. Its read workers stop in a call whose name is that of a file in `hold`,
# if the call is about the stream `slow`. They fail in `open` while there is a file `full`.
WATCHED = """
import errno, os, runpy, sys, threading, time
from tfstream.store.read import commit_index, shard_cache

def watch(owner, name):
    original = getattr(owner, name)
    def watched(*arguments, **options):
        thread = threading.current_thread().name
        if thread == "tfstream-reads":
            open(f"{folder}/the loop called {name}", "w").close()
        if thread.startswith("tfstream-read-"):
            if name in ("open", "scandir") and os.access(f"{folder}/full", os.F_OK):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            about = os.readlink(f"/proc/self/fd/{arguments[0]}") if type(arguments[0]) is int else repr(arguments)
            while "/slow" in about and os.access(f"{folder}/hold/{name}", os.F_OK):
                open(f"{folder}/held/{threading.get_ident()}", "w").close()
                time.sleep(0.05)
        return original(*arguments, **options)
    setattr(owner, name, watched)

folder = sys.argv[1]
for name in ("open", "stat", "listdir", "scandir", "pread", "preadv", "fdatasync"):
    watch(os, name)
watch(commit_index.CommitIndex, "first_since")
watch(commit_index.CommitIndex, "steps")
shard_cache._MOST_BYTES = 0
sys.argv = sys.argv[4:]
runpy.run_module("tfstream", run_name="__main__")
"""

REQUESTS = {
    "watch": {"watch": pb.Watch()},
    "tail": {"read": pb.Read(start=199, stop=300, wait_ms=1000)},
    "read": {"read": pb.Read(start=0, stop=10)},
    "take": {"take": pb.Take()},
    "steps": {"steps": pb.Range(start=0, stop=10)},
    "locate": {"locate": 1},
    "shards": {"shards": 0},
    "commit": {"commit": pb.Position(name="n", offset=1, json="{}")},
    "positions": {"positions": pb.Empty()},
}


def fill(target, stream, start, stop):
    """Records of varying size, so that a shard's summary grows with its samples."""
    numbers = np.arange(start, stop)
    with tfstream.Producer(target, stream) as producer:
        texts = ["x" * (number % 2) for number in range(start, stop)]
        producer.send_batch({"episode_id": numbers // 25, "step": numbers % 25, "x": texts})


@pytest.fixture
def watched(tmp_path):
    (tmp_path / "hold").mkdir()
    (tmp_path / "held").mkdir()
    daemon = Daemon(tmp_path, prefix=[sys.executable, "-c", WATCHED, str(tmp_path)])
    yield daemon
    daemon.kill()
    assert not list(tmp_path.glob("the loop called*"))


@pytest.fixture
def ask():
    """Sends a request on a connection of its own. Returns a function that waits for the reply."""
    context, sockets = zmq.Context(), []

    def send(daemon, stream, **kind):
        sockets.append(socket := context.socket(zmq.DEALER))
        socket.rcvtimeo = 120_000
        socket.connect(daemon.reader)
        body = bytes(8) if "take" in kind else b""
        socket.send(messages.request_head(pb.Request(id=1, stream=stream, **kind)) + body)
        return lambda: messages.parse_reply(socket.recv_multipart()[0])

    yield send
    context.destroy(linger=0)


def answered(reply):
    assert not reply.HasField("refusal"), reply.refusal
    return reply.id == 1 and reply.state.end == 200


@pytest.mark.parametrize(
    ("calls", "stuck", "free"),
    [
        (["open", "stat", "listdir", "pread", "preadv"], list(REQUESTS), []),
        (["first_since"], ["locate"], ["watch", "tail", "read", "take", "commit", "positions"]),
        (["steps"], ["steps"], ["watch", "tail", "read", "take", "commit", "positions"]),
        (["fdatasync"], ["commit"], ["watch", "tail", "read", "take", "steps", "locate", "shards"]),
    ],
)
def test_stuck_requests_hold_up_no_other_stream_and_no_other_kind(watched, ask, calls, stuck, free):
    watched.start()
    for stream in ("slow", "other"):
        fill(watched.ingest, stream, 0, 200)
    requests = {**REQUESTS, "locate": {"locate": time.time_ns()}}
    assert answered(ask(watched, "slow", **requests["watch"])())
    for call in calls:
        (watched.folder / "hold" / call).touch()
    waiting = [ask(watched, "slow", **requests[stuck[0]])]
    wait_until(lambda: os.listdir(watched.folder / "held"))
    if len(stuck) == 1:  # one stuck request leaves room for its own kind of work in its own stream
        assert answered(ask(watched, "slow", **requests["positions" if "commit" in stuck else "shards"])())
    waiting += [ask(watched, "slow", **requests[kind]) for kind in stuck * 8]
    wait_until(lambda: len(os.listdir(watched.folder / "held")) >= (9 if len(stuck) > 1 else 2))
    for stream, kinds in (("other", requests), ("slow", free)):
        for kind in kinds:
            assert answered(ask(watched, stream, **requests[kind])())
    shutil.rmtree(watched.folder / "hold")
    assert all(answered(reply()) for reply in waiting)


def test_the_unanswered_requests_of_a_hung_stream_lock_out_no_other(watched, ask):
    watched.start()
    for stream in ("slow", "other"):
        fill(watched.ingest, stream, 0, 200)
    (watched.folder / "hold" / "preadv").touch()
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.rcvtimeo = 120_000
        socket.connect(watched.reader)
        for number in range(70):  # more than the daemon holds
            socket.send(messages.request_head(pb.Request(id=number, stream="slow", take=pb.Take())) + bytes(512 << 10))
        for number in range(70, 400):  # and the last of the room
            socket.send(messages.request_head(pb.Request(id=number, stream="slow", **REQUESTS["read"])))
        while (reply := messages.parse_reply(socket.recv_multipart()[0])).id < 70:
            assert reply.refusal.kind == pb.Refusal.RETRY
        assert reply.refusal.kind == pb.Refusal.RETRY
        assert answered(ask(watched, "other", **REQUESTS["read"])())


@pytest.mark.parametrize("count", [0, 50, 500])
def test_a_stream_whose_folder_was_removed_is_not_judged_by_its_old_state(daemon, ask, count):
    fill(daemon.ingest, "s", 0, 200)
    shutil.rmtree(daemon.root / "s")
    if count:
        fill(daemon.root, "s", 0, count)
    reply = ask(daemon, "s", watch=pb.Watch(until=100, wait_ms=500))()
    assert not reply.HasField("refusal") and reply.state.end == count
    wait_until(lambda: "its files were removed" in daemon.log())


def bytes_read(daemon):
    return int(Path(f"/proc/{daemon.process.pid}/io").read_text().split()[1])


@pytest.mark.parametrize(
    ("kind", "spread"), [("steps", "one shard"), *((kind, "a shard each") for kind in ("steps", "read", "take"))]
)
def test_many_readers_cost_no_more_than_each_alone(watched, kind, spread):
    count, size, piece = 12, 12_000, 100
    for shard in range(1 if spread == "one shard" else count):
        fill(watched.root, "s", shard * size, (shard + 1) * size)
    watched.start()
    starts = [number * (size // count if spread == "one shard" else size) for number in range(count)]

    def cost(starts):
        readers = {start: open_source(watched.reader, "s", timeout=60) for start in starts}
        before = bytes_read(watched)
        for done in range(0, size // count, piece):
            for start, reader in readers.items():
                span = start + done, start + done + piece
                got = reader.take(np.arange(*span)) if kind == "take" else getattr(reader, kind)(*span)
                assert len(got) == piece
        for reader in readers.values():
            reader.close()
        return bytes_read(watched) - before

    alone = cost(starts[-1:])
    assert cost(starts) < 1.1 * alone * count


def test_more_readers_of_an_archive_than_its_cache_holds_download_no_more(tmp_path, monkeypatch):
    count, width = 8, 256 << 10
    for _ in range(count):
        with tfstream.Producer(tmp_path / "root", "s") as producer:
            producer.send_batch({"x": np.zeros((CHUNK_BYTES // width, width), np.uint8)})
    bucket = Bucket(upload(tmp_path / "root", f"file://{tmp_path}/archive"), timeout=60)
    cache = Cache(tmp_path / "cache" / "host", 2 * CHUNK_BYTES)
    cache.folder.mkdir(parents=True)
    for module in (prefetch, archive_source):
        monkeypatch.setattr(module, "host_cache", lambda: cache)
    sizes, read = [], bucket.read
    monkeypatch.setattr(bucket, "read", lambda *arguments: sizes.append(len(data := read(*arguments))) or data)
    source = archive_source.ArchiveSource(bucket, "s", shared=True)
    source.readers = count
    shards = source.shards()
    for done in range(shards[0].count):
        for shard in shards:
            assert len(source.read(shard.first + done, shard.first + shard.count, max_bytes=1)) == 1
    assert sum(sizes) < 1.1 * sum(shard.size for shard in shards)


def test_readers_wait_while_the_daemon_has_no_descriptor(watched, ask):
    fill(watched.root, "s", 0, 200)
    watched.start()
    (watched.folder / "full").touch()
    for kind in (REQUESTS["read"], {"list": pb.Empty()}):
        assert isinstance(messages.error_of(ask(watched, "s", **kind)().refusal), tfstream.errors.Busy)
    (watched.folder / "full").unlink()
    assert len(tfstream.open(watched.reader, "s").read()["x"]) == 200


def test_a_thousand_streams_are_read_and_tailed_with_few_descriptors_and_threads(tmp_path, ask):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    names = [f"s{number:03d}" for number in range(1000)]
    fill(tmp_path / "root", names[0], 0, 200)
    for name in names[1:]:
        shutil.copytree(tmp_path / "root" / names[0], tmp_path / "root" / name)
    with Daemon(tmp_path, prefix=["prlimit", "--nofile=1024:1024"]) as daemon:
        process = Path(f"/proc/{daemon.process.pid}")

        def stream_files():
            return [fd for fd in (process / "fd").iterdir() if f"{daemon.root}/s" in os.path.realpath(fd)]

        assert tfstream.streams(daemon.reader, timeout=120) == names
        for name in names:
            with contextlib.closing(open_source(daemon.reader, name, timeout=120)) as source:
                assert len(source.read(0, 9)) == len(source.steps(0, 9)) == len(source.take(np.arange(9))) == 9
        assert daemon.metric("tfstream_end_offset") == 200_000
        wait_until(lambda: not stream_files())
        assert f"{0:020d}" not in (process / "maps").read_text()
        tails = [ask(daemon, name, read=pb.Read(start=200, stop=300, wait_ms=2000)) for name in names]
        assert all(answered(reply()) for reply in tails)
        assert not stream_files()
        assert len(list((process / "task").iterdir())) < 64


# The daemon, except that it forgets readers at once, and has the file `timer` for as long as its loop has a timer.
FORGETFUL = """
import math, pathlib, runpy, sys
from tfstream.daemon.readers import reader_loop, recent_readers

def sweep(loop, original=reader_loop.ReaderLoop._sweep, timer=pathlib.Path(sys.argv[1], "timer")):
    due = original(loop)
    timer.unlink(missing_ok=True) if due == math.inf else timer.touch()
    return due

reader_loop.ReaderLoop._sweep = sweep
recent_readers._READER_SECONDS = 0
sys.argv = sys.argv[4:]
runpy.run_module("tfstream", run_name="__main__")
"""


def test_a_stream_that_is_made_during_a_wait_ends_it_and_then_no_timer_is_left(tmp_path, ask):
    with Daemon(tmp_path, prefix=[sys.executable, "-c", FORGETFUL, str(tmp_path)]) as daemon:
        fill(tmp_path / "elsewhere", "s", 0, 200)
        waiting = ask(daemon, "s", watch=pb.Watch(until=200, wait_ms=5000))
        wait_until((tmp_path / "timer").exists)
        os.rename(tmp_path / "elsewhere" / "s", daemon.root / "s")
        assert answered(waiting())
        wait_until(lambda: not (tmp_path / "timer").exists())
        assert daemon.metric("tfstream_readers") == 0
