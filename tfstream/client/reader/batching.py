"""Passes that compute the offsets of this reader's next batches, then fetch and decode just those.

A pass moves on only when it returns batches, so a call that raised can be repeated and loses nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tfstream import limits
from tfstream.client.reader.permutation import Permutation, WindowedPermutation
from tfstream.client.reader.position import Position, ReaderShare
from tfstream.client.reader.source_range import SourceRange
from tfstream.client.sources.chosen_fields import Widened
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import log
from tfstream.errors import CorruptionError, ExpiredError
from tfstream.schema.batch import Array, Columns

# These three decide the order of a large archive's shuffle, so they must be the same on all ranks.
WINDOWED_FROM = 4 * limits.GIB
RUN_BYTES = 8 * limits.MIB
WINDOW_RUNS = 256


@dataclass
class DecodedBatches:
    """Several batches, decoded together. Batch i ends before row `ends[i]`, and its pass resumes at `resume_at[i]`."""

    columns: Columns
    offsets: Array
    ends: list[int]
    resume_at: list[int]


class RoundPass:
    """A pass that is split into rounds. `offsets_at` gives the batch offsets at some places of the pass's order."""

    in_order = False  # whether a source should read ahead of the offsets asked for
    ready = False  # see `SequentialPass`: this kind of pass prefetches no batch

    def __init__(
        self, sources: SourceSet, share: ReaderShare, start: int, offsets_at: Callable[[Array], Array]
    ) -> None:
        self.next = start  # the place of the next unread sample
        self.round = 0  # the number of the round at `next`, which decides the worker that reads it
        self.done = False
        self._sources = sources
        self._share = share
        self._offsets_at = offsets_at
        self._gaps: list[tuple[int, int]] = []  # ranges of batch offsets that are skipped

    def _own_places(self, batch_size: int, left: int) -> Array:
        """This rank's places within a round, when `left` samples are left."""
        return self._share.rank * batch_size + np.arange(min(batch_size, left))

    def _skip_lost_rounds(self, end: int, round_size: int) -> None:
        """Moves past the rounds that lie wholly in a gap, if the order allows that."""

    def read_rounds(self, end: int, final: bool) -> DecodedBatches | None:
        """This reader's batches of the next rounds before place `end`. With `final`, the pass ends there."""
        share = self._share
        while True:
            affordable = self._sources.chosen.affordable()
            size = share.batch_size or affordable
            round_size = size * share.world_size
            left = max(0, end - self.next)
            rounds = -(-left // round_size) if final and share.world_size == 1 else left // round_size
            first = (share.worker - self.round) % share.workers
            own = np.arange(first, min(rounds, first + max(1, affordable // size) * share.workers), share.workers)
            if not len(own):
                if final:
                    self._finish(end, rounds, round_size)
                return None
            starts = self.next + own * round_size
            stops = np.minimum(starts + round_size, end)
            places = (starts[:, None] + self._own_places(size, left)).ravel()
            try:
                decoded = self._fetch(self._offsets_at(places[places < end]), size, stops)
            except Widened:
                continue
            reached = decoded.resume_at[-1] if decoded else int(stops[-1])
            self.round += -(-(reached - self.next) // round_size)
            self.next = reached
            if decoded:
                return decoded
            self._skip_lost_rounds(end, round_size)

    def _finish(self, end: int, rounds: int, round_size: int) -> None:
        self.next = max(self.next, min(end, self.next + rounds * round_size))
        self.round += rounds
        self.done = True
        if self.next < end and self._share.worker == 0:
            log.warning(
                "tfstream: the last %d samples of %s are left unread: a round of %d ranks needs %d",
                *(end - self.next, self._sources, self._share.world_size, round_size),
            )

    def _fetch(self, offsets: Array, batch_size: int, round_stops: Array) -> DecodedBatches | None:
        """Fetches and decodes one batch for each round. Returns None if all of `offsets` lie in gaps."""
        batch_of = np.arange(len(offsets)) // batch_size
        planned = self._sources.chosen.schema
        while True:
            for start, stop in self._gaps:
                kept = (offsets < start) | (offsets >= stop)
                offsets, batch_of = offsets[kept], batch_of[kept]
            if not len(offsets):
                return None
            try:
                columns = self._sources.gather(offsets, self.in_order, planned)
            except (ExpiredError, CorruptionError) as error:
                if isinstance(error, ExpiredError) and self._share.skips_gaps:
                    self._add_gap(self._sources.asked, error)
                elif batch_of[0] == batch_of[-1]:
                    raise
                else:  # The batches before the bad one must come first: try again with the first half.
                    kept = batch_of <= (batch_of[0] + batch_of[-1]) // 2
                    offsets, batch_of = offsets[kept], batch_of[kept]
                continue
            last_rows = np.append(np.flatnonzero(np.diff(batch_of)), len(batch_of) - 1)
            return DecodedBatches(columns, offsets, (last_rows + 1).tolist(), round_stops[batch_of[last_rows]].tolist())

    def _add_gap(self, feed: Feed, error: ExpiredError) -> None:
        start, stop = (feed.base + offset for offset in feed.gap(error))
        self._gaps = [gap for gap in self._gaps if not start <= gap[0] <= gap[1] <= stop] + [(start, stop)]
        report_gap(feed, error)


def report_gap(feed: Feed, error: ExpiredError) -> None:
    log.warning("tfstream: skipping offsets %d up to %d of %s, which are gone", error.start, error.stop, feed)


class InOrderPass(RoundPass):
    """A rank's or worker's batches of one source, in order. A sample's place is its offset.

    Retention may move the oldest offset while ranks or workers start, so they may start at different offsets. With
    `by_offset` they still stay disjoint and skip nothing, because a sample's offset alone decides who gets it:

    - "ranks": offset n goes to rank `n // batch_size % world_size`. Any round holds one batch of each rank.
    - "workers": also, rounds begin at multiples of their size. The first round may lack the samples before `start`.
    """

    in_order = True

    def __init__(
        self, sources: SourceSet, share: ReaderShare, part: SourceRange, start: int, by_offset: str | None
    ) -> None:
        self._part = part
        self._base = base = part.feed.base
        super().__init__(sources, share, start, lambda places: places + base)
        self._ranks_by_offset = by_offset is not None and share.world_size > 1
        if by_offset == "workers" and share.workers > 1:
            self.next -= start % share.round_size
            self._gaps.append((self._base + self.next, self._base + start))
        # Workers that each take the sources in their own order must number a source's rounds from the same offset.
        self.round = (self.next - (0 if by_offset == "workers" else part.origin)) // share.round_size

    def advance(self, wait: float) -> DecodedBatches | None:
        share = self._share
        rounds_needed = (share.worker - self.round) % share.workers + 1
        return self.read_rounds(*self._part.available(self.next + rounds_needed * share.round_size, wait))

    def _own_places(self, batch_size: int, left: int) -> Array:
        places = super()._own_places(batch_size, left)
        return np.sort((places - self.next) % self._share.round_size) if self._ranks_by_offset else places

    def _skip_lost_rounds(self, end: int, round_size: int) -> None:
        for start, stop in self._gaps:
            if start <= self._base + self.next < stop:
                rounds = (min(stop - self._base, end) - self.next) // round_size
                self.next += rounds * round_size
                self.round += rounds


def shuffled_order(ranges: list[tuple[Feed, int, int]], position: Position) -> Callable[[Array], Array]:
    """The `offsets_at` of one permutation of all `ranges`, each of which is a source, a start and a stop."""
    # The ranges lie end to end. Adding its range's shift to an item gives the item's batch offset.
    ends = np.cumsum([stop - start for _, start, stop in ranges], dtype=np.int64)
    shifts: Array = np.array([feed.base + stop for feed, _, stop in ranges]) - ends
    key = position.size, position.shuffle or 0, position.epoch
    order = WindowedPermutation(*key, *position.window) if position.window else Permutation(*key)

    def offsets_at(places: Array) -> Array:
        items = order(places)
        offsets: Array = items + shifts[np.searchsorted(ends, items, "right")]
        return offsets

    return offsets_at


def window_for(ranges: list[tuple[Feed, int, int]]) -> list[int] | None:
    """`Position.window` for a new shuffled pass: None unless its archives are too large for the local cache."""
    samples = size = 0
    for feed, start, stop in ranges:
        if start < stop and feed.source.downloads_to_cache:
            for shard in feed.source.shards(start, 1):
                samples += stop - start
                size += (stop - start) * shard.size // shard.count
    return [max(1, RUN_BYTES * samples // size), WINDOW_RUNS] if size > WINDOWED_FROM else None
