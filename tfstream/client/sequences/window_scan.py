"""Finds the windows of a range in the order in which they become whole, which is at their last step.

Between calls it holds only the last steps of each open sequence: as many as a window needs, or one for whole episodes.
The windows that it finds do not depend on how the range is cut into calls, or on where a scan was resumed.
Steps are linked by the rule in `linker`, except that a window is not taken back when its id clashes later.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfstream.client.episodes import report_repeats
from tfstream.client.sequences.linker import find
from tfstream.client.sequences.window import Window, step_runs
from tfstream.client.sources.feed import Feed
from tfstream.errors import ExpiredError
from tfstream.schema.batch import Array
from tfstream.store.state import STEP

HORIZON = 1 << 20
"""A sequence that needs a step more than so many offsets back is *idle*, as that of a dead actor becomes.

It holds back neither retention nor a resume. Should it go on after all, the scan looks for its earlier steps.
"""
SCAN_STEPS = 1 << 16  # the most to read at once
_NEVER = 1 << 62


class Lookback(NamedTuple):
    """What a scan that starts at some offset needs of the steps before it."""

    needed: int  # the oldest step of any open sequence that is not idle
    idle: bool  # whether there may be idle sequences before that


class _Steps(NamedTuple):
    """Steps as columns, sorted by id and then by offset."""

    ids: Array
    counters: Array
    offsets: Array
    last: Array
    since: Array  # the oldest offset that the sequence needs after this step
    mixed: Array  # two sequences have been seen to run under this id
    headless: Array  # the sequence does not start at 0, and no step is known before those that are linked to this one

    @classmethod
    def of(cls, offsets: Array, steps: Array) -> _Steps:
        counters = steps["step"]
        return cls(steps["episode_id"], counters, offsets, steps["is_last"], offsets, offsets < 0, counters > 0)

    def take(self, rows: Array) -> _Steps:
        return _Steps(*(column[rows] for column in self))


@dataclass
class Found:
    """The windows that became whole from `start` up to `stop`. Window i has the steps `pool[low[i] : high[i] + 1]`."""

    window: Window
    start: int
    stop: int
    pool: Array  # offsets
    low: Array
    current: Array  # the place of each window's current step in `pool`
    high: Array
    needs: tuple[Array, Array]  # each pair is an offset, and the last offset at which a resume needs it
    idle_after: int  # the offset after which some sequence has been idle

    def __len__(self) -> int:
        return len(self.current)

    @functools.cached_property
    def whole_at(self) -> Array:
        offsets: Array = self.pool[self.high]
        return offsets

    @functools.cached_property
    def padding(self) -> Array:
        """The steps that each window lacks at its end. It orders the windows that one last step makes whole."""
        missing: Array = np.maximum(0, self.window.after - (self.high - self.current))
        return missing

    def rows(self, which: Array) -> Array:
        """A row of offsets for each of these windows. Those of whole episodes are the items of an object array."""
        low, high = self.low[which], self.high[which]
        if self.window.whole_episodes:
            episodes = (self.pool[a : b + 1].copy() for a, b in zip(low.tolist(), high.tolist(), strict=True))
            return np.fromiter(episodes, object, len(which))
        places = self.current[which, None] + np.arange(-self.window.before, self.window.after + 1)
        rows: Array = self.pool[np.clip(places, low[:, None], high[:, None])]
        return rows

    def links(self) -> tuple[Array, Array]:
        """Each pair of steps that follow each other in a window."""
        size = len(self.pool)
        inside = np.cumsum(np.bincount(self.low, minlength=size) - np.bincount(self.high, minlength=size))
        places = np.flatnonzero(inside)
        return self.pool[places], self.pool[places + 1]

    def lookback(self, offsets: Array) -> tuple[Array, Array]:
        """The two parts of the `Lookback` at each of these offsets, which lie from `start` to `stop`."""
        until, oldest = self._oldest_needed
        return np.minimum(offsets, oldest[np.searchsorted(until, offsets)]), offsets > self.idle_after

    @functools.cached_property
    def _oldest_needed(self) -> tuple[Array, Array]:
        since, until = self.needs
        order = np.argsort(until)
        return until[order], np.minimum.accumulate(np.append(since[order], _NEVER)[::-1])[::-1]


class WindowScan:
    """Scans from `start`. Windows have no step before `floor`. A call that raised can be repeated."""

    def __init__(self, feed: Feed, window: Window, floor: int, start: int, lookback: Lookback, strict: bool) -> None:
        """With `strict`, a window that has lost a step which `lookback` needs is an `ExpiredError`."""
        self.offset = start  # the next to scan
        self._feed = feed
        self._window = window
        self._floor = floor
        self._needed = max(floor, lookback.needed)
        self._strict = strict
        self._held: _Steps | None = None  # None until the steps before `start` have been read
        self._known_from = self._needed if lookback.idle else floor  # open sequences before it may be unknown
        self._lost_before = 0  # retention had deleted needed steps before this offset
        self._idle_after = -1 if lookback.idle else _NEVER
        self._memory = HORIZON  # a sequence that is silent for so many offsets is forgotten
        self._reported = False

    def scan(self, start: int, run: Array) -> Found:
        """Takes the steps (dtype `STEP`) from `start`, which is `offset` or the end of a gap there."""
        stop = start + len(run)
        new = _Steps.of(np.arange(start, stop), run)
        if self._held is None:
            self._recall(self._needed)
        while True:
            assert self._held is not None
            steps, heads = self._link(self._held, new)
            low, current, high, unexplained = self._windows(steps, heads, start)
            if not (unexplained and self._look_further()):
                break
        if unexplained and self._strict and self._lost_before and start <= self._lost_before + HORIZON:
            raise ExpiredError(
                f"{self._feed}: retention has deleted offsets {self._needed} up to {self._lost_before}, "
                f"where windows that end after {start} begin. To go on without them, add on_gap='skip'",
                self._needed,
                self._lost_before,
            )
        pool = steps.offsets
        if self._window.whole_episodes:
            pool, low, high = self._episodes(steps, low, high, start)
            current = low
        needs = self._needs(steps, stop)
        found = Found(self._window, self.offset, stop, pool, low, current, high, needs, self._idle_after)
        self._held, forgot = self._to_hold(steps, heads, stop - self._memory)
        if forgot:
            self._known_from = max(self._known_from, stop - self._memory)
        self.offset = stop
        return found

    def _link(self, held: _Steps, new: _Steps) -> tuple[_Steps, Array]:
        """All these steps, and for each the row of the first step that is linked to it."""
        steps = _Steps(*map(np.concatenate, zip(held, new, strict=True)))
        ids, counters, offsets, last, since, mixed, headless = steps.take(np.argsort(steps.ids, kind="stable"))
        rows = np.arange(len(ids))
        follows = ids == _previous(ids)
        follows[0] = False
        running = follows & ~_previous(last)
        rises = counters - _previous(counters)

        # From a clash on, an id is mixed. It needs the step before the clash, so that a resume finds the clash too.
        near = follows & (offsets - _previous(offsets) <= HORIZON)
        clashes = near & running & (rises <= 0)
        mixed_since = since
        if clashes.any() or mixed.any():
            self._report(ids[clashes], counters[clashes], offsets[clashes])
            latest = _latest(clashes | mixed)
            mixed_since = np.where(clashes, _previous(offsets), since)[latest]
            mixed = latest >= _latest(~near)

        heads = _latest(~(running & (rises == 1)) | mixed)
        if self._window.whole_episodes:
            from_zero = (counters == 0) | ((since < offsets) & ~mixed)  # a held step stands for its episode so far
            since = np.where(from_zero[heads], since[heads], offsets)
        else:
            since = offsets[np.maximum(heads, rows - max(0, self._window.span - 2))]
        since = np.where(mixed, mixed_since, since)
        return _Steps(ids, counters, offsets, last, since, mixed, (headless & ~follows)[heads]), heads

    def _windows(self, steps: _Steps, heads: Array, start: int) -> tuple[Array, Array, Array, bool]:
        """The rows of the first, current and last step of each new window, and whether unknown steps may make more."""
        window = self._window
        high = np.flatnonzero((steps.offsets >= start) & (steps.last | (not window.whole_episodes)))
        high = high[np.argsort(steps.offsets[high])]
        if window.whole_episodes:
            complete = (steps.counters[high] == 0) | ((steps.since[high] < steps.offsets[high]) & ~steps.mixed[high])
            unexplained = steps.headless[high[~complete]].any()
            high = high[complete]
            return heads[high], heads[high], high, bool(unexplained)

        # A step ends the window of the step `after` before it. With padding, a last step ends those of later steps too.
        lags = np.full(len(high), window.after)
        if window.pad:
            farthest = np.maximum(steps.counters[high], high - heads[high]).clip(max=window.after)
            counts = np.where(steps.last[high], farthest + 1, 1)
            lags = np.repeat(np.where(steps.last[high], farthest, lags) + np.cumsum(counts) - counts, counts)
            lags -= np.arange(len(lags))
            high = np.repeat(high, counts)
        counters = steps.counters[high] - lags
        wanted = counters % window.stride == 0
        high, current, counters = high[wanted], (high - lags)[wanted], counters[wanted]
        at_head = window.pad & (counters >= 0) & (counters < window.before)  # padding stands only before step 0
        low = current - np.where(at_head, counters, window.before)
        whole = low >= heads[high]
        unexplained = (~whole & steps.headless[high] & (counters >= current - low)).any()
        return low[whole], current[whole], high[whole], bool(unexplained)

    def _episodes(self, steps: _Steps, low: Array, high: Array, start: int) -> tuple[Array, Array, Array]:
        """A pool with these episodes' offsets, and where each begins and ends in it."""
        lengths = steps.counters[high] + 1
        ends = np.cumsum(lengths)
        begins = ends - lengths
        rows = np.arange(lengths.sum()) + np.repeat(high + 1 - ends, lengths)
        pool = steps.offsets[rows.clip(0)]  # right for the steps from `low` on; the earlier ones are read again
        older = np.flatnonzero(steps.offsets[low] < start)
        if not len(older):
            return pool, begins, ends - 1
        older = older[np.argsort(low[older])]  # and so by id
        ids, firsts, held = steps.ids[low[older]], steps.since[low[older]], steps.counters[low[older]]
        missing = np.zeros(len(pool), bool)
        for begin, count in zip(begins[older].tolist(), held.tolist(), strict=True):
            missing[begin : begin + count] = True
        gone = expected = int(firsts.min())
        for first, run in step_runs(self._feed, self._window.by, expected, int(steps.offsets[low[older]].max())):
            if first > expected:
                gone = expected
            expected = first + len(run)
            known, places = find(ids, run["episode_id"])
            offsets, places, counters = np.flatnonzero(known) + first, places[known], run["step"][known]
            own = (offsets >= firsts[places]) & (counters < held[places])
            filled = begins[older[places[own]]] + counters[own]
            pool[filled] = offsets[own]
            missing[filled] = False
        # An episode that has lost a step keeps its place in the order. Fetching it finds the gap.
        pool[missing] = expected if expected < steps.offsets[low[older]].max() else gone
        return pool, begins, ends - 1

    def _needs(self, steps: _Steps, stop: int) -> tuple[Array, Array]:
        """`Found.needs`. Also notes when the first sequence became idle."""
        ends_id = np.append(steps.ids[1:] != steps.ids[:-1], True)
        is_open = ~steps.last | steps.mixed
        since = steps.since[is_open]
        following = np.where(ends_id, _NEVER, np.roll(steps.offsets, -1))[is_open]
        expiry = since + HORIZON
        self._idle_after = int(expiry[expiry < np.minimum(following, stop)].min(initial=self._idle_after))
        return since, np.minimum(following, expiry)

    def _to_hold(self, steps: _Steps, heads: Array, oldest: int) -> tuple[_Steps, bool]:
        """The steps that later windows may need, and whether a sequence that is silent since `oldest` is left out."""
        tails = np.flatnonzero(np.append(steps.ids[1:] != steps.ids[:-1], True) & (~steps.last | steps.mixed))
        recent = steps.offsets[tails] >= oldest
        tails = tails[recent]
        counts = np.minimum(tails - heads[tails] + 1, max(1, self._window.span - 1))
        rows = np.arange(counts.sum()) + np.repeat(tails + 1 - np.cumsum(counts), counts)
        return steps.take(rows), not recent.all()

    def _recall(self, start: int) -> None:
        """Rebuilds the held steps from those that are stored from `start` on."""
        held = _Steps.of(np.empty(0, np.int64), np.empty(0, STEP))
        for first, run in step_runs(self._feed, self._window.by, start, self.offset):
            held, _ = self._to_hold(*self._link(held, _Steps.of(np.arange(first, first + len(run)), run)), 0)
        if self._held is None and (first := self._first()) > start and start < self.offset:
            self._lost_before = min(first, self.offset)
        self._held = held

    def _look_further(self) -> bool:
        """Recalls steps from twice as far back, unless no more can be known."""
        oldest = max(self._floor, self._first())
        if self._known_from <= oldest:
            return False
        start = max(oldest, self.offset - max(SCAN_STEPS, 2 * (self.offset - self._known_from)))
        self._recall(start)
        self._known_from = start
        self._memory = max(self._memory, 2 * (self.offset - start))  # or the same steps would be read again and again
        return True

    def _first(self) -> int:
        state = self._feed.source.state
        return state.first if state else 0

    def _report(self, ids: Array, counters: Array, offsets: Array) -> None:
        if len(ids) and not self._reported:
            self._reported = True
            row = offsets.argmin()
            report_repeats(self._feed, len(ids), ids[row], counters[row], offsets[row], self._window.by)


def _previous(column: Array) -> Array:
    """Each row's predecessor. The first row has itself."""
    return np.concatenate((column[:1], column[:-1]))


def _latest(marked: Array) -> Array:
    """For each row, the last marked row up to it, or -1."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))
