"""Finds the offset of a time, in a stream whose writer's clock may have been set back.

Commit times never fall within a shard. When the clock goes back, the writer begins a new shard and notes a `Setback`.
So the stream is a few runs of shards, each in the order of time. Where two runs overlap, one had a wrong clock.
"""

from __future__ import annotations

import bisect
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from tfstream.store.format import journal_pb2 as pb
from tfstream.store.read.episode_steps import OpenJournal
from tfstream.store.read.summary_cache import Summary


class TimeSearch:
    """`firsts` are the shards' first offsets. `summary_of` serves all shards but the newest."""

    def __init__(
        self,
        firsts: Sequence[int],
        end: int,
        summary_of: Callable[[int], Summary],
        opened: Callable[[int], OpenJournal],
    ) -> None:
        self._firsts = firsts
        self._end = end
        self._summary_of = summary_of
        self._opened = opened

    def offset_at(self, time_ns: int) -> int:
        """The first offset that was committed at or after this time. It is too low if that sample was deleted."""
        with closing(self._opened(self._firsts[-1])) as file:
            setbacks = [each for each in file.journal.header.setbacks if each.offset > self._firsts[0]]
        edges = [0, *(bisect.bisect_left(self._firsts, each.offset) for each in setbacks), len(self._firsts)]
        runs = list(map(range, edges, edges[1:]))
        for setback, run, following in zip(setbacks, runs, runs[1:], strict=False):
            if not run or not following:  # an archive may lack shards
                continue
            overlaps = time_ns > setback.after
            if time_ns <= setback.before and not (overlaps and self._was_ahead(setback, run, following)):
                return self._search(time_ns, run)
        return self._search(time_ns, next(run for run in reversed(runs) if run))

    def _was_ahead(self, setback: pb.Setback, run: range, following: range) -> bool:
        """Whether the clock was wrong before it was set back, and not after. The side with fewer samples was wrong."""
        if setback.before > time.time_ns():
            return True
        earlier = setback.offset - max(self._firsts[run[0]], self._search(setback.after + 1, run))
        return earlier <= self._search(setback.before, following) - setback.offset

    def _search(self, time_ns: int, run: range) -> int:
        firsts = self._firsts
        place = bisect.bisect_left(firsts, time_ns, run[0], run[-1], key=lambda f: self._summary_of(f)[0].ended)
        with closing(self._opened(firsts[place])) as file:
            journal = file.journal
            before = journal.header.time  # of the last commit before this journal
            if journal.earliest < before and (place or before > time.time_ns()):
                before = journal.earliest  # the clock was set back here
            if before < time_ns:
                return self._first_since(time_ns, file)
        return self._summary_of(firsts[place - 1])[1].end if place else 0

    def _first_since(self, time_ns: int, file: OpenJournal) -> int:
        """The first offset that this journal committed at or after the time, or where it ends."""
        journal = file.journal
        for commit in journal.feed(file.rest(), self._end):
            if commit.time >= time_ns:
                return commit.first
        if journal.map.end < self._end and not journal.complete:
            raise journal.damage("an entry is damaged")
        return min(journal.map.end, self._end)
