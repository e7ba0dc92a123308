"""Decodes framed records into columns or rows, and checks every CRC.

Records that `fixed_layout` declines take the reference path, which alone decides what is refused.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from tfstream.errors import SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import encoding_of, is_packed
from tfstream.schema.field import Field, Shape, check_shape, default_value, is_text
from tfstream.schema.packer import Packer, copy_column
from tfstream.schema.rows import LENGTH, RowLayout, Rows, Slot
from tfstream.schema.schema import DECODED_BYTES, Schema, stores_shape
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.example_bytes import Mismatch, first_misfit, integer_arrays, integers, renumbered
from tfstream.tfrecord.codec.fixed_layout import FixedLayoutReader
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.codec.packed_values import column_of
from tfstream.tfrecord.codec.scattered import Scattered
from tfstream.tfrecord.codec.slot_values import Examples, parts_of, stored_parts

_MOST_ESTIMATED = 1024  # the most samples whose decoded size is estimated from earlier samples
_SHAPE_FIELD = Field("int64", (None,))


class Decoder:
    """Decodes the fields of one schema, and ignores other features. The columns share no memory with the records.

    Raises `BadRecord` for a damaged record and `Mismatch`, a `SchemaError`, for one that does not fit.
    The encoded fields whose keys are in `packed` are not unpacked: each gives an object column of its stored `bytes`,
    with None where a record has the field's default.
    """

    def __init__(self, schema: Schema, *, packed: Collection[str] = ()) -> None:
        self.schema = schema
        self._packed = frozenset(packed)
        self.layout = RowLayout(schema)
        self._slots: dict[str, list[Slot]] = {}  # of each field: any that hold its shape, and then its values
        for slot in self.layout.slots:
            self._slots.setdefault(slot.key, []).append(slot)
        self._fast_path = FixedLayoutReader(self.layout)
        self._packer: Packer | None = None

    def decode(self, records: Records | Scattered) -> Columns:
        return self.decode_into(records, None)

    def decode_into(self, records: Records | Scattered, into: Columns | None) -> Columns:
        """Fills these contiguous columns, which have a row for each record. With None, makes new ones."""
        found = self._fast_path.read(records, into)
        if found is None:
            columns = self._reference(records)
            for key, column in (into or {}).items():
                column[:] = columns[key]
            return into or columns
        if isinstance(records, Scattered):
            records.confirm()
        columns, rest = found
        if rest:
            with renumbered(rest):
                for key, column in self._reference(records.take(rest)).items():
                    columns[key][rest] = column
        return columns

    def rows(self, records: Records) -> Rows:
        """The records as rows. Packed values pass through untouched."""
        if not self.layout.tail:
            columns = self.decode(records)
            heads = np.empty((len(records), self.layout.head_size), np.uint8)
            for slot in self.layout.slots:
                copy_column(heads[:, slot.offset : slot.offset + slot.size], columns[slot.key])
            return Rows(heads.reshape(-1).data, len(records))
        framing.check(records)
        examples = Examples(records)
        fields = [self._row_parts(key, examples) for key in self.schema.fields]
        pieces = [parts[side] for row in zip(*fields, strict=True) for side in (0, 1) for parts in row]
        return self.layout.parse(b"".join(pieces), len(records))

    def _reference(self, records: Records | Scattered) -> Columns:
        if isinstance(records, Scattered):
            records = records.collect()
        framing.check(records)
        examples = Examples(records)
        return {key: self._column(key, examples) for key in self.schema.fields}

    def _parts(self, key: str, examples: Examples) -> tuple[list[Any], list[Shape]]:
        """Each record's part for a field, with None for its default, and each value's shape."""
        field = self.schema.fields[key]
        slots = self._slots[key]
        parts = parts_of(slots[-1], field, examples)
        if field.default is ...:
            for index, part in enumerate(parts):
                if part is None:
                    raise _missing(slots[-1].feature, examples.maps()[index], index)
        shapes = [field.shape] * len(parts)
        names = field.shape_from or [slot.feature for slot in slots[:-1]]
        if names:
            shape_slots = [Slot(key, name, "int", _SHAPE_FIELD.dtype, None, 0, 0) for name in names]
            sizes = [parts_of(slot, _SHAPE_FIELD, examples) for slot in shape_slots]
            for index, stored in enumerate(zip(*sizes, strict=True)):
                if parts[index] is not None:
                    if None in stored:
                        raise _missing(names[stored.index(None)], examples.maps()[index], index)
                    shapes[index] = _stored_shape(key, field, stored, index)
        return parts, shapes

    def _column(self, key: str, examples: Examples) -> Array:
        field = self.schema.fields[key]
        slot = self._slots[key][-1]
        if key in self._packed:
            return objects(None if part is None else bytes(part) for part in self._parts(key, examples)[0])
        if field.shape == (None,) and not (is_text(field) or is_packed(field) or field.shape_from):
            runs = stored_parts(slot, field, examples)
            # Fast path for vectors of numbers. The loop below handles one that is absent or of a wrong size.
            if slot.kind == "int" and not any(run is None for run in runs):
                return objects(integer_arrays(slot.feature, runs, slot.dtype))
            if not any(run is None or len(run) % slot.dtype.itemsize for run in runs):
                return objects([np.frombuffer(run, slot.dtype).copy() for run in runs])
        shape: Any = (len(examples.records), *field.shape)
        if slot.kind == "int" and slot.count == 1 and examples.table:
            values = examples.table.padded_scalars(slot.feature)
            if values is not None and first_misfit(values, slot.dtype) is None:
                return values.astype(slot.dtype).reshape(shape)
        if slot.kind == "int" and slot.count:
            # Fast path for integers of fixed shape, if each record has the right number of them.
            runs = [run or b"" for run in stored_parts(slot, field, examples)]
            pieces = list(integers(slot.feature, runs, slot.dtype))
            if pieces and all(edges == list(range(0, len(edges) * slot.count, slot.count)) for _, edges in pieces):
                return (pieces[0][0] if len(pieces) == 1 else np.concatenate([p for p, _ in pieces])).reshape(shape)
        parts, shapes = self._parts(key, examples)
        if slot.count is not None:
            return _joined(self._sized(slot, parts), slot.size).view(field.dtype).reshape(shape)
        # Single strings need no array of their own.
        if field.dtype.kind == "S" and not field.shape and field.encoding != "tensor":
            return objects(field.default.item() if part is None else bytes(part) for part in parts)
        if field.dtype.kind == "U" and not field.shape and field.encoding != "tensor":
            with contextlib.suppress(UnicodeDecodeError):  # the loop below finds the record
                return objects([field.default.item() if part is None else str(part, "utf-8") for part in parts])
        unpack = _strings if is_text(field) and field.encoding != "tensor" else encoding_of(field).unpack
        return column_of(key, field, parts, shapes, unpack)

    def _sized(self, slot: Slot, parts: list[Any]) -> list[Any]:
        """The parts of a slot of fixed size, with defaults filled in."""
        field = self.schema.fields[slot.key]
        if field.default is not ...:
            default = default_value(field).tobytes()
            parts = [default if part is None else part for part in parts]
        if set(map(len, parts)) - {slot.size}:
            index, size = next((i, len(part)) for i, part in enumerate(parts) if len(part) != slot.size)
            found = f"{size} bytes" if slot.kind == "raw" else f"{size // slot.dtype.itemsize} values"
            raise Mismatch(
                f"{slot.key}: {found} do not make {field.dtype.name} of shape {field.shape}. "
                "Write None for an axis that varies",
                index,
            )
        return parts

    def _row_parts(self, key: str, examples: Examples) -> list[tuple[Any, Any]]:
        """For each record, the field's bytes in the head and in the tail of its row."""
        field = self.schema.fields[key]
        slot = self._slots[key][-1]
        parts, shapes = self._parts(key, examples)
        if slot.count is not None:
            return [(part, b"") for part in self._sized(slot, parts)]
        result = []
        for part, shape in zip(parts, shapes, strict=True):
            if part is None:
                self._packer = self._packer or Packer(self.schema)
                result.append(self._packer.default(key))
                continue
            data = b"".join([LENGTH.pack(len(item)) + item for item in part]) if slot.kind == "strings" else part
            stored = np.array(shape, np.int64).tobytes() if stores_shape(field) else b""
            result.append((stored + LENGTH.pack(len(data)), data))
        return result


class DecodeBudget:
    """Bounds memory: `count` is how many records to decode at once.

    Compression and defaults can make samples far larger than records. The schema gives the size of every value
    except a packed one of varying shape. Those are measured as they are decoded, starting with a single record.
    """

    def __init__(self, schema: Schema) -> None:
        self._known_bytes = schema.sample_bytes
        self._measured_keys = [key for key, f in schema.fields.items() if None in f.shape and is_packed(f)]
        self._measured_bytes = 0
        self._seen = 0
        self.count = 1 if self._measured_keys else schema.affordable

    def measure(self, columns: Columns) -> None:
        """Updates `count` from columns that were just decoded, which may be those of only some fields."""
        measured = [columns[key] for key in self._measured_keys if key in columns]
        if not measured:
            return
        largest = sum(max((value.nbytes for value in column), default=0) for column in measured)
        self._measured_bytes = max(largest, self._measured_bytes * 9 // 10)
        self._seen += len(measured[0])
        affordable = DECODED_BYTES // (self._known_bytes + self._measured_bytes + 1)
        self.count = max(1, min(affordable, 4 * self._seen, _MOST_ESTIMATED))


def _joined(parts: list[Any], size: int) -> Array:
    """Parts of `size` bytes each, as one writable array. Large ones are copied only once."""
    if size < framing.LARGE_RECORD:
        return np.frombuffer(b"".join(parts), np.uint8).copy()
    data = np.empty((len(parts), size), np.uint8)
    for row, part in zip(data, parts, strict=True):
        row[:] = np.frombuffer(part, np.uint8)
    return data.reshape(-1)


def _missing(key: str, present: Any, index: int) -> Mismatch:
    if key in present:
        return Mismatch(f"{key}: holds no value. Give the field a default, or an axis that varies", index)
    names = ", ".join(map(repr, sorted(present))) or "none"
    return Mismatch(f"{key}: no such feature, and the field has no default. The features are {names:.1000}", index)


def _stored_shape(key: str, field: Field, stored: tuple[Any, ...], index: int) -> Shape:
    """A value's shape, from features that hold either every axis or only the axes that vary."""
    sizes = np.frombuffer(b"".join([part or b"" for part in stored]), np.int64).tolist()
    if field.shape_from and len(sizes) == field.shape.count(None):
        sizes = [sizes.pop(0) if n is None else n for n in field.shape]
    try:
        check_shape(field, tuple(sizes))
    except SchemaError as error:
        raise Mismatch(f"{key}: its stored {error}", index) from None
    return tuple(sizes)


def _strings(field: Field, part: Any, shape: Shape) -> Array:
    items = part if field.shape else [bytes(part)]
    known = math.prod(n for n in shape if n is not None)
    if len(items) % known if None in shape else len(items) != known:
        raise SchemaError(f"{len(items)} values do not make the shape {shape}")
    try:
        values = objects([item.decode() for item in items] if field.dtype.kind == "U" else items)
        return values.reshape([-1 if n is None else n for n in shape])
    except UnicodeDecodeError:
        raise SchemaError("not valid UTF-8. Declare it as bytes") from None
    except ValueError:
        raise SchemaError(f"shape {shape} is too large") from None
