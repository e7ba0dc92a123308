"""A lower bound on a complete shard's age, for retention. A wrong clock may make it too low, but never too high.

The header of the next journal says when a shard's last commit was made. If that was in this boot, the uptime gives the
age, and the wall clock plays no part. Otherwise both the stored time and the present one have to be plausible.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tfstream.errors import CorruptionError
from tfstream.store.format import shard_files
from tfstream.store.format.layout import JOURNAL, StreamFolder
from tfstream.store.fs import clock
from tfstream.store.fs.clock import SECOND

_SETTLING = 600 * SECOND  # how long the wall clock must run without a jump before retention believes it
_JUMP = 2 * SECOND


@dataclass(frozen=True)
class _Moment:
    """A shard's last commit, by both clocks. `boot` is empty if the uptime is not known."""

    time: int
    boot: bytes = b""
    uptime: int = 0


class ShardAges:
    """For one stream, on one thread. Shards are asked for oldest first. All times are in nanoseconds."""

    def __init__(self, folder: StreamFolder) -> None:
        self._folder = folder
        self._steady_since = clock.uptime()
        self._offset: int | None = None  # of the wall clock from the uptime
        # Caches of one entry each: retention asks for the oldest shard again and again.
        self._uptimes: dict[int, int] = {}
        self._times: dict[int, int | None] = {}
        self._boot_ends: dict[bytes, _Moment] = {}

    def of(self, first: int, end: int, seen: int, now: int, max_age: int) -> int:
        """The age of the shard of the offsets from `first` up to `end`.

        The shard was known to be complete at the uptime `seen`. `now` is the wall clock.
        """
        uptime = clock.uptime()
        self._watch_for_jump(now, uptime)
        if first in self._uptimes:
            return uptime - self._uptimes[first]
        moment = self._moment(first, end)
        if moment.boot == clock.BOOT and moment.uptime <= uptime:
            self._uptimes = {first: moment.uptime}
            return uptime - moment.uptime
        running = uptime - seen
        if first not in self._times:
            self._times = {first: self._time(first, moment, now)}
        if (stored := self._times[first]) is None:
            return running
        if uptime - self._steady_since < min(max_age, _SETTLING):
            now = min(now, self._boot_end(first, moment).time + running)
        return max(running, now - stored)

    def _watch_for_jump(self, now: int, uptime: int) -> None:
        if self._offset is not None and abs(now - uptime - self._offset) > _JUMP:
            self._steady_since = uptime
            self._times.clear()
        self._offset = now - uptime

    def _time(self, first: int, moment: _Moment, now: int) -> int | None:
        """A plausible time that is not before the shard's last commit: its own, or else a later shard's."""
        floor = clock.EARLIEST
        with contextlib.suppress(CorruptionError):
            if (before := shard_files.open_journal(self._folder, first).header.time) <= now:
                floor = max(floor, before)
        corrected = 0
        if moment.boot:  # the clock may have been set later in that boot
            last = self._boot_end(first, moment)
            corrected = last.time - (last.uptime - moment.uptime)
        for shard, later in self._moments(first):
            stored = later.time if later.time <= now else self._modified(shard)
            if plausible := [time for time in (stored, corrected) if floor < time <= now]:
                return max(plausible)
        return None

    def _boot_end(self, first: int, moment: _Moment) -> _Moment:
        """The newest complete shard's last commit in the same boot as `moment`."""
        if moment.boot not in self._boot_ends:
            last = moment
            for _, later in self._moments(first):
                if later.boot != moment.boot:
                    break
                last = later
            self._boot_ends = {moment.boot: last}
        return self._boot_ends[moment.boot]

    def _moments(self, first: int) -> Iterator[tuple[int, _Moment]]:
        """The first offset and the last commit of each complete shard from `first` on."""
        for end in self._folder.scan()[JOURNAL]:
            if end > first:
                yield first, self._moment(first, end)
                first = end

    def _moment(self, first: int, end: int) -> _Moment:
        try:
            header = shard_files.open_journal(self._folder, end).header
        except (CorruptionError, FileNotFoundError):
            return _Moment(self._modified(first))
        return _Moment(header.time, header.boot, header.uptime)

    def _modified(self, first: int) -> int:
        return self._folder.file(first, JOURNAL).stat().st_mtime_ns
