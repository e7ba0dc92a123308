"""The orders of a shuffled pass. All of the range is permuted, and what is not selected or is gone is then left out.

So a position's `done` is a place in the permutation, and samples that go later do not change the order of the others.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfstream import limits
from tfstream.client.reader.gaps import Gap, Gaps, in_gaps, report_gap
from tfstream.client.reader.orders import COUNTING, BufferedOrder, Order
from tfstream.client.reader.permutation import Permutation, WindowedPermutation
from tfstream.client.reader.position import Mark, Position, ReaderShare
from tfstream.client.reader.query import Query
from tfstream.client.reader.source_range import SourceRange
from tfstream.client.reader.walks import FIRST_STRETCH, Stretch, Walk, walk_of
from tfstream.client.sequences.orphans import as_gaps
from tfstream.client.sequences.step_links import StepLinks
from tfstream.client.sources.feed import OFFSET_BITS
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.sources.spans import merged
from tfstream.errors import BadArgument
from tfstream.objects.cache import host_cache
from tfstream.schema.batch import Array

# These decide the order of a new pass, so they must be the same on all ranks.
WINDOWED_FROM = 4 * limits.GIB
RUN_BYTES = 8 * limits.MIB
WINDOW_RUNS = 256
LEAST_RUNS_PER_LANE = 16  # in a window
LANES_PER_RANK = 4  # so that a resume with two or four times the ranks still gives each its own lanes

_MOST_PLACES = 1 << 16  # to permute at once

Ranges = list[tuple[SourceRange, int, int]]  # each source, with its start and its stop


class PermutedOrder(Order):
    """One permutation of all `ranges`. They lie end to end, and a sample's number in that row is its *item*."""

    final = True

    def __init__(self, ranges: Ranges, position: Position) -> None:
        self.start = position.done
        self.end = position.size
        self._ends = np.cumsum([stop - start for _, start, stop in ranges], dtype=np.int64)
        self.shifts: Array = np.array([part.feed.base + stop for part, _, stop in ranges]) - self._ends
        key = position.size, position.shuffle or 0, position.epoch
        self.items = WindowedPermutation(*key, *position.window) if position.window else Permutation(*key)
        self.interleaved = position.lanes > 1
        if position.window and self.interleaved:
            for part, _, _ in ranges:
                part.feed.source.expect_runs(position.window[0])

    def extend(self, until: int, wait: float) -> None:
        pass

    def draws(self, places: Array) -> Array:
        return self.offsets_of(self.items(places))

    def marks(self, stops: Array) -> Array:
        return stops

    def offsets_of(self, items: Array) -> Array:
        offsets: Array = items + self.shifts[np.searchsorted(self._ends, items, "right")]
        return offsets


class RangeSelection:
    """Which items of a shuffle are drawn. A condition takes two bits for each, and windows 8 bytes more."""

    def __init__(self, sources: SourceSet, ranges: Ranges, permuted: PermutedOrder, query: Query) -> None:
        self.gaps: list[Gap] = []  # in batch offsets; only for a plain query, which needs no bits
        self.count = 0  # of the selected items
        self.explanation = ""  # see `Walk.explain`
        self._sources = sources
        self._query = query
        self._unread = list(zip(ranges, permuted.shifts.tolist(), strict=True))
        self._walk: Walk | None = None  # through the first of `_unread`
        size = 0 if query.is_plain else permuted.end // 8 + 1
        self._drawable = np.zeros(size, np.uint8)  # a stored sample, or the current step of a window
        self._selected = np.zeros(size, np.uint8)
        self._links: dict[int, StepLinks] = {}  # by the source's index
        self._episodes: dict[int, Array] = {}  # by the first of their batch offsets

    def read(self, share: ReaderShare, *, quiet: bool = False, rows: bool = True) -> None:
        """Goes through the ranges. After an error, the next call goes on. Without `rows`, `draws` cannot be used."""
        while self._unread:
            (part, start, stop), shift = self._unread[0]
            self._sources.asked = part.feed
            if start < stop and self._query.is_plain:
                self._find_gaps(part, start, stop, share, quiet)
            elif start < stop:
                if self._walk is None:
                    gaps = Gaps(part, share, start, quiet=quiet)
                    self._walk = walk_of(part, gaps, self._query, Mark(start, needed=start), start)
                for stretch in self._walk.rest():
                    items = stretch.offsets + (part.feed.base - shift)
                    _set_bits(self._drawable, items)
                    _set_bits(self._selected, items[stretch.chosen])
                    self.count += len(stretch.chosen)
                    if rows:
                        self._keep_steps(part, start, stop, stretch)
                self.explanation = self._walk.explain() or self.explanation
            self._walk = None
            del self._unread[0]

    def judge(self, items: Array, offsets: Array) -> tuple[Array, Array]:
        """Whether each of these could be drawn, and whether it is selected."""
        if self._query.is_plain:
            stored = ~in_gaps(self.gaps, offsets)
            return stored, stored
        return _bits(self._drawable, items), _bits(self._selected, items)

    def draws(self, offsets: Array) -> Array:
        window = self._query.window
        if window is None:
            return offsets
        if window.whole_episodes:
            return np.fromiter(map(self._episodes.get, offsets.tolist()), object, len(offsets))
        rows = np.empty((len(offsets), window.span), np.int64)
        for index, links in self._links.items():
            base = index << OFFSET_BITS
            own = offsets >> OFFSET_BITS == index
            rows[own] = links.rows(offsets[own] - base, window.before, window.after) + base
        return rows

    def _find_gaps(self, part: SourceRange, start: int, stop: int, share: ReaderShare, quiet: bool) -> None:
        feed = part.feed
        gaps = []
        if share.skips_gaps:
            gaps = merged([(start, min(part.first_for(share), stop)), *feed.source.gaps(start, stop)])
        orphans = part.orphans(share, start).between(start, stop)
        gone = merged([*gaps, *as_gaps(orphans)])
        self.count += stop - start - sum(high - low for low, high in gone)
        self.gaps = merged([*self.gaps, *((feed.base + low, feed.base + high) for low, high in gone)])
        if not quiet:
            part.report_orphans(share, orphans)
            for gap in gaps:
                report_gap(feed, *gap)

    def _keep_steps(self, part: SourceRange, start: int, stop: int, stretch: Stretch) -> None:
        found = stretch.found
        feed = part.feed
        if found is None or not len(found):
            return
        if found.window.whole_episodes:
            episodes = found.rows(stretch.first + stretch.chosen) + feed.base
            self._episodes.update((int(steps[0]), steps) for steps in episodes)
        elif stretch.first == 0:
            if feed.index not in self._links:
                self._links[feed.index] = StepLinks()
                self._links[feed.index].cover(max(start, part.first), stop)
            self._links[feed.index].join(*found.links())


class FilteredOrder(BufferedOrder):
    """The selected draws of a permutation. The last draw's mark is the end of the permutation."""

    def __init__(self, permuted: PermutedOrder, selection: RangeSelection, query: Query) -> None:
        super().__init__(Mark(permuted.start))
        self.interleaved = permuted.interleaved
        self._permuted = permuted
        self._selection = selection
        self._next = permuted.start  # in the permutation
        self._stretch = FIRST_STRETCH
        self._most = max(1, 8 * _MOST_PLACES // (1 if query.window is None else query.window.span))  # draws at once

    def extend(self, until: int, wait: float) -> None:
        # It looks one draw further, so that every rank and worker knows which draw is the last.
        while self._first + len(self._draws) <= until and self._next < self._permuted.end:
            places = np.arange(self._next, min(self._next + self._stretch, self._permuted.end))
            items = self._permuted.items(places)
            offsets = self._permuted.offsets_of(items)
            drawable, selected = self._selection.judge(items, offsets)
            rows = np.flatnonzero(selected)
            count = len(places) if len(rows) <= self._most else int(rows[self._most])
            if len(rows := rows[: self._most]):
                marks = np.zeros((len(rows), len(Mark._fields)), np.int64)
                marks[:, 0] = places[rows] + 1
                self._append(self._selection.draws(offsets[rows]), marks, np.cumsum(drawable)[rows] - 1)
            self.skipped += int(drawable[:count].sum()) - len(rows)
            self._next += count
            self._stretch = min(4 * count, _MOST_PLACES)
        self.final = self._next == self._permuted.end
        self.end = self._first + max(0, len(self._draws) - (not self.final))
        if self.final:
            self._marks[-1, :2] = self._next, self.skipped


def count_shuffled(sources: SourceSet, share: ReaderShare, query: Query, ranges: Ranges, position: Position) -> int:
    """The draws after a position. It permutes whichever side of the position is shorter."""
    raises = query.is_plain and not share.skips_gaps
    if position.done == position.size or (raises and not sources.chosen.has_video):
        return position.size - position.done
    permuted = PermutedOrder(ranges, position)
    selection = RangeSelection(sources, ranges, permuted, query)
    selection.read(share if raises else COUNTING, quiet=True, rows=False)

    def counts(start: int, stop: int) -> Iterator[int]:
        for first in range(start, stop, _MOST_PLACES):
            items = permuted.items(np.arange(first, min(stop, first + _MOST_PLACES)))
            yield int(selection.judge(items, permuted.offsets_of(items))[1].sum())

    if selection.count == permuted.end:
        return permuted.end - permuted.start
    if permuted.start < permuted.end // 2:
        return selection.count - sum(counts(0, permuted.start))
    return sum(counts(permuted.start, permuted.end))


def default_window(ranges: Ranges, world_size: int) -> list[int] | None:
    """`Position.window` for a new pass without `shuffle_run`. None is the plain order, which every source has.

    Only a reader without ranks may let its source decide: other ranks may be reading a root or a daemon.
    """
    samples, size = _archived(ranges)
    if size <= WINDOWED_FROM:
        return None
    run = max(1, RUN_BYTES * samples // size)
    if world_size == 1:
        return [run, WINDOW_RUNS]
    if size > host_cache().limit:
        raise BadArgument(
            f"ranks cannot shuffle {size / limits.GIB:.1f} GiB of an archive sample by sample: that is more than the "
            f"cache holds, so each sample would cost a request. Give every rank shuffle_run={max(1, run // 4)}, "
            "whatever its source, or raise TFSTREAM_CACHE_GIB"
        )
    return None


def _archived(ranges: Ranges) -> tuple[int, int]:
    """The samples of these ranges that lie in archives, and an estimate of their bytes."""
    samples = size = 0
    for part, start, stop in ranges:
        source = part.feed.source
        if start < stop and source.downloads_to_cache:
            for shard in source.shards(start, 1):
                samples += stop - start
                size += (stop - start) * shard.size // shard.count
    return samples, size


def window_with_lanes(run: int, world_size: int) -> list[int]:
    """`Position.window` for `shuffle_run`. It depends on the arguments alone, so it is the same at every source."""
    lanes = LANES_PER_RANK * world_size
    return [run, lanes * max(LEAST_RUNS_PER_LANE, WINDOW_RUNS // lanes), lanes]


def _set_bits(bits: Array, items: Array) -> None:
    if len(items):
        first = int(items.min()) // 8
        flags = np.zeros(int(items.max()) + 1 - 8 * first, bool)
        flags[items - 8 * first] = True
        packed = np.packbits(flags, bitorder="little")
        bits[first : first + len(packed)] |= packed


def _bits(bits: Array, items: Array) -> Array:
    flags: Array = (bits[items >> 3] >> (items & 7)) & 1 == 1
    return flags
