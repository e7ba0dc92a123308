"""Lists episodes, and finds one by its id."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta, timezone
from typing import Any

import numpy as np

from tfstream.client.episodes import Episode, report_repeats, require_steps, scan
from tfstream.client.selection.annotation_table import AnnotationTable
from tfstream.client.selection.blocks import BLOCK_SAMPLES, Block, blocks
from tfstream.client.selection.condition import Condition, Plan
from tfstream.client.selection.episode_table import FACT_FIELDS, EpisodeTable, fact_keys, has_fact
from tfstream.client.selection.inputs import EpisodeInputs, Inputs, has_unsigned_ids
from tfstream.client.selection.offset_log import OffsetLog
from tfstream.client.sources.feed import Feed
from tfstream.schema.batch import Array
from tfstream.store.state import StreamState

_EPOCH = datetime.fromtimestamp(0, timezone.utc)


class Listing:
    """The episodes of a stream in one state. It takes memory for episodes, and none for steps."""

    def __init__(self, feed: Feed, state: StreamState) -> None:
        require_steps(feed, state)
        self._feed = feed
        self._state = state
        self._facts = [fact for fact in FACT_FIELDS if has_fact(state.schema, fact)]
        self._table = table = EpisodeTable(state.first, fact_keys(self._facts))
        self._log = OffsetLog()
        for block in blocks(feed, state.first, state.end, table.keys, True):
            self._log.add(block, table.add(block))
        if table.repeats:
            report_repeats(feed, table.repeats, *table.first_repeat)
        self._annotations = AnnotationTable(feed)
        self._annotations.catch_up()
        self._inputs = EpisodeInputs(table["id"], has_unsigned_ids(state.schema), self._annotations, table.__getitem__)

    def episodes(self, condition: Condition | None) -> list[Episode]:
        """Those with a selected sample, in the order in which they began."""
        table = self._table
        rows = np.arange(len(table))
        if condition is not None and len(table):
            rows = rows[self._selected(condition.plan(self._state.schema))]
            condition.warn_of_misspellings(self._annotations)
        facts: dict[str, list[Any]] = {
            name: self._inputs.fact(name)[rows].tolist() for name in ("id", "length", "complete", *self._facts)
        }
        facts["annotations"] = self._annotations.of(table["id"][rows].tolist())
        facts["started"] = list(map(_moment, self._feed.source.times(table["first"][rows]).tolist()))
        return list(_episodes(self._log, rows, facts))

    def explain(self, condition: Condition) -> str:
        """A sentence for when it has selected nothing."""
        judged = f"the {len(self._table):,} episodes of {self._feed}"
        return condition.explain(judged, self._annotations, int(self._table["complete"].sum()))

    def _selected(self, plan: Plan) -> Array:
        table = self._table
        if not plan.needs.keys:
            return plan.judge(Inputs(len(table), {}, self._inputs))
        selected = np.zeros(len(table), bool)
        for block in blocks(self._feed, self._state.first, self._state.end, plan.needs.keys, True):
            rows = table.locate(block).rows_of_steps()
            selected[rows[plan.judge(Inputs(len(rows), block.columns, self._inputs, rows))]] = True
        return selected


def episodes_in(runs: Iterable[tuple[int, Array]]) -> Iterator[Episode]:
    """The episodes in runs of steps, each run with its first offset. Their ids are signed.

    They come in the order in which they ended, followed by those that have not.
    """
    table = EpisodeTable(0, set())
    log = OffsetLog()
    for first, steps in runs:
        for low in range(0, len(steps), BLOCK_SAMPLES):
            part = steps[low : low + BLOCK_SAMPLES]
            block = Block(first + low, first + low + len(part), part, {})
            log.add(block, table.add(block))
    order = np.lexsort((table["last"], ~table["ended"]))
    for low in range(0, len(order), BLOCK_SAMPLES):
        rows = order[low : low + BLOCK_SAMPLES]
        yield from _episodes(log, rows, {name: table[name][rows].tolist() for name in ("id", "length", "complete")})


def _episodes(log: OffsetLog, rows: Array, facts: dict[str, list[Any]]) -> Iterator[Episode]:
    read = log.offsets
    for row, *values in zip(rows.tolist(), *facts.values(), strict=True):
        yield Episode.lazy(functools.partial(read, row), dict(zip(facts, values, strict=True)))


def _moment(nanoseconds: int) -> datetime | None:
    return None if nanoseconds < 0 else _EPOCH + timedelta(microseconds=nanoseconds // 1000)


class KnownIds:
    """Says whether a stream has a step of an episode. It searches from the newest step back, and reads none twice."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._newest: dict[int, int] = {}  # by signed id, the offset of the newest step that was read
        self._unread: list[tuple[int, int]] = []  # sorted ranges of offsets
        self._first = self._end = 0  # of the stream, at the last call

    def has(self, episode: int, state: StreamState) -> bool:
        require_steps(self._feed, state)
        if state.first > self._first:
            self._newest = {known: offset for known, offset in self._newest.items() if offset >= state.first}
            self._first = state.first
        if state.end > self._end:
            joins = self._unread and self._unread[-1][1] == self._end
            self._unread.append((self._unread.pop()[0] if joins else self._end, state.end))
            self._end = state.end
        while episode not in self._newest and self._unread and self._unread[-1][1] > state.first:
            start, stop = self._unread[-1]
            middle = max(start, stop - BLOCK_SAMPLES)
            for first, steps in scan(self._feed, middle, stop):
                ids, places = np.unique(steps["episode_id"][::-1], return_index=True)
                for known, offset in zip(ids.tolist(), (first + len(steps) - 1 - places).tolist(), strict=True):
                    self._newest[known] = max(offset, self._newest.get(known, 0))
            self._unread[-1:] = [(start, middle)] if start < middle else []
        return episode in self._newest
