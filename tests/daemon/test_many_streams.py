"""The daemon's threads, descriptors and wake-ups follow its work, not its number of streams."""

import contextlib
import fcntl
import os
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq

import tfstream
from tests.support import Daemon, tfstream_command, wait_until
from tfstream.schema import json_form
from tfstream.schema.schema import Schema
from tfstream.store.fs import lock
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb

STREAMS = 1000
PRODUCERS = 250
SCHEMA = json_form.dumps(Schema.of({"n": tfstream.Field("int64")}))

# No deadline for the stop: how long 1,000 shards take to seal depends on the machine's load.
LIMITED = """
import resource, runpy, sys
from tfstream.daemon import server
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
server._STOP_SECONDS = 55
sys.argv = sys.argv[3:]
runpy.run_module("tfstream", run_name="__main__")
"""

# Two workers, and a pause before each shard is completed.
SLOW_TO_SEAL = """
import runpy, sys, time
from tfstream.store.write import context, shard_writer
context.WORKERS = 2
seconds, rotate = float(sys.argv[1]), shard_writer.ShardWriter.rotate
shard_writer.ShardWriter.rotate = lambda writer: (time.sleep(seconds), rotate(writer))
sys.argv = sys.argv[4:]
runpy.run_module("tfstream", run_name="__main__")
"""


def ask_all(sockets, requests):
    for socket, request in zip(sockets, requests, strict=True):
        socket.send(request)
    return [messages.parse_reply(socket.recv()) for socket in sockets]


def write_to_every_stream(daemon, producer, streams=STREAMS):
    """One sample each, from many connections at once."""
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(context.socket(zmq.DEALER)) for _ in range(PRODUCERS)]
        for socket in sockets:
            socket.linger = 0
            socket.rcvtimeo = 120_000
            socket.connect(daemon.ingest)
        hello = pb.Hello(producer=bytes([producer]) * 16, schema=SCHEMA)
        append = messages.request_head(pb.Request(fields=1, append=pb.Append(count=1))) + np.int64(producer).tobytes()
        for first in range(0, streams, PRODUCERS):
            hellos = [pb.Request(stream=f"s{first + n}", hello=hello) for n in range(PRODUCERS)]
            assert all(reply.HasField("welcome") for reply in ask_all(sockets, map(messages.request_head, hellos)))
            assert [reply.ack.durable for reply in ask_all(sockets, [append] * PRODUCERS)] == [1] * PRODUCERS


def wake_ups(process):
    """How often its threads have gone to sleep."""
    return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in process.threads())


def is_quiet(process):
    """Looks for longer than any period of polling. The ingest loop ticks each second while it has sessions."""
    before = wake_ups(process)
    time.sleep(2.5)
    return wake_ups(process) - before < 25


def files_under(process, root):
    found = []
    for fd in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(fd))
    return [path for path in found if path.startswith(str(root))]


@pytest.fixture
def locks_need_no_descriptor(tmp_path):
    if not lock._can_hold_by_mapping(tmp_path):
        pytest.skip("on this file system each stream's lock takes a descriptor")


def test_a_thousand_streams_cost_few_threads_no_descriptors_and_no_wake_ups(tmp_path, locks_need_no_descriptor):
    with Daemon(tmp_path, prefix=[sys.executable, "-c", LIMITED], retention={"max_age": "7 days"}) as daemon:
        for producer in (1, 2):  # the second time, each stream is recovered and has a sealed shard
            process = psutil.Process(daemon.process.pid)
            write_to_every_stream(daemon, producer)
            assert process.num_threads() < 64
            wait_until(lambda: not files_under(process, daemon.root), what="idle streams to close their files")  # noqa: B023
            wait_until(lambda: is_quiet(process), what="the daemon to rest")  # noqa: B023
            assert daemon.metric("tfstream_storage_errors_total") == 0
            assert len(list(daemon.root.glob("*/*.open"))) == STREAMS
            assert daemon.stop() == 0
            assert len(list(daemon.root.glob("*/*.tfrecord"))) == producer * STREAMS
            if producer == 1:
                daemon.start()
    assert all(tfstream.open(tmp_path / "root", f"s{n}").read()["n"].tolist() == [1, 2] for n in range(0, STREAMS, 37))


def test_commits_go_on_when_connections_leave_only_a_few_descriptors(daemon, locks_need_no_descriptor):
    process = psutil.Process(daemon.process.pid)
    with contextlib.ExitStack() as stack:
        producers = [stack.enter_context(tfstream.Producer(daemon.ingest, f"s{n}", timeout=120)) for n in range(100)]
        for n in range(2):
            for producer in producers:
                producer.send({"n": n})
            for producer in producers:
                producer.flush()
            wait_until(lambda: not files_under(process, daemon.root))
            if n == 0:
                used = set(map(int, os.listdir(f"/proc/{process.pid}/fd")))
                limit = sorted(set(range(max(used) + 10)) - used)[4]
                process.rlimit(psutil.RLIMIT_NOFILE, (limit, limit))
    assert "raise the limit on open files" in daemon.log()
    assert all(tfstream.open(daemon.root, f"s{n}").read()["n"].tolist() == [0, 1] for n in range(100))


@pytest.mark.parametrize(("seconds", "status"), [(0.1, 0), (600, 1)])
def test_a_stop_with_no_time_to_seal_fails_only_if_the_disk_hangs(tmp_path, seconds, status):
    with Daemon(tmp_path, prefix=[sys.executable, "-c", SLOW_TO_SEAL, str(seconds)]) as daemon:
        write_to_every_stream(daemon, 1, PRODUCERS)
        assert daemon.stop() == status
        assert "no time to seal" in daemon.log()
    assert all(len(tfstream.open(daemon.root, f"s{n}")) == 1 for n in range(PRODUCERS))


def test_an_idle_stream_stays_locked_without_a_descriptor_and_goes_on(daemon, locks_need_no_descriptor):
    process = psutil.Process(daemon.process.pid)
    with tfstream.Producer(daemon.ingest, "s") as producer:
        for n in range(2):
            producer.send({"n": n})
            producer.flush()
            wait_until(lambda: not files_under(process, daemon.root))
    with open(daemon.root / "s/lock") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # as every version of tfstream takes it
    with pytest.raises(tfstream.StorageError, match="in use by the daemon"):
        tfstream.Producer(daemon.root, "s").send({"n": 9})
    assert daemon.stop() == 0
    assert tfstream_command("verify", daemon.root).returncode == 0
    daemon.start()
    daemon.kill()
    with tfstream.Producer(daemon.root, "s") as producer:
        producer.send({"n": 2})
    assert tfstream.open(daemon.root, "s").read()["n"].tolist() == [0, 1, 2]
