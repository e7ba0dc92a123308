"""An atomic write leaves the old file or the whole new one, and nothing else."""

import errno
import os

import pytest

from tfstream import atomic


class Watched(atomic.SystemCalls):
    def __init__(self, failing=None):
        self.seen = []
        self._failing = failing

    def __getattribute__(self, name):
        if name in ("create", "write", "sync", "rename", "sync_folder"):
            self.seen.append(name)
            if name == self._failing:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
        return super().__getattribute__(name)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_content_is_synced_before_the_rename_and_the_folder_after(tmp_path):
    calls = Watched()
    atomic.write_file(tmp_path / "f", [b"a", memoryview(b"bc")], calls=calls)
    assert calls.seen == ["create", "write", "write", "sync", "rename", "sync_folder"]
    assert contents(tmp_path) == {"f": b"abc"}


@pytest.mark.parametrize("call", ["create", "write", "sync", "rename"])
def test_a_failure_leaves_the_old_file_and_no_open_descriptor(tmp_path, call):
    (tmp_path / "f").write_bytes(b"old")
    descriptors = len(os.listdir("/dev/fd"))
    with pytest.raises(OSError, match="Input/output"):
        atomic.write_file(tmp_path / "f", [b"new"], calls=Watched(call))
    assert contents(tmp_path) == {"f": b"old"}
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_without_replace_a_name_that_is_taken_is_refused(tmp_path):
    atomic.write_file(tmp_path / "f", [b"old"], replace=False)
    with pytest.raises(FileExistsError):
        atomic.write_file(tmp_path / "f", [b"new"], replace=False)
    assert contents(tmp_path) == {"f": b"old"}


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_the_mode_holds_from_the_first_byte_whatever_the_umask(tmp_path, mode):
    with atomic.PendingFile(tmp_path / "f", mode=mode):
        assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [mode]
    assert not contents(tmp_path)


def test_short_writes_are_continued(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda fd, buffers, position: os.pwrite(fd, buffers[0][:2], position))
    atomic.write_file(tmp_path / "f", [b"abcde", b"", b"fg"])
    assert contents(tmp_path) == {"f": b"abcdefg"}
