"""Creates files and folders with the owner, group and mode of the folder that holds them, whatever the umask.

So a daemon can go on writing a stream that the superuser, or a member of the daemon's group, has written to. Only a
file that this process has just created is changed, and only through its descriptor. A lock file or a folder gets its
name after that, so a kill cannot leave one with the wrong owner.
"""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from tfstream.store.format.layout import root_lock

_NEW = os.O_CREAT | os.O_EXCL  # never follows a link


def is_anothers_root(folder: Path) -> bool:
    """Whether another user owns `folder`, and either a daemon has served it or this process is the superuser.

    A folder that is merely writable by others, such as a scratch folder, does not count: there the umask decides.
    """
    user = os.geteuid()
    return folder.stat().st_uid != user and (user == 0 or root_lock(folder).exists())


def create_file(path: Path) -> int:
    """Opens a new, empty file for writing, in place of any of that name. Recovery removes it if a kill follows."""
    with _opened(path.parent) as folder:
        try:
            fd = os.open(path.name, os.O_WRONLY | _NEW, 0o666, dir_fd=folder)
        except FileExistsError:
            os.unlink(path.name, dir_fd=folder)
            fd = os.open(path.name, os.O_WRONLY | _NEW, 0o666, dir_fd=folder)
        _inherit(fd, folder)
        return fd


def open_or_create(path: Path) -> int:
    """The file, open for reading and writing. Processes that race to create it all get the same one."""
    with _opened(path.parent) as folder:
        with contextlib.suppress(FileNotFoundError):
            return os.open(path.name, os.O_RDWR | os.O_NOFOLLOW, dir_fd=folder)
        hidden = _hidden_name()
        fd = os.open(hidden, os.O_WRONLY | _NEW, 0o666, dir_fd=folder)
        try:
            _inherit(fd, folder)
            with contextlib.suppress(OSError):  # another process was first, or the file system has no hard links
                os.link(hidden, path.name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
        finally:
            os.close(fd)
            os.unlink(hidden, dir_fd=folder)
        return os.open(path.name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666, dir_fd=folder)


def create_folder(path: Path) -> None:
    """Does nothing if the folder is there."""
    with _opened(path.parent) as folder:
        hidden = _hidden_name()
        os.mkdir(hidden, dir_fd=folder)
        try:
            fd = os.open(hidden, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            try:
                _inherit(fd, folder)
            finally:
                os.close(fd)
            if not path.is_dir():
                os.rename(hidden, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            if not path.is_dir():
                raise
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(hidden, dir_fd=folder)


def _hidden_name() -> str:
    return f".new-{secrets.token_hex(8)}"


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    """Opens a folder. Refuses a user's symlink that would make the superuser write into another user's folder."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if os.geteuid() == 0 and os.lstat(folder).st_uid not in (0, os.fstat(fd).st_uid):
            raise PermissionError(errno.EACCES, f"{folder} is one user's link to another's folder. Name its target")
        yield fd
    finally:
        os.close(fd)


def _inherit(fd: int, folder: int) -> None:
    with contextlib.suppress(OSError):  # some file systems have no owners or modes
        wanted = os.fstat(folder)
        made = os.fstat(fd)
        if wanted.st_mode & stat.S_ISVTX:  # a folder for everyone, such as /tmp, says nothing about what is in it
            return
        mode = wanted.st_mode & (0o2775 if stat.S_ISDIR(made.st_mode) else 0o664)
        user = wanted.st_uid if os.geteuid() == 0 else made.st_uid
        if (user, wanted.st_gid) != (made.st_uid, made.st_gid):
            try:
                os.fchown(fd, user, wanted.st_gid)
            except OSError:
                mode &= made.st_mode | ~stat.S_IRWXG  # what the folder grants is for another group
        if mode != stat.S_IMODE(made.st_mode):
            os.fchmod(fd, mode)
