"""The order of a pass: it gives each draw a number, its *place*, so that ranks and workers can split the draws.

A draw is a batch offset, or a row of them for a window. Whole episodes are the items of an object array.
"""

from __future__ import annotations

import bisect
from abc import ABC, abstractmethod

import numpy as np

from tfstream.client.reader.gaps import Gap, Gaps
from tfstream.client.reader.position import Mark, ReaderShare
from tfstream.client.reader.query import Query
from tfstream.client.reader.source_range import SourceRange
from tfstream.client.reader.walks import Walk, walk_of
from tfstream.client.sequences.orphans import as_gaps
from tfstream.client.sources.spans import merged
from tfstream.schema.batch import Array

COUNTING = ReaderShare(None, skips_gaps=True)  # a count leaves it to the pass itself to raise at a gap


class Order(ABC):
    """The places from `start` up to `end` are known. If `final`, there are no more."""

    start = 0
    end = 0
    final = False
    skipped = 0  # the draws that the condition has left out, as far as the order has looked
    span = 1  # the most samples in a draw
    interleaved = False  # whether ranks take a round's draws in turn, rather than a batch each

    @abstractmethod
    def extend(self, until: int, wait: float) -> None:
        """Tries to know the places before `until`, and waits up to `wait` seconds for samples that are to come."""

    @abstractmethod
    def draws(self, places: Array) -> Array: ...

    @abstractmethod
    def marks(self, stops: Array) -> Array:
        """Where to resume at each of these places: one number each, or a row of `Mark`."""

    def release(self, place: int) -> None:  # noqa: B027
        """Forgets the places before this one."""


class OffsetOrder(Order):
    """All samples of one source from `start`, but those in `gaps`. Up to the first gap, a place is an offset + `lead`.

    `lead` counts the video frames that retention has orphaned. After them a place is its offset again, so ranks that
    found different oldest samples still agree on the places.
    """

    def __init__(self, part: SourceRange, start: int, gaps: list[Gap], lead: int = 0) -> None:
        self.start = self.end = start + lead
        self._part = part
        self._gaps = gaps
        self._first_offset = start
        self._shifts = np.cumsum([-lead, *(high - low for low, high in gaps)])
        self._gap_places = np.array([low for low, _ in gaps], np.int64) - self._shifts[:-1]

    def extend(self, until: int, wait: float) -> None:
        end, self.final = self._part.available(int(self.marks(np.array(until))) if self._gaps else until, wait)
        self.end = self.place_of(end)

    def draws(self, places: Array) -> Array:
        return self._offsets(places) + self._part.feed.base

    def marks(self, stops: Array) -> Array:
        return self._offsets(stops - 1) + 1

    def stored_from(self, place: int, first: int) -> int:
        """The first place from this one on whose draw has no offset before `first`, as far as places are known."""
        return max(place, self.place_of(min(first, self._part.stop)))

    def last_mark(self, place: int) -> Mark:
        """Where to resume once the pass has ended at this place."""
        return Mark(max(self._first_offset, int(self.marks(np.array(place)))))

    def _offsets(self, places: Array) -> Array:
        return places + self._shifts[np.searchsorted(self._gap_places, places, "right")] if self._gaps else places

    def place_of(self, offset: int) -> int:
        begun = bisect.bisect_left(self._gaps, (offset, 0))
        return max(offset, self._gaps[begun - 1][1] if begun else 0) - int(self._shifts[begun])


class BufferedOrder(Order):
    """An order that has to be worked out. It keeps the draws from the first place that is not released."""

    def __init__(self, mark: Mark) -> None:
        self.skipped = mark.skipped
        self._first = 0  # the place of the first draw that is kept
        self._draws: Array = np.empty(0, np.int64)
        self._marks: Array = np.array([mark], np.int64)  # before the first draw, and after each

    def draws(self, places: Array) -> Array:
        draws: Array = self._draws[places - self._first]
        return draws

    def marks(self, stops: Array) -> Array:
        marks: Array = self._marks[stops - self._first]
        return marks

    def release(self, place: int) -> None:
        count = min(place - self._first, len(self._draws))
        self._first += count
        self._draws = self._draws[count:]
        self._marks = self._marks[count:]

    def remove(self, places: Array) -> None:
        """Takes out draws that are gone, and renumbers the later ones. Only a reader that has no partners may."""
        self._draws = np.delete(self._draws, places - self._first, axis=0)
        self._marks = np.delete(self._marks, places - self._first + 1, axis=0)
        self.end -= len(places)

    def _append(self, draws: Array, marks: Array, chosen: Array) -> None:
        """`chosen` is the index of each draw among those that were judged with it."""
        marks[:, 1] = self.skipped + chosen - np.arange(len(chosen))
        self._draws = np.concatenate((self._draws, draws)) if len(self._draws) else draws
        self._marks = np.concatenate((self._marks, marks))
        self.end = self._first + len(self._draws)
        self.span = max(map(len, self._draws)) if draws.dtype == object else draws[0].size


class SelectedOrder(BufferedOrder):
    """The selected samples or windows of one source, from `mark` on."""

    def __init__(self, part: SourceRange, walk: Walk, mark: Mark) -> None:
        super().__init__(mark)
        self._part = part
        self._walk = walk

    def extend(self, until: int, wait: float) -> None:
        walk = self._walk
        query = walk.query
        waited = False
        while self.end < until:
            end, complete = self._part.available()
            if walk.offset < end and (complete or not query.needs_end):
                if (stretch := walk.step(end)) is not None:
                    if len(stretch.chosen):
                        self._append(*walk.items(stretch), stretch.chosen)
                    self.skipped += len(stretch.offsets) - len(stretch.chosen)
            elif complete or waited:
                self.final = complete
                return
            else:
                self._part.available(self._awaited_offset(query, until - self.end), wait)
                waited = True

    def release(self, place: int) -> None:
        super().release(place)
        self._walk.release(int(self._marks[0, 0]))

    def stored_from(self, place: int, first: int) -> int:
        draws = self._draws[place - self._first :]
        first += self._part.feed.base
        if not len(draws) or np.min(draws[0]) >= first:
            return place
        stored = oldest_steps(draws) >= first
        return place + int(stored.argmax() if stored.any() else len(stored))

    def last_mark(self, place: int) -> Mark:
        left = place < self.end  # a partial round
        mark = Mark(*self._marks[place - self._first].tolist()) if left else self._walk.mark()
        return mark._replace(skipped=self.skipped)

    def _awaited_offset(self, query: Query, missing: int) -> int:
        """The least end of the stream that could bring so many more draws."""
        if query.needs_end:
            return self._part.stop
        per_sample = query.window.after + 1 if query.window is not None and query.window.pad else 1
        return self._walk.offset + -(-missing // per_sample)


def offset_order(part: SourceRange, share: ReaderShare, start: int) -> OffsetOrder:
    """It leaves out the orphans that are known by now, and with `skips_gaps` the damage."""
    stop = min(part.stop, part.state.end)
    damage = part.feed.source.gaps(start, stop) if share.skips_gaps and start < stop else []
    orphans = part.orphans(share, start).between(start, stop)
    part.report_orphans(share, orphans)
    # Not those after damage: all ranks leave out the same, as they do the damage itself.
    lead = int(orphans.searchsorted(damage[0][0] if damage else stop))
    return OffsetOrder(part, start, merged([*damage, *as_gaps(orphans)]), lead)


def count_in_order(part: SourceRange, share: ReaderShare, query: Query, mark: Mark) -> int:
    """The draws from `mark` up to the part's stop."""
    if query.is_plain:
        order = offset_order(part, share, mark.offset)
        start = order.stored_from(order.start, part.first) if share.skips_gaps else order.start
        return max(0, order.place_of(part.stop) - start)
    walk = walk_of(part, Gaps(part, COUNTING, mark.offset, quiet=True), query, mark, part.origin)
    return sum(len(stretch.chosen) for stretch in walk.rest())


def oldest_steps(draws: Array) -> Array:
    """The first offset of each draw."""
    if draws.dtype == object:
        return np.array([steps[0] for steps in draws], np.int64)
    return draws if draws.ndim == 1 else draws[:, 0]
