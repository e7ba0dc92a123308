"""Works out what can be saved of a damaged shard, from the rest of it and of its journal. It writes nothing.

A record keeps its offset only if that offset is certain. Any other whole record is set aside as "unplaced".
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from google.protobuf.message import DecodeError

from tfstream.errors import CorruptionError, SchemaError
from tfstream.limits import MIB
from tfstream.schema import json_form
from tfstream.schema.batch import Array
from tfstream.schema.rows import RowLayout
from tfstream.schema.schema import Schema
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.trailer import Trailer
from tfstream.store.repair.verify import damaged_records
from tfstream.tfrecord.codec import example_bytes, framing
from tfstream.tfrecord.codec.example_bytes import NotExample
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.io import salvage
from tfstream.tfrecord.io.salvage import Stretch


@dataclass
class SalvagedJournal:
    """The records of a journal that are still whole. `torn` says that damage follows the last of them."""

    schema: Schema | None = None
    header: pb.Header | None = None
    commits: list[pb.Commit] = field(default_factory=list)
    summary: pb.Summary | None = None
    torn: bool = True


@dataclass
class SalvagedShard:
    """For each offset, the position and the size of its record in `data`, the damaged shard. Size 0 means lost."""

    data: memoryview
    positions: Array
    sizes: Array
    unplaced: list[Stretch]

    def blocks(self) -> Iterator[tuple[Array, Records]]:
        """The records that are kept, about 2 MiB at a time, with their indexes in `sizes`."""
        kept = np.flatnonzero(self.sizes)
        block_numbers = np.cumsum(self.sizes[kept]) // (2 * MIB)
        for block in np.split(kept, np.flatnonzero(np.diff(block_numbers)) + 1) if len(kept) else ():
            sizes = self.sizes[block]
            starts = self.positions[block]
            ends = starts + sizes
            apart = starts[1:] != ends[:-1]
            runs = zip(starts[np.append(True, apart)], ends[np.append(apart, True)], strict=True)
            pieces = [self.data[start:end] for start, end in runs]
            yield block, Records(np.frombuffer(b"".join(pieces) if pieces[1:] else pieces[0], np.uint8), sizes)


@dataclass(frozen=True)
class BorrowedSchema:
    """Another shard's schema. `unknown` features are only in the records, and `absent` ones only in the schema."""

    schema: Schema
    unknown: list[str]
    absent: list[str]


def salvage_journal(data: memoryview, first: int, identity: bytes | None) -> SalvagedJournal:
    found = SalvagedJournal()
    for stretch in salvage.stretches(data):
        found.torn = not stretch.whole
        payload = bytes(framing.payload_at(data, stretch.position) or b"")
        try:
            if payload.startswith(b"{"):
                found.schema = json_form.loads(payload)
            elif payload.startswith(b"\x08"):  # a header begins with its version, an entry with a message
                found.header = pb.Header.FromString(payload)
            elif (entry := pb.Entry.FromString(payload)).HasField("summary"):
                found.summary = entry.summary
            elif entry.HasField("commit") and entry.commit.first >= first:
                found.commits.append(entry.commit)
        except (DecodeError, SchemaError):
            found.torn = True
    for part in (found.header, found.summary):
        if part is not None and (part.first != first or identity not in (None, part.identity)):
            return SalvagedJournal()  # another shard's journal says nothing about this one
    return found


def add_trailer(journal: SalvagedJournal, trailer: Trailer, first: int, data: memoryview) -> None:
    """Takes the shard's last commit from its trailer if the journal lacks it, unless it was never completed."""
    commit = trailer.commit
    if commit.first < first or any(known.first >= commit.first for known in journal.commits):
        return
    if journal.torn or all(stretch.whole for stretch in salvage.stretches(data, commit.position, trailer.position)):
        journal.commits.append(commit)
        journal.torn = False
    else:
        journal.torn = True


def salvage_shard(
    data: memoryview, first: int, end: int | None, journal: SalvagedJournal, *, had_gaps: bool
) -> SalvagedShard:
    """Locates the records by the journal's commits, and by scanning the shard where commits are lost.

    `end` is where the next shard begins. With None, it is found from the journal, or else from the records.
    `had_gaps` says that the shard was repaired before, so that neighbouring records need not have neighbouring offsets.
    """
    known = [(commit.first, commit.position, commit.runs) for commit in journal.commits]
    if journal.summary is not None:
        known = [(first, 0, journal.summary.runs)]
    positions: list[Array] = [np.empty(0, np.int64)]
    sizes: list[Array] = [np.empty(0, np.int64)]
    unplaced: list[Stretch] = []

    def scan_between(start: int, stop: int, count: int | None) -> None:
        placed, others = _place(list(salvage.stretches(data, start, stop)), count, had_gaps)
        positions.append(np.array([s.position if s else 0 for s in placed], np.int64))
        sizes.append(np.array([s.size if s and s.whole else 0 for s in placed], np.int64))
        unplaced.extend(others)

    offset = first
    position = 0
    for start, place, runs in known:
        record_sizes = np.repeat(np.array(runs.sizes, np.int64), runs.repeats[:] or 1)
        if start < offset or place < position or (end is not None and start + len(record_sizes) > end):
            raise CorruptionError(f"the journal of offset {first} contradicts itself or the next one")
        if start > offset:
            scan_between(position, place, start - offset)
        positions.append(place + np.cumsum(record_sizes) - record_sizes)
        sizes.append(record_sizes)
        offset = start + len(record_sizes)
        position = place + int(record_sizes.sum())
    if end is None:
        if journal.summary is None and journal.torn:
            scan_between(position, len(data), None)
    elif end > offset:
        scan_between(position, len(data), end - offset)
    found = SalvagedShard(data, np.concatenate(positions), np.concatenate(sizes), unplaced)
    found.sizes[found.positions + found.sizes > len(data)] = 0
    for block, records in found.blocks():
        found.sizes[block[[number for number, _, _ in damaged_records(records)]]] = 0
    return found


def features_in(found: SalvagedShard) -> set[str]:
    """The features of a shard's records, which all have the same. It is empty if no record is left."""
    for position in found.positions[found.sizes > 0][:1].tolist() or [s.position for s in found.unplaced[:1]]:
        with contextlib.suppress(NotExample):
            [example] = example_bytes.parse([bytes(framing.payload_at(found.data, position) or b"")])
            return set(example.features.feature)
    return set()


def borrow_schema(schemas: Iterable[Schema], held: set[str]) -> BorrowedSchema | None:
    """Picks a schema for records that hold these features. `schemas` are those of other shards, likeliest first.

    Every schema of a stream is a prefix of the later ones, so a lost schema is found unless it was the only widest one.
    """
    best: BorrowedSchema | None = None
    for schema in schemas:
        slots = RowLayout(schema).slots
        needed = {slot.key for slot in slots if slot.feature in held or schema.fields[slot.key].default is ...}
        count = max((n for n, key in enumerate(schema.fields, 1) if held and key in needed), default=len(schema))
        stored = {slot.feature for slot in RowLayout(schema.prefix(count)).slots}
        if best is None or len(held - stored) < len(best.unknown):
            best = BorrowedSchema(schema.prefix(count), sorted(held - stored), sorted(stored - held) if held else [])
        if not best.unknown:
            break
    return best


def _place(stretches: list[Stretch], count: int | None, had_gaps: bool) -> tuple[list[Stretch | None], list[Stretch]]:
    """Assigns records to `count` offsets. Returns a record or None for each, and the whole records left over."""
    whole = [stretch for stretch in stretches if stretch.whole]
    uncounted = [index for index, stretch in enumerate(stretches) if not stretch.counted]
    if len(stretches) == count or (count is None and not uncounted and not had_gaps):
        return list(stretches), []
    # If all records have one size, the size of the damage says how many it hides.
    common = {stretch.size for stretch in stretches if stretch.counted}
    size = min(common, default=framing.OVERHEAD)
    if (
        len(common) == 1
        and not had_gaps
        and all(stretch.position % size == stretches[0].position % size for stretch in stretches)
    ):
        placed = [s if s.counted else None for s in stretches for _ in range(-(-s.size // size))]
        if count is None or len(placed) == count:
            return placed, []
    if count is None:  # overestimate: a gap does no harm, but an offset must never be used twice
        count = sum(1 if stretch.counted else -(-stretch.size // framing.OVERHEAD) for stretch in stretches)
        if uncounted and uncounted[-1] + 1 < len(stretches):
            uncounted.append(len(stretches) - 1)  # nothing anchors the records after the damage
    # Records before the first damage count from the start, and those after the last damage from the end.
    head = [] if had_gaps else stretches[: min(uncounted, default=len(stretches))][:count]
    tail = stretches[uncounted[-1] + 1 :] if uncounted and not had_gaps else []
    tail = tail if len(head) + len(tail) < count else []
    kept = {*head, *tail}
    return [*head, *[None] * (count - len(head) - len(tail)), *tail], [s for s in whole if s not in kept]
