"""Every system call that changes a root. The crash tests replace this class to see and to fail each one."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from tfstream.objects.folder_backend import sync_folder
from tfstream.schema.rows import Buffer
from tfstream.store.format.layout import TEMPORARY
from tfstream.store.fs import ownership

_sync_data = getattr(os, "fdatasync", os.fsync)
_MOST_BUFFERS = 1024


class Disk:
    def open(self, path: Path, *, fresh: bool = False) -> int:
        """Opens a file for writing. With `fresh`, it is a new one, with the owner and mode of its folder."""
        return ownership.create_file(path) if fresh else os.open(path, os.O_WRONLY | os.O_NOFOLLOW)

    def close(self, fd: int) -> None:
        os.close(fd)

    def write(self, fd: int, position: int, buffers: Sequence[Buffer]) -> None:
        views = [memoryview(buffer) for buffer in buffers if len(buffer)]
        done = 0
        while done < len(views):
            written = os.pwritev(fd, views[done : done + _MOST_BUFFERS], position)
            position += written
            while written and written >= len(views[done]):
                written -= len(views[done])
                done += 1
            if written:
                views[done] = views[done][written:]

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

    def sync_folder(self, path: Path) -> None:
        sync_folder(path)

    def mkdir(self, path: Path, inherit: bool) -> None:
        if inherit:
            ownership.create_folder(path)
        else:
            path.mkdir(exist_ok=True)

    def rename(self, old: Path, new: Path) -> None:
        os.rename(old, new)

    def unlink(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def free(self, path: Path) -> int:
        return shutil.disk_usage(path).free

    def make_folder(self, path: Path, *, in_stream: bool = True) -> None:
        """Creates a folder and its parents, durably: also those that a killed process has made and not synced.

        Each gets the owner and mode of its parent. For a root or a stream the umask decides, unless it is made for
        another user.
        """
        for folder in (*reversed(path.parents), path):
            if not folder.is_dir():
                self.mkdir(folder, inherit=in_stream or ownership.is_anothers_root(folder.parent))
        path = path.resolve()
        while not os.path.ismount(path) and os.access(path.parent, os.R_OK | os.W_OK):
            path = path.parent
            self.sync_folder(path)

    def replace(self, path: Path, parts: Iterable[Buffer], temporary: Path | None = None) -> None:
        """Puts a whole file at `path`, durably. A crash leaves the old file or the new one."""
        temporary = temporary or path.with_name(path.name + TEMPORARY)
        fd = self.open(temporary, fresh=True)
        try:
            position = 0
            for part in parts:
                self.write(fd, position, [part])
                position += len(part)
            self.sync(fd)
        except OSError:
            self.unlink(temporary)
            raise
        finally:
            self.close(fd)
        self.rename(temporary, path)
        self.sync_folder(path.parent)
