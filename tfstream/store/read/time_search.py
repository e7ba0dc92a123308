"""Finds the offset of a time, in a stream whose writer's clock may have been set back.

Commit times never fall within a shard. When the clock goes back, the writer begins a new shard and notes a `Setback`.
So the stream is a few runs of shards, each in the order of time. Where two runs overlap, one had a wrong clock.
"""

from __future__ import annotations

import bisect
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.journal import ShardSummary
from tfstream.store.read.commit_index import CommitIndex, JournalBytes


@dataclass(frozen=True)
class TimeSearch:
    firsts: Sequence[int]  # of the shards
    end: int  # of the stream
    summary_of: Callable[[int], ShardSummary]  # serves all shards but the newest
    commits_of: Callable[[int], AbstractContextManager[tuple[CommitIndex, JournalBytes]]]

    def offset_at(self, time_ns: int) -> int:
        """The first offset that was committed at or after this time. It is too low if that sample was deleted."""
        with self.commits_of(self.firsts[-1]) as (newest, _):
            setbacks = [each for each in newest.setbacks if each.offset > self.firsts[0]]
        edges = [0, *(bisect.bisect_left(self.firsts, each.offset) for each in setbacks), len(self.firsts)]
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
        earlier = setback.offset - max(self.firsts[run[0]], self._search(setback.after + 1, run))
        return earlier <= self._search(setback.before, following) - setback.offset

    def _search(self, time_ns: int, run: range) -> int:
        """As `offset_at`, within one run of shards."""
        place = bisect.bisect_left(self.firsts, time_ns, run[0], run[-1], key=lambda f: self.summary_of(f).ended)
        with self.commits_of(self.firsts[place]) as (index, file):
            before = index.previous_time
            if index.earliest < before and (place or before > time.time_ns()):
                before = index.earliest  # the clock was set back here
            if before < time_ns:
                return index.first_since(file, time_ns, self.end)
        return self.summary_of(self.firsts[place - 1]).end if place else 0
