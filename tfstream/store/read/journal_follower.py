"""What the journals of a stream's folder say, kept up to date while a writer appends, rotates and deletes."""

from __future__ import annotations

import bisect
import contextlib
import errno
import functools
import os
import weakref
from collections.abc import Callable, Iterator

from tfstream.atomic import sync_folder
from tfstream.errors import CorruptionError, StorageError
from tfstream.store.format import shard_files, trailer
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import JOURNAL, StreamFolder
from tfstream.store.format.record_map import RecordMap
from tfstream.store.fs import reclaim
from tfstream.store.read.summary_cache import Summary, SummaryCache
from tfstream.store.state import StreamState


class JournalFile:
    """A journal that is followed as it grows. The open descriptor keeps its inode from being reused."""

    def __init__(self, folder: StreamFolder, first: int) -> None:
        self.path = folder.file(first, JOURNAL)
        self._name = str(self.path)
        self._fd = os.open(self.path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self._fd)
        self.close.atexit = False  # A spooling producer still reads its journal while it flushes at exit.
        status = os.fstat(self._fd)
        self._inode = status.st_ino
        self.journal = Journal(str(self.path), self._opening(status.st_size))
        reclaim.announce(self._fd)
        self.journal.map.inode = status.st_ino
        self.journal.stand_in = functools.partial(trailer.stand_in, folder)
        if self.journal.header.first != first:
            raise self.journal.damage(f"it is the journal of offset {self.journal.header.first}", 0)

    def _opening(self, size: int) -> bytes:
        """The first two records."""
        end = 0
        for _ in range(2):
            end = min(size, end + 16 + int.from_bytes(os.pread(self._fd, 8, end), "little"))
        return os.pread(self._fd, end, 0)

    def unread(self) -> bytes | None:
        """The bytes that the journal has not been fed. None if the file was deleted or replaced."""
        try:
            status = os.stat(self._name)
        except FileNotFoundError:
            return None
        if status.st_ino != self._inode or status.st_size < self.journal.size:
            return None
        return self._until(status.st_size)

    def rest(self) -> bytes:
        """The same bytes of the file that was opened, whatever has become of its name."""
        return self._until(os.fstat(self._fd).st_size)

    def _until(self, size: int) -> bytes:
        count = size - self.journal.size
        return os.pread(self._fd, count, self.journal.size) if count > 0 else b""

    def sync(self) -> None:
        with _unless_read_only():
            os.fsync(self._fd)


class JournalFollower:
    """`trusted` gives the state that the writer in this process knows to be durable, if there is such a writer.

    Without one, the catalog reads the journal, then syncs it, and only then believes what it read.
    """

    def __init__(self, folder: StreamFolder, trusted: Callable[[], StreamState | None]) -> None:
        self.folder, self._trusted = folder, trusted
        self.state: StreamState | None = None
        self.firsts: list[int] = []
        self._tail: JournalFile | None = None
        self._complete = SummaryCache()
        self._oldest = ""  # the journal of `state.first`

    @property
    def is_open(self) -> bool:
        return self._tail is not None

    @property
    def newest(self) -> Journal:
        assert self._tail is not None
        return self._tail.journal

    def refresh(self) -> StreamState | None:
        trusted, self._oldest = self._trusted(), ""
        if trusted and self.state and trusted.end < self.state.end:
            trusted = None  # the writer is recovering, and this catalog has already synced further
        while not self._follow(trusted):
            if not self._rescan(trusted):
                if self.state is not None:
                    raise StorageError(f"{self.folder.path} has vanished. Was its root emptied?")
                return None
        newest = self.newest
        first = max(self.firsts[0], trusted.first) if trusted else self.firsts[0]
        identity, known = newest.header.identity, self.state
        schema, finished = (trusted.schema, trusted.finished) if trusted else (newest.schema, newest.header.finished)
        if known is not None and len(schema) <= len(known.schema):
            schema = known.schema  # the same object for as long as it is the same schema
        state = StreamState(identity, schema, first, newest.map.end, finished, newest.terms)
        if known is not None and not state.continues(known):
            raise StorageError(
                f"{self.folder.path} is no longer the stream that was being read. Was its root emptied or restored?"
            )
        if trusted and newest.map.end < trusted.end:
            raise newest.damage(f"it ends at offset {newest.map.end}, but {trusted.end} samples were committed")
        self.state = state
        if not trusted and not newest.complete:
            self._oldest = str(self.folder.file(first, JOURNAL))
        return self.state

    def unchanged(self) -> bool:
        """Whether `state` surely still holds. A replay asks before every batch, so it takes just two system calls."""
        if not self._oldest or self._tail is None or self._trusted():
            return False
        try:
            return self._tail.unread() == b"" and os.access(self._oldest, os.F_OK)
        except OSError:
            return False

    def shard_of(self, offset: int) -> int:
        return self.firsts[bisect.bisect_right(self.firsts, offset) - 1]

    def map_of(self, first: int) -> RecordMap:
        return self.newest.map if first == self.firsts[-1] else self.summary_of(first)[1]

    def summary_of(self, first: int) -> Summary:
        """For a shard other than the newest."""
        if (known := self._complete.get(first)) is not None:
            return known
        summary, shard_map = shard_files.load_summary(self.folder, first)
        following = self.firsts[bisect.bisect_right(self.firsts, first)]
        if summary.identity != self.newest.header.identity or shard_map.end > following:
            raise CorruptionError(f"{self.folder.file(first, JOURNAL)} does not belong to this stream")
        return self._complete.add((summary, shard_map))

    def close(self) -> None:
        if self._tail is not None:
            self._tail.close()
        self._tail = None

    def _follow(self, trusted: StreamState | None) -> bool:
        """Reads on in the newest journal and those after it. False if the folder has to be listed again."""
        if self._tail is None:
            return False
        while len(self.firsts) > 1 and not os.path.exists(self.folder.file(self.firsts[0], JOURNAL)):
            self._complete.forget(self.firsts.pop(0))
        while True:
            journal = self._tail.journal
            data = self._tail.unread()
            if data is None:
                return False
            if data and not trusted:
                self._make_durable(self._tail)
            start = journal.size
            try:
                for _ in journal.feed(data, trusted.end if trusted else None):
                    pass
            except CorruptionError:
                self.close()  # its map may be half updated
                raise
            if not journal.complete:
                rest = data[journal.size - start :]
                if rest and not trusted:
                    self._check_end(self._tail, rest)
                return True
            try:
                self._open(journal.map.end, trusted)
            except FileNotFoundError:
                # Either the writer is between two journals, or retention has just deleted both.
                return self._tail.unread() is not None and self.folder.scan()[JOURNAL][-1:] == [journal.map.first]
            self.firsts.append(journal.map.end)

    def _make_durable(self, tail: JournalFile) -> None:
        try:
            tail.sync()
        except OSError:
            # Every entry but the last was synced by the writer, and the last is safe in its trailer.
            if trailer.find(self.folder, tail.journal.map.first, tail.journal.map.size) is None:
                raise

    def _check_end(self, tail: JournalFile, rest: bytes) -> None:
        try:
            trailer.check_end(self.folder, tail.journal, rest)
        except CorruptionError:
            if tail.unread() == rest:  # or else a writer is at work on the journal's end
                raise

    def _rescan(self, trusted: StreamState | None) -> bool:
        while firsts := self.folder.scan()[JOURNAL]:
            if trusted:
                firsts = firsts[: max(1, bisect.bisect_right(firsts, trusted.end))]
            try:
                self._open(firsts[-1], trusted)
            except FileNotFoundError:
                continue
            self.firsts = firsts
            self._complete = SummaryCache()
            return True
        return False

    def _open(self, first: int, trusted: StreamState | None) -> None:
        tail = JournalFile(self.folder, first)
        if not trusted:
            with _unless_read_only():
                sync_folder(self.folder.path)
        self.close()
        self._tail = tail


@contextlib.contextmanager
def _unless_read_only() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EINVAL):  # a read-only file system has nothing to sync
            raise
