"""Files that appear under their names only when they are whole and on disk."""

from __future__ import annotations

import contextlib
import os

from tfstream.errors import BadArgument
from tfstream.objects.backend import is_url
from tfstream.objects.folder_backend import sync_folder

_WRITEBACK_BYTES = 4 << 20


class PendingFile:
    """Written under a hidden name beside `path`. `finish` syncs it, and `publish` gives it its name.

    If `path` is a symbolic link, it replaces the link's target, or without `follow` the link.
    """

    def __init__(self, path: str, *, follow: bool = True) -> None:
        if is_url(path):
            raise BadArgument(f"cannot write {path}: files are written to a disk. Give a path, and upload the file")
        self.path = os.path.realpath(path) if follow else os.path.abspath(path)
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise BadArgument(f"{path} is not a regular file. Give the name of the file to write")
        self._hidden = _hidden_beside(self.path)
        # Unbuffered, so that a forked child has nothing of ours to flush.
        self._file = open(self._hidden, "xb", buffering=0)  # noqa: SIM115
        self._owner = os.getpid()
        self._size = self._started = 0

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view.nbytes:
            view = view[self._file.write(view) :]
        self._size += len(data)
        if self._size - self._started >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # On dirty pages this starts the disk's work and returns, so that little is left for the last sync.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._started, 0, os.POSIX_FADV_DONTNEED)
            self._started = self._size

    def finish(self) -> None:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            os.fchmod(self._file.fileno(), os.stat(self.path).st_mode & 0o777)  # of the file that it replaces
        os.fsync(self._file.fileno())
        self._file.close()

    def publish(self) -> None:
        os.replace(self._hidden, self.path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                os.unlink(self._hidden)


class Renames:
    """Replaces several files. If its `with` block fails, the old ones are put back, the last one first."""

    def __init__(self) -> None:
        self._replaced: list[tuple[str, str | None]] = []  # each path, and the hidden name of what was there
        self._unsynced: set[str] = set()

    def __enter__(self) -> Renames:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Going back passes through the same states as going forth, so a step that fails must be the last.
        with contextlib.suppress(OSError):
            for path, old in reversed(self._replaced):
                if kind is not None:
                    _put_back(path, old)
                if old is not None:
                    with contextlib.suppress(OSError):
                        os.unlink(old)

    def publish(self, file: PendingFile) -> None:
        self._keep(file.path)
        file.publish()

    def write(self, path: str, content: bytes | None) -> None:
        """Puts a small file at `path`. None removes the one that is there."""
        if content is None:
            self._keep(path)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            return
        file = PendingFile(path, follow=False)
        try:
            file.write(content)
            file.finish()
            self.publish(file)
        finally:
            file.discard()

    def sync(self) -> None:
        """Makes the changes so far durable, so that none that follows can reach the disk before them."""
        while self._unsynced:
            sync_folder(self._unsynced.pop())

    def _keep(self, path: str) -> None:
        old = _hidden_beside(path) if os.path.lexists(path) else None
        self._replaced.append((path, old))
        self._unsynced.add(os.path.dirname(path))
        if old is not None:
            try:
                os.link(path, old, follow_symlinks=False)
            except OSError:  # with no hard links, the name is free for an instant
                os.rename(path, old)


def _put_back(path: str, old: str | None) -> None:
    with contextlib.suppress(FileNotFoundError):
        if old is None:
            os.unlink(path)
        elif not os.path.lexists(path) or not os.path.samestat(os.lstat(old), os.lstat(path)):
            os.replace(old, path)
    with contextlib.suppress(OSError):
        sync_folder(os.path.dirname(path))


def _hidden_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".tfstream-{os.urandom(8).hex()}.tmp")
