"""The objects behind a URL, with retries. A store's library is imported only once such a URL is used."""

from __future__ import annotations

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

_NO_STORES = ("tcp", "ipc", "http", "https")
_SECRET_IN_QUERY = re.compile(r"(?i)[?&][\w-]*(sig|secret|token|key|credential|password)[\w-]*=")
_USER_AND_PORT = re.compile(r"[^:@/]+@[^:@/]+:[0-9]+(/[^@]*)?")
_COMPARED_BYTES = 8 * MIB


def checked_url(url: str) -> str:
    """`url` without a slash at its end. It is refused unless it can name objects, and is safe to show."""
    scheme, _, rest = url.partition("://")
    scheme, host = scheme.lower(), rest.partition("/")[0]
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
    data: bytes
    path = None

    @property
    def size(self) -> int:
        return len(self.data)

    def read_at(self, position: int, size: int) -> bytes:
        return self.data[position : position + size]


class Bucket:
    """The store of `url`, for any thread, and after a fork. Making one does no I/O.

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
        self._limit = min(self._timeout, math.inf if patience is None else patience)
        self._backend = _backend(self.url.partition("://")[0], access, silence or min(max(self._limit, 2.0), 30.0))

    def resolved_endpoint(self) -> str | None:
        """The address that S3 requests go to, from wherever it is set. None for other stores."""
        resolve = getattr(self._backend, "endpoint", None)
        return self.endpoint if resolve is None else resolve() or self.endpoint

    def list(self, folder: str, after: str = "", *, whole: bool = True) -> Page:
        """What lies directly in `folder`, with a name past `after`, sorted. Without `whole`, only the first of it."""
        entries, folders, more = [], [], None
        while True:
            page = self._patiently(partial(self._backend.page, folder, after, more))
            entries += [entry for entry in page.entries if entry.name > after]
            folders += page.folders
            if not (more := page.more) or (not whole and (entries or folders)):
                return Page(sorted(entries, key=lambda entry: entry.url), sorted(folders))

    def head(self, url: str) -> Entry | None:
        return self._patiently(lambda: self._backend.head(url))

    def read(self, entry: Entry, position: int = 0, size: int | None = None) -> bytes:
        """Fewer than `size` bytes only at the object's end. `FileNotFoundError` if it was deleted or replaced."""
        count = entry.size - position if size is None else min(size, entry.size - position)
        return self._patiently(lambda: self._backend.read(entry, position, count)) if count > 0 else b""

    def replace(self, url: str, data: bytes | Content) -> None:
        content = Bytes(data) if isinstance(data, bytes) else data
        self._patiently(lambda: self._backend.write(url, content, replace=True))

    def create(self, url: str, content: Content) -> None:
        """Returns once the store has `content` at `url`. `FileExistsError` if something else is there."""
        # Looking first spares an upload that an earlier run completed, and guards a store that ignores conditions.
        entry, sent = self.head(url), False
        if entry is None:
            try:
                self._patiently(lambda: self._backend.write(url, content, replace=False))
                sent = True
            except FileExistsError:
                pass  # perhaps our own, whose answer was lost
            entry = self.head(url)
        if entry is None or (sent and entry.size != content.size):
            raise StorageError(f"the store took the {content.size} bytes of {url}, but does not show them")
        if not sent and not self.holds(entry, content):
            raise FileExistsError(17, "It exists", url)

    def sweep(self, folder: str) -> None:
        self._backend.sweep(folder)

    def holds(self, entry: Entry, content: Content) -> bool:
        """Whether the object has these very bytes."""
        return entry.size == content.size and self.holds_start(entry, content)

    def holds_start(self, entry: Entry, content: Content) -> bool:
        """Whether `content` begins with the object's bytes."""
        return all(
            self.read(entry, position, _COMPARED_BYTES)
            == content.read_at(position, min(_COMPARED_BYTES, entry.size - position))
            for position in range(0, entry.size, _COMPARED_BYTES)
        )

    def _patiently(self, attempt: Callable[[], T]) -> T:
        began, pause, notice = time.monotonic(), 0.05, 3.0
        while True:
            try:
                result = attempt()
            except Unreachable as error:
                waited, what = time.monotonic() - began, f"the store of {self.url} ({error})"
            else:
                self._limit = self._timeout
                return result
            if waited >= self._limit:
                raise Timeout(f"gave up after {waited:.1f} s waiting for {what}")
            if waited >= notice:
                notice = waited + min(3 * waited, 300.0)
                log.warning("tfstream: waiting %.0f s so far for %s", waited, what)
            time.sleep(min(_jitter.uniform(pause / 2, pause), self._limit - waited))
            pause = min(2 * pause, 5.0)


_jitter = random.SystemRandom()  # the user's seed is neither used up nor shared by all hosts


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
        raise RefusedError(f"{scheme}:// needs the package {package}. In a clone: pip install '.[s3]'") from None
    return FsspecBackend(scheme)
