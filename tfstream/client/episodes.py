"""`Episode`, episode ids as arguments, and steps. `selection` gathers the steps into episodes.

Steps are read from the journal's copy of `episode_id`, `step` and `is_last`. No shard is read, unless `is_last` is
compressed or has several elements: the journal has no copy of it then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from tfstream.client.arguments import integer
from tfstream.client.sources.feed import Feed
from tfstream.client.waiting import log
from tfstream.errors import BadArgument, CorruptionError, ExpiredError, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.schema import Schema
from tfstream.store.state import StreamState, has_steps, step_keys
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import BadRecord


@dataclass(frozen=True, eq=False)
class Episode:
    """The stored steps of one episode. It is `complete` if they run from step 0 to one with `is_last`."""

    id: int
    offsets: Array = field(repr=False)  # in the order of the steps
    complete: bool
    length: int = field(init=False)
    total_reward: float | None = None  # None unless the stream has a scalar `reward`
    terminated: bool | None = None  # `is_terminal` on the step with `is_last`; None unless the stream has that scalar
    started: datetime | None = None  # when the first of its stored steps was committed
    annotations: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        vars(self)["length"] = len(self.offsets)

    @classmethod
    def lazy(cls, load_offsets: Callable[[], Array], facts: dict[str, Any]) -> Episode:
        """An episode whose offsets are loaded when they are first used. `facts` must have its length."""
        episode = object.__new__(cls)
        vars(episode).update({"annotations": {}, "_load_offsets": load_offsets, **facts})
        return episode

    if not TYPE_CHECKING:  # a type checker that sees __getattr__ stops reporting misspelt names

        def __getattr__(self, name: str) -> Any:
            if name != "offsets":
                raise AttributeError(f"'Episode' object has no attribute {name!r}", name=name, obj=self)
            return vars(self).setdefault(name, self._load_offsets())

    def __getstate__(self) -> dict[str, Any]:
        return {member.name: getattr(self, member.name) for member in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may have only `id`, `offsets` and `complete`."""
        vars(self).update({"length": len(state["offsets"]), "annotations": {}, **state})

    def __len__(self) -> int:
        return self.length


def require_steps(feed: Feed, state: StreamState) -> None:
    if not has_steps(state.schema):
        raise SchemaError(
            f"{feed} has no episodes: that takes the integer scalars episode_id and step in every sample. "
            f"Its fields are {', '.join(state.schema.fields):.400}"
        )


def scan(feed: Feed, start: int, stop: int) -> Iterator[tuple[int, Array]]:
    """The steps from `start` up to `stop`, in runs, each with its first offset. Skips samples that are gone."""
    while start < stop:
        try:
            steps = feed.source.steps(start, stop)
            if (state := feed.source.state) and "is_last" in state.schema.fields.keys() - step_keys(state.schema):
                steps = _with_is_last(feed, state.schema, start, steps)
        except ExpiredError as error:
            start = error.stop
            continue
        yield start, steps
        start += len(steps)


def _with_is_last(feed: Feed, schema: Schema, start: int, steps: Array) -> Array:
    """As many of `steps` as one read covers, with `is_last` set where all of its elements are true."""
    if schema.fields["is_last"].dtype.kind in "SU":
        raise SchemaError(f"{feed} has text in is_last, so its episodes have no known ends. Record it as a bool")
    records = feed.source.read(start, start + len(steps), ["is_last"])
    try:
        column = Decoder(schema.select(["is_last"])).decode(records)["is_last"]
    except BadRecord as error:
        raise CorruptionError(f"{feed}: the sample at offset {start + error.index} is damaged: {error}") from error
    steps = steps[: len(records)]
    steps["is_last"] = [value.size > 0 and value.all() for value in column]
    return steps


def report_repeats(
    feed: Feed, count: int, episode: int, step: int, offset: int, by: tuple[str, str] = ("episode_id", "step")
) -> None:
    log.warning(
        "tfstream: %s repeats an (%s, %s) %d times, first (%d, %d) at offset %d. Where two episodes run "
        "under one id at once, neither is complete or gives windows. Give every episode of every producer its own id",
        *(feed, *by, count, episode, step, offset),
    )


def exclude_list(exclude: Any) -> list[Any]:
    """The items of an `exclude` argument, not yet checked."""
    if isinstance(exclude, str | bytes) or not isinstance(exclude, Iterable):
        raise BadArgument(f"exclude is a list of episode ids, got {exclude!r:.80}. To choose fields, use fields=")
    return list(exclude)


def episode_id(item: Any, name: str = "an episode id in exclude") -> int:
    """An argument as an integer of 64 bits, signed or not. An `Episode` stands for its id."""
    return integer(name, getattr(item, "id", item), -(2**63), 2**64 - 1)


def episode_ids(exclude: Any) -> Array:
    """The ids in an `exclude` argument, sorted, and signed as the journal has them."""
    ids = [episode_id(item) % 2**64 for item in exclude_list(exclude)]
    return np.unique(np.array(ids, np.uint64).view(np.int64))


def signed_id(id: int) -> int:
    """An episode's id as journals hold it: the same 64 bits, as a signed number."""
    return (id + 2**63) % 2**64 - 2**63
