"""Decides which source gives a Reader's next batches, and tracks the position after each batch.

Wherever a position must hold for other ranks or workers, the order of the rounds follows from the arguments alone.
The one exception is ranks or workers that follow many sources: each takes whichever source has samples, so its
positions name it as their `owner`, and no other may resume from them.

Both schedules have `advance`, which returns the next batches, or None if there are none within `wait` seconds or the
schedule is `done`; and `position_at`, which returns the position after one of the batches that it returned last.
"""

from __future__ import annotations

from collections import deque

from tfstream.client.reader.batching import DecodedBatches, InOrderPass, RoundPass, shuffled_order
from tfstream.client.reader.position import Position
from tfstream.client.reader.range_plan import RangePlan
from tfstream.client.reader.sequential import SequentialPass
from tfstream.client.reader.source_range import SourceRange
from tfstream.errors import Timeout


class InOrderSchedule:
    """Reads each source in order: one source after the other, or with `plan.own_order` whichever has samples."""

    def __init__(self, plan: RangePlan) -> None:
        self.done = False
        self._plan = plan
        self._position = Position(plan.sources.stream)
        self._started = False
        self._unread = deque(plan.parts)  # the parts that are not read to their end; the first is tried next
        self._passes: dict[SourceRange, InOrderPass | SequentialPass] = {}
        self._current = plan.parts[0]  # the part that gave the last batches
        self._round = 0  # when the sources are read one after the other, their rounds are numbered through

    def position_at(self, resume_at: int) -> Position:
        self._position.move_to(self._current.state, resume_at)
        return self._position

    def awaited(self) -> str:
        if self._plan.sources.many or not self._passes:
            return self._plan.awaited()
        size = self._plan.share.round_size
        samples = f"{size} samples" if size > 1 else "a sample"
        return f"{samples} from offset {self._passes[self._current].next} of {self._plan.sources}"

    def advance(self, wait: float) -> DecodedBatches | None:
        if not self._started:
            self._start()
        for _ in range(len(self._unread)):
            part = self._unread[0]
            decoded = None
            try:
                if part.feed.up() and (part.resolved or self._plan.resolve(part, wait)) and part.identity:
                    decoded = self._advance_part(part, wait)
            except Timeout as error:
                self._plan.sources.lose(part.feed, error)
            current = self._passes.get(part)
            if part.resolved and (not part.identity or (current and current.done)):
                self._unread.popleft()
                continue
            if not self._plan.own_order:
                return decoded
            if not (current and current.ready):
                self._unread.rotate(-1)
            if decoded:
                return decoded
        self.done = not self._unread
        return None

    def _start(self) -> None:
        """Chooses the order of the sources. This waits for the first batch, by when the workers are known."""
        plan = self._plan
        plan.resolve_all()
        plan.check_owners()
        owned = any(part.position and part.position.owner for part in plan.parts)
        plan.own_order = owned or (plan.sources.many and (plan.share.whole or not plan.common_end))
        self._started = True
        if plan.own_order and not plan.share.whole:
            self._position.owner = plan.share.owner
        for part in plan.parts:
            if not part.resolved and part.position:  # a source that is down keeps its place in the position
                self._position.update(plan.in_this_epoch(part.position))
        for part in plan.parts:
            if part.identity:
                self._begin_pass(part)

    def _begin_pass(self, part: SourceRange) -> None:
        plan = self._plan
        start = plan.first_offset(part)
        by_offset = plan.by_offset(part)
        if by_offset and not plan.own_order:
            by_offset = "ranks"  # a rank's workers take turns from a common start
        if plan.share.whole:
            self._passes[part] = SequentialPass(plan.sources, plan.share, part, start)
        else:
            self._passes[part] = InOrderPass(plan.sources, plan.share, part, start, by_offset)
        self._position.epoch = plan.epoch
        self._position.update(plan.start_position(part))

    def _advance_part(self, part: SourceRange, wait: float) -> DecodedBatches | None:
        if part not in self._passes:
            self._plan.check_owners()
            self._begin_pass(part)
        self._plan.announce(part)
        current = self._passes[part]
        if not self._plan.own_order:
            current.round = self._round
        try:
            decoded = current.advance(wait)
        finally:
            self._round = current.round
        self._current = part
        if current.done:
            self._position.move_to(part.state, max(current.next, part.origin))
        return decoded


class ShuffledSchedule:
    """Reads one permutation of all sources, so it waits while any of them is down."""

    def __init__(self, plan: RangePlan) -> None:
        self.done = False
        self.awaited = plan.awaited
        self._plan = plan
        self._pass: RoundPass | None = None  # made once all parts are resolved

    def position_at(self, resume_at: int) -> Position:
        self._position.done = resume_at
        return self._position

    def advance(self, wait: float) -> DecodedBatches | None:
        plan = self._plan
        if self._pass is None:
            if not plan.resolve_all(wait):
                return None
            self._position = start = plan.begin_shuffle()
            order = shuffled_order(plan.shuffled_ranges(start), start)
            self._pass = RoundPass(plan.sources, plan.share, start.done, order)
        if self.done or not all(feed.up() for feed in plan.sources):
            return None
        try:
            for part in plan.parts:
                plan.announce(part)
            decoded = self._pass.read_rounds(self._position.size, final=True)
        except Timeout as error:
            plan.sources.lose(plan.sources.asked, error)
            return None
        self.done = self._pass.done
        return decoded
