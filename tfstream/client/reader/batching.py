"""Passes that cut an order into rounds, and fetch and decode just this reader's batches of them.

A pass moves on only when it returns batches, so a call that raised can be repeated and loses nothing.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tfstream.client.reader.gaps import Gap, Gaps, in_gaps, report_gap
from tfstream.client.reader.orders import BufferedOrder, OffsetOrder, Order, SelectedOrder
from tfstream.client.reader.position import Mark, ReaderShare
from tfstream.client.reader.source_range import SourceRange
from tfstream.client.sequences.fetching import fetch_windows
from tfstream.client.sequences.orphans import as_gaps
from tfstream.client.sequences.window import Window
from tfstream.client.sources.chains import FramesGone
from tfstream.client.sources.chosen_fields import Widened
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.sources.spans import merged
from tfstream.client.waiting import log
from tfstream.errors import CorruptionError, ExpiredError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.schema import Schema

_SMALL_RECORDS = 256  # records are small if one fetch takes at least so many
_BATCHES_AHEAD = 16  # of which a rank tells an archive, which may download them side by side


@dataclass
class DecodedBatches:
    """Several batches, decoded together. Batch i ends before row `ends[i]`, and its pass resumes at `resume_at[i]`."""

    columns: Columns
    draws: Array  # see `orders`
    ends: list[int]
    resume_at: list[int] | list[list[int]]  # an offset or a place in a permutation, or all the fields of a `Mark`
    delivered: int = 0  # how many of the batches the reader has given


class RoundPass:
    """A pass that is split into rounds."""

    ready = False  # see `SequentialPass`: this kind of pass prefetches no batch

    def __init__(
        self, sources: SourceSet, parts: list[SourceRange], share: ReaderShare, order: Order, window: Window | None
    ) -> None:
        self.order = order
        self.next = order.start  # the place of the next unread draw
        self.round = 0  # the number of the round at `next`, which decides the worker that reads it
        self.done = False
        self._sources = sources
        self._parts = {part.feed: part for part in parts}
        self._share = share
        self._window = window
        self._lost: list[Gap] = []  # batch offsets that went after they had got their places

    def advance(self, wait: float) -> DecodedBatches | None:
        """This reader's batches of the next rounds. None if there are none within `wait` seconds, or it is `done`."""
        share = self._share
        order = self.order
        while True:
            self._pass_deleted()
            order.release(self.next)
            first = (share.worker - self.round) % share.workers
            order.extend(self.next + (first + 1) * share.round_size, wait)
            wait = 0.0
            affordable = max(1, self._affordable() // order.span)
            size = share.batch_size or affordable
            round_size = size * share.world_size
            left = max(0, order.end - self.next)
            partial = share.world_size == 1 and (order.final or share.batch_size is None)
            rounds = -(-left // round_size) if partial else left // round_size
            own = np.arange(first, min(rounds, first + max(1, affordable // size) * share.workers), share.workers)
            if not len(own):
                if order.final:
                    self._finish(rounds, round_size)
                return None
            starts = self.next + own * round_size
            stops = np.minimum(starts + round_size, order.end)
            places = (starts[:, None] + self._own_places(size, left)).ravel()
            places = places[places < order.end]
            draws = order.draws(places)
            batch_of = np.arange(len(places)) // size
            if self._lost and (gone := self._gone(draws)).any():
                if share.whole and isinstance(order, BufferedOrder):
                    order.remove(places[gone])
                    continue
                draws, batch_of = draws[~gone], batch_of[~gone]
            decoded = None
            if len(draws):
                self._expect(int(starts[0]), len(own))
                if (fetched := self._fetch(draws, batch_of)) is None:
                    continue
                columns, count = fetched
                last_rows = np.append(np.flatnonzero(np.diff(batch_of[:count])), count - 1)
                stops = stops[batch_of[last_rows]]
                decoded = DecodedBatches(columns, draws[:count], (last_rows + 1).tolist(), order.marks(stops).tolist())
            self.round += -(-(int(stops[-1]) - self.next) // round_size)
            self.next = int(stops[-1])
            if decoded:
                return decoded

    def _own_places(self, batch_size: int, left: int) -> Array:
        """This rank's places within a round, when `left` draws are left."""
        share = self._share
        rows = np.arange(min(batch_size, left))
        return share.rank + share.world_size * rows if self.order.interleaved else share.rank * batch_size + rows

    def _expect(self, start: int, rounds: int) -> None:
        """Tells the source what is to come, before this reader fetches so many of its rounds from the place `start`."""

    def _pass_deleted(self) -> None:
        """Moves past the draws that retention has deleted, if they lie together in the order."""

    def _reads_ahead(self, draws: Array) -> bool:
        """Whether to copy these records, so that the source prefetches, rather than decode them where they lie."""
        return False

    def _affordable(self) -> int:
        return self._sources.chosen.affordable()

    def _skips(self, error: ExpiredError) -> bool:
        return self._share.skips_gaps

    def _finish(self, rounds: int, round_size: int) -> None:
        end = self.order.end
        self.next = max(self.next, min(end, self.next + rounds * round_size))
        self.round += rounds
        self.done = True
        if self.next < end and self._share.worker == 0:
            log.warning(
                "tfstream: the last %d %s of %s are left unread: a round of %d ranks needs %d",
                *(end - self.next, "samples" if self._window is None else "windows", self._sources),
                *(self._share.world_size, round_size),
            )

    def _gone(self, draws: Array) -> Array:
        if draws.dtype == object:
            return np.array([in_gaps(self._lost, steps).any() for steps in draws])
        return np.asarray(in_gaps(self._lost, draws).reshape(len(draws), -1).any(axis=1))

    def _fetch(self, draws: Array, batch_of: Array) -> tuple[Columns, int] | None:
        """Decodes whole batches, and says how many draws they have. None if the batches must be planned again."""
        planned = self._sources.chosen.schema
        in_order = self._reads_ahead(draws)
        count = len(draws)
        while True:
            try:
                return fetch_draws(self._sources, self._window, draws[:count], in_order, planned), count
            except Widened:
                return None
            except (ExpiredError, CorruptionError) as error:
                if isinstance(error, FramesGone):
                    if self._skip_orphans(error):
                        return None
                elif isinstance(error, ExpiredError) and self._skips(error):
                    self._add_gap(error)
                    return None
                if batch_of[0] == batch_of[count - 1]:
                    raise
                # The batches before the bad one must come first: try again with the first half.
                count = int(np.searchsorted(batch_of, (batch_of[0] + batch_of[count - 1]) // 2, "right"))

    def _skip_orphans(self, error: FramesGone) -> bool:
        """Returns whether the pass may go on without any of them."""
        part = self._parts[self._sources.asked]
        orphans = part.skippable(self._share, error)
        part.report_orphans(self._share, orphans)
        self._lost = merged([*self._lost, *as_gaps(orphans + part.feed.base)])
        return len(orphans) > 0

    def _add_gap(self, error: ExpiredError) -> None:
        feed = self._sources.asked
        start, stop = feed.gap(error)
        self._lost = merged([*self._lost, (feed.base + start, feed.base + stop)])
        if self._share.skips_gaps:
            report_gap(feed, error.start, error.stop)


class InOrderPass(RoundPass):
    """A rank's or worker's batches of one source, in order.

    Retention may overtake one rank and not another. They stay disjoint, because a draw's place alone decides which
    rank gets it: place n goes to rank `(n - anchor) // batch_size % world_size`. Any `round_size` consecutive places
    then hold one batch of each rank. The anchor is the start, unless retention may have given each rank another start:

    - `by_offset` is "ranks": the anchor is 0.
    - `by_offset` is "workers": also, rounds begin at multiples of their size. The first may lack some samples.
    """

    order: OffsetOrder | SelectedOrder

    def __init__(
        self,
        sources: SourceSet,
        share: ReaderShare,
        part: SourceRange,
        order: OffsetOrder | SelectedOrder,
        window: Window | None = None,
        by_offset: str | None = None,
        gaps: Gaps | None = None,
    ) -> None:
        super().__init__(sources, [part], share, order, window)
        self._part = part
        self._gaps = gaps
        self._anchor = 0 if by_offset else order.start
        if by_offset == "workers" and share.workers > 1:
            self.next -= order.start % share.round_size
            start = part.feed.base + order.last_mark(order.start).offset
            self._lost = merged([(start - order.start + self.next, start)])
        elif share.skips_gaps and (share.workers == 1 or part.agreed_first is not None):
            self._jump(order.stored_from(self.next, part.first_for(share)))
        if isinstance(order, OffsetOrder):
            # Workers that each take the sources in their own order must number a source's rounds from the same offset.
            self.round = (self.next - (0 if by_offset == "workers" else part.origin)) // share.round_size

    def advance(self, wait: float) -> DecodedBatches | None:
        if self._share.skips_gaps and self._share.world_size > 1:
            self._part.feed.refresh()  # so that all ranks notice a deletion, and not just those whose batch it hits
        decoded = super().advance(wait)
        if decoded and self._gaps is not None and self._gaps.at_oldest:
            self._gaps.at_oldest = False
            self._part.began_at = max(self._part.began_at, self._part.state.first)
        return decoded

    def last_mark(self) -> Mark:
        """Where to resume, once the pass is `done`."""
        return self.order.last_mark(self.next)

    def _own_places(self, batch_size: int, left: int) -> Array:
        places = super()._own_places(batch_size, left)
        share = self._share
        shift = (self.next - self._anchor) % share.round_size if share.world_size > 1 else 0
        return np.sort((places - shift) % share.round_size) if shift else places

    def _expect(self, start: int, rounds: int) -> None:
        share = self._share
        feed = self._part.feed
        if share.world_size == 1 or not feed.source.downloads_to_cache:
            return
        if feed.has_video or not isinstance(self.order, OffsetOrder):  # these need samples outside their own places
            return
        size = share.batch_size or 1
        own = self._own_places(size, share.round_size)
        apart = np.diff(own) > 1  # a batch is in two parts if its round does not begin at the anchor
        edges = np.stack([own[np.append(True, apart)], own[np.append(apart, True)]], axis=1)
        starts = start + np.arange(rounds + _BATCHES_AHEAD) * share.round_size * share.workers
        places = (starts[starts + share.round_size <= self.order.end, None, None] + edges).reshape(-1, 2)
        spans = [(first, last + 1) for first, last in (self.order.draws(places) - feed.base).tolist()]
        feed.source.expect_spans(spans, rounds * len(edges), share.round_size - size)

    def _pass_deleted(self) -> None:
        share = self._share
        if not share.skips_gaps or not self._part.state.first:
            return
        stored = self.order.stored_from(self.next, self._part.state.first)
        if share.workers > 1:
            # Workers must keep the same rounds. Ranks give up a round that is partly gone, to have equally many.
            rounds, rest = divmod(stored - self.next, share.round_size)
            rounds += bool(rest and share.world_size > 1)
            self.round += rounds
            stored = self.next + rounds * share.round_size
        self._jump(stored)

    def _jump(self, place: int) -> None:
        if place > self.next:
            known = np.array([self.next, min(place, max(self.next, self.order.end))])
            start, stop = self.order.marks(known).reshape(2, -1)[:, 0].tolist()
            report_gap(self._part.feed, start, max(stop, min(self._part.state.first, self._part.stop)))
            self.next = place

    def _reads_ahead(self, draws: Array) -> bool:
        """Not for small records that lie apart: a copy of each costs more than decoding it, and prefetches nothing."""
        window = self._window
        overlap = window is not None and window.span > 2 * window.stride  # each sample is then copied only once
        chosen = self._sources.chosen
        if isinstance(self.order, OffsetOrder) or overlap or chosen.has_video or chosen.affordable() < _SMALL_RECORDS:
            return True
        offsets = draws[0] if draws.dtype == object else draws.ravel()
        return bool(np.count_nonzero(np.diff(offsets) != 1) * 8 < len(offsets))

    def _affordable(self) -> int:
        """Without a batch size, a batch is all that can be afforded. So one record is measured before the first."""
        chosen = self._sources.chosen
        if (
            self._share.batch_size is None
            and self.next == self.order.start < self.order.end
            and chosen.affordable() == 1
        ):
            offset = np.min(self.order.draws(np.array([self.next]))[0]) - self._part.feed.base
            with suppress(ExpiredError):
                self._part.feed.take(np.array([offset]), in_order=False)
        return chosen.affordable()

    def _skip_orphans(self, error: FramesGone) -> bool:
        if self._gaps is not None and self._gaps.at_oldest:
            self._part.began_at = error.first
        return super()._skip_orphans(error)

    def _skips(self, error: ExpiredError) -> bool:
        if self._share.skips_gaps:
            return True
        return self._gaps is not None and self._gaps.at_oldest and self._part.feed.gap(error)[0] == 0


def fetch_draws(
    sources: SourceSet, window: Window | None, draws: Array, in_order: bool = False, planned: Schema | None = None
) -> Columns:
    """Columns with one item for each draw. The rest is as for `SourceSet.gather`."""
    if window is None:
        return sources.gather(draws, in_order, planned)
    if not window.whole_episodes:
        return fetch_windows(sources, window, draws, in_order, planned)
    ends = np.cumsum([len(steps) for steps in draws]).tolist()
    parts = list(map(slice, [0, *ends], ends))
    columns = sources.gather(np.concatenate(list(draws)), in_order, planned)
    # Copies, or one episode would keep the others in memory.
    return {
        key: np.fromiter((column[part].copy() if len(parts) > 1 else column for part in parts), object, len(parts))
        for key, column in columns.items()
    }
