"""Files in an object store, with the methods of `LocalStorage`. Reading fails if an object changes meanwhile."""

from __future__ import annotations

import contextlib
import fnmatch
import io
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from tfstream.errors import StorageError
from tfstream.limits import KIB
from tfstream.objects.backend import Entry, NotFound
from tfstream.objects.bucket import Bucket, checked_url
from tfstream.objects.prefetch import Gatherer, ReadAhead

_WILDCARD = re.compile(r"[*?\[]")
_OUTAGE_SECONDS = 300.0


class ObjectStorage:
    def __init__(self, url: str) -> None:
        self._bucket = Bucket(url, timeout=_OUTAGE_SECONDS)

    def size(self, path: str) -> int | None:
        entry = self._bucket.head(checked_url(path))
        return None if entry is None else entry.size

    def exists(self, path: str) -> bool:
        if self.size(path) is not None:
            return True
        page = self._bucket.list(checked_url(path), whole=False)
        return bool(page.entries or page.folders)

    def names(self, folder: str) -> list[str] | None:
        page = self._bucket.list(checked_url(folder))
        return [entry.name for entry in page.entries] if page.entries or page.folders else None

    def folders(self, folder: str) -> list[str]:
        return self._bucket.list(checked_url(folder)).folders

    def glob(self, pattern: str) -> list[str]:
        wildcard = _WILDCARD.search(pattern)
        if wildcard is None:
            return []
        folder = pattern[: wildcard.start()].rpartition("/")[0]
        return list(dict.fromkeys(self._matches(checked_url(folder), pattern[len(folder) + 1 :].split("/"))))

    def stream(self, path: str) -> BinaryIO:
        return io.BufferedReader(_Download(self._bucket, self._entry(path)))

    def open(self, path: str) -> RemoteFile:
        return RemoteFile(self._bucket, self._entry(path))

    def _entry(self, path: str) -> Entry:
        entry = self._bucket.head(checked_url(path))
        if entry is None:
            raise NotFound(f"{path}: no such object")
        return entry

    def _matches(self, folder: str, parts: list[str]) -> Iterator[str]:
        """As on a disk: `*` stays within a folder, `**` goes through any number, and neither matches a hidden name."""
        part, rest = parts[0], parts[1:]
        if rest and not _WILDCARD.search(part):
            yield from self._matches(f"{folder}/{part}", rest)
            return
        page = self._bucket.list(folder)
        if part == "**":
            yield from self._matches(folder, rest or ["*"])
            rest = parts
        for name in page.folders if rest else [entry.name for entry in page.entries]:
            if fnmatch.fnmatchcase(name, part) and (part.startswith(".") or not name.startswith(".")):
                yield from self._matches(f"{folder}/{name}", rest) if rest else [f"{folder}/{name}"]


class _Download(io.RawIOBase):
    """An object as a file that prefetches ahead of its position."""

    def __init__(self, bucket: Bucket, entry: Entry) -> None:
        self._bucket = bucket
        self._entry = entry
        self._ahead: ReadAhead[None] | None = None
        self._data = memoryview(b"")  # downloaded, and not yet returned
        self._position = 0
        self._planned = 0  # where the next request begins

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._entry.size)[whence]
        if position != self._position:
            self._stop()
            self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        if not self._data:
            if self._ahead is None or self._ahead.pid != os.getpid():
                self._ahead = ReadAhead(self._bucket, max(len(target), 128 * KIB))
                self._planned = self._position
            try:
                with _unchanged(self._entry):
                    self._data = memoryview((self._ahead.next(self._plan) or (b"",))[0])
            except BaseException:
                self._stop()
                raise
        count = min(len(target), len(self._data))
        target[:count] = self._data[:count]
        self._data = self._data[count:]
        self._position += count
        return count

    def close(self) -> None:
        self._stop()
        super().close()

    def _plan(self, size: int) -> tuple[Entry, int, int, None] | None:
        position = self._planned
        self._planned += size
        return (self._entry, position, size, None) if position < self._entry.size else None

    def _stop(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
        self._ahead = None
        self._data = memoryview(b"")


class RemoteFile:
    """An object that is open for random access, through the host's cache."""

    def __init__(self, bucket: Bucket, entry: Entry) -> None:
        self._gatherer = Gatherer(bucket)
        self._entry = entry
        self._end = -1  # of the last read: a read that begins there starts a prefetch

    def read_at(self, position: int, size: int) -> bytes:
        size = min(size, self._entry.size - position)
        if size <= 0:
            return b""
        if position == self._end:
            self._gatherer.expect(self._entry, position)
        self._end = position + size
        data = bytearray(size)
        with _unchanged(self._entry):
            # The caller may read any number of files, so assume that its working set does not fit the cache.
            self._gatherer.gather([(self._entry, [(position, size, 0)])], memoryview(data), 1 << 62)
        return bytes(data)

    def close(self) -> None:
        """There is nothing to close."""


@contextlib.contextmanager
def _unchanged(entry: Entry) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise StorageError(f"{entry.url} was deleted or replaced while it was being read") from None
