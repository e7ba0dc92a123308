"""Encodes rows as framed Examples.

An integer column is written with varints of one width, so the features of fixed size have the same bytes around
them in every record. They form a template that columns are copied into. After it come the integer arrays that
`padding` leaves unpadded, and then the features of varying size.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.dtypes import opaque
from tfstream.schema.rows import Buffer, RowLayout, Rows, Slot, split_strings
from tfstream.schema.schema import Schema
from tfstream.tfrecord.codec import example_bytes, framing, varint
from tfstream.tfrecord.codec.framing import CACHE_BYTES, FOOT, LARGE_RECORD, OVERHEAD, Records
from tfstream.tfrecord.codec.padding import SHORTEST, Padding, Widths

_PIECE_BYTES = 8 * CACHE_BYTES  # for large records, so that enough of them share the fixed cost of a piece


class Encoder:
    """Encodes the rows of one schema. It keeps its integers' widths until `reset`, or until they cost too much."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.layout = RowLayout(schema)
        self._fixed = [slot for slot in self.layout.slots if slot.count is not None]
        self._padding = Padding(self._fixed)
        self.reset()

    def reset(self) -> None:
        self._widths: Widths = {}
        self._templates: dict[bool, _Template] = {}  # at those widths, by `framed`

    def encode(self, rows: Rows) -> Records:
        if not rows.count:
            return Records.join([])
        if not self.layout.tail:
            heads = self.layout.heads(rows)
            self._choose_widths(heads)
            if SHORTEST not in self._widths.values():
                return self._encode_fixed(heads)
        return self._encode_pieces(rows)

    def _encode_fixed(self, heads: Array) -> Records:
        """Fast path: where every field has a fixed size, the template is the whole record."""
        count = len(heads)
        template = self._template(framed=True)
        size = template.size
        data = np.empty((count, size), np.uint8)
        sizes = np.full(count, size)
        step = max((CACHE_BYTES if size < LARGE_RECORD else _PIECE_BYTES) // size, 1)
        for start in range(0, count, step):
            block = data[start : start + step]
            template.fill(block, heads[start : start + step])
            framing.sign(Records(block.reshape(-1), sizes[: len(block)]))
        return Records(data.reshape(-1), sizes)

    def _choose_widths(self, heads: Array) -> None:
        widths = self._padding.widths(functools.partial(_column, heads), self._widths)
        if widths != self._widths:
            self._widths = widths
            self._templates.clear()

    def _template(self, *, framed: bool) -> _Template:
        if framed not in self._templates:
            slots = [slot for slot in self._fixed if self._widths.get(slot.feature) != SHORTEST]
            self._templates[framed] = _Template(slots, self._widths, framed=framed)
        return self._templates[framed]

    def _encode_pieces(self, rows: Rows) -> Records:
        """The reference, for any schema: joins the pieces of each record."""
        pieces: list[Buffer] = []
        sizes: list[int] = []
        for part in rows.split(_PIECE_BYTES, 4096):  # so that temporary arrays stay in the cache
            self._add_pieces(part, pieces, sizes)
        records = Records(np.frombuffer(bytearray().join(pieces), np.uint8), np.array(sizes, np.int64))
        framing.sign(records)
        return records

    def _add_pieces(self, rows: Rows, pieces: list[Buffer], sizes: list[int]) -> None:
        heads = self.layout.heads(rows)
        data = np.frombuffer(rows.data, np.uint8)
        self._choose_widths(heads)
        template = self._template(framed=False)
        columns: list[list[Buffer]] = []
        if template.size:
            block = np.empty((rows.count, template.size), np.uint8)
            template.fill(block, heads)
            columns.append(block.view(opaque(template.size))[:, 0].tolist())
        for slot in self._fixed:
            if self._widths.get(slot.feature) == SHORTEST:
                edges = np.arange(rows.count + 1) * (slot.count or 0)
                columns += _entries(slot, _varints(_column(heads, slot).reshape(-1), edges))
        starts: Any = None if rows.edges is None else rows.edges[:-1] + self.layout.head_size
        for slot in self.layout.tail:
            ends = starts + np.ndarray(rows.count, np.uint32, heads, slot.offset, heads.strides[:1])
            columns += _entries(slot, _stored(slot, framing.views(data, starts, ends)))
            starts = ends
        lengths = list(map(sum, zip(*[map(len, column) for column in columns], strict=True)))
        openings = list(map(_record_opening, lengths))
        sizes += [len(opening) + length + FOOT.size for opening, length in zip(openings, lengths, strict=True)]
        pieces += itertools.chain.from_iterable(zip(openings, *columns, itertools.repeat(bytes(FOOT.size))))


class _Template:
    """The features of fixed size, at given varint widths: a whole record if `framed`, or else only their entries."""

    def __init__(self, slots: list[Slot], widths: Widths, *, framed: bool) -> None:
        lengths = [(s.count or 0) * widths.get(s.feature, 1) if s.kind == "int" else s.size for s in slots]
        openings = [example_bytes.entry_opening(s.feature, s.kind, n) for s, n in zip(slots, lengths, strict=True)]
        first = _record_opening(sum(lengths) + sum(map(len, openings))) if framed else b""
        position = len(first)
        places = list(range(position))
        self._values: list[tuple[Slot, int, int]] = []  # each slot with its position and its varint width
        for slot, opening, length in zip(slots, openings, lengths, strict=True):
            places += range(position, position + len(opening))
            position += len(opening) + length
            if length:
                self._values.append((slot, position - length, widths.get(slot.feature, 1)))
        self.size = position + (FOOT.size if framed else 0)
        self._places: Array | slice = np.array(places, np.intp)
        self._constants = np.frombuffer(b"".join([first, *openings]), np.uint8)
        if self.size < LARGE_RECORD:  # copying a small record whole is faster than picking out its constant bytes
            whole = np.zeros(self.size, np.uint8)
            whole[self._places] = self._constants
            self._places = slice(None)
            self._constants = whole

    def fill(self, block: Array, heads: Array) -> None:
        """Writes each row of `heads` into a row of `block`."""
        block[:, self._places] = self._constants
        count = len(block)
        for slot, position, width in self._values:
            if slot.dtype.kind == "b":
                np.minimum(heads[:, slot.offset : slot.offset + slot.size], 1, out=block[:, position:][:, : slot.size])
            elif slot.kind == "int":
                shape = (width, count, slot.count or 0)
                digits: Array = np.ndarray(shape, np.uint8, block, position, (1, self.size, width))
                varint.write_padded(_column(heads, slot), digits)
            else:
                source: Array = np.ndarray(count, opaque(slot.size), heads, slot.offset, heads.shape[1:])
                np.ndarray(count, source.dtype, block, position, (self.size,))[...] = source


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
    """The values of a slot of varying size, in the form that a Feature's list stores."""
    if slot.kind == "strings":
        return [example_bytes.string_list(split_strings(value)) for value in values]
    if slot.kind != "int":
        return list(values)
    numbers = np.frombuffer(b"".join(values), np.uint8 if slot.dtype == bool else slot.dtype)
    edges = np.array([0, *itertools.accumulate(map(len, values))]) // slot.dtype.itemsize
    return _varints(numbers != 0 if slot.dtype == bool else numbers, edges)


def _varints(numbers: Array, edges: Array) -> list[Buffer]:
    data, edges = varint.encode(numbers, edges)
    return list(framing.views(data, edges[:-1], edges[1:]))


def _entries(slot: Slot, values: list[Buffer]) -> list[list[Buffer]]:
    """Two pieces of each record: a feature's opening, and its values."""
    return [[example_bytes.entry_opening(slot.feature, slot.kind, len(value)) for value in values], values]
