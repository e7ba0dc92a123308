"""What the writer of a stream survives, case by case. The protocol runs here with no socket."""

import contextlib
import errno
import fcntl
import os
import shutil
import threading
import time
import weakref

import numpy as np
import pytest

from tests.faults.bench import SCHEMA, values, write_shards
from tests.faults.simdisk import UnsyncedDisk
from tests.support import wait_until
from tfstream import Field, RefusedError, StorageError, limits
from tfstream.schema.packer import Packer
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import INDEX, JOURNAL, OPEN, SEALED, StreamFolder
from tfstream.store.fs import lock
from tfstream.store.fs.disk import Disk
from tfstream.store.policy import Policy
from tfstream.store.read.root_source import RootSource
from tfstream.store.write import sequencer
from tfstream.store.write.commit_log import Log
from tfstream.store.write.context import WriteContext
from tfstream.store.write.housekeeping import retention
from tfstream.store.write.sequencer import Seat, Sequencer
from tfstream.store.write.shard_writer import Piece, ShardWriter
from tfstream.tfrecord.codec import framing
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb


class Failing(UnsyncedDisk):
    """Creating a file with this in its name fails."""

    def __init__(self, part, code):
        self.part, self._code = part, code

    def open(self, path, *, fresh=False):
        if fresh and self.part and self.part in path.name:
            raise OSError(self._code, os.strerror(self._code))
        return super().open(path, fresh=fresh)


def test_a_hello_just_after_recovery_finds_the_stream(tmp_path):
    write_shards(tmp_path, 1)
    states = []

    class Watched(Log):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == "_phase" and self.opened:
                states.append(self.state)

    log = Watched(StreamFolder(tmp_path, "s"), Policy(), WriteContext(tmp_path, UnsyncedDisk()), lambda log: None)
    log.start()
    log.close()
    assert log.join(60) and states[0].end == 1


@pytest.mark.parametrize("removal", [shutil.rmtree, lambda path: path.rename(path.with_name("moved"))])
def test_nothing_is_confirmed_into_a_folder_that_was_removed(bench, tmp_path, removal):
    running = bench()
    old = running.producer()
    running.send(old, 1)
    removal(tmp_path / "s")
    with pytest.raises(StorageError, match="emptied"):
        running.send(old, 2)
    assert old.confirmed == 1


def test_a_new_producer_starts_a_removed_stream_afresh(bench, tmp_path):
    running = bench()
    running.send(running.producer(), 1)
    shutil.rmtree(tmp_path / "s")
    running.send(running.producer(), 2)
    assert values(tmp_path) == [2]


def test_retention_runs_although_the_disk_is_too_full_to_recover(bench, tmp_path):
    folder = write_shards(tmp_path, 3)
    folder.file(2, SEALED).rename(folder.file(2, OPEN))
    folder.file(3, JOURNAL).unlink()
    disk = Failing(JOURNAL, errno.ENOSPC)
    running = bench(disk=disk, keep_age=0.001)
    log = running.logs.open("s", create=False)
    wait_until(lambda: log.housekeeper.first == 2)
    assert "No space left" in wait_until(lambda: log.failure)
    disk.part = ""
    wait_until(lambda: log.state and log.state.end == 3)


def test_producers_are_told_when_they_wait_for_sealing(bench, tmp_path):
    disk = Failing(INDEX, errno.EIO)
    running = bench(disk=disk, shard_bytes=1)
    outbox = running.producer()
    running.send(outbox, *range(70))
    running.until(outbox, lambda: "to be sealed: [Errno 5]" in running.logs.get("s").pause())
    disk.part = ""
    running.send(outbox, 70)
    assert values(tmp_path) == list(range(71))


def test_retention_counts_sealed_shards_that_follow_an_unsealed_one(bench, tmp_path):
    folder = write_shards(tmp_path, 4)
    folder.file(1, SEALED).rename(folder.file(1, OPEN))
    log = bench(keep_age=0.001).logs.open("s", create=False)
    wait_until(lambda: log.housekeeper.first == log.housekeeper.sealed_end == 4)
    assert [path.name for path in folder.path.glob("0*")] == [folder.file(4, JOURNAL).name]


def test_a_reader_keeps_nothing_of_a_shard_that_was_deleted(tmp_path):
    folder, view = write_shards(tmp_path, 3), RootSource(tmp_path, "s")
    view.refresh()
    deleted, kept = (weakref.ref(view._journals.map_of(first)) for first in (0, 1))
    retention.delete(folder, 0, UnsyncedDisk())
    assert view.refresh().first == 1
    assert deleted() is None and kept() is not None
    view.close()


def test_recovery_moves_the_journal_off_blocks_whose_sync_may_have_failed(tmp_path):
    folder, disk = StreamFolder(tmp_path, "s"), UnsyncedDisk()
    disk.make_folder(folder.path)
    writer = ShardWriter(folder, disk, lambda first: None)
    writer.set_schema(SCHEMA)
    writer.append([Piece(framing.frame_all([b""]), [((bytes(16), False), 0, 1)])], 1000)
    writer.close()
    path = folder.file(0, JOURNAL)
    with open(path, "rb") as old:
        ShardWriter(folder, disk, lambda first: None).close()
        assert path.read_bytes() == old.read() and path.stat().st_ino != os.fstat(old.fileno()).st_ino


def test_a_shard_grows_old_although_the_clock_was_set_back(bench, tmp_path):
    folder, disk = StreamFolder(tmp_path, "s"), UnsyncedDisk()
    disk.make_folder(folder.path)
    writer = ShardWriter(folder, disk, lambda first: None, clock=lambda: time.time_ns() + 10**17)
    writer.set_schema(SCHEMA)
    writer.append([Piece(framing.frame_all([b""]), [((bytes(16), False), 0, 1)])], 1000)
    writer.close()
    bench(shard_age=0.05).logs.open("s", create=False)
    wait_until(folder.file(0, SEALED).exists)


def test_a_look_at_the_lock_does_not_keep_a_writer_out(tmp_path, monkeypatch):
    with open(tmp_path / "lock", "w") as looking:
        fcntl.flock(looking, fcntl.LOCK_SH)
        sleep, this = time.sleep, threading.current_thread()
        monkeypatch.setattr(
            time, "sleep", lambda s: looking.close() if threading.current_thread() is this else sleep(s)
        )
        lock.Lock(tmp_path / "lock", "it", "").release()


def test_a_large_default_does_not_blow_up_an_old_producers_message():
    grown = Schema.of({"x": Field("int64"), "image": Field("uint8", (224, 224, 3), default=0)})
    taking = Sequencer(grown)
    seat = Seat((bytes(16), False), 0, 0, taking)
    assert not taking.offer(seat, 0, 2000, 1, Packer(SCHEMA).rows({"x": np.arange(2000)}).data)
    assert seat.expected > 0 and taking.waiting_bytes < 40 * limits.MIB


def test_a_message_that_is_taken_in_parts_is_stored_once(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(sequencer, "_GROWTH_BYTES", 100)
    running = bench()
    running.send(running.producer(), *range(20))
    assert values(tmp_path) == list(range(20)) and running.intake.refusals["gap"] > 1


def test_a_forgotten_producer_is_refused_only_if_it_has_unconfirmed_samples(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_PRODUCERS", 2)
    running = bench()
    settled, unsure = running.producer(), running.producer()
    running.send(settled, 0)
    unsure.add([np.int64(1).tobytes()], 1, 1)
    running.deaf = True
    running.until(unsure, lambda: running.logs.get("s").state.end == 2)
    running.deaf = False
    for value in (2, 3, 4):
        running.send(running.producer(), value)
    assert running.logs.close(60)
    running = bench()
    running.now = 1e6
    running.send(settled, 5)
    with pytest.raises(RefusedError, match="cannot tell"):
        running.until(unsure, lambda: not unsure.bytes)
    assert values(tmp_path) == list(range(6))


@pytest.mark.parametrize("forwarder", [False, True])
def test_producers_and_forwarders_do_not_push_each_other_out(bench, tmp_path, monkeypatch, forwarder):
    monkeypatch.setattr(limits, "REMEMBERED_PRODUCERS", 2)
    running = bench()
    unsure = running.producer(forwarder=forwarder)
    unsure.add([np.int64(0).tobytes()], 1, 1)
    running.deaf = True
    running.until(unsure, lambda: running.logs.get("s").state.end == 1)
    running.deaf = False
    for value in (1, 2, 3):
        running.send(running.producer(forwarder=not forwarder), value)
    assert running.logs.close(60)
    running = bench()
    running.now = 1e6
    running.send(unsure, 4)
    assert values(tmp_path) == list(range(5))


def test_producers_that_have_left_take_no_share_of_the_credit(bench):
    running = bench()
    staying = running.producer()
    running.send(staying, 0)
    alone = running.replies[-1].ack.window
    for value in range(5):
        passing = running.producer()
        running.send(passing, value)
        running.intake.handle(str(id(passing)).encode(), passing.bye())
    running.send(staying, 0)
    assert running.replies[-1].ack.window == alone


def test_the_producer_past_the_limit_is_refused(bench):
    running = bench()
    running.producer()
    for number in range(limits.PRODUCERS):
        peer = number.to_bytes(16, "big")
        running.intake.handle(peer, messages.request_head(pb.Request(stream="s", hello=pb.Hello(producer=peer))))
    assert running.replies[-2].HasField("welcome") and str(limits.PRODUCERS) in running.replies[-1].refusal.message


def test_the_stream_past_the_limit_is_refused(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "STREAMS", 2)
    running = bench()
    running.producer("a"), running.producer("b")
    with pytest.raises(RefusedError, match="2 streams, the limit"):
        running.producer("c")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_a_stream_that_gets_no_thread_is_refused_and_tried_again(bench, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    running = bench()
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="limit on threads"):
        patch.setattr(threading.Thread, "start", refuse)
        running.producer()
    running.send(running.producer(), 1)


@pytest.mark.parametrize(("code", "raises"), [(errno.ENOTSUP, False), (errno.EIO, True)])
def test_a_full_sync_is_asked_for_where_there_is_one_and_its_failure_counts(tmp_path, monkeypatch, code, raises):
    asked = []

    def fail(fd, command):
        asked.append(command)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", fail)
    with pytest.raises(OSError) if raises else contextlib.nullcontext():
        Disk().replace(tmp_path / "file", [b"data"])
    assert asked == [51] and (tmp_path / "file").exists() != raises
