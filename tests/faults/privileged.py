"""Faults that need root: power cuts, a full disk, failing syncs and a partition.

Each scenario first moves into namespaces of its own. Its mounts, loop devices and links go with its last process.
"""

import ctypes
import errno
import os
import random
import signal
import subprocess
import time
from unittest import mock

import numpy as np
import pytest

import tfstream
from tests.faults.loads import Loads
from tests.faults.processes import CONTEXT, LIBC, finish, fork, freeze, kill, thaw
from tests.faults.workload import (
    STREAM,
    Daemon,
    Judges,
    Operator,
    Producers,
    annotated,
    audit,
    counts_of,
    quiet,
    sample,
    stored,
    trainer,
    watched,
)
from tests.support import free_port, wait_until
from tfstream.cli import main
from tfstream.store.format.layout import StreamFolder
from tfstream.store.fs.disk import Disk
from tfstream.store.write.recovery import recover

_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000
_NEAR, _FAR = "192.0.2.1", "192.0.2.2"  # reserved for examples, and here only inside the two namespaces


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stderr}"


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _tmpfs(path, mib):
    _checked(LIBC.unshare(_NEW_MOUNTS))
    _run("mount", "--make-rprivate", "/")
    path.mkdir()
    _run("mount", "-t", "tmpfs", "-o", f"size={mib}m", "tmpfs", path)
    return path


def _fill(path):
    with open(path, "ab", buffering=0) as file:
        for size in (1 << 20, 1 << 12):
            with pytest.raises(OSError, match="No space left"):
                while True:
                    file.write(bytes(size))


class Image:
    """An ext4 file system in a file. The file has what has reached the device, and nothing of the page cache."""

    def __init__(self, folder, mib):
        self.backing, self.path = _tmpfs(folder / "backing", 2 * mib + 8), folder / "mounted"
        self.file = self.backing / "image"
        self.path.mkdir()
        _run("truncate", "-s", f"{mib}M", self.file)
        _run("mkfs.ext4", "-q", "-b", 4096, "-E", "lazy_itable_init=0,lazy_journal_init=0", self.file)
        self._mount()

    def _mount(self):
        # A long commit interval keeps the kernel from writing on its own while the image is copied.
        _run("mount", "-o", "loop,commit=600,errors=continue", self.file, self.path)

    def cut_power(self, *processes):
        for process in processes:
            freeze(process)
        copy = self.backing / "copy"
        _run("cp", "--sparse=always", self.file, copy)
        kill(*processes)
        _run("umount", self.path)
        copy.replace(self.file)
        self._mount()

    def break_writes(self):
        """Makes the device fail each write to a block that is not in use, as a thin volume does when it runs out."""
        _run("fallocate", "-l", self.file.stat().st_size, self.file)
        _run("fstrim", self.path)
        _fill(self.backing / "filler")

    def mend(self):
        (self.backing / "filler").unlink()

    def is_read_only(self):
        """ext4 takes no more writes until it is mounted again, if one of its own has failed."""
        try:
            os.utime(self.path)
        except OSError as error:
            return error.errno == errno.EROFS
        return False


def _survivors(daemon, confirmed, witnesses, sync_failed=False):
    """Looks at the root before any producer can send its samples again.

    A commit whose journal's sync has failed may have been seen at the root, and only recovery brings it back.
    """
    rows = stored(daemon.root)
    counts = counts_of(rows)
    assert all(counts.get(index, 0) >= count for index, count in confirmed.items()), "confirmed samples were lost"
    if sync_failed:
        recover(StreamFolder(daemon.root, STREAM), Disk())
        rows = stored(daemon.root)
    for witness in witnesses:
        witness.agrees_with(rows)


def _cut_power(image, daemon, producers, witnesses, judges, loads=None, *, sync_failed=False):
    """The host also has the second reader, and any second judge."""
    image.cut_power(witnesses[1].process, *judges.processes[1:], daemon.process)
    _survivors(daemon, producers.confirmed, witnesses, sync_failed)
    counts = counts_of(annotated(daemon.root))
    assert all(counts.get(index, 0) >= count for index, count in judges.confirmed.items()), "annotations were lost"
    if loads is not None:
        loads.check()
    daemon.start(wait=False)
    witnesses[1].start()
    if judges.processes[1:]:
        judges.restart(1)


def _cut_power_often(folder, rounds, before=lambda: None, *, loaded=True):
    rng, image = random.Random(3), Image(folder, 192 if rounds > 10 else 64)
    daemon = Daemon(folder / "daemon", root=str(image.path / "root"), before=before).start()
    producers, witnesses = Producers(daemon.ingest, pace=0.02), [*watched(daemon), trainer(daemon)]
    judges = Judges(daemon.reader, daemon.root)
    operator, loads = Operator(daemon), Loads(daemon) if loaded else None
    producers.advance(each=True)
    for turn in range(rounds):
        producers.advance()
        judges.advance()
        if turn % 3 == 0:
            operator.advance()
        if loads is not None:
            loads.advance()
        if rng.random() < 0.3:
            daemon.kill()
            daemon.start(wait=False)
        time.sleep(rng.uniform(0, 0.1))
        _cut_power(image, daemon, producers, witnesses, judges, loads)
    counts = {"power cuts": rounds, "streams removed": operator.stop()}
    return {**counts, **audit(daemon, producers, witnesses, judges, loads)}


def power(folder, long):
    """Power cuts of the daemon's host, which also has a reader and a judge of its root. Some follow a kill."""
    return _cut_power_often(folder, 100 if long else 2)


def unsynced(folder, long):
    """The same power cuts must catch a daemon that does not sync."""

    def sync_nothing():
        Disk.sync = lambda self, fd: None

    def attempt():
        with pytest.raises((tfstream.CorruptionError, AssertionError)) as caught:
            _cut_power_often(folder, 10, sync_nothing, loaded=False)
        assert caught.type is not AssertionError or caught.match("lost|taken back")
        found.value = str(caught.value).replace(str(folder), "").encode()[:200]
        os._exit(0)  # with its producers, which would wait for their daemon

    found = CONTEXT.RawArray("c", 256)
    fork(attempt).join()
    assert found.value, "nothing was caught"
    return {"caught": found.value.decode()}


def full(folder, long):
    """The disk fills up with no warning, and later has room. Every other time the daemon is also killed while full."""
    rounds, disk = 20 if long else 2, _tmpfs(folder / "disk", 64)
    daemon = Daemon(folder / "daemon", root=str(disk / "root"), min_free=0, shard={"max_bytes": "16KiB"}).start()
    producers, witnesses, judges = Producers(daemon.ingest), watched(daemon), Judges(daemon.reader)
    for turn in range(rounds):
        producers.advance(each=True)
        _await_complaint(daemon, lambda: _fill(disk / "filler"))
        if turn % 2:
            daemon.kill()
            daemon.start()
        for witness in witnesses:
            witness.reach(sum(producers.confirmed.values()))  # reading goes on
        (disk / "filler").unlink()
    producers.advance(each=True)
    return {"times full": rounds, **audit(daemon, producers, witnesses, judges)}


def floor(folder, long):
    """Another program takes the disk below `min_free`. A producer is told why it waits, and later goes on by itself."""
    disk = _tmpfs(folder / "disk", 16)
    daemon = Daemon(folder / "daemon", root=str(disk / "root"), min_free="8MiB").start()
    rounds = 10 if long else 1
    quiet()
    with tfstream.Producer(daemon.ingest, STREAM) as producer:
        for number in range(0, 2 * rounds, 2):
            producer.send(sample(0, number))
            producer.flush(120)
            (disk / "filler").write_bytes(bytes(12 << 20))
            wait_until(lambda: not daemon.metric("tfstream_stream_writable"), what="the daemon to notice")
            producer.send(sample(0, number + 1))
            wait_until(lambda: "min_free is 8 MiB" in _why_waiting(producer), what="the producer to be told")
            assert len(stored(daemon.root)) == number + 1
            (disk / "filler").unlink()
    assert counts_of(stored(daemon.root)) == {0: 2 * rounds}
    daemon.kill()
    return {"times below": rounds}


def freed(folder, long):
    """On a full disk, `trim` and then `rm` give back the room of shards that a stopped replay has mapped."""
    disk = _tmpfs(folder / "disk", 24)
    daemon = Daemon(folder / "daemon", root=str(disk / "root"), shard={"max_bytes": "1MiB"}).start()
    mapped = CONTEXT.RawValue("b")

    def produce():
        with tfstream.Producer(daemon.ingest, STREAM, timeout=60) as producer:
            producer.send_batch({"x": np.ones((4096, 4096), np.uint8)})

    def draw():
        replay = tfstream.Replay(daemon.root, STREAM, batch_size=1024, seed=0)
        replay.sample()
        mapped.value = True
        wait_until(lambda: not mapped.value, 240, "the stream to be removed")
        with pytest.raises(tfstream.StorageError, match="was removed"):
            replay.sample()

    finish(fork(produce))
    replay = fork(draw)
    wait_until(lambda: mapped.value, 120, "a draw")
    freeze(replay)
    for command in (["trim", "--before", "2048"], ["rm"]):
        _fill(disk / "filler")
        finish(fork(main, [*command, daemon.ingest, STREAM, "--yes"]))
        assert Disk().free(disk) > 7 << 20, f"{command[0]} has freed too little"
    mapped.value = False
    thaw(replay)
    finish(replay)
    daemon.kill()
    return {"MiB freed": 16}


def pinned(folder, long):
    """A replay that has mapped every shard is stopped. Ten times the disk's spare room must still pass through it."""
    disk = _tmpfs(folder / "disk", 24)
    settings = {"min_free": "6MiB", "shard": {"max_bytes": "1MiB"}, "retention": {"max_bytes": "12MiB"}}
    daemon = Daemon(folder / "daemon", root=str(disk / "root"), **settings).start()
    draws, mib = CONTEXT.RawValue("q"), 600 if long else 60

    def produce(count):
        quiet()
        with tfstream.Producer(daemon.ingest, STREAM, timeout=60) as producer:
            for _ in range(count):
                producer.send_batch({"x": np.ones((256, 4096), np.uint8)})
                producer.flush()

    def draw():
        quiet()
        for batch in tfstream.Replay(daemon.root, STREAM, batch_size=64):
            assert batch["x"].all()
            draws.value += 1

    finish(fork(produce, 16))
    replay = fork(draw)
    wait_until(lambda: draws.value > 5)
    freeze(replay)
    finish(fork(produce, mib))
    goal = draws.value + 5
    thaw(replay)
    wait_until(lambda: draws.value > goal or not replay.is_alive())
    assert replay.is_alive(), "the replay died"
    kill(replay, daemon.process)
    return {"MiB": mib}


def _why_waiting(producer):
    with pytest.raises(tfstream.Timeout) as raised:
        producer.flush(0.2)
    return str(raised.value)


def sync(folder, long):
    """The device fails writes, so syncs fail while their pages stay in the cache. It heals; then the power is cut."""
    rounds, image = 20 if long else 1, Image(folder, 48)
    # Writes fail only past the blocks that ext4 has reserved for a file, and it reserves more for a larger one.
    daemon = Daemon(folder / "daemon", root=str(image.path / "root"), shard={"max_bytes": "512KiB"}).start()
    producers, witnesses = Producers(daemon.ingest, pace=0.02), watched(daemon)
    judges = Judges(daemon.reader)
    read_only = 0
    for _ in range(rounds):
        producers.advance(each=True)
        judges.advance()
        _await_complaint(daemon, image.break_writes, once=True)
        image.mend()
        producers.advance(each=True, unless=image.is_read_only)
        read_only += (stuck := image.is_read_only())
        _cut_power(image, daemon, producers, witnesses, judges, sync_failed=stuck)
    assert read_only <= rounds // 2 or not long, "the device hardly ever healed"
    return {"times failing": rounds, "of which read-only": read_only, **audit(daemon, producers, witnesses, judges)}


def seen(folder, long):
    """The device fails a journal's sync. A root reader sees that commit, and the power is cut before recovery."""
    rounds, image = 10 if long else 1, Image(folder, 112)
    root, failed = image.path / "root", CONTEXT.RawValue("b")

    class Failing(Disk):
        """Breaks the device between the sync of the records and their entry, and stops its process at the failure."""

        def write(self, fd, position, buffers):
            if os.readlink(f"/proc/self/fd/{fd}").endswith(".journal"):
                image.break_writes()
            super().write(fd, position, buffers)

        def sync(self, fd):
            try:
                super().sync(fd)
            except OSError:
                failed.value = True
                signal.pause()

    def produce(episode):
        quiet()
        with mock.patch("tfstream.store.write.registry.Disk", Failing), tfstream.Producer(root, STREAM) as producer:
            producer.send_batch(steps(episode))

    def steps(episode):  # so many that their entry needs blocks that ext4 has not reserved
        return {"episode_id": [episode] * 10_000, "step": range(10_000)}

    def episodes():
        with tfstream.open(root, STREAM) as stream:
            return stream.read()["episode_id"].tolist()

    for episode in range(0, 2 * rounds, 2):
        failed.value = False
        writer = fork(produce, episode)
        wait_until(lambda: failed.value, what="the sync to fail")
        before = episodes()
        assert episode in before
        image.mend()
        image.cut_power(writer)
        with tfstream.Producer(root, STREAM) as producer:
            producer.send_batch(steps(episode + 1))
        assert episodes() == before + [episode + 1] * 10_000, "a reader has seen samples that were taken back"
    return {"failed syncs": rounds}


def _await_complaint(daemon, harm, once=False):
    def complaints():
        return daemon.log().count("producers are waiting for the disk")

    def harmed():
        if not once:
            harm()
        return complaints() > before

    before = complaints()
    harm()
    wait_until(harmed, 120, "a write to fail")


def partition(folder, long):
    """Packets between the clients' network namespace and the daemon's vanish. Once it is killed meanwhile."""
    pauses = (1, 3, 15, 70) if long else (1,)
    _checked(LIBC.unshare(_NEW_NETWORK))
    _run("ip", "link", "set", "lo", "up")
    apart = CONTEXT.Event()

    def hold_namespace():
        _checked(LIBC.unshare(_NEW_NETWORK))
        apart.set()
        signal.pause()

    def far(*command):
        _run("nsenter", f"--net={namespace}", "ip", *command)

    holder = fork(hold_namespace)
    assert apart.wait(60)
    namespace = f"/proc/{holder.pid}/ns/net"
    _run("ip", "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", holder.pid)
    _run("ip", "address", "add", f"{_NEAR}/24", "dev", "near")
    _run("ip", "link", "set", "near", "up")
    far("address", "add", f"{_FAR}/24", "dev", "far")
    far("link", "set", "far", "up")
    daemon = Daemon(
        folder / "daemon",
        before=lambda: _checked(LIBC.setns(os.open(namespace, os.O_RDONLY), _NEW_NETWORK)),
        ingest=f"tcp://{_FAR}:{free_port()}",
        reader=f"tcp://{_FAR}:{free_port()}",
        metrics=f"{_FAR}:{free_port()}",
        auth={"allow_unauthenticated_network": True},
    ).start()
    producers, witnesses, judges = Producers(daemon.ingest), watched(daemon), Judges(daemon.reader)
    # First the samples arrive and only their acknowledgements are lost; then nothing gets through either way.
    for pause, restart in [(pause, restart) for pause in pauses for restart in (False, True)]:
        producers.advance(each=True)
        far("route", "add", "blackhole", _NEAR)
        if restart:
            _run("ip", "route", "add", "blackhole", _FAR)
            daemon.kill()
            daemon.start(wait=False)
        time.sleep(pause)
        wait_until(lambda: producers.confirmed != producers.sent, what="samples to be held up")
        far("route", "delete", "blackhole", _NEAR)
        if restart:
            _run("ip", "route", "delete", "blackhole", _FAR)
    counts = audit(daemon, producers, witnesses, judges)
    kill(holder)
    return {"partitions": 2 * len(pauses), "seconds": pauses, **counts}
