"""Which stream has a name in an archive, and how what is in a stream's way is moved aside. Nothing is deleted."""

from __future__ import annotations

import contextlib
import re
from collections import deque
from collections.abc import Iterator, Mapping

from tfstream.errors import StorageError
from tfstream.objects.backend import Entry
from tfstream.objects.bucket import Bucket, Bytes
from tfstream.objects.workers import DOWNLOADS
from tfstream.store.archive.listing import ArchiveListing, files_in
from tfstream.store.format.layout import ANNOTATIONS, JOURNAL
from tfstream.store.fs.archive_notes import version_of

_CLAIM = "identity"
_ABANDONED = ".abandoned"
_SET_ASIDE = re.compile(r".+\.removed-[0-9a-f]{8}")
_MOVES_AT_ONCE = 8


def claim(objects: Bucket, name: str, identity: bytes) -> None:
    """Of two hosts that begin at once with one name, this lets only one in. The other gets `FileExistsError`."""
    objects.create(f"{objects.url}/{name}/{_CLAIM}", Bytes(f"{identity.hex()}\n".encode()))


def holder(objects: Bucket, name: str) -> bytes | None:
    """The identity of the stream that has this name. A lifecycle rule may have deleted its claim, or its shards."""
    if (entry := objects.head(f"{objects.url}/{name}/{_CLAIM}")) is not None:
        with contextlib.suppress(ValueError, FileNotFoundError):
            return bytes.fromhex(objects.read(entry, 0, 64).decode())
    state = ArchiveListing(objects, name).refresh()
    return None if state is None else state.identity


def aside_name(name: str, identity: bytes) -> str:
    return f"{name[:111]}.removed-{identity.hex()[:8]}"


def is_set_aside(name: str) -> bool:
    return _SET_ASIDE.fullmatch(name) is not None


def try_moving(objects: Bucket, name: str, identity: bytes) -> None:
    """Raises unless `set_aside` has the rights that it needs."""
    url = f"{objects.url}/{name}/.removed"
    objects.replace(url, b"")
    if (entry := objects.head(url)) is not None:
        objects.move(entry, f"{objects.url}/{aside_name(name, identity)}/.removed")


def set_aside(objects: Bucket, name: str, identity: bytes) -> Iterator[int]:
    """Moves a stream to its `aside_name`, a few objects at each step, whose count it yields.

    The claim goes last. So if this is interrupted, the name is still that stream's, and it can be begun again.
    """
    old = f"{objects.url}/{name}"
    new = f"{objects.url}/{aside_name(name, identity)}"

    def move(entry: Entry) -> None:
        objects.move(entry, new + entry.url.removeprefix(old))

    # Only the stream's own folders: another may be a second host's archive.
    folders = [old + tail for log in ("", f"/{ANNOTATIONS}") for tail in (log, f"{log}/readers", f"{log}/{_ABANDONED}")]
    stages: list[list[Entry]] = [[], [], []]
    for entry in (entry for folder in folders for entry in objects.list(folder).entries):
        stages[2 if entry.url == f"{old}/{_CLAIM}" else entry.name.endswith(JOURNAL)].append(entry)
    for stage in stages:
        for start in range(0, len(stage), _MOVES_AT_ONCE):
            batch = stage[start : start + _MOVES_AT_ONCE]
            deque(DOWNLOADS.map(move, batch), maxlen=0)
            yield len(batch)


def abandon(objects: Bucket, name: str, leftovers: Mapping[str, str]) -> set[str]:
    """Moves aside what a restore has found of a lost host's last upload, unless that has gone on since.

    Returns the names of the objects that were copied, but may not be deleted. They are to be overwritten.
    """
    stuck = set()
    files = files_in(objects, f"{objects.url}/{name}")
    for (first, _), entry in files.items():
        if leftovers.get(entry.name) == version_of(entry) and (first, JOURNAL) not in files:
            aside = f"{objects.url}/{name}/{_ABANDONED}/{entry.name}"
            try:
                objects.move(entry, aside)
            except StorageError:
                if objects.head(aside) is None:
                    raise
                stuck.add(entry.name)
    return stuck
