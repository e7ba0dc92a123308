"""What the adapters ask about a range before they read it: its fields, its number of batches, and its fixed bounds."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tfstream.client.reader.orders import count_in_order
from tfstream.client.reader.position import Position
from tfstream.client.reader.range_plan import RangePlan
from tfstream.client.reader.shuffling import count_shuffled
from tfstream.client.reader.source_range import NO_END, SourceRange
from tfstream.client.sequences.window import Window
from tfstream.client.waiting import Wait
from tfstream.errors import Timeout
from tfstream.schema.schema import Schema


class WorkerPlan(RangePlan):
    """The plan of a `WorkerReader`. Each question may wait for the stream, for up to `timeout` seconds."""

    def _wait_until_resolved(self, or_until: Callable[[], bool] = lambda: False) -> None:
        wait = Wait(self.timeout)
        while not self.resolve_all() and not or_until():
            wait.check(self.awaited())
            time.sleep(wait.remaining(0.05))

    @property
    def window(self) -> Window | None:
        return self.query.window

    def schema(self) -> Schema:
        """The fields of the batches."""
        self._wait_until_resolved(lambda: self.sources.chosen.whole is not None)
        return self.sources.chosen.schema

    def batch_count(self) -> int | None:
        """The batches of this rank, over all its workers. None without a batch size, or while the count is open."""
        self.resolve_all()
        if self.share.batch_size is None or not (self._has_end() or self.seed is not None):
            return None
        self._wait_until_resolved()
        if not self.query.is_plain and not self.is_stored():
            return None
        reads = self.share.skips_gaps or not self.query.is_plain or self.sources.chosen.has_video
        wait = Wait(self.timeout)
        while True:
            try:
                if not reads or all(feed.up() for feed in self.sources):
                    return sum(map(self.share.rounds, self._draw_counts()))
            except Timeout as error:
                self.sources.lose(self.sources.asked, error)
            wait.check(self.sources.describe(f"{self.sources}, to count its batches"))
            time.sleep(wait.remaining(0.05))

    def _draw_counts(self) -> Iterator[int]:
        """The draws of each part of the pass that has rounds of its own."""
        if self.seed is not None:
            start = self._shuffled_start()
            yield count_shuffled(self.sources, self.share, self.query, self.shuffled_ranges(start), start)
            return
        for part in self._found():
            self.sources.asked = part.feed
            yield count_in_order(part, self.share, self.query, self.first_mark(part))

    def is_stored(self) -> bool:
        """Whether all of the range has been written. Until then, the stream may be finished before its `stop`."""
        return self.resolve_all() and all(part.stop <= part.feed.state.end for part in self.parts if part.feed.state)

    def pinned(self, *, for_one_loop: bool = False) -> dict[str, Any]:
        """The `start`, `stop` and `follow` that give another reader the same range at any later moment.

        `for_one_loop` also pins what retention has deleted so far, for workers that are about to start.
        """
        self.resolve_all()
        latest = any(part.start == "latest" for part in self.parts)
        if self.common_end or self.seed is not None or latest or self.query.uses_annotations:
            self._wait_until_resolved(lambda: self.seed is None and self._follow and all(f.up() for f in self.sources))
        stops = [None if part.stop == NO_END else part.stop for part in self.parts]
        each = slice(None) if self.sources.many else 0
        firsts = {part.identity: part.first for part in self._found() if for_one_loop and self.share.skips_gaps}
        if self.seed is None:
            start: Any = [self._pinned_start(part, firsts) for part in self.parts][each]
        else:
            start = replace(self.begin_shuffle(), firsts=firsts).dump()
        return {"start": start, "stop": stops[each], "follow": self._follow}

    def pinned_annotations(self) -> list[int | None]:
        """The `agreed_annotations` for other readers of the `pinned` range. A stream that is still to come has none."""
        return [part.annotations or 0 if self.query.uses_annotations else None for part in self.parts]

    def _pinned_start(self, part: SourceRange, firsts: dict[str, int]) -> Any:
        if part.identity and part.start <= part.state.end:
            return replace(self.start_position(part), firsts=firsts).dump()
        if part.start == "earliest" and part.seen_absent:
            return 0
        return self.in_this_epoch(part.start).dump() if isinstance(part.start, Position) else part.start
