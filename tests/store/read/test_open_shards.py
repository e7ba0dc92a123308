"""A shard stays open while a reader is in the middle of it, and no longer."""

import os
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest

from tests.store.archive.streams import samples, send
from tfstream import ExpiredError, Producer
from tfstream.store.format import shard_files
from tfstream.store.format.layout import JOURNAL, OPEN
from tfstream.store.fs.disk import Disk
from tfstream.store.read import open_shards
from tfstream.store.read.root_source import RootSource
from tfstream.store.read.shard_cache import pinning
from tfstream.store.write.housekeeping import retention


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(open_shards, "_kept", weakref.WeakSet())  # without those of other tests
    send(tmp_path, 0, 20)
    send(tmp_path, 20, 40)
    return tmp_path


def open_in(root):
    names = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return sum(name.startswith(f"{root}/") and ".tfrecord" in name for name in names)


def test_a_pass_reads_each_shard_through_one_open_file_and_closes_it_at_its_end(root, monkeypatch):
    source = RootSource(root, "s")
    whole = np.concatenate([source.read(0, 20).data, source.read(20, 40).data])
    earlier_reads, read_into = [], shard_files.read_into

    def counted(buffer, fd, *rest):
        earlier_reads.append(os.lseek(fd, 1, os.SEEK_CUR) - 1)  # the position belongs to the open file
        read_into(buffer, fd, *rest)

    monkeypatch.setattr(shard_files, "read_into", counted)
    blocks = [(source.read(start, start + 5).data, open_in(root)) for start in range(0, 40, 5)]
    assert earlier_reads == [0, 1, 2, 3] * 2
    assert [count for _, count in blocks] == [1, 1, 1, 0] * 2
    assert np.array_equal(np.concatenate([data for data, _ in blocks]), whole)


def test_in_the_daemon_only_a_readers_pins_keep_it_open(root):
    source = RootSource(root, "s", keep_open=False)
    with pinning() as pins:
        source.read(0, 5)
    assert open_in(root) == 1
    pins.clear()
    assert open_in(root) == 0


def test_a_shard_that_is_deleted_meanwhile_is_a_gap(root):
    source = RootSource(root, "s")
    source.read(0, 5)
    retention.delete(source.folder, 0, Disk())
    with pytest.raises(ExpiredError, match="offsets 5 to 20"):
        source.read(5, 10)
    assert len(source.read(20, 40)) == 20
    assert open_in(root) == 0


def test_a_shard_that_recovery_has_rewritten_is_opened_anew(tmp_path):
    """Each recovery replaces the journal too, but on ext4 the second gives it its first inode number again."""
    with Producer(tmp_path / "live", "s") as producer:
        for name, offsets in {"before": range(20), "after": range(20, 40)}.items():
            producer.send_batch(samples(offsets))
            producer.flush()
            shutil.copytree(tmp_path / "live", tmp_path / name)
    source, after = RootSource(tmp_path / "before", "s", keep_open=False), RootSource(tmp_path / "after", "s")
    wanted = after.read(20, 40).data
    with pinning() as pins:
        source.read(0, 5)
    after.folder.file(0, OPEN).replace(source.folder.file(0, OPEN))
    source.folder.file(0, JOURNAL).write_bytes(after.folder.file(0, JOURNAL).read_bytes())
    assert pins and np.array_equal(source.read(20, 40).data, wanted)


def test_only_so_many_stay_open(root, monkeypatch):
    monkeypatch.setattr(open_shards, "_MOST_KEPT", 2)
    sources = [RootSource(root, "s") for _ in range(4)]
    assert [len(source.read(0, 5)) for source in sources] == [5] * 4
    assert open_in(root) == 2
    for source in sources:
        source.close()
    assert open_in(root) == 0
