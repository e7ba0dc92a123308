"""Mends a damaged stream. Offsets never shift: the lost ones become a gap that readers are told about.

The new files of a shard are staged whole before any is moved in, and the old shard goes first. So a crash in between
leaves a shard that is reported as missing, never one with another's journal, and the next repair completes the move.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfstream.errors import CorruptionError, Error
from tfstream.limits import MIB
from tfstream.schema.batch import Array
from tfstream.schema.rows import Buffer
from tfstream.schema.schema import Schema
from tfstream.store.format import journal, shard_files, trailer
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import INDEX, JOURNAL, OPEN, SEALED, StreamFolder, file_name, parse_file_name
from tfstream.store.format.record_map import RecordMap, as_runs, records_in
from tfstream.store.fs.disk import Disk
from tfstream.store.fs.lock import Lock
from tfstream.store.repair import salvage_plan, verify
from tfstream.store.repair.salvage_plan import Borrowed, JournalRemains, ShardRemains
from tfstream.store.state import STEP, step_keys
from tfstream.store.terms import UNKNOWN
from tfstream.store.write import sealing
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.codec.projection import Decoder
from tfstream.tfrecord.io import salvage


@dataclass(frozen=True)
class RepairPlan:
    """What will be done about one shard. With `rewrite` off, only its index is built again."""

    first: int
    problems: list[verify.Problem]
    rewrite: bool
    kept: int
    lost: list[tuple[int, int]]
    unplaced: int
    borrowed: Borrowed | None = None  # if its own schema is lost


class Repair:
    """Holds the stream's lock from the plan to its execution."""

    def __init__(self, path: Path, disk: Disk | None = None) -> None:
        self._folder, self._disk = StreamFolder(path.parent, path.name), disk or Disk()
        self.originals = self._folder.damaged
        self._lock = Lock(self._folder.lock, f"stream {path}", "Stop it while the stream is repaired")
        self._firsts: list[int] = []

    def close(self) -> None:
        self._lock.release()

    def plan(self, progress: verify.Progress = lambda size: None) -> list[RepairPlan]:
        self._move_in()  # what an interrupted repair had staged was agreed to then
        reports = [(int(Path(r.path).stem), r) for r in verify.verify_shards(str(self._folder.path), progress)]
        self._firsts = [first for first, _ in reports]
        plans = []
        for first, report in reports:
            if any(not problem.file.endswith(INDEX) for problem in report.problems):
                old, found = self._remains(first)
                borrowed = None if old.schema else self._borrow(first, found)
                kept, lost = int(np.count_nonzero(found.sizes)), _map_of(first, found).gaps()
                plans.append(RepairPlan(first, report.problems, True, kept, lost, len(found.unplaced), borrowed))
            elif report.problems:
                plans.append(RepairPlan(first, report.problems, False, report.records, [], 0))
        return plans

    def carry_out(self, plan: RepairPlan) -> None:
        folder, disk = self._folder, self._disk
        keep = (
            self.originals / f"{plan.first:020d}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(2).hex()}"
        )
        disk.make_folder(keep)
        for suffix in (JOURNAL, OPEN, SEALED, INDEX) if plan.rewrite else (INDEX,):
            if (path := folder.file(plan.first, suffix)).exists():
                keep_original(path, keep / path.name, disk)
        if not plan.rewrite:
            disk.replace(
                folder.file(plan.first, INDEX), sealing.index_of(shard_files.load_summary(folder, plan.first)[1])
            )
            return
        staging = self.originals / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        disk.make_folder(staging)
        self._stage(plan.first, staging, keep)
        disk.rename(staging, folder.staged)
        disk.sync_folder(self.originals)
        self._move_in()

    def _stage(self, first: int, staging: Path, keep: Path) -> None:
        disk, (old, found), data = self._disk, self._remains(first), self._shard(first)
        schema = old.schema or self._borrow(first, found).schema
        header = _with_producers(self._header(first, old), old, first + len(found.sizes))
        opening = journal.opening(schema, header)
        if not len(found.sizes):
            disk.replace(staging / file_name(first, JOURNAL), [opening])
            return
        made, entries = Journal("the repaired journal", opening), [opening]
        for entry in itertools.chain(_commits(made, old, found, data), [None]):
            entry = entry or made.summary()
            entries.append(framing.frame(entry.SerializeToString()))
            made.apply(entry, len(entries[-1]))
        disk.replace(staging / file_name(first, JOURNAL), [b"".join(entries)])
        if made.map.size:
            disk.replace(staging / file_name(first, SEALED), _saved(data, found.positions, found.sizes))
            disk.replace(staging / file_name(first, INDEX), sealing.index_of(made.map))
        if found.unplaced:
            disk.replace(keep / "unplaced.tfrecord", (data[s.position : s.position + s.size] for s in found.unplaced))
        if first == self._firsts[-1]:
            disk.replace(staging / file_name(made.map.end, JOURNAL), [journal.opening(schema, made.successor())])

    def _move_in(self) -> None:
        staged, folder, disk = self._folder.staged, self._folder, self._disk
        if not staged.is_dir():
            return
        files = sorted(filter(None, map(parse_file_name, os.listdir(staged))), key=lambda f: (f[0], f[1] != JOURNAL, f))
        for first, suffix in files:
            if suffix == JOURNAL:
                for old in (SEALED, OPEN, INDEX):
                    disk.unlink(folder.file(first, old))
                disk.sync_folder(folder.path)
            disk.rename(staged / file_name(first, suffix), folder.file(first, suffix))
            disk.sync_folder(folder.path)
            disk.sync_folder(staged)
        staged.rmdir()

    def _shard(self, first: int) -> memoryview:
        """Its bytes, up to its trailer if it has one."""
        if sealed := salvage.mapped(self._folder.file(first, SEALED)):
            return sealed
        found = trailer.find(self._folder, first)
        return salvage.mapped(self._folder.file(first, OPEN))[: found.position if found else None]

    def _neighbours(self, first: int) -> Iterator[Journal]:
        """The other journals that have a sound header: the earlier ones from the nearest on, then the later ones."""
        for other in sorted(self._firsts, key=lambda other: (other > first, abs(other - first))):
            if other != first:
                with contextlib.suppress(Error, OSError):
                    loaded, data = shard_files.load_journal(self._folder, other)
                    for _ in loaded.feed(data):
                        pass
                    yield loaded

    def _journal(self, first: int) -> JournalRemains:
        neighbour = next(self._neighbours(first), None)
        data = salvage.mapped(self._folder.file(first, JOURNAL))
        return salvage_plan.journal_remains(data, first, neighbour.header.identity if neighbour else None)

    def _remains(self, first: int) -> tuple[JournalRemains, ShardRemains]:
        old, end = self._journal(first), next((other for other in self._firsts if other > first), None)
        if old.summary is None and (found := trailer.find(self._folder, first)) is not None:
            salvage_plan.add_trailer(old, found, first, self._shard(first))
        # An open shard's journal may end in a torn entry, which is no damage. A sealed one's must end in a summary.
        old.torn = self._folder.file(first, SEALED).exists() or (old.torn and not self._only_torn(first))
        # The originals of this very repair are kept before its files are staged, but they have no gaps.
        had_gaps = any(
            path.stat().st_ino not in self._inodes(first)
            for path in self.originals.glob(f"{first:020d}-*/*")
            if path.suffix in (SEALED, OPEN)
        )
        return old, salvage_plan.shard_remains(self._shard(first), first, end, old, had_gaps=had_gaps)

    def _inodes(self, first: int) -> set[int]:
        files = (self._folder.file(first, suffix) for suffix in (SEALED, OPEN))
        return {path.stat().st_ino for path in files if path.exists()}

    def _only_torn(self, first: int) -> bool:
        try:
            loaded, data = shard_files.load_journal(self._folder, first)
            start = loaded.size
            for _ in loaded.feed(data):
                pass
            trailer.check_end(self._folder, loaded, data[loaded.size - start :])
        except (Error, OSError):
            return False
        return True

    def _borrow(self, first: int, found: ShardRemains) -> Borrowed:
        """A schema for a shard that has lost its own: the nearest journal's, or a later one that has more fields."""
        nearest = (neighbour.schema for neighbour in itertools.islice(self._neighbours(first), 1))
        later = (self._journal(other).schema for other in self._firsts if other > first)
        held = salvage_plan.features_in(self._shard(first), found)
        borrowed = salvage_plan.borrow(filter(None, itertools.chain(nearest, later)), held)
        if borrowed is None:
            raise CorruptionError(
                f"no journal of {self._folder.path} has a readable schema, so the stream cannot be rebuilt. "
                "Its shards are plain TFRecord files: read them with tfstream.tfrecord and a schema of your own"
            )
        return borrowed

    def _header(self, first: int, old: JournalRemains) -> pb.Header:
        """The header of a shard's journal: its own, or else what a neighbour implies."""
        if old.header is not None:
            return old.header
        neighbour = next(self._neighbours(first), None)
        if neighbour is not None and neighbour.map.end == first:
            return neighbour.successor()
        identity = neighbour.header.identity if neighbour else old.summary.identity if old.summary else os.urandom(16)
        moment = min([commit.time for commit in old.commits], default=neighbour.ended if neighbour else 0)
        return pb.Header(version=journal.VERSION, identity=identity, first=first, time=moment, forgotten_before=first)


def keep_original(path: Path, kept: Path, disk: Disk) -> None:
    try:
        os.link(path, kept)
        disk.sync_folder(kept.parent)
    except OSError:
        with open(path, "rb") as file:
            disk.replace(kept, iter(lambda: file.read(MIB), b""))


def _map_of(first: int, found: ShardRemains) -> RecordMap:
    shard_map = RecordMap(first)
    if len(found.sizes):
        shard_map.extend(*as_runs(found.sizes))
    return shard_map


def _with_producers(header: pb.Header, old: JournalRemains, end: int) -> pb.Header:
    """The header with the producers' table as of the shard's end, so that the commits need not name any.

    Where a commit is lost, so are the numbers that it gave. Such producers are forgotten: they are then refused if they
    have unconfirmed samples, which is better than storing those twice.
    """
    table = [pb.Producer.FromString(producer.SerializeToString()) for producer in header.producers]
    offset, intact, doubtful = header.first, True, set()
    for commit in old.commits:
        if commit.first != offset:
            intact, doubtful = False, set(range(len(table)))
        if intact:  # after a lost commit, the places of those who join are not known
            table += [pb.Producer(id=joined.id, forwarder=joined.forwarder) for joined in commit.joined]
        offset = commit.first + records_in(commit.runs.sizes, commit.runs.repeats)
        for place, number in zip(commit.producers, commit.numbers, strict=False):
            if place < len(table):
                table[place].number, table[place].end = number, offset
                doubtful.discard(place)
        for place, mark in zip(commit.producers, commit.marks, strict=False):
            if mark and place < len(table):
                table[place].mark = mark
    if offset != end:
        intact, doubtful = False, set(range(len(table)))
    result = pb.Header.FromString(header.SerializeToString())
    del result.producers[:]
    result.producers.extend(p for place, p in enumerate(table) if place not in doubtful or p.forwarder)
    result.forgotten_before = header.forgotten_before if intact else end
    return result


def _commits(made: Journal, old: JournalRemains, found: ShardRemains, data: memoryview) -> Iterator[pb.Entry]:
    """The shard's commits again, with their times. Each must be applied to `made` before the next is taken."""
    first, count = made.map.first, len(found.sizes)
    times = {commit.first - first: commit.time for commit in old.commits}
    terms = {commit.first - first: commit.term for commit in old.commits}
    ends = [commit.first - first + records_in(commit.runs.sizes, commit.runs.repeats) for commit in old.commits]
    steps = _steps(made.schema, found, data)
    edges = sorted({0, count, *(edge for edge in (*times, *ends) if edge < count)})
    for start, stop in itertools.pairwise(edges):
        commit = pb.Commit(first=first + start, position=made.map.size, time=max(made.latest, times.get(start, 0)))
        commit.runs.CopyFrom(journal.runs_of(*as_runs(found.sizes[start:stop])))
        commit.term = terms.get(start, UNKNOWN)
        commit.steps = steps[start:stop].tobytes()
        yield pb.Entry(commit=commit)


def _steps(schema: Schema, found: ShardRemains, data: memoryview) -> Array:
    if not (keys := step_keys(schema)):
        return np.empty(0, STEP)
    steps = np.zeros(len(found.sizes), STEP)
    decoder = Decoder(schema.select(keys))
    present = np.flatnonzero(found.sizes)
    for block in np.array_split(present, 1 + int(found.sizes.sum()) // (8 * MIB)):
        saved = np.frombuffer(b"".join(_saved(data, found.positions[block], found.sizes[block])), np.uint8)
        for key, column in decoder.decode(Records(saved, found.sizes[block])).items():
            steps[key][block] = column.reshape(-1)
    return steps


def _saved(data: memoryview, positions: Array, sizes: Array) -> Iterator[Buffer]:
    """The bytes of the records that are kept, with neighbours in one piece."""
    starts, ends = positions[sizes > 0], (positions + sizes)[sizes > 0]
    if len(starts):
        apart = starts[1:] != ends[:-1]
        for start, end in zip(starts[np.append(True, apart)], ends[np.append(apart, True)], strict=True):
            yield data[start:end]
