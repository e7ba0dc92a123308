"""Checks every CRC, index and journal. It changes nothing and takes no lock, so it is safe on a live root."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tfstream.errors import CorruptionError, Error, SchemaError
from tfstream.limits import MIB
from tfstream.objects.backend import is_url
from tfstream.store.format import trailer
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import (
    EXPIRED,
    INDEX,
    JOURNAL,
    OPEN,
    SEALED,
    StreamFolder,
    file_name,
    is_name,
    parse_file_name,
)
from tfstream.store.format.record_map import RecordMap
from tfstream.store.write.sealing import index_of
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.index import read_index
from tfstream.tfrecord.io import scan
from tfstream.tfrecord.io.storage import NotFound, storage_of

Progress = Callable[[int], object]
_PROBLEMS = 100  # of one shard; a disk that is worse than this needs no list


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
        if self.start is not None and self.stop is not None:
            where += (
                f", offset {self.start}" if self.stop == self.start + 1 else f", offsets {self.start} to {self.stop}"
            )
        return f"{self.file}{where}: {self.what}"


@dataclass
class Report:
    """`gaps` are the offsets that an earlier repair gave up. They are no damage.

    `cut` names the files in which recovery has kept the records of a torn entry.
    """

    path: str
    records: int
    problems: list[Problem]
    gaps: list[tuple[int, int]]
    cut: list[str] = field(default_factory=list)


def subjects(path: str) -> tuple[list[str], list[str]]:
    """The stream folders, or else the files, that a root, a stream's folder, a file or a glob stands for."""
    if _shards(path):
        return [path], []
    streams = [folder for folder in _subfolders(path) if _shards(folder)]
    is_root = streams or storage_of(path).exists(os.path.join(path, ".lock"))
    return (streams, []) if is_root else ([], paths.files_of(path))


def size_of(streams: Iterable[str], files: Iterable[str]) -> int:
    """The bytes that a check will go through, roughly."""
    shards = [_path(s, first, suffix) for s in streams for first in _shards(s) for suffix in (SEALED, OPEN)]
    return sum(storage_of(path).size(path) or 0 for path in (*shards, *files))


def verify_file(path: str, progress: Progress = lambda size: None) -> Report:
    """Any TFRecord file, and its index if it has one."""
    report, edges = Report(path, 0, [], []), None
    if (index := paths.index_beside(path)) is not None:
        try:
            edges = read_index(index)
        except CorruptionError as error:
            report.problems.append(Problem(index, _without(index, error)))
    try:
        for records in scan.checked_blocks(path):
            stated = None if edges is None else np.diff(edges[report.records : report.records + len(records) + 1])
            if stated is not None and not np.array_equal(stated, records.sizes):
                edges = np.empty(0, np.int64)
            report.records += len(records)
            progress(len(records.data))
    except scan.DamagedFile as error:
        what = str(error).split(": ", 2 + path.count(": "))[-1]
        report.problems.append(Problem(path, what, error.position, error.record, error.record + 1))
    else:
        if edges is not None and len(edges) != report.records + 1:
            report.problems.append(Problem(str(index), f"it is not the index of {path}"))
    return report


def verify_stream(folder: str, progress: Progress = lambda size: None) -> Report:
    report = Report(folder, 0, [], [])
    for checked in verify_shards(folder, progress):
        report.records += checked.records
        report.problems += checked.problems
        report.gaps += checked.gaps
    if not is_url(folder):
        report.cut = sorted(map(str, StreamFolder.at(Path(folder)).damaged.glob(f"*-cut-*{SEALED}")))
    return report


def verify_shards(
    folder: str, progress: Progress = lambda size: None, only: Container[int] | None = None
) -> Iterator[Report]:
    """One report for each shard, or `only` for those with these first offsets, with the path of its journal."""
    firsts, before = _shards(folder), None
    for first, following in itertools.zip_longest(firsts, firsts[1:]):
        if only is not None and first not in only:
            continue
        report = Report(_path(folder, first, JOURNAL), 0, [], [])
        try:
            journal = _load(report.path, first, following)
            if before is not None and journal.header.identity != before.header.identity:
                raise journal.damage("it belongs to another stream", 0)
            before = journal
            report.records, report.gaps = journal.map.end - first - journal.map.lost, journal.map.gaps()
            report.problems = list(itertools.islice(_shard_problems(folder, journal, progress), _PROBLEMS))
        except NotFound:
            report.problems = [Problem(report.path, "it is missing", None, first, following)]
        except (CorruptionError, SchemaError) as error:
            byte, _, what = _without(report.path, error).partition(": ")
            place = int(byte.removeprefix("byte ")) if byte.startswith("byte ") else None
            report.problems = [
                Problem(report.path, byte if place is None and not what else what, place, first, following)
            ]
        else:
            # A listing may miss a file that is created or renamed meanwhile, so a hole is looked at again.
            end = journal.map.end
            if following is not None and end < following and end not in _shards(folder):
                yield report
                report = Report(_path(folder, end, JOURNAL), 0, [], [])
                report.problems = [Problem(report.path, "it is missing, with its shard", None, end, following)]
        if not report.problems or first >= min(_shards(folder), default=0):  # else retention has just deleted it
            yield report


def _load(path: str, first: int, following: int | None) -> Journal:
    data = _read(path)
    journal = Journal(path, data)
    if journal.header.first != first:
        raise journal.damage(f"it is the journal of offset {journal.header.first}", 0)
    for _ in journal.feed(memoryview(data)[journal.size :]):
        pass
    try:
        _check_end(path, journal, memoryview(data)[journal.size :])
    except CorruptionError:
        if _read(path) == data:  # or else a writer is at work on its end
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
    trailer.check_end(folder, journal, rest)
    if trailer.stand_in(folder, journal, rest) is not None:
        raise journal.damage("its last entry is damaged. A repair, or the next writer, restores it from the shard")


def _shard_problems(folder: str, journal: Journal, progress: Progress) -> Iterator[Problem]:
    shard_map, storage = journal.map, storage_of(folder)
    if not shard_map.size:
        return
    for suffix in (SEALED, OPEN, SEALED):
        path = _path(folder, shard_map.first, suffix)
        try:
            file = storage.stream(path)
        except NotFound:
            continue
        with file:
            yield from _record_problems(path, file, shard_map, progress)
            if journal.complete and file.read(1):
                yield Problem(path, "it goes on past its last record", shard_map.size)
        if suffix == SEALED and journal.complete:
            index = _path(folder, shard_map.first, INDEX)
            if not storage.exists(index):
                yield Problem(index, "it is missing")
            elif _read(index) != b"".join(index_of(shard_map)):
                yield Problem(index, "it does not match the journal")
        return
    yield Problem(path, "it is missing", None, shard_map.first, shard_map.end)


def _record_problems(path: str, file: BinaryIO, shard_map: RecordMap, progress: Progress) -> Iterator[Problem]:
    for offset, position, sizes in shard_map.blocks(2 * MIB):
        try:
            data = np.frombuffer(file.read(int(sizes.sum())), np.uint8)
        except (OSError, Error) as error:
            yield Problem(path, f"it cannot be read: {error}", position, offset, shard_map.end)
            return
        progress(len(data))
        ends = np.cumsum(sizes)
        whole, done = int(ends.searchsorted(len(data), "right")), 0
        while done < whole:
            try:
                framing.check(Records(data, sizes).slice(0, whole).slice(done, whole))
                break
            except BadRecord as error:
                done += error.index + 1
                byte = position + int(ends[done - 1] - sizes[done - 1])
                yield Problem(path, f"a record is damaged: {error}", byte, offset + done - 1, offset + done)
        if whole < len(sizes):
            what = f"it is cut short of the {shard_map.size} bytes that were committed"
            yield Problem(path, what, position + len(data), offset + whole, shard_map.end)
            return


def _shards(folder: str) -> list[int]:
    """The first offsets of the shards that have any file, except those that are being deleted."""
    files = [parsed for name in storage_of(folder).names(folder) or () if (parsed := parse_file_name(name))]
    expired = {first for first, suffix in files if suffix == EXPIRED}
    if is_url(folder):  # past an archive's last journal lies only an upload that is under way
        last = max((first for first, suffix in files if suffix == JOURNAL), default=-1)
        files = [file for file in files if file[0] <= last]
    return sorted({first for first, suffix in files if suffix in (JOURNAL, OPEN, SEALED)} - expired)


def _subfolders(root: str) -> list[str]:
    return [os.path.join(root, name) for name in storage_of(root).folders(root) if is_name(name)]


def _path(folder: str, first: int, suffix: str) -> str:
    return os.path.join(folder, file_name(first, suffix))


def _read(path: str) -> bytes:
    with storage_of(path).stream(path) as file:
        return file.read()


def _without(path: str, error: Error) -> str:
    return str(error).removeprefix(path).lstrip(",: ")
