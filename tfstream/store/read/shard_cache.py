"""What was parsed from the journals of a stream, by shard. Any thread may use it; its lock is never held over I/O.

The entries that were used last are kept, within a bound in bytes. An evicted entry is still found for as long as
anyone refers to it. So the daemon pins what each reader used last, and no number of readers makes the cache thrash.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from tfstream.limits import MIB

_MOST_BYTES = 128 * MIB  # of one cache, and of the pins of one request
_ENTRY_BYTES = 1024  # of an entry's Python objects

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Cacheable(Protocol):
    @property
    def nbytes(self) -> int: ...


_Entry = TypeVar("_Entry", bound=_Cacheable)
_used: ContextVar[dict[object, int] | None] = ContextVar("used", default=None)


class ShardCache(Generic[_Entry]):
    """The key is a shard's first offset."""

    def __init__(self) -> None:
        self._alive: WeakValueDictionary[int, _Entry] = WeakValueDictionary()
        self._recent: OrderedDict[int, tuple[_Entry, int]] = OrderedDict()  # with the size that was counted
        self._bytes = 0

    def __contains__(self, first: int) -> bool:
        return first in self._alive

    def get(self, first: int) -> _Entry | None:
        """Also counts an entry anew that has grown."""
        entry = self._alive.get(first)
        return None if entry is None else self._use(first, entry)

    def add(self, first: int, entry: _Entry) -> _Entry:
        self._alive[first] = entry
        return self._use(first, entry)

    def _use(self, first: int, entry: _Entry) -> _Entry:
        size = entry.nbytes + _ENTRY_BYTES
        pin(entry, size)
        with _lock:
            self._bytes += size - self._recent.pop(first, (None, 0))[1]
            self._recent[first] = entry, size
            while self._bytes > _MOST_BYTES and len(self._recent) > 1:
                self._bytes -= self._recent.popitem(last=False)[1][1]
        return entry

    def forget(self, first: int) -> None:
        with _lock:
            self._alive.pop(first, None)
            self._bytes -= self._recent.pop(first, (None, 0))[1]


def pin(entry: object, size: int = 0) -> None:
    """Adds `entry` to the pins of this thread's `pinning` block, if it is in one."""
    if (used := _used.get()) is not None:
        used[entry] = size


@contextmanager
def pinning() -> Iterator[list[object]]:
    """Gives a list that is filled, when the block ends, with the cache entries that this thread used inside it."""
    pins: list[object] = []
    used: dict[object, int] = {}
    token = _used.set(used)
    try:
        yield pins
    finally:
        _used.reset(token)
    pinned_bytes = 0
    for entry, size in used.items():
        if len(pins) < 2 or not size or pinned_bytes + size <= _MOST_BYTES:  # one shard's map and index always fit
            pins.append(entry)
            pinned_bytes += size
