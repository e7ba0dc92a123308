"""`file://`: a folder, such as one on a network file system, used as an object store."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from tfstream.atomic import sync_folder, write_file
from tfstream.errors import StorageError
from tfstream.limits import MIB
from tfstream.objects.backend import Content, Entry, Page, Unreachable, is_unfinished, unfinished_name

_STEP = 4 * MIB
_FSTAB = Path("/etc/fstab")
# NFS says ESTALE of an open file that another host has deleted. The next attempt opens it by name, and finds that out.
_TRANSIENT = {errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EAGAIN}


class FolderBackend:
    def page(self, folder: str, after: str, more: str | None) -> Page:
        with _calling("list", folder):
            try:
                with os.scandir(_path(folder)) as listing:
                    found = [item for item in listing if item.name > after and not is_unfinished(item.name)]
            except (FileNotFoundError, NotADirectoryError):
                found = []
            entries = [entry for item in found if (entry := self.head(f"{folder}/{item.name}"))]
            return Page(entries, [item.name for item in found if item.is_dir()])

    def head(self, url: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError), _calling("read", url), contextlib.suppress(NotADirectoryError):
            status = _path(url).stat()
            return Entry(url, status.st_size, _version(status)) if stat.S_ISREG(status.st_mode) else None
        return None

    def read(self, entry: Entry, position: int, size: int) -> bytes:
        with _calling("read", entry.url), open(_path(entry.url), "rb") as file:
            if _version(os.fstat(file.fileno())) != entry.version:
                raise FileNotFoundError(errno.ENOENT, "It was replaced", entry.url)
            file.seek(position)
            return file.read(size)

    def write(self, url: str, content: Content, *, replace: bool) -> None:
        path = _path(url)
        with _calling("write", url):
            _require_mounted(path)
            _make_folder(path.parent)
            parts = (content.read_at(position, _STEP) for position in range(0, content.size, _STEP))
            write_file(path, parts, replace=replace, temporary=path.with_name(unfinished_name()))

    def move(self, entry: Entry, url: str) -> None:
        old, new = _path(entry.url), _path(url)
        with _calling("move", entry.url):
            _make_folder(new.parent)
            os.replace(old, new)
            sync_folder(new.parent)
            sync_folder(old.parent)

    def sweep(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            for path in _path(folder).iterdir():
                if is_unfinished(path.name):
                    path.unlink()
            sync_folder(_path(folder))  # a write may have been cut short just before its own sync


@contextlib.contextmanager
def _calling(verb: str, url: str) -> Iterator[None]:
    """Translates an `OSError` into the errors of a `Backend`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileExistsError if verb == "write" else FileNotFoundError):
            raise
        if error.errno in _TRANSIENT:
            raise Unreachable(error.strerror) from None
        raise StorageError(f"cannot {verb} {url}: {error.strerror}") from None


def _path(url: str) -> Path:
    return Path(url.partition("://")[2])


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_mtime_ns} {status.st_size}"


def _require_mounted(path: Path) -> None:
    """What is written beneath an empty mount point goes to the local disk, and is hidden by the next mount."""
    try:
        lines = _FSTAB.read_text(errors="replace").splitlines()
    except OSError:
        return
    parents = Path(os.path.realpath(path)).parents
    for words in map(str.split, lines):
        if len(words) < 4 or words[0].startswith("#") or {"bind", "rbind"} & {*words[3].split(",")}:
            continue  # `ismount` cannot see a bind mount within one file system
        point = Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), words[1]))
        if point in parents and not os.path.ismount(point):
            raise StorageError(f"cannot write {path}: {point} is in {_FSTAB}, but is not mounted. Mount it")


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        try:
            folder.mkdir(exist_ok=True)
        except FileExistsError:
            raise StorageError(f"cannot make the folder {folder}: a file has that name") from None
        sync_folder(folder.parent)
