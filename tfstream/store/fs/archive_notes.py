"""What a root knows of its archive, for commands that run with no daemon, and for the daemon after them.

    ROOT/.archive/store              where the last daemon archived. It holds no key
    ROOT/.archive/removed-IDENTITY   this stream was removed on purpose, so its name may be used again
    ROOT/.archive/restoring/STREAM/  a stream that is being downloaded
    ROOT/STREAM/.archived            how far the stream is archived. Annotations have their own

Retention and uploads never rely on how far a note says that a stream is archived: the daemon asks the archive.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

from tfstream.store.format.layout import StreamFolder
from tfstream.store.fs.disk import Disk

_FOLDER = ".archive"
_PROGRESS = ".archived"


@dataclass(frozen=True)
class Store:
    url: str
    endpoint: str | None = None
    region: str | None = None


@dataclass(frozen=True)
class Progress:
    """The archive at `url` has had every local shard below `end`.

    `leftovers` are the objects of an upload that a lost host had begun, as a restore found them: names and versions.
    """

    url: str
    identity: str
    end: int
    leftovers: dict[str, str] = field(default_factory=dict)


_Note = TypeVar("_Note", Store, Progress)


def archived_end(folder: StreamFolder, identity: bytes) -> int | None:
    """The offset below which the stream is known to be archived. None if the root has no archive."""
    if (store := store_of(folder.root)) is None:
        return None
    known = progress_of(folder, identity)
    return known.end if known is not None and known.url == store.url else 0


def store_of(root: Path) -> Store | None:
    return _read(root / _FOLDER / "store", Store)


def note_store(root: Path, store: Store | None, disk: Disk) -> None:
    path = root / _FOLDER / "store"
    if store is None:
        if path.exists():
            disk.unlink(path)
    elif store != store_of(root):
        disk.make_folder(path.parent)
        _write(path, store, disk)


def progress_of(folder: StreamFolder, identity: bytes) -> Progress | None:
    known = _read(folder.path / _PROGRESS, Progress)
    return known if known is not None and known.identity == identity.hex() else None


def note_progress(folder: StreamFolder, progress: Progress, disk: Disk) -> None:
    _write(folder.path / _PROGRESS, progress, disk)


def note_removal(root: Path, identity: bytes, disk: Disk) -> None:
    """Call before a stream is removed. Does nothing in a root that has no archive."""
    if store_of(root) is not None:
        disk.replace(removal_note(root, identity), [])


def removal_note(root: Path, identity: bytes) -> Path:
    return root / _FOLDER / f"removed-{identity.hex()}"


def restoring(root: Path) -> Path:
    return root / _FOLDER / "restoring"


def _read(path: Path, kind: type[_Note]) -> _Note | None:
    try:
        return kind(**json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def _write(path: Path, note: Store | Progress, disk: Disk) -> None:
    disk.replace(path, [json.dumps(asdict(note)).encode()])
