"""What a root knows of its archive, for commands that run with no daemon, and for the daemon after them.

    ROOT/.archive/store              where the last daemon archived. It holds no key
    ROOT/.archive/removed/IDENTITY   this stream was removed on purpose, so its name may be used again
    ROOT/.archive/progress-IDENTITY  how far this stream is archived. Annotations have their own
    ROOT/.archive/restoring/STREAM/  a stream that is being downloaded

Retention and uploads never rely on how far a note says that a stream is archived: the daemon asks the archive.
"""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from tfstream.objects.backend import Entry
from tfstream.store.format import annotation
from tfstream.store.format.layout import StreamFolder, root_lock
from tfstream.store.fs.disk import Disk

_FOLDER = ".archive"


@dataclass(frozen=True)
class Store:
    url: str
    endpoint: str | None = None
    region: str | None = None

    def is_sound(self) -> bool:
        return isinstance(self.url, str) and all(isinstance(text, str | None) for text in (self.endpoint, self.region))


@dataclass(frozen=True)
class Progress:
    """The archive at `url` has had every local shard below `end`.

    `leftovers` are the objects of an upload that a lost host had begun, as a restore found them: names and versions.
    """

    url: str
    identity: str
    end: int
    leftovers: dict[str, str] = field(default_factory=dict)
    name: str = field(default="", compare=False)

    def is_sound(self) -> bool:
        is_offset = type(self.end) is int and 0 <= self.end <= 1 << 62
        return is_offset and isinstance(self.leftovers, dict) and bool(re.fullmatch("[0-9a-f]{32}", self.identity))


_Note = TypeVar("_Note", Store, Progress)


def archived_end(folder: StreamFolder, identity: bytes) -> int | None:
    """The offset below which the stream is known to be archived. None if the root has no archive."""
    if (store := store_of(folder.root)) is None:
        return None
    known = progress_of(folder, identity)
    return known.end if known is not None and known.url == store.url else 0


def store_of(root: Path) -> Store | None:
    return _read(root / _FOLDER / "store", Store)


def is_unknown(root: Path) -> bool:
    """Whether the root's last daemon was too old to note its archive, if it had one, or that note is damaged."""
    if (root / _FOLDER / "store").exists():
        return store_of(root) is None
    try:
        last = json.loads(root_lock(root).read_bytes())
    except (OSError, ValueError):
        return False
    return "notes_archive" not in last


def note_store(root: Path, store: Store | None, disk: Disk) -> None:
    """With None, an earlier note stays: that daemon may have been started without its configuration."""
    path = root / _FOLDER / "store"
    if store is not None and store != store_of(root):
        disk.make_folder(path.parent)
        _write(path, store, disk)


def progress_of(folder: StreamFolder, identity: bytes) -> Progress | None:
    return _read(_progress_note(folder.root, identity.hex()), Progress)


def note_progress(folder: StreamFolder, progress: Progress, disk: Disk) -> None:
    path = _progress_note(folder.root, progress.identity)
    if not path.parent.is_dir():
        disk.make_folder(path.parent)
    _write(path, replace(progress, name=folder.name), disk)


def noted_identity(folder: StreamFolder) -> bytes | None:
    """The identity of the stream that was last archived under this name, for one whose journals cannot be read."""
    paths = sorted((folder.root / _FOLDER).glob("progress-*"), key=lambda path: -path.stat().st_mtime_ns)
    notes = (_read(path, Progress) for path in paths)
    return next((bytes.fromhex(note.identity) for note in notes if note and note.name == folder.name), None)


def version_of(entry: Entry) -> str:
    """For `Progress.leftovers`."""
    return f"{entry.size} {entry.version}"


def note_removal(root: Path, identity: bytes, disk: Disk) -> None:
    """Call before a stream is removed. Does nothing in a root that knows of no archive."""
    if (root / _FOLDER).is_dir():
        disk.make_folder(removal_note(root, identity).parent)
        disk.replace(removal_note(root, identity), [])
        for each in (identity, annotation.identity_for(identity)):
            disk.unlink(_progress_note(root, each.hex()))


def removal_note(root: Path, identity: bytes) -> Path:
    return root / _FOLDER / "removed" / identity.hex()


def has_removals(root: Path) -> bool:
    return (root / _FOLDER / "removed").is_dir()


def restoring(root: Path) -> Path:
    return root / _FOLDER / "restoring"


def restore_lock(root: Path) -> Path:
    return restoring(root) / ".lock"


def _progress_note(root: Path, identity: str) -> Path:
    return root / _FOLDER / f"progress-{identity}"


def _read(path: Path, kind: type[_Note]) -> _Note | None:
    """A damaged note is as good as none."""
    try:
        note = kind(**json.loads(path.read_bytes()))
        return note if note.is_sound() else None
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, RecursionError):
        return None


def _write(path: Path, note: Store | Progress, disk: Disk) -> None:
    disk.replace(path, [json.dumps(asdict(note)).encode()])
