"""One writing process for each root and each stream, by `flock`. The kernel frees a lock when its process dies.

A daemon holds a lock for every stream, which must not cost it a descriptor each. On most of Linux's file systems a
`flock` lasts as long as any descriptor or memory mapping of the open file, so there the daemon maps the file and closes
the descriptor. Other writers keep it, because they may fork, and only a descriptor can take a lock back from a child.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfstream.errors import StorageError
from tfstream.store.fs import ownership

_TRIES = 20
_descriptors: set[int] = set()  # of the locks that this process holds
_mapping_keeps_lock: dict[int, bool] = {}  # by device

_libc = ctypes.CDLL(None)  # Python's own mmap keeps a duplicate of the descriptor
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_ssize_t, ctypes.c_size_t)


class Lock:
    """Raises `StorageError`, which names `what` and ends with `cure`, if another process has the lock.

    `ingest` is a daemon's address. It is noted in the file, for that message and for `holder_of`.
    """

    def __init__(self, path: Path, what: str, cure: str, ingest: str | None = None) -> None:
        self._process = os.getpid()
        self._mapping: int | None = None
        self._fd: int | None = _acquire(path, what, cure, ingest)
        self._path = path
        self._status = os.fstat(self._fd)
        with contextlib.suppress(OSError):  # then the descriptor holds the lock
            if ingest is not None and _can_hold_by_mapping(path.parent):
                self._mapping = _map(self._fd)
                _close(self._fd)
                self._fd = None

    def in_place(self) -> bool:
        """False once the file was removed or replaced, as with its folder. Another process can then take the lock."""
        try:
            return os.path.samestat(self._status, os.stat(self._path))
        except FileNotFoundError:
            return False

    def release(self) -> None:
        if self._process != os.getpid():
            return
        if self._mapping is not None:
            _libc.munmap(self._mapping, 1)
        if self._fd is not None:
            fcntl.flock(self._fd, fcntl.LOCK_UN)
            _close(self._fd)
        self._mapping = self._fd = None


def _acquire(path: Path, what: str, cure: str, ingest: str | None) -> int:
    fd = ownership.open_or_create(path)
    try:
        _take(fd)
    except BlockingIOError:
        holder = _holder(fd)
        os.close(fd)
        who = f"the daemon at {holder['ingest']}" if holder.get("ingest") else "another writer"
        raise StorageError(f"{what} is in use by {who} (process {holder.get('pid', '?')}). {cure}") from None
    except OSError:
        os.close(fd)
        raise
    _descriptors.add(fd)
    with contextlib.suppress(OSError):  # the note is only for messages, and a full disk must not prevent recovery
        os.pwrite(fd, json.dumps({"pid": os.getpid(), "ingest": ingest, "notes_archive": True}).encode().ljust(256), 0)
    return fd


def _close(fd: int) -> None:
    _descriptors.remove(fd)
    os.close(fd)


def _map(fd: int) -> int:
    address: int = _libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_PRIVATE, fd, 0)
    if address == -1:
        raise OSError("cannot map the lock file")
    return address


def _can_hold_by_mapping(folder: Path) -> bool:
    """Tries it on a scratch file, once for each file system. It does not work on overlayfs, or on macOS."""
    device = folder.stat().st_dev
    if device not in _mapping_keeps_lock:
        with contextlib.ExitStack() as cleanup:
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".new-") as holder:
                rival = cleanup.enter_context(open(holder.name, "r+b"))
                fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                cleanup.callback(_libc.munmap, _map(holder.fileno()), 1)
            _mapping_keeps_lock[device] = _is_locked(rival.fileno())
    return _mapping_keeps_lock[device]


def _is_locked(fd: int) -> bool:
    """If the file is not locked, this takes a shared lock until `fd` is closed."""
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _take(fd: int) -> None:
    """Tries for a moment, because `holder_of` takes a free lock briefly."""
    for _ in range(_TRIES):
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def turn(path: Path, seconds: float) -> Iterator[int]:
    """Holds a lock that processes pass among themselves, and gives its descriptor. `BlockingIOError` after `seconds`.

    The next in line holds the folder's lock while it waits. So a writer in a tight loop cannot starve the others.
    """
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as held:
        with _held(os.open(path.parent, os.O_RDONLY), deadline):
            fd = held.enter_context(_held(ownership.open_or_create(path), deadline))
        yield fd


@contextlib.contextmanager
def _held(fd: int, deadline: float) -> Iterator[int]:
    """Locks the file, and afterwards closes it."""
    _descriptors.add(fd)
    try:
        began = time.monotonic()
        while True:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if (now := time.monotonic()) >= deadline:
                    raise
                time.sleep(min(0.0002 + (now - began) / 10, 0.005))
        yield fd
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)  # a fork may have copied the descriptor before it was in `_descriptors`
        _close(fd)


def holder_of(path: Path) -> dict[str, Any]:
    """What the process that holds this lock has noted: its `pid`, and a daemon its `ingest`. Empty if it is free."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if _is_locked(file.fileno()):
            return _holder(file.fileno())
    return {}


def _holder(fd: int) -> dict[str, Any]:
    try:
        return dict(json.loads(os.pread(fd, 4096, 0)))
    except (ValueError, TypeError):
        return {}


def _drop_inherited() -> None:
    # A child's copy of the descriptor would keep the lock after the parent has died.
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_drop_inherited)
