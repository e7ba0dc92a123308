"""Works out what can be saved of a damaged shard, from what is left of it and of its journal. It writes nothing.

A record keeps its offset only if that offset is certain. A whole record whose offset is not is set aside instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from google.protobuf.message import DecodeError

from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema import json_form
from tfstream.schema.batch import Array
from tfstream.schema.rows import RowLayout
from tfstream.schema.schema import Schema
from tfstream.store.format import journal_pb2 as pb
from tfstream.store.format.trailer import Trailer
from tfstream.tfrecord.codec import example_bytes, framing
from tfstream.tfrecord.codec.example_bytes import NotExample
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.io import salvage
from tfstream.tfrecord.io.salvage import Stretch

_BLOCK = 1 << 12


@dataclass
class JournalRemains:
    """The records of a journal that are still whole. `torn` says that damage follows the last of them."""

    schema: Schema | None = None
    header: pb.Header | None = None
    commits: list[pb.Commit] = field(default_factory=list)
    summary: pb.Summary | None = None
    torn: bool = True


@dataclass
class ShardRemains:
    """For each offset, where its record lies in the damaged shard, and its size, which is 0 if it is lost."""

    positions: Array
    sizes: Array
    unplaced: list[Stretch]


@dataclass(frozen=True)
class Borrowed:
    """Another shard's schema, with the features that only the records have, and those that only it has."""

    schema: Schema
    unknown: list[str]
    absent: list[str]


def journal_remains(data: memoryview, first: int, identity: bytes | None) -> JournalRemains:
    found = JournalRemains()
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
            return JournalRemains()  # another shard's journal says nothing about this one
    return found


def add_trailer(journal: JournalRemains, trailer: Trailer, first: int, data: memoryview) -> None:
    """Takes the shard's last commit from its trailer if the journal lacks it, unless it was never completed."""
    commit = trailer.commit
    if commit.first < first or any(known.first >= commit.first for known in journal.commits):
        return
    if journal.torn or all(stretch.whole for stretch in salvage.stretches(data, commit.position, trailer.position)):
        journal.commits.append(commit)
        journal.torn = False
    else:
        journal.torn = True


def shard_remains(
    data: memoryview, first: int, end: int | None, journal: JournalRemains, *, had_gaps: bool
) -> ShardRemains:
    """`end` is where the next shard begins. With none, it is found from the journal, or else from the records.

    `had_gaps` says that the shard was repaired before, so that neighbouring records need not have neighbouring offsets.
    """
    known = [(commit.first, commit.position, commit.runs) for commit in journal.commits]
    if journal.summary is not None:
        known = [(first, 0, journal.summary.runs)]
    positions: list[Array] = [np.empty(0, np.int64)]
    sizes: list[Array] = [np.empty(0, np.int64)]
    unplaced: list[Stretch] = []

    def walk(start: int, stop: int, count: int | None) -> None:
        placed, others = _place(list(salvage.stretches(data, start, stop)), count, had_gaps)
        positions.append(np.array([s.position if s else 0 for s in placed], np.int64))
        sizes.append(np.array([s.size if s and s.whole else 0 for s in placed], np.int64))
        unplaced.extend(others)

    offset, position = first, 0
    for start, place, runs in known:
        each = np.repeat(np.array(runs.sizes, np.int64), np.array(runs.repeats, np.int64) if runs.repeats else 1)
        if start < offset or place < position or (end is not None and start + len(each) > end):
            raise CorruptionError(f"the journal of offset {first} contradicts itself or the next one")
        if start > offset:
            walk(position, place, start - offset)
        positions.append(place + np.cumsum(each) - each)
        sizes.append(each)
        offset, position = start + len(each), place + int(each.sum())
    if end is None:
        if journal.summary is None and journal.torn:
            walk(position, len(data), None)
    elif end > offset:
        walk(position, len(data), end - offset)
    found = ShardRemains(np.concatenate(positions), np.concatenate(sizes), unplaced)
    _strike_damaged(data, found)
    return found


def features_in(data: memoryview, found: ShardRemains) -> set[str]:
    """The features of a shard's records, which all have the same. It is empty if no record is left."""
    positions = found.positions[found.sizes > 0][:1].tolist() or [stretch.position for stretch in found.unplaced[:1]]
    with contextlib.suppress(NotExample):
        for example in example_bytes.parse(bytes(framing.payload_at(data, position) or b"") for position in positions):
            return set(example.features.feature)
    return set()


def borrow(schemas: Iterable[Schema], held: set[str]) -> Borrowed | None:
    """The schema for records that hold these features, from those of other shards, of which the best come first.

    Every schema of a stream is a prefix of the later ones, so the lost one is found unless it was the last to grow.
    """
    best: Borrowed | None = None
    for schema in schemas:
        slots = RowLayout(schema).slots
        needed = {slot.key for slot in slots if slot.feature in held or schema.fields[slot.key].default is ...}
        count = max((n for n, key in enumerate(schema.fields, 1) if held and key in needed), default=len(schema))
        stored = {slot.feature for slot in RowLayout(schema.prefix(count)).slots}
        if best is None or len(held - stored) < len(best.unknown):
            best = Borrowed(schema.prefix(count), sorted(held - stored), sorted(stored - held) if held else [])
        if not best.unknown:
            break
    return best


def _place(stretches: list[Stretch], count: int | None, had_gaps: bool) -> tuple[list[Stretch | None], list[Stretch]]:
    """Gives `count` offsets their records. Returns one item for each, and the whole records that got none."""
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
    if count is None:  # too many offsets do no harm, but too few would be used again
        count = sum(1 if stretch.counted else -(-stretch.size // framing.OVERHEAD) for stretch in stretches)
        if uncounted and uncounted[-1] + 1 < len(stretches):
            uncounted.append(len(stretches) - 1)  # nothing anchors the records after the damage
    head = [] if had_gaps else stretches[: min(uncounted, default=len(stretches))][:count]
    tail = stretches[uncounted[-1] + 1 :] if uncounted and not had_gaps else []
    tail = tail if len(head) + len(tail) < count else []
    kept = {*head, *tail}
    return [*head, *[None] * (count - len(head) - len(tail)), *tail], [s for s in whole if s not in kept]


def _strike_damaged(data: memoryview, found: ShardRemains) -> None:
    found.sizes[found.positions + found.sizes > len(data)] = 0
    present = np.flatnonzero(found.sizes)
    for start in range(0, len(present), _BLOCK):
        block = present[start : start + _BLOCK]
        low, sizes = int(found.positions[block[0]]), found.sizes[block]
        try:
            framing.check(
                Records(np.frombuffer(data[low : int(found.positions[block[-1]] + sizes[-1])], np.uint8), sizes)
            )
        except BadRecord:
            for index, position, size in zip(
                block.tolist(), found.positions[block].tolist(), sizes.tolist(), strict=True
            ):
                payload = framing.payload_at(data[position : position + size], 0)
                if payload is None or len(payload) + framing.OVERHEAD != size:
                    found.sizes[index] = 0
