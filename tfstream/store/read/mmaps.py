"""Shards mapped into memory, seen as one address space, so that a draw over many shards is one look-up.

The space is an array from the lowest mapping to the end of the highest. What lies between the mappings is not ours,
and a mapping may reach past its file's end: only the bytes of located records may be touched.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tfstream.schema.batch import Array
from tfstream.store.format.record_map import RecordMap
from tfstream.store.fs import reclaim
from tfstream.tfrecord.codec.framing import HEAD
from tfstream.tfrecord.codec.scattered import Scattered

_MOST_RUNS = 256  # of one shard; a shard with more gets no table, and its records are copied
_LARGE_RECORD = 32 << 10
_FEW_SHARDS = 64  # with more, a draw looks only at the witnesses of its own shards

# Python's own mmap holds a descriptor for each mapping, and cannot leave room for a file to grow.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


class _Memory:
    """Read-only bytes for `np.asarray`, whose result keeps this object, and so `owners`, alive."""

    def __init__(self, address: int, size: int, owners: object = None) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1"}
        self._owners = owners


class MappedShard:
    """`room` bytes of a shard, of which the first `size` are known to be in the file."""

    def __init__(self, fd: int, shard_map: RecordMap, room: int, journal: str) -> None:
        self.journal = journal
        head = os.pread(fd, HEAD.size, 0)
        self.witness = len(head) - len(head.lstrip(b"\0"))
        """The position of a byte that is not 0 until retention deletes the shard and zeroes it."""
        self.address: int = _libc.mmap(None, room, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        memory = _Memory(self.address, room)
        weakref.finalize(memory, _libc.munmap, self.address, room).atexit = False
        self.data: Array = np.asarray(memory)
        if shard_map.size // (shard_map.end - shard_map.first) < _LARGE_RECORD:
            # Otherwise the kernel reads ahead of each record on a cold disk.
            _libc.madvise(self.address, room, mmap.MADV_RANDOM)
        self.inode = shard_map.inode
        self.cover(shard_map)

    def cover(self, shard_map: RecordMap) -> None:
        self.size = shard_map.size
        self.table = shard_map.table(_MOST_RUNS)
        if self.table is not None:
            self.table[1] += self.address


class MappedRecords(Scattered):
    """Records in mapped shards. If a shard was zeroed during a copy, `emptied` is called with the lowest offset."""

    witnesses: Array
    offsets: Array
    emptied: Callable[[int], None]

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)  # a frozen dataclass's __init__ is slow enough to show in a replay's draw

    def will_need(self) -> None:
        """Has the kernel begin to fetch them all."""
        ends = self.data.ctypes.data + self.starts + self.sizes
        pages = (ends - self.sizes) & -mmap.PAGESIZE
        for page, size in zip(pages.tolist(), (ends - pages).tolist(), strict=True):
            _libc.madvise(page, size, mmap.MADV_WILLNEED)

    def confirm(self) -> None:
        if 0 in self.data[self.witnesses].tobytes():
            self.emptied(int(self.offsets.min()))


class ShardSpace:
    """Never changes, so threads may share it. `mappings` come oldest first. It is `partial` if one has no table."""

    def __init__(self, mappings: list[MappedShard]) -> None:
        tables = [mapping.table for mapping in mappings if mapping.table is not None]
        self.partial = len(tables) < len(mappings)
        low = min((mapping.address for mapping in mappings), default=0)
        high = max((mapping.address + mapping.size for mapping in mappings), default=0)
        self._space = np.asarray(_Memory(low, high - low, mappings)) if mappings else np.empty(0, np.uint8)
        self._firsts, positions, self._sizes = np.concatenate([np.zeros((3, 1), np.int64), *tables], axis=1)
        self._bounds = self._firsts[1:]
        self._positions = positions - low
        self._witnesses = np.array([mapping.address + mapping.witness - low for mapping in mappings], np.int64)
        self._shards = np.repeat(np.arange(len(tables)), [table.shape[1] for table in tables])  # of each run
        self._oldest = mappings[0].journal if mappings else None
        self._checked = time.monotonic()

    def is_current(self, no_new_repair: Callable[[], bool]) -> bool:
        """Whether a moment ago no shard was deleted or repaired. On a full tmpfs, touching a zeroed one is SIGBUS."""
        now = time.monotonic()
        if self._oldest is None or now - self._checked < reclaim.PERIOD / 2:
            return True
        self._checked = now
        return os.access(self._oldest, os.F_OK) and no_new_repair()

    def locate(self, offsets: Array, emptied: Callable[[int], None]) -> MappedRecords:
        """A record that is not mapped has size 0."""
        runs = self._bounds.searchsorted(offsets, "right")
        sizes = self._sizes[runs]
        starts = self._positions[runs] + (offsets - self._firsts[runs]) * sizes
        witnesses = self._witnesses
        if len(witnesses) > _FEW_SHARDS and len(self._shards):
            witnesses = witnesses[self._shards[runs - 1]]
        return MappedRecords(
            data=self._space, starts=starts, sizes=sizes, witnesses=witnesses, offsets=offsets, emptied=emptied
        )
