"""Follows a stream from shortly before its end, and keeps the statistics of every sample from there on."""

from __future__ import annotations

import time
from contextlib import closing
from typing import Any

from tfstream.client.reader.reader import WorkerReader
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.stats.field_stats import FieldStats
from tfstream.client.stats.scan import columns_of
from tfstream.client.stats.stalls import Stall, StallFinder
from tfstream.schema.batch import Batch
from tfstream.schema.field import Field, is_text
from tfstream.schema.schema import Schema
from tfstream.store.state import STEP, has_steps
from tfstream.tfrecord.discovery.paths import PathLike

BACKLOG = 1000  # samples


class LiveStats:
    """`fields` holds those that were asked for. `stats` leaves out text, and `last` holds the newest sample."""

    def __init__(
        self, source: PathLike, stream: str, fields: list[str] | None, where: str | None, keys: PathLike | None
    ) -> None:
        with closing(SourceSet(source, stream, None, keys)) as sources:
            state = sources.all[0].refresh()
        self._asked = fields
        if fields is not None and state is not None and has_steps(state.schema):
            fields = [*fields, *(STEP.names or ())]  # stalls are found within episodes
        start = 0 if state is None else max(state.first, state.end - BACKLOG)
        self._reader = WorkerReader(source, stream, start=start, fields=fields, where=where, on_gap="skip", keys=keys)
        self._batches = self._reader.polled()
        self._schema = Schema(())
        self._finder = StallFinder(self._schema)
        self.fields: dict[str, Field] = {}
        self.stats: dict[str, FieldStats] = {}
        self.last: dict[str, Any] = {}
        self.count = 0
        self.offsets: tuple[int, int] | None = None  # of the first sample and the newest
        self.heard = time.monotonic()
        self.finished = False

    def read_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for batch in self._batches:
            if batch is not None:
                self._add(batch)
            if time.monotonic() >= deadline:
                return
        self.finished = True

    def _add(self, batch: Batch) -> None:
        columns = columns_of(batch)
        if len(columns) != len(self._schema):
            self._schema = schema = self._reader.schema
            self._finder = StallFinder(schema)
            self.fields = dict((schema if self._asked is None else schema.select(self._asked)).fields)
            self.stats = {k: self.stats.get(k) or FieldStats(f) for k, f in self.fields.items() if not is_text(f)}
        for key, stats in self.stats.items():
            stats.add(columns[key], batch.offsets)
        self._finder.add(columns, batch.offsets)
        self.last = {key: columns[key][-1] for key in self.fields}
        self.count += len(batch.offsets)
        self.offsets = int((self.offsets or batch.offsets)[0]), int(batch.offsets[-1])
        self.heard = time.monotonic()

    def stalls(self) -> dict[str, Stall]:
        return self._finder.look()

    def close(self) -> None:
        self._reader.close()
