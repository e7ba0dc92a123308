"""A source that holds no descriptor between calls."""

import os
import shutil

import pytest

from tfstream import Producer, StorageError
from tfstream.store.format.layout import JOURNAL, StreamFolder
from tfstream.store.read.root_source import RootSource


def test_another_journal_under_the_same_inode_is_not_taken_for_more_of_the_first(tmp_path):
    with Producer(tmp_path / "live", "s") as first, Producer(tmp_path / "other", "s") as second:
        for producer in (first, second, second):
            producer.send({"x": 1})
            producer.flush()
        root = shutil.copytree(tmp_path / "live", tmp_path / "root")
        other = StreamFolder(tmp_path / "other", "s").file(0, JOURNAL).read_bytes()
    source = RootSource(root, "s", mapped=False, keep_open=False)
    assert len(source.read(0, 1)) == 1
    assert not [fd for fd in os.listdir("/proc/self/fd") if str(root) in os.path.realpath(f"/proc/self/fd/{fd}")]
    source.folder.file(0, JOURNAL).write_bytes(other)
    with pytest.raises(StorageError, match="was removed"):
        source.refresh()
