"""Puts producers' samples in order, once each, and encodes them. It does no I/O."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass

import numpy as np

from tfstream import limits
from tfstream.errors import RefusedError, SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.packer import Packer
from tfstream.schema.rows import Buffer, RowLayout, Rows, Slot, slot_values
from tfstream.schema.schema import Schema
from tfstream.store.format.producer_table import ProducerKey
from tfstream.store.format.scalar_copy import ScalarFields, Scalars
from tfstream.store.state import STEP, step_keys
from tfstream.store.write.large_record import LARGE_ROW, LargeRecord
from tfstream.store.write.shard_writer import Piece
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.framing import OVERHEAD, Records

_BLOCK_BYTES = 1 << 20  # encoding in blocks of this size stays inside the processor's cache
_GROWTH_BYTES = 32 * limits.MIB  # what keys and defaults may add to the rows of one offer
_FEATURE_BYTES = 12  # about what protobuf puts around a key and its value


@dataclass(eq=False)
class Seat:
    """One producer's place in a stream. `expected` runs ahead of `durable` by the samples that wait for the disk.

    The commit task sets `end`, and then `durable`. The rest belongs to the ingest thread.
    """

    key: ProducerKey
    expected: int  # the number of the producer's next sample
    durable: int
    sequencer: Sequencer
    mark: bytes = b""  # of the last message that was taken whole
    end: int = 0  # of the commit that holds its last durable sample


@dataclass(frozen=True)
class Encoded:
    """A piece, and the number that each seat's `durable` reaches when the piece is committed."""

    piece: Piece
    reached: dict[Seat, int]


_Offered = tuple[Seat, int, Rows, bytes]  # with the number of the first row, and the mark


class Sequencer:
    """The ingest thread's view of a stream, which is ahead of the disk. A failed write discards it, with its seats."""

    def __init__(self, schema: Schema) -> None:
        # A seat lives as long as a session or a waiting piece holds it. After that the journal knows its number.
        self.seats: weakref.WeakValueDictionary[ProducerKey, Seat] = weakref.WeakValueDictionary()
        self.waiting_bytes = 0
        """An estimate of the waiting rows' size as records."""
        self.trimmed = 0
        self._waiting: list[_Offered | Encoded] = []
        self.set_schema(schema)

    def set_schema(self, schema: Schema) -> None:
        """Call when no rows are waiting. A schema that is refused changes nothing."""
        if (smallest := RowLayout(schema).head_size) > limits.SAMPLE_BYTES:
            raise SchemaError(f"a sample of {smallest} bytes is over the limit of {limits.SAMPLE_BYTES}. Split it")
        packer = Packer(schema)
        self.encoder = Encoder(schema)
        self._packer = packer
        self.schema = schema
        slots = self._packer.layout.slots
        self._framing_bytes = OVERHEAD + sum(len(slot.feature.encode()) + _FEATURE_BYTES for slot in slots)
        # By a producer's number of fields: the layout of its rows, and the size of the defaults that they lack.
        self._layouts = {len(schema): (self._packer.layout, 0)}
        self._scalars = ScalarFields(schema)
        copied = step_keys(schema)
        self._step_slots = [slot for slot in slots if slot.key in copied]

    def offer(
        self, seat: Seat, number: int, count: int, fields: int, data: Buffer, skipped: int = 0, mark: bytes = b""
    ) -> bool:
        """Takes the rows that the seat expects, and drops resent ones. If False, resend from `seat.expected`.

        The rows have the schema's first `fields` fields. The `skipped` numbers before `number` have no sample: a
        forwarder's source had lost them. Small rows can make huge records, and then only the first few are taken.
        """
        layout, lacking = self._layout(fields)
        rows = layout.parse(data, count)
        if number - skipped > seat.expected:
            return False
        repeated = min(max(0, seat.expected - number), count)
        stop = min(count, repeated + max(1, _GROWTH_BYTES // (self._framing_bytes + lacking)))
        self.trimmed += repeated
        if repeated < stop:
            rows = rows.slice(repeated, stop)
            mark = mark if stop == count else b""
            size = len(rows.data) + rows.count * lacking
            if rows.count == 1 and size >= LARGE_ROW:
                if size > limits.SAMPLE_BYTES:
                    raise RefusedError(f"a sample of {size} bytes is over the limit of {limits.SAMPLE_BYTES}")
                self._waiting.append(self._large((seat, number + repeated, rows, mark), layout))
            else:
                rows = rows if layout is self._packer.layout else self._packer.widen(rows, layout)
                self._waiting.append((seat, number + repeated, rows, mark))
            seat.expected = number + stop
            seat.mark = mark or seat.mark
            self.waiting_bytes += size + rows.count * self._framing_bytes
        return stop == count

    def _large(self, offered: _Offered, layout: RowLayout) -> Encoded:
        """Copies neither the row nor the defaults that it lacks."""
        values = layout.values(offered[2].data)
        for key, slots in itertools.groupby(self._packer.layout.slots[len(values) :], lambda slot: slot.key):
            values += slot_values(list(slots), *self._packer.default(key))
        columns = {slot: np.frombuffer(value, np.uint8)[None] for slot, value in values if slot in self._step_slots}
        scalars = self._scalars.of_rows(offered[2]) if layout is self._packer.layout else None
        return _encoded([offered], LargeRecord(values), _steps(columns, 1), scalars)

    def _layout(self, fields: int) -> tuple[RowLayout, int]:
        if fields not in self._layouts:
            added = list(self.schema.fields.items())[fields:]
            if not 0 < fields < len(self.schema) or any(field.default is ... for _, field in added):
                raise SchemaError(f"the stream has {len(self.schema)} fields, and never had {fields}")
            lacking = sum(len(part) for key, _ in added for part in self._packer.default(key))
            self._layouts[fields] = RowLayout(self.schema.prefix(fields)), lacking
        return self._layouts[fields]

    def encode(self) -> list[Encoded]:
        """Encodes all waiting rows. Small messages are merged into blocks."""
        waiting = self._waiting
        self._waiting = []
        self.waiting_bytes = 0
        encoded = []
        block: list[_Offered] = []
        size = 0
        for entry in waiting:
            if block and (isinstance(entry, Encoded) or size + len(entry[2].data) > _BLOCK_BYTES):
                encoded.append(self._encode(block))
                block = []
                size = 0
            if isinstance(entry, Encoded):
                encoded.append(entry)
            else:
                block.append(entry)
                size += len(entry[2].data)
        return [*encoded, self._encode(block)] if block else encoded

    def _encode(self, block: list[_Offered]) -> Encoded:
        rows = self._packer.layout.join([rows for _, _, rows, _ in block])
        columns = {}
        if self._step_slots:
            heads = self._packer.layout.heads(rows)
            columns = {slot: heads[:, slot.offset : slot.offset + slot.size] for slot in self._step_slots}
        return _encoded(block, self.encoder.encode(rows), _steps(columns, rows.count), self._scalars.of_rows(rows))


def _encoded(block: list[_Offered], records: Records | LargeRecord, steps: bytes, scalars: Scalars | None) -> Encoded:
    spans = [(seat.key, number, part.count) for seat, number, part, _ in block]
    reached = {seat: number + part.count for seat, number, part, _ in block}
    marks = {(seat.key, number + part.count): mark for seat, number, part, mark in block if mark}
    return Encoded(Piece(records, spans, steps, marks, scalars), reached)


def _steps(columns: dict[Slot, Array], count: int) -> bytes:
    """The journal's copy of the episode fields. Each column has the bytes of one slot in `count` rows."""
    if not columns:
        return b""
    steps = np.zeros(count, STEP)
    for slot, column in columns.items():
        steps[slot.key] = column.view(np.uint8 if slot.dtype.kind == "b" else slot.dtype)[:, 0]
    return steps.tobytes()


def check_defaults(stream: str, old: Schema, grown: Schema) -> None:
    """Refuses new fields that would turn an older producer's small rows into huge ones. It builds no default."""
    before, size = _optional_bytes(old), _optional_bytes(grown)
    if before > limits.DEFAULT_BYTES:  # the stream was created with those, so no producer lacks them
        size -= before
    if size > limits.DEFAULT_BYTES:
        raise SchemaError(
            f"the defaults of the fields added to {stream} would take {size} bytes in a sample, over the limit of "
            f"{limits.DEFAULT_BYTES}. Give a large field a varying shape and an empty default, or use a new stream"
        )


def _optional_bytes(schema: Schema) -> int:
    """The fixed size of the fields that a row may lack: the last ones, as far as they have defaults."""
    keys = set(itertools.takewhile(lambda key: schema.fields[key].default is not ..., list(schema.fields)[:0:-1]))
    return sum(slot.size for slot in RowLayout(schema).slots if slot.key in keys)
