"""Requests to the process that writes a root or a stream, through files. Whoever may write the root may send them.

A request is one file in the root's folder `.requests`. The sender writes a record into it. The receiver appends a
byte when it takes the request, and then the record of its reply. Each holds a shared `flock` while it is its turn,
so the request of a sender that has died is never carried out, and the death of a receiver is noticed.
Nothing here has to be durable.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from tfstream.errors import Busy
from tfstream.limits import MIB
from tfstream.store.fs import ownership
from tfstream.tfrecord.codec import framing

DAEMON = ""
"""The address of a root's daemon. That of any other writer is the name of its stream."""

_FOLDER = ".requests"
_TAKEN = b"!"
_LOOK_SECONDS = 0.01
_REQUEST_BYTES = MIB


def call(root: Path, address: str, request: bytes, seconds: float) -> bytes | None:
    """The reply. None if nobody has taken the request in `seconds`, and `Busy` if the receiver has ended."""
    path = root / _FOLDER / f"{address}@{os.urandom(8).hex()}"
    record = framing.frame(request)
    deadline = time.monotonic() + seconds
    ownership.create_folder(path.parent)
    fd = ownership.open_or_create(path)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH)
        os.write(fd, record)
        while os.fstat(fd).st_size <= len(record):
            if time.monotonic() >= deadline:
                return None
            time.sleep(_LOOK_SECONDS)
        fcntl.flock(fd, fcntl.LOCK_UN)
        fcntl.flock(fd, fcntl.LOCK_EX)
        reply = framing.payload_at(memoryview(os.pread(fd, os.fstat(fd).st_size, len(record) + len(_TAKEN))), 0)
        if reply is None:
            raise Busy(f"another writer of {root}: the last one has ended without an answer", "storage")
        return bytes(reply)
    finally:
        path.unlink(missing_ok=True)
        os.close(fd)


class Letter:
    """A request that has been taken. Its sender waits until `answer` is called, or this process ends."""

    def __init__(self, fd: int, request: bytes) -> None:
        self._fd = fd
        self.request = request

    def answer(self, reply: bytes) -> None:
        with contextlib.suppress(OSError):  # the sender finds no reply, and asks again
            os.write(self._fd, framing.frame(reply))
        with contextlib.suppress(OSError):
            fcntl.flock(self._fd, fcntl.LOCK_UN)  # a fork may have copied the descriptor
        os.close(self._fd)


def take(root: Path, address: str) -> Iterator[Letter]:
    """The requests that wait at this address. With none, it costs one look at a folder."""
    try:
        names = [name for name in os.listdir(root / _FOLDER) if name.startswith(f"{address}@")]
    except OSError:
        return
    for name in names:
        try:
            fd = os.open(root / _FOLDER / name, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            continue
        request = None
        with contextlib.suppress(OSError):
            request = _claim(fd, root, root / _FOLDER / name)
        if request is None:
            os.close(fd)
        else:
            yield Letter(fd, request)


def _claim(fd: int, root: Path, path: Path) -> bytes | None:
    status = os.fstat(fd)
    # In a folder for everyone, such as /tmp, making a file proves no right to those of others.
    if root.stat().st_mode & stat.S_ISVTX and status.st_uid not in (0, os.geteuid()):
        return None
    request = framing.payload_at(memoryview(os.pread(fd, _REQUEST_BYTES, 0)), 0)
    if request is None:
        return None
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()  # its sender has gone
        return None
    if status.st_size != len(request) + framing.OVERHEAD:
        return None
    fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    os.write(fd, _TAKEN)
    return bytes(request)
