"""Chooses a Reader's offsets: turns its `start` and `stop` into offsets at each source.

A source's part is resolved once, when that source first answers and has got far enough, and never moves afterwards.
A bound that ranks could each resolve to a different offset is refused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from tfstream.client.reader.commits import announce, resume_point
from tfstream.client.reader.position import Mark, Position, ReaderShare
from tfstream.client.reader.query import Query
from tfstream.client.reader.shuffling import Ranges, default_window, window_with_lanes
from tfstream.client.reader.source_range import (
    NO_END,
    SourceRange,
    check_seed,
    not_the_owner,
    position_in,
    source_ranges,
    unplaced,
)
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import log
from tfstream.errors import BadArgument, ExpiredError, StorageError, Timeout
from tfstream.store.state import StreamState

_AGREE = "Give every rank the same offset or position, or use the torch adapter, which agrees it for them"
_ENDLESS = "shuffle needs a range with an end: add follow=False. To draw from a live stream, use Replay"
_KEEPS_ITS_END = (
    "tfstream: %s has grown, but the resumed pass ends at offset %d, by which it has judged episodes. "
    "For later ones, begin a new pass, or read with window='episode'"
)
_UNJUDGED = (
    "a condition on an episode's length, reward or termination cannot judge a step before its episode has ended, and a "
    "Reader passes each step once. Give the range an end, with follow=False or stop=, or use window='episode' or Replay"
)


class RangePlan:
    """The range that a reader covers, with one of `parts` for each source."""

    def __init__(
        self,
        sources: SourceSet,
        share: ReaderShare,
        start: Any,
        stop: Any,
        *,
        follow: bool,
        seed: int | None,
        shuffle_run: int | None,
        name: str | None,
        timeout: float | None,
        query: Query,
        annotations_at: Any,
        agreed_annotations: Sequence[int | None] | None = None,
    ) -> None:
        """`agreed_annotations` stands in for each source's present count of annotations."""
        self.query = query
        self.sources = sources
        self.share = share
        self.seed = seed
        self.timeout = timeout
        self._given = Position.load(start) if isinstance(start, Mapping) else None  # one position for all sources
        self.parts = source_ranges(sources, self._given or start, stop, annotations_at)
        # Whether all ranks and workers know that the range ends. A finished stream does not count: some may have
        # started before it was finished.
        self.common_end = not follow or all(part.stop < NO_END for part in self.parts)
        self.chosen_epoch: int | None = None  # set by the adapters, before the first batch
        self.own_order = False  # set by the schedule: this reader takes whichever source has samples
        self._follow = follow
        self._shuffle_run = shuffle_run
        self._name = name
        self.agreed_annotations = agreed_annotations or [None] * len(sources)
        self._shuffle_began = Position(sources.stream)  # kept for `began`, which must not call a source

        words = {part.start for part in self.parts if isinstance(part.start, str)}
        if "committed" in words and name is None:
            raise BadArgument("start='committed' needs the name under which it was committed: add name='...'")
        if "latest" in words and share.world_size > 1:
            raise BadArgument(f"start='latest' is another offset for each rank. {_AGREE}")
        if self._given is not None:
            check_seed(self._given, seed)
            query.check_resumes(self._given)
        query.check(sources)
        if not follow or "latest" in words or seed is not None:
            self.resolve_all()
        elif "committed" in words or query.uses_annotations or query.needs_end or not (query.is_plain or share.whole):
            with suppress(Timeout):  # a follower waits for its daemon, and resolves its range when that answers
                self.resolve_all()
        if share.world_size > 1:
            self.check_owners(ranks_only=True)

    # Resolving the bounds.

    def resolve_all(self, wait: float = 0.0) -> bool:
        """Resolves the parts whose sources answer. Returns whether all are resolved."""
        self.sources.contact()
        for part in self.parts:
            try:
                if not part.resolved and part.feed.up():
                    self.resolve(part, wait)
            except Timeout as error:
                self.sources.lose(part.feed, error)
        return all(part.resolved for part in self.parts)

    def resolve(self, part: SourceRange, wait: float) -> bool:
        """Turns a part's bounds into offsets. Returns False if its stream has not got far enough for that."""
        seen = part.feed.state
        state = part.feed.refresh(seen.end + 1 if seen else 0, wait)
        if part.start == "committed":
            part.start = (resume_point(part.feed, self._name or "", self.share) if state else None) or "earliest"
        if state is None:
            self._resolve_absent(part)
            return part.resolved
        identity = state.identity.hex()
        start = part.start
        resumed = None
        if isinstance(start, Position):
            check_seed(start, self.seed)
            self.query.check_resumes(start)
            resumed = position_in(self.sources, part.feed, start, state)
            start = "earliest" if resumed is None else resumed.offsets[identity]
        self.query.check(self.sources)
        part.annotations = self._annotations_of(part, self.query, resumed)
        if isinstance(start, datetime):
            start = self._start_at(part.feed, start)
            if start != "earliest" and start >= state.end and self._follow and not state.finished:
                return False
        if start == "latest":
            start = part.start = state.end
        if resumed and self.query.needs_end and (end := resumed.ends.get(identity, NO_END)) < part.stop:
            # By a later end, an episode that was running would count, although its earlier steps were passed over.
            part.stop = end
            if end < state.end:
                log.warning(_KEEPS_ITS_END, part.feed, end)
        # The offset in a shuffled position is the end of its range.
        stop = start if resumed and resumed.shuffle is not None else self._stop_of(part, state)
        if self.seed is not None and stop > state.end:
            return False
        if start == "earliest" and state.first and self.seed is not None and self.share.world_size > 1:
            raise BadArgument(
                f"retention moves the start of {part.feed}, so ranks that shuffle from the oldest sample (now at "
                f"{state.first}) could each get another order. {_AGREE}"
            )
        self._check_range(self.query, part, stop, state.first if start == "earliest" else 0)
        part.from_oldest = start == "earliest"
        part.first = state.first
        part.start = state.first if part.from_oldest else start
        part.stop = stop
        part.origin = part.began_at = resumed.starts[identity] if resumed else part.start
        part.identity = identity
        part.resumed = resumed
        self._mark_resolved(part)
        return True

    def change_query(self, query: Query) -> None:
        """Takes another condition, or raises and keeps the present one."""
        query.check(self.sources)
        parts = self._found()
        for part in parts:
            self._check_range(query, part, part.stop, part.first if part.from_oldest else 0)
        counts = [self._annotations_of(part, query, part.resumed) for part in parts]
        for part, count in zip(parts, counts, strict=True):
            part.annotations = count
        self.query = query

    def _check_range(self, query: Query, part: SourceRange, stop: int, oldest: int = 0) -> None:
        """Raises if the query cannot be asked up to this stop, or from an `oldest` sample that retention has chosen."""
        state = part.feed.state
        if query.needs_end and stop == NO_END and not (state and state.finished):
            raise BadArgument(_UNJUDGED)
        if oldest and not (query.is_plain or self.share.whole or self.share.skips_gaps):
            raise BadArgument(
                f"retention moves the start of {part.feed}, so ranks that count their {query.noun}s from the oldest "
                f"sample (now at {oldest}) could each get other rounds. {_AGREE}"
            )

    def _annotations_of(self, part: SourceRange, query: Query, resumed: Position | None) -> int | None:
        agreed = self.agreed_annotations[part.feed.index]
        return query.annotations_at(part, resumed, agreed, self.share.world_size)

    def _start_at(self, feed: Feed, when: datetime) -> Any:
        """The start that a time stands for: an offset, or "earliest"."""
        try:
            return feed.start_at(when)
        except ExpiredError as error:
            if not self.share.skips_gaps:
                raise
            log.warning("tfstream: skipping samples that are gone: %s", error)
            return "earliest"

    def _stop_of(self, part: SourceRange, state: StreamState) -> int:
        if state.finished or part.stop <= state.end:
            return min(part.stop, state.end)
        if self._follow:
            if self.seed is not None and part.stop == NO_END:
                raise BadArgument(_ENDLESS)
            return part.stop
        if self.share.world_size > 1:
            raise BadArgument(
                f"{part.feed} is not finished, so follow=False would end at another offset for each rank. "
                f"Give every rank the same stop (now at most {state.end}), run `tfstream finish`, "
                "or use the torch adapter, which agrees the end for them"
            )
        return state.end

    def _resolve_absent(self, part: SourceRange) -> None:
        """Handles a source that has no such stream. A follower leaves its part unresolved, and asks again later."""
        many = self.sources.many
        if isinstance(part.start, Position) and not many:
            raise StorageError(
                f"this position is in a stream that is gone: {self.sources.missing()}. "
                "If its root was lost, `tfstream restore` brings it back from the archive, and the position stays valid"
            )
        if part.start == "latest":
            part.start = 0
        if many and part.stop == 0:
            part.start = 0
            self._mark_resolved(part)
        elif self._follow:
            if self.seed is not None and part.stop == NO_END and not isinstance(part.start, Position):
                raise BadArgument(_ENDLESS)
            self._check_range(self.query, part, part.stop)
            if many and not part.seen_absent:
                log.warning("tfstream: there is no %s yet. It is read once it exists", part.feed)
            part.seen_absent = True
        elif many:
            raise StorageError(f"there is no {part.feed}. Correct that source, or take it out of the list")
        else:
            raise self.sources.missing()

    def _mark_resolved(self, part: SourceRange) -> None:
        """After the last part, also checks that the sources hold a stream, and every stream of the position."""
        part.resolved = True
        if all(each.resolved for each in self.parts):
            if not self._found():
                raise self.sources.missing()
            if self._given is not None and (error := unplaced(self.sources, self.parts, self._given)) is not None:
                self.parts[-1].resolved = False  # so that the next call raises too
                self.parts[-1].start = self._given
                raise error

    def _found(self) -> list[SourceRange]:
        return [part for part in self.parts if part.identity]

    def check_owners(self, ranks_only: bool = False) -> None:
        """Refuses a position that holds only for another rank or worker. `ranks_only` ignores the workers."""
        compared = slice(3 if ranks_only else None)
        for part in self.parts:
            owner = part.position and part.position.owner
            if owner and (owner[compared] != self.share.owner[compared] or self.seed is not None):
                with suppress(Timeout):
                    self.resolve_all()  # the error lists the position's offsets
                raise not_the_owner(self.parts, ReaderShare.of_owner(owner))

    # Where this pass starts. A start position holds only in its own epoch, unless the range has no end.

    @property
    def epoch(self) -> int:
        """The number of the pass that is read. By default it is that of the start position."""
        resumed = (part.position.epoch for part in self.parts if part.position)
        return max(resumed, default=0) if self.chosen_epoch is None else self.chosen_epoch

    def _has_end(self) -> bool:
        ends = (part.stop < NO_END or (part.feed.state and part.feed.state.finished) for part in self.parts)
        return not self._follow or all(ends)

    def _applies(self, position: Position) -> bool:
        return position.epoch == self.epoch or not self._has_end()

    def in_this_epoch(self, position: Position) -> Position:
        return replace(position if self._applies(position) else position.restarted(), epoch=self.epoch)

    def first_offset(self, part: SourceRange) -> int:
        start: int = part.start
        return start if part.resumed is None or self._applies(part.resumed) else part.origin

    def first_mark(self, part: SourceRange) -> Mark:
        offset = self.first_offset(part)
        if self.query.window is not None and part.resumed is not None and self._applies(part.resumed):
            return part.resumed.mark(part.identity, self.query.window_key)
        return Mark(offset, needed=offset)

    def move(self, position: Position, part: SourceRange, mark: Mark) -> None:
        """Sets what a position in order says about this part."""
        position.move_to(part.state, mark.offset)
        if self.query.window is not None:
            position.windows[part.identity] = [self.query.window_key, *mark[2:]]
        if part.annotations is not None:
            position.annotations[part.identity] = part.annotations
        if self.query.needs_end:
            position.ends[part.identity] = part.stop
        else:
            position.ends.pop(part.identity, None)

    def by_offset(self, part: SourceRange) -> str | None:
        """Whether other "ranks" or "workers" may have found another oldest offset. See `InOrderPass`."""
        if not self.query.is_plain:
            return None
        if part.resumed is not None:
            return part.resumed.by_offset.get(part.identity)
        if part.from_oldest and self.share.workers > 1 and self.own_order:
            return "workers"
        unaligned = part.from_oldest and part.start % self.share.round_size
        orphaned = part.feed.has_video and part.start == part.first  # see `OffsetOrder`
        return "ranks" if (unaligned or orphaned) and self.share.world_size > 1 else None

    def start_position(self, part: SourceRange) -> Position:
        """The position at which a pass in order starts in this part. It names no other source."""
        position = Position(self.sources.stream, self.epoch, {part.identity: part.origin})
        self.move(position, part, self.first_mark(part))
        if by_offset := self.by_offset(part):
            position.by_offset[part.identity] = by_offset
        if part.resumed is not None:
            position.owner = part.resumed.owner
        return position

    def begin_shuffle(self) -> Position:
        """The position at which a shuffled pass starts. All parts must be resolved."""
        self.check_owners()
        self._shuffle_began = self._shuffled_start()
        return replace(self._shuffle_began)

    def _shuffled_start(self) -> Position:
        parts = self._found()
        resumed = [part.resumed for part in parts if part.resumed and part.resumed.shuffle is not None]
        if resumed:
            furthest = max(resumed, key=lambda position: (position.epoch, position.done))
            if not furthest.offsets.keys() <= {part.identity for part in parts}:
                raise StorageError(
                    f"this shuffled pass covers a stream that is not among {self.sources}. List its source"
                )
            for part in parts:  # one that missed the commits has resolved a range of its own
                part.stop = furthest.offsets.get(part.identity, part.stop)
                part.annotations = furthest.annotations.get(part.identity, part.annotations)
            done = furthest.done if furthest.epoch == self.epoch else 0
            position = replace(furthest, stream=self.sources.stream, epoch=self.epoch, done=done, firsts={})
        else:
            position = self._new_shuffle(parts)
        # Every pass chooses its lanes anew: the adapters fix a range before they know its ranks, which may also change.
        if self._shuffle_run is not None and not position.done:
            # Where a query leaves draws out, the others change places, and so do not keep to their ranks' lanes.
            position.window = window_with_lanes(self._shuffle_run, self.share.world_size if self.query.is_plain else 1)
        return position

    def _new_shuffle(self, parts: list[SourceRange]) -> Position:
        position = Position(self.sources.stream, self.epoch, shuffle=self.seed, query=str(self.query))
        for part in parts:
            position.starts[part.identity] = min(part.start, part.stop)
            position.move_to(part.state, part.stop)
            if self.query.uses_annotations and part.annotations is not None:
                position.annotations[part.identity] = part.annotations
        if self._shuffle_run is None:
            position.window = default_window(self.shuffled_ranges(position), self.share.world_size)
        return position

    def shuffled_ranges(self, position: Position) -> Ranges:
        """Each source with its start and stop. They are sorted by identity, so the list of sources may be reordered."""
        parts = {part.identity: part for part in self.parts}
        return [
            (parts[identity], position.starts[identity], stop) for identity, stop in sorted(position.offsets.items())
        ]

    def announce(self, part: SourceRange) -> None:
        """Tells a source, once, that this rank reads under the reader's name."""
        if self._name and self.share.world_size > 1 and self.share.worker == 0 and part.identity and not part.announced:
            self.sources.asked = part.feed  # the source to blame for a Timeout
            announce(part.feed, self._name, self.share.rank)
            part.announced = True

    def began(self) -> Position:
        """Where this reader was told to start, for its commits. Leaves out the sources that start at "committed"."""
        parts = [part for part in self._found() if not part.from_committed]
        if self.seed is not None and parts:
            return self._shuffle_began
        position = Position(self.sources.stream, self.epoch)
        for part in parts:
            position.update(self.start_position(part))
        return position

    def awaited(self) -> str:
        """What a wait is for, in words that follow "waiting for"."""
        exists = self.sources.chosen.whole is not None
        return self.sources.describe(f"more samples in {self.sources}" if exists else f"{self.sources} to be created")
