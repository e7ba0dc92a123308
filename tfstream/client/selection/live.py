"""Judges a range that moves along a growing stream, and says which verdicts may have changed."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from tfstream.client.selection.annotation_table import AnnotationTable
from tfstream.client.selection.blocks import BLOCK_SAMPLES, Block, blocks, schema_of, state_of
from tfstream.client.selection.condition import Condition, Plan
from tfstream.client.selection.episode_table import EpisodeTable, fact_keys
from tfstream.client.selection.inputs import EpisodeInputs, Inputs, has_unsigned_ids
from tfstream.client.selection.selector import Selector
from tfstream.client.sequences.sliding import SlidingArray
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.spans import merged
from tfstream.schema.batch import Array
from tfstream.schema.field import is_text

_NEAR = 2048  # judging so many samples between two runs costs less than a run of its own


class _Column:
    """A value for each sample from `start` on, as far as `stop`."""

    def __init__(self, dtype: npt.DTypeLike, start: int, blank: object = 0) -> None:
        self.values = SlidingArray(dtype, fill=blank)  # type: ignore[arg-type]
        self.stop = start

    def put(self, start: int, first: int, values: Array) -> None:
        """Stores the values of the samples from `first`, but none before `start`."""
        self.stop = first + len(values)
        self.values.between(max(start, first), self.stop)[:] = values[max(0, start - first) :]


class LiveSelection:
    """For each sample it keeps the fields that conditions have named, and 4 bytes if one has named its episode.

    A call that fails can be repeated, and loses no change.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._annotations = AnnotationTable(feed)
        self._annotated: set[int] = set()  # the ids whose annotations have changed, until they are in `_stale`
        self._condition: Condition | None = None
        self._plan: Plan | None = None
        self._clear(0)

    def _clear(self, start: int) -> None:
        self._start = self._stop = start
        self._first = 0  # of the stream, when the episodes were last judged
        self._columns: dict[str, _Column] = {}
        self._table: EpisodeTable | None = None
        self._rows = _Column(np.uint32, start)  # of each sample's episode in the table
        self._gaps: list[tuple[int, int]] = []
        self._stale: list[tuple[int, int]] = []  # the ranges to be judged

    def follow(self, condition: Condition, start: int, stop: int) -> list[tuple[int, Array]]:
        """The verdicts from `start` up to `stop` that are new or may have changed, as first offsets and masks.

        Samples that are gone are not selected. The stream must have reached `stop`.
        """
        first = state_of(self._feed, stop).first
        plan = condition.plan(schema_of(self._feed))
        if start < self._start or stop < self._stop:
            self._clear(start)
        if plan is not self._plan:
            self._condition = condition
            self._plan = plan
            self._stale = [(start, stop)]
        elif stop > self._stop:
            self._stale.append((self._stop, stop))
        if start > self._start:
            self._forget(start)
        self._stop = stop
        if plan.needs.annotations:
            self._annotations.catch_up(None, plan.needs.annotations, self._annotated)
            condition.warn_of_misspellings(self._annotations)
        if not (self._stale or self._annotated or first > self._first):
            return []
        if condition.where is None:  # an `exclude` alone never changes its verdicts, so nothing is kept for it
            runs = [(low, self._judge_once(condition, low, high)) for low, high in self._stale_runs()]
        else:
            self._read_columns(plan)
            if plan.needs.episodes:
                self._read_episodes(plan, first)
            runs = self._judge(plan)
        self._first = first
        self._stale = []
        self._annotated.clear()
        return runs

    def explain(self) -> str:
        """A sentence for when the last condition selects nothing."""
        if self._condition is None:
            return f"{self._feed} has no samples yet"
        complete = None if self._table is None else int(self._table["complete"].sum())
        judged = f"the {self._stop - self._start:,} samples of {self._feed}"
        return self._condition.explain(judged, self._annotations, complete)

    def _forget(self, start: int) -> None:
        """Drops what has been left behind: the gaps, and whatever only earlier conditions have needed."""
        self._start = start
        self._columns = {key: column for key, column in self._columns.items() if column.stop > start}
        self._gaps = [gap for gap in self._gaps if gap[1] > start]
        if self._table is not None and self._rows.stop <= start and not (self._plan and self._plan.needs.episodes):
            self._table = None
            self._rows = _Column(np.uint32, start)

    def _note_gap(self, start: int, stop: int) -> None:
        if max(start, self._start) < stop:
            self._gaps = merged([*self._gaps, (start, stop)])
            self._stale.append((start, stop))

    def _read_columns(self, plan: Plan) -> None:
        assert plan.schema is not None
        behind: dict[int, list[str]] = {}  # the keys, by where their columns end
        for key in plan.needs.keys:
            if key not in self._columns:
                field = plan.schema.fields[key]
                dtype, blank = (object, field.dtype.type().item()) if is_text(field) else (field.dtype, 0)
                self._columns[key] = _Column(dtype, self._start, blank)
            self._columns[key].values.cover(self._start, self._stop)
            behind.setdefault(self._columns[key].stop, []).append(key)
        if not plan.needs.keys and not plan.needs.episodes and self._stale:  # only the gaps are left to find
            behind[max(self._start, min(self._stale)[0])] = []
        for offset, keys in behind.items():
            for block in blocks(self._feed, offset, self._stop, keys, False):
                self._note_gap(offset, block.start)
                offset = block.stop
                for key in keys:
                    self._columns[key].put(self._start, block.start, _shared(block.columns[key]))
            self._note_gap(offset, self._stop)
            for key in keys:
                self._columns[key].stop = self._stop

    def _read_episodes(self, plan: Plan, first: int) -> None:
        """Brings the table up to date, and marks as stale the episodes whose facts or annotations have changed."""
        # Facts count the steps before `start` too. An id, a hash or an annotation does not.
        origin = min(first, self._start) if plan.needs.table else self._start
        keys = fact_keys(plan.needs.facts)
        table = self._table
        if table is None or table.start > origin or not keys <= table.keys:
            table = self._table = EpisodeTable(origin, keys if table is None else keys | table.keys)
            self._rows = _Column(np.uint32, self._start)
        self._rows.values.cover(self._start, self._stop)
        for block in blocks(self._feed, table.stop, self._stop, table.keys, True):
            self._add(table, block, plan, first)
        self._note_gap(table.stop, self._stop)
        table.stop = self._rows.stop = self._stop
        if plan.needs.table and first > self._first:  # retention may have taken the first steps of some
            self._mark(table, table.between(self._start, first))
        if self._annotated:
            ids = np.fromiter(self._annotated, np.int64)
            self._mark(table, np.flatnonzero(table["id"] == ids if len(ids) == 1 else np.isin(table["id"], ids)))

    def _add(self, table: EpisodeTable, block: Block, plan: Plan, first: int) -> None:
        self._note_gap(table.stop, block.start)
        if (renumbered := table.forget(self._start, first)) is not None:
            rows = self._rows.values.between(self._start, max(self._start, self._rows.stop))
            rows[:] = renumbered.take(rows)
        pieces = table.add(block)
        if block.stop > self._start:
            self._rows.put(self._start, block.start, pieces.rows_of_steps())
            if plan.needs.table:
                self._mark(table, pieces.rows[table["complete"][pieces.rows]])

    def _mark(self, table: EpisodeTable, rows: Array) -> None:
        if len(rows) and self._stale[:1] != [(self._start, self._stop)]:
            self._stale += zip(table["first"][rows].tolist(), (table["last"][rows] + 1).tolist(), strict=True)

    def _stale_runs(self) -> list[tuple[int, int]]:
        return merged(((max(low, self._start), min(high, self._stop)) for low, high in self._stale), _NEAR)

    def _judge_once(self, condition: Condition, start: int, stop: int) -> Array:
        mask = np.zeros(stop - start, bool)
        for first, part in Selector(self._feed).masks(condition, start, stop):
            mask[first - start :][: len(part)] = part
        return mask

    def _judge(self, plan: Plan) -> list[tuple[int, Array]]:
        runs = [(low, np.zeros(high - low, bool)) for low, high in self._stale_runs()]
        table = self._table if plan.needs.episodes else None
        if table is not None and not len(table):
            return runs
        # With many samples, all episodes are judged once. With few, each sample's episode is judged for it.
        many = table is not None and sum(len(mask) for _, mask in runs) > len(table)
        every = self._episodes(slice(None)) if many else None
        for start, mask in runs:
            for low in range(start, start + len(mask), BLOCK_SAMPLES):
                high = min(low + BLOCK_SAMPLES, start + len(mask))
                columns = {key: self._columns[key].values.between(low, high) for key in plan.needs.keys}
                rows = None if table is None else self._rows.values.between(low, high)
                if rows is None or many:
                    inputs = Inputs(high - low, columns, every, rows)
                else:
                    inputs = Inputs(high - low, columns, self._episodes(rows))
                mask[low - start : high - start] = plan.judge(inputs)
            for low, high in self._gaps:
                mask[max(0, low - start) : max(0, high - start)] = False
        return runs

    def _episodes(self, rows: Array | slice) -> EpisodeInputs:
        table = self._table
        assert table is not None
        first = state_of(self._feed).first

        def facts(name: str) -> Array:
            values: Array = table[name][rows]
            return values & (table["first"][rows] >= first) if name == "complete" else values

        return EpisodeInputs(facts("id"), has_unsigned_ids(schema_of(self._feed)), self._annotations, facts)


def _shared(column: Array) -> Array:
    """Equal strings as one object, so that a repeated one takes 8 bytes."""
    if column.dtype != object:
        return column
    texts = column.tolist()
    return np.fromiter(map({}.setdefault, texts, texts), object, len(texts))
