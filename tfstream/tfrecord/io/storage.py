"""Where files are read from: a disk or an object store. Everything that lists or reads files calls `storage_of`."""

from __future__ import annotations

import contextlib
import glob
import io
import os
import stat
from typing import Any, BinaryIO

from tfstream.errors import CorruptionError, StorageError
from tfstream.objects.backend import NotFound as NotFound
from tfstream.objects.backend import is_url
from tfstream.tfrecord.io.object_storage import ObjectStorage, RemoteFile


def storage_of(path: str) -> LocalStorage | ObjectStorage:
    return ObjectStorage(path) if is_url(path) else LocalStorage()


class OpenShard(str):
    """The path of a stream's open shard. It reads as a file of the `records` that were committed when it was listed.

    Those records take the first `size` bytes. Every process reads the same ones, even if the shard grows or is sealed.
    """

    size: int
    records: int

    def __new__(cls, path: str, size: int, records: int) -> OpenShard:
        shard = super().__new__(cls, path)
        shard.size = size
        shard.records = records
        return shard

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenShard, (str(self), self.size, self.records)


class LocalFile:
    """A file that is open for random access, from any thread and after a fork."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read_at(self, position: int, size: int) -> bytes:
        """Returns fewer than `size` bytes only at the end of the file."""
        data = os.pread(self._file.fileno(), size, position)
        # One call reads less than 2 GiB.
        return data + self.read_at(position + len(data), size - len(data)) if 0 < len(data) < size else data

    def close(self) -> None:
        self._file.close()

    __del__ = close


Opened = LocalFile | RemoteFile


class _Prefix(io.RawIOBase):
    """The first `size` bytes of a file."""

    def __init__(self, file: io.FileIO, size: int) -> None:
        self._file = file
        self._left = size

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(memoryview(buffer).cast("B")[: self._left]) or 0
        self._left -= count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


def _committed_bytes(shard: OpenShard) -> BinaryIO:
    sealed = shard.removesuffix(".open") + ".tfrecord"
    for name in (shard, sealed):  # in this order, the shard is found even if it is sealed between the two tries
        with contextlib.suppress(FileNotFoundError):
            file = io.FileIO(name)
            if os.fstat(file.fileno()).st_size >= shard.size:
                return io.BufferedReader(_Prefix(file, shard.size))
            file.close()
            raise CorruptionError(f"{name} ends before byte {shard.size}, which its journal covers. Repair the stream")
    raise NotFound(f"{sealed}: this shard is missing. Unless retention has just deleted it, repair the stream")


class LocalStorage:
    """`ObjectStorage` has the same methods."""

    def size(self, path: str) -> int | None:
        """None unless `path` is a regular file."""
        if isinstance(path, OpenShard):
            return path.size
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def names(self, folder: str) -> list[str] | None:
        """The names of the files in `folder`, or None if it is not a folder."""
        if not os.path.isdir(folder):
            return None
        with os.scandir(folder) as entries:
            return [entry.name for entry in entries if entry.is_file() or _is_broken_link(entry.path)]

    def folders(self, folder: str) -> list[str]:
        names = os.listdir(folder) if os.path.isdir(folder) else []
        return sorted(name for name in names if os.path.isdir(os.path.join(folder, name)))

    def glob(self, pattern: str) -> list[str]:
        return [path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path) or _is_broken_link(path)]

    def stream(self, path: str) -> BinaryIO:
        """Opens a file to be read from its start. It may be a pipe, which cannot seek."""
        try:
            return _committed_bytes(path) if isinstance(path, OpenShard) else open(path, "rb")
        except NotFound:
            raise
        except FileNotFoundError:
            what = f"it links to {os.readlink(path)}, which is missing" if os.path.islink(path) else "no such file"
            raise NotFound(f"{path}: {what}") from None
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}") from error

    def open(self, path: str) -> LocalFile:
        return LocalFile(self.stream(path))


def _is_broken_link(path: str) -> bool:
    """A broken link is listed as a file, so that reading fails instead of skipping data in silence."""
    return os.path.islink(path) and not os.path.exists(path)
