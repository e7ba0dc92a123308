"""One stream, from the archive's first offset to the local end. What the root still has is read from the root."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tfstream.errors import Busy, ExpiredError, Timeout
from tfstream.schema.batch import Array, Columns
from tfstream.store.archive.archive_source import ArchiveSource
from tfstream.store.read.base_source import BaseSource, Oversize
from tfstream.store.read.root_source import RootSource
from tfstream.store.source import add_gap
from tfstream.store.state import Shard, StreamState
from tfstream.tfrecord.codec.framing import Records

T = TypeVar("T")

_SHARDS_AT_ONCE = 128  # whose summaries one request may have to read
_JOURNALS_AT_ONCE = 4  # that one request may have to read whole


class NeedsArchive(Exception):
    """The request has to be answered by a thread that may wait for the network."""


class TieredSource:
    """Serves one request, after `refresh` has found the stream. `readers` counts all of the daemon's.

    Only with `patient` does it call the archive. Otherwise it raises `NeedsArchive`.
    """

    def __init__(self, local: RootSource, archive: ArchiveSource | None, *, patient: bool, readers: int = 1) -> None:
        self.local = local
        self._archive = archive
        self._patient = patient
        if archive is not None:
            archive.readers = readers

    @property
    def state(self) -> StreamState | None:
        state = self.local.state
        archive = self._archive
        if state is None or archive is None or not state.first:
            return state
        if archive.listing.listed is None:
            return replace(state, first=0)  # or a reader of "earliest" would silently skip the archive
        older = archive.state
        if older is None or older.identity != state.identity:
            return state
        return replace(state, first=min(state.first, older.first))

    def refresh(self) -> StreamState | None:
        self.local.refresh()
        return self.state

    def read(self, start: int, stop: int, max_bytes: int) -> Records:
        """Raises `Oversize` if not even the first record fits."""
        return self.at(start, lambda tier: tier.read(start, stop, max_bytes=max_bytes, strict=True))

    def columns(self, start: int, stop: int, keys: Sequence[str]) -> Columns:
        return self.at(start, lambda tier: tier.columns(start, stop, keys, strict=True))

    def gaps(self, start: int, stop: int) -> tuple[list[tuple[int, int]], int]:
        """The gaps among the first few shards from `start` on, and the offset up to which that is."""
        first = self._local_first()
        if start < first and self._reaches_back():
            with self._using_archive() as archive:
                state = archive.state if archive.state and archive.state.end >= first else archive.refresh()
                assert state is not None
                stop = min(stop, first, archive.shards_end(start, _SHARDS_AT_ONCE))
                found = archive.gaps(start, min(stop, state.end))
                add_gap(found, max(start, state.end), stop)  # retention has deleted these unarchived
                return found, stop
        stop = min(stop, self.local.shards_end(start, _SHARDS_AT_ONCE))
        return self.local.gaps(start, stop), stop

    def times(self, offsets: Array) -> Array:
        """The times of the first of these sorted offsets, and at least one."""
        first = self._local_first()
        start = int(offsets[0])
        if start < first and self._reaches_back():
            with self._using_archive() as archive:
                return archive.times(offsets[offsets < min(first, archive.shards_end(start, _JOURNALS_AT_ONCE))])
        return self.local.times(offsets[offsets < self.local.shards_end(start, _JOURNALS_AT_ONCE)])

    def steps(self, start: int, stop: int) -> Array:
        return self.at(start, lambda tier: tier.steps(start, stop))

    def take(self, offsets: Array, max_bytes: int) -> Records:
        """Only the first records that fit. If none does, raises `Oversize`."""
        while True:
            first = self._local_first()
            old = (offsets < first) & (offsets >= 0)
            try:
                if self._archive is None or not old.any():
                    return self.local.take(offsets, max_bytes=max_bytes)
                with self._using_archive(int(offsets[old].max())) as archive:
                    older = archive.take(offsets[old], max_bytes=max_bytes)
                newer = self.local.take(offsets[~old], max_bytes=max_bytes)
            except Oversize as large:
                if large.offset == offsets[0]:
                    raise
                offsets = offsets[: int((offsets == large.offset).argmax())]
                continue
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
        with self._using_archive() as archive:
            return min(self._local_first(), archive.offset_at(time_ns))

    def shards(self, start: int, most: int) -> list[Shard]:
        newer = self.local.shards(start, most)
        first = newer[0].first if newer else self._local_first()
        if start >= first or not self._reaches_back():
            return newer
        with self._using_archive() as archive:
            return [*(shard for shard in archive.shards(start, most) if shard.first < first), *newer][:most]

    def at(self, offset: int, fetch: Callable[[BaseSource], T]) -> T:
        """Calls `fetch` with the tier that has this offset."""
        try:
            return fetch(self.local)
        except ExpiredError:
            if self._archive is None or offset >= self._local_first():
                raise
        with self._using_archive(offset) as archive:
            return fetch(archive)

    def _local_first(self) -> int:
        assert self.local.state is not None
        return self.local.state.first

    def _reaches_back(self) -> bool:
        """Whether the archive has offsets that the root has deleted."""
        if self._archive is not None and self._archive.listing.listed is None and self._local_first():
            with self._using_archive() as archive:
                archive.refresh()
        return self.state is not None and self.state.first < self._local_first()

    def _check_archived(self, archive: ArchiveSource, offset: int) -> None:
        """Raises `ExpiredError` unless the archive is this stream's and has reached `offset`."""
        local = self.local.state
        assert local is not None
        state = archive.state if archive.state is not None and offset < archive.state.end else archive.refresh()
        end = state.end if state is not None and state.identity == local.identity else offset
        if offset >= end:
            message = f"{archive.name}: retention has deleted offsets {end} to {local.first}, unarchived"
            raise ExpiredError(message, offset, local.first)

    @contextmanager
    def _using_archive(self, offset: int | None = None) -> Iterator[ArchiveSource]:
        assert self._archive is not None
        if not self._patient:
            raise NeedsArchive
        try:
            if offset is not None:
                self._check_archived(self._archive, offset)
            yield self._archive
        except Timeout as error:
            raise Busy(f"its archive: {error}", "storage") from None
