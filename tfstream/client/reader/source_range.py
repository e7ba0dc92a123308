"""One source's part of a Reader's range, and the checks that its bounds and its start position hold there."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tfstream.client.arguments import integer
from tfstream.client.reader.position import Position, ReaderShare
from tfstream.client.sequences.orphans import Orphans
from tfstream.client.sources.chains import FramesGone
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import log
from tfstream.errors import BadArgument, StorageError
from tfstream.schema.batch import Array
from tfstream.store.read.keyframes import HORIZON
from tfstream.store.state import StreamState

NO_END = 1 << 62
_START_WORDS = ("earliest", "latest", "committed")


class SourceRange:
    """`start` and `stop` are as the caller gave them until the part is `resolved`, and offsets from then on."""

    def __init__(self, feed: Feed, start: Any, stop: Any, annotations_at: Any) -> None:
        self.feed = feed
        # How many annotations a condition sees. It stays None until one names an annotation.
        self.annotations = None if annotations_at is None else integer("annotations_at", annotations_at)
        self.start: Any = _checked_start(start)
        self.stop = NO_END if stop is None else integer("stop", stop)
        self.annotations_exist = False  # the source has been seen to have that many
        self.from_committed = self.start == "committed"
        self.seen_absent = False  # a follower found that the source has no such stream yet
        self.announced = False  # the source has been told that this rank reads under the reader's name
        self.resolved = False
        # Set when the part is resolved:
        self.identity = ""  # the stream's, in hex; it stays empty if the source has no such stream
        self.origin = 0  # where the pass began, which is before `start` if it was resumed
        self.first = 0  # the oldest offset that was stored at that moment
        self.from_oldest = False  # `start` was "earliest"
        self.resumed: Position | None = None  # the position that `start` came from
        self.began_at = 0  # `origin`, or where retention moved "earliest" to before the first batch
        self._reported_first: int | None = None  # the oldest stored offset when orphans were last logged

    @property
    def state(self) -> StreamState:
        """The stream as it was last seen. Only for a part that has an `identity`."""
        assert self.feed.state is not None
        return self.feed.state

    @property
    def position(self) -> Position | None:
        """The position that this part starts from, even if the source has not answered yet."""
        return self.start if isinstance(self.start, Position) else self.resumed

    @property
    def agreed_first(self) -> int | None:
        """The oldest stored offset, if one process has looked it up for all the workers of a loop."""
        return self.resumed.firsts.get(self.identity) if self.resumed else None

    def first_for(self, share: ReaderShare) -> int:
        """The offset before which samples count as gone from the start, and so get no place in the rounds."""
        return self.first if self.agreed_first is None or share.workers == 1 else self.agreed_first

    def orphans(self, share: ReaderShare, start: int) -> Orphans:
        """The video frames without a keyframe that get no place in a pass from `start`.

        A pass that began at the oldest sample leaves out those that retention had made by then, whatever its `on_gap`.
        """
        first = self.first_for(share)
        edges = [first] if share.skips_gaps or first == self.began_at else []
        if share.skips_gaps and self.feed.has_video:
            damage = self.feed.source.gaps(max(first, start - HORIZON), min(self.stop, self.state.end))
            edges += [stop for _, stop in damage]
        edges = [edge for edge in edges if edge + HORIZON > start]
        return Orphans(self.feed, edges, only_trimmed=not share.skips_gaps)

    def skippable(self, share: ReaderShare, error: FramesGone) -> Array:
        """The offsets that the pass goes on without, of the orphans that a fetch has found."""
        if share.skips_gaps:
            return error.offsets
        offsets: Array = error.offsets[error.trimmed & (error.first == self.began_at)]
        return offsets

    def report_orphans(self, share: ReaderShare, offsets: Array) -> None:
        """Logs that these are left out, unless the caller has only asked for whatever the stream begins with."""
        expected = not share.skips_gaps and (self.from_oldest or self.resumed is not None)
        if len(offsets) and not expected and self._reported_first != self.state.first:
            self._reported_first = self.state.first
            log.warning(
                "tfstream: skipping offset %d of %s, and any other whose video depends on a frame that is gone",
                *(offsets[0], self.feed),
            )

    def available(self, until: int = 0, wait: float = 0.0) -> tuple[int, bool]:
        """The offset up to which this part is stored, and whether that is its final end.

        First waits up to `wait` seconds for the stream to reach the offset `until`.
        """
        if self.state.end < min(until, self.stop) and not self.state.finished:
            self.feed.refresh(min(until, self.stop), wait)
        state = self.state
        return min(state.end, self.stop), state.finished or state.end >= self.stop


def source_ranges(sources: SourceSet, start: Any, stop: Any, annotations_at: Any) -> list[SourceRange]:
    starts = _for_each(sources, "start", start)
    stops = _for_each(sources, "stop", stop)
    counts = _for_each(sources, "annotations_at", annotations_at)
    return [SourceRange(*arguments) for arguments in zip(sources, starts, stops, counts, strict=True)]


def _for_each(sources: SourceSet, name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * len(sources)
    if len(value) != len(sources):
        raise BadArgument(f"{name} lists {len(value)} values for {len(sources)} sources")
    return list(value)


def _checked_start(start: Any) -> Any:
    if isinstance(start, Mapping):
        return Position.load(start)
    if start is None:
        return "earliest"
    if isinstance(start, Position | datetime) or (isinstance(start, str) and start in _START_WORDS):
        return start
    if hasattr(start, "__index__"):
        return integer("start", start)
    raise BadArgument(
        f"start must be 'earliest', 'latest', 'committed', an offset, a datetime or a position, got {start!r:.80}"
    )


def position_in(sources: SourceSet, feed: Feed, position: Position, state: StreamState) -> Position | None:
    """`position`, if it names this source's stream and still holds there. None for a source that is new to it."""
    if state.identity.hex() not in position.offsets:
        if not sources.many:
            same = position.stream == sources.stream
            other = (
                "another stream of that name, which was removed or lies elsewhere"
                if same
                else f"the stream {position.stream!r:.150}"
            )
            raise StorageError(f"this position is not in {feed}, but in {other}. Start from 'earliest'")
        outcome = "read from its oldest sample" if position.shuffle is None else "no part of this shuffled range"
        log.warning("tfstream: %s is new to the position, and is %s", feed, outcome)
        return None
    check_history(feed, position, state)
    return position


def check_history(feed: Feed, position: Position, state: StreamState) -> None:
    """Raises unless the stream still has the samples that it had up to its offset in `position`."""
    offset = position.offsets[state.identity.hex()]
    if offset > state.end:
        raise StorageError(
            f"this position is at offset {offset}, but {feed} ends at {state.end}. "
            "Was it restored from an older copy? Start from an offset instead"
        )
    term = position.terms.get(state.identity.hex())
    if term is not None and state.terms.contradict(offset, term):
        raise StorageError(
            f"this position is at offset {offset}, but {feed} has other samples below it than it had. "
            "Was it restored from an older copy? Resume from an earlier position, or start from an offset"
        )


def check_seed(position: Position, seed: int | None) -> None:
    if position.shuffle is not None and position.shuffle != seed:
        raise BadArgument(
            f"this position is in a pass with shuffle={position.shuffle}, not {seed}. "
            "Resume with the same seed, or leave out the position to begin a new pass"
        )


def unplaced(sources: SourceSet, parts: list[SourceRange], position: Position) -> StorageError | None:
    """The error to raise if the position names a stream that none of the sources holds."""
    if not any(part.resumed for part in parts):
        return StorageError(f"this position belongs to none of the sources of {sources}")
    missing = position.offsets.keys() - {part.identity for part in parts}
    if not missing or position.shuffle is not None:
        return None
    return StorageError(
        f"this position covers {len(position.offsets)} streams, and {sources} lacks {len(missing)} of them. "
        "Was a source left out, or its stream replaced? List it. To give up its unread samples, "
        f"name the position once for each source: start=[position] * {len(parts)}"
    )


def not_the_owner(parts: list[SourceRange], owner: ReaderShare) -> BadArgument:
    offsets = [part.start if part.resolved else "earliest" for part in parts]
    worker = f", in one of {owner.workers} loader workers" if owner.workers > 1 else ""
    return BadArgument(
        f"this position holds only for rank {owner.rank} of {owner.world_size} with batch_size={owner.batch_size}"
        f"{worker}: each rank and worker that follows many sources takes them in an order of its own. "
        "Give each rank its own position back, with at most one loader worker. Or commit on every rank and resume "
        "from 'committed'. With follow=False or a stop, or one stream gathered by `tfstream forward`, one position "
        f"holds for all. To go on from this one and accept skipped and repeated samples, use start={offsets!r:.400}"
    )
