"""A shard stays open while a reader is in the middle of it, and no longer."""

import os
import weakref
from pathlib import Path

import numpy as np
import pytest

from tests.store.archive.streams import send
from tfstream import ExpiredError
from tfstream.store.format import shard_files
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


def test_a_pass_opens_each_shard_once_and_closes_it_at_its_end(root, monkeypatch):
    source = RootSource(root, "s")
    whole = np.concatenate([source.read(0, 20).data, source.read(20, 40).data])
    opens, opened = [], shard_files.opened
    monkeypatch.setattr(shard_files, "opened", lambda folder, first: opens.append(first) or opened(folder, first))
    blocks = [(source.read(start, start + 5).data, open_in(root)) for start in range(0, 40, 5)]
    assert opens == [0, 20]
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


def test_only_so_many_stay_open(root, monkeypatch):
    monkeypatch.setattr(open_shards, "_MOST_KEPT", 2)
    sources = [RootSource(root, "s") for _ in range(4)]
    assert [len(source.read(0, 5)) for source in sources] == [5] * 4
    assert open_in(root) == 2
    for source in sources:
        source.close()
    assert open_in(root) == 0
