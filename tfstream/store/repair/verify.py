"""Checks every CRC, index and journal. It changes nothing and takes no lock, so it is safe on a live root."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tfstream.errors import Error, StorageError
from tfstream.limits import MIB
from tfstream.objects.backend import is_url
from tfstream.store.format import annotation, trailer
from tfstream.store.format.column_file import BadColumnFile, ColumnFile
from tfstream.store.format.journal import DamagedJournal, Journal, UnreadableSchema, read_summary, replay
from tfstream.store.format.layout import (
    ANNOTATIONS,
    COLUMNS,
    EXPIRED,
    INDEX,
    JOURNAL,
    OPEN,
    SEALED,
    StreamFolder,
    file_name,
    parse_file_name,
)
from tfstream.store.format.record_map import RecordMap
from tfstream.store.policy import holds_weights
from tfstream.store.write.housekeeping.sealing import index_of
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.index import DamagedIndex, read_index
from tfstream.tfrecord.io import salvage, scan
from tfstream.tfrecord.io.storage import NotFound, storage_of

OnProgress = Callable[[int], object]  # is called with the size of each block that was checked
_MAX_PROBLEMS = 100  # that are listed for one shard
_FAILED_ONCE = "the disk has reported an I/O error, though each sector can be read by itself"
_CLAIM = "identity"  # a file that only a stream's folder in an archive has, and a copy of that


class _Unreadable(OSError):
    """The file `filename` has a bad sector."""


@dataclass(frozen=True)
class Problem:
    """`start` and `stop` span the offsets that are affected; for a lone file, the numbers of its records."""

    file: str
    what: str
    byte: int | None = None
    start: int | None = None
    stop: int | None = None

    def __str__(self) -> str:
        where = "" if self.byte is None else f", byte {self.byte}"
        if self.start is not None and self.stop == self.start + 1:
            where += f", offset {self.start}"
        elif self.start is not None and self.stop is not None:
            where += f", offsets {self.start} to {self.stop}"
        return f"{self.file}{where}: {self.what}"


@dataclass
class Report:
    """The result of a check. Only `problems` are damage.

    `gaps` are the offsets that an earlier repair gave up. `cut` names the files in which recovery has kept the records
    of a torn journal entry.
    """

    path: str
    records: int = 0
    problems: list[Problem] = field(default_factory=list)
    gaps: list[tuple[int, int]] = field(default_factory=list)
    cut: list[str] = field(default_factory=list)


def verify_file(path: str, progress: OnProgress = lambda size: None) -> Report:
    """Checks any TFRecord file up to its first damage, and its index if it has one."""
    report = Report(path)
    indexed = None  # the records' sizes, according to the index
    index_matches = True
    if (index := paths.index_beside(path)) is not None:
        try:
            indexed = np.diff(read_index(index))
        except DamagedIndex as error:
            report.problems.append(Problem(index, error.reason))
    try:
        for records in scan.checked_blocks(path):
            if indexed is not None:
                index_matches &= np.array_equal(indexed[report.records :][: len(records)], records.sizes)
            report.records += len(records)
            progress(len(records.data))
    except scan.DamagedFile as error:
        report.problems.append(Problem(path, error.reason, error.position, error.record, error.record + 1))
    except StorageError as error:
        if not salvage.is_unreadable(error.__cause__):
            raise
        report.problems += _unreadable(path)
    else:
        if indexed is not None and not (index_matches and len(indexed) == report.records):
            report.problems.append(Problem(str(index), f"it is not the index of {path}"))
    return report


def verify_stream(folder: str, progress: OnProgress = lambda size: None) -> Report:
    report = Report(folder)
    for _, checked in verify_shards(folder, progress):
        report.records += checked.records
        report.problems += checked.problems
        report.gaps += checked.gaps
    if not is_url(folder):
        report.cut = sorted(map(str, StreamFolder.at(Path(folder)).damaged.glob(f"*-cut-*{SEALED}")))
    return report


def verify_shards(
    folder: str, progress: OnProgress = lambda size: None, only: Container[int] | None = None
) -> Iterator[tuple[int, Report]]:
    """The first offset and a report for each shard, or `only` for those with these first offsets."""
    sparse = is_archive_of_weights(folder)
    # There, a shard with no journal is an upload that was given up for a newer version.
    firsts = shard_firsts(folder, (JOURNAL, OPEN)) if sparse else shard_firsts(folder)
    identity = None
    for first, following in itertools.zip_longest(firsts, firsts[1:]):
        if only is not None and first not in only:
            continue
        path = shard_path(folder, first, JOURNAL)
        report = Report(path)
        end = following
        try:
            journal = _checked_journal(path, first, following)
            identity = identity or journal.header.identity
            if journal.header.identity != identity:
                raise journal.damage("it belongs to another stream", 0)
            end = journal.map.end
            report.records = end - first - journal.map.lost
            report.gaps = journal.map.gaps()
            report.problems = list(itertools.islice(_shard_problems(folder, journal, progress), _MAX_PROBLEMS))
        except NotFound:
            report.problems = [Problem(path, "it is missing", None, first, following)]
        except DamagedJournal as error:
            report.problems = [Problem(path, error.what, error.position, first, following)]
        except UnreadableSchema as error:
            report.problems = [Problem(path, error.what, None, first, following)]
        except _Unreadable as error:
            report.problems = [replace(each, start=first, stop=following) for each in _unreadable(error.filename)]
        reports = {first: report}
        # A listing may miss a file that is created or renamed meanwhile, so a hole is confirmed by another listing.
        if not sparse and following is not None and end < following and end not in shard_firsts(folder):
            path = shard_path(folder, end, JOURNAL)
            reports[end] = Report(path, problems=[Problem(path, "it is missing, with its shard", None, end, following)])
        # What looks like damage is none if retention has just deleted the shard.
        if not any(found.problems for found in reports.values()) or first >= min(shard_firsts(folder), default=0):
            yield from reports.items()


def damaged_records(records: Records) -> Iterator[tuple[int, int, BadRecord]]:
    """The number, the position and the error of each record that fails its check."""
    number = position = 0
    step = len(records)  # restarts small after damage, so that much damage does not take quadratic time
    while number < len(records):
        sizes = records.sizes[number : number + step]
        try:
            framing.check(Records(records.data[position : position + sizes.sum()], sizes))
            step *= 2
        except BadRecord as error:
            sizes = sizes[: error.index + 1]
            yield number + error.index, position + int(sizes[:-1].sum()), error
            step = 1
        number += len(sizes)
        position += int(sizes.sum())


def _checked_journal(path: str, first: int, following: int | None) -> Journal:
    """Raises `DamagedJournal`. A bad end counts only if a second read shows that no writer is changing it."""
    data = _read(path)
    journal = replay(path, first, data)
    try:
        _check_end(path, journal, memoryview(data)[journal.size :])
    except DamagedJournal:
        if _read(path) == data:
            raise
    if following is not None and not journal.complete:
        raise journal.damage("its last entries are damaged or missing")
    if following is not None and journal.map.end > following:
        raise journal.damage(f"it goes past offset {following}, where the next shard begins")
    sealed = path.removesuffix(JOURNAL) + SEALED
    if not journal.complete and storage_of(path).exists(sealed) and _read(path) == data:
        raise journal.damage("its shard is sealed, but its last entries are damaged or missing")
    return journal


def _check_end(path: str, journal: Journal, rest: memoryview) -> None:
    if is_url(path):
        journal.check_tail(rest)
        return
    folder = StreamFolder.at(Path(path).parent)
    with _reading(folder.file_path(journal.map.first, OPEN)):
        trailer.check_end(folder, journal, rest)
        stand_in = trailer.stand_in(folder, journal, rest)
    if stand_in is not None:
        raise journal.damage("its last entry is damaged. A repair, or the next writer, restores it from the shard")


def _shard_problems(folder: str, journal: Journal, progress: OnProgress) -> Iterator[Problem]:
    record_map = journal.map
    storage = storage_of(folder)
    if not record_map.size:
        return
    for suffix in (SEALED, OPEN, SEALED):  # it may be sealed between two tries
        path = shard_path(folder, record_map.first, suffix)
        try:
            file = storage.stream(path)
        except NotFound:
            continue
        with file:
            yield from _record_problems(path, file, record_map, progress)
            if journal.complete and _goes_on(path, file, record_map.size):
                yield Problem(path, "it goes on past its last record", record_map.size)
        if suffix == SEALED and journal.complete:
            yield from _index_problems(shard_path(folder, record_map.first, INDEX), record_map)
            yield from _column_problems(shard_path(folder, record_map.first, COLUMNS), journal)
        return
    yield Problem(path, "it is missing", None, record_map.first, record_map.end)


def _goes_on(path: str, file: BinaryIO, size: int) -> bool:
    """Asks for the size where it can, since the last sector may be one that cannot be read."""
    return bool(file.read(1)) if is_url(path) else os.fstat(file.fileno()).st_size > size


def _index_problems(path: str, record_map: RecordMap) -> Iterator[Problem]:
    try:
        if _read(path) != b"".join(index_of(record_map)):
            yield Problem(path, "it does not match the journal")
    except NotFound:
        yield Problem(path, "it is missing")
    except _Unreadable:
        yield from _unreadable(path)


def _column_problems(path: str, journal: Journal) -> Iterator[Problem]:
    """A shard need not have a column file."""
    try:
        data = _read(path)
        entries = _read(journal.name)
        summary = read_summary(journal.name, journal.map.first, lambda at, size: entries[at : at + size], len(entries))
        ColumnFile(lambda at, size: data[at : at + size], summary).check()
    except NotFound:
        return
    except BadColumnFile as error:
        yield Problem(path, str(error))
    except _Unreadable as error:
        yield from _unreadable(error.filename)


def _record_problems(path: str, file: BinaryIO, record_map: RecordMap, progress: OnProgress) -> Iterator[Problem]:
    failed = None  # the position of a read that did
    has_named_any = False
    for offset, position, sizes in record_map.blocks(2 * MIB):
        ends = np.cumsum(sizes)
        size = int(ends[-1])
        named: set[int] = set()  # the records that cannot be read
        try:
            raw = file.read(size)
        except (OSError, Error) as error:
            if is_url(path) or not salvage.is_unreadable(error):
                yield Problem(path, f"it cannot be read: {error}", position, offset, record_map.end)
                return
            raw, sectors = salvage.read_around(path, position, size)
            file.seek(position + len(raw))
            failed = position
            for low, high in sectors:
                start, last = ends.searchsorted([low - position, high - 1 - position], "right").tolist()
                named.update(range(start, last + 1))
                has_named_any = True
                yield Problem(path, _cannot_read(high - low), low, offset + start, offset + last + 1)
        data = np.frombuffer(raw, np.uint8)
        progress(len(data))
        whole = int(ends.searchsorted(len(data), "right"))
        for number, byte, bad in damaged_records(Records(data[: sizes[:whole].sum()], sizes[:whole])):
            if number not in named:
                yield Problem(
                    path, f"a record is damaged: {bad}", position + byte, offset + number, offset + number + 1
                )
        if whole < len(sizes):
            what = f"it is cut short of the {record_map.size} bytes that were committed"
            yield Problem(path, what, position + len(data), offset + whole, record_map.end)
            return
    if failed is not None and not has_named_any:
        yield Problem(path, _FAILED_ONCE, failed)


def _unreadable(path: str) -> list[Problem]:
    """Names the bad sectors of a file whose reading has failed."""
    sectors = itertools.islice((each for _, bad in salvage.pieces(path) for each in bad), _MAX_PROBLEMS)
    return [Problem(path, _cannot_read(high - low), low) for low, high in sectors] or [Problem(path, _FAILED_ONCE)]


def _cannot_read(size: int) -> str:
    return f"{size} bytes cannot be read: the disk reports an I/O error"


def shard_firsts(folder: str, suffixes: Container[str] = (JOURNAL, OPEN, SEALED)) -> list[int]:
    """The first offsets of the shards that have any such file, except those that are being deleted."""
    files = [parsed for name in storage_of(folder).names(folder) or () if (parsed := parse_file_name(name))]
    expired = {first for first, suffix in files if suffix == EXPIRED}
    if is_url(folder):  # past an archive's last journal lies only an upload that is under way
        last = max((first for first, suffix in files if suffix == JOURNAL), default=-1)
        files = [file for file in files if file[0] <= last]
    firsts = {first for first, suffix in files if suffix in suffixes} - expired
    if firsts and holds_annotations(folder):
        firsts.add(0)  # nothing deletes annotations, so their first shard has to be there
    return sorted(firsts)


def holds_annotations(folder: str) -> bool:
    return os.path.basename(folder.rstrip("/")) == ANNOTATIONS


def is_archive_of_weights(folder: str) -> bool:
    """Such an archive gets only some versions, so the holes between its shards are no damage."""
    archived = is_url(folder) or os.path.exists(os.path.join(folder, _CLAIM))
    journal = _newest_journal(folder) if archived else None
    return journal is not None and holds_weights(journal.schema)


def identity_in(folder: str) -> bytes | None:
    """The identity of the stream in this folder."""
    journal = _newest_journal(folder)
    return None if journal is None else journal.header.identity


def _newest_journal(folder: str) -> Journal | None:
    """The newest journal whose schema and header can be read."""
    for first in reversed(shard_firsts(folder)):
        with contextlib.suppress(Error, OSError):
            path = shard_path(folder, first, JOURNAL)
            return Journal(path, _read(path))
    return None


def annotations_identity(folder: str) -> bytes | None:
    """The identity that the annotations in this folder must have. None for any other folder, or if it is not known."""
    identity = identity_in(os.path.dirname(folder.rstrip("/")) or ".") if holds_annotations(folder) else None
    return identity and annotation.identity_for(identity)


def shard_path(folder: str, first: int, suffix: str) -> str:
    return os.path.join(folder, file_name(first, suffix))


def _read(path: str) -> bytes:
    with storage_of(path).stream(path) as file, _reading(path):
        return file.read()


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_url(path) or not salvage.is_unreadable(error):
            raise
        raise _Unreadable(error.errno, error.strerror, path) from None
