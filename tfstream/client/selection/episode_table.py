"""The facts of episodes, gathered from their steps in the order of the offsets. It keeps nothing for a step.

`is_last` ends an episode, so later steps with its id are another one. An episode is complete if its n steps have the
numbers 0 to n-1, the last of them with `is_last`. No fact depends on how the steps were cut into blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfstream.client.id_hash import mix
from tfstream.client.selection.blocks import Block
from tfstream.schema.batch import Array
from tfstream.schema.schema import Schema

FACT_FIELDS = {"total_reward": "reward", "terminated": "is_terminal"}
"""The facts that the journal cannot give, with the field that each is read from."""

_COLUMNS = {
    "id": np.int64,  # signed, as in the journal
    "first": np.int64,  # the offsets of its first and its newest step
    "last": np.int64,
    "last_step": np.int64,
    "length": np.int64,
    # The sum of mix(step) - mix(place) over its steps. It is 0 if their numbers are 0 to n-1, in any order.
    "disorder": np.uint64,
    "total_reward": np.float64,
    "ended": bool,
    "complete": bool,
    "terminated": bool,
}
_SPARE_ROWS = 1024


class Pieces(NamedTuple):
    """A block's steps, grouped by episode."""

    order: Array  # the steps' places in the block, one piece after the other
    starts: Array  # of each piece, in `order`
    counts: Array
    rows: Array  # of each piece's episode, in the table

    def rows_of_steps(self) -> Array:
        rows = np.empty(len(self.order), np.intp)
        rows[self.order] = np.repeat(self.rows, self.counts)
        return rows


def has_fact(schema: Schema, fact: str) -> bool:
    """Whether samples of this schema give one of `FACT_FIELDS`."""
    field = schema.fields.get(FACT_FIELDS[fact])
    return field is not None and not field.shape and field.dtype.kind in "biufV"


def fact_keys(facts: Iterable[str]) -> set[str]:
    """The fields that these facts are read from."""
    return {FACT_FIELDS[fact] for fact in facts if fact in FACT_FIELDS}


class EpisodeTable:
    """A row for each episode, in the order in which they began. `table[name]` is a view of one of `_COLUMNS`.

    It has seen the steps from `start` up to `stop`. Blocks must have the columns `keys`, some of `FACT_FIELDS`.
    """

    def __init__(self, start: int, keys: set[str]) -> None:
        self.start = self.stop = start
        self.keys = keys
        self.repeats = 0  # steps whose number is not above that of the step before them with the same id
        self.first_repeat = (0, 0, 0)  # its id, step and offset
        self._count = 0
        self._columns: dict[str, Array] = {name: np.zeros(0, dtype) for name, dtype in _COLUMNS.items()}
        self._newest: dict[int, int] = {}  # the row of each id's newest episode
        self._longest = 0  # from an episode's first offset to its last
        self._crowded = _SPARE_ROWS

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> Array:
        return self._columns[name][: self._count]

    def add(self, block: Block) -> Pieces:
        """Adds steps that come after all earlier ones."""
        order, starts, counts = _group(block.steps)
        heads = order[starts]
        tails = order[starts + counts - 1]
        ids = block.steps["episode_id"][heads]
        steps = block.steps["step"][order]
        self._reserve(len(ids))
        columns = self._columns

        # Only an id's first piece in the block can continue an episode. Each other piece begins one.
        follows = np.zeros(len(ids), bool)
        follows[1:] = ids[1:] == ids[:-1]
        rows = np.fromiter(map(self._newest.get, ids.tolist(), itertools.repeat(-1)), np.intp, len(ids))
        self._note_repeats(block, order, steps, starts[~follows], rows[~follows])
        new = np.flatnonzero(follows | (rows < 0) | columns["ended"][rows])
        if len(new):
            begun = new[np.argsort(heads[new])]
            rows[begun] = np.arange(self._count, self._count + len(new))
            columns["id"][rows[new]] = ids[new]
            columns["first"][rows[new]] = block.start + heads[new]
            self._newest.update(zip(ids[new].tolist(), rows[new].tolist(), strict=True))
            self._count += len(new)

        lengths = columns["length"][rows]
        places = np.arange(len(order)) + np.repeat(lengths - starts, counts)
        if (steps != places).any():
            columns["disorder"][rows] += np.add.reduceat(
                mix(steps.view(np.uint64)) - mix(places.view(np.uint64)), starts
            )
        lengths += counts
        last_steps = block.steps["step"][tails]
        columns["length"][rows] = lengths
        columns["last_step"][rows] = last_steps
        columns["last"][rows] = lasts = block.start + tails
        self._longest = max(self._longest, int((lasts - columns["first"][rows]).max()))
        if (ended := block.steps["is_last"][tails]).any():
            columns["ended"][rows] = ended
            columns["complete"][rows] = ended & (last_steps == lengths - 1) & (columns["disorder"][rows] == 0)
            if "is_terminal" in self.keys:
                columns["terminated"][rows] = ended & block.columns["is_terminal"][tails].astype(bool)
        if "reward" in self.keys:
            with np.errstate(all="ignore"):  # `add.at` adds one value at a time, so the sum is that of any other blocks
                rewards = block.columns["reward"][order].astype(np.float64)
                np.add.at(columns["total_reward"], np.repeat(rows, counts), rewards)
        self.stop = block.stop
        return Pieces(order, starts, counts, rows)

    def _note_repeats(self, block: Block, order: Array, steps: Array, starts: Array, rows: Array) -> None:
        """`starts` are the places in `order` where another id begins, and `rows` that id's newest episode, or -1."""
        repeats = np.empty(len(steps), bool)
        repeats[1:] = steps[1:] <= steps[:-1]
        repeats[starts] = (rows >= 0) & (steps[starts] <= self._columns["last_step"][rows])
        if count := int(np.count_nonzero(repeats)):
            if not self.repeats:
                place = int(order[repeats].min())
                episode, step, _ = block.steps[place].tolist()
                self.first_repeat = (episode, step, block.start + place)
            self.repeats += count

    def _reserve(self, more: int) -> None:
        if self._count + more > len(self._columns["id"]):
            self._resize(slice(None), (self._count + more) * 3 // 2)

    def _resize(self, kept: Array | slice, size: int) -> None:
        for name, dtype in _COLUMNS.items():
            values = self[name][kept]
            self._columns[name] = np.zeros(size, dtype)
            self._columns[name][: len(values)] = values

    def locate(self, block: Block) -> Pieces:
        """The episodes of steps that were added earlier."""
        order, starts, counts = _group(block.steps)
        heads = order[starts]
        candidates = self.between(block.start, block.stop)
        # Sort the candidates and the pieces together, by id and offset. A piece then follows its episode.
        ids = np.concatenate([self["id"][candidates], block.steps["episode_id"][heads]])
        merged = np.lexsort((np.concatenate([self["first"][candidates], block.start + heads]), ids))
        is_piece = merged >= len(candidates)
        before = np.maximum.accumulate(np.where(is_piece, 0, np.arange(len(merged))))
        rows = np.empty(len(heads), np.intp)
        rows[merged[is_piece] - len(candidates)] = candidates[merged[before[is_piece]]]
        return Pieces(order, starts, counts, rows)

    def between(self, start: int, stop: int) -> Array:
        """The rows of the episodes that begin before `stop`, and have a step from `start` on."""
        low, high = self["first"].searchsorted([start - self._longest, stop])
        rows: Array = low + np.flatnonzero(self["last"][low:high] >= start)
        return rows

    def forget(self, ended_before: int, deleted_before: int) -> Array | None:
        """Drops the episodes whose steps all lie before these offsets, once the table has doubled.

        Then it gives the new number of each earlier row, which is 0 for a dropped one.
        """
        if self._count < self._crowded:
            return None
        kept = self["last"] >= np.where(self["ended"], max(ended_before, deleted_before), deleted_before)
        count = int(kept.sum())
        self._crowded = 2 * count + _SPARE_ROWS
        if count == self._count:
            return None
        self._resize(kept, self._crowded)
        self._count = count
        self._newest = dict(zip(self["id"].tolist(), range(count), strict=True))
        self._longest = int((self["last"] - self["first"]).max(initial=0))
        return np.where(kept, np.cumsum(kept) - 1, 0)


def _group(steps: Array) -> tuple[Array, Array, Array]:
    """The `order`, `starts` and `counts` of `Pieces`, sorted by id and then by offset."""
    order = np.argsort(steps["episode_id"], kind="stable")
    ids = steps["episode_id"][order]
    begins = np.ones(len(order) + 1, bool)
    begins[1:-1] = (ids[1:] != ids[:-1]) | steps["is_last"][order[:-1]]
    edges = np.flatnonzero(begins)
    return order, edges[:-1], edges[1:] - edges[:-1]
