"""Keeps a shard's descriptor from one read to the next, for a reader that is going through the shard.

The kernel reads ahead for each open file, and starts small. A shard that is opened anew for each block is read from a
cold disk at a fraction of the disk's rate. A descriptor closes when nothing refers to its `OpenShard` any more.
"""

from __future__ import annotations

import os
import weakref

from tfstream.store.read.shard_cache import pin

_MOST_KEPT = 32  # in this process. Past that, shards are opened for each read
_kept: weakref.WeakSet[OpenShard] = weakref.WeakSet()


class OpenShard:
    """Has a duplicate of `fd`."""

    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)
        weakref.finalize(self, os.close, self.fd).atexit = False


class OpenShards:
    """Those of one stream. Threads may share it.

    With `holds_last`, it keeps the one that was used last. Otherwise only the pins of the daemon's readers keep them.
    """

    def __init__(self, *, holds_last: bool) -> None:
        self._holds_last = holds_last
        self._last: OpenShard | None = None
        self._open: weakref.WeakValueDictionary[tuple[int, int], OpenShard] = weakref.WeakValueDictionary()

    def find(self, fd: int) -> OpenShard | None:
        """The one that has the same file as `fd`."""
        return self._open.get(_identity(fd))

    def add(self, fd: int) -> OpenShard | None:
        """None if no descriptor can be spared."""
        if len(_kept) >= _MOST_KEPT:
            return None
        try:
            shard = self._open[_identity(fd)] = OpenShard(fd)
        except OSError:
            return None
        _kept.add(shard)
        return shard

    def keep(self, shard: OpenShard | None) -> None:
        """None lets go of the last one, as when the reader has come to the end of its shard."""
        if self._holds_last:
            self._last = shard
        elif shard is not None:
            pin(shard)


def _identity(fd: int) -> tuple[int, int]:
    """No other file can get these numbers while this one is open."""
    status = os.fstat(fd)
    return status.st_dev, status.st_ino
