"""Rows to framed records.

The features of fixed size have the same bytes around them in every record, because each integer column is
written at one width. So they are a template, with columns copied into it. Other features follow them.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.dtypes import DType, opaque
from tfstream.schema.rows import Buffer, RowLayout, Rows, Slot, split_strings
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec import example_bytes, framing, varint
from tfstream.tfrecord.codec.framing import CACHE_BYTES, FOOT, OVERHEAD, Records

_SPARSE = 2048  # above this size, only the bytes between the values are taken from the template
_PIECE_BYTES = 8 * CACHE_BYTES  # of large records, which would otherwise bear the cost of a piece among too few


class Encoder:
    """Encodes the rows of one schema. The widths of its integers only grow, until `reset`."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.layout = RowLayout(schema)
        self._fixed = [slot for slot in self.layout.slots if slot.count is not None]
        self._integers = [slot for slot in self._fixed if slot.kind == "int" and slot.count and slot.dtype != bool]
        self.reset()

    def reset(self) -> None:
        self._widths = {slot.feature: 1 for slot in self._integers}
        self._template: _Template | None = None

    def encode(self, rows: Rows) -> Records:
        if not rows.count:
            return Records.join([])
        if self.layout.tail:
            return self._varying(rows)
        heads = np.frombuffer(rows.data, np.uint8).reshape(rows.count, self.layout.head_size)
        template = self._template_for(heads)
        data = np.empty((rows.count, template.size), np.uint8)
        sizes = np.empty(rows.count, np.int64)
        sizes.fill(template.size)
        step = max((CACHE_BYTES if template.size <= _SPARSE else _PIECE_BYTES) // template.size, 1)
        for start in range(0, rows.count, step):
            block = data[start : start + step]
            template.fill(block, heads[start : start + step])
            framing.sign(Records(block.reshape(-1), sizes[: len(block)]))
        return Records(data.reshape(-1), sizes)

    def _template_for(self, heads: Array) -> _Template:
        for slot in self._integers:
            width = varint.width(_column(heads, slot))
            if slot.count == 1:
                # Odd widths keep a counter in one layout from 128 to two million, for at most one byte.
                width = min(width | 1, varint.WIDEST)
            if width > self._widths[slot.feature]:
                self._widths[slot.feature], self._template = width, None
        if self._template is None:
            self._template = _Template(self._fixed, self._widths, framed=not self.layout.tail)
        return self._template

    def _varying(self, rows: Rows) -> Records:
        # In pieces, so that the temporary arrays of the varints stay in the cache.
        pieces: list[Buffer] = []
        sizes: list[int] = []
        for part in rows.split(_PIECE_BYTES, 4096):
            self._add_pieces(part, pieces, sizes)
        records = Records(np.frombuffer(bytearray().join(pieces), np.uint8), np.array(sizes, np.int64))
        framing.sign(records)
        return records

    def _add_pieces(self, rows: Rows, pieces: list[Buffer], sizes: list[int]) -> None:
        heads, data = self.layout.heads(rows), np.frombuffer(rows.data, np.uint8)
        template = self._template_for(heads)
        columns: list[list[Buffer]] = []
        if template.size:
            block = np.empty((rows.count, template.size), np.uint8)
            template.fill(block, heads)
            columns.append(block.view(opaque(template.size))[:, 0].tolist())
        assert rows.edges is not None
        starts = rows.edges[:-1] + self.layout.head_size
        for slot in self.layout.tail:
            ends = starts + np.ndarray(rows.count, np.uint32, heads, slot.offset, heads.strides[:1])
            values = _stored(slot, framing.views(data, starts, ends))
            key, kind = itertools.repeat(slot.feature), itertools.repeat(slot.kind)
            columns += [list(map(example_bytes.entry_opening, key, kind, map(len, values))), values]
            starts = ends
        lengths = list(map(sum, zip(*[map(len, column) for column in columns], strict=True)))
        openings = list(map(_record_opening, lengths))
        sizes += [len(opening) + length + FOOT.size for opening, length in zip(openings, lengths, strict=True)]
        pieces += itertools.chain.from_iterable(zip(openings, *columns, itertools.repeat(bytes(FOOT.size))))


class _Template:
    """The features of fixed size at given widths: a whole record if `framed`, or else only their entries."""

    def __init__(self, slots: list[Slot], widths: dict[str, int], *, framed: bool) -> None:
        lengths = [(s.count or 0) * widths.get(s.feature, 1) if s.kind == "int" else s.size for s in slots]
        openings = [example_bytes.entry_opening(s.feature, s.kind, n) for s, n in zip(slots, lengths, strict=True)]
        first = _record_opening(sum(lengths) + sum(map(len, openings))) if framed else b""
        places, position = list(range(len(first))), len(first)
        self._values: list[tuple[Slot, int, int, DType]] = []
        for slot, opening, length in zip(slots, openings, lengths, strict=True):
            places += range(position, position + len(opening))
            position += len(opening) + length
            if length:
                item = opaque(length)
                self._values.append((slot, position - length, widths.get(slot.feature, 1), item))
        self.size = position + (FOOT.size if framed else 0)
        self._places = np.array(places, np.intp)
        self._between = np.frombuffer(b"".join([first, *openings]), np.uint8)
        self._whole = np.zeros(self.size, np.uint8) if self.size <= _SPARSE else None
        if self._whole is not None:
            self._whole[self._places] = self._between

    def fill(self, block: Array, heads: Array) -> None:
        if self._whole is None:
            block[:, self._places] = self._between
        else:
            block[:] = self._whole
        count, here, there = len(block), (self.size,), heads.shape[1:]
        for slot, position, width, item in self._values:
            if slot.dtype.kind == "b":
                np.minimum(heads[:, slot.offset : slot.offset + slot.size], 1, out=block[:, position:][:, : slot.size])
            elif slot.kind == "int":
                shape = (width, count, slot.count or 0)
                digits: Array = np.ndarray(shape, np.uint8, block, position, (1, self.size, width))
                varint.write_padded(_column(heads, slot), digits)
            else:
                source: Array = np.ndarray(count, item, heads, slot.offset, there)
                np.ndarray(count, item, block, position, here)[...] = source


def _column(heads: Array, slot: Slot) -> Array:
    strides = (heads.shape[1], slot.dtype.itemsize)
    return np.ndarray((len(heads), slot.count or 0), slot.dtype, heads, slot.offset, strides)


@functools.lru_cache(maxsize=8192)
def _record_opening(length: int) -> bytes:
    """A record up to its entries, which take `length` bytes."""
    opening = example_bytes.opening(example_bytes.FIRST, length)
    if len(opening) + length > limits.RECORD_BYTES:
        raise SchemaError(
            f"a record of {len(opening) + length + OVERHEAD} bytes is over the limit of {limits.RECORD_BYTES}. "
            "Split the sample"
        )
    return framing.head(len(opening) + length) + opening


def _stored(slot: Slot, values: list[memoryview]) -> list[Buffer]:
    """The values of a slot of varying size, as their lists hold them."""
    if slot.kind == "strings":
        return [example_bytes.string_list(split_strings(value)) for value in values]
    if slot.kind != "int":
        return list(values)
    numbers = np.frombuffer(b"".join(values), np.uint8 if slot.dtype == bool else slot.dtype)
    edges = np.array([0, *itertools.accumulate(map(len, values))]) // slot.dtype.itemsize
    data, edges = varint.encode(numbers != 0 if slot.dtype == bool else numbers, edges)
    return list(framing.views(data, edges[:-1], edges[1:]))
