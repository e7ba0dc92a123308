"""The objects behind a URL, with retries. A store's library is imported only once such a URL is used."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tfstream.errors import BadArgument, RefusedError, StorageError, Timeout
from tfstream.limits import MIB
from tfstream.objects.backend import Access, Backend, Content, Entry, Page, Unreachable
from tfstream.objects.folder_backend import FolderBackend
from tfstream.text import logger

log = logger()

T = TypeVar("T")

_EXTRAS = {"gs": "gcs", "gcs": "gcs", "abfs": "azure", "abfss": "azure", "az": "azure"}

_NO_STORES = ("tcp", "ipc", "http", "https")
_SECRET_IN_QUERY = re.compile(r"(?i)[?&][\w-]*(sig|secret|token|key|credential|password)[\w-]*=")
_USER_AND_PORT = re.compile(r"[^:@/]+@[^:@/]+:[0-9]+(/[^@]*)?")
_COMPARED_BYTES = 8 * MIB
_JITTER = random.SystemRandom()  # leaves the user's random state alone, and differs among hosts that share a seed


def checked_url(url: str) -> str:
    """`url` without a trailing slash. Refuses a URL that cannot name objects, or that holds a secret."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    host = rest.partition("/")[0]
    has_password = "@" in rest and ":" in host and not _USER_AND_PORT.fullmatch(rest)
    if has_password or (scheme == "s3" and "@" in host) or _SECRET_IN_QUERY.search(rest):
        raise BadArgument(f"a {scheme}:// URL must hold no credentials. Give them in the store's variables")
    if scheme in _NO_STORES:
        raise BadArgument(f"files cannot be read from {scheme}:// addresses. Give a path, or s3://bucket/prefix")
    if scheme == "file" and host:
        raise BadArgument(f"{url} is not a folder's URL. Write three slashes, as in file:///mnt/archive")
    if not rest.strip("/") or (scheme == "s3" and not host):
        raise BadArgument(f"{url} names no bucket. Write it like s3://bucket/prefix")
    return f"{scheme}://{rest.rstrip('/')}"


@dataclass(frozen=True)
class Bytes:
    """`Content` that is in memory."""

    data: bytes
    path = None

    @property
    def size(self) -> int:
        return len(self.data)

    def read_at(self, position: int, size: int) -> bytes:
        return self.data[position : position + size]


class Bucket:
    """The store of `url`, usable from any thread and after a fork. Creating a `Bucket` does no I/O.

    A call raises `Timeout` once the store has failed for `timeout` seconds, or for `patience` if it has never answered.
    One attempt may hang for `silence` seconds; by default that follows `timeout`.
    """

    def __init__(
        self,
        url: str,
        access: Access | None = None,
        timeout: float | None = None,
        patience: float | None = 10.0,
        silence: float | None = None,
    ) -> None:
        self.url = checked_url(url)
        access = access or Access()
        self.endpoint = access.endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        self._timeout = math.inf if timeout is None else timeout
        self._retry_seconds = min(self._timeout, math.inf if patience is None else patience)
        silence = silence or min(max(self._retry_seconds, 2.0), 30.0)
        self._backend = _backend(self.url.partition("://")[0], access, silence)

    def resolved_endpoint(self) -> str | None:
        """The address that S3 requests go to, from wherever it is set. None for other stores."""
        resolve = getattr(self._backend, "endpoint", None)
        return self.endpoint if resolve is None else resolve() or self.endpoint

    def list(self, folder: str, after: str = "", *, whole: bool = True) -> Page:
        """The objects past the name `after`, and the folders, in `folder`, sorted. Without `whole`, only one page."""
        entries = []
        folders = []
        more = None
        while True:
            page = self._retrying(partial(self._backend.page, folder, after, more))
            entries += [entry for entry in page.entries if entry.name > after]
            folders += page.folders
            if not (more := page.more) or (not whole and (entries or folders)):
                return Page(sorted(entries, key=lambda entry: entry.url), sorted(folders))

    def head(self, url: str) -> Entry | None:
        return self._retrying(lambda: self._backend.head(url))

    def read(self, entry: Entry, position: int = 0, size: int | None = None) -> bytes:
        """Fewer than `size` bytes only at the object's end. `FileNotFoundError` if it was deleted or replaced."""
        count = entry.size - position if size is None else min(size, entry.size - position)
        return self._retrying(lambda: self._backend.read(entry, position, count)) if count > 0 else b""

    def replace(self, url: str, data: bytes | Content) -> None:
        content = Bytes(data) if isinstance(data, bytes) else data
        self._retrying(lambda: self._backend.write(url, content, replace=True))

    def create(self, url: str, content: Content) -> None:
        """Returns once the store has `content` at `url`. `FileExistsError` if something else is there."""
        # Looking first skips an upload that an earlier run completed, and guards a store with no conditional writes.
        entry = self.head(url)
        sent = False
        if entry is None:
            with contextlib.suppress(FileExistsError):  # perhaps from an earlier attempt whose reply was lost
                self._retrying(lambda: self._backend.write(url, content, replace=False))
                sent = True
            entry = self.head(url)
        if entry is None or (sent and entry.size != content.size):
            raise StorageError(f"the store took the {content.size} bytes of {url}, but does not show them")
        if not sent and not self.holds(entry, content):
            raise FileExistsError(errno.EEXIST, "It exists", url)

    def move(self, entry: Entry, url: str) -> None:
        """Returns once the object is at `url` and no longer in its old place."""
        try:
            self._retrying(lambda: self._backend.move(entry, url))
        except (FileNotFoundError, StorageError):
            if self.head(entry.url) is not None:  # or else an attempt succeeded, whose reply was lost
                raise
        if self.head(entry.url) is not None or (moved := self.head(url)) is None or moved.size != entry.size:
            raise StorageError(f"the store has not moved {entry.url} to {url}")

    def sweep(self, folder: str) -> None:
        self._backend.sweep(folder)

    def holds(self, entry: Entry, content: Content) -> bool:
        """Whether the object has exactly these bytes."""
        return entry.size == content.size and self.holds_start(entry, content)

    def holds_start(self, entry: Entry, content: Content) -> bool:
        """Whether `content` begins with the object's bytes."""
        return all(
            self.read(entry, position, _COMPARED_BYTES)
            == content.read_at(position, min(_COMPARED_BYTES, entry.size - position))
            for position in range(0, entry.size, _COMPARED_BYTES)
        )

    def _retrying(self, attempt: Callable[[], T]) -> T:
        """Retries with exponential backoff and jitter, and logs ever more rarely while it waits."""
        began = time.monotonic()
        pause = 0.05
        next_warning = 3.0
        while True:
            try:
                result = attempt()
            except Unreachable as error:
                what = f"the store of {self.url} ({error})"
            else:
                self._retry_seconds = self._timeout
                return result
            waited = time.monotonic() - began
            if waited >= self._retry_seconds:
                raise Timeout(f"gave up after {waited:.1f} s waiting for {what}")
            if waited >= next_warning:
                next_warning = waited + min(3 * waited, 300.0)
                log.warning("tfstream: waiting %.0f s so far for %s", waited, what)
            time.sleep(min(_JITTER.uniform(pause / 2, pause), self._retry_seconds - waited))
            pause = min(2 * pause, 5.0)


def _backend(scheme: str, access: Access, silence: float) -> Backend:
    if scheme == "file":
        return FolderBackend()
    try:
        if scheme == "s3":
            from tfstream.objects.s3_backend import S3Backend

            return S3Backend(access, silence)
        from tfstream.objects.fsspec_backend import FsspecBackend
    except ImportError as error:
        package = str(error.name).partition(".")[0]
        extra = _EXTRAS.get(scheme, "s3")  # which has fsspec, for any other driver
        raise RefusedError(f"{scheme}:// needs the package {package}. In a clone: pip install '.[{extra}]'") from None
    return FsspecBackend(scheme)
