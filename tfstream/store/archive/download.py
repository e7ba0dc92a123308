"""Brings a shard from an archive into a folder, checked and sealed, for a restore or a repair."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tfstream.errors import CorruptionError
from tfstream.limits import MIB
from tfstream.objects.backend import Entry
from tfstream.objects.bucket import Bucket
from tfstream.objects.workers import DOWNLOADS
from tfstream.store.format import journal, shard_files
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import JOURNAL, OPEN, SEALED, StreamFolder, file_name
from tfstream.store.fs.disk import Disk
from tfstream.store.write.housekeeping import sealing

_RANGE_BYTES = 4 * MIB


def whole_journal(url: str, first: int, data: bytes) -> Journal:
    """Raises `CorruptionError` unless the journal is complete, or has no commit, as the last of a finished stream."""
    found = journal.replay(url, first, data)
    if found.size < len(data) or (found.map.end > first and not found.complete):
        raise found.damage("its last entries are damaged or missing")
    return found


def download(
    objects: Bucket, entry: Entry, folder: StreamFolder, first: int, disk: Disk, progress: Callable[[int], object]
) -> None:
    """Writes a shard's records under the name of an open shard. `progress` gets the size of each range."""

    def ranges() -> Iterator[bytes]:
        for data in DOWNLOADS.map(lambda at: objects.read(entry, at, _RANGE_BYTES), range(0, entry.size, _RANGE_BYTES)):
            progress(len(data))
            yield data

    disk.replace(folder.file(first, OPEN), ranges())


def check_and_seal(entry: Entry, folder: StreamFolder, found: Journal, disk: Disk) -> None:
    """The index and the column file are made from the records, so only those and the journal have to be whole."""
    if entry.size != found.map.size:
        raise CorruptionError(f"{entry.url} has {entry.size} bytes, and its journal covers {found.map.size}")
    try:
        shard_files.check_records(folder, found.map)
    except CorruptionError as error:
        raise CorruptionError(str(error).replace(f"shard {found.map.first} of {folder.path}", entry.url)) from None
    sealing.seal(folder, found.map.first, disk)


def fetch_shard(objects: Bucket, name: str, first: int, folder: StreamFolder, disk: Disk) -> Journal | None:
    """All of the above, for one shard. None if the archive does not have it."""
    listed, records = (objects.head(f"{objects.url}/{name}/{file_name(first, each)}") for each in (JOURNAL, SEALED))
    if listed is None or records is None:
        return None
    data = objects.read(listed)
    found = whole_journal(listed.url, first, data)
    disk.replace(folder.file(first, JOURNAL), [data])
    download(objects, records, folder, first, disk, lambda size: None)
    check_and_seal(records, folder, found, disk)
    return found
