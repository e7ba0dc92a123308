"""The orders in which a Reader goes through offsets, and each rank's and worker's share of them.

A round is `world_size * batch_size` consecutive places of the order. Rank r has its r-th batch, and workers
have rounds in turn. A pass moves on only when it hands out a block, so a call that raised can be made again.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tfstream import limits
from tfstream.client.reader.permutation import Permutation, Windowed
from tfstream.client.reader.position import Position
from tfstream.client.sources.source_set import OFFSET_BITS, Feed, SourceSet, Widened
from tfstream.client.waiting import log
from tfstream.errors import CorruptionError, ExpiredError
from tfstream.schema.batch import Array, Columns
from tfstream.store.archive.archive_source import ArchiveSource
from tfstream.tfrecord.codec.framing import BadRecord, Records

NO_END = 1 << 62
WINDOWED_FROM = 4 * limits.GIB  # of archived samples; these three must be the same for all ranks
RUN_BYTES = 8 * limits.MIB
WINDOW_RUNS = 256
# Small batches are decoded together and copied apart; from this size on, the copy costs more than it saves.
BLOCK_BYTES = 512 * limits.KIB


@dataclass
class ReaderShare:
    """Which batches are this reader's."""

    batch_size: int | None
    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1
    skips_gaps: bool = False

    @property
    def whole(self) -> bool:
        return self.world_size == self.workers == 1

    @property
    def span(self) -> int:
        """The samples of a round."""
        return self.world_size * (self.batch_size or 1)

    @property
    def owner(self) -> list[int]:
        """This share, as a position names it that holds for no other."""
        owner = [self.rank, self.world_size, self.batch_size or 0, self.workers]
        return [*owner, self.worker] if self.workers > 1 else owner

    @classmethod
    def of_owner(cls, owner: list[int]) -> ReaderShare:
        rank, world_size, batch_size, workers = owner[:4]
        return cls(batch_size, rank, world_size, owner[4] if len(owner) > 4 else 0, workers)

    def rounds(self, samples: int) -> int:
        """How many rounds so many samples make. A single rank also reads a last partial one."""
        return samples // self.span if self.world_size > 1 else -(-samples // self.span)


@dataclass
class Block:
    """Batches back to back. Batch i ends before row `ends[i]`, and the pass then goes on at `marks[i]`."""

    columns: Columns
    offsets: Array
    ends: list[int]
    marks: list[int]


class Pass(ABC):
    """Goes from place `next` up to `stop`. `turn` counts the rounds, for the workers."""

    def __init__(self, feeds: SourceSet, share: ReaderShare, start: int, stop: int) -> None:
        self.next, self.stop = start, stop
        self.turn = 0
        self.done = False
        self._feeds, self._share = feeds, share
        self._gaps: list[tuple[int, int]] = []

    @abstractmethod
    def advance(self, wait: float) -> Block | None:
        """The next batches. None if there are none within `wait` seconds, or if it is `done`."""

    def _rounds(self, end: int, final: bool, locate: Callable[[Array], Array]) -> Block | None:
        """This reader's batches of the next rounds before `end`. `locate` turns places into a batch's offsets."""
        share = self._share
        while True:
            affordable = self._feeds.view.affordable()
            size = share.batch_size or affordable
            span, left = size * share.world_size, max(0, end - self.next)
            rounds = -(-left // span) if final and share.world_size == 1 else left // span
            first = (share.worker - self.turn) % share.workers
            mine = np.arange(first, min(rounds, first + max(1, affordable // size) * share.workers), share.workers)
            if not len(mine):
                if final:
                    self._finish(end, rounds, span)
                return None
            starts = self.next + mine * span
            places = (starts[:, None] + self._own_places(size, left)).ravel()
            try:
                block = self._take(locate(places[places < end]), size, np.minimum(starts + span, end))
            except Widened:
                continue
            reached = block.marks[-1] if block else min(int(starts[-1]) + span, end)
            self.turn += -(-(reached - self.next) // span)
            self.next = reached
            if block:
                return block
            self._leap(end, span)

    def _own_places(self, size: int, left: int) -> Array:
        """This rank's places within each of the next rounds."""
        return self._share.rank * size + np.arange(min(size, left))

    def _leap(self, end: int, span: int) -> None:  # noqa: B027
        """Passes over rounds that are known to be gone."""

    def _finish(self, end: int, rounds: int, span: int) -> None:
        self.next = max(self.next, min(end, self.next + rounds * span))
        self.turn += rounds
        self.done = True
        if self.next < end and self._share.worker == 0:
            log.warning(
                "tfstream: the last %d samples of %s are left unread: a round of %d ranks needs %d",
                *(end - self.next, self._feeds, self._share.world_size, span),
            )

    def _take(self, offsets: Array, size: int, marks: Array) -> Block | None:
        batches, planned = np.arange(len(offsets)) // size, self._feeds.view.schema
        while True:
            for start, stop in self._gaps:
                kept = (offsets < start) | (offsets >= stop)
                offsets, batches = offsets[kept], batches[kept]
            if not len(offsets):
                return None
            try:
                columns = self._feeds.gather(offsets, isinstance(self, InOrder), planned)
            except (ExpiredError, CorruptionError) as error:
                if isinstance(error, ExpiredError) and self._share.skips_gaps:
                    self._skip(self._feeds.asked, error)
                elif batches[0] == batches[-1]:
                    raise
                else:  # the batches before the bad one are still due
                    kept = batches <= (batches[0] + batches[-1]) // 2
                    offsets, batches = offsets[kept], batches[kept]
                continue
            lasts = np.append(np.flatnonzero(np.diff(batches)), len(batches) - 1)
            return Block(columns, offsets, (lasts + 1).tolist(), marks[batches[lasts]].tolist())

    def _skip(self, feed: Feed, error: ExpiredError) -> None:
        start, stop = (feed.base + offset for offset in feed.gap(error))
        self._gaps = [gap for gap in self._gaps if not start <= gap[0] <= gap[1] <= stop] + [(start, stop)]
        log.warning("tfstream: skipping offsets %d up to %d of %s, which are gone", error.start, error.stop, feed)


class InOrder(Pass):
    """The offsets of one source, as they come. With `floating`, it starts at whatever is oldest by then.

    Retention may move the oldest offset while ranks or workers start, so each may find another. With `by_offset` they
    stay disjoint and skip nothing even so, because who gets a sample follows from its offset alone:

    - "ranks": offset n goes to rank `n // batch_size % world_size`. Any round holds one batch of each rank.
    - "workers": rounds begin at multiples of their size. The first may lack the samples before `start`.
    """

    def __init__(
        self,
        feeds: SourceSet,
        feed: Feed,
        share: ReaderShare,
        start: int,
        stop: int,
        floating: bool,
        by_offset: str | None,
    ) -> None:
        super().__init__(feeds, share, start, stop)
        if by_offset == "workers" and share.workers > 1:
            self.next -= start % share.span
            self._gaps.append((feed.base + self.next, feed.base + start))
        self._by_offset = by_offset is not None
        self.feed = feed
        self._floating = floating
        self._parts: deque[tuple[int, Records]] = deque()  # read, but not yet handed out
        self._held = 0
        self._fetched = start

    @property
    def ready(self) -> bool:
        """Whether a batch is in memory."""
        return self._held >= (self._share.batch_size or 1)

    def advance(self, wait: float) -> Block | None:
        if self._share.whole:
            return self._advance_alone(wait)
        share = self._share
        end, final = self._reach(self.next + ((share.worker - self.turn) % share.workers + 1) * share.span, wait)
        return self._rounds(end, final, lambda places: places + self.feed.base)

    def _own_places(self, size: int, left: int) -> Array:
        places = super()._own_places(size, left)
        if self._by_offset and self._share.world_size > 1:
            return np.sort((places - self.next) % self._share.span)
        return places

    def _bounds(self) -> tuple[int, bool]:
        """The end of what there is to read, and whether it will stay there."""
        state = self.feed.state
        assert state is not None
        return min(state.end, self.stop), state.finished or state.end >= self.stop

    def _reach(self, until: int, wait: float) -> tuple[int, bool]:
        end, final = self._bounds()
        if end < until and not final:
            self.feed.refresh(min(until, self.stop), wait)
            return self._bounds()
        return end, final

    def _leap(self, end: int, span: int) -> None:
        for start, stop in self._gaps:
            if start <= self.feed.base + self.next < stop:
                rounds = (min(stop - self.feed.base, end) - self.next) // span
                self.next += rounds * span
                self.turn += rounds

    def _advance_alone(self, wait: float) -> Block | None:
        size = self._share.batch_size or 1
        while self._held < size:
            until = self._fetched + size - self._held
            # For a single sample, the read itself waits: one round trip.
            end, final = self._bounds() if size - self._held == 1 else self._reach(until, wait)
            if final and self._fetched >= end:
                break
            if not final and end < until and size - self._held > 1:
                return None
            if not self._fetch(wait) and not self._bounds()[1]:
                return None
            wait = 0.0
        if not self._held:
            self.next, self.done = self._fetched, True
            return None
        return self._hand_out()

    def _fetch(self, wait: float) -> bool:
        try:
            records = self.feed.read(self._fetched, self.stop, wait, (self._share.batch_size or 1) - self._held)
        except ExpiredError as error:
            expired = self.feed.gap(error)[0] == 0
            if self._share.skips_gaps:
                self._skip(self.feed, error)
            elif expired and self._parts:  # too few for a batch, and by now they too are gone
                start = self._parts[0][0]
                message = f"{self.feed}: retention has deleted offsets {start} up to {error.stop}"
                raise ExpiredError(message, start, error.stop) from None
            elif not (expired and self._floating):
                raise
            self._fetched = min(error.stop, self.stop)
            return True
        if count := len(records):
            self._parts.append((self._fetched, records))
            self._fetched += count
            self._held += count
            self._floating = False
        return count > 0

    def _hand_out(self) -> Block:
        head, allowed = self._parts[0][1], self._feeds.view.allowance.count
        size = self._share.batch_size or min(len(head), allowed)
        fitting = min(self._held, allowed, BLOCK_BYTES * len(head) // len(head.data))
        count = min(self._held, max(1, fitting // size) * size)
        records, offsets = self._peek(count)
        while True:
            try:
                columns = self.feed.decode(records, offsets)
                break
            except CorruptionError as error:
                good = error.__cause__.index if isinstance(error.__cause__, BadRecord) else 0
                count = good - good % (self._share.batch_size or 1)
                if not count:
                    raise
                records, offsets = self._peek(count)
        self._drop(count)
        ends = [*range(size, count, size), count]
        self.next = int(offsets[-1]) + 1
        marks = [*(offsets[size - 1 : -1 : size] + 1).tolist(), self.next] if count > size else [self.next]
        return Block(columns, offsets + self.feed.base if self.feed.base else offsets, ends, marks)

    def _peek(self, count: int) -> tuple[Records, Array]:
        parts, offsets = [], []
        for start, records in self._parts:
            parts.append(records.slice(0, count))
            offsets.append(np.arange(start, start + len(parts[-1]), dtype=np.int64))
            count -= len(parts[-1])
            if not count:
                break
        return Records.join(parts), offsets[0] if len(offsets) == 1 else np.concatenate(offsets)

    def _drop(self, count: int) -> None:
        self._held -= count
        while count:
            start, records = self._parts.popleft()
            if count < len(records):
                rest = Records(records.data[int(records.sizes[:count].sum()) :], records.sizes[count:])
                self._parts.appendleft((start + count, rest))
            count -= min(count, len(records))


def window_for(ranges: list[tuple[Feed, int, int]]) -> list[int] | None:
    """The window of a new shuffled pass, if its archives are too large for a cache. It depends only on the ranges."""
    samples = size = 0
    for feed, start, stop in ranges:
        if start < stop and isinstance(feed.source, ArchiveSource):
            for shard in feed.source.shards(start, 1):
                samples, size = samples + stop - start, size + (stop - start) * shard.size // shard.count
    return [max(1, RUN_BYTES * samples // size), WINDOW_RUNS] if size > WINDOWED_FROM else None


class Shuffled(Pass):
    """One permutation of all of `ranges`: a source, a first offset and an end each."""

    def __init__(
        self, feeds: SourceSet, share: ReaderShare, ranges: list[tuple[Feed, int, int]], position: Position
    ) -> None:
        sizes = np.array([stop - start for _, start, stop in ranges], np.int64)
        super().__init__(feeds, share, position.done, int(sizes.sum()))
        self._ends = np.cumsum(sizes)
        self._shifts = np.array([(feed.index << OFFSET_BITS) + stop for feed, _, stop in ranges]) - self._ends
        key = self.stop, position.shuffle or 0, position.epoch
        self._order = Windowed(*key, *position.window) if position.window else Permutation(*key)

    def advance(self, wait: float) -> Block | None:
        return self._rounds(self.stop, True, self._locate)

    def _locate(self, places: Array) -> Array:
        items = self._order(places)
        offsets: Array = items + self._shifts[np.searchsorted(self._ends, items, "right")]
        return offsets
