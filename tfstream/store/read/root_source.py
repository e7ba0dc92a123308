"""A stream in a root, as a `Source`. It reads only bytes that a durable journal entry covers."""

from __future__ import annotations

import errno
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from tfstream.errors import CorruptionError, RefusedError, StorageError
from tfstream.schema.batch import Array
from tfstream.store.format import shard_files
from tfstream.store.format.layout import INDEX, JOURNAL, OPEN, SEALED, StreamFolder, file_name
from tfstream.store.format.record_map import RecordMap
from tfstream.store.fs import named_readers, reclaim
from tfstream.store.fs.disk import Disk
from tfstream.store.read.base_source import BaseSource, Part, runs_of
from tfstream.store.read.journal_follower import JournalFile, JournalFollower
from tfstream.store.read.mmaps import MappedShards, Mapping
from tfstream.store.state import Shard, StreamState
from tfstream.tfrecord.codec.framing import HEAD, Records
from tfstream.tfrecord.codec.scattered import Scattered

_MAPPED_SHARDS = 4096  # a process may have 65,530 mappings in all
_LONG_RUN = 16 << 10
_TRIES = 8


_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Replaced(StorageError):
    """A stream's files are no longer those that were opened, or that a map was made from."""


def _afresh(method: Callable[Concatenate[RootSource, _P], _T]) -> Callable[Concatenate[RootSource, _P], _T]:
    """Starts the call again, knowing nothing, when a repair or a recovery has replaced a file under it."""

    @functools.wraps(method)
    def call(view: RootSource, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        for _ in range(_TRIES):
            try:
                return method(view, *arguments, **options)
            except _Replaced as error:
                why = str(error) or f"the files of {view.folder.path} keep being replaced"
                with view._lock, suppress(OSError):  # the next try names what is wrong
                    view.close()
                    view._catalog.refresh()
        raise StorageError(why)

    return call


class RootSource(BaseSource):
    """Random reads go through memory maps unless `mapped` is off, or the root is on a network's file system.

    The daemon turns it off, because a read error in a mapped page kills the process. So would another host's deletion.
    """

    is_local = True
    _catalog: JournalFollower

    def __init__(
        self,
        root: Path,
        name: str,
        *,
        trusted: Callable[[], StreamState | None] = lambda: None,
        mapped: bool = True,
    ) -> None:
        super().__init__(name)
        self.folder = StreamFolder(root, name)
        self._catalog = JournalFollower(self.folder, trusted)
        self._mapped = mapped
        self._mappings: dict[int, Mapping] = {}
        self._atlas: MappedShards | None = None

    def refresh(self, until: int = 0, wait: float = 0.0) -> StreamState | None:
        began = time.monotonic()
        while True:
            with self._lock:
                state = self._catalog.state if self._catalog.unchanged() else self._catch_up()
            waited = time.monotonic() - began
            if waited >= wait or (state is not None and (state.end >= until or state.finished)):
                return state
            time.sleep(min(0.0005 + waited / 10, wait - waited))

    @_afresh
    def _catch_up(self) -> StreamState | None:
        with self._errors(None):
            state = self._catalog.refresh()
        if state is not None and min(self._mappings, default=state.first) < state.first:
            # A deleted shard would keep its disk space.
            self._mappings = {first: kept for first, kept in self._mappings.items() if first >= state.first}
            self._atlas = None
        return state

    @_afresh
    def read(
        self,
        start: int,
        stop: int,
        keys: Sequence[str] | None = None,
        wait: float = 0.0,
        *,
        max_bytes: int | None = None,
        max_count: int | None = None,
    ) -> Records:
        return super().read(start, stop, keys, wait, max_bytes=max_bytes, max_count=max_count)

    @_afresh
    def take(self, offsets: Array, keys: Sequence[str] | None = None, max_bytes: int | None = None) -> Records:
        return super().take(offsets, keys, max_bytes)

    @_afresh
    def scatter(self, offsets: Array) -> Scattered | None:
        """As `take`, but the records stay where they are in memory. None where that cannot be done."""
        atlas = self._atlas or self._chart()
        if not atlas.is_current():
            self.refresh()
            atlas = self._atlas or self._chart()
        if atlas.partial or not self._mapped:
            return None
        found = atlas.locate(offsets, self._emptied)
        if np.count_nonzero(found.sizes) == len(offsets):
            return found
        missing = offsets[found.sizes == 0]
        low, high = self._extent(missing)
        with self._errors(low), self._lock:
            for shard_map, _ in self._locate(missing, low, high)[0]:
                self._mapping(shard_map)
        found = (self._atlas or self._chart()).locate(offsets, self._emptied)
        return found if np.count_nonzero(found.sizes) == len(offsets) else None

    def _emptied(self, offsets: Array) -> None:
        self._check_kept(int(offsets.min()))

    @_afresh
    def steps(self, start: int, stop: int) -> Array:
        return super().steps(start, stop)

    @_afresh
    def offset_at(self, time_ns: int) -> int:
        return super().offset_at(time_ns)

    @_afresh
    def shards(self, start: int = 0, most: int | None = None) -> list[Shard]:
        return super().shards(start, most)

    def commit(self, name: str, offset: int, position: Any) -> None:
        if self.refresh() is None:
            raise RefusedError(f"there is no stream {self.folder.name} in {self.folder.root}")
        try:
            named_readers.commit(self.folder, name, offset, position, Disk())
        except OSError as error:
            raise StorageError(
                f"cannot store the position of {name} in {self.folder.readers}: {error.strerror}"
            ) from None

    @_afresh
    def committed(self) -> dict[str, tuple[int, Any]]:
        with self._errors(None):
            return named_readers.committed(self.folder)

    def close(self) -> None:
        with self._lock:
            self._catalog.close()
            self._steps.close()
            self._mappings.clear()
            self._atlas = None

    @contextmanager
    def _errors(self, offset: int | None) -> Iterator[None]:
        """Names what an `OSError` means. A file that retention has just deleted is missing, stale or zeros."""
        try:
            yield
        except CorruptionError:
            if offset is not None:
                with suppress(CorruptionError):
                    self._check_kept(offset)
            raise
        except OSError as error:
            if offset is not None and error.errno in (errno.ENOENT, errno.ESTALE):
                self._check_kept(offset)
            if error.errno == errno.ENOENT:
                raise CorruptionError(f"{error.filename} is missing. Run: tfstream repair {self.folder.path}") from None
            kind = _Replaced if error.errno == errno.ESTALE else StorageError
            raise kind(f"cannot read {error.filename or self.folder.path}: {error.strerror}") from None

    def _check_kept(self, offset: int) -> None:
        """Raises `ExpiredError` if retention has deleted this offset."""
        with self._lock:
            state = self.refresh()
            if state is not None and offset >= state.first:
                self._catalog.close()  # an NFS client goes on finding a deleted name until it lists the folder
                state = self._catch_up()
        if state is not None and offset < state.first:
            raise self._expired(offset, state.first) from None

    def _check_journal(self, shard_map: RecordMap) -> None:
        """Raises unless the shard is still the one that was mapped out. Only a deleted one can have become zeros."""
        if os.stat(f"{self.folder.path}/{file_name(shard_map.first, JOURNAL)}").st_ino != shard_map.inode:
            raise _Replaced

    @contextmanager
    def _opened(self, shard_map: RecordMap) -> Iterator[int]:
        """The very file that the map describes. A repair replaces the journal before it moves a new shard in."""
        with ExitStack() as stack:
            try:
                fd = stack.enter_context(shard_files.opened(self.folder, shard_map.first))
                reclaim.announce(fd)
            finally:
                self._check_journal(shard_map)
            yield fd

    def _map_with(self, offset: int) -> RecordMap:
        catalog = self._catalog
        state = catalog.state if catalog.is_open else catalog.refresh()
        assert state is not None
        if offset < state.first:
            raise self._expired(offset, state.first)
        shard_map = catalog.map_of(catalog.shard_of(offset))
        if offset >= shard_map.end:
            raise FileNotFoundError(2, "No such file", str(self.folder.file(shard_map.end, JOURNAL)))
        return shard_map

    def _read(self, shard_map: RecordMap, position: int, sizes: Array, wanted: range) -> Records:
        data = np.empty(int(sizes.sum()), np.uint8)
        with self._opened(shard_map) as fd:
            shard_files.read_into(data, fd, position, self._name(shard_map))
        self._check_journal(shard_map)
        return Records(data, sizes)

    def _gather(self, data: Array, parts: list[Part]) -> None:
        for part in parts:
            self._copy(data, *part)
        self._check_journal(parts[0][0])  # the oldest, which would be deleted first

    def _journal(self, first: int) -> JournalFile:
        return JournalFile(self.folder, first)

    def _mapping(self, shard_map: RecordMap) -> Mapping | None:
        with self._lock:
            mapping = self._mappings.get(shard_map.first)
            if mapping is not None and mapping.inode != shard_map.inode:
                raise _Replaced
            if mapping is not None and mapping.size >= shard_map.size:
                return mapping
            if not self._mapped or (mapping is None and len(self._mappings) >= _MAPPED_SHARDS):
                return None
            with self._opened(shard_map) as fd:
                if reclaim.is_remote(fd):
                    self._mapped = False
                    return None
                if os.fstat(fd).st_size < shard_map.size or not any(os.pread(fd, HEAD.size, 0)):
                    return None  # plain reads can name the damage; a mapped one would end in SIGBUS
                if mapping is not None and len(mapping.data) >= shard_map.size:
                    mapping.cover(shard_map)
                else:
                    grows = shard_map.first == self._catalog.firsts[-1]
                    journal = str(self.folder.file(shard_map.first, JOURNAL))
                    try:
                        mapping = Mapping(fd, shard_map, shard_map.size * (2 if grows else 1), journal)
                    except OSError:
                        return None  # a limit on address space, or a file system that cannot map
            self._mappings[shard_map.first], self._atlas = mapping, None
            return mapping

    def _chart(self) -> MappedShards:
        with self._lock:
            atlas = self._atlas = MappedShards(self._mappings[first] for first in sorted(self._mappings))
            return atlas

    def _copy(self, data: Array, shard_map: RecordMap, ends: Array, places: Array, sizes: Array) -> None:
        runs, count = runs_of(ends, places, sizes)
        # Long runs are read plainly, so that the kernel reads ahead.
        mapping = self._mapping(shard_map) if sizes.sum() < _LONG_RUN * count else None
        target = data.data
        if mapping is not None:
            source = mapping.data.data
            for place, size, start in runs:
                target[start : start + size] = source[place : place + size]
            return
        with self._opened(shard_map) as fd:
            for place, size, start in runs:
                if os.preadv(fd, (target[start : start + size],), place) < size:
                    shard_files.read_into(data[start : start + size], fd, place, self._name(shard_map))

    def _describe(self, first: int) -> Shard:
        catalog = self._catalog
        shard_map = catalog.map_of(first)
        if first == catalog.firsts[-1]:
            fields, started, ended = len(catalog.newest.schema), catalog.newest.started, catalog.newest.ended
            sealed = False
        else:
            summary = catalog.summary_of(first)[0]
            fields, started, ended = summary.fields, summary.started, summary.ended
            sealed = not self.folder.file(first, OPEN).exists()
        path, index = self.folder.file(first, SEALED if sealed else OPEN), self.folder.file(first, INDEX)
        return Shard(
            path, index, first, shard_map.end - first, shard_map.size, sealed, fields, shard_map.lost, started, ended
        )

    def _name(self, shard_map: RecordMap) -> str:
        return f"shard {shard_map.first} of {self.folder.name}"
