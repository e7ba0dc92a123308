"""The selected samples or the windows of one source, in parts that Ray's tasks read independently.

The driver judges the condition once, and gives each task its verdicts. So a task never scans the whole stream for the
facts of its episodes, and no later annotation reaches it. A window belongs to the part that has its last step.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tfstream.adapters.windows import all_steps, step_axis
from tfstream.client.reader.batching import fetch_draws
from tfstream.client.selection.bitmap import Bitmap
from tfstream.client.selection.condition import Condition
from tfstream.client.selection.selector import Selector
from tfstream.client.sequences.window import Window, step_runs
from tfstream.client.sequences.window_scan import SCAN_STEPS, Found, Lookback, WindowScan
from tfstream.client.sources.chains import FramesGone
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import log
from tfstream.errors import ExpiredError
from tfstream.schema.batch import Array, Columns
from tfstream.tfrecord.codec.decoder import DecodeBudget


@dataclass
class Draws:
    """Those that end from `start` up to `stop`."""

    start: int
    stop: int
    first: int  # no window has a step before it
    window: Window | None
    skips_gaps: bool
    selected: Bitmap | None = None  # the verdict on each current step; None without a condition or video
    count: int = 0  # an estimate in a part of the windows, and otherwise exact
    steps: int = 0  # in all the windows of the source
    longest: int = 1  # the most steps in one
    reach: int = 0  # the most offsets from a window's first step to its last

    def survey(self, feed: Feed, condition: Condition | None, seen: int, orphans: Array | None) -> None:
        """In the driver: judges and counts them. The condition sees the first `seen` annotations.

        `orphans` are samples to leave out, since their video cannot be decoded. It is None for windows, or no video.
        """
        span = range(self.start, self.stop)
        window = self.window
        selector = Selector(feed, seen)
        if condition is not None or orphans is not None:
            masks = selector.masks(condition, span.start, span.stop, span.stop)
            if orphans is not None:
                masks = ((first, mask & ~np.isin(first + np.arange(len(mask)), orphans)) for first, mask in masks)
            self.selected = Bitmap(span.start, span.stop, masks)
        if window is None:
            assert self.selected is not None
            self.count = self.selected.count
            if selector.judged < len(span):
                for gap in (span.start, min(span.stop, _oldest(feed))), *feed.source.gaps(span.start, span.stop):
                    self._pass_gap(feed, *gap)
        else:
            self._measure_windows(feed, window)
        if span and not self.count:
            missing = "such window" if window else "sample whose video can be decoded"
            why = selector.explain() if condition and not selector.selected else f"{feed} has no {missing}"
            log.warning("tfstream: %s", why)

    def _measure_windows(self, feed: Feed, window: Window) -> None:
        self.longest = window.span
        for found, which in self._windows(feed, window):
            lengths = found.high[which] - found.low[which] + 1
            self.count += len(which)
            self.steps += int(lengths.sum())
            self.longest = int(lengths.max(initial=self.longest))
            self.reach = int((found.whole_at - found.pool[found.low])[which].max(initial=self.reach))

    def parts(self, count: int) -> Iterator[Draws]:
        """At most so many."""
        size = self.stop - self.start
        if self.selected is None or self.window is not None:
            count = min(count, self.count)
            cuts = [self.start + size * part // count for part in range(count + 1)] if count else []
        else:
            cuts = self.selected.cuts(count)
        for start, stop in itertools.pairwise(cuts):
            selected = self.selected and self.selected.part(max(self.start, start - self.reach), stop)
            own = selected.count if selected and self.window is None else -(-self.count * (stop - start) // size)
            if own:
                yield replace(self, start=start, stop=stop, selected=selected, count=own)

    def fetch(self, sources: SourceSet, most: int) -> Iterator[tuple[Array, Columns]]:
        """The draws and their columns, `most` at a time. The cuts depend only on the samples, so attempts agree."""
        budget = DecodeBudget(sources.chosen.schema)
        for found, which in self._stretches(sources.asked):
            while len(which):
                count = max(1, min(most, budget.count // self.longest))
                draws = which[:count] if found is None else found.rows(which[:count])
                which = which[count:]
                while len(draws):
                    try:
                        columns = fetch_draws(sources, self.window, draws, True)
                    except FramesGone as error:
                        # As for a Reader, the stream begins without the frames that retention had orphaned by then.
                        if not error.trimmed.all() or error.first != self.first:
                            self._pass(error)
                        draws = draws[[not np.isin(steps, error.offsets).any() for steps in draws]]
                        continue
                    except ExpiredError as error:
                        self._pass(error)
                        low, high = sources.asked.gap(error)
                        draws = draws[[not np.any((low <= steps) & (steps < high)) for steps in draws]]
                        continue
                    yield draws, columns
                    varying = (key for key, field in sources.chosen.schema.fields.items() if None in field.shape)
                    budget.measure({key: all_steps(columns[key], step_axis(self.window, key)) for key in varying})
                    break

    def _stretches(self, feed: Feed) -> Iterator[tuple[Found | None, Array]]:
        """The selected offsets, or else windows with the indexes of the selected ones."""
        if self.window is not None:
            yield from self._windows(feed, self.window)
            return
        assert self.selected is not None
        for start in range(self.start, self.stop, SCAN_STEPS):
            yield None, start + np.flatnonzero(self.selected.mask(start, min(self.stop, start + SCAN_STEPS)))

    def _windows(self, feed: Feed, window: Window) -> Iterator[tuple[Found, Array]]:
        lookback = Lookback(self.start, idle=self.start > self.first)
        scan = WindowScan(feed, window, self.first, self.start, lookback, strict=False)
        offset = self.start
        for start in range(self.start, self.stop, SCAN_STEPS):
            for first, steps in _joined(step_runs(feed, window.by, start, min(self.stop, start + SCAN_STEPS))):
                self._pass_gap(feed, offset, first)
                offset = first + len(steps)
                found = scan.scan(first, steps)
                yield found, np.flatnonzero(self._selects(found.pool[found.current]))
        self._pass_gap(feed, offset, self.stop)
        # Windows of this part may have lost steps that lie before it.
        self._pass_gap(feed, max(self.first, self.start - self.reach), min(self.start, _oldest(feed)))

    def _selects(self, offsets: Array) -> Array:
        if self.selected is None:
            return np.ones(len(offsets), bool)
        chosen: Array = offsets >= self.selected.start
        chosen[chosen] = self.selected.holds(offsets[chosen])
        return chosen

    def _pass_gap(self, feed: Feed, start: int, stop: int) -> None:
        if start < stop:
            self._pass(ExpiredError(f"{feed}: offsets {start} up to {stop} are gone", start, stop))

    def _pass(self, gap: ExpiredError) -> None:
        if not self.skips_gaps:
            raise gap
        log.warning("tfstream: skipped: %s", gap)


def _oldest(feed: Feed) -> int:
    state = feed.refresh()
    return state.first if state else 0


def _joined(runs: Iterable[tuple[int, Array]]) -> Iterator[tuple[int, Array]]:
    """The same steps, cut only at gaps. The size of a source's replies depends on its load."""
    groups: dict[int, list[Array]] = {}
    start = end = -1
    for first, steps in runs:
        start = start if first == end else first
        groups.setdefault(start, []).append(steps)
        end = first + len(steps)
    return ((first, np.concatenate(parts)) for first, parts in groups.items())
