"""Decides which source gives a Reader's next batches, and tracks the position after each batch.

Wherever a position must hold for other ranks or workers, the order of the rounds follows from the arguments alone.
The one exception is ranks or workers that follow many sources: each takes whichever source has samples, so its
positions name it as their `owner`, and no other may resume from them.

Both schedules have `advance`, which returns the next batches, or None if there are none within `wait` seconds or the
schedule is `done`; and `position_at`, which moves past one of the batches that it returned last, as that is delivered.
"""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from tfstream.client.reader.batching import DecodedBatches, InOrderPass, RoundPass
from tfstream.client.reader.gaps import Gaps
from tfstream.client.reader.orders import Order, SelectedOrder, offset_order
from tfstream.client.reader.position import Mark, Position
from tfstream.client.reader.range_plan import RangePlan
from tfstream.client.reader.sequential import SequentialPass
from tfstream.client.reader.shuffling import FilteredOrder, PermutedOrder, RangeSelection
from tfstream.client.reader.source_range import SourceRange
from tfstream.client.reader.walks import FIRST_STRETCH, Walk, walk_of
from tfstream.client.waiting import log
from tfstream.errors import Timeout


class Checkpoint(NamedTuple):
    """A schedule's place after a batch. `rewind` can go back to it."""

    skipped: int
    position: dict[str, Any] | None = None
    skipped_by_part: dict[SourceRange, int] | None = None
    unread: tuple[SourceRange, ...] = ()


class InOrderSchedule:
    """Reads each source in order: one source after the other, or with `plan.own_order` whichever has samples."""

    def __init__(self, plan: RangePlan) -> None:
        self.done = False
        self._plan = plan
        self._position = Position(plan.sources.stream)
        self._started = False
        self._unread = deque(plan.parts)  # the parts that are not read to their end; the first is tried next
        self._passes: dict[SourceRange, InOrderPass | SequentialPass] = {}
        self._walks: dict[SourceRange, tuple[Walk, Gaps]] = {}  # they outlast a change of the condition
        self._skipped: dict[SourceRange, int] = {}  # up to `_position`
        self._current = plan.parts[0]  # the part that gave the last batches
        self._round = 0  # when the sources are read one after the other, their rounds are numbered through
        self._rewound = False

    @property
    def skipped(self) -> int:
        return sum(self._skipped.values())

    def position_at(self, resume_at: int | list[int]) -> Position:
        if isinstance(resume_at, int):
            self._position.move_to(self._current.state, resume_at)
        else:
            self._move(self._current, Mark(*resume_at))
        return self._position

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.skipped, self._position.dump(), dict(self._skipped), tuple(self._unread))

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Gives up whatever was selected after the checkpoint, or else after the last batch, for a new condition."""
        self._passes.clear()
        self._rewound = True
        if checkpoint is not None:
            self.done = False
            self._position = Position.load(checkpoint.position)
            self._skipped = dict(checkpoint.skipped_by_part or {})
            self._unread = deque(checkpoint.unread)
            self._walks.clear()  # they have let go of what lies that far back

    def awaited(self) -> str:
        plan = self._plan
        if not plan.query.is_plain and self._passes:
            return plan.sources.describe(self._awaited_draws())
        if plan.sources.many or not self._passes:
            return plan.awaited()
        size = plan.share.round_size
        samples = f"{size} samples" if size > 1 else "a sample"
        return f"{samples} from offset {self._passes[self._current].last_mark().offset} of {plan.sources}"

    def _awaited_draws(self) -> str:
        plan = self._plan
        query = plan.query
        size = plan.share.round_size
        what = f"{size} {query.noun}s" if size > 1 else f"a {query.noun}"
        what += f" of {plan.sources}"
        if query.needs_end and not all(part.available()[1] for part in self._passes):
            return f"{plan.sources} to reach its stop, by which where={query.where} judges episodes"
        passes = [each for each in self._passes.values() if isinstance(each, InOrderPass)]
        matched = sum(max(0, each.order.end - each.next) for each in passes)
        if query.condition is None:
            return f"{what} ({matched or 'none'} so far)"
        if not matched and (explanation := self._explanation()):
            return f"{what}, but {explanation}"
        seen = matched + sum(each.order.skipped for each in passes) - sum(self._skipped.get(p, 0) for p in self._passes)
        return f"{what} with where={query.where}, which matches {matched or 'none'} of the {seen} unread {query.noun}s"

    def _explanation(self) -> str:
        return next(filter(None, (walk.explain() for walk, _ in self._walks.values())), "")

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
        if not self._unread and not self.done:
            self.done = True
            fresh = all(self._plan.first_offset(part) == part.origin for part in self._passes) and not self._rewound
            if fresh and all(isinstance(each, InOrderPass) and not each.order.end for each in self._passes.values()):
                _report_empty(self._plan, self.skipped, self._explanation())
        return None

    def _start(self) -> None:
        """Chooses the order of the sources. This waits for the first batch, by when the workers are known."""
        plan = self._plan
        plan.resolve_all()
        plan.check_owners()
        owned = any(part.position and part.position.owner for part in plan.parts)
        plan.own_order = owned or (plan.sources.many and (plan.share.whole or not plan.common_end))
        self._started = True
        self._rewound = False
        if plan.own_order and not plan.share.whole:
            self._position.owner = plan.share.owner
        for part in plan.parts:
            if not part.resolved and part.position:  # a source that is down keeps its place in the position
                self._position.update(plan.in_this_epoch(part.position))
        for part in plan.parts:
            if part.identity:
                self._enter(part)

    def _enter(self, part: SourceRange) -> None:
        """Adds a part that was just resolved to the position."""
        self._position.epoch = self._plan.epoch
        self._position.windows.pop(part.identity, None)  # those of a position from other draws
        self._position.update(self._plan.start_position(part))
        self._skipped[part] = 0

    def _move(self, part: SourceRange, mark: Mark) -> None:
        self._plan.move(self._position, part, mark)
        self._skipped[part] = mark.skipped

    def _new_pass(self, part: SourceRange) -> InOrderPass | SequentialPass:
        """A pass from the position."""
        plan = self._plan
        share = plan.share
        query = plan.query
        mark = self._position.mark(part.identity, query.window_key)._replace(skipped=self._skipped[part])
        if query.is_plain and not self._rewound:
            if share.whole:
                return SequentialPass(plan.sources, share, part, mark.offset)
            by_offset = plan.by_offset(part)
            if by_offset and not plan.own_order:
                by_offset = "ranks"  # a rank's workers take turns from a common start
            return InOrderPass(plan.sources, share, part, offset_order(part, share, mark.offset), by_offset=by_offset)
        if part in self._walks:
            walk, gaps = self._walks[part]
            walk.rewind(query, mark, share.round_size * 3 // 2 if share.batch_size else FIRST_STRETCH)
        else:
            gaps = Gaps(part, share, mark.offset if query.window is None else part.origin)
            gaps.at_oldest &= mark.offset == part.origin
            walk = walk_of(part, gaps, query, mark, part.origin, strict=not share.skips_gaps)
            self._walks[part] = walk, gaps
        return InOrderPass(plan.sources, share, part, SelectedOrder(part, walk, mark), query.window, gaps=gaps)

    def _advance_part(self, part: SourceRange, wait: float) -> DecodedBatches | None:
        if part not in self._skipped:
            self._plan.check_owners()
            self._enter(part)
        if part not in self._passes:
            self._passes[part] = self._new_pass(part)
        self._plan.announce(part)
        current = self._passes[part]
        if not self._plan.own_order:
            current.round = self._round
        self._current = part
        try:
            decoded = current.advance(wait)
        finally:
            self._round = current.round
        if current.done:
            mark = current.last_mark()
            self._move(part, mark._replace(offset=max(mark.offset, part.origin)))
            if part in self._walks:
                self._walks[part][0].release(part.stop)
        return decoded


class ShuffledSchedule:
    """Reads one permutation of all sources, so it waits while any of them is down."""

    def __init__(self, plan: RangePlan) -> None:
        self.done = False
        self.skipped = 0
        self.awaited = plan.awaited
        self._plan = plan
        self._selection: RangeSelection | None = None  # made once all parts are resolved
        self._pass: RoundPass | None = None  # made once that is complete

    def position_at(self, resume_at: int | list[int]) -> Position:
        mark = Mark(resume_at) if isinstance(resume_at, int) else Mark(*resume_at)
        self._position.done = mark.offset
        self.skipped = mark.skipped
        return self._position

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.skipped)

    def advance(self, wait: float) -> DecodedBatches | None:
        plan = self._plan
        if self._selection is None:
            if not plan.resolve_all(wait):
                return None
            self._position = start = plan.begin_shuffle()
            ranges = plan.shuffled_ranges(start)
            self._permuted = PermutedOrder(ranges, start)
            self._selection = RangeSelection(plan.sources, ranges, self._permuted, plan.query)
        if self.done or not all(feed.up() for feed in plan.sources):
            return None
        try:
            for part in plan.parts:
                plan.announce(part)
            if self._pass is None:
                order = self._order(self._selection)
                self._pass = RoundPass(plan.sources, plan.parts, plan.share, order, plan.query.window)
            decoded = self._pass.advance(0.0)
        except Timeout as error:
            plan.sources.lose(plan.sources.asked, error)
            return None
        if self._pass.done:
            self.done = True
            self.skipped = self._pass.order.skipped
            if not self._permuted.start and not self._selection.count:
                _report_empty(plan, self.skipped, self._selection.explanation)
        return decoded

    def _order(self, selection: RangeSelection) -> Order:
        query = self._plan.query
        share = self._plan.share
        permuted = self._permuted
        leaves_out = not query.is_plain or share.skips_gaps or self._plan.sources.chosen.has_video
        if permuted.start == permuted.end or not leaves_out:
            return permuted
        selection.read(share)
        if query.is_plain and not selection.gaps and not share.whole:
            return permuted
        return FilteredOrder(permuted, selection, query)


def _report_empty(plan: RangePlan, skipped: int, explanation: str) -> None:
    query = plan.query
    if query.is_plain or plan.share.worker:
        return
    if skipped:
        why = explanation or f"where={query.where} matches none of the {skipped} {query.noun}s of {plan.sources}"
        log.warning("tfstream: the pass is empty: %s", why)
    elif query.window is not None:
        log.warning("tfstream: the pass is empty: its range of %s has no %s", plan.sources, query.noun)
