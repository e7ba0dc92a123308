"""Where video and retention meet: the frames that have lost their keyframe, and the keyframes that a resume needs.

Both look only `HORIZON` offsets far. The orphans of an episode that paused for longer are found when they are fetched.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tfstream.client.episodes import scan
from tfstream.client.sources.chains import FramesGone
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.step_pages import GONE
from tfstream.errors import CorruptionError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.schema import Schema
from tfstream.store.read.keyframes import HORIZON, oldest_keyframe
from tfstream.store.source import add_gap
from tfstream.tfrecord.codec.frames import BadFrame, chain_length, chains_in

_SUSPECTS_AT_ONCE = 2048


class Orphans:
    """Finds the orphans that follow each of some `edges`, where the stream begins or a gap ends. It decodes nothing.

    Only an episode's first few steps after an edge can be orphans. A search for their chains decides.
    """

    def __init__(self, feed: Feed, edges: Sequence[int], *, only_trimmed: bool = False) -> None:
        """With `only_trimmed`, it finds only those that retention has made."""
        self._feed = feed
        self._keys = video_keys(feed.chosen.fields)
        self._only_trimmed = only_trimmed
        self._edges = sorted(edges) if self._keys else []  # those that are not passed yet
        self._next = 0  # the offset to look at
        self._horizon = 0  # of the last edge that was passed
        self._counts: dict[int, int] = {}  # for each episode since that edge, how many more steps are suspects
        self._found: Array = np.empty(0, np.int64)

    def between(self, start: int, stop: int) -> Array:
        """The sorted orphans of a range that the stream has reached. A call that raised can be repeated."""
        while self._next < stop:
            if self._edges and (self._edges[0] <= self._next or self._next >= self._horizon):
                self._next = self._edges.pop(0)
                self._horizon = self._next + HORIZON
                self._counts = {}
            elif self._next < self._horizon:
                self._survey(min(stop, self._horizon, *self._edges[:1]))
            else:
                break
        low, high = self._found.searchsorted([start, stop])
        return self._found[low:high]

    def _survey(self, stop: int) -> None:
        state = self._feed.state
        assert state is not None
        keys = [key for key in self._keys if key in state.schema.fields]
        for first, steps in scan(self._feed, self._next, stop) if keys else ():
            schema = state.schema.select(keys)
            rows, counts = self._suspects(steps, longest_chain(schema))
            parts = [first + rows[row : row + _SUSPECTS_AT_ONCE] for row in range(0, len(rows), _SUSPECTS_AT_ONCE)]
            self._found = np.concatenate([self._found, *(self._orphans_among(schema, part) for part in parts)])
            self._counts.update(counts)
            self._next = first + len(steps)
        self._next = stop

    def _suspects(self, steps: Array, length: int) -> tuple[Array, dict[int, int]]:
        """The rows that may be orphans, and the changes to `_counts`."""
        order = np.argsort(steps["episode_id"], kind="stable")
        ids, heads, sizes = np.unique(steps["episode_id"][order], return_index=True, return_counts=True)
        fresh = np.where(steps["step"][order[heads]] == 0, 0, length - 1)
        counts = np.array(list(map(self._counts.get, ids.tolist(), fresh.tolist())))
        suspect = np.arange(len(order)) < np.repeat(heads + counts, sizes)
        return np.sort(order[suspect]), dict(zip(ids.tolist(), np.maximum(0, counts - sizes).tolist(), strict=True))

    def _orphans_among(self, schema: Schema, suspects: Array) -> Array:
        found = [np.empty(0, np.int64)]
        with suppress(CorruptionError, BadFrame):  # whoever reads that sample is told
            for offsets, columns in self._feed.chains.stored_values(schema, suspects):
                try:
                    self._feed.chains.fetch(offsets, [each for each in chains_in(schema, columns) if each.missing()])
                except FramesGone as error:
                    found.append(error.offsets[error.trimmed] if self._only_trimmed else error.offsets)
        return np.concatenate(found)


def as_gaps(offsets: Array) -> list[tuple[int, int]]:
    """Sorted offsets as sorted ranges that do not touch."""
    gaps: list[tuple[int, int]] = []
    for offset in offsets.tolist():
        add_gap(gaps, offset, offset + 1)
    return gaps


def longest_chain(schema: Schema) -> int:
    """In frames. It is 1 if there is no video."""
    return max((chain_length(schema.fields[key]) for key in video_keys(schema.fields)), default=1)


def oldest_needed(feed: Feed, offset: int) -> int:
    """No frame from `offset` on has its keyframe before this one, unless its episode has long been silent."""
    chain = longest_chain(feed.chosen)
    state = feed.state
    if chain == 1 or state is None or not state.first < offset < state.end + (not state.finished):
        return offset

    def steps_from(start: int) -> tuple[Array, Array]:
        feed.chains.steps.load([(start, offset)])
        steps = feed.chains.steps.between(start, offset)
        rows = np.flatnonzero(steps["step"] != GONE)
        return start + rows, steps[rows]

    return oldest_keyframe(steps_from, state.first, offset, chain)
