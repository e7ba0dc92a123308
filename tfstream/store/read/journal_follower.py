"""Keeps a stream's state up to date from its folder, while a writer appends, rotates and deletes.

It shows only durable commits. Either the writer in this process vouches for them, or the follower reads the journal,
then calls fsync on it, and only then applies what it read.
"""

from __future__ import annotations

import bisect
import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfstream.atomic import sync_folder
from tfstream.errors import CorruptionError, StorageError
from tfstream.store.format import shard_files, trailer
from tfstream.store.format.journal import Journal, ShardSummary
from tfstream.store.format.layout import JOURNAL, OPEN, SEALED, StreamFolder, owner_of
from tfstream.store.format.record_map import RecordMap
from tfstream.store.format.shard_files import JournalFile
from tfstream.store.fs import reclaim
from tfstream.store.read.commit_index import CommitIndex
from tfstream.store.read.shard_cache import ShardCache
from tfstream.store.state import StreamState, removed
from tfstream.tfrecord.codec.framing import FOOT


class Snapshot(NamedTuple):
    """The result of one refresh. Later ones may only add records to `newest`."""

    state: StreamState
    firsts: list[int]
    newest: Journal


class _Tail:
    """The newest journal, followed as it grows.

    While the file is open, no other can get its inode number. Between calls it may be closed, and then the CRC of
    the last entry that was read shows that the file is still the same.
    """

    def __init__(self, folder: StreamFolder, first: int) -> None:
        self._folder = folder
        self._first = first
        self._file: JournalFile | None = None
        file = self.opened()
        try:
            self.journal = file.journal()
            self._last_crc = file.read(self.journal.size - FOOT.size, FOOT.size)
        except BaseException:
            file.close()
            raise

    def opened(self) -> JournalFile:
        if self._file is None:
            self._file = JournalFile(self._folder, self._first)
            reclaim.announce(self._file.fd)
        return self._file

    def unread(self) -> bytes | None:
        """The bytes that the journal has not been fed. None if the file was deleted or replaced."""
        try:
            file = self.opened()
            status = os.stat(file.name)
        except FileNotFoundError:
            return None
        position = self.journal.size - FOOT.size
        if status.st_ino != self.journal.map.inode or status.st_size < self.journal.size:
            return None
        data = os.pread(file.fd, status.st_size - position, position)
        return data[FOOT.size :] if data.startswith(self._last_crc) else None

    def feed(self, data: bytes, until: int | None) -> bytes:
        """Applies the commits below the offset `until`. Returns the bytes that are left."""
        start = self.journal.size
        self.journal.feed(data, until, functools.partial(trailer.stand_in, self._folder))
        used = self.journal.size - start
        if used:
            self._last_crc = data[used - FOOT.size : used]
        return data[used:]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None


class JournalFollower:
    """`trusted` gives the state that the writer in this process knows to be durable, if there is such a writer.

    One thread at a time may call `refresh` and `close`. Any thread may call the other methods meanwhile.
    """

    def __init__(self, folder: StreamFolder, trusted: Callable[[], StreamState | None], keep_open: bool) -> None:
        self._folder = folder
        self._trusted = trusted
        self._keep_open = keep_open
        self._tail: _Tail | None = None
        self._firsts: list[int] = []  # replaced and never changed, since snapshots share it
        self._unchanged_if: tuple[StreamState | None, str, str, int, int] | None = None
        self._summaries: ShardCache[ShardSummary] = ShardCache()
        self.indexes: ShardCache[CommitIndex] = ShardCache()
        self.snapshot: Snapshot | None = None
        self._damaged = str(folder.damaged)
        self.repairs: tuple[int, int] | None = None
        """Changes when a refresh finds that a shard may have been repaired."""

    @property
    def state(self) -> StreamState | None:
        return self.snapshot.state if self.snapshot else None

    @property
    def firsts(self) -> list[int]:
        return self.snapshot.firsts if self.snapshot else []

    @property
    def is_following(self) -> bool:
        return self._tail is not None

    def refresh(self) -> StreamState | None:
        self._unchanged_if = None
        if (repairs := self._repairs()) != self.repairs:
            self.close()
            self.repairs = repairs
        known = self.state
        trusted = vouched = self._trusted()
        if trusted and known and (trusted.end < known.end or trusted.identity != known.identity):
            trusted = None  # the writer is recovering and this follower has synced further, or the folder was replaced
        try:
            while (newest := self._follow(trusted)) is None or (trusted and trusted.identity != newest.header.identity):
                if newest is not None:
                    trusted = None  # the writer vouches for a stream that another has replaced
                if not self._rescan(trusted):
                    if known is not None:
                        self.close()
                        raise removed(self._folder.path)
                    return None
        finally:
            if self._tail is not None and not self._keep_open:
                self._tail.close()
        first = max(self._firsts[0], trusted.first) if trusted else self._firsts[0]
        schema = trusted.schema if trusted else newest.schema
        finished = trusted.finished if trusted else newest.header.finished
        state = StreamState(newest.header.identity, schema, first, newest.map.end, finished, newest.terms)
        if known is not None and not state.continues(known):
            self.close()  # or the maps of that stream's shards would be taken for this one's
            if state.identity != known.identity:
                raise removed(self._folder.path)
            raise StorageError(
                f"{self._folder.path} is no longer the stream that was being read. Was its root emptied or restored?"
            )
        if trusted and newest.map.end < trusted.end:
            raise newest.damage(f"it ends at offset {newest.map.end}, but {trusted.end} samples were committed")
        self.snapshot = Snapshot(state.sharing_schema(known), self._firsts, newest)
        if not newest.complete:
            oldest = self._folder.file_path(self._firsts[0], JOURNAL)
            self._unchanged_if = vouched, oldest, newest.name, newest.map.inode, newest.size
        return self.snapshot.state

    def unchanged(self) -> bool:
        """Whether `state` surely still holds. A replay asks before every batch, so it takes just three system calls."""
        if (conditions := self._unchanged_if) is None:
            return False
        vouched, oldest, newest, inode, size = conditions
        try:
            status = os.stat(newest)
        except OSError:
            return False
        same = status.st_ino == inode and status.st_size == size and self._trusted() == vouched
        return same and os.access(oldest, os.F_OK) and self.no_new_repair()

    def no_new_repair(self) -> bool:
        return self._repairs() == self.repairs

    def _repairs(self) -> tuple[int, int] | None:
        """A repair ends by removing a folder from `damaged`."""
        if os.access(self._damaged, os.F_OK):
            with contextlib.suppress(OSError):
                status = os.stat(self._damaged)
                return status.st_mtime_ns, status.st_nlink
        return None

    def map_of(self, first: int) -> RecordMap:
        assert self.snapshot is not None
        newest = self.snapshot.newest.map
        return newest if first == newest.first else self.summary_of(first)

    def summary_of(self, first: int) -> ShardSummary:
        """For a shard other than the newest."""
        if (known := self._summaries.get(first)) is not None:
            return known
        assert self.snapshot is not None
        state, firsts, _ = self.snapshot
        summary = shard_files.read_summary(self._folder, first)
        following = bisect.bisect_right(firsts, first)
        if summary.identity != state.identity or (following < len(firsts) and summary.end > firsts[following]):
            raise CorruptionError(f"{self._folder.file(first, JOURNAL)} does not belong to this stream")
        return self._summaries.add(first, summary)

    def close(self) -> None:
        """The next refresh lists the folder again."""
        if self._tail is not None:
            self._tail.close()
        self._tail = self._unchanged_if = None

    def _follow(self, trusted: StreamState | None) -> Journal | None:
        """Reads on to the end of the newest journal, and returns it. None if the folder has to be listed again."""
        if (tail := self._tail) is None:
            return None
        self._forget_deleted()
        while (data := tail.unread()) is not None:
            journal = tail.journal
            if data and not trusted:
                self._make_durable(tail)
            try:
                rest = tail.feed(data, trusted.end if trusted else None)
            except CorruptionError:
                self.close()  # the journal's map may be half updated
                raise
            if not journal.complete:
                if rest and not trusted:
                    self._check_end(tail, rest)
                return journal
            try:
                tail = self._open(journal.map.end, trusted)
            except FileNotFoundError:
                # Either the writer is between two journals, or retention has just deleted both.
                is_newest = tail.unread() is not None and self._folder.scan()[JOURNAL][-1:] == [journal.map.first]
                return journal if is_newest else None
            self._firsts = [*self._firsts, journal.map.end]
        return None

    def _forget_deleted(self) -> None:
        for deleted, first in enumerate(self._firsts):
            if first == self._firsts[-1] or os.path.exists(self._folder.file_path(first, JOURNAL)):
                if deleted:
                    self._firsts = self._firsts[deleted:]
                return
            self._summaries.forget(first)
            self.indexes.forget(first)

    def _make_durable(self, tail: _Tail) -> None:
        try:
            with _unless_read_only():
                tail.opened().sync()
        except OSError:
            # Every entry but the last was synced by the writer, and the last is safe in its trailer.
            if trailer.find(self._folder, tail.journal.map.first, tail.journal.map.size) is None:
                raise

    def _check_end(self, tail: _Tail, rest: bytes) -> None:
        try:
            trailer.check_end(self._folder, tail.journal, rest)
        except CorruptionError:
            if tail.unread() == rest:  # or else a writer is at work on the journal's end
                raise

    def _rescan(self, trusted: StreamState | None) -> bool:
        """Lists the folder and starts afresh. False if it has no journal."""
        while firsts := self._list_journals():
            if trusted:
                firsts = firsts[: max(1, bisect.bisect_right(firsts, trusted.end))]
            try:
                self._open(firsts[-1], trusted)
            except FileNotFoundError:
                continue
            self._firsts = firsts
            self._summaries = ShardCache()
            self.indexes = ShardCache()
            return True
        return False

    def _list_journals(self) -> list[int]:
        """Annotations are optional, so a missing journal of theirs would go unnoticed. It is made before its shard."""
        files = self._folder.scan()
        shards = files[OPEN] + files[SEALED] if owner_of(self._folder.name) != self._folder.name else []
        if shards and not (path := self._folder.file(max(shards), JOURNAL)).exists():
            raise CorruptionError(f"{path} is missing. Run: tfstream repair {self._folder.path}")
        return files[JOURNAL]

    def _open(self, first: int, trusted: StreamState | None) -> _Tail:
        tail = _Tail(self._folder, first)
        if not trusted:
            with _unless_read_only():
                sync_folder(self._folder.path)
        self.close()
        self._tail = tail
        return tail


@contextlib.contextmanager
def _unless_read_only() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EINVAL):  # a read-only file system has nothing to sync
            raise
