"""Judges ranges of a stream for one pass over it, in any order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfstream.client.selection.annotation_table import AnnotationTable
from tfstream.client.selection.blocks import Block, blocks, schema_of, state_of
from tfstream.client.selection.condition import Condition, Plan
from tfstream.client.selection.episode_table import EpisodeTable, fact_keys
from tfstream.client.selection.inputs import EpisodeInputs, Inputs, has_unsigned_ids
from tfstream.client.sources.feed import Feed
from tfstream.schema.batch import Array

END = 2**62
"""As `judge_by`: the stream's end, as the feed last saw it."""


class Selector:
    """Its verdicts depend only on the stored samples, `annotations_at` and `judge_by`, so all ranks get the same.

    It sees the first `annotations_at` annotations. With None, those that exist when a condition first names one.
    It keeps nothing for a sample, and keeps a row for each episode only if a condition `needs_complete`.
    Such a condition reads all steps from `floor` on, and may only be asked about those. An episode that began
    before `floor` counts as incomplete.
    """

    def __init__(self, feed: Feed, annotations_at: int | None = None, floor: int = 0) -> None:
        self._floor = floor
        self._feed = feed
        self._annotations_at = annotations_at
        self._annotations = AnnotationTable(feed)
        self._table: EpisodeTable | None = None
        self._condition: Condition | None = None  # the last one
        self.judged = 0  # the samples that it has looked at
        self.selected = 0

    def select(self, condition: Condition | None, start: int, stop: int, judge_by: int = END) -> Array:
        """The sorted offsets from `start` up to `stop` that are stored and selected.

        An episode counts as complete only if it ended before the offset `judge_by`. Samples that retention has
        deleted are left out like any gap: `feed.state.first` then lies past `start`.
        """
        found = [first + np.flatnonzero(mask) for first, mask in self.masks(condition, start, stop, judge_by)]
        return np.concatenate(found) if found else np.empty(0, np.int64)

    def masks(
        self, condition: Condition | None, start: int, stop: int, judge_by: int = END
    ) -> Iterator[tuple[int, Array]]:
        """As `select`, but yields a first offset and a mask for each block of stored samples."""
        stop = min(stop, state_of(self._feed, stop).end)
        if condition is not self._condition:
            self._condition = condition
            self.judged = self.selected = 0
        plan = None if condition is None else condition.plan(schema_of(self._feed))
        if plan is not None and start < stop:
            self._prepare(plan, stop, judge_by)
            assert condition is not None
            condition.warn_of_misspellings(self._annotations)
        keys, with_steps = (plan.needs.keys, plan.needs.episodes) if plan else ((), False)
        missing = stop - start
        for block in blocks(self._feed, start, stop, keys, with_steps):
            count = block.stop - block.start
            mask = np.ones(count, bool) if plan is None else plan.judge(self._inputs(plan, block, judge_by))
            missing -= count
            self.judged += count
            self.selected += int(np.count_nonzero(mask))
            yield block.start, mask
        if missing > 0:
            self._feed.refresh()

    def explain(self) -> str:
        """A sentence for when the last condition has selected nothing."""
        judged = f"the {self.judged:,} samples of {self._feed} that it has judged"
        if self._condition is None:
            return f"{self._feed} has no samples there"
        complete = None if self._table is None else int(self._table["complete"].sum())
        return self._condition.explain(judged, self._annotations, complete)

    def _prepare(self, plan: Plan, stop: int, judge_by: int) -> None:
        if plan.needs.annotations:
            self._annotations.catch_up(self._annotations_at)
            self._annotations_at = self._annotations.count
        if not plan.needs.table:
            return
        state = state_of(self._feed, 0 if judge_by >= END else judge_by)
        keys = fact_keys(plan.needs.facts)
        if self._table is None or not keys <= self._table.keys:
            self._table = EpisodeTable(
                max(self._floor, state.first), keys | (self._table.keys if self._table is not None else set())
            )
        self._table.forget(0, state.first)
        end = min(max(stop, judge_by), state.end)
        for block in blocks(self._feed, self._table.stop, end, self._table.keys, True):
            self._table.add(block)

    def _inputs(self, plan: Plan, block: Block, judge_by: int) -> Inputs:
        count = block.stop - block.start
        if not plan.needs.episodes:
            return Inputs(count, block.columns)
        unsigned = has_unsigned_ids(schema_of(self._feed))
        if not plan.needs.table:
            ids, rows = block.steps["episode_id"], None
            if plan.needs.annotations:  # looking one up costs far more than sorting
                ids, rows = np.unique(ids, return_inverse=True)
            return Inputs(count, block.columns, EpisodeInputs(ids, unsigned, self._annotations), rows)
        table = self._table
        assert table is not None
        pieces = table.locate(block)

        def facts(name: str) -> Array:
            values: Array = table[name][pieces.rows]
            return values & (table["last"][pieces.rows] < judge_by) if name == "complete" else values

        episodes = EpisodeInputs(facts("id"), unsigned, self._annotations, facts)
        return Inputs(count, block.columns, episodes, pieces._replace(rows=np.arange(len(pieces.rows))).rows_of_steps())
