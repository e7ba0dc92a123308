"""Frees the disk space of deleted files that a reader still has open or mapped, even if that reader is stopped.

Readers take a shared `flock` on what they open. It lasts as long as any descriptor or mapping, a forked child's too.
If a deleted file is still locked after a few seconds, the writer punches a hole over all of it. Its size stays, so a
mapping reads zeros where truncation would raise SIGBUS. Readers check for that after they have copied their bytes.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tfstream.text import logger

log = logger("tfstream.store")

PERIOD = 0.25
"""Seconds between two checks of deleted files, and the time that readers get to close them when space is short."""
_GRACE = 5.0  # the time that they get otherwise; it also lets a program such as a backup finish with the file
_MOST_FILES = 128

_libc = ctypes.CDLL(None, use_errno=True)
_PUNCH_HOLE_KEEP_SIZE = 0x02 | 0x01
_REMOTE = {  # f_type in statfs(2)
    0x6969,  # NFS
    0x517B,  # SMB
    0xFE534D42,  # SMB2
    0xFF534D42,  # CIFS
    0x01021997,  # 9P
    0x65735546,  # FUSE
    0x00C36400,  # Ceph
    0x5346414F,  # OpenAFS
    0x6B414653,  # kAFS
}


def is_remote(fd: int) -> bool:
    """Whether the file is on a file system where another host's deletion takes it from under this process."""
    status = (ctypes.c_long * 32)()  # room for a struct statfs, which begins with f_type
    return sys.platform == "linux" and _libc.fstatfs(fd, status) == 0 and status[0] & 0xFFFFFFFF in _REMOTE


def announce(fd: int) -> None:
    """Tells the writer that a reader has this file, and can cope with its being emptied once it is deleted."""
    if not is_remote(fd):  # there, a lock would drop the client's cache
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)


class Reclaimer:
    """The deleted files that readers still have. Not thread-safe."""

    def __init__(self) -> None:
        self._files: list[tuple[int, float]] = []  # a descriptor and the time of deletion, oldest first

    def __len__(self) -> int:
        return len(self._files)

    @contextlib.contextmanager
    def deleting(self, path: Path) -> Iterator[None]:
        """Unlink `path` inside this block. If a reader still holds the file, it is remembered for `sweep`."""
        fd = None
        with contextlib.suppress(OSError):
            fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW)
        try:
            yield
        finally:
            if fd is not None and _is_pinned(fd):
                self._files.append((fd, time.monotonic()))
            elif fd is not None:
                os.close(fd)
        if len(self._files) > _MOST_FILES:
            _free(self._files.pop(0)[0])

    def sweep(self, short_of_room: Callable[[], bool]) -> None:
        """Closes the files that no reader holds any more, and empties those whose time is up."""
        if not self._files:
            return
        due = time.monotonic() - (PERIOD if short_of_room() else _GRACE)
        for fd, deleted in list(self._files):
            if deleted <= due or not _is_pinned(fd):
                self._files.remove((fd, deleted))
                _free(fd)

    def drain(self) -> None:
        """As `close`, once the readers that are at work have had the time to notice."""
        if self._files:
            time.sleep(PERIOD)
        self.close()

    def close(self) -> None:
        while self._files:
            _free(self._files.pop(0)[0])


def _is_pinned(fd: int) -> bool:
    try:
        if os.fstat(fd).st_nlink == 0:  # a hard link, as in a backup, keeps the file alive on purpose
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _free(fd: int) -> None:
    try:
        if sys.platform == "linux" and _is_pinned(fd):
            fallocate = getattr(_libc, "fallocate64", None) or _libc.fallocate
            status = os.fstat(fd)
            # The first block goes first: a reader checks it to learn whether it may have read zeros.
            for size in (status.st_blksize, status.st_size + status.st_blksize):
                if fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size)):
                    log.debug("cannot free a deleted file that a reader holds: %s", os.strerror(ctypes.get_errno()))
                    break
    finally:
        os.close(fd)
