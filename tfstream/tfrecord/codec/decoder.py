"""Framed records to columns or rows, with every CRC checked.

Records of a layout that repeats are read through a `FixedLayout`. All others are parsed one by one, and that
general path alone decides what is refused.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import CorruptionError, SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encodings import packing
from tfstream.schema.field import Field, Shape, check_shape, default_value, is_text
from tfstream.schema.packer import Packer, copy_column
from tfstream.schema.rows import LENGTH, RowLayout, Rows, Slot
from tfstream.schema.schema import DECODED_BYTES, Schema, stores_shape
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.example_bytes import Mismatch
from tfstream.tfrecord.codec.fixed_layout import FixedLayout
from tfstream.tfrecord.codec.framing import CACHE_BYTES, BadRecord, Records
from tfstream.tfrecord.codec.slot_values import Parsed, parts_of, whole_column

_PATTERNS = 32  # that one decoder keeps
_PRICE = 128  # to learn a pattern takes this many decoded records' worth of credit, so that chaos stays cheap
_GROUP = 6  # fewer records of one size, among others, are parsed faster than they are picked out
_UNSEEN = 1024  # the most samples whose size is guessed from those before them
_SIZES = Field("int64", (None,))

# Until it has freed a larger block, glibc hands the memory of each batch back to the kernel, and the next batch
# faults it in again, which costs as much as decoding it. This block is freed at once, and no page of it is touched.
np.empty(16 * limits.MIB, np.uint8)


class Decoder:
    """Decodes the fields of one schema, and ignores other features.

    Raises `BadRecord` for a damaged record and `Mismatch`, a `SchemaError`, for one that does not fit.
    """

    def __init__(self, schema: Schema, *, exact: bool = False) -> None:
        self._exact = exact
        self.schema = schema
        self.layout = RowLayout(schema)
        self._slots: dict[str, list[Slot]] = {}
        for slot in self.layout.slots:
            self._slots.setdefault(slot.key, []).append(slot)
        # About how much of a large record a pattern passes over more than once: its keys and its varints.
        self._reread = 1024 + sum(slot.size for slot in self.layout.slots if slot.kind == "int")
        self._patterns: list[FixedLayout] = []
        self._credit = _PATTERNS * _PRICE
        self._packer: Packer | None = None

    def decode(self, records: Records) -> Columns:
        framing.check(records)
        if not self.layout.tail:
            return self._fixed(records)
        parsed = Parsed(records)
        return {key: self._column(key, parsed) for key in self.schema.fields}

    def rows(self, records: Records) -> Rows:
        """The records as rows. Packed values pass through untouched."""
        framing.check(records)
        if not self.layout.tail:
            heads = np.empty((len(records), self.layout.head_size), np.uint8)
            for slot, column in zip(self.layout.slots, self._fixed(records).values(), strict=True):
                copy_column(heads[:, slot.offset : slot.offset + slot.size], column)
            return Rows(heads.reshape(-1).data, len(records))
        parsed = Parsed(records)
        columns = [self._row_parts(key, parsed) for key in self.schema.fields]
        pieces = [parts[side] for row in zip(*columns, strict=True) for side in (0, 1) for parts in row]
        return self.layout.parse(b"".join(pieces), len(records))

    def by_patterns(self, records: Records) -> tuple[Columns, list[int]]:
        """Columns of fixed size with the records that match a pattern, and the numbers of those left unfilled.

        CRCs are not checked. With `exact`, a record that has other features matches no pattern.
        """
        count = len(records)
        shapes: Any = self.schema.fields
        result = {key: np.empty((count, *field.shape), field.dtype) for key, field in shapes.items()}
        columns = {slot.key: result[slot.key].reshape(count, slot.count or 0) for slot in self.layout.slots}
        self._credit = min(self._credit + count, _PATTERNS * _PRICE)
        return result, sorted(self._read_patterns(records, columns)) if count else []

    def outgrows(self, records: Records) -> bool:
        """Whether the columns would be so much larger than the records that these must be checked first."""
        return len(records) * self.layout.head_size > 64 * len(records.data) + CACHE_BYTES

    def _fixed(self, records: Records) -> Columns:
        if self.outgrows(records):
            parsed = Parsed(records)
            return {key: self._column(key, parsed) for key in self.schema.fields}
        result, rest = self.by_patterns(records)
        if rest:
            try:
                parsed = Parsed(records if len(rest) == len(records) else records.take(rest))
                for key, column in result.items():
                    column[rest] = self._column(key, parsed)
            except (BadRecord, Mismatch) as error:
                error.index = rest[error.index]
                raise
        return result

    def _read_patterns(self, records: Records, columns: Columns) -> list[int]:
        """Fills in the records that match a pattern. Returns the numbers of the others."""
        data, sizes, rest = records.data, records.sizes, []
        size = records.common_size()
        if size:
            block, step = data.reshape(-1, size), max(CACHE_BYTES // min(size, self._reread), 16)
            for start in range(0, len(block), step):
                part = block[start : start + step]
                rest += self._read_group(part, columns, slice(start, start + len(part)))
            return rest
        order, starts = np.argsort(sizes, kind="stable"), np.cumsum(sizes) - sizes
        for group in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
            size = int(sizes[group[0]])
            if len(group) < _GROUP:
                rest += group.tolist()
                continue
            windows: Array = np.ndarray((len(data) - size + 1, size), np.uint8, data, 0, (1, 1))
            step = max(CACHE_BYTES // size, 1)
            for start in range(0, len(group), step):
                where = group[start : start + step]
                first, last = int(where[0]), int(where[-1])
                if last - first == len(where) - 1:
                    part = data[starts[first] : starts[last] + size].reshape(-1, size)
                    rest += self._read_group(part, columns, slice(first, last + 1))
                else:
                    rest += self._read_group(windows[starts[where]], columns, where)
        return rest

    def _read_group(self, block: Array, columns: Columns, where: slice | Array) -> list[int]:
        """`_read_patterns` for a `(count, size)` array of the records numbered `where`."""
        known = [pattern for pattern in self._patterns if pattern.size == block.shape[1]]
        if known and known[0].matches_all(block) and known[0].read(block, columns, where):
            return []
        numbers = np.arange(where.start, where.stop) if isinstance(where, slice) else where
        while len(numbers):
            pattern = known.pop(0) if known else self._learn(block[0])
            if pattern is None:
                break
            same = pattern.matches(block)
            if same.any():
                if not pattern.read(block[same], columns, numbers[same]):
                    break
                self._patterns = [pattern, *(other for other in self._patterns if other is not pattern)][:_PATTERNS]
                block, numbers = block[~same], numbers[~same]
        rest: list[int] = numbers.tolist()
        return rest

    def _learn(self, record: Array) -> FixedLayout | None:
        if self._credit < _PRICE:
            return None
        self._credit -= _PRICE
        return FixedLayout.learn(record, self.layout, exact=self._exact)

    def _parts(self, key: str, parsed: Parsed) -> tuple[list[Any], list[Shape]]:
        """Each record's part for a field, with None for its default, and each value's shape."""
        field, slots = self.schema.fields[key], self._slots[key]
        parts = parts_of(slots[-1], field, parsed)
        if field.default is ...:
            for index, part in enumerate(parts):
                if part is None:
                    raise _missing(slots[-1].feature, parsed.maps()[index], index)
        shapes = [field.shape] * len(parts)
        names = field.shape_from or [slot.feature for slot in slots[:-1]]
        if names:
            sizes = [parts_of(Slot(key, name, "int", _SIZES.dtype, None, 0, 0), _SIZES, parsed) for name in names]
            for index, stored in enumerate(zip(*sizes, strict=True)):
                if parts[index] is not None:
                    if None in stored:
                        raise _missing(names[stored.index(None)], parsed.maps()[index], index)
                    shapes[index] = _stored_shape(key, field, stored, index)
        return parts, shapes

    def _column(self, key: str, parsed: Parsed) -> Array:
        field, slot = self.schema.fields[key], self._slots[key][-1]
        whole = whole_column(slot, field, parsed)
        if whole is not None:
            return whole
        parts, shapes = self._parts(key, parsed)
        shape: Any = (len(parts), *field.shape)
        if slot.count is not None:
            data = b"".join(self._sized(slot, parts))
            return np.frombuffer(data, field.dtype).reshape(shape).copy()
        if field.dtype.kind == "S" and not field.shape and field.encoding != "tensor":
            return objects(field.default.item() if part is None else bytes(part) for part in parts)
        if field.dtype.kind == "U" and not field.shape and field.encoding != "tensor":
            with contextlib.suppress(UnicodeDecodeError):  # the loop below finds the record
                return objects([field.default.item() if part is None else str(part, "utf-8") for part in parts])
        values: list[Any] = []
        read = _strings if is_text(field) and field.encoding != "tensor" else packing.unpack
        try:
            for part, own in zip(parts, shapes, strict=True):
                values.append(default_value(field).copy() if part is None else read(field, part, own))
        except SchemaError as error:
            raise Mismatch(f"{key}: {error}", len(values)) from None
        except CorruptionError as error:
            raise BadRecord(f"{key}: {error}", len(values)) from None
        if None in field.shape:
            return objects(values)
        column = np.empty(shape, object if is_text(field) else field.dtype)
        for index, value in enumerate(values):
            column[index, ...] = value
        return column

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

    def _row_parts(self, key: str, parsed: Parsed) -> list[tuple[Any, Any]]:
        """For each record, a field's part of the head and of the tail."""
        field, slot = self.schema.fields[key], self._slots[key][-1]
        parts, shapes = self._parts(key, parsed)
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


class Allowance:
    """`count` is how many records to decode at once. Compression and defaults make samples far larger than records.

    The schema tells the size of all but packed values of varying shape. Those are measured, starting with one.
    """

    def __init__(self, schema: Schema) -> None:
        self._known = schema.sample_bytes
        self._unknown = [key for key, f in schema.fields.items() if None in f.shape and packing.is_packed(f)]
        self._measured = self._seen = 0
        self.count = 1 if self._unknown else schema.affordable

    def measure(self, columns: Columns) -> None:
        """Takes note of what was decoded."""
        if not self._unknown:
            return
        largest = sum(max((value.nbytes for value in columns[key]), default=0) for key in self._unknown)
        self._measured = max(largest, self._measured * 9 // 10)
        self._seen += len(columns[self._unknown[0]])
        self.count = max(1, min(DECODED_BYTES // (self._known + self._measured + 1), 4 * self._seen, _UNSEEN))


def _missing(key: str, present: Any, index: int) -> Mismatch:
    if key in present:
        return Mismatch(f"{key}: holds no value. Give the field a default, or an axis that varies", index)
    names = ", ".join(map(repr, sorted(present))) or "none"
    return Mismatch(f"{key}: no such feature, and the field has no default. The features are {names:.1000}", index)


def _stored_shape(key: str, field: Field, stored: tuple[Any, ...], index: int) -> Shape:
    """A value's shape from the features that hold all of it, or else the axes that vary."""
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
