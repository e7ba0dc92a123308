"""Goes through one source in order, and judges its samples or windows by the condition, a stretch at a time.

Stretches start small and grow, so that little work is lost when the condition changes after every batch.
A walk moves on only when a step returns, so a step that raised can be repeated.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfstream.client.reader.gaps import Gap, Gaps, between
from tfstream.client.reader.position import Mark
from tfstream.client.reader.query import Query
from tfstream.client.reader.source_range import SourceRange
from tfstream.client.selection.selector import Selector
from tfstream.client.sequences.window import step_runs
from tfstream.client.sequences.window_scan import SCAN_STEPS, Found, Lookback, WindowScan
from tfstream.errors import CorruptionError
from tfstream.schema.batch import Array

FIRST_STRETCH = 1024
_LONGEST_STRETCH = 1 << 17  # in samples, or in the steps of windows
_CACHED_STEPS = 1 << 19  # of windows that were found, for a change of the condition
_APART = 4096  # current steps that are further apart are judged separately


class Stretch(NamedTuple):
    offsets: Array  # of each sample, or of each window's current step
    chosen: Array  # the sorted indexes of those that are selected
    found: Found | None = None
    first: int = 0  # the index in `found` of the first window


class Walk(ABC):
    """Everything before `offset` has been judged."""

    def __init__(self, part: SourceRange, gaps: Gaps, query: Query, mark: Mark) -> None:
        self._part = part
        self._gaps = gaps
        self._selector: Selector | None = None
        self._selector_for = 0, 0  # its `annotations_at` and `floor`
        self.rewind(query, mark, FIRST_STRETCH)

    def rewind(self, query: Query, mark: Mark, stretch: int) -> None:
        """Goes back to a mark, to judge by another condition from there."""
        self.query = query
        self.offset = mark.offset
        self._size = stretch

    def step(self, end: int) -> Stretch | None:
        """Judges some of what lies before `end`. What comes before a damaged record is judged before that raises."""
        try:
            stretch = self._step(end)
        except CorruptionError:
            if self._size == 1:
                raise
            self._size = max(1, self._size // 8)
            return None
        if stretch is not None and len(stretch.offsets) >= self._size:
            self._size = min(4 * self._size, _LONGEST_STRETCH)
        return stretch

    def rest(self) -> Iterator[Stretch]:
        """All that is left of a range that is stored."""
        while self.offset < (end := self._part.available()[0]):
            if (stretch := self.step(end)) is not None:
                yield stretch

    @abstractmethod
    def items(self, stretch: Stretch) -> tuple[Array, Array]:
        """The chosen draws, in batch offsets, and a row of `Mark` after each. Their `skipped` is left at 0."""

    @abstractmethod
    def mark(self) -> Mark:
        """The mark at `offset`, once all of the range is judged."""

    def explain(self) -> str:
        """Why nothing is selected, if the condition has judged samples and matched none. Otherwise empty."""
        selector = self._selector
        return selector.explain() if selector and selector.judged and not selector.selected else ""

    def release(self, offset: int) -> None:  # noqa: B027
        """Promises that no rewind goes back before this offset."""

    @abstractmethod
    def _step(self, end: int) -> Stretch | None: ...

    def _episodes_from(self, start: int) -> int:
        """The offset from which the facts of episodes must be known, to judge the samples from `start` on."""
        return 0

    def _verdicts(self, start: int, stop: int, judge_by: int) -> tuple[Array, list[Gap]]:
        """Whether each of these offsets is selected, and those that are gone. They count as selected."""
        verdicts = np.ones(stop - start, bool)
        if self.query.condition is None:
            return verdicts, []
        arguments = self._part.annotations or 0, self._episodes_from(start)
        if self._selector is None or self._selector_for != arguments:
            self._selector = Selector(self._part.feed, *arguments)
            self._selector_for = arguments
        masks = list(self._selector.masks(self.query.condition, start, stop, judge_by))
        for first, mask in masks:
            verdicts[first - start : first - start + len(mask)] = mask
        gone = between(masks, start, stop)
        self._gaps.learn(gone)
        return verdicts, gone


class SampleWalk(Walk):
    def _step(self, end: int) -> Stretch | None:
        start, stop = self._gaps.next_run(self.offset, end)
        self.offset = start
        offsets = np.arange(start, min(stop, start + self._size))
        if not len(offsets):
            return None
        stop = start + len(offsets)
        verdicts, gone = self._verdicts(start, stop, end)
        if gone:
            return None
        if len(orphans := self._gaps.orphans(start, stop) - start):
            offsets = np.delete(offsets, orphans)
            verdicts = np.delete(verdicts, orphans)
        self.offset = stop
        return Stretch(offsets, np.flatnonzero(verdicts))

    def items(self, stretch: Stretch) -> tuple[Array, Array]:
        offsets = stretch.offsets[stretch.chosen]
        marks = np.zeros((len(offsets), len(Mark._fields)), np.int64)
        marks[:, 0] = offsets + 1
        return offsets + self._part.feed.base, marks

    def mark(self) -> Mark:
        return Mark(self.offset)


class WindowWalk(Walk):
    """A window's place is the offset at which it became whole. The first `_given` windows at `offset` are judged."""

    def __init__(self, part: SourceRange, gaps: Gaps, query: Query, mark: Mark, floor: int, strict: bool) -> None:
        self._floor = floor
        self._strict = strict
        self._oldest_episode = mark.needed
        self._found: deque[Found] = deque()  # consecutive, and the last ends where the scan is
        super().__init__(part, gaps, query, mark)

    def rewind(self, query: Query, mark: Mark, stretch: int) -> None:
        assert query.window is not None
        super().rewind(query, mark, stretch)
        self._given = mark.given
        self._window = query.window
        if not (self._found and self._found[0].start <= mark.offset <= self._found[-1].stop):
            self._found.clear()
            self._began = mark
            lookback = Lookback(mark.needed, bool(mark.idle))
            self._scan = WindowScan(self._part.feed, query.window, self._floor, mark.offset, lookback, self._strict)
            self._scan_size = FIRST_STRETCH

    def release(self, offset: int) -> None:
        while len(self._found) > 1 and self._found[0].stop <= min(offset, self.offset):
            self._found.popleft()

    def _step(self, end: int) -> Stretch | None:
        found = next((each for each in self._found if each.stop > self.offset), None)
        if found is None:
            self._scan_on(end)
            return None
        low, high = np.searchsorted(found.whole_at, [self.offset, self.offset + 1])
        first = int(low + np.searchsorted(found.padding[low:high], self._given))
        stop = min(len(found), first + max(1, min(self._size, 4 * _LONGEST_STRETCH // self._window.span)))
        offsets = found.pool[found.current[first:stop]]
        judge_by = end if self.query.needs_end else found.stop
        condition = self.query.condition
        if self._window.whole_episodes and condition is not None and condition.names_fields and first < stop:
            begins = found.low[first:stop]  # the episodes lie end to end in the pool
            selected = self._judge(found.pool[begins[0] : found.high[stop - 1] + 1], judge_by)
            chosen = np.flatnonzero(np.logical_or.reduceat(selected, begins - begins[0]))
        else:
            chosen = np.flatnonzero(self._judge(offsets, judge_by))
        if self._part.feed.has_video and len(chosen) and not self._window.whole_episodes:  # those have all keyframes
            orphans = self._gaps.orphans(int(found.pool[found.low[first:stop]].min()), found.stop)
            chosen = chosen[~np.isin(found.rows(first + chosen), orphans).any(axis=1)] if len(orphans) else chosen
        if stop < len(found):
            self.offset = int(found.whole_at[stop])
            self._given = int(found.padding[stop])
        else:
            self.offset = found.stop
            self._given = 0
        return Stretch(offsets, chosen, found, first)

    def _scan_on(self, end: int) -> None:
        start, stop = self._gaps.next_run(self.offset, end)
        if start > self.offset:
            self.offset = start
            self._given = 0
        if start == stop:
            return
        stop = min(stop, start + self._scan_size)
        try:
            runs = list(step_runs(self._part.feed, self._window.by, start, stop))
        except CorruptionError:
            if stop - start == 1:
                raise
            self._scan_size = max(1, (stop - start) // 8)
            return
        if gone := between(runs, start, stop):
            self._gaps.learn(gone)
            return
        self._found.append(self._scan.scan(start, np.concatenate([steps for _, steps in runs])))
        self._scan_size = min(4 * self._scan_size, SCAN_STEPS)
        cached = sum(len(each.needs[0]) + len(each.pool) + FIRST_STRETCH for each in self._found)
        while len(self._found) > 2 and cached > 2 * _CACHED_STEPS:
            oldest = self._found.popleft()
            cached -= len(oldest.needs[0]) + len(oldest.pool) + FIRST_STRETCH

    def _episodes_from(self, start: int) -> int:
        """A whole episode is judged by its own steps, so a resume need not know those that began before it."""
        if start < self._oldest_episode:
            self._oldest_episode = max(0, 2 * start - self.offset)  # further back than needed, so that this is rare
        return self._oldest_episode if self._window.whole_episodes else 0

    def _judge(self, offsets: Array, judge_by: int) -> Array:
        """Whether each step is selected. One that is gone counts as selected, so that fetching it finds the gap."""
        if self.query.condition is None or not len(offsets):
            return np.ones(len(offsets), bool)
        order = np.argsort(offsets)
        selected = np.zeros(len(offsets), bool)
        for rows in np.split(order, np.flatnonzero(np.diff(offsets[order]) > _APART) + 1):
            own = offsets[rows]
            start, stop = int(own[0]), int(own[-1]) + 1
            selected[rows] = self._verdicts(start, stop, judge_by)[0][own - start]
        return selected

    def items(self, stretch: Stretch) -> tuple[Array, Array]:
        found = stretch.found
        assert found is not None
        which = stretch.first + stretch.chosen
        whole_at = found.whole_at[which]
        following = found.whole_at.take(which + 1, mode="clip")
        shares_step = (following == whole_at) & (which + 1 < len(found))
        offsets = whole_at + ~shares_step
        given = (found.padding[which] + 1) * shares_step
        marks = np.stack([offsets, np.zeros_like(offsets), given, *found.lookback(offsets)], axis=1)
        return found.rows(which) + self._part.feed.base, marks

    def mark(self) -> Mark:
        if not self._found:
            return self._began._replace(offset=self.offset, given=self._given)
        needed, idle = self._found[-1].lookback(np.array([self.offset]))
        return Mark(self.offset, 0, 0, int(needed[0]), int(idle[0]))


def walk_of(part: SourceRange, gaps: Gaps, query: Query, mark: Mark, floor: int, strict: bool = False) -> Walk:
    """A walk from `mark`. Windows have no step before `floor`. `strict` is as for `WindowScan`."""
    if query.window is None:
        return SampleWalk(part, gaps, query, mark)
    return WindowWalk(part, gaps, query, mark, floor, strict)
