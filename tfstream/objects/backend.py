"""What tfstream needs of an object store. A backend makes one attempt at each request; `Bucket` retries."""

from __future__ import annotations

import re
import secrets
from dataclasses import dataclass, field
from typing import Protocol

from tfstream.errors import StorageError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
_UNFINISHED = re.compile(r"\.[0-9a-f]{16}\.upload")


def is_url(place: object) -> bool:
    return isinstance(place, str) and _URL.match(place) is not None


def unfinished_name() -> str:
    """A temporary name for an upload, in a store that would show a partial file. Listings leave it out."""
    return f".{secrets.token_hex(8)}.upload"


def is_unfinished(name: str) -> bool:
    return _UNFINISHED.fullmatch(name) is not None


def is_transient(status: int) -> bool:
    """Whether a request that got this HTTP status is worth repeating."""
    return status in (408, 429) or (status >= 500 and status != 501)


@dataclass(frozen=True)
class Access:
    """How to reach an S3 store. A setting that is None comes from the `AWS_*` variables and files."""

    endpoint: str | None = None
    region: str | None = None
    key_id: str | None = field(default=None, repr=False)
    secret: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Entry:
    """An object. Its `version` changes with its content, or is empty if the store has no versions."""

    url: str
    size: int
    version: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class Page:
    """Part of a listing. `more` is the continuation token, if there is a next part."""

    entries: list[Entry]
    folders: list[str]
    more: str | None = None


class Content(Protocol):
    """Bytes to upload, which any thread may read."""

    @property
    def size(self) -> int: ...

    @property
    def path(self) -> str | None:
        """The local file that holds them, unless they are in memory."""

    def read_at(self, position: int, size: int) -> bytes: ...


class NotFound(StorageError, FileNotFoundError):
    """There is no file or object at a path that the user gave."""


class Unreachable(Exception):
    """A transient failure: a retry may succeed."""


class Backend(Protocol):
    """Besides `Unreachable`, a method may raise `StorageError`, which a retry will not cure."""

    def page(self, folder: str, after: str, more: str | None) -> Page:
        """The objects and folders directly in `folder`. Names up to `after` may be left out."""

    def head(self, url: str) -> Entry | None: ...

    def read(self, entry: Entry, position: int, size: int) -> bytes:
        """Bytes that lie within the object. `FileNotFoundError` if that version of it is gone."""

    def write(self, url: str, content: Content, *, replace: bool) -> None:
        """The object appears whole or not at all. Without `replace`, `FileExistsError` if there is one."""

    def move(self, entry: Entry, url: str) -> None:
        """Gives an object another name in the same store, in place of any there. After an error it may have both."""

    def sweep(self, folder: str) -> None:
        """Frees what interrupted writes have left in `folder`, as far as it is permitted."""
