"""Any other store that fsspec has a driver for. Its own variables and files hold its credentials.

No file is ever opened for writing under its final name. Drivers publish what was written when such a file is closed or
garbage collected, even after an error, and several ignore `autocommit=False`.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
import time
from collections.abc import Iterator
from typing import Any

import fsspec

from tfstream.errors import Error, RefusedError, StorageError
from tfstream.limits import MIB
from tfstream.objects.backend import Content, Entry, Page, Unreachable, is_unfinished, unfinished_name
from tfstream.objects.driver_errors import SECRET_NAME, translated

# With these drivers, one call uploads an object whole or not at all. The options bound the memory that it takes.
_ATOMIC_UPLOADS: dict[str, dict[str, int]] = {
    **{scheme: {"max_concurrency": 4} for scheme in ("abfs", "abfss", "az")},
    **{scheme: {"chunksize": 16 * MIB} for scheme in ("gs", "gcs")},
    "s3a": {},
}
_COPY_SECONDS = 600.0
_TAGS = ("generation", "etag", "ETag")
_TIMES = ("mtime", "modificationTime", "modify", "last_modified", "LastModified", "created")


class FsspecBackend:
    def __init__(self, scheme: str) -> None:
        self._atomic_options = _ATOMIC_UPLOADS.get(scheme)
        try:
            fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError) as error:
            raise RefusedError(f"cannot use {scheme}:// addresses: {error}") from None

    def page(self, folder: str, after: str, more: str | None) -> Page:
        named = {name: item for name, item in self._list(folder).items() if not is_unfinished(name)}
        entries = [_entry(f"{folder}/{name}", item) for name, item in named.items() if item["type"] == "file"]
        return Page(entries, [name for name, item in named.items() if item["type"] == "directory"])

    def head(self, url: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError), _calling("read", url) as (store, path):
            item = store.info(path)
            return _entry(url, item) if item["type"] == "file" else None
        return None

    def read(self, entry: Entry, position: int, size: int) -> bytes:
        with _calling("read", entry.url) as (store, path):
            data: bytes = store.cat_file(path, start=position, end=position + size)
        # fsspec cannot ask for one version of an object, so the version is checked afterwards.
        if not _is_same(entry, self.head(entry.url)):
            raise FileNotFoundError(errno.ENOENT, "It was replaced", entry.url)
        if len(data) != size:
            raise Unreachable(f"asked for {size} bytes, and got {len(data)}")
        return data

    def write(self, url: str, content: Content, *, replace: bool) -> None:
        with _calling("write", url) as (store, path):
            if self._atomic_options is not None:
                _upload(store, path, content, mode="overwrite" if replace else "create", **self._atomic_options)
                return
            folder = posixpath.dirname(path)
            temporary = posixpath.join(folder, unfinished_name())
            with contextlib.suppress(FileExistsError):
                store.makedirs(folder, exist_ok=True)
            try:
                _upload(store, temporary, content)
                if store.size(temporary) != content.size:
                    raise ConnectionError("the upload was cut short")
                if not replace and store.exists(path):
                    raise FileExistsError
                store.mv(temporary, path)
                if store.exists(temporary):  # WebHDFS refuses without an error
                    raise StorageError(f"cannot write {url}: its store does not rename a file onto that name")
            except BaseException:
                with contextlib.suppress(Exception):
                    store.rm(temporary)
                raise

    def move(self, entry: Entry, url: str) -> None:
        with _calling("move", entry.url) as (store, old), _calling("move", url) as (_, new):
            if self._atomic_options is None:
                with contextlib.suppress(FileExistsError):
                    store.makedirs(posixpath.dirname(new), exist_ok=True)
                if store.exists(new) and store.exists(old):  # WebHDFS renames onto no file
                    store.rm(new)
                store.mv(old, new)
                return
            store.cp_file(old, new)
            deadline = time.monotonic() + _COPY_SECONDS
            while store.size(new) != entry.size:  # Azure may go on copying after its answer
                if time.monotonic() > deadline:
                    raise StorageError(f"cannot move {entry.url}: its store has not completed the copy")
                time.sleep(0.5)
            store.rm_file(old)

    def sweep(self, folder: str) -> None:
        if self._atomic_options is not None:
            return
        with contextlib.suppress(StorageError, OSError, Unreachable):
            for name in filter(is_unfinished, self._list(folder)):
                with _calling("delete", f"{folder}/{name}") as (store, path):
                    store.rm(path)

    @staticmethod
    def _list(folder: str) -> dict[str, dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), _calling("list", folder) as (store, path):
            found = [item for item in store.ls(path, detail=True) if item["name"].strip("/") != path.strip("/")]
            return {item["name"].rstrip("/").rpartition("/")[2]: item for item in found}
        return {}


@contextlib.contextmanager
def _calling(verb: str, url: str) -> Iterator[tuple[Any, str]]:
    """Yields the driver for `url` and the path within its store, and translates the driver's errors."""
    start, colons, rest = url.partition("::")  # fsspec would take "::" for a chain of URLs
    try:
        # fsspec keeps one driver for each process, or for each thread if the driver is not safe to share.
        store, path = fsspec.core.url_to_fs(start + colons[:1], use_listings_cache=False)
    except Exception as error:
        raise translated(error, "reach", url) from None
    try:
        yield store, path + colons[1:] + rest
    except Error:
        raise
    except Exception as error:
        options = store.storage_options.items()
        secrets = [value for name, value in options if SECRET_NAME.search(name) and isinstance(value, str)]
        failure = translated(error, verb, url, secrets)
        if isinstance(failure, Unreachable) and not store.async_impl:
            store.clear_instance_cache()  # FTP's and SFTP's drivers never replace their one connection
        raise failure from None


def _upload(store: Any, path: str, content: Content, **options: object) -> None:
    if content.path is None:
        store.pipe_file(path, content.read_at(0, content.size), **options)
    else:
        store.put_file(content.path, path, **options)


def _entry(url: str, item: dict[str, Any]) -> Entry:
    key = next((key for key in (*_TAGS, *_TIMES) if item.get(key)), None)
    # Azure puts quotes around an ETag, except in a listing.
    return Entry(url, item["size"], "" if key is None else f"{key} " + str(item[key]).strip('"'))


def _is_same(entry: Entry, now: Entry | None) -> bool:
    """Times are not compared, because some drivers give them in one form in a listing and in another for one file."""
    if now is None or now.size != entry.size:
        return False
    kind = entry.version.partition(" ")[0]
    return now.version == entry.version or kind not in _TAGS or kind != now.version.partition(" ")[0]
