"""Episodes, found from the journal's copy of `episode_id`, `step` and `is_last`.

No shard is read, unless `is_last` is compressed or has several elements: the journal has no copy of it then.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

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
    offsets: Array  # in the order of the steps
    complete: bool

    @property
    def length(self) -> int:
        return len(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets)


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


def report_repeats(feed: Feed, count: int, episode: int, step: int, offset: int) -> None:
    log.warning(
        "tfstream: %s repeats an (episode_id, step) %d times, first (%d, %d) at offset %d. Where two episodes run "
        "under one id at once, neither is complete or gives windows. Give every episode of every producer its own id",
        *(feed, count, episode, step, offset),
    )


def episodes_in(runs: Iterable[tuple[int, Array]]) -> Iterator[Episode]:
    """Yields each episode once its last step is seen, and at the end those that have no last step.

    `is_last` ends an episode, so later steps with its id are another episode.
    """
    unfinished: dict[int, list[tuple[Array, Array]]] = {}
    for first, steps in runs:
        order = np.argsort(steps["episode_id"], kind="stable")
        ids, numbers, lasts = (steps[key][order] for key in ("episode_id", "step", "is_last"))
        # Cut the sorted rows into pieces: the steps of one episode within this run.
        stops = np.flatnonzero(np.append((ids[1:] != ids[:-1]) | lasts[:-1], True)) + 1
        starts = np.append(0, stops[:-1])
        offsets = order + first
        counted = np.logical_and.reduceat(numbers == np.arange(len(ids)) - np.repeat(starts, stops - starts), starts)
        by_end = np.argsort(order[stops - 1])
        parts = (column[by_end].tolist() for column in (ids[starts], starts, stops, lasts[stops - 1], counted))
        for episode, start, stop, ended, from_zero in zip(*parts, strict=True):
            if ended and from_zero and episode not in unfinished:
                yield Episode(episode, offsets[start:stop], True)
                continue
            unfinished.setdefault(episode, []).append((offsets[start:stop].copy(), numbers[start:stop].copy()))
            if ended:
                yield _joined(episode, unfinished.pop(episode), ended=True)
    for episode, pieces in unfinished.items():
        yield _joined(episode, pieces, ended=False)


def _joined(episode: int, pieces: list[tuple[Array, Array]], ended: bool) -> Episode:
    offsets, numbers = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(numbers, kind="stable")
    complete = ended and numbers[-1] == len(numbers) - 1 and (numbers[order] == np.arange(len(numbers))).all()
    return Episode(episode, offsets[order], bool(complete))


def list_episodes(feed: Feed, state: StreamState) -> list[Episode]:
    require_steps(feed, state)
    runs = list(scan(feed, state.first, state.end))
    if runs:
        _look_for_repeats(feed, runs)
    found = sorted(episodes_in(runs), key=lambda episode: episode.offsets[0])
    if state.schema.fields["episode_id"].dtype == np.uint64:
        return [Episode(episode.id % 2**64, episode.offsets, episode.complete) for episode in found]
    return found


def _look_for_repeats(feed: Feed, runs: list[tuple[int, Array]]) -> None:
    ids, numbers = (np.concatenate([steps[key] for _, steps in runs]) for key in ("episode_id", "step"))
    order = np.lexsort((numbers, ids))
    repeats = order[1:][(np.diff(ids[order]) == 0) & (np.diff(numbers[order]) == 0)]
    if len(repeats):
        row = repeats.min()
        offsets = np.concatenate([np.arange(start, start + len(run)) for start, run in runs])
        report_repeats(feed, len(repeats), ids[row], numbers[row], offsets[row])


def exclude_list(exclude: Any) -> list[Any]:
    """The items of an `exclude` argument, not yet checked."""
    if isinstance(exclude, str | bytes) or not isinstance(exclude, Iterable):
        raise BadArgument(f"exclude is a list of episode ids, got {exclude!r:.80}. To choose fields, use fields=")
    return list(exclude)


def episode_id(item: Any) -> int:
    """One item of an `exclude` argument as an integer of 64 bits, signed or not. An `Episode` stands for its id."""
    return integer("an episode id in exclude", getattr(item, "id", item), -(2**63), 2**64 - 1)


def episode_ids(exclude: Any) -> Array:
    """The ids in an `exclude` argument, sorted, and signed as the journal has them."""
    ids = [episode_id(item) % 2**64 for item in exclude_list(exclude)]
    return np.unique(np.array(ids, np.uint64).view(np.int64))
