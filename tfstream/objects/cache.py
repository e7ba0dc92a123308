"""Chunks of objects on a disk, shared by all processes of a user on one host, within one bound in bytes.

A chunk is named by its object's version, so it is never stale. Each host has a folder of its own, since hosts can share
a home folder. A host counts as a new one after each boot: chunks are not synced, so a power cut may have torn them.

The cache never fails a read. A chunk that cannot be read is fetched again, and one that cannot be written is not kept.
Chunks are read and never mapped, because a mapped file that another NFS client deletes kills its reader with SIGBUS.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import math
import os
import re
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tfstream.atomic import PendingFile
from tfstream.errors import RefusedError
from tfstream.limits import GIB, KIB, MIB
from tfstream.text import logger

log = logger()

CHUNK_BYTES = 4 * MIB
DEFAULT_GIB = 10
_SPARE_BYTES = 2 * GIB  # left free on the disk, so that the cache never causes backpressure in a daemon
_BLOCK = 4096
_DIGEST = re.compile(r"[0-9a-f]{32}")  # the name of a chunk, or of a host's folder
_OWN_FILE = re.compile(r"[0-9a-f]{32}|([0-9a-f]{2}|usage)\.lock|pending")
_LOCK_SECONDS = 60.0  # the longest wait for a lock, whose holder may have been suspended
_PAUSE_SECONDS = 60.0  # for which a process does without a cache that it could not write
_TIDY_SECONDS = 60.0
_IDLE_SECONDS = 3600.0  # after which another host's folder is deleted

Run = tuple[int, int, int]
"""A position in an object or a chunk, a length, and a position in the buffer to be filled."""


class Cache:
    def __init__(self, folder: Path, limit: int) -> None:
        """`folder` is this host's. Those of other hosts lie beside it."""
        self.folder = folder
        self._limit = limit if limit >= CHUNK_BYTES else 0
        self._prefix = f"{folder}/"
        self._paused_at: float | None = None
        self._tidied_at = -math.inf

    @property
    def limit(self) -> int:
        """The bound in bytes, or 0 while the cache is not to be used."""
        paused = self._paused_at is not None and time.monotonic() - self._paused_at < _PAUSE_SECONDS
        return 0 if paused else self._limit

    @staticmethod
    def name(*parts: object) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def has(self, name: str) -> bool:
        return os.access(self._prefix + name, os.F_OK)

    def copy(self, name: str, size: int, pieces: Sequence[Run], target: memoryview) -> bool:
        """Copies pieces of a chunk of `size` bytes into `target`. False if the chunk is not here, or cannot be read."""
        try:
            fd = os.open(self._prefix + name, os.O_RDONLY)
            try:
                status = os.fstat(fd)
                if status.st_size != size:
                    return False
                if time.time() - status.st_mtime > 1:
                    with contextlib.suppress(OSError):
                        os.utime(fd)
                    self._tidy()
                return _copy_from_file(fd, size, pieces, target)
            finally:
                os.close(fd)
        except OSError:
            return False

    def fetch(self, name: str, size: int, download: Callable[[], bytes]) -> bytes | bytearray:
        """Returns a chunk, and caches it. If several processes want it at the same time, only one downloads it."""
        with self._locked(name[:2]):
            if self.has(name) and self.copy(name, size, [(0, size, 0)], memoryview(found := bytearray(size))):
                return found
            data = download()
            self._tidy()
            try:
                self._add(name, data)
            except OSError as error:
                self._failed(error)
        return data

    def _add(self, name: str, data: bytes) -> None:
        """Stores a chunk. The lock file "usage" also holds the count of bytes in the cache."""
        cost = _rounded(len(data))
        with self._locked("usage") as fd:
            if fd is None:
                return
            counted = os.pread(fd, 8, 0)
            used = int.from_bytes(counted, "little")
            bound = min(self._limit, used + shutil.disk_usage(self.folder).free - _SPARE_BYTES)
            if not counted or used + cost > bound:
                used = self._evict(bound * 9 // 10 - cost)
            if used + cost > bound:
                _record_usage(fd, used)
                self._pause(f"its disk has less than {_SPARE_BYTES // GIB} GiB free")
                return
            _record_usage(fd, used + cost)  # first, so that a kill cannot leave the count too low
            temporary = self.folder / "pending"
            try:
                temporary.unlink(missing_ok=True)  # left by a killed process
                with PendingFile(self.folder / name, temporary=temporary) as file:
                    file.write(data)
                    file.publish()
            except OSError as error:
                if error.errno in (errno.EDQUOT, errno.ENOSPC):  # a full quota would stop the user's other programs
                    _record_usage(fd, self._evict(used // 2))
                raise

    def _evict(self, target: int) -> int:
        """Deletes the least recently used chunks, down to `target` bytes. Returns the bytes that are left."""
        chunks = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if _DIGEST.fullmatch(entry.name):
                        chunks.append((entry.stat().st_mtime_ns, _rounded(entry.stat().st_size), entry.name))
        used = sum(size for _, size, _ in chunks)
        for _, size, name in sorted(chunks):
            if used <= target:
                break
            (self.folder / name).unlink(missing_ok=True)
            used -= size
        return used

    def _tidy(self) -> None:
        """Marks this host's folder as in use, and deletes what hosts that are idle, gone or rebooted have left."""
        if time.monotonic() - self._tidied_at < _TIDY_SECONDS:
            return
        self._tidied_at = time.monotonic()
        with contextlib.suppress(OSError):
            os.utime(self.folder)
            now = self.folder.stat().st_mtime  # by the file server's clock, as the others' times are
            for other in self.folder.parent.iterdir():
                with contextlib.suppress(OSError):
                    if _OWN_FILE.fullmatch(other.name) and now - other.lstat().st_mtime > _IDLE_SECONDS:
                        _remove(other)

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[int | None]:
        """Takes a file lock, and yields its descriptor. Yields None if that fails or takes too long."""
        fd = None
        held = False
        try:
            try:
                self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.folder.mkdir(exist_ok=True)
                fd = os.open(self.folder / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o666)
                held = _lock(fd)
            except OSError as error:
                self._failed(error)
            yield fd if held else None
        finally:
            if fd is not None:
                with contextlib.suppress(OSError):
                    fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough if a forked child has the descriptor too
                with contextlib.suppress(OSError):
                    os.close(fd)

    def _failed(self, error: OSError) -> None:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # someone has just removed the folder, which is allowed
            with contextlib.suppress(OSError):
                self.folder.mkdir(exist_ok=True)
                return
        self._pause(error.strerror)

    def _pause(self, why: str | None) -> None:
        warned = self._paused_at is not None
        self._paused_at = time.monotonic()
        if not warned:
            log.warning("tfstream: reading without the cache %s: %s. Set TFSTREAM_CACHE_DIR", self.folder, why)


def host_cache() -> Cache:
    """The cache that the environment describes."""
    variable = os.environ.get
    usual = variable("CACHE_DIRECTORY", "").partition(":")[0] or f"{variable('XDG_CACHE_HOME') or '~/.cache'}/tfstream"
    return _cache(variable("TFSTREAM_CACHE_DIR") or usual, variable("TFSTREAM_CACHE_GIB") or str(DEFAULT_GIB))


def copy_pieces(data: bytes | bytearray, start: int, pieces: Sequence[Run], target: memoryview) -> None:
    """Copies pieces into `target` from `data`, which begins at the position `start`."""
    source = memoryview(data)
    for position, size, place in pieces:
        target[place : place + size] = source[position - start : position - start + size]


@functools.cache
def _cache(folder: str, size: str) -> Cache:
    try:
        gib = float(size)
    except ValueError:
        gib = math.nan
    if not 0 <= gib < 1e9:
        raise RefusedError(f"TFSTREAM_CACHE_GIB is {size!r:.40}. Give a plain number of GiB, or 0 for no cache")
    return Cache(Path(os.path.abspath(os.path.expanduser(folder)), "chunks", Cache.name(_host())), int(gib * GIB))


def _host() -> str:
    """The boot's id, which the containers of a host share, unlike its name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return socket.gethostname()


def _copy_from_file(fd: int, size: int, pieces: Sequence[Run], target: memoryview) -> bool:
    """Reads a few pieces one by one. For many, one read of the whole chunk is faster."""
    if len(pieces) * 8 * KIB <= size:
        for position, length, place in pieces:
            if os.preadv(fd, [target[place : place + length]], position) != length:
                return False
        return True
    data = os.pread(fd, size, 0)
    if len(data) == size:
        copy_pieces(data, 0, pieces, target)
    return len(data) == size


def _remove(path: Path) -> None:
    """Deletes only files that are named like the cache's own, in case the user keeps other things in the folder."""
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    for inner in path.iterdir():
        if _OWN_FILE.fullmatch(inner.name):
            inner.unlink(missing_ok=True)
    path.rmdir()


def _record_usage(fd: int, used: int) -> None:
    os.pwrite(fd, used.to_bytes(8, "little"), 0)


def _lock(fd: int) -> bool:
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _LOCK_SECONDS:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(min(0.001 + waited / 10, 0.1))
        else:
            return True
    return False


def _rounded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
