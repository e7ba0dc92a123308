"""Where a reader goes on, as plain JSON values, and which share of the batches it reads.

A position names streams by identity and counts samples, never batches, so it holds for any kind of
source, any order of a list of sources, and any number of ranks, workers or batch size.
The exception is a position with an `owner`: a rank or worker that followed many sources in an order of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tfstream.client.arguments import integer, seed_of
from tfstream.errors import BadArgument
from tfstream.store.state import StreamState

VERSION = 2  # a position that has no `query`, no `windows` and no lanes is written as version 1


class Mark(NamedTuple):
    """Where a pass goes on at one source, after some draw."""

    offset: int  # the next to look at; in a shuffle, the next place of the permutation
    skipped: int = 0  # the draws that the condition has left out so far
    # For windows in order. One last step can make several whole, and `given` of those at `offset` are behind the mark.
    given: int = 0
    needed: int = 0  # these two are a `Lookback`
    idle: int = 0


@dataclass
class Position:
    """The dicts are keyed by a stream's identity, in hex."""

    stream: str
    epoch: int = 0
    starts: dict[str, int] = field(default_factory=dict)  # where the pass began
    offsets: dict[str, int] = field(default_factory=dict)  # in order: the next to read; shuffled: the range's end
    shuffle: int | None = None
    done: int = 0  # the places of a shuffled pass that lie behind it
    owner: list[int] | None = None  # see `ReaderShare.owner`
    window: list[int] | None = None  # the `run`, `runs` and perhaps `lanes` of a `WindowedPermutation`
    terms: dict[str, int] = field(default_factory=dict)  # of the sample before each of `offsets`: see store/terms.py
    by_offset: dict[str, str] = field(default_factory=dict)  # "ranks" or "workers": see `InOrderPass`
    query: str = ""  # a shuffled pass's condition and window
    annotations: dict[str, int] = field(default_factory=dict)  # how many the condition sees
    windows: dict[str, list[int]] = field(default_factory=dict)  # in order: `Query.window_key`, the rest of a `Mark`
    firsts: dict[str, int] = field(default_factory=dict)  # only at a loop's start: see `SourceRange.agreed_first`
    ends: dict[str, int] = field(default_factory=dict)  # in order: by which the condition judges episodes, if it does

    @property
    def lanes(self) -> int:
        return self.window[2] if self.window and len(self.window) > 2 else 1

    @property
    def size(self) -> int:
        """The number of samples from `starts` up to `offsets`: all those of a shuffled pass."""
        return sum(self.offsets.values()) - sum(self.starts.values())

    def dump(self) -> dict[str, Any]:
        value = {
            "version": VERSION if self.query or self.windows or self.lanes > 1 else 1,
            "stream": self.stream,
            "epoch": self.epoch,
            "starts": self.starts.copy(),
            "offsets": self.offsets.copy(),
        }
        if self.terms:
            value["terms"] = self.terms.copy()
        if self.by_offset:
            value["by_offset"] = self.by_offset.copy()
        if self.shuffle is not None:
            value["shuffle"], value["done"] = self.shuffle, self.done
        if self.owner:
            value["owner"] = self.owner.copy()
        if self.window:
            value["window"] = self.window.copy()
        if self.query:
            value["query"] = self.query
        if self.annotations:
            value["annotations"] = self.annotations.copy()
        if self.windows:
            value["windows"] = {identity: each.copy() for identity, each in self.windows.items()}
        if self.firsts:
            value["firsts"] = self.firsts.copy()
        if self.ends:
            value["ends"] = self.ends.copy()
        return value

    @classmethod
    def load(cls, value: Any) -> Position:
        version = value.get("version") if isinstance(value, Mapping) else None
        if isinstance(version, int) and version > (VERSION if value.keys() & {"query", "windows", "window"} else 1):
            raise BadArgument(f"this position has version {version}, and comes from a later tfstream. Upgrade this one")
        try:
            position = cls(
                str(value["stream"]),
                integer("epoch", value["epoch"]),
                {str(identity): integer("start", offset) for identity, offset in value["starts"].items()},
                {str(identity): integer("offset", offset) for identity, offset in value["offsets"].items()},
                None if value.get("shuffle") is None else seed_of(value["shuffle"]),
                integer("done", value.get("done", 0)),
                [integer("owner", n) for n in value.get("owner", ())] or None,
                [integer("window", n, 1, 2**30) for n in value.get("window", ())] or None,
                {str(identity): integer("term", term) for identity, term in value.get("terms", {}).items()},
                {str(identity): str(who) for identity, who in value.get("by_offset", {}).items()},
                str(value.get("query", "")),
                {str(identity): integer("count", n) for identity, n in value.get("annotations", {}).items()},
                {str(key): [integer("mark", n) for n in each] for key, each in value.get("windows", {}).items()},
                {str(identity): integer("first", first) for identity, first in value.get("firsts", {}).items()},
                {str(identity): integer("end", end) for identity, end in value.get("ends", {}).items()},
            )
            if version in (1, VERSION) and position._consistent():
                return position
        except (LookupError, TypeError, AttributeError, BadArgument):
            pass
        raise BadArgument(f"{value!r:.200} is not a position. Pass the `.position` of a Reader's batch, unchanged")

    def move_to(self, state: StreamState, offset: int) -> None:
        """Sets this position's offset in a stream, with the term by which a restored copy of it is detected."""
        identity = state.identity.hex()
        self.offsets[identity] = offset
        if offset <= state.end:
            self.terms[identity] = state.terms.before(offset)
        else:
            self.terms.pop(identity, None)

    def mark(self, identity: str, window_key: int) -> Mark:
        """Where windows of this kind go on. A position from other draws cannot say how far back they reach."""
        offset = self.offsets[identity]
        key, *rest = self.windows.get(identity, [None])
        if key == window_key:
            return Mark(offset, 0, *rest)
        return Mark(offset, needed=offset, idle=int(offset > self.starts[identity]))

    def part(self, identity: str) -> Position:
        """What a position in order says about one stream."""
        only: dict[str, Any] = {
            key: {identity: each[identity]} if identity in each else {} for key, each in self._by_stream().items()
        }
        return replace(self, **only)

    def update(self, other: Position) -> None:
        """Takes over what another position in order says about its streams."""
        for key, each in other._by_stream().items():
            getattr(self, key).update(each)

    def restarted(self) -> Position:
        """The start of the first pass over the same range."""
        if self.shuffle is not None:
            return replace(self, epoch=0, done=0)
        return replace(self, epoch=0, offsets=self.starts.copy(), terms={}, windows={})

    def _by_stream(self) -> dict[str, dict[str, Any]]:
        keys = ("starts", "offsets", "terms", "by_offset", "annotations", "windows", "ends")
        return {key: getattr(self, key) for key in keys}

    def _consistent(self) -> bool:
        if (self.window and len(self.window) not in (2, 3)) or (self.owner and len(self.owner) not in (4, 5)):
            return False
        if not all(len(each) == 4 and each[2] <= self.offsets[key] for key, each in self.windows.items()):
            return False
        ordered = all(self.starts[identity] <= offset for identity, offset in self.offsets.items())
        return ordered and len(self.offsets) == len(self.starts) and self.done <= self.size


@dataclass
class ReaderShare:
    """Which batches are this reader's. Ranks and workers divide a pass with no communication among them.

    A *round* is `world_size * batch_size` consecutive draws of the pass's order. Rank r gets the r-th batch of every
    round, or of an order with lanes every `world_size`-th draw. A rank's loader workers take the rounds in turn.
    """

    batch_size: int | None
    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1
    skips_gaps: bool = False

    @property
    def whole(self) -> bool:
        """Whether this reader gets every batch."""
        return self.world_size == self.workers == 1

    @property
    def round_size(self) -> int:
        return self.world_size * (self.batch_size or 1)

    @property
    def owner(self) -> list[int]:
        """This share as `Position.owner` stores it."""
        owner = [self.rank, self.world_size, self.batch_size or 0, self.workers]
        return [*owner, self.worker] if self.workers > 1 else owner

    @classmethod
    def of_owner(cls, owner: list[int]) -> ReaderShare:
        rank, world_size, batch_size, workers = owner[:4]
        return cls(batch_size, rank, world_size, owner[4] if len(owner) > 4 else 0, workers)

    def rounds(self, samples: int) -> int:
        """The number of rounds in so many samples. Only a single rank reads a last partial round."""
        return samples // self.round_size if self.world_size > 1 else -(-samples // self.round_size)
