"""Checked samples as flat bytes: what producers send, and what the record encoder takes.

A row is a head of fixed size, then a tail. The head has one slot for each feature, in the schema's order
and with no padding: the raw little-endian values, or for a feature of varying size its length in bytes
(u32). The tail is the bytes of those features, in the same order. Rows lie back to back, so merging
messages is a join and trimming one is a slice.
"""

from __future__ import annotations

import codecs
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.dtypes import STR, DType, opaque
from tfstream.schema.encoding_table import is_packed
from tfstream.schema.field import Field, check_shape, is_text
from tfstream.schema.schema import Schema, stores_shape

Buffer = bytes | bytearray | memoryview
Kind = Literal["float", "int", "raw", "strings"]
"""How a slot is stored: a float_list, an int64_list, a bytes_list of one value, or one of many values.
In a row, each value of a "strings" slot follows its length (u32)."""

LENGTH = struct.Struct("<I")
COPY_BYTES = 4096  # a larger array is read in place, which halves the time for a camera's frame
HUGE_BYTES = 4 << 20  # from this size on, numpy asks the kernel for huge pages

_TEXT_BYTES = 1 << 20  # a longer string is checked in parts, since a copy as `str` can be four times its size


@dataclass(frozen=True)
class Slot:
    """One feature's place in the head of a row."""

    key: str  # of the field
    feature: str  # the key in the Example
    kind: Kind
    dtype: DType
    count: int | None  # how many values the head holds; None if it holds a length
    offset: int
    size: int


@dataclass(frozen=True)
class Rows:
    """`count` rows. `edges` holds their `count + 1` boundaries in `data`, or is None if all have one size."""

    data: Buffer
    count: int
    edges: Array | None = None

    def slice(self, start: int, stop: int) -> Rows:
        if start == 0 and stop == self.count:
            return self
        view = memoryview(self.data)
        if self.edges is None:
            size = len(view) // self.count
            return Rows(view[start * size : stop * size], stop - start)
        edges = self.edges[start : stop + 1]
        return Rows(view[edges[0] : edges[-1]], stop - start, edges - edges[0])

    def split(self, max_bytes: int, max_count: int) -> Iterator[Rows]:
        """Consecutive parts within both bounds. A row larger than `max_bytes` is a part of its own."""
        start = 0
        while start < self.count:
            if self.edges is None:
                fit = max_bytes * self.count // len(self.data) if len(self.data) else max_count
            else:
                fit = int(np.searchsorted(self.edges, self.edges[start] + max_bytes, "right")) - 1 - start
            stop = min(start + max(1, min(fit, max_count)), self.count)
            yield self.slice(start, stop)
            start = stop

    def singles(self) -> list[bytes]:
        if self.edges is None and len(self.data):
            rows: list[bytes] = np.frombuffer(self.data, opaque(len(self.data) // self.count)).tolist()
            return rows
        data = bytes(self.data)
        edges = [0] * (self.count + 1) if self.edges is None else self.edges.tolist()
        return [data[start:stop] for start, stop in itertools.pairwise(edges)]

    def largest(self) -> int:
        """The size of the largest row."""
        if self.count == 0:
            return 0
        return len(self.data) // self.count if self.edges is None else int(np.diff(self.edges).max())


class RowLayout:
    """Where each of a schema's features lies in a row. `tail` lists the slots of varying size."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.slots: list[Slot] = []
        self.head_size = 0
        for key, field in schema.fields.items():
            if stores_shape(field):
                self._add(key, f"{key}/shape", "int", np.dtype("int64"), len(field.shape))
            varies = is_text(field) or is_packed(field) or None in field.shape
            count = None if varies else math.prod(n or 0 for n in field.shape)
            self._add(key, f"{key}/value" if stores_shape(field) else key, kind_of(field), field.dtype, count)
        self.tail = [slot for slot in self.slots if slot.count is None]
        lengths = "<"  # the struct format that reads the tail's lengths out of a head
        position = 0
        for slot in self.tail:
            lengths += f"{slot.offset - position}xI"
            position = slot.offset + slot.size
        self._lengths = struct.Struct(lengths)

    def _add(self, key: str, feature: str, kind: Kind, dtype: DType, count: int | None) -> None:
        size = LENGTH.size if count is None else count * dtype.itemsize
        self.slots.append(Slot(key, feature, kind, dtype, count, self.head_size, size))
        self.head_size += size

    def collect(self, rows: Sequence[Buffer]) -> Rows:
        """Single rows as one `Rows`."""
        edges = np.cumsum([0, *map(len, rows)]) if self.tail else None
        return Rows(rows[0] if len(rows) == 1 else b"".join(rows), len(rows), edges)

    def join(self, parts: Sequence[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        edges = None
        if self.tail:
            edges = np.cumsum(np.concatenate([[0], *(np.diff(p.edges) for p in parts if p.edges is not None)]))
        return Rows(b"".join([part.data for part in parts]), sum(part.count for part in parts), edges)

    def heads(self, rows: Rows) -> Array:
        """The rows' heads, as a `(count, head_size)` uint8 array."""
        data = np.frombuffer(rows.data, np.uint8)
        if rows.edges is None or rows.count == 0:
            return data.reshape(rows.count, self.head_size)
        heads: Array = np.lib.stride_tricks.sliding_window_view(data, self.head_size)[rows.edges[:-1]]
        return heads

    def values(self, row: Buffer) -> list[tuple[Slot, memoryview]]:
        """Each slot with its bytes in one valid row."""
        view = memoryview(row)
        return slot_values(self.slots, view[: self.head_size], view[self.head_size :])

    def parse(self, data: Buffer, count: int) -> Rows:
        """Validates untrusted rows. Whatever passes can be encoded as records."""
        if count * self.head_size > len(data) or (not self.tail and count * self.head_size < len(data)):
            raise SchemaError(f"{len(data)} bytes are not {count} rows with a head of {self.head_size} bytes")
        if not self.tail:
            return Rows(data, count)
        view = memoryview(data)
        edges = [0]
        position = 0
        checked = [not self._takes_any_bytes(slot) for slot in self.tail]
        for row in range(count):
            head = position
            strings = 0
            position += self.head_size
            if position > len(view):
                raise SchemaError(f"row {row} of {count} is cut short")
            for slot, check, length in zip(self.tail, checked, self._lengths.unpack_from(view, head), strict=True):
                if position + length > len(view):
                    raise SchemaError(f"row {row} of {count} is cut short in {slot.key}")
                if check:
                    strings += self._check(slot, view[position : position + length], view[head:], strings)
                position += length
            edges.append(position)
        if position != len(view):
            raise SchemaError(f"{len(view) - position} bytes follow the last of {count} rows")
        return Rows(data, count, np.array(edges))

    def _takes_any_bytes(self, slot: Slot) -> bool:
        field = self.schema.fields[slot.key]
        return is_packed(field) or (field.dtype.kind == "S" and not field.shape)

    def _check(self, slot: Slot, value: memoryview, head: memoryview, strings: int) -> int:
        """Returns how many strings the value holds. `strings` came before it in its row."""
        field = self.schema.fields[slot.key]
        if is_text(field):
            size = 0
            unit = 1
            is_str = field.dtype == STR
            try:
                for item in split_strings(value) if field.shape else [value]:
                    size += 1
                    if strings + size > limits.SAMPLE_STRINGS:
                        raise SchemaError(
                            f"{slot.key}: a sample has more strings than the limit of {limits.SAMPLE_STRINGS}. Split it"
                        )
                    if is_str:
                        _decode(item)
            except UnicodeDecodeError:
                raise SchemaError(f"{slot.key}: not valid UTF-8") from None
        else:
            size = len(value)
            unit = field.dtype.itemsize
        shape = field.shape
        if stores_shape(field):
            shape = struct.unpack_from(f"<{len(shape)}q", head, slot.offset - 8 * len(shape))
            try:
                check_shape(field, shape)
            except SchemaError as error:
                raise SchemaError(f"{slot.key}: {error}") from None
        unit *= math.prod(n for n in shape if n is not None)
        if size % unit if None in shape else size != unit:
            raise SchemaError(f"{slot.key}: {len(value)} bytes do not make {field.dtype.name} of shape {shape}")
        return size if slot.kind == "strings" else 0


def kind_of(field: Field) -> Kind:
    if is_text(field) and field.encoding is None:
        return "strings" if field.shape else "raw"
    if field.encoding is not None or stores_shape(field):
        return "raw"
    if field.dtype == np.float32:
        return "float"
    if field.dtype.kind == "b" or (field.dtype.kind in "iu" and (not field.shape or field.dtype.itemsize >= 4)):
        return "int"
    return "raw"


def is_plain_bytes(field: Field) -> bool:
    """Whether the field is one `bytes` value that a row holds unchanged."""
    return field.dtype.kind == "S" and not field.shape and field.encoding is None


def is_plain_vector(field: Field) -> bool:
    """Whether the field is a vector of varying length that a row holds unchanged, if it has the field's dtype."""
    return field.shape == (None,) and not (is_text(field) or field.labels or is_packed(field))


def concatenate(parts: Sequence[Any]) -> Buffer:
    """`b"".join`. A large result is a view of an array, whose huge pages make the copy five times as fast."""
    if sum(memoryview(part).nbytes for part in parts) < HUGE_BYTES:
        return b"".join(parts)
    return np.concatenate([np.frombuffer(part, np.uint8) for part in parts]).data


def array_bytes(array: Array) -> Buffer:
    """An array's values in C order. The result may share the array's memory."""
    if array.nbytes <= COPY_BYTES:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def slot_values(slots: Sequence[Slot], head: Buffer, tail: Buffer) -> list[tuple[Slot, memoryview]]:
    """Each of some adjacent slots with its bytes, out of their part of a head and of a tail."""
    values = []
    position = 0
    for slot in slots:
        value = memoryview(head)[slot.offset - slots[0].offset :][: slot.size]
        if slot.count is None:
            value = memoryview(tail)[position:][: LENGTH.unpack(value)[0]]
            position += len(value)
        values.append((slot, value))
    return values


def _decode(text: memoryview) -> None:
    """Raises `UnicodeDecodeError` unless `text` is UTF-8."""
    while len(text) > _TEXT_BYTES:
        text = text[codecs.utf_8_decode(text[:_TEXT_BYTES], "strict", False)[1] :]
    str(text, "utf-8")


def split_strings(value: memoryview) -> Iterator[memoryview]:
    """The values of a "strings" slot."""
    position = 0
    while position < len(value):
        start = position + LENGTH.size
        position = start + (LENGTH.unpack_from(value, position)[0] if start <= len(value) else 0)
        if position > len(value):
            raise SchemaError("a list of strings is cut short")
        yield value[start:position]
