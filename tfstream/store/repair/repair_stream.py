"""Mends a damaged stream. Offsets never shift: the lost ones become a gap that readers are told about.

All new files of a shard, from the archive or from what is left, are staged before `replacement` moves any in. If a
crash interrupts that, the next repair completes it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from tfstream.errors import CorruptionError, Error, StorageError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.rows import Buffer
from tfstream.schema.schema import Schema
from tfstream.store.format import annotation, journal, shard_files, trailer
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import COLUMNS, INDEX, JOURNAL, OPEN, SEALED, StreamFolder, file_name
from tfstream.store.format.record_map import RecordMap, as_runs, records_in
from tfstream.store.fs.disk import Disk
from tfstream.store.fs.lock import Lock, holder_of
from tfstream.store.repair import salvage_plan, verify
from tfstream.store.repair.salvage_plan import BorrowedSchema, SalvagedJournal, SalvagedShard
from tfstream.store.state import STEP, step_keys
from tfstream.store.terms import UNKNOWN
from tfstream.store.write import replacement
from tfstream.store.write.housekeeping import sealing
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.io import salvage


@dataclass(frozen=True)
class RepairPlan:
    """What will be done about one shard. With `rewrite` off, only its index and its column file are built again."""

    first: int
    problems: list[verify.Problem]
    rewrite: bool
    kept: int
    lost: list[tuple[int, int]]
    unplaced: int
    borrowed: BorrowedSchema | None = None  # if its own schema is lost
    has_video: bool = False
    from_archive: bool = False


class Writer(Protocol):
    """The process that has the stream's lock, if that is another."""

    def seal(self) -> None: ...

    def take_ready(self) -> None:
        """Has it call `replacement.take_ready`."""


Fetch = Callable[[int, StreamFolder], Journal | None]
"""Puts the archive's copy of the shard with this first offset into a folder. None if there is no whole one."""


class Repair:
    """Holds the stream's lock from the plan to its execution. If a `writer` has that, it moves the new files in."""

    def __init__(
        self, path: Path, disk: Disk | None = None, writer: Writer | None = None, fetch: Fetch | None = None
    ) -> None:
        self._folder = folder = StreamFolder.at(path)
        self._disk = disk or Disk()
        self._fetch = fetch
        self.originals = folder.damaged
        self._work = folder.ready.parent
        self._writer = writer if writer is not None and holder_of(folder.lock) else None
        if self._writer is None:
            self._lock = Lock(folder.lock, f"stream {path}", "Stop it while the stream is repaired")
        else:
            self._disk.make_folder(self._work)
            self._lock = Lock(self._work / "lock", f"stream {path}", "Wait for that repair to end")
        shutil.rmtree(folder.ready, ignore_errors=True)
        self._firsts: list[int] = []
        self._sparse = False

    def close(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)
        self._lock.release()

    def plan(self) -> list[RepairPlan]:
        # The user has already agreed to what an interrupted repair staged.
        for staged in (self._folder.replacing, self._folder.staged) if self._writer is None else ():
            replacement.move_in(self._folder, staged, self._disk)
        reports = dict(verify.verify_shards(str(self._folder.path)))
        self._firsts = list(reports)
        self._sparse = verify.is_archive_of_weights(str(self._folder.path))
        plans = []
        for first, report in reports.items():
            if all(problem.file.endswith((INDEX, COLUMNS)) for problem in report.problems):
                if report.problems:
                    plans.append(RepairPlan(first, report.problems, False, report.records, [], 0))
            elif (copy := self._archived(first, self._work / "staging")) is not None:
                kept = copy.end - first - copy.lost
                plans.append(RepairPlan(first, report.problems, True, kept, copy.gaps(), 0, from_archive=True))
            else:
                old, found = self._salvage(first)
                borrowed = None if old.schema else self._borrow_schema(first, found)
                kept = int(np.count_nonzero(found.sizes))
                lost = _gaps(first, found)
                schema = borrowed.schema if borrowed else old.schema
                video = bool(schema and video_keys(schema.fields))
                plans.append(RepairPlan(first, report.problems, True, kept, lost, len(found.unplaced), borrowed, video))
        return plans

    def carry_out(self, plan: RepairPlan) -> None:
        folder = self._folder
        if self._writer is not None:
            if plan.first == max(folder.scan()[JOURNAL], default=0):
                self._writer.seal()
            present = verify.shard_firsts(str(folder.path))
            if plan.first < min(present, default=1 << 62):
                return  # retention has deleted it
            self._firsts = sorted({*self._firsts, *present})
        if not plan.rewrite:
            self._keep_originals(plan.first, INDEX)
            index = sealing.index_of(shard_files.read_summary(folder, plan.first))
            self._disk.replace(folder.file(plan.first, INDEX), index)
            sealing.restore_columns(folder, plan.first, self._disk)
            return
        staging = (self.originals if self._writer is None else self._work) / "staging"
        if not plan.from_archive:
            self._stage_salvage(plan.first, staging)
        elif self._archived(plan.first, staging) is not None:
            self._keep_originals(plan.first, JOURNAL, OPEN, SEALED, INDEX)
        else:
            raise StorageError(f"the archive no longer has shard {plan.first} of {folder.path}. Run the repair again")
        if self._writer is None:
            self._disk.rename(staging, folder.staged)
            self._disk.sync_folder(self.originals)
            replacement.move_in(folder, folder.staged, self._disk)
        else:
            self._disk.rename(staging, folder.ready)
            self._writer.take_ready()
            if folder.ready.exists():
                raise StorageError(f"the writer of {folder.path} has not taken shard {plan.first}. Stop it, and retry")

    def _stage_salvage(self, first: int, staging: Path) -> None:
        old, found = self._salvage(first)  # first, or it could take the kept originals for an earlier repair's
        kept = self._keep_originals(first, JOURNAL, OPEN, SEALED, INDEX)
        if found.unplaced:
            unplaced = (found.data[s.position : s.position + s.size] for s in found.unplaced)
            self._disk.replace(kept / "unplaced.tfrecord", unplaced)
        self._make_empty(staging)
        for name, parts in self._new_files(first, old, found):
            self._disk.replace(staging / name, parts)
        if found.sizes.any():
            sealing.restore_columns(StreamFolder.at(staging), first, self._disk)

    def _make_empty(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)
        self._disk.make_folder(path)

    def _archived(self, first: int, staging: Path) -> RecordMap | None:
        """Stages the archive's copy of a complete shard, if that is whole and was made by the same commits."""
        following = next((other for other in self._firsts if other > first), None)
        if self._fetch is None or following is None:
            return None
        self._make_empty(staging)
        if (copy := self._fetch(first, StreamFolder.at(staging))) is None:
            return None
        # A restored or copied root may have other samples at these offsets. Their commits had other times.
        ours = set()
        with contextlib.suppress(Error, OSError):
            header = shard_files.open_journal(self._folder, following).header
            ours.add((header.identity, following, header.time))
        with contextlib.suppress(Error, OSError):
            summary = shard_files.read_summary(self._folder, first)
            ours.add((summary.identity, summary.end, summary.ended))
        return copy.map if (copy.header.identity, copy.map.end, copy.ended) in ours else None

    def _keep_originals(self, first: int, *suffixes: str) -> Path:
        """Links or copies files of a shard into a new folder, which it returns."""
        kept = self.originals / f"{first:020d}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(2).hex()}"
        self._disk.make_folder(kept)
        for path in self._existing(first, *suffixes):
            keep_original(path, kept / path.name, self._disk)
        return kept

    def _existing(self, first: int, *suffixes: str) -> list[Path]:
        return [path for suffix in suffixes if (path := self._folder.file(first, suffix)).exists()]

    def _new_files(
        self, first: int, old: SalvagedJournal, found: SalvagedShard
    ) -> Iterator[tuple[str, Iterable[Buffer]]]:
        """The name and the content of each file of the repaired shard."""
        schema = old.schema or self._borrow_schema(first, found).schema
        opening = journal.opening(schema, _with_producers(self._header(first, old), old, first + len(found.sizes)))
        if not len(found.sizes):
            yield file_name(first, JOURNAL), [opening]
            return
        rebuilt = Journal("the repaired journal", opening)
        content = [opening]
        for entry in _entries(rebuilt, old, found):
            content.append(framing.frame(entry.SerializeToString()))
            rebuilt.apply(entry, len(content[-1]))
        yield file_name(first, JOURNAL), [b"".join(content)]
        if rebuilt.map.size:
            yield file_name(first, SEALED), (records.data.data for _, records in found.blocks())
            yield file_name(first, INDEX), sealing.index_of(rebuilt.map)
        if first == self._firsts[-1]:
            yield file_name(rebuilt.map.end, JOURNAL), [journal.opening(schema, rebuilt.successor())]

    def _shard_bytes(self, first: int) -> memoryview:
        """A shard's bytes, up to its trailer if it has one."""
        if sealed := salvage.content(self._folder.file(first, SEALED)):
            return sealed
        found = self._trailer(first)
        return salvage.content(self._folder.file(first, OPEN))[: found.position if found else None]

    def _trailer(self, first: int) -> trailer.Trailer | None:
        with salvage.past_bad_sectors():
            return trailer.find(self._folder, first)
        return None

    def _neighbours(self, first: int) -> Iterator[Journal]:
        """The other journals that can be read: the earlier ones, nearest first, and then the later ones."""
        for other in sorted(self._firsts, key=lambda other: (other > first, abs(other - first))):
            if other != first:
                with contextlib.suppress(Error, OSError):
                    yield shard_files.replay_journal(self._folder, other)[0]

    def _salvage_journal(self, first: int) -> SalvagedJournal:
        neighbour = next(self._neighbours(first), None)
        data = salvage.content(self._folder.file(first, JOURNAL))
        return salvage_plan.salvage_journal(data, first, neighbour.header.identity if neighbour else None)

    def _salvage(self, first: int) -> tuple[SalvagedJournal, SalvagedShard]:
        old = self._salvage_journal(first)
        data = self._shard_bytes(first)
        end = next((other for other in self._firsts if other > first), None)
        if self._sparse and old.summary is not None:
            end = None  # the versions from its own end up to the next shard were never here
        if old.summary is None and (found := self._trailer(first)) is not None:
            salvage_plan.add_trailer(old, found, first, data)
        # An open shard's journal may end in a torn entry, which is no damage. A sealed one's must end in a summary.
        old.torn = self._folder.file(first, SEALED).exists() or (old.torn and not self._has_only_a_torn_end(first))
        # Kept originals show an earlier repair, unless they are links to this very shard, from an interrupted one.
        present = {path.stat().st_ino for path in self._existing(first, SEALED, OPEN)}
        originals = [path for path in self.originals.glob(f"{first:020d}-*/*") if path.suffix in (SEALED, OPEN)]
        had_gaps = any(path.stat().st_ino not in present for path in originals)
        return old, salvage_plan.salvage_shard(data, first, end, old, had_gaps=had_gaps)

    def _has_only_a_torn_end(self, first: int) -> bool:
        try:
            loaded, data = shard_files.replay_journal(self._folder, first)
            trailer.check_end(self._folder, loaded, data[loaded.size :])
        except (Error, OSError):
            return False
        return True

    def _borrow_schema(self, first: int, found: SalvagedShard) -> BorrowedSchema:
        """A schema for a shard that has lost its own: the nearest journal's, or a later one that has more fields."""
        nearest = (neighbour.schema for neighbour in itertools.islice(self._neighbours(first), 1))
        later = (self._salvage_journal(other).schema for other in self._firsts if other > first)
        held = salvage_plan.features_in(found)
        fixed = [annotation.SCHEMA] if verify.holds_annotations(str(self._folder.path)) else []
        borrowed = salvage_plan.borrow_schema(filter(None, itertools.chain(fixed, nearest, later)), held)
        if borrowed is None:
            raise CorruptionError(
                f"no journal of {self._folder.path} has a readable schema, so the stream cannot be rebuilt. "
                "Its shards are plain TFRecord files: read them with tfstream.tfrecord and a schema of your own"
            )
        return borrowed

    def _header(self, first: int, old: SalvagedJournal) -> pb.Header:
        """The header of a shard's journal: its own, or else what a neighbour implies."""
        if old.header is not None:
            return old.header
        neighbour = next(self._neighbours(first), None)
        if neighbour is not None and neighbour.map.end == first:
            return neighbour.successor()
        identity = neighbour.header.identity if neighbour else old.summary.identity if old.summary else None
        identity = identity or verify.annotations_identity(str(self._folder.path)) or os.urandom(16)
        moment = min([commit.time for commit in old.commits], default=neighbour.ended if neighbour else 0)
        keep = neighbour.header.keep if neighbour else 0
        return pb.Header(identity=identity, first=first, time=moment, forgotten_before=first, keep=keep)


def keep_original(path: Path, kept: Path, disk: Disk) -> None:
    """Makes `kept` a hard link to `path`, or where that fails a copy, with zeros for what cannot be read."""
    try:
        os.link(path, kept)
        disk.sync_folder(kept.parent)
    except OSError:
        disk.replace(kept, (piece for piece, _ in salvage.pieces(path)))


def _gaps(first: int, found: SalvagedShard) -> list[tuple[int, int]]:
    record_map = RecordMap(first)
    if len(found.sizes):
        record_map.extend(*as_runs(found.sizes))
    return record_map.gaps()


def _with_producers(header: pb.Header, old: SalvagedJournal, end: int) -> pb.Header:
    """The header with the producers' table as of the shard's end, so that the commits need not name any.

    A lost commit may have advanced any producer's sequence number. A producer that no later commit names is forgotten.
    It is then refused if it has unconfirmed samples, which is better than storing those twice.
    """
    table = [pb.Producer.FromString(producer.SerializeToString()) for producer in header.producers]
    offset = header.first
    intact = True
    doubtful: set[int] = set()  # places in `table`
    for commit in old.commits:
        if commit.first != offset:
            intact = False
            doubtful = set(range(len(table)))
        if intact:  # after a lost commit, the places of new producers in the table are not known
            table += [pb.Producer(id=joined.id, forwarder=joined.forwarder) for joined in commit.joined]
        offset = commit.first + records_in(commit.runs.sizes, commit.runs.repeats)
        for place, number in zip(commit.producers, commit.numbers, strict=False):
            if place < len(table):
                table[place].number = number
                table[place].end = offset
                doubtful.discard(place)
        for place, mark in zip(commit.producers, commit.marks, strict=False):
            if mark and place < len(table):
                table[place].mark = mark
    if offset != end:
        intact = False
        doubtful = set(range(len(table)))
    result = pb.Header.FromString(header.SerializeToString())
    del result.producers[:]
    result.producers.extend(p for place, p in enumerate(table) if place not in doubtful or p.forwarder)
    result.forgotten_before = header.forgotten_before if intact else end
    return result


def _entries(rebuilt: Journal, old: SalvagedJournal, found: SalvagedShard) -> Iterator[pb.Entry]:
    """The shard's commits with their times and terms, then its summary. Apply each to `rebuilt` before the next."""
    first = rebuilt.map.first
    count = len(found.sizes)
    known = {commit.first - first: commit for commit in old.commits}
    ends = [commit.first - first + records_in(commit.runs.sizes, commit.runs.repeats) for commit in old.commits]
    steps = _steps(rebuilt.schema, found)
    edges = sorted({0, count, *(edge for edge in (*known, *ends) if edge < count)})
    for start, stop in itertools.pairwise(edges):
        before = known.get(start, pb.Commit(term=UNKNOWN))
        commit = pb.Commit(
            first=first + start,
            position=rebuilt.map.size,
            time=max(rebuilt.latest, before.time),
            term=before.term,
            runs=journal.runs_of(*as_runs(found.sizes[start:stop])),
            steps=steps[start:stop].tobytes(),
        )
        yield pb.Entry(commit=commit)
    yield rebuilt.summary()


def _steps(schema: Schema, found: SalvagedShard) -> Array:
    """The episode fields that a journal keeps for each offset, decoded from the records."""
    if not (keys := step_keys(schema)):
        return np.empty(0, STEP)
    steps = np.zeros(len(found.sizes), STEP)
    decoder = Decoder(schema.select(keys))
    for block, records in found.blocks():
        for key, column in decoder.decode(records).items():
            steps[key][block] = column.reshape(-1)
    return steps
