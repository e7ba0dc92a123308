"""A Reader's range at each of its sources, and which source gives the next batch.

Wherever a position has to hold for other ranks or workers, the order of the rounds follows from the arguments
alone. The one exception, following many sources, names the owner in its positions, and no other may resume from them.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from tfstream.client.reader.batching import NO_END, Block, InOrder, ReaderShare, Shuffled, window_for
from tfstream.client.reader.commits import announce, resume_point
from tfstream.client.reader.position import Position
from tfstream.client.reader.resume_checks import check_seed, claim, not_the_owner, unplaced
from tfstream.client.reader.source_range import SourceRange, legs_of
from tfstream.client.sources.source_set import Feed, SourceSet
from tfstream.client.waiting import Wait, log
from tfstream.errors import BadArgument, ExpiredError, StorageError, Timeout
from tfstream.store.state import StreamState

_AGREE = "Give every rank the same offset or position, or use the torch adapter, which agrees it for them"


class RangePlan:
    def __init__(
        self,
        feeds: SourceSet,
        share: ReaderShare,
        start: Any,
        stop: Any,
        follow: bool,
        seed: int | None,
        name: str | None,
    ) -> None:
        self._feeds, self._share = feeds, share
        self._follow, self._seed, self._name = follow, seed, name
        self._given = Position.load(start) if isinstance(start, Mapping) else None
        self._legs = legs_of(feeds, self._given or start, stop)
        self._open = list(self._legs)  # those not yet read to their end, the next one first
        self._position = Position(feeds.stream, shuffle=seed)
        self._last = self._legs[0]  # the leg that gave the last block
        self._shuffled: Shuffled | None = None
        self._shuffled_from = Position(feeds.stream)  # kept for `began`, which must not touch a source
        self._strict: bool | None = None
        self._turn = 0
        self.epoch: int | None = None
        self.done = False
        self.common_end = not follow or all(leg.stop < NO_END for leg in self._legs)
        """Whether all ranks and workers know that the range ends. That a stream is finished, some may see too late."""

        words = {leg.start for leg in self._legs if isinstance(leg.start, str)}
        if "committed" in words and name is None:
            raise BadArgument("start='committed' needs the name under which it was committed: add name='...'")
        if "latest" in words and share.world_size > 1:
            raise BadArgument(f"start='latest' is another offset for each rank. {_AGREE}")
        if self._given is not None:
            check_seed(self._given, seed)
        if not follow or "latest" in words or seed is not None:
            self._fix_all(0.0)
        elif "committed" in words:
            with suppress(Timeout):  # a follower waits for its daemon, and asks when that answers
                self._fix_all(0.0)
        if share.world_size > 1:
            self._check_owners(3)

    def position_at(self, mark: int) -> dict[str, Any]:
        """The position after a batch of the last block."""
        if self._shuffled is None:
            self._position.reach(self._last.state, mark)
        else:
            self._position.done = mark
        return self._position.dump()

    def awaited(self) -> str:
        if self._feeds.view.whole is None:
            return self._feeds.describe(f"{self._feeds} to be created")
        walk = self._legs[0].walk
        if self._feeds.many or walk is None:
            return self._feeds.describe(f"more samples in {self._feeds}")
        size = self._share.span
        return f"{f'{size} samples' if size > 1 else 'a sample'} from offset {walk.next} of {self._feeds}"

    def advance(self, wait: float) -> Block | None:
        """The next batches, or None if there are none yet or it is `done`."""
        self._feeds.contact()
        if self._seed is not None:
            return self._advance_shuffled(wait)
        if self._strict is None:
            self._fix_all(0.0)
            self._choose_order()
        for _ in range(len(self._open)):
            leg, block = self._open[0], None
            try:
                if leg.feed.up() and (leg.fixed or self._fix(leg, wait)):
                    block = self._advance_leg(leg, wait)
            except Timeout as error:
                self._feeds.lose(leg.feed, error)
            if leg.fixed and (not leg.identity or (leg.walk and leg.walk.done)):
                del self._open[0]
                continue
            if self._strict:
                return block
            if not (leg.walk and leg.walk.ready):
                self._open.append(self._open.pop(0))
            if block:
                return block
        self.done = not self._open
        return None

    def _choose_order(self) -> None:
        share = self._share
        self._check_owners()
        owned = any(leg.position and leg.position.owner for leg in self._legs)
        self._strict = not owned and (not self._feeds.many or (not share.whole and self.common_end))
        if not self._strict and not share.whole:
            self._position.owner = share.owner
        for leg in self._legs:
            if not leg.fixed and leg.position:  # a source that is down keeps its place
                self._position.update(self._in_this_pass(leg.position))
        for leg in self._legs:
            if leg.identity:
                self._enter(leg)

    def _check_owners(self, known: int | None = None) -> None:
        """Refuses a position that holds for another rank or worker. Only the `known` first parts of it are compared."""
        for leg in self._legs:
            owner = leg.position and leg.position.owner
            if owner and (owner[:known] != self._share.owner[:known] or self._seed is not None):
                with suppress(Timeout):
                    self._fix_all(0.0)  # the error lists the position's offsets
                raise not_the_owner(self._legs, ReaderShare.of_owner(owner))

    def _bounded(self) -> bool:
        ends = (leg.stop < NO_END or (leg.feed.state and leg.feed.state.finished) for leg in self._legs)
        return not self._follow or all(ends)

    def _holds(self, position: Position) -> bool:
        """Whether a start position is one of the pass that is to be read."""
        return position.epoch == self.pass_number() or not self._bounded()

    def _in_this_pass(self, position: Position) -> Position:
        return replace(position if self._holds(position) else position.restarted(), epoch=self.pass_number())

    def _first(self, leg: SourceRange) -> int:
        """The offset at which this pass goes on."""
        start: int = leg.start
        return start if leg.resumed is None or self._holds(leg.resumed) else leg.origin

    def _by_offset(self, leg: SourceRange) -> str | None:
        """Who may have found another oldest offset than this reader, as `InOrder` takes it."""
        if leg.resumed is not None:
            return leg.resumed.by_offset.get(leg.identity)
        if leg.floating and self._share.workers > 1 and self._strict is False:
            return "workers"
        return "ranks" if leg.floating and self._share.world_size > 1 and leg.start % self._share.span else None

    def _place(self, leg: SourceRange, offset: int) -> Position:
        """The position in order that is at `offset` of this leg, and names no other."""
        position = Position(self._feeds.stream, self.pass_number(), {leg.identity: leg.origin})
        position.reach(leg.state, offset)
        if by_offset := self._by_offset(leg):
            position.by_offset[leg.identity] = by_offset
        if leg.resumed is not None:
            position.owner = leg.resumed.owner
        return position

    def pass_number(self) -> int:
        resumed = (leg.position.epoch for leg in self._legs if leg.position)
        return max(resumed, default=0) if self.epoch is None else self.epoch

    def _enter(self, leg: SourceRange) -> InOrder:
        start = self._first(leg)
        by_offset = self._by_offset(leg)
        if by_offset and self._strict:
            by_offset = "ranks"  # the workers take turns from one start
        leg.walk = InOrder(self._feeds, leg.feed, self._share, start, leg.stop, leg.floating, by_offset)
        # Where each worker takes the sources in its own order, they count a source's rounds from one offset.
        leg.walk.turn = (leg.walk.next - (0 if by_offset == "workers" else leg.origin)) // self._share.span
        self._position.epoch = self.pass_number()
        self._position.update(self._place(leg, start))
        return leg.walk

    def _advance_leg(self, leg: SourceRange, wait: float) -> Block | None:
        if not leg.identity:
            return None
        if leg.walk is None:
            self._check_owners()
        walk = leg.walk or self._enter(leg)
        self._announce(leg)
        if self._strict:
            walk.turn = self._turn
        try:
            block = walk.advance(wait)
        finally:
            self._turn = walk.turn
        self._last = leg
        if walk.done:
            self._position.reach(leg.state, max(walk.next, leg.origin))
        return block

    def _announce(self, leg: SourceRange) -> None:
        if self._name is not None and self._share.world_size > 1 and self._share.worker == 0 and not leg.announced:
            announce(leg.feed, self._name, self._share.rank)
        leg.announced = True

    def _advance_shuffled(self, wait: float) -> Block | None:
        if self._shuffled is None:
            if not self._fix_all(wait):
                return None
            self._check_owners()
            self._shuffled_from = self._shuffled_start()
            self._position = position = replace(self._shuffled_from)
            self._shuffled = Shuffled(self._feeds, self._share, self._ranges(position), position)
        if self.done or not all(feed.up() for feed in self._feeds):
            return None
        try:
            for leg in self._legs:
                if leg.identity:
                    self._feeds.asked = leg.feed
                    self._announce(leg)
            block = self._shuffled.advance(wait)
        except Timeout as error:
            self._feeds.lose(self._feeds.asked, error)
            return None
        self.done = self._shuffled.done
        return block

    def _shuffled_start(self) -> Position:
        position = Position(self._feeds.stream, self.pass_number(), shuffle=self._seed)
        legs = [leg for leg in self._legs if leg.identity]
        passes = [leg.resumed for leg in legs if leg.resumed and leg.resumed.shuffle is not None]
        if not passes:
            position.starts = {leg.identity: min(leg.start, leg.stop) for leg in legs}
            for leg in legs:
                position.reach(leg.state, leg.stop)
            position.window = window_for(self._ranges(position))
            return position
        resumed = max(passes, key=lambda one: (one.epoch, one.done))
        if not resumed.offsets.keys() <= {leg.identity for leg in legs}:
            raise StorageError(f"this shuffled pass covers a stream that is not among {self._feeds}. List its source")
        position.starts, position.offsets, position.window = resumed.starts, resumed.offsets, resumed.window
        position.terms = resumed.terms
        position.done = resumed.done if resumed.epoch == position.epoch else 0
        return position

    def _ranges(self, position: Position) -> list[tuple[Feed, int, int]]:
        legs = {leg.identity: leg for leg in self._legs}
        return [(legs[i].feed, position.starts[i], position.offsets[i]) for i in sorted(position.offsets)]

    def settle(self, wait: Wait, enough: Callable[[], bool] = lambda: False) -> None:
        """Waits until the range is fixed at every source, or there is `enough`."""
        while not self._fix_all(0.0) and not enough():
            wait.check(self.awaited())
            time.sleep(wait.remaining(0.05))

    def rounds(self, wait: Wait) -> int | None:
        self._fix_all(0.0)
        if self._share.batch_size is None or not (self._bounded() or self._seed is not None):
            return None
        self.settle(wait)
        if self._seed is not None:
            start = self._shuffled_start()
            return self._share.rounds(sum(start.offsets.values()) - sum(start.starts.values()) - start.done)
        return sum(self._share.rounds(max(0, leg.stop - self._first(leg))) for leg in self._legs if leg.identity)

    def stored(self) -> bool:
        """Whether all of the range has been written. Until then, the stream may be finished before its `stop`."""
        return self._fix_all(0.0) and all(leg.stop <= leg.feed.state.end for leg in self._legs if leg.feed.state)

    def pinned(self, wait: Wait) -> dict[str, Any]:
        self._fix_all(0.0)
        if self.common_end or self._seed is not None or any(leg.start == "latest" for leg in self._legs):
            self.settle(wait, lambda: self._seed is None and self._follow and all(f.up() for f in self._feeds))
        stops = [None if leg.stop == NO_END else leg.stop for leg in self._legs]
        start: Any
        if self._seed is not None:
            self._check_owners()
            self._shuffled_from = self._shuffled_start()
            start = self._shuffled_from.dump()
        else:
            starts = [self._pinned_start(leg) for leg in self._legs]
            start = starts if self._feeds.many else starts[0]
        return {"start": start, "stop": stops if self._feeds.many else stops[0], "follow": self._follow}

    def _pinned_start(self, leg: SourceRange) -> Any:
        if leg.identity and leg.start <= leg.state.end:
            return self._place(leg, self._first(leg)).dump()
        if leg.start == "earliest" and leg.reported_absent:
            return 0
        return self._in_this_pass(leg.start).dump() if isinstance(leg.start, Position) else leg.start

    def began(self) -> Position:
        """Where this reader was told to start, at the sources that have answered. "committed" tells it nothing."""
        legs = [leg for leg in self._legs if leg.identity and not leg.from_committed]
        if self._seed is not None and legs:
            return self._shuffled_from
        position = Position(self._feeds.stream, self.pass_number())
        for leg in legs:
            position.update(self._place(leg, self._first(leg)))
        return position

    def _fix_all(self, wait: float) -> bool:
        self._feeds.contact()
        for leg in self._legs:
            try:
                if not leg.fixed and leg.feed.up():
                    self._fix(leg, wait)
            except Timeout as error:
                self._feeds.lose(leg.feed, error)
        return all(leg.fixed for leg in self._legs)

    def _fix(self, leg: SourceRange, wait: float) -> bool:
        """Turns the leg's bounds into offsets, if the stream is far enough for that."""
        seen = leg.feed.state
        state = leg.feed.refresh(seen.end + 1 if seen else 0, wait)
        if leg.start == "committed":
            leg.start = (resume_point(leg.feed, self._name or "", self._share) if state else None) or "earliest"
        if state is None:
            self._fix_absent(leg)
            return leg.fixed
        identity, start, resumed = state.identity.hex(), leg.start, None
        if isinstance(start, Position):
            check_seed(start, self._seed)
            resumed = claim(self._feeds, leg, start, state)
            start = "earliest" if resumed is None else resumed.offsets[identity]
        if isinstance(start, datetime):
            start = self._since(leg, start)
            if start != "earliest" and start >= state.end and self._follow and not state.finished:
                return False
        if start == "latest":
            start = leg.start = state.end
        shuffled = resumed is not None and resumed.shuffle is not None
        stop = start if shuffled else self._stop(leg, state)
        if self._seed is not None and stop > state.end:
            return False
        if start == "earliest" and state.first and self._seed is not None and self._share.world_size > 1:
            raise BadArgument(
                f"retention moves the start of {leg.feed}, so ranks that shuffle from the oldest sample (now at "
                f"{state.first}) could each get another order. {_AGREE}"
            )
        leg.floating = start == "earliest"
        leg.start, leg.stop = state.first if leg.floating else start, stop
        leg.origin = resumed.starts[identity] if resumed else leg.start
        leg.identity, leg.resumed, leg.fixed = identity, resumed, True
        self._check_found()
        return True

    def _since(self, leg: SourceRange, when: datetime) -> Any:
        """The start that a time stands for: an offset, or "earliest"."""
        try:
            return leg.feed.start_at(when)
        except ExpiredError as error:
            if not self._share.skips_gaps:
                raise
            log.warning("tfstream: skipping samples that are gone: %s", error)
            return "earliest"

    def _fix_absent(self, leg: SourceRange) -> None:
        if isinstance(leg.start, Position) and not self._feeds.many:
            raise StorageError(f"this position is in a stream that is gone: {self._feeds.missing()}")
        if leg.start == "latest":
            leg.start = 0
        if self._feeds.many and leg.stop == 0:
            leg.start, leg.fixed = 0, True
            self._check_found()
        elif self._follow:
            if self._seed is not None and leg.stop == NO_END and not isinstance(leg.start, Position):
                raise _endless()
            if self._feeds.many and not leg.reported_absent:
                log.warning("tfstream: there is no %s yet. It is read once it exists", leg.feed)
            leg.reported_absent = True
        elif self._feeds.many:
            raise StorageError(f"there is no {leg.feed}. Correct that source, or take it out of the list")
        else:
            raise self._feeds.missing()

    def _check_found(self) -> None:
        if all(leg.fixed for leg in self._legs):
            if not any(leg.identity for leg in self._legs):
                raise self._feeds.missing()
            if self._given is not None and (error := unplaced(self._feeds, self._legs, self._given)) is not None:
                self._legs[-1].fixed = False  # so that the next call raises too
                self._legs[-1].start = self._given
                raise error

    def _stop(self, leg: SourceRange, state: StreamState) -> int:
        if state.finished or leg.stop <= state.end:
            return min(leg.stop, state.end)
        if self._follow:
            if self._seed is not None and leg.stop == NO_END:
                raise _endless()
            return leg.stop
        if self._share.world_size > 1:
            raise BadArgument(
                f"{leg.feed} is not finished, so follow=False would end at another offset for each rank. "
                f"Give every rank the same stop (now at most {state.end}), run `tfstream finish`, "
                "or use the torch adapter, which agrees the end for them"
            )
        return state.end


def _endless() -> BadArgument:
    return BadArgument("shuffle needs a range with an end: add follow=False. To draw from a live stream, use Replay")
