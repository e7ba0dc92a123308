"""Chooses the steps to show. Episodes come as runs, one after the other, however they were interleaved when stored."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfstream.client.episodes import episode_ids, report_repeats, scan
from tfstream.client.selection.blocks import BLOCK_SAMPLES, Block, state_of
from tfstream.client.selection.condition import Condition
from tfstream.client.selection.episode_table import EpisodeTable, Pieces
from tfstream.client.selection.selector import Selector
from tfstream.client.sources.feed import Feed
from tfstream.errors import RefusedError
from tfstream.progress import progress_bar
from tfstream.schema.batch import Array
from tfstream.store.state import STEP, has_steps

ROW = np.dtype([*STEP.descr, ("offset", "<i8")])
"""A chosen sample. In a stream without episodes, all have the id 0, and their offsets as their steps."""

SILENCE = 2.0  # seconds for which a live view waits for its episode, while others go on

_CANDIDATES = 1 << 18  # the newest selected steps, among which episodes are chosen
_LOOK_BACK = 1 << 24  # offsets that are searched for the beginnings of the newest episodes
_LIVE_LOOK = 1 << 14  # the newest offsets, of which a live view reads the episodes
_LEAD = 3  # steps that another episode must make before a live view changes to it. All simulators may be slow


class Chooser:
    """Finds the samples that a condition and a list of episodes select."""

    def __init__(self, feed: Feed, condition: Condition | None, episodes: Sequence[int]) -> None:
        self.feed = feed
        self.narrows = condition is not None or bool(episodes)
        self._condition = condition
        self._ids = episode_ids(episodes)
        self._selector = Selector(feed)

    def rows(self, start: int, stop: int, ids: Array | None = None) -> Array:
        """The selected samples in a range, of the episodes `ids` or else of the named ones."""
        ids = self._ids if ids is None else ids
        if not has_steps(state_of(self.feed).schema):
            offsets = self._selector.select(self._condition, start, stop)
            rows = np.zeros(len(offsets), ROW)
            rows["offset"] = rows["step"] = offsets
            return rows
        selected = None if self._condition is None else self._selector.select(self._condition, start, stop)
        parts = [np.empty(0, ROW)]
        for first, steps in scan(self.feed, start, stop) if selected is None or len(selected) else ():
            offsets = np.arange(first, first + len(steps))
            kept = np.isin(steps["episode_id"], ids) if len(ids) else np.ones(len(steps), bool)
            if selected is not None:
                kept &= np.isin(offsets, selected)
            parts.append(np.empty(np.count_nonzero(kept), ROW))
            for name in STEP.names or ():
                parts[-1][name] = steps[name][kept]
            parts[-1]["offset"] = offsets[kept]
        return np.concatenate(parts)

    def newest(self, most: int) -> Choice:
        """The newest selected episodes that have `most` steps together. Those that have ended go first."""
        state = state_of(self.feed)
        enough = max(most, _CANDIDATES)
        rows, whole = self._search(self._ids, state.first, enough)
        if not len(rows):
            raise RefusedError(self._explain())
        if not whole and not self.narrows and has_steps(state.schema):
            # With thousands of simulators, the candidates are only the ends of episodes.
            table, _ = _group(rows)
            order = _by_preference(table)
            fitting = np.cumsum(table["last_step"][order] + 1.0) <= most
            ids = np.unique(table["id"][order[: max(1, np.count_nonzero(fitting))]])
            rows, _ = self._search(ids, max(state.first, state.end - _LOOK_BACK), enough)
        table, pieces = _group(rows)
        if table.repeats:
            episode, step, place = table.first_repeat
            report_repeats(self.feed, table.repeats, episode, step, int(rows["offset"][place]))
        order = _by_preference(table)
        count = max(1, np.count_nonzero(np.cumsum(table["length"][order]) <= most))
        runs = [run[-most:] for run in _runs(rows, pieces, np.sort(order[:count]).tolist())]
        whole &= sum(map(len, runs)) == len(rows)
        return Choice(runs, whole, np.setdiff1d(self._ids, table["id"]).tolist() if whole else [])

    def _search(self, ids: Array, floor: int, enough: int) -> tuple[Array, bool]:
        """Goes back from the end until it has `enough` rows, or the beginnings of all `ids`. True if it has all."""
        stop = state_of(self.feed).end
        parts = [np.empty(0, ROW)]
        unbegun = ids
        with progress_bar("searching", stop - floor) as bar:
            bar.leave = False
            while stop > floor and enough > 0 and (len(unbegun) or not len(ids)):
                start = max(floor, stop - 4 * BLOCK_SAMPLES)
                parts.append(rows := self.rows(start, stop, ids))
                unbegun = np.setdiff1d(unbegun, rows["episode_id"][rows["step"] == 0])
                enough -= len(rows)
                bar.update(stop - start)
                stop = start
        return np.concatenate(parts[::-1]), stop <= floor or (len(ids) > 0 and not len(unbegun))

    def _explain(self) -> str:
        if self._condition is not None and self._selector.judged and not self._selector.selected:
            return self._selector.explain()
        if len(self._ids):
            return f"{self.feed} has no such episode{' that the condition selects' * bool(self._condition)}"
        return f"{self.feed} has no samples. With --follow, the view waits for them"


class Choice(NamedTuple):
    runs: list[Array]  # of dtype `ROW`, one for each episode
    whole: bool  # nothing that was selected is left out
    missing: list[int]  # named episodes that were not found


class Follower:
    """Follows one episode to its end, and then the next that begins. So it stays with one simulator at a time."""

    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._start = 0  # the offsets before it have been given or passed over
        self._episode: int | None = None  # the id of the one that is followed, until it ends
        self._waiting_since = -SILENCE - 1  # when only other episodes began to come; NaN if they have not

    def advance(self, most: int) -> list[Array]:
        """The runs that have come since the last call, up to the feed's state. Only the newest `most` steps."""
        state = state_of(self._chooser.feed)
        look = BLOCK_SAMPLES if self._chooser.narrows else _LIVE_LOOK if has_steps(state.schema) else most
        start = max(self._start, state.first, state.end - look)
        rows = self._chooser.rows(start, state.end)
        if not len(rows):
            self._start = state.end
            return []
        table, pieces = _group(rows)
        if self._episode is not None and self._episode in table["id"]:
            overdue = False
        else:
            if np.isnan(self._waiting_since):
                self._waiting_since = time.monotonic()
            overdue = state.finished or start > self._start or time.monotonic() - self._waiting_since > SILENCE
        runs = _runs(rows, pieces, self._chain(rows, table, overdue)[-most:])
        if runs:
            self._start = int(runs[-1]["offset"][-1]) + 1
            self._waiting_since = np.nan
        newest: list[Array] = []
        while runs and most > 0:
            newest.append(runs.pop()[-most:])
            most -= len(newest[-1])
        return newest[::-1]

    def _chain(self, rows: Array, table: EpisodeTable, overdue: bool) -> list[int]:
        """The table's episodes that carry on the view, each after the last step of the one before."""
        chain = []
        shown = -1
        facts = (table[name].tolist() for name in ("id", "first", "last", "length", "ended"))
        steps = rows["step"][table["first"]].tolist()
        for number, (step, episode, first, last, length, ended) in enumerate(zip(steps, *facts, strict=True)):
            if self._episode is None:
                fits = step == 0 or overdue
            else:
                fits = episode == self._episode or (overdue and (length >= _LEAD or ended))
            if fits and first > shown:
                chain.append(number)
                shown = last
                self._episode = None if ended else episode
        return chain


def _group(rows: Array) -> tuple[EpisodeTable, Pieces]:
    """The episodes of these rows. The table counts places in `rows`, not offsets."""
    table = EpisodeTable(0, set())
    return table, table.add(Block(0, len(rows), rows[list(STEP.names or ())], {}))


def _by_preference(table: EpisodeTable) -> Array:
    return np.lexsort((-table["last"], ~table["ended"]))


def _runs(rows: Array, pieces: Pieces, episodes: list[int]) -> list[Array]:
    """The rows of each of these episodes of the table."""
    chosen = np.argsort(pieces.rows)[episodes]
    spans = zip(pieces.starts[chosen].tolist(), pieces.counts[chosen].tolist(), strict=True)
    return [rows[pieces.order[start : start + count]] for start, count in spans]
