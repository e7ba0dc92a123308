"""One source's part of a Reader's range, and the checks of the arguments that describe it."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tfstream.client.arguments import integer
from tfstream.client.reader.batching import NO_END, InOrder
from tfstream.client.reader.position import Position
from tfstream.client.sources.source_set import Feed, SourceSet
from tfstream.errors import BadArgument
from tfstream.store.state import StreamState


class SourceRange:
    """One source's part. Its `start` and `stop` are as the caller gave them until it is `fixed`."""

    def __init__(self, feed: Feed, start: Any, stop: Any) -> None:
        self.feed = feed
        self.start: Any = _checked_start(start)
        self.stop = NO_END if stop is None else integer("stop", stop)
        self.from_committed = self.start == "committed"
        self.fixed = False
        self.identity = ""  # stays empty if the source has no such stream
        self.origin = 0
        self.floating = False  # it starts at whatever is oldest
        self.resumed: Position | None = None
        self.walk: InOrder | None = None
        self.reported_absent = False
        self.announced = False  # this rank has told the source that it reads under the reader's name

    @property
    def state(self) -> StreamState:
        """The stream as it was last seen. Only for a leg that has an `identity`."""
        assert self.feed.state is not None
        return self.feed.state

    @property
    def position(self) -> Position | None:
        """The position that it starts from, even if the source has not answered yet."""
        return self.start if isinstance(self.start, Position) else self.resumed


def legs_of(feeds: SourceSet, start: Any, stop: Any) -> list[SourceRange]:
    starts, stops = _each(feeds, "start", start), _each(feeds, "stop", stop)
    return [SourceRange(*parts) for parts in zip(feeds, starts, stops, strict=True)]


def _each(feeds: SourceSet, name: str, value: Any) -> list[Any]:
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
