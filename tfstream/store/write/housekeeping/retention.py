"""Deletes sealed shards, oldest first. The newest journal is never deleted, so offsets are never reused."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections import deque

from tfstream.store.format.layout import COLUMNS, EXPIRED, INDEX, JOURNAL, OPEN, SEALED, StreamFolder
from tfstream.store.fs import clock, named_readers
from tfstream.store.fs.disk import Disk
from tfstream.store.fs.reclaim import Reclaimer
from tfstream.store.policy import Policy
from tfstream.store.write.housekeeping.shard_age import ShardAges
from tfstream.text import logger

log = logger("tfstream.store")

_SHORTEST_POLL = 1.0  # seconds
_LONGEST_POLL = 120.0  # the wall clock may be set, and nothing announces a named reader's commit


def delete(folder: StreamFolder, first: int, disk: Disk, reclaimer: Reclaimer | None = None) -> None:
    """Deletes a shard. Renaming its journal is the moment of deletion, and tells recovery to remove the rest.

    With no `reclaimer`, files that readers still have are emptied at once.
    """
    if reclaimer is None:
        with contextlib.closing(Reclaimer()) as own:
            return delete(folder, first, disk, own)
    if folder.file(first, JOURNAL).exists():
        disk.rename(folder.file(first, JOURNAL), folder.file(first, EXPIRED))
    disk.sync_folder(folder.path)
    for suffix in (SEALED, OPEN, INDEX, COLUMNS):
        with reclaimer.deleting(folder.file(first, suffix)):
            disk.unlink(folder.file(first, suffix))
    disk.sync_folder(folder.path)
    with reclaimer.deleting(folder.file(first, EXPIRED)):
        disk.unlink(folder.file(first, EXPIRED))


def resume(folder: StreamFolder, disk: Disk) -> None:
    """Completes deletions that a crash or an error cut short, or that a tfstream made which knew no column files."""
    files = folder.scan()
    for first in files[EXPIRED]:
        delete(folder, first, disk)
    for first in set(files[COLUMNS]).difference(files[JOURNAL]):
        disk.unlink(folder.file(first, COLUMNS))


class Retention:
    """The sealed shards of one stream, and the rule for which of them are deleted."""

    def __init__(self, folder: StreamFolder, disk: Disk) -> None:
        self._folder = folder
        self._disk = disk
        self._sizes: deque[tuple[int, int, int]] = deque()  # first offset, size, and the uptime when counted
        self._absent: list[str] = []  # the readers of `wait_for` that the last warning named
        self._overdue = (-1, 0.0)  # a shard that only waits for named readers, and since when
        self._ages = ShardAges(folder)
        self.reclaimer = Reclaimer()
        self.stored_bytes = 0
        """The size of the sealed shards, with their indexes, column files and journals."""
        self.end = 0
        """Every shard below this offset has been counted."""
        self.recheck_in: float | None = None
        """In how many seconds to call `apply` again, if the passing of time can change its answer."""

    @property
    def first(self) -> int:
        """The stream's first offset."""
        return self._sizes[0][0] if self._sizes else self.end

    def count(self, firsts: list[int]) -> None:
        """Takes note of shards. The last of `firsts` is not sealed; it only marks where the one before ends."""
        for first in firsts[:-1]:
            if first >= self.end:
                size = self._size(first)
                self._sizes.append((first, size, clock.uptime()))
                self.stored_bytes += size
        self.end = max(self.end, firsts[-1])

    def measure_again(self) -> None:
        """Call when the files of sealed shards were replaced, or a missing shard was put back."""
        seen = {first: uptime for first, _, uptime in self._sizes}
        firsts = [first for first in self._folder.scan()[JOURNAL] if first < self.end]
        self._sizes = deque((first, self._size(first), seen.get(first) or clock.uptime()) for first in firsts)
        self.stored_bytes = sum(size for _, size, _ in self._sizes)

    def apply(self, policy: Policy, now_ns: int, open_bytes: int, *, released: int, held: int | None) -> int:
        """Deletes what the policy no longer keeps, and all below `released`, but nothing from `held` on.

        Returns the number of shards deleted.
        """
        deleted = 0
        self.recheck_in = None
        while self._sizes:
            first, size, seen = self._sizes[0]
            end = self._sizes[1][0] if len(self._sizes) > 1 else self.end
            too_large = policy.keep_bytes is not None and self.stored_bytes + open_bytes > policy.keep_bytes
            if held is not None and end > held:
                break
            if not (end <= released or too_large or self._too_old(policy, now_ns, first, end, seen)):
                break
            delete(self._folder, first, self._disk, self.reclaimer)
            level = logging.DEBUG if end <= released else logging.INFO
            log.log(level, "%s: deleted offsets %d to %d", self._folder.name, first, end)
            self._sizes.popleft()
            self.stored_bytes -= size
            deleted += 1
        return deleted

    def _size(self, first: int) -> int:
        size = 0
        for suffix in (SEALED, INDEX, COLUMNS, JOURNAL):
            with contextlib.suppress(FileNotFoundError):
                size += os.stat(self._folder.file_path(first, suffix)).st_size
        return size

    def _too_old(self, policy: Policy, now_ns: int, first: int, end: int, seen: int) -> bool:
        """If the shard is kept for the moment, also sets `recheck_in`."""
        if policy.keep_age is None:
            return False
        max_age = int(policy.keep_age * clock.SECOND)
        try:
            left = max_age - self._ages.of(first, end, seen, now_ns, max_age)
        except FileNotFoundError:
            if self._folder.file(first, JOURNAL).exists():
                raise
            return True  # its deletion was begun
        if left >= 0:
            seconds = left / clock.SECOND
        elif self._readers_have_passed(policy.wait_for, end):
            return True
        else:
            if self._overdue[0] != first:
                self._overdue = (first, time.monotonic())
            seconds = (time.monotonic() - self._overdue[1]) / 4  # backoff: a reader may stay away for weeks
        self.recheck_in = max(_SHORTEST_POLL, min(seconds, _LONGEST_POLL))
        return False

    def _readers_have_passed(self, names: tuple[str, ...], end: int) -> bool:
        readers = named_readers.committed(self._folder) if names else {}
        absent = [name for name in names if name not in readers]
        if absent and absent != self._absent:
            log.warning(
                "%s: retention.max_age deletes nothing, because %s of retention.wait_for never committed here",
                self._folder.name,
                ", ".join(absent),
            )
        self._absent = absent
        return not absent and all(readers[name][0] >= end for name in names)
