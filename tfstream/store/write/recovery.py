"""Brings a stream's folder to its last commit, after any crash or failed write.

Only the newest shard is read. If the journal's last entry is missing or torn, it is restored from its copy in the
shard's trailer. Only bytes that were never acknowledged are cut off. Any other fault is reported as damage, and then
nothing is changed.
"""

from __future__ import annotations

import errno
import logging
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tfstream.errors import CorruptionError
from tfstream.limits import MIB
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format import shard_files, trailer
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import JOURNAL, OPEN, SEALED, TEMPORARY, StreamFolder, parse_file_name
from tfstream.store.format.record_map import RecordMap
from tfstream.store.format.trailer import Trailer
from tfstream.store.fs import named_readers
from tfstream.store.fs.disk import Disk
from tfstream.store.write import replacement
from tfstream.store.write.housekeeping import retention
from tfstream.text import logger
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.io import salvage

log = logger("tfstream.store")


@dataclass(frozen=True)
class _Newest:
    """The newest journal, as it was found."""

    journal: Journal
    good: memoryview  # its bytes up to the end of its last good entry
    rest: memoryview  # the bytes after those: a torn entry, or nothing
    pending: Trailer | None  # the next commit, if the shard has all of it


def recover(folder: StreamFolder, disk: Disk) -> Journal | None:
    """The newest journal, made durable; None if the stream was never created. The caller holds the lock."""
    replacement.move_in(folder, folder.replacing, disk)
    cure = f"Run: tfstream repair {shlex.quote(str(folder.path))}"
    try:
        newest = _examine(folder)
    except (CorruptionError, FileNotFoundError) as error:
        raise CorruptionError(f"{error}. {cure}") from None
    except OSError as error:
        if not salvage.is_unreadable(error) or (path := _with_bad_sector(folder, disk)) is None:
            raise
        raise CorruptionError(f"{path} has a sector that cannot be read. {cure}") from None
    for name in os.listdir(folder.path):
        if name.endswith(TEMPORARY) and parse_file_name(name.removesuffix(TEMPORARY)):
            disk.unlink(folder.path / name)
    named_readers.sweep(folder, disk)
    if newest is not None:
        _settle_journal(folder, newest, disk)
        _settle_shard(folder, newest.journal, disk)
    # A process that was killed may have renamed or created files without syncing their folder.
    disk.sync_folder(folder.path)
    retention.resume(folder, disk)
    return None if newest is None else newest.journal


def _with_bad_sector(folder: StreamFolder, disk: Disk) -> Path | None:
    """The newest shard's file that has one. Raises if the disk fails as a whole, which producers can wait out."""
    first = max(folder.scan()[JOURNAL], default=0)
    probe = folder.file(first, JOURNAL + TEMPORARY)
    disk.replace(probe, [b"\0"], folder.file(first, OPEN + TEMPORARY))
    disk.unlink(probe)
    paths = (path for suffix in (JOURNAL, OPEN, SEALED) if (path := folder.file(first, suffix)).exists())
    return next((path for path in paths if any(bad for _, bad in salvage.pieces(path))), None)


def _examine(folder: StreamFolder) -> _Newest | None:
    if any(folder.staged.glob("*")):  # completing the repair later would overwrite new samples
        raise CorruptionError(f"a repair of {folder.path} was interrupted")
    files = folder.scan()
    first = max(files[JOURNAL], default=-1)
    beyond = [other for other in files[OPEN] + files[SEALED] if other > first]
    if beyond:
        raise CorruptionError(f"{folder.file(min(beyond), JOURNAL)} is missing")
    if first < 0:
        return None
    journal, data = shard_files.replay_journal(folder, first)
    rest = data[journal.size :]
    pending = trailer.check_end(folder, journal, rest)
    if first in files[SEALED] and not journal.complete:
        raise journal.damage("its shard is sealed, but its summary is missing")
    shard_files.check_records(folder, journal.map)
    if pending is not None:
        try:
            shard_files.check_records(folder, _map_with(journal, pending), journal.map.end)
        except CorruptionError:
            if rest:  # an entry is begun only when its records are durable
                raise
            pending = None
    return _Newest(journal, data[: journal.size], rest, pending)


def _map_with(journal: Journal, pending: Trailer) -> RecordMap:
    shard_map = RecordMap(journal.map.first)
    if journal.map.end > journal.map.first:
        shard_map.extend(*journal.map.runs())
    shard_map.extend(pending.commit.runs.sizes[:], pending.commit.runs.repeats[:])
    return shard_map


def _settle_journal(folder: StreamFolder, newest: _Newest, disk: Disk) -> None:
    """Rewrites the journal even if it looks right: after an earlier recovery it may be only in the page cache."""
    journal = newest.journal
    pending = newest.pending
    parts: list[bytes | memoryview] = [newest.good]
    if pending is not None and (newest.rest or _rewrite_shard(folder, journal, disk)):
        level = logging.WARNING if newest.rest else logging.INFO
        log.log(level, "%s: restoring its last entry, for offset %d on, from the shard", journal.name, journal.map.end)
        parts.append(framing.frame(pending.payload))
        journal.apply(pb.Entry.FromString(pending.payload), len(parts[-1]))
    elif newest.rest:
        log.warning("%s: cutting a torn entry of %d bytes", journal.name, len(newest.rest))
        if not journal.complete and trailer.has_uncovered_record(folder, journal):
            _keep_aside(folder, journal, disk)
    if newest.rest or journal.map.end > journal.map.first:
        # After a failed sync the page cache can hold an entry that the disk lacks. Writing it again in place is not
        # enough: on ext4 that block, with every later entry in it, can still be gone after a power cut.
        disk.replace(folder.file(journal.map.first, JOURNAL), parts)


def _rewrite_shard(folder: StreamFolder, journal: Journal, disk: Disk) -> bool:
    """Copies the shard, because the sync of its last records may have failed. False if there is no room."""
    path = folder.file(journal.map.first, OPEN)
    if disk.free(folder.path) < path.stat().st_size + journal.size + MIB:
        return False
    try:
        disk.replace(path, _content(path, 0))
    except OSError as error:
        if error.errno != errno.EDQUOT:
            raise
        return False
    return True


def _keep_aside(folder: StreamFolder, journal: Journal, disk: Disk) -> None:
    """Saves the records of a torn entry that has no trailer. A mere crash leaves a trailer, so they may matter."""
    kept = folder.damaged / f"{journal.map.end:020d}-cut-{os.urandom(2).hex()}{SEALED}"
    try:
        disk.make_folder(folder.damaged)
        disk.replace(kept, _content(folder.file(journal.map.first, OPEN), journal.map.size))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        log.warning("%s: the disk has no room to keep that entry's records", journal.name)
    else:
        log.warning("%s: that entry's records are kept in %s", journal.name, kept)


def _settle_shard(folder: StreamFolder, journal: Journal, disk: Disk) -> None:
    path = folder.file(journal.map.first, OPEN)
    if not journal.map.size:
        disk.unlink(path)
    elif path.exists():
        if trailer.has_uncovered_record(folder, journal):
            log.info("%s: cutting %d bytes that were never committed", path, path.stat().st_size - journal.map.size)
        fd = disk.open(path)
        try:
            disk.truncate(fd, journal.map.size)
            disk.sync(fd)
        finally:
            disk.close(fd)


def _content(path: Path, start: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(start)
        yield from iter(lambda: file.read(4 * MIB), b"")
