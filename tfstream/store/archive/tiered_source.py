"""One stream, from the archive's first offset to the local end. What the root still has is read from the root."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tfstream.errors import Busy, ExpiredError, Timeout
from tfstream.schema.batch import Array
from tfstream.store.archive.archive_source import ArchiveSource
from tfstream.store.read.base_source import BaseSource
from tfstream.store.read.root_source import RootSource
from tfstream.store.state import Shard, StreamState
from tfstream.tfrecord.codec.framing import Records

T = TypeVar("T")


class NeedsArchive(Exception):
    """The request has to be answered by a thread that may wait for the network."""


class TieredSource:
    """Serves one request, after `refresh` has found the stream. Only with `patient` does it call the archive."""

    def __init__(self, local: RootSource, archive: ArchiveSource | None, *, patient: bool) -> None:
        self.local, self._archive, self._patient = local, archive, patient

    @property
    def state(self) -> StreamState | None:
        state, archive = self.local.state, self._archive
        if state is None or archive is None or not state.first:
            return state
        if archive.catalog.listed is None:
            return replace(state, first=0)  # or a reader of "earliest" would pass over the archive in silence
        older = archive.state
        if older is None or older.identity != state.identity:
            return state
        return replace(state, first=min(state.first, older.first))

    def refresh(self) -> StreamState | None:
        self.local.refresh()
        return self.state

    def read(self, start: int, stop: int, max_bytes: int) -> Records:
        return self._at(start, lambda view: view.read(start, stop, max_bytes=max_bytes))

    def steps(self, start: int, stop: int) -> Array:
        return self._at(start, lambda view: view.steps(start, stop))

    def take(self, offsets: Array, max_bytes: int) -> Records:
        """Only the first records that fit, and at least one."""
        while True:
            first = self._local_first()
            old = (offsets < first) & (offsets >= 0)
            try:
                if self._archive is None or not old.any():
                    return self.local.take(offsets, max_bytes=max_bytes)
                with self._archived(int(offsets[old].max())) as archive:
                    older = archive.take(offsets[old], max_bytes=max_bytes)
                newer = self.local.take(offsets[~old], max_bytes=max_bytes)
            except ExpiredError:
                if self._local_first() == first:
                    raise
                continue  # retention has just moved on
            ranks = np.where(old, np.cumsum(old), np.cumsum(~old)) - 1
            present = ranks < np.where(old, len(older), len(newer))
            count = len(offsets) if present.all() else int(present.argmin())
            return Records.join([older, newer]).take((ranks + ~old * len(older))[:count].tolist())

    def offset_at(self, time_ns: int) -> int:
        offset = self.local.offset_at(time_ns)
        if offset >= self._local_first() or not self._reaches_back():
            return offset
        with self._archived(None) as archive:
            return min(self._local_first(), archive.offset_at(time_ns))

    def shards(self, start: int, most: int) -> list[Shard]:
        newer = self.local.shards(start, most)
        first = newer[0].first if newer else self._local_first()
        if start >= first or not self._reaches_back():
            return newer
        with self._archived(None) as archive:
            return [*(shard for shard in archive.shards(start, most) if shard.first < first), *newer][:most]

    def _at(self, offset: int, fetch: Callable[[BaseSource], T]) -> T:
        try:
            return fetch(self.local)
        except ExpiredError:
            if self._archive is None or offset >= self._local_first():
                raise
        with self._archived(offset) as archive:
            return fetch(archive)

    def _local_first(self) -> int:
        assert self.local.state is not None
        return self.local.state.first

    def _reaches_back(self) -> bool:
        if self._archive is not None and self._archive.catalog.listed is None and self._local_first():
            with self._waiting() as archive:
                archive.refresh()
        return self.state is not None and self.state.first < self._local_first()

    @contextmanager
    def _archived(self, offset: int | None) -> Iterator[ArchiveSource]:
        """The archive, if it is this stream's and has reached `offset`."""
        with self._waiting() as archive:
            state, local = archive.state, self.local.state
            assert local is not None
            if offset is not None:
                if state is None or offset >= state.end:
                    state = archive.refresh()
                ours = state is not None and state.identity == local.identity
                if state is None or not ours or offset >= state.end:
                    start = state.end if state is not None and ours else offset
                    message = f"{archive.name}: retention has deleted offsets {start} to {local.first}, unarchived"
                    raise ExpiredError(message, offset, local.first)
            yield archive

    @contextmanager
    def _waiting(self) -> Iterator[ArchiveSource]:
        assert self._archive is not None
        if not self._patient:
            raise NeedsArchive
        try:
            yield self._archive
        except Timeout as error:
            raise Busy(f"its archive: {error}", "storage") from None
