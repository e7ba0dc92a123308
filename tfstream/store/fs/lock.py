"""One writing process for each root and each stream. The kernel frees a lock when its process dies."""

from __future__ import annotations

import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any

from tfstream.errors import StorageError
from tfstream.store.fs import ownership

_TRIES = 20
_held: set[Lock] = set()


class Lock:
    def __init__(self, path: Path, what: str, cure: str, ingest: str | None = None) -> None:
        self._fd = ownership.open_or_create(path)
        try:
            _take(self._fd)
        except BlockingIOError:
            holder = _holder(self._fd)
            os.close(self._fd)
            who = f"the daemon at {holder['ingest']}" if holder.get("ingest") else "another writer"
            raise StorageError(f"{what} is in use by {who} (process {holder.get('pid', '?')}). {cure}") from None
        except OSError:
            os.close(self._fd)
            raise
        _held.add(self)
        try:
            os.pwrite(self._fd, json.dumps({"pid": os.getpid(), "ingest": ingest}).encode().ljust(256), 0)
        except OSError:
            return  # the note is only for messages, and a full disk must not prevent recovery

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            fcntl.flock(self._fd, fcntl.LOCK_UN)
            os.close(self._fd)


def _take(fd: int) -> None:
    """Outlasts a `holder_of`, which holds the lock for a moment to see whether it is free."""
    for _ in range(_TRIES):
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def holder_of(path: Path) -> dict[str, Any]:
    """What the process that holds this lock has noted: its `pid`, and a daemon its `ingest`. Empty if it is free."""
    try:
        with open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return _holder(file.fileno())
    except OSError:
        pass
    return {}


def _holder(fd: int) -> dict[str, Any]:
    try:
        return dict(json.loads(os.pread(fd, 4096, 0)))
    except (ValueError, TypeError):
        return {}


def _drop_inherited() -> None:
    # A child's copy of the descriptor would keep the lock after the parent has died.
    while _held:
        os.close(_held.pop()._fd)


os.register_at_fork(after_in_child=_drop_inherited)
