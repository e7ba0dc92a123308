"""Fast path: decodes fields of fixed size by copying from known byte positions, with no parsing.

Two records of one size have the same layout if they agree in every byte outside the values, and in the
continuation bits of their varints. One record of each layout is parsed, and the others are compared with it.
A record is accepted only if its CRCs hold and the reference would read the same values. Nothing here raises.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from tfstream.schema.batch import Array, Columns
from tfstream.schema.dtypes import opaque
from tfstream.schema.field import default_value
from tfstream.schema.rows import RowLayout, Slot
from tfstream.tfrecord.codec import example_bytes, framing, varint
from tfstream.tfrecord.codec.example_bytes import TAGS
from tfstream.tfrecord.codec.feature_table import FeatureTable
from tfstream.tfrecord.codec.framing import CACHE_BYTES, FOOT, HEAD, LARGE_RECORD, OVERHEAD, BadRecord, Records
from tfstream.tfrecord.codec.scattered import Scattered

Selector = slice | Array
"""Selects records, by their first bytes or by their rows in the columns. With a slice, numpy makes no extra copy."""

_LAYOUTS = 32  # the most that one reader remembers
_RECORDS_PER_LAYOUT = 128  # on average, at most one layout is learnt per this many records, in case none repeats
_SMALLEST_GROUP = 6  # in a block of mixed sizes, the reference is faster for a size that has fewer records
_SPARSE = 8  # if under an eighth of a large record is compared, only those bytes are fetched


class FixedLayoutReader:
    """Reads the fields of `row_layout`. With `exact`, it declines records that also have other features."""

    def __init__(self, row_layout: RowLayout, *, exact: bool = False) -> None:
        self.row_layout = row_layout
        self._exact = exact
        self._layouts: list[FixedLayout] = []  # replaced and never changed, because threads may share a reader
        self._credit = _LAYOUTS * _RECORDS_PER_LAYOUT

    def read(self, records: Records | Scattered) -> tuple[Columns, list[int]] | None:
        """The columns, and the numbers of the records whose rows are left unfilled. None if it declines all."""
        sizes = records.sizes
        count = len(sizes)
        if self.row_layout.tail or not count:
            return None
        size = framing.common_size(sizes)
        total = size * count or int(sizes.sum())
        if isinstance(records, Records) and not records.sizes_fit(size):
            return None
        # Columns far larger than the records are allocated only after the reference has checked the records.
        if count * self.row_layout.head_size > 64 * total + CACHE_BYTES:
            return None
        fields: Any = self.row_layout.schema.fields
        columns = {key: np.empty((count, *field.shape), field.dtype) for key, field in fields.items()}
        self._credit = min(self._credit + count, _LAYOUTS * _RECORDS_PER_LAYOUT)
        # Roughly how much of a large record is fetched into temporary arrays: its keys and its varints.
        fetched_bytes = 1024 + sum(slot.size for slot in self.row_layout.slots if slot.kind == "int")
        done = np.zeros(count, bool)
        for group in _groups(records, size, fetched_bytes):
            self._read_group(group, columns, done)
        rest = (~done).nonzero()[0].tolist()
        return (columns, rest) if len(rest) < count else None

    def _read_group(self, group: _Group, columns: Columns, done: Array) -> None:
        """Tries the known layouts, the most recently used first, and then learns new ones."""
        known = [layout for layout in self._layouts if layout.size == group.size]
        while (layout := known.pop(0) if known else self._learn(group)) is not None:
            matching, others = layout.split(group)
            if matching is not None:
                if not layout.copy(matching, columns):
                    return
                done[matching.rows] = True
                self._layouts = [layout, *(other for other in self._layouts if other is not layout)][:_LAYOUTS]
            if others is None:
                return
            group = others

    def _learn(self, group: _Group) -> FixedLayout | None:
        if self._credit < _RECORDS_PER_LAYOUT:
            return None
        self._credit -= _RECORDS_PER_LAYOUT
        start = 0 if isinstance(group.starts, slice) else int(group.starts[0])
        return FixedLayout.learn(group.data[start : start + group.size].copy(), self.row_layout, exact=self._exact)


class _Group(NamedTuple):
    """Records of one size: where they start in `data`, and their rows in the columns."""

    data: Array
    size: int
    starts: Selector
    rows: Selector

    def fetch(self, position: int, size: int) -> Array:
        """An item of `size` bytes from each record. `position` counts from the start of a record."""
        items: Array = np.ndarray(len(self.data) - self.size + 1, opaque(size), self.data, position, (1,))
        return items[self.starts]

    def fetch_bytes(self, position: int, size: int) -> Array:
        """`fetch`, as a `(count, size)` array of bytes."""
        return self.fetch(position, size)[:, None].view(np.uint8)

    def numbered(self) -> tuple[Array, Array]:
        """`starts` and `rows`, as arrays."""
        starts = np.arange(0, len(self.data), self.size) if isinstance(self.starts, slice) else self.starts
        rows = np.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, slice) else self.rows
        return starts, rows

    def where(self, chosen: Array) -> _Group | None:
        starts, rows = self.numbered()
        return _Group(self.data, self.size, starts[chosen], rows[chosen]) if chosen.any() else None


class FixedLayout:
    """Where the values lie in records like `record`. `mask` has the bits that such records share."""

    def __init__(
        self, record: Array, mask: Array, values: list[tuple[Slot, int, int]], defaults: dict[str, Array]
    ) -> None:
        self.size = len(record)
        self._values = values  # each slot with its position, and with the width of its varints or 0
        self._defaults = defaults
        sparse = self.size >= LARGE_RECORD and np.count_nonzero(mask) * _SPARSE < self.size
        self._places = np.flatnonzero(mask) if sparse else None
        self._mask = mask[self._places] if sparse else mask
        self._expected = (record[self._places] if sparse else record) & self._mask
        self._repeated = self._mask, self._expected.tobytes()

    @classmethod
    def learn(cls, record: Array, row_layout: RowLayout, *, exact: bool) -> FixedLayout | None:
        """None if the record has an unusual form, or if its features do not fit the schema."""
        if framing.length_in(record.data) != len(record) - OVERHEAD:
            return None
        table = FeatureTable.parse(Records(record, np.array([len(record)])))
        spans = table.spans() if table else None
        if spans is None or (exact and len(spans) != len(row_layout.slots)):
            return None
        mask = np.full(len(record), 0xFF, np.uint8)
        mask[-FOOT.size :] = 0
        for _, start, stop in spans.values():
            mask[start:stop] = 0
        values = []
        defaults = {}
        for slot in row_layout.slots:
            field = row_layout.schema.fields[slot.key]
            if slot.feature not in spans and field.default is not ...:
                defaults[slot.key] = default_value(field)
                continue
            tag, start, stop = spans.get(slot.feature, (0, 0, 0))
            if tag != TAGS[slot.kind][0]:
                return None
            width = 0
            if slot.kind == "int" and slot.count:
                width = (stop - start) // slot.count
                continuation_bits = (b"\1" * (width - 1) + b"\0") * slot.count
                if width > varint.WIDEST or (record[start:stop] >> 7).tobytes() != continuation_bits:
                    return None
                mask[start:stop] = 0x80
            elif stop - start != slot.size:
                return None
            if slot.count:
                values.append((slot, start, width))
        return cls(record, mask, values, defaults)

    def split(self, group: _Group) -> tuple[_Group | None, _Group | None]:
        """The records that have this layout, and the others."""
        if isinstance(group.starts, slice) and self._matches_all(group.data):
            return group, None
        if self._places is None:
            compared = group.fetch_bytes(0, self.size) & self._mask
        else:
            compared = group.data[np.add.outer(group.starts, self._places)] & self._mask  # type: ignore[arg-type]
        if compared.tobytes() == self._expected.tobytes() * len(compared):
            return group, None
        item = f"S{len(self._mask)}"
        same = compared.view(item)[:, 0] == self._expected.view(item)
        return group.where(same), group.where(~same)

    def _matches_all(self, block: Array) -> bool:
        """Against repeated copies of the mask, numpy runs one long loop, and not a short loop for each record."""
        masks, expected = self._repeated
        if len(masks) < len(block):
            masks = np.tile(self._mask, len(block) // self.size)
            expected = self._expected.tobytes() * (len(block) // self.size)
            self._repeated = masks, expected
        return expected.startswith((block & masks[: len(block)]).data)

    def copy(self, group: _Group, columns: Columns) -> bool:
        """Copies records of this layout into their rows. False if an integer does not fit its field.

        Also False for a bad CRC in large records. The comparison has covered their headers.
        """
        large = []
        for slot, position, width in self._values:
            column = columns[slot.key]
            if width:
                digits = group.fetch_bytes(position, (slot.count or 0) * width)
                numbers = varint.read_padded(digits.reshape(len(digits), -1, width))
                if example_bytes.first_misfit(numbers, slot.dtype) is not None:
                    return False
                column.reshape(len(column), -1)[group.rows] = numbers
            elif slot.size < LARGE_RECORD:
                np.ndarray(len(column), opaque(slot.size), column)[group.rows] = group.fetch(position, slot.size)
            else:
                large.append((position, slot.size, column))
        for key, default in self._defaults.items():
            columns[key][group.rows] = default
        return self.size < LARGE_RECORD or _copy_and_check(group, large)


def _groups(records: Records | Scattered, common_size: int, fetched_bytes: int) -> Iterator[_Group]:
    """Splits records into groups of one size that fit in the cache.

    Large records stay where they are. Small ones are copied together, unless they already lie back to back,
    and are left out unless their CRCs hold.
    """
    data, sizes = records.data, records.sizes
    if isinstance(records, Scattered):
        starts = records.starts
    else:
        starts = np.arange(0, len(data), common_size) if common_size else sizes.cumsum() - sizes
    for numbers in [range(len(sizes))] if common_size else _by_size(sizes):
        size = int(sizes[numbers[0]])
        step = max(CACHE_BYTES // (size if size < LARGE_RECORD else min(size, fetched_bytes)), 1)
        for first in range(0, len(numbers), step):
            part = numbers[first : first + step]
            adjacent = part[-1] - part[0] == len(part) - 1
            rows: Any = slice(part[0], part[-1] + 1) if adjacent else part
            if size >= LARGE_RECORD:
                yield _Group(data, size, starts[rows], rows)
                continue
            if adjacent and isinstance(records, Records):
                block = Records(data[starts[part[0]] : starts[part[-1]] + size], sizes[rows])
            else:
                block = framing.gather(data, starts[rows], sizes[rows])
            try:
                framing.check(block)
            except BadRecord:
                continue
            yield _Group(block.data, size, slice(None, None, size), rows)


def _copy_and_check(group: _Group, large: list[tuple[int, int, Array]]) -> bool:
    """Copies the values at these positions, of these sizes, into these columns. Whether the payloads' CRCs hold.

    Each record is copied and then checked: the copy fetches memory faster, and leaves the record in the cache.
    With index arrays, numpy would copy each value twice.
    """
    source = group.data.data
    targets = [(position, size, np.ndarray(column.nbytes, np.uint8, column).data) for position, size, column in large]
    starts, rows = group.numbered()
    foot = group.size - FOOT.size
    crcs = []
    for start, row in zip(starts.tolist(), rows.tolist(), strict=True):
        for position, size, target in targets:
            target[row * size : (row + 1) * size] = source[start + position : start + position + size]
        crcs.append(crc32c(source[start + HEAD.size : start + foot]))
    return framing.masked(np.array(crcs, np.uint32)).tobytes() == group.fetch(foot, FOOT.size).tobytes()


def _by_size(sizes: Array) -> list[Any]:
    """The record numbers for each size that has enough records."""
    order = sizes.argsort(kind="stable")
    edges = [0, *(np.diff(sizes[order]).nonzero()[0] + 1).tolist(), len(sizes)]
    return [order[start:stop] for start, stop in itertools.pairwise(edges) if stop - start >= _SMALLEST_GROUP]
