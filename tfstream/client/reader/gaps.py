"""The offsets that a pass knows to be gone, and what it does when it finds more.

Ranks and workers count samples into rounds without talking, so all must leave out the same ones: those that were gone
when the pass began. Samples that go later keep their places in the rounds. If they go before a rank has seen which of
them are selected, that rank cannot count them, and raises rather than give samples that another rank also gives.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tfstream.client.reader.position import ReaderShare
from tfstream.client.reader.source_range import SourceRange
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.spans import merged
from tfstream.client.waiting import log
from tfstream.errors import ExpiredError
from tfstream.schema.batch import Array

Gap = tuple[int, int]


class Gaps:
    """Those of one source. `known` is sorted, and no two touch."""

    def __init__(self, part: SourceRange, share: ReaderShare, start: int, *, quiet: bool = False) -> None:
        self.known: list[Gap] = []
        self.at_oldest = part.from_oldest and share.whole  # until the first batch, retention may move the start
        self._part = part
        self._share = share
        self._orphans = part.orphans(share, start)
        self._skips = share.skips_gaps
        self._agreed = share.skips_gaps and not share.whole
        self._quiet = quiet
        self._first = 0  # retention has deleted the offsets before it
        if self._agreed:
            self._survey(start)
            self._add([], part.first_for(share))

    def next_run(self, start: int, stop: int) -> tuple[int, int]:
        """The first stretch of this range that has no known gap. It is empty if nothing is left."""
        for low, high in self.known:
            if low > start or start >= stop:
                return min(start, stop), min(stop, max(low, start))
            if high > start:
                self._pass(start, high)
                start = high
        return min(start, stop), stop

    def orphans(self, start: int, stop: int) -> Array:
        """The sorted offsets of this range whose video is known to be gone. They lie too scattered for `known`."""
        offsets = self._orphans.between(start, stop)
        if not self._quiet:
            self._part.report_orphans(self._share, offsets)
        return offsets

    def learn(self, found: list[Gap]) -> None:
        """Takes note of offsets that a read has left out."""
        new = [gap for gap in found if merged([*self.known, gap]) != self.known]
        if not new:
            return
        state = self._part.feed.refresh()
        first = state.first if state else 0
        low, high = new[0][0], max(new[0][1], first)
        if self._agreed:
            raise ExpiredError(
                f"{self._part.feed}: offsets {low} up to {high} were lost before this rank or worker had selected "
                "among them, so it cannot tell which of the later samples are its own. Make the readers of all "
                "ranks again, from one position: they then skip what is gone",
                low,
                high,
            )
        self._survey(low)
        self._add(found, first)

    def _survey(self, start: int) -> None:
        part = self._part
        self._add(part.feed.source.gaps(start, min(part.stop, part.state.end)), 0)

    def _add(self, gaps: list[Gap], first: int) -> None:
        self._first = max(self._first, first)
        self.known = merged([(0, self._first), *self.known, *gaps])

    def _pass(self, start: int, stop: int) -> None:
        feed = self._part.feed
        if self._skips:
            if not self._quiet:
                report_gap(feed, start, stop)
        elif not (self.at_oldest and stop <= self._first):
            cause = "retention has deleted them" if start < self._first else "they were lost to damage"
            raise ExpiredError(f"{feed}: offsets {start} up to {stop} are gone: {cause}", start, stop)


def between(runs: Iterable[tuple[int, Array]], start: int, stop: int) -> list[Gap]:
    """What these runs leave out of a range. Each is a first offset, and an array with an item for each offset."""
    edges = [start, *(edge for first, run in runs for edge in (first, first + len(run))), stop]
    return merged(zip(edges[::2], edges[1::2], strict=True))


def in_gaps(gaps: list[Gap], offsets: Array) -> Array:
    """Whether each offset lies in one of these merged gaps."""
    inside: Array = np.searchsorted(np.array(gaps, np.int64).ravel(), offsets, "right") % 2 == 1
    return inside


def report_gap(feed: Feed, start: int, stop: int) -> None:
    log.warning("tfstream: skipping offsets %d up to %d of %s, which are gone", start, stop, feed)
