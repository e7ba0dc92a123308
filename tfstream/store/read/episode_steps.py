"""Reads the journals' copy of the episode fields. Reading on from the last call costs only what is new."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from tfstream.schema.batch import Array
from tfstream.schema.schema import Schema
from tfstream.store.format.journal import Journal
from tfstream.store.state import STEP, StreamState

_LAGGARD_STEPS = 1 << 16  # kept behind the last call, since the daemon's readers share a cursor


class OpenJournal(Protocol):
    journal: Journal

    def unread(self) -> bytes | None:
        """The bytes that the journal has not been fed. None if the file was deleted or replaced."""

    def rest(self) -> bytes:
        """The same bytes of the file that was opened, whatever has become of its name."""

    def close(self) -> object: ...


class StepCursor:
    def __init__(self) -> None:
        self._file: OpenJournal | None = None
        self._start = 0
        self._steps: Array = np.empty(0, STEP)  # of the offsets from `_start` up to the journal's end

    def read(
        self, opened: Callable[[int], OpenJournal], first: int, start: int, stop: int, state: StreamState
    ) -> Array:
        """The steps from `start` up to `stop` in the shard `first`, whose journal `opened` gives."""
        file, data = self._file, None
        if file is not None and file.journal.map.first == first and self._start <= start:
            data = b"" if stop <= file.journal.map.end else file.unread()
        if file is None or data is None:
            self.close()
            file = opened(first)
            self._start, self._steps, data = first, np.empty(0, STEP), file.rest()
        self._file = None  # until it has been read without an error
        journal, parts = file.journal, []
        for commit in journal.feed(data, state.end):
            parts.append(commit.steps or _defaults(state.schema, journal.map.end - commit.first))
        if journal.map.end < stop:
            raise journal.damage("an entry is damaged")
        steps = np.frombuffer(b"".join([self._steps.data, *parts]), STEP) if parts else self._steps
        wanted = steps[start - self._start : stop - self._start].copy()
        spent = max(0, stop - self._start - _LAGGARD_STEPS)
        # At the journal's end, a copy frees the steps before.
        self._steps = steps[spent:].copy() if spent and stop == journal.map.end else steps[spent:]
        self._file, self._start = file, self._start + spent
        return wanted

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None


def _defaults(schema: Schema, count: int) -> bytes:
    """The steps of samples that were stored before the stream had the episode fields."""
    step = np.zeros((), STEP)
    for key in ("episode_id", "step"):
        if schema.fields[key].default is not ...:
            step[key] = schema.fields[key].default.astype(np.int64)
    return step.tobytes() * count
