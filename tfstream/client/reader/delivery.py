"""Turns what a Reader's schedule decodes into batches with positions, and keeps some ready while the trainer computes.

One thread at a time has the schedule: the prefetcher's, or the caller's once it has stopped the prefetcher. They share
only `_ready`, to which the one appends and from which the other takes.
"""

from __future__ import annotations

import time
from collections import deque
from typing import NamedTuple

import numpy as np

from tfstream import limits
from tfstream.client.prefetch import AHEAD_BYTES, LARGEST_BATCH, Prefetcher
from tfstream.client.reader.batching import DecodedBatches
from tfstream.client.reader.orders import oldest_steps
from tfstream.client.reader.query import Query
from tfstream.client.reader.range_plan import RangePlan
from tfstream.client.reader.schedule import Checkpoint, InOrderSchedule, ShuffledSchedule
from tfstream.client.sequences.fetching import window_batch
from tfstream.client.waiting import Wait
from tfstream.schema.arrays import size_of
from tfstream.schema.batch import Batch, batch_of
from tfstream.schema.schema import Schema

_AHEAD_FETCHES = 4
_CAUGHT_UP_BYTES = 256 * limits.KIB  # a smaller batch of "whatever has arrived" shows that no more is waiting


class _Ready(NamedTuple):
    batch: Batch
    schema: Schema
    after: Checkpoint


class Delivery:
    """`schema` is that of the last batch that was delivered."""

    def __init__(self, plan: RangePlan, schedule: InOrderSchedule | ShuffledSchedule) -> None:
        self.schema = Schema(())
        self.prefetcher = Prefetcher()
        self._plan = plan
        self._schedule = schedule
        self._decoded = DecodedBatches({}, np.empty(0), [], [])
        self._decoded_schema = self.schema
        self._ready: deque[_Ready] = deque()
        self._wanted_ahead = 1  # batches
        self._may_prefetch = True
        self._checkpoint: Checkpoint | None = None  # after the last delivered batch, if the schedule may be further

    @property
    def skipped(self) -> int:
        return self._schedule.skipped if self._checkpoint is None else self._checkpoint.skipped

    def next(self, timeout: float | None) -> Batch:
        prefetcher = self.prefetcher
        prefetcher.arrives()
        if self._checkpoint is not None and not self._ready:
            prefetcher.stop()
        if self._ready:
            batch, self.schema, self._checkpoint = self._ready.popleft()
        else:
            if self._decoded.delivered == len(self._decoded.ends):
                self._adopt(self._wait_for_batches(timeout))
            batch = self._cut_batch()
            self.schema = self._decoded_schema
            self._checkpoint = None
        prefetches = prefetcher.pays and len(self._ready) < self._wanted_ahead
        if prefetches and self._may_prefetch and self._plan.share.workers == 1:  # a loader's workers run ahead already
            self._checkpoint = self._checkpoint or self._schedule.checkpoint()
            prefetcher.start(self._prefetch)
        prefetcher.leaves()
        return batch

    def _wait_for_batches(self, timeout: float | None) -> DecodedBatches:
        """Blocks on a single source. Many sources are polled, so that an idle one holds up no other."""
        sources = self._plan.sources
        wait = Wait(timeout)
        pause = 0.001
        while True:
            sources.contact()
            if (decoded := self._schedule.advance(0.0 if sources.many else wait.remaining())) is not None:
                return decoded
            if self._schedule.done:
                self._checkpoint = None
                raise StopIteration
            wait.check(self._schedule.awaited())
            if sources.many:
                time.sleep(wait.remaining(pause))
                pause = min(2 * pause, 0.05)

    def _adopt(self, decoded: DecodedBatches) -> None:
        self._decoded = decoded
        self._decoded_schema = self._plan.sources.chosen.schema

    def _cut_batch(self) -> Batch:
        decoded = self._decoded
        index = decoded.delivered
        columns, draws = decoded.columns, decoded.draws
        if len(decoded.ends) > 1:
            rows = slice(decoded.ends[index - 1] if index else 0, decoded.ends[index])
            columns = {key: column[rows].copy() for key, column in columns.items()}
            draws = draws[rows].copy()
        window = self._plan.query.window
        if window is None or window.whole_episodes:
            batch = batch_of(self._decoded_schema, columns)
            batch.offsets = draws if window is None else oldest_steps(draws)
        else:
            batch = window_batch(self._decoded_schema, window, columns, draws)
        batch.position = self._schedule.position_at(decoded.resume_at[index]).dump()
        decoded.delivered = index + 1
        return batch

    def _prefetch(self) -> bool:
        """On the prefetcher's thread: makes the batches of one fetch. Returns whether to go on."""
        decoded = self._decoded
        if decoded.delivered == len(decoded.ends):
            size = sum(map(size_of, decoded.columns.values()))
            if size > LARGEST_BATCH or (self._plan.share.batch_size is None and size < _CAUGHT_UP_BYTES):
                return False
            self._wanted_ahead = len(decoded.ends) * max(1, min(AHEAD_BYTES // (size + 1), _AHEAD_FETCHES))
            if len(self._ready) >= self._wanted_ahead or (following := self._schedule.advance(0.0)) is None:
                return False
            self._adopt(decoded := following)
        while decoded.delivered < len(decoded.ends):
            self._ready.append(_Ready(self._cut_batch(), self._decoded_schema, self._schedule.checkpoint()))
        return True

    def change_query(self, query: Query) -> None:
        """From the batch after the last one that was delivered."""
        assert isinstance(self._schedule, InOrderSchedule)
        self.prefetcher.stop()
        self._plan.change_query(query)
        self.discard()
        self._schedule.rewind(self._checkpoint)
        if self._checkpoint is not None:
            self._may_prefetch = False  # going back is slow, and the condition is likely to change again
            self._checkpoint = None

    def discard(self) -> None:
        """Drops the batches that were not delivered."""
        self.prefetcher.stop()
        self.prefetcher.starts_over()
        self._ready.clear()
        self._decoded.delivered = len(self._decoded.ends)
