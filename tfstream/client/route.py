"""A Reader's range at each of its sources, and which source gives the next batch.

Wherever a position has to hold for other ranks or workers, the order of the rounds follows from the arguments
alone. The one exception, following many sources, says so in its positions.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from tfstream.client.arguments import integer
from tfstream.client.feeds import Feed, Feeds
from tfstream.client.passes import NO_END, Block, InOrder, Share, Shuffled, window_for
from tfstream.client.position import Position
from tfstream.client.waiting import Wait, log
from tfstream.errors import BadArgument, ExpiredError, StorageError, Timeout
from tfstream.store.state import StreamState

_AGREE = "Give every rank the same offset or position, or use the torch adapter, which agrees it for them"


class Leg:
    """One source's part. Its `start` and `stop` are as the caller gave them until it is `fixed`."""

    def __init__(self, feed: Feed, start: Any, stop: Any) -> None:
        self.feed = feed
        self.start: Any = _checked_start(start)
        self.stop = NO_END if stop is None else integer("stop", stop)
        self.fixed = False
        self.identity = ""  # stays empty if the source has no such stream
        self.origin = 0
        self.floating = False
        self.resumed: Position | None = None
        self.walk: InOrder | None = None

    @property
    def state(self) -> StreamState:
        """The stream as it was last seen. Only for a leg that has an `identity`."""
        assert self.feed.state is not None
        return self.feed.state


class Route:
    def __init__(
        self, feeds: Feeds, share: Share, start: Any, stop: Any, follow: bool, seed: int | None, name: str | None
    ) -> None:
        self._feeds, self._share = feeds, share
        self._follow, self._seed, self._name = follow, seed, name
        self._given = Position.load(start) if isinstance(start, Mapping) else None
        starts, stops = _each(feeds, "start", self._given or start), _each(feeds, "stop", stop)
        self._legs = [Leg(*parts) for parts in zip(feeds, starts, stops, strict=True)]
        self._open = list(self._legs)  # those not yet read to their end, the next one first
        self._position = Position(feeds.stream, shuffle=seed)
        self._last = self._legs[0]  # the leg that gave the last block
        self._shuffled: Shuffled | None = None
        self._strict: bool | None = None
        self._turn = 0
        self.epoch: int | None = None
        self.done = False

        words = {leg.start for leg in self._legs if isinstance(leg.start, str)}
        if "committed" in words and name is None:
            raise BadArgument("start='committed' needs the name under which it was committed: add name='...'")
        if "latest" in words and share.world_size > 1:
            raise BadArgument(f"start='latest' is another offset for each rank. {_AGREE}")
        if self._given is not None:
            self._check_seed(self._given)
            if seed is None:  # sources that are down keep their place
                self._position.starts.update(self._given.starts)
                self._position.offsets.update(self._given.offsets)
                self._position.terms.update(self._given.terms)
        if not follow or "latest" in words or seed is not None:
            self._fix_all(0.0)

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
        size = self._share.world_size * (self._share.batch_size or 1)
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
        self._strict = not self._feeds.many or (not share.whole and self._bounded())
        if not self._strict and not share.whole:
            self._position.owner = [share.rank, share.world_size, share.batch_size or 0, share.workers]
        owners = [leg.resumed.owner for leg in self._legs if leg.resumed and leg.resumed.owner]
        if any(owner != [share.rank, share.world_size, share.batch_size, 1] or share.workers > 1 for owner in owners):
            log.warning(
                "tfstream: this position was taken by one of several ranks or workers that followed many sources, "
                "each at its own pace. Samples around it may be repeated or skipped"
            )
        for leg in self._legs:
            if leg.identity:
                self._enter(leg)

    def _bounded(self) -> bool:
        ends = (leg.stop < NO_END or (leg.feed.state and leg.feed.state.finished) for leg in self._legs)
        return not self._follow or all(ends)

    def _resumes(self, leg: Leg) -> bool:
        """Whether the leg's position is one of the pass that is to be read."""
        return leg.resumed is not None and (self.epoch in (None, leg.resumed.epoch) or not self._bounded())

    def _first(self, leg: Leg) -> int:
        """The offset at which this pass goes on."""
        assert leg.feed.state is not None
        start: int = leg.start
        if leg.resumed is not None and not self._resumes(leg):
            return leg.origin
        if leg.floating and self._share.world_size > 1 and self._seed is None:
            # Retention may move the oldest offset while the ranks start. On one grid they stay disjoint even so.
            start += -start % (self._share.world_size * (self._share.batch_size or 1))
        return start

    def pass_number(self) -> int:
        resumed = (leg.resumed.epoch for leg in self._legs if leg.resumed)
        return max(resumed, default=0) if self.epoch is None else self.epoch

    def _enter(self, leg: Leg) -> InOrder:
        start = self._first(leg)
        leg.walk = InOrder(self._feeds, leg.feed, self._share, start, leg.stop, leg.floating)
        self._position.epoch = self.pass_number()
        self._position.starts[leg.identity] = leg.origin
        self._position.reach(leg.state, start)
        return leg.walk

    def _advance_leg(self, leg: Leg, wait: float) -> Block | None:
        if not leg.identity:
            return None
        walk = leg.walk or self._enter(leg)
        if self._strict:
            walk.turn = self._turn
        try:
            block = walk.advance(wait)
        finally:
            self._turn = walk.turn
        self._last = leg
        if walk.done:
            self._position.reach(leg.state, walk.next)
        return block

    def _advance_shuffled(self, wait: float) -> Block | None:
        if self._shuffled is None:
            if not self._fix_all(wait):
                return None
            self._position = position = self._shuffled_start()
            self._shuffled = Shuffled(self._feeds, self._share, self._ranges(position), position)
        if self.done or not all(feed.up() for feed in self._feeds):
            return None
        try:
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
        if not self._follow or self._seed is not None or any(leg.start == "latest" for leg in self._legs):
            self.settle(wait, lambda: self._seed is None and self._follow and all(f.up() for f in self._feeds))
        stops = [None if leg.stop == NO_END else leg.stop for leg in self._legs]
        starts: list[Any] = []
        for leg in self._legs:
            if leg.floating and (first := self._first(leg)) != leg.start:
                starts.append(first)  # an offset, because the ranks' grid may lie past the stream's end
            elif leg.identity and self._seed is None:
                epoch, owner = (leg.resumed.epoch, leg.resumed.owner) if leg.resumed else (0, None)
                position = Position(self._feeds.stream, epoch, {leg.identity: leg.origin}, owner=owner)
                position.reach(leg.state, leg.start)
                starts.append(position.dump())
            else:
                starts.append(leg.start.dump() if isinstance(leg.start, Position) else leg.start)
        start = self._shuffled_start().dump() if self._seed is not None else starts if self._feeds.many else starts[0]
        return {"start": start, "stop": stops if self._feeds.many else stops[0], "follow": self._follow}

    def _fix_all(self, wait: float) -> bool:
        self._feeds.contact()
        for leg in self._legs:
            try:
                if not leg.fixed and leg.feed.up():
                    self._fix(leg, wait)
            except Timeout as error:
                self._feeds.lose(leg.feed, error)
        return all(leg.fixed for leg in self._legs)

    def _fix(self, leg: Leg, wait: float) -> bool:
        """Turns the leg's bounds into offsets, if the stream is far enough for that."""
        seen = leg.feed.state
        state = leg.feed.refresh(seen.end + 1 if seen else 0, wait)
        if state is None:
            self._fix_absent(leg)
            return leg.fixed
        identity, start, resumed = state.identity.hex(), leg.start, None
        if start == "committed":
            entry = leg.feed.source.committed().get(self._name or "")
            start = "earliest" if entry is None else Position.load(entry[1])
        if isinstance(start, Position):
            resumed = self._claim(leg, start, state)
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
        leg.floating = start == "earliest"
        leg.start, leg.stop = state.first if leg.floating else start, stop
        leg.origin = resumed.starts[identity] if resumed else leg.start
        leg.identity, leg.resumed, leg.fixed = identity, resumed, True
        self._check_found()
        return True

    def _since(self, leg: Leg, when: datetime) -> Any:
        """The start that a time stands for: an offset, or "earliest"."""
        try:
            return leg.feed.start_at(when)
        except ExpiredError as error:
            if not self._share.skips_gaps:
                raise
            log.warning("tfstream: skipping samples that are gone: %s", error)
            return "earliest"

    def _fix_absent(self, leg: Leg) -> None:
        if isinstance(leg.start, Position) and not self._feeds.many:
            raise StorageError(f"this position is in a stream that is gone: {self._feeds.missing()}")
        if leg.start == "latest":
            leg.start = 0
        if self._follow:
            if self._seed is not None and leg.stop == NO_END and not isinstance(leg.start, Position):
                raise _endless()
            return
        if not self._feeds.many:
            raise self._feeds.missing()
        log.warning("tfstream: there is no %s. Reading the other sources", leg.feed)
        leg.start, leg.stop, leg.fixed = 0, 0, True
        self._check_found()

    def _check_found(self) -> None:
        if all(leg.fixed for leg in self._legs):
            if not any(leg.identity for leg in self._legs):
                raise self._feeds.missing()
            if self._given is not None and not any(leg.resumed for leg in self._legs):
                self._legs[-1].fixed = False
                self._legs[-1].start = self._given
                raise StorageError(f"this position belongs to none of the sources of {self._feeds}")

    def _claim(self, leg: Leg, position: Position, state: StreamState) -> Position | None:
        """`position`, if it has a place in this source's stream."""
        self._check_seed(position)
        offset = position.offsets.get(state.identity.hex())
        if offset is None:
            if not self._feeds.many:
                same = position.stream == self._feeds.stream
                other = "another stream of that name" if same else f"the stream {position.stream!r:.150}"
                raise StorageError(f"this position is not in {leg.feed}, but in {other}. Start from 'earliest'")
            log.warning("tfstream: the position has no place in %s, which is new to it", leg.feed)
            return None
        if offset > state.end:
            raise StorageError(
                f"this position is at offset {offset}, but {leg.feed} ends at {state.end}. "
                "Was it restored from an older copy? Start from an offset instead"
            )
        term = position.terms.get(state.identity.hex())
        if term is not None and state.terms.contradict(offset, term):
            raise StorageError(
                f"this position is at offset {offset}, but {leg.feed} has other samples below it than it had. "
                "Was it restored from an older copy? Resume from an earlier position, or start from an offset"
            )
        return position

    def _check_seed(self, position: Position) -> None:
        if position.shuffle is not None and position.shuffle != self._seed:
            raise BadArgument(
                f"this position is in a pass with shuffle={position.shuffle}, not {self._seed}. "
                "Resume with the same seed, or leave out the position to begin a new pass"
            )

    def _stop(self, leg: Leg, state: StreamState) -> int:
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


def _each(feeds: Feeds, name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * len(feeds)
    if len(value) != len(feeds):
        raise BadArgument(f"{name} lists {len(value)} values for {len(feeds)} sources")
    return list(value)


def _checked_start(start: Any) -> Any:
    if isinstance(start, Mapping):
        return Position.load(start)
    if isinstance(start, Position | datetime):
        return start
    if start is None:
        return "earliest"
    if isinstance(start, str) and start in ("earliest", "latest", "committed"):
        return start
    if hasattr(start, "__index__"):
        return integer("start", start)
    raise BadArgument(
        f"start must be 'earliest', 'latest', 'committed', an offset, a datetime or a position, got {start!r:.80}"
    )
