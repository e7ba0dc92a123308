"""A stream that hangs or fails holds up no other, and a log and a peer go through their phases. No socket is used."""

import errno
import os
import shutil
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tfstream
from tests.faults.bench import SCHEMA, values, write_shards
from tests.faults.simdisk import UnsyncedDisk
from tests.support import wait_until
from tfstream import StorageError
from tfstream.schema import json_form
from tfstream.store.format.layout import JOURNAL, OPEN, SEALED, StreamFolder
from tfstream.store.fs import lock
from tfstream.store.write import commit_log, committer
from tfstream.store.write.log_phases import LogPhase
from tfstream.store.write.sequencer import Sequencer
from tfstream.wire import flow_control, messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_server import PeerPhase

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds a descriptor's file through /proc")


class Troubled(UnsyncedDisk):
    """While `healthy` is clear, syncs in the streams named bad* hang, or fail with `code`."""

    def __init__(self, code=None, suffix=""):
        self.healthy = threading.Event()
        self.healthy.set()
        self.hit = set()
        self._code = code
        self._suffix = suffix

    def sync(self, fd):
        path = Path(os.readlink(f"/proc/self/fd/{fd}"))
        if path.parent.name.startswith("bad") and self._suffix in path.name and not self.healthy.is_set():
            self.hit.add(path.parent.name)
            if self._code:
                raise OSError(self._code, os.strerror(self._code))
            self.healthy.wait(120)


def add(outbox, *numbers):
    outbox.add([np.array(numbers, "<i8").tobytes()], len(numbers), 1)


def request(**fields):
    return messages.request_head(pb.Request(**fields))


@pytest.mark.parametrize(("code", "suffix"), [(None, ""), (None, ".tfindex"), (errno.EIO, ""), (errno.ENOSPC, "")])
def test_streams_whose_syncs_hang_or_fail_hold_up_no_commit_and_no_seal(bench, tmp_path, code, suffix):
    disk = Troubled(code, suffix)
    running = bench(disk=disk, shard_bytes=1)
    bad = [running.producer(f"bad{n}") for n in range(30)]
    disk.healthy.clear()
    for outbox in bad:
        add(outbox, 1, 2)
        running.until(outbox, lambda: outbox.stream in disk.hit)  # noqa: B023
    running.send(running.producer(), 1, 2)
    wait_until(StreamFolder(tmp_path, "s").file(0, SEALED).exists)
    disk.healthy.set()
    for outbox in bad:
        running.send(outbox, 3)
        assert tfstream.open(tmp_path, outbox.stream).read()["x"].tolist() == [1, 2, 3]


def test_a_hung_stream_that_fills_the_buffer_leaves_room_for_the_others(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(flow_control, "_BUFFER_BYTES", 2000)
    disk = Troubled()
    running = bench(disk=disk)
    bad = running.producer("bad")
    disk.healthy.clear()
    for number in range(200):
        add(bad, number)
    running.until(bad, lambda: running.intake.refusals["overloaded"])
    full = running.intake.flow.buffered_bytes
    running.send(running.producer(), *range(20))
    assert running.intake.flow.buffered_bytes == full < 2100
    disk.healthy.set()
    running.send(bad, 200)
    assert running.intake.flow.buffered_bytes == 0


def test_a_hung_stream_is_no_backlog_for_which_readers_are_throttled(bench, monkeypatch):
    disk = Troubled()
    running = bench(disk=disk)
    bad = running.producer("bad")
    disk.healthy.clear()
    add(bad, 1, 2)
    running.until(bad, lambda: disk.hit)
    running.intake.tick()
    assert running.intake.flow.backlog_bytes == running.intake.flow.buffered_bytes > 0
    monkeypatch.setattr(flow_control, "_HUNG_SECONDS", 0)
    running.intake.tick()
    assert running.intake.flow.backlog_bytes == 0 < running.intake.flow.buffered_bytes
    disk.healthy.set()


def test_an_exception_in_one_streams_encoder_fails_only_that_stream(bench, tmp_path, monkeypatch):
    running = bench()
    bad, good = running.producer("bad"), running.producer()
    running.send(bad, 0)
    encode = Sequencer._encode

    def encode_or_fail(sequencer, block):
        if sequencer is running.logs.get("bad")._sequencer:
            raise ValueError("no such pixel")
        return encode(sequencer, block)

    with monkeypatch.context() as patch:
        patch.setattr(Sequencer, "_encode", encode_or_fail)
        add(bad, 1)
        running.until(bad, lambda: "no such pixel" in bad.pause)
        running.send(good, 7)
    running.send(bad, 2)
    assert tfstream.open(tmp_path, "bad").read()["x"].tolist() == [0, 1, 2]
    assert values(tmp_path) == [7] and running.logs.get("s").errors == 0 < running.logs.get("bad").errors


def test_an_encoder_that_cannot_be_made_refuses_only_its_producer(bench, tmp_path, monkeypatch):
    running = bench()
    good = running.producer()
    monkeypatch.setattr("tfstream.store.write.sequencer.Encoder", lambda schema: 1 / 0)
    with pytest.raises(StorageError, match="ZeroDivisionError"):
        running.producer("bad")
    running.send(good, 7)
    assert values(tmp_path) == [7]


def test_a_hello_that_finds_no_free_descriptor_is_told_to_try_again(bench, tmp_path, monkeypatch):
    def exhausted(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    running = bench()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", exhausted)
        running.intake.handle(b"peer", request(stream="s", hello=pb.Hello(producer=bytes(16))))
    assert running.replies[-1].refusal.kind == pb.Refusal.RETRY


def test_a_log_that_gives_up_while_its_sealing_hangs_does_not_block_the_ingest_thread(bench, tmp_path):
    disk = Troubled(suffix=".tfindex")
    running = bench(disk=disk, shard_bytes=1)
    bad = running.producer("bad")
    disk.healthy.clear()
    running.send(bad, 1, 2)
    wait_until(lambda: disk.hit)
    shutil.rmtree(tmp_path / "bad")
    add(bad, 3)
    running.until(bad, lambda: running.logs.get("bad")._phase is LogPhase.RELEASING)
    running.intake.handle(b"new", request(stream="bad", hello=pb.Hello(producer=bytes(16))))
    running.send(running.producer(), 1)
    assert running.intake.phase(b"new") is PeerPhase.ASKING
    disk.healthy.set()


def test_an_idle_writer_does_not_write_into_files_that_were_restored_under_it(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(committer, "_IDLE_SECONDS", 0)
    running = bench()
    outbox = running.producer()
    running.send(outbox, 1)
    folder = StreamFolder(tmp_path, "s")
    backup = {path: path.read_bytes() for path in (folder.file(0, JOURNAL), folder.file(0, OPEN))}
    running.send(outbox, 2)
    wait_until(lambda: running.logs.get("s").busy_since is None)
    for path, content in backup.items():
        path.write_bytes(content)  # keeps the inode numbers, as a file system may after a deletion
    with pytest.raises(StorageError, match="restored"):
        running.send(outbox, 3)
    assert values(tmp_path) == [1]


def test_a_journal_that_was_only_touched_is_still_the_writers(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(committer, "_IDLE_SECONDS", 0)
    running = bench()
    outbox = running.producer()
    log = running.logs.get("s")
    for number in range(3):
        wait_until(lambda: log.busy_since is None)
        os.utime(StreamFolder(tmp_path, "s").file(0, JOURNAL), (number, number))
        running.send(outbox, number)
    assert running.logs.get("s") is log and log.errors == 0
    assert values(tmp_path) == [0, 1, 2]


def test_retention_leaves_alone_a_stream_that_has_replaced_its_own(bench, tmp_path):
    folder = write_shards(tmp_path, 3)
    running = bench()
    running.producer()
    log = running.logs.get("s")
    wait_until(lambda: log.housekeeper.sealed_end == 3)
    shutil.rmtree(folder.path)
    write_shards(tmp_path, 5)
    log.set_policy(replace(log.policy, keep_bytes=1))
    wait_until(lambda: log.error or log.housekeeper.deleted)
    assert values(tmp_path) == [0, 1, 2, 3, 4] and log.state is None


def test_retention_deletes_when_the_open_shard_grows_past_the_bound(bench, tmp_path):
    folder = write_shards(tmp_path, 2)
    running = bench(keep_bytes=sum(path.stat().st_size for path in folder.path.glob("0*")) + 300)
    outbox = running.producer()
    housekeeper = running.logs.get("s").housekeeper
    wait_until(lambda: housekeeper.sealed_end == 2)
    assert housekeeper.first == 0
    running.send(outbox, *range(10))
    wait_until(lambda: housekeeper.first)
    assert housekeeper.sealed == 0


def test_a_daemons_lock_keeps_its_descriptor_where_a_mapping_would_not_hold_it(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_mapping_keeps_lock", {})
    monkeypatch.setattr(lock, "_map", lambda fd: 0)  # as if the mapping were of another file
    held = lock.Lock(tmp_path / "lock", "it", "", "tcp://here")
    assert lock.holder_of(tmp_path / "lock")["ingest"] == "tcp://here"
    held.release()
    assert lock.holder_of(tmp_path / "lock") == {} and os.listdir(tmp_path) == ["lock"]


def test_the_phases_of_a_log(bench, monkeypatch):
    phases = []
    move = commit_log.Log._move
    monkeypatch.setattr(commit_log.Log, "_move", lambda log, event: (move(log, event), phases.append(log._phase.name)))
    running = bench()
    running.send(running.producer(), 1)
    log = running.logs.get("s")
    log.abandon(ValueError())
    wait_until(lambda: log.writable)
    wait_until(log.finish)
    assert running.logs.close(60)
    assert phases == ["WRITING", "RECOVERING", "WRITING", "FINISHING", "RELEASING", "CLOSED"]


def test_the_phases_of_a_peer(bench):
    running = bench()
    intake = running.intake
    other = running.producer("other")  # its turns deliver the logs' news

    def after(**fields):
        intake.handle(b"peer", request(stream="s", **fields))
        at_once = intake.phase(b"peer")
        running.until(other, lambda: "ASKING" not in intake.phase(b"peer").name)
        return at_once.name, intake.phase(b"peer").name

    assert after(ping=pb.Ping()) == ("UNKNOWN", "UNKNOWN")
    assert after(hello=pb.Hello(producer=bytes(16))) == ("UNKNOWN", "UNKNOWN")
    assert after(hello=pb.Hello(producer=bytes(16), schema=json_form.dumps(SCHEMA))) == ("ASKING", "IN_SESSION")
    assert after(finish=pb.Empty()) == ("ASKING_IN_SESSION", "IN_SESSION")
    assert after(bye=pb.Ping()) == ("UNKNOWN", "UNKNOWN")
    assert not intake._questions_by_log and intake.producers["s"] == 0
