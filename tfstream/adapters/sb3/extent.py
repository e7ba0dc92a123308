"""The part of a stream that is in the buffer. SB3 counts transitions and a `Replay` counts rows: this converts."""

from __future__ import annotations

import numpy as np

from tfstream.adapters.sb3.saved_model import Bookmark
from tfstream.client.episodes import require_steps, scan
from tfstream.client.sources.source_set import SourceSet
from tfstream.schema.batch import Array
from tfstream.schema.schema import Schema

_SHOW_SECONDS = 1.0  # how long a source may take to show a row that its target has confirmed


class Extent:
    """Which of a stream's rows hold its newest `limit` transitions. Each row is one, except an episode's final row."""

    def __init__(self, sources: SourceSet, limit: int, bookmark: Bookmark) -> None:
        self.sources = sources
        self.schema = Schema(())
        self.stored = 0  # the transitions seen so far
        self.held = 0  # those of them in the buffer
        self.end = 0  # of the rows seen so far
        self._limit = limit
        self._bookmark = bookmark
        self._finals: Array = np.empty(0, np.int64)  # the offsets of the final rows in the buffer

    @property
    def capacity(self) -> int:
        """In rows."""
        return self._limit + len(self._finals)

    def follow(self) -> None:
        feed = self.sources.all[0]
        state = feed.refresh()
        self._bookmark.advance(state, str(feed))
        if state is None:
            return
        require_steps(feed, state)
        self.schema = state.schema
        for start, steps in scan(feed, max(self.end, state.first), state.end):
            added = start + np.flatnonzero(steps["is_last"])
            finals = np.concatenate([self._finals, added])
            self.end = start + len(steps)
            self.stored += len(steps) - len(added)
            later_transitions = self.end - finals - np.arange(len(finals), 0, -1)
            self._finals = finals[later_transitions < self._limit]
        self._finals = self._finals[self._finals.searchsorted(state.first) :]
        self.held = min(self._limit, state.end - state.first - len(self._finals))

    def shows(self, episode: int, start: int) -> bool:
        """Whether the rows from `start` on have one of this episode, which has just been flushed."""
        feed = self.sources.all[0]
        for wait in (0.0, _SHOW_SECONDS):
            state = feed.refresh(1 << 62, wait)
            if state and any((steps["episode_id"] == episode).any() for _, steps in scan(feed, start, state.end)):
                return True
        return False

    def close(self) -> None:
        self.sources.close()
