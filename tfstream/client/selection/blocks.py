"""Reads what selection needs of a range of samples, a block at a time. No other field is read."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tfstream.client.episodes import scan
from tfstream.client.sources.feed import Feed
from tfstream.errors import ExpiredError, StorageError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.schema import Schema
from tfstream.store.state import STEP, StreamState

BLOCK_SAMPLES = 1 << 16  # bounds the temporary arrays, and keeps them in the processor's cache

_NO_STEPS = np.empty(0, STEP)


class Block(NamedTuple):
    """The stored samples from `start` up to `stop`."""

    start: int
    stop: int
    steps: Array  # of dtype `STEP`; empty unless they were asked for
    columns: Columns


def state_of(feed: Feed, reaching: int = 0) -> StreamState:
    """The last state that was seen, or a new one if that has not reached this end."""
    state = feed.state if feed.state is not None and feed.state.end >= reaching else feed.refresh()
    if state is None:
        raise StorageError(f"there is no {feed}")
    return state


def schema_of(feed: Feed) -> Schema:
    """The fields that a condition may name: those of all the reader's sources."""
    state = state_of(feed)
    return feed.schema or state.schema


def blocks(feed: Feed, start: int, stop: int, keys: Collection[str], with_steps: bool) -> Iterator[Block]:
    """Leaves out the samples that are gone. `feed.state` must have reached `stop`."""
    if start >= stop:
        return
    if with_steps:
        for first, steps in scan(feed, start, stop):
            for low, high, columns in _columns(feed, first, first + len(steps), keys):
                yield Block(low, high, steps[low - first : high - first], columns)
        return
    runs = [(start, stop)] if state_of(feed).schema.fields.keys() & keys else _stored(feed, start, stop)
    for first, end in runs:
        for low, high, columns in _columns(feed, first, end, keys):
            yield Block(low, high, _NO_STEPS, columns)


def _stored(feed: Feed, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The ranges between the gaps."""
    gaps = feed.source.gaps(start, stop)
    start = max(start, (feed.source.state or state_of(feed)).first)
    for low, high in [*gaps, (stop, stop)]:
        yield start, low
        start = max(start, high)


def _columns(feed: Feed, start: int, stop: int, keys: Collection[str]) -> Iterator[tuple[int, int, Columns]]:
    own = sorted(state_of(feed).schema.fields.keys() & keys)
    defaults = {key: schema_of(feed).fields[key].default for key in keys if key not in own}  # of other sources' fields
    while start < stop:
        try:
            columns = feed.source.columns(start, stop, own) if own else {}
        except ExpiredError as error:
            start = error.stop
            continue
        count = len(columns[own[0]]) if own else stop - start
        if not count:
            raise StorageError(f"{feed} has no offset {start} any more. Was it restored from an older copy?")
        for low in range(0, count, BLOCK_SAMPLES):
            high = min(count, low + BLOCK_SAMPLES)
            part = {key: np.broadcast_to(default, high - low) for key, default in defaults.items()}
            yield start + low, start + high, part | {key: column[low:high] for key, column in columns.items()}
        start += count
