"""Writes a file atomically and durably: a crash leaves the old file or the whole new one, never a part.

The steps are always the same: write under a temporary name in the same folder, fsync the file, rename it, and fsync the
folder. `write_file` takes all four. `PendingFile` is for callers that write in pieces, or publish several together.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

_Bytes = bytes | bytearray | memoryview
_MAX_BUFFERS = 1024  # in one call of pwritev
_WRITEBACK_BYTES = 4 << 20


def sync_folder(folder: str | Path) -> None:
    """Makes the names in a folder durable."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def temporary_beside(path: Path) -> Path:
    """An unused name in the folder of `path`. It begins with a dot, so readers of the folder skip it."""
    return path.with_name(f".tfstream-{os.urandom(8).hex()}.tmp")


class SystemCalls:
    """The calls that an atomic write makes. The store's `Disk` extends them, and crash tests make each one fail."""

    def create(self, path: Path, mode: int | None) -> int:
        """Opens a new file for writing. It never has more permissions than `mode`. With None, the umask decides."""
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else mode)
        if mode is not None:
            with contextlib.suppress(OSError):  # some file systems have no modes
                os.fchmod(fd, mode)
        return fd

    def close(self, fd: int) -> None:
        os.close(fd)

    def write(self, fd: int, position: int, buffers: Sequence[_Bytes]) -> None:
        """Writes all of the buffers, in as many calls as that takes."""
        views = [memoryview(buffer) for buffer in buffers if len(buffer)]
        done = 0
        while done < len(views):
            written = os.pwritev(fd, views[done : done + _MAX_BUFFERS], position)
            position += written
            while written and written >= len(views[done]):
                written -= len(views[done])
                done += 1
            if written:
                views[done] = views[done][written:]

    def sync(self, fd: int) -> None:
        os.fsync(fd)

    def sync_folder(self, path: Path) -> None:
        sync_folder(path)

    def rename(self, old: Path, new: Path) -> None:
        os.replace(old, new)

    def unlink(self, path: Path) -> None:
        path.unlink(missing_ok=True)


_PLAIN_CALLS = SystemCalls()


class PendingFile:
    """A file under a temporary name. Call `write`, `finish` and `publish`, and then sync the folder.

    Leaving a `with` block discards a file that was not published. Nothing is buffered, so a forked child has nothing
    to flush, and only the process that created the file ever deletes it.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        temporary: Path | None = None,
        mode: int | None = None,
        calls: SystemCalls = _PLAIN_CALLS,
    ) -> None:
        """`temporary` is for callers that clean up after a kill, and so must recognise the name."""
        self.path = Path(path)
        self._calls = calls
        self._temporary = temporary or temporary_beside(self.path)
        self._fd = calls.create(self._temporary, mode)  # -1 once closed
        self._creator = os.getpid()
        self._renamed = False
        self._size = 0
        self._written_back = 0

    def __enter__(self) -> PendingFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def write(self, data: _Bytes) -> None:
        if self._size - self._written_back >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # On dirty pages this starts writeback and returns, which leaves little for the final fsync.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._fd, self._written_back, 0, os.POSIX_FADV_DONTNEED)
            self._written_back = self._size
        self._calls.write(self._fd, self._size, [data])
        self._size += len(data)

    def finish(self) -> None:
        """Makes the content durable, and closes the file."""
        self._calls.sync(self._fd)
        self._close()

    def publish(self, *, replace: bool = True) -> None:
        """Gives the file its name. Without `replace`, raises `FileExistsError` if the name is taken."""
        self._close()
        if replace:
            self._calls.rename(self._temporary, self.path)
            self._renamed = True
        else:
            os.link(self._temporary, self.path)
            self.discard()

    def discard(self) -> None:
        """Removes the temporary name. A published file stays."""
        with contextlib.suppress(OSError):
            self._close()
        if not self._renamed and os.getpid() == self._creator:
            with contextlib.suppress(OSError):
                self._calls.unlink(self._temporary)

    def _close(self) -> None:
        fd = self._fd
        self._fd = -1
        if fd >= 0:
            self._calls.close(fd)


def write_file(
    path: str | Path,
    parts: Iterable[_Bytes],
    *,
    replace: bool = True,
    temporary: Path | None = None,
    mode: int | None = None,
    calls: SystemCalls = _PLAIN_CALLS,
) -> None:
    """Puts a whole file at `path`, durably. The options are those of `PendingFile`."""
    with PendingFile(path, temporary=temporary, mode=mode, calls=calls) as file:
        for part in parts:
            file.write(part)
        file.finish()
        file.publish(replace=replace)
    calls.sync_folder(file.path.parent)
