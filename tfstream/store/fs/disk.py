"""Every system call that changes a root goes through `Disk`. The crash tests subclass it to see and fail each call."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from tfstream import atomic
from tfstream.schema.rows import Buffer
from tfstream.store.format.layout import TEMPORARY
from tfstream.store.fs import ownership

_sync_data = getattr(os, "fdatasync", os.fsync)
_UNSYNCED_BYTES = 64 << 20


class Disk(atomic.SystemCalls):
    def open(self, path: Path, *, fresh: bool = False) -> int:
        """Opens a file for writing. With `fresh`, the file is a new one, with the owner and mode of its folder."""
        return ownership.create_file(path) if fresh else os.open(path, os.O_WRONLY | os.O_NOFOLLOW)

    def create(self, path: Path, mode: int | None) -> int:
        return self.open(path, fresh=True)

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def sync(self, fd: int) -> None:
        if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:  # macOS: fsync leaves the drive's cache
            try:
                fcntl.fcntl(fd, full_sync)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                    raise
        _sync_data(fd)

    def write_back(self, fd: int, start: int, stop: int) -> None:
        """Call after each write of a long series, with its range. It promises no durability.

        It keeps the disk's queue fed, but short: other streams' syncs wait behind all that is in it.
        """
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):  # on dirty pages this starts writeback, and leaves them in the cache
                os.posix_fadvise(fd, start, stop - start, os.POSIX_FADV_DONTNEED)
        if start // _UNSYNCED_BYTES != stop // _UNSYNCED_BYTES:
            _sync_data(fd)

    def mkdir(self, path: Path, inherit: bool) -> None:
        if inherit:
            ownership.create_folder(path)
        else:
            path.mkdir(exist_ok=True)

    def rmdir(self, path: Path) -> None:
        path.rmdir()

    def free(self, path: Path) -> int:
        return shutil.disk_usage(path).free

    def make_folder(self, path: Path, *, in_stream: bool = True) -> None:
        """Creates a folder and its parents, and syncs them all: a killed process may have made some without a sync.

        A folder inside a stream gets the owner and mode of its parent. For a root or a stream the umask decides,
        unless the folder is made for another user.
        """
        for folder in (*reversed(path.parents), path):
            if not folder.is_dir():
                self.mkdir(folder, inherit=in_stream or ownership.is_anothers_root(folder.parent))
        path = path.resolve()
        while not os.path.ismount(path) and os.access(path.parent, os.R_OK | os.W_OK):
            path = path.parent
            self.sync_folder(path)

    def replace(self, path: Path, parts: Iterable[Buffer], temporary: Path | None = None) -> None:
        """Writes a whole file atomically and durably. Recovery removes a temporary file that has the default name."""
        atomic.write_file(path, parts, temporary=temporary or path.with_name(path.name + TEMPORARY), calls=self)
