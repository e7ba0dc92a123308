"""One source's part of a Reader's range, and the checks of the arguments that describe it."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tfstream.client.arguments import integer
from tfstream.client.reader.position import Position
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.source_set import SourceSet
from tfstream.errors import BadArgument
from tfstream.store.state import StreamState

NO_END = 1 << 62
_START_WORDS = ("earliest", "latest", "committed")


class SourceRange:
    """`start` and `stop` are as the caller gave them until the part is `resolved`, and offsets from then on."""

    def __init__(self, feed: Feed, start: Any, stop: Any) -> None:
        self.feed = feed
        self.start: Any = _checked_start(start)
        self.stop = NO_END if stop is None else integer("stop", stop)
        self.from_committed = self.start == "committed"
        self.seen_absent = False  # a follower found that the source has no such stream yet
        self.resolved = False
        # Set when the part is resolved:
        self.identity = ""  # the stream's, in hex; it stays empty if the source has no such stream
        self.origin = 0  # where the pass began, which is before `start` if it was resumed
        self.from_oldest = False  # `start` was "earliest"
        self.resumed: Position | None = None  # the position that `start` came from

    @property
    def state(self) -> StreamState:
        """The stream as it was last seen. Only for a part that has an `identity`."""
        assert self.feed.state is not None
        return self.feed.state

    @property
    def position(self) -> Position | None:
        """The position that this part starts from, even if the source has not answered yet."""
        return self.start if isinstance(self.start, Position) else self.resumed

    def available(self) -> tuple[int, bool]:
        """The offset up to which this part is stored, and whether that is its final end."""
        state = self.state
        return min(state.end, self.stop), state.finished or state.end >= self.stop

    def wait_for(self, until: int, wait: float) -> tuple[int, bool]:
        """`available`, after waiting up to `wait` seconds for the stream to reach the offset `until`."""
        end, final = self.available()
        if end < until and not final:
            self.feed.refresh(min(until, self.stop), wait)
            return self.available()
        return end, final


def source_ranges(sources: SourceSet, start: Any, stop: Any) -> list[SourceRange]:
    starts = _for_each(sources, "start", start)
    stops = _for_each(sources, "stop", stop)
    return [SourceRange(*arguments) for arguments in zip(sources, starts, stops, strict=True)]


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
