"""Retention deletes shards just before each system call of a read, in turn. The read is right, or says what is gone.

Files that the reader has open are emptied at once. On NFS they are stale instead.
"""

import errno
import itertools
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.store.archive.streams import EPISODE, send, upload
from tfstream import CorruptionError, ExpiredError
from tfstream.objects.bucket import Bucket
from tfstream.store.archive.archive_source import ArchiveSource
from tfstream.store.archive.tiered_source import TieredSource
from tfstream.store.format import shard_files
from tfstream.store.format.layout import JOURNAL, StreamFolder
from tfstream.store.fs.disk import Disk
from tfstream.store.read.root_source import RootSource
from tfstream.store.write.housekeeping import retention

FIRSTS, END = (0, 20, 40, 60), 80
MOST = 1 << 20


class Stored:
    """Four shards, all archived. `moments[n]` lies just before the commit of offset n."""

    def __init__(self, folder):
        self.root, self.moments = folder / "root", {}
        for first in FIRSTS:
            self.moments[first] = time.time_ns()
            send(self.root, first, first + 20)
        self.url = upload(self.root, f"file://{folder}/archive")
        self.view = RootSource(self.root, "s")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return Stored(tmp_path_factory.mktemp("stored"))


def interrupted(work, call, interruption):
    """Runs `interruption` before the system call with this number. Returns the outcome, and whether it got that far."""
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__module__ in ("posix", "io", "_io") and next(calls) == call:
            interruption()

    sys.setprofile(watch)
    try:
        outcome = work()
    except ExpiredError as error:
        outcome = error
    finally:
        sys.setprofile(None)
    return outcome, next(calls) > call


def outcomes(stored, tmp_path, work, deleted, warm):
    """What `work` gives for a view, for each moment at which the oldest `deleted` shards can go."""
    for call in itertools.count():
        root = shutil.copytree(stored.root, tmp_path / "root")
        view = RootSource(root, "s")
        if warm:
            view.shards()

        def delete(folder=view.folder):
            for first in FIRSTS[:deleted]:
                retention.delete(folder, first, Unsynced())

        outcome, reached = interrupted(lambda view=view: work(view), call, delete)
        view.close()
        shutil.rmtree(root)
        if not reached:
            assert call > 3
            return
        yield outcome


class Unsynced(Disk):
    def sync_folder(self, path):
        pass


READS = {
    "read": lambda view: view.read(25, 35, max_bytes=MOST).data.tobytes(),
    "take": lambda view: view.take(np.array([70, 25, 45, 26]), max_bytes=MOST).data.tobytes(),
    "steps": lambda view: view.steps(25, 35).tolist(),
}

every_case = pytest.mark.parametrize(("deleted", "warm"), [(1, False), (2, False), (2, True), (4, False), (4, True)])


@pytest.fixture(params=["local", "nfs"])
def file_system(request, monkeypatch, stored):
    """For NFS, this disk passes for a remote one, and a descriptor of a deleted file fails as it does there."""

    def stale(call):
        def checked(fd, *arguments):
            if not fstat(fd).st_nlink and "/root/s/" in os.readlink(f"/proc/self/fd/{fd}"):
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return call(fd, *arguments)

        return checked

    fstat = os.fstat
    if request.param == "nfs":
        kind = subprocess.run(["stat", "-f", "-c", "%t", stored.root], capture_output=True, check=True).stdout
        monkeypatch.setattr("tfstream.store.fs.reclaim._REMOTE", {int(kind, 16)}, raising=False)
        for name in ("fstat", "pread", "preadv", "fsync"):
            monkeypatch.setattr(os, name, stale(getattr(os, name)))
    return request.param


def test_only_a_local_root_is_mapped(stored, file_system):
    view = RootSource(stored.root, "s")
    view.refresh()
    assert (view.scatter(np.array([70, 25])) is None) == (file_system == "nfs")


@every_case
@pytest.mark.parametrize("kind", READS)
def test_a_read_of_a_root_is_whole_or_names_the_gap(stored, tmp_path, kind, deleted, warm, file_system):
    assert READS["steps"](stored.view) == [(*divmod(offset, EPISODE), False) for offset in range(25, 35)]
    wanted = READS[kind](stored.view)
    for outcome in outcomes(stored, tmp_path, READS[kind], deleted, warm):
        if isinstance(outcome, ExpiredError):
            assert (outcome.start, outcome.stop) == (25, deleted * 20) and deleted > 1
        else:
            assert outcome == wanted


@every_case
def test_a_time_in_a_root_is_its_offset_or_the_start_of_the_gap(stored, tmp_path, deleted, warm, file_system):
    found = set(outcomes(stored, tmp_path, lambda view: view.offset_at(stored.moments[20]), deleted, warm))
    assert found == ({20} if deleted == 1 else {20, 0})


@every_case
@pytest.mark.parametrize("kind", [*READS, "time", "shards"])
def test_with_an_archive_a_deletion_changes_no_answer(stored, tmp_path, kind, deleted, warm):
    work = {
        **READS,
        "time": lambda view: view.offset_at(stored.moments[20]),
        "shards": lambda view: [(shard.first, shard.count) for shard in view.shards(0, 100)],
    }[kind]

    def through_the_daemon(view):
        history = TieredSource(view, ArchiveSource(Bucket(stored.url, timeout=60), "s", shared=True), patient=True)
        history.refresh()
        return work(history)

    wanted = work(stored.view)
    for outcome in outcomes(stored, tmp_path, through_the_daemon, deleted, warm):
        assert outcome == wanted


def test_a_time_in_a_damaged_journal_is_an_error_and_not_the_end(stored, tmp_path):
    folder = StreamFolder(shutil.copytree(stored.root, tmp_path / "root"), "s")
    data = bytearray(folder.file(20, JOURNAL).read_bytes())
    data[shard_files.open_journal(folder, 20).size + 14] ^= 1
    folder.file(20, JOURNAL).write_bytes(data)
    with pytest.raises(CorruptionError, match="an entry is damaged"):
        RootSource(folder.root, "s").offset_at(stored.moments[20])
