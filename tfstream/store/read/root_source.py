"""A stream in a root, as a `Source`. It reads only bytes that a durable journal entry covers.

Retention may delete a shard and then zero it at any moment. So after every copy, the source checks that the shard's
journal is still in place.
"""

from __future__ import annotations

import bisect
import errno
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tfstream.errors import CorruptionError, ExpiredError, RefusedError
from tfstream.schema.batch import Array
from tfstream.schema.field import Field
from tfstream.store.format import column_file, shard_files, trailer
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.column_file import ColumnFile, Found
from tfstream.store.format.journal import ShardSummary
from tfstream.store.format.layout import INDEX, JOURNAL, OPEN, SEALED, StreamFolder, storage_error
from tfstream.store.format.record_map import RecordMap
from tfstream.store.format.scalar_copy import ScalarCopy
from tfstream.store.fs import named_readers, reclaim
from tfstream.store.fs.disk import Disk
from tfstream.store.read.base_source import BaseSource, FileReplaced, ShardPart, retried
from tfstream.store.read.cold_reads import ColdReads
from tfstream.store.read.commit_index import JournalBytes
from tfstream.store.read.journal_follower import JournalFollower
from tfstream.store.read.mmaps import MappedShard, ShardSpace
from tfstream.store.read.open_shards import OpenShards
from tfstream.store.state import Shard, StreamState
from tfstream.tfrecord.codec import scratch
from tfstream.tfrecord.codec.framing import HEAD, Records, common_size
from tfstream.tfrecord.codec.scattered import Scattered
from tfstream.tfrecord.codec.stored_record import StoredRecord

_MAPPED_SHARDS = 4096  # a process may have 65,530 mappings in all
_REPLACING_SECONDS = 10.0
_LONG_RUN = 16 << 10  # longer runs are read with pread, so that the kernel reads ahead


class RootSource(BaseSource):
    """Random reads go through memory maps unless `mapped` is off, or the root is on a network's file system.

    The daemon turns `mapped` off, because a read error in a mapped page kills the process. It turns `keep_open` off
    too, and then the source holds no descriptor between calls, unless a reader has pinned it. For `trusted`, see
    `JournalFollower`. `copied` gives the scalars that the writer in this process keeps of the shard with that first
    offset, if there is such a writer.
    """

    is_local = True
    _journals: JournalFollower

    def __init__(
        self,
        root: Path,
        name: str,
        *,
        trusted: Callable[[], StreamState | None] = lambda: None,
        copied: Callable[[int], ScalarCopy | None] = lambda first: None,
        mapped: bool = True,
        keep_open: bool = True,
    ) -> None:
        super().__init__(name)
        self.folder = StreamFolder(root, name)
        self._journals = JournalFollower(self.folder, trusted, keep_open)
        self._trusted = trusted
        self._copied = copied
        self._may_map = mapped
        self._open_shards = OpenShards(holds_last=keep_open)
        self._cold_reads = ColdReads()
        self._mappings: dict[int, MappedShard] = {}
        self._space: ShardSpace | None = None  # None when it has to be built anew from the mappings

    def refresh(self, until: int = 0, wait: float = 0.0) -> StreamState | None:
        began = time.monotonic()
        while True:
            state = self.state if self._journals.unchanged() else self._catch_up()
            waited = time.monotonic() - began
            if waited >= wait or (state is not None and state.reaches(until)):
                return state
            time.sleep(min(0.0005 + waited / 10, wait - waited))

    @retried
    def scatter(self, offsets: Array) -> Scattered | None:
        if not self._may_map:
            return None
        space = self._mapped_space()
        if not space.is_current(self._journals.no_new_repair):
            self.refresh()
            space = self._mapped_space()
        if space.partial:
            return None
        found = space.locate(offsets, self._check_kept)
        if np.count_nonzero(found.sizes) < len(offsets):
            missing = offsets[found.sizes == 0]
            low, high = self._extent(missing)
            with self._errors(low):
                for shard_map, _ in self._locate(missing, low, high)[0]:
                    self._mapping(shard_map)
            found = self._mapped_space().locate(offsets, self._check_kept)
            if np.count_nonzero(found.sizes) < len(offsets):
                return None
        if self._cold_reads.expected(len(offsets)):
            found.will_need()
        return found

    def commit(self, name: str, offset: int, position: Any) -> None:
        if self.refresh() is None:
            raise RefusedError(f"there is no stream {self.name} in {self.folder.root}")
        try:
            named_readers.commit(self.folder, name, offset, position, Disk())
        except OSError as error:
            raise storage_error(f"cannot store the position of {name} in {self.folder.readers}", error) from None

    @retried
    def committed(self) -> dict[str, tuple[int, Any]]:
        with self._errors(None):
            return named_readers.committed(self.folder)

    def close(self) -> None:
        with self._lock:
            self._journals.close()
            self._open_shards.keep(None)
            self._mappings.clear()
            self._space = None

    @retried
    def _catch_up(self) -> StreamState | None:
        with self._lock, self._errors(None):
            repairs = self._journals.repairs
            try:
                state = self._journals.refresh()
            finally:
                if self._journals.repairs != repairs:  # a mapping would go on showing the damaged original
                    self._open_shards.keep(None)
                    self._mappings = {}
                    self._space = None
            if state is not None and min(self._mappings, default=state.first) < state.first:
                # The mapping of a deleted shard would keep its disk space.
                self._mappings = {first: kept for first, kept in self._mappings.items() if first >= state.first}
                self._space = None
        return state

    @contextmanager
    def _errors(self, offset: int | None) -> Iterator[None]:
        """A file that retention has just deleted is missing, stale or zeros. That is a gap, and no damage."""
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
                if self._has_come_back(error.filename):
                    raise self._replaced() from None
                raise CorruptionError(f"{error.filename} is missing. Run: tfstream repair {self.folder.path}") from None
            failure = storage_error(f"cannot read {error.filename or self.folder.path}", error)
            raise FileReplaced(*failure.args) if error.errno == errno.ESTALE else failure from None

    def _has_come_back(self, path: str | None) -> bool:
        """A shard is missing for a moment while its writer moves a repaired one in."""
        deadline = time.monotonic() + _REPLACING_SECONDS
        while self.folder.replacing.exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        return path is not None and os.path.exists(path)

    def _check_kept(self, offset: int) -> None:
        """Raises `ExpiredError` if retention has deleted this offset."""
        with self._lock:
            state = self.refresh()
            if state is not None and offset >= state.first:
                self._journals.close()  # an NFS client goes on finding a deleted name until it lists the folder
                state = self._catch_up()
        if state is not None and offset < state.first:
            raise self._expired(offset, state.first) from None

    def _expired(self, offset: int, first: int) -> ExpiredError:
        return ExpiredError(f"{self.name}: retention has deleted offsets {offset} to {first}", offset, first)

    def _replaced(self) -> FileReplaced:
        return FileReplaced(f"the files of {self.folder.path} keep being replaced")

    def _check_journal(self, shard_map: RecordMap) -> None:
        """Raises unless the journal that the map was made from is still in place."""
        status = os.stat(self.folder.file_path(shard_map.first, JOURNAL))
        if status.st_ino != shard_map.inode or shard_map.modified not in (0, status.st_mtime_ns):
            raise self._replaced()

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

    @contextmanager
    def _scanning(self, shard_map: RecordMap, until: int) -> Iterator[int]:
        """As `_opened`, for a read in order up to the byte `until`. The caller checks the journal after its read.

        It opens the shard even if a descriptor was kept: recovery may have replaced the file, and only an open makes
        an NFS client see what another host has appended.
        """
        with self._opened(shard_map) as fd:
            shard = self._open_shards.find(fd)
            yield fd if shard is None else shard.fd
            self._open_shards.keep((shard or self._open_shards.add(fd)) if until < shard_map.size else None)

    def _map_with(self, offset: int) -> RecordMap:
        if not self._journals.is_following:
            self._catch_up()
        assert self._journals.snapshot is not None
        state, firsts, _ = self._journals.snapshot
        if offset < state.first:
            raise self._expired(offset, state.first)
        shard_map = self._journals.map_of(firsts[bisect.bisect_right(firsts, offset) - 1])
        if offset >= shard_map.end:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.folder.file_path(shard_map.end, JOURNAL))
        return shard_map

    def _read(self, shard_map: RecordMap, position: int, sizes: Array, wanted: range) -> Records:
        data = scratch.empty(int(sizes.sum()))
        with self._scanning(shard_map, position + len(data)) as fd:
            shard_files.read_into(data, fd, position, f"shard {shard_map.first} of {self.name}")
        self._check_journal(shard_map)
        return Records(data, sizes)

    @contextmanager
    def _glance(self, shard_map: RecordMap, position: int, sizes: Array, wanted: range) -> Iterator[Records]:
        """The images of an open shard, which is in the page cache, are checked where they lie."""
        in_place = len(sizes) > 1 and common_size(sizes) >= _LONG_RUN and not isinstance(shard_map, ShardSummary)
        end = position + int(sizes.sum())
        mapping = None
        if in_place and self._may_map:
            with self._opened(shard_map) as fd, suppress(OSError):
                mapping = MappedShard(fd, shard_map, end, "") if self._can_map(fd, shard_map) else None
        if mapping is None:
            yield self._read(shard_map, position, sizes, wanted)
        else:
            try:
                yield Records(mapping.data[position:end], sizes)
            finally:
                self._check_journal(shard_map)

    def _open_record(self, shard_map: RecordMap, position: int, size: int) -> StoredRecord:
        with shard_files.opened(self.folder, shard_map.first) as shared:
            self._check_journal(shard_map)
            fd = os.dup(shared)  # not announced, so that a deleted shard is not emptied for this reader's sake
        stored = shard_files.stored_record(fd, position, size, f"shard {shard_map.first} of {self.name}")
        weakref.finalize(stored, os.close, fd).atexit = False

        def read_into(buffer: Array, position: int) -> None:
            stored.read_into(buffer, position)
            if not any(os.pread(fd, HEAD.size, 0)):  # it may have been emptied for another reader's sake
                self._check_kept(shard_map.end - 1)

        return StoredRecord(size, read_into)

    def _stored_columns(self, shard_map: RecordMap, start: int, stop: int, fields: Mapping[str, Field]) -> Found:
        first = shard_map.first
        if (copy := self._copied(first)) is not None:
            written, seen = self._trusted(), self.state
            if written is not None and seen is not None and written.identity == seen.identity:
                return column_file.copied_columns(copy, start - first, stop - first, fields)
        if not isinstance(shard_map, ShardSummary):
            return None
        with shard_files.column_bytes(self.folder, first) as read:
            return ColumnFile(read, shard_map).columns(start, stop, fields)

    def _gather(self, data: Array, parts: list[ShardPart]) -> None:
        if self._cold_reads.expected(sum(len(part.sizes) for part in parts)) and hasattr(os, "posix_fadvise"):
            for part in parts:
                self._will_need(part)
        for part in parts:
            self._copy(data, part, alone=len(parts) == 1)
        self._check_journal(parts[0].map)  # the oldest, which would be deleted first

    def _will_need(self, part: ShardPart) -> None:
        """Not for runs of adjacent records, as a rank reads them: the kernel's own readahead serves those better."""
        if 2 * len(runs := part.runs()) > len(part.sizes):
            with self._opened(part.map) as fd, suppress(OSError):
                for position, size, _ in runs:
                    os.posix_fadvise(fd, position, size, os.POSIX_FADV_WILLNEED)

    def _copy(self, data: Array, part: ShardPart, *, alone: bool) -> None:
        runs = part.runs()
        target = data.data
        is_long = part.sizes.sum() >= _LONG_RUN * len(runs)
        if self._may_map and not is_long and (mapping := self._mapping(part.map)):
            source = mapping.data.data
            for position, size, start in runs:
                target[start : start + size] = source[position : position + size]
            return
        until = runs[-1][0] + runs[-1][1]  # long runs in a single shard are likely a rank's, which reads on from there
        with self._scanning(part.map, until) if alone and is_long else self._opened(part.map) as fd:
            for position, size, start in runs:
                if os.preadv(fd, (target[start : start + size],), position) < size:
                    name = f"shard {part.map.first} of {self.name}"
                    shard_files.read_into(data[start : start + size], fd, position, name)

    @contextmanager
    def _journal_bytes(self, first: int) -> Iterator[JournalBytes]:
        def trailer_commit() -> pb.Commit | None:
            found = trailer.find(self.folder, first)
            return None if found is None else found.commit

        with closing(shard_files.JournalFile(self.folder, first)) as file:
            reclaim.announce(file.fd)
            self._check_journal(self._journals.map_of(first))
            yield JournalBytes(file.name, first, file.inode, file.read, trailer_commit)

    def _mapping(self, shard_map: RecordMap) -> MappedShard | None:
        """Maps the shard as far as its record map goes. None if it has to be read with pread."""
        with self._lock:
            mapping = self._mappings.get(shard_map.first)
            if mapping is not None and mapping.inode != shard_map.inode:
                raise self._replaced()
            if mapping is not None and mapping.size >= shard_map.size:
                return mapping
            if not self._may_map or (mapping is None and len(self._mappings) >= _MAPPED_SHARDS):
                return None
            with self._opened(shard_map) as fd:
                if not self._can_map(fd, shard_map):
                    return None
                if mapping is not None and len(mapping.data) >= shard_map.size:
                    mapping.cover(shard_map)
                else:
                    room = shard_map.size * (2 if shard_map.first == self._journals.firsts[-1] else 1)
                    try:
                        mapping = MappedShard(fd, shard_map, room, self.folder.file_path(shard_map.first, JOURNAL))
                    except OSError:
                        return None  # a limit on address space, or a file system that cannot map
            self._mappings[shard_map.first] = mapping
            self._space = None
            return mapping

    def _can_map(self, fd: int, shard_map: RecordMap) -> bool:
        """Not if a mapped read could end in SIGBUS: after another host's deletion, or at damage that pread can name."""
        if reclaim.is_remote(fd):
            self._may_map = False
        return self._may_map and os.fstat(fd).st_size >= shard_map.size and any(os.pread(fd, HEAD.size, 0))

    def _mapped_space(self) -> ShardSpace:
        if (space := self._space) is None:
            with self._lock:
                space = self._space = ShardSpace([self._mappings[first] for first in sorted(self._mappings)])
        return space

    def _describe(self, first: int) -> Shard:
        assert self._journals.snapshot is not None
        newest = self._journals.snapshot.newest
        index = self.folder.file(first, INDEX)
        if first != newest.map.first:
            summary = self._journals.summary_of(first)
            sealed = not self.folder.file(first, OPEN).exists()
            return summary.describe(self.folder.file(first, SEALED if sealed else OPEN), index, sealed)
        with self._lock:  # a refresh may be extending the journal
            return newest.describe(self.folder.file(first, OPEN), index)
