"""The names of everything under a root. No name that passes these checks can lead out of the root."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path

from tfstream.errors import BadArgument, StorageError

JOURNAL = ".journal"
OPEN = ".open"
SEALED = ".tfrecord"
INDEX = ".tfindex"
COLUMNS = ".columns.index"
"""Every tfstream passes over a name that ends in .index when it reads a folder or a glob as TFRecord files."""
EXPIRED = ".expired"
TEMPORARY = ".tmp"
ANNOTATIONS = ".annotations"
"""The folder of a stream's annotations, inside the stream's. The dot keeps it out of globs and lists of streams."""

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_FILE = re.compile(r"([0-9]{20})(\.columns\.index|\.[a-z]+)")
NO_DESCRIPTOR = (errno.EMFILE, errno.ENFILE)


class DiskError(StorageError):
    """A system call has failed, as on a full or failing disk."""


class OutOfDescriptors(DiskError):
    """The process has too many open files. The same call can succeed later."""


def storage_error(what: str, error: OSError) -> StorageError:
    kind = OutOfDescriptors if error.errno in NO_DESCRIPTOR else DiskError
    return kind(f"{what}: {error.strerror}")


def is_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def check_name(name: object, what: str = "stream") -> str:
    if not isinstance(name, str) or not is_name(name):
        raise BadArgument(
            f"{name!r:.150} is not a valid {what} name. "
            "Use 1 to 128 ASCII letters, digits, '_', '-' and '.', and start with neither '.' nor '-'"
        )
    return name


def annotations_of(stream: str) -> str:
    """The name under which a stream's annotations are read, as a stream of their own. It is also their path."""
    return f"{stream}/{ANNOTATIONS}"


def owner_of(name: str) -> str:
    """The stream whose annotations have this name. Any other name is returned as it is."""
    return name.removesuffix(f"/{ANNOTATIONS}")


def check_log_name(name: str) -> str:
    """As `check_name`, but the name of a stream's annotations passes too."""
    check_name(owner_of(name) if isinstance(name, str) else name)
    return name


def file_name(first: int, suffix: str) -> str:
    return f"{first:020d}{suffix}"


def parse_file_name(name: str) -> tuple[int, str] | None:
    """The first offset and the suffix, if this is the name of a shard's file."""
    match = _FILE.fullmatch(name)
    return (int(match[1]), match[2]) if match else None


def root_lock(root: Path) -> Path:
    """The file that a daemon locks. No stream can have its name."""
    return root / ".lock"


def stream_names(root: Path) -> list[str]:
    """The streams under `root`, sorted."""
    try:
        names = sorted(entry.name for entry in os.scandir(root) if is_name(entry.name) and entry.is_dir())
    except OSError as error:
        raise storage_error(f"cannot list the root {root}", error) from None
    return [name for name in names if StreamFolder(root, name).exists()]


class StreamFolder:
    """The folder of one stream, or of its annotations."""

    def __init__(self, root: Path, name: str) -> None:
        self.root = root
        self._place(check_log_name(name), root / name)

    @classmethod
    def at(cls, path: Path) -> StreamFolder:
        """The stream in this folder, which may be a copy under a name that no stream can have."""
        folder = cls(path.parent, "unnamed")
        folder._place(path.name, path)
        return folder

    def _place(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.lock = path / "lock"
        self.readers = path / "readers"
        self.damaged = path / "damaged"
        self.staged = self.damaged / "staged"
        """The files that a repair is moving in. While there are any, nothing else may write the stream."""
        self.ready = path / ".repair" / "ready"
        """A repaired shard, for the stream's writer to take."""
        self.replacing = self.damaged / "replacing"
        """The files that the writer has taken from `ready`, and is moving in. Recovery completes that."""

    def file(self, first: int, suffix: str) -> Path:
        return self.path / file_name(first, suffix)

    def file_path(self, first: int, suffix: str) -> str:
        """As `file`, for the paths of every read, which building a `Path` would slow down."""
        return f"{self.path}/{file_name(first, suffix)}"

    def exists(self) -> bool:
        try:
            with os.scandir(self.path) as entries:
                return any(entry.name.endswith(JOURNAL) and parse_file_name(entry.name) for entry in entries)
        except OSError as error:
            if error.errno in NO_DESCRIPTOR:
                raise storage_error(f"cannot list {self.path}", error) from None
            return False

    def scan(self) -> dict[str, list[int]]:
        """For each suffix, the first offsets of the files that have it, sorted."""
        found: dict[str, list[int]] = {JOURNAL: [], OPEN: [], SEALED: [], INDEX: [], COLUMNS: [], EXPIRED: []}
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return found
        for name in sorted(names):
            if (parsed := parse_file_name(name)) and parsed[1] in found:
                found[parsed[1]].append(parsed[0])
        return found
