"""Fast path: decodes fields of fixed size by copying from known byte positions, with no parsing.

Two records of one size have the same layout if they agree in every byte outside the values, and in the
continuation bits of their varints. One record of each layout is parsed, and the others are compared with it.
A record is accepted only if its CRCs hold and the reference would read the same values. Damage raises nothing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from tfstream.schema.batch import Array, Columns
from tfstream.schema.dtypes import DType, opaque
from tfstream.schema.field import default_value
from tfstream.schema.rows import RowLayout, Slot
from tfstream.tfrecord.codec import example_bytes, framing, scratch, varint
from tfstream.tfrecord.codec.feature_table import FeatureTable
from tfstream.tfrecord.codec.framing import CACHE_BYTES, FOOT, HEAD, LARGE_RECORD, OVERHEAD, BadRecord, Records
from tfstream.tfrecord.codec.scattered import Scattered

_LAYOUTS = 32  # the most that one reader remembers
_RECORDS_PER_LAYOUT = 128  # on average, at most one layout is learnt per this many records, in case none repeats
_RECORDS_PER_FAILURE = 1024  # and after a record that has none, such as one of unpadded varints
_SMALLEST_GROUP = 6  # in a block of mixed sizes, the reference is faster for a size that has fewer records
_MANY_SIZES = 8  # small records of more sizes, as compressed values give, need the reference anyway
_SMALLEST_AMONG_MANY = 48  # and then it is faster for a size that has fewer records than this
_MOST_INTEGER_BYTES = 64 << 20  # in one record; the reference decodes more in pieces, with no large temporary arrays
_GATHERED_RECORD = 16 << 10  # a smaller scattered record is copied twice, which costs less than a Python call for it
_GATHERED_BYTES = 4 << 20  # at a time, so that the second copy finds them in the last cache
_SPARSE = 8  # if under an eighth of a large record is compared, only those bytes are fetched


class FixedLayoutReader:
    """Reads the fields of `row_layout`. With `exact`, it declines records that also have other features."""

    def __init__(self, row_layout: RowLayout, *, exact: bool = False) -> None:
        self.row_layout = row_layout
        self._exact = exact
        self._forms: list[Any] = [(key, field.shape, field.dtype) for key, field in row_layout.schema.fields.items()]
        self._layouts: list[FixedLayout] = []  # replaced and never changed, because threads may share a reader
        self._credit = _LAYOUTS * _RECORDS_PER_LAYOUT
        # Roughly how much of a large record is fetched into temporary arrays: its keys and its varints.
        self._fetched_bytes = 256 + sum(slot.size for slot in row_layout.slots if slot.kind == "int")

    def read(self, records: Records | Scattered, into: Columns | None = None) -> tuple[Columns, list[int]] | None:
        """The columns, and the numbers of the records whose rows are left unfilled. None if it declines all."""
        count = len(records.sizes)
        if self.row_layout.tail or not count or self._fetched_bytes > _MOST_INTEGER_BYTES:
            return None
        size = framing.common_size(records.sizes)
        if isinstance(records, Records) and not records.sizes_fit(size):
            return None
        # Columns far larger than the records are allocated only after the reference has checked the records.
        if count * self.row_layout.head_size > 64 * (size * count or int(records.sizes.sum())) + CACHE_BYTES:
            return None
        empty: Any = scratch.empty if count * self.row_layout.head_size > CACHE_BYTES // 2 else np.empty
        columns = into or {key: empty((count, *shape), dtype) for key, shape, dtype in self._forms}
        self._credit = min(self._credit + count, _LAYOUTS * _RECORDS_PER_LAYOUT)
        copied = [rows for group in self._groups(records, size) for rows in self._read_group(group, columns)]
        if len(copied) == 1 and isinstance(copied[0], slice) and copied[0] == slice(0, count):
            return columns, []
        unfilled = np.ones(count, bool)
        for rows in copied:
            unfilled[rows] = False
        return (columns, unfilled.nonzero()[0].tolist()) if copied else None

    def _groups(self, records: Records | Scattered, common_size: int) -> Iterator[_Group]:
        """Splits records into groups of one size that fit in the cache.

        Large records stay where they are. Small ones are gathered into a block, which is left out if a CRC fails.
        """
        data, sizes = records.data, records.sizes
        all_numbers: list[Any] = [range(len(sizes))] if common_size else _by_size(sizes)
        for numbers in all_numbers:
            low = int(numbers[0])
            count = len(numbers)
            size = common_size or int(sizes[low])
            if self._credit < _RECORDS_PER_LAYOUT and all(layout.size != size for layout in self._layouts):
                continue
            adjacent = numbers[-1] - low == count - 1  # then slices take the place of index arrays
            chosen = slice(low, low + count) if adjacent else numbers
            starts = None
            if adjacent and isinstance(records, Records):
                block = records.slice(low, low + count).data
                try:
                    if size < LARGE_RECORD:
                        framing.check(Records(block, sizes[chosen]))
                except BadRecord:
                    continue
            elif LARGE_RECORD <= size < _GATHERED_RECORD and isinstance(records, Scattered):
                yield from _gathered(records, size, numbers)
                continue
            elif size < LARGE_RECORD:
                block = framing.at_each_byte(data, opaque(size))[records.starts[chosen]].view(np.uint8)
                if not framing.intact_copy(block, size):
                    continue
            else:
                starts = records.starts[chosen]
            step = max(CACHE_BYTES // (size if size < LARGE_RECORD else min(size, self._fetched_bytes)), 1)
            for first in range(0, count, step):
                last = min(first + step, count)
                rows = slice(low + first, low + last) if adjacent else numbers[first:last]
                if starts is None:
                    yield _Group(block[first * size : last * size], size, None, rows)
                else:
                    yield _Group(data, size, starts[first:last], rows)

    def _read_group(self, group: _Group, columns: Columns) -> Iterator[slice | Array]:
        """Yields the rows that it fills. Tries the known layouts, the most recently used first, and then new ones."""
        known = [layout for layout in self._layouts if layout.size == group.size]
        while (layout := known.pop(0) if known else self._learn(group)) is not None:
            matching, others = layout.split(group)
            if matching is not None:
                if not layout.copy(matching, columns):
                    return
                yield matching.rows
                self._layouts = [layout, *[other for other in self._layouts if other is not layout]][:_LAYOUTS]
            if others is None:
                return
            group = others

    def _learn(self, group: _Group) -> FixedLayout | None:
        if self._credit < _RECORDS_PER_LAYOUT:
            return None
        start = 0 if group.starts is None else int(group.starts[0])
        layout = FixedLayout.learn(group.data[start : start + group.size], self.row_layout, exact=self._exact)
        self._credit -= _RECORDS_PER_LAYOUT if layout else _RECORDS_PER_FAILURE
        return layout


class _Group(NamedTuple):
    """Records of one size. They start at the bytes `starts` of `data`, or else `data` holds them back to back."""

    data: Array
    size: int
    starts: Array | None
    rows: slice | Array  # in the columns
    checked: bool = False  # the CRCs of large records, which are otherwise checked as they are copied

    def fetch(self, position: int, dtype: DType) -> Array:
        """The item at this byte of each record."""
        data, size, starts = self[:3]
        if starts is None:
            return np.ndarray(len(data) // size, dtype, data, position, (size,))
        items: Array = np.ndarray(len(data) - size + 1, dtype, data, position, (1,))[starts]
        return items

    def numbered(self) -> tuple[Array, Array]:
        """`starts` and `rows`, as arrays."""
        starts = np.arange(0, len(self.data), self.size) if self.starts is None else self.starts
        rows = np.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, slice) else self.rows
        return starts, rows

    def where(self, chosen: Array) -> _Group | None:
        starts, rows = self.numbered()
        return _Group(self.data, self.size, starts[chosen], rows[chosen], self.checked) if chosen.any() else None


class FixedLayout:
    """Where the values lie in records like `record`. `shared` has the bits that such records have in common."""

    def __init__(
        self,
        record: Array,
        shared: list[tuple[int, int, int]],
        values: list[tuple[Slot, int, DType]],
        defaults: Columns,
    ) -> None:
        self.size = len(record)
        self._values = values  # each slot with its position, and with the dtype of its stored bytes
        self._defaults = defaults
        sparse = self.size >= LARGE_RECORD and sum(stop - start for start, stop, _ in shared) * _SPARSE < self.size
        self._places = np.concatenate([np.arange(start, stop) for start, stop, _ in shared]) if sparse else None
        self._mask = np.zeros(self.size if self._places is None else len(self._places), np.uint8)
        filled = 0
        for start, stop, bits in shared:
            self._mask[filled if sparse else start :][: stop - start] = bits
            filled += stop - start
        self._expected = (record if self._places is None else record[self._places]) & self._mask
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
        varints = set()
        values = []
        defaults = {}
        for slot in row_layout.slots:
            field = row_layout.schema.fields[slot.key]
            if slot.feature not in spans and field.default is not ...:
                defaults[slot.key] = default_value(field)
                continue
            tag, start, stop = spans.get(slot.feature, (0, 0, 0))
            if tag != example_bytes.TAGS[slot.kind][0]:
                return None
            if slot.kind == "int" and slot.count:
                width = (stop - start) // slot.count
                continuation_bits = (b"\1" * (width - 1) + b"\0") * slot.count
                if width > varint.WIDEST or (record[start:stop] >> 7).tobytes() != continuation_bits:
                    return None
                varints.add(start)
                values.append((slot, start, np.dtype((np.uint8, (slot.count, width)))))
            elif stop - start != slot.size:
                return None
            elif slot.count:
                values.append((slot, start, opaque(slot.size)))
        shared = []  # the ranges of bytes that such records have in common, each with the mask of those bits
        position = 0
        for _, start, stop in sorted(spans.values(), key=lambda span: span[1]):
            shared += [(position, start, 0xFF), *([(start, stop, 0x80)] if start in varints else [])]
            position = stop
        return cls(record, [*shared, (position, len(record) - FOOT.size, 0xFF)], values, defaults)

    def split(self, group: _Group) -> tuple[_Group | None, _Group | None]:
        """The records that have this layout, and the others."""
        if self._places is None:
            compared = group.data if group.starts is None else group.fetch(0, opaque(self.size)).view(np.uint8)
        elif group.starts is None:
            compared = group.data.reshape(-1, self.size).take(self._places, axis=1).ravel()
        else:
            compared = group.data[np.add.outer(group.starts, self._places).ravel()]
        # Against repeated copies of the mask, numpy runs one long loop, and not a short loop for each record.
        masks, expected = self._repeated
        if len(masks) < len(compared):
            count = len(compared) // len(self._mask)
            masks, expected = self._repeated = np.tile(self._mask, count), self._expected.tobytes() * count
        compared = np.bitwise_and(compared, masks[: len(compared)], scratch.temporary(len(compared)))
        if expected.startswith(compared.data):
            return group, None
        item = f"S{len(self._mask)}"
        same = compared.view(item) == self._expected.view(item)
        return group.where(same), group.where(~same)

    def copy(self, group: _Group, columns: Columns) -> bool:
        """Copies records of this layout into their rows. False if an integer does not fit, or a CRC fails."""
        large = []
        for slot, position, stored in self._values:
            column = columns[slot.key]
            if slot.kind == "int":
                numbers = varint.read_padded(group.fetch(position, stored))
                if example_bytes.first_misfit(numbers, slot.dtype) is not None:
                    return False
                column.reshape(-1, numbers.shape[1])[group.rows] = numbers
            elif slot.size < LARGE_RECORD or group.starts is None or group.checked:
                np.ndarray(len(column), stored, column)[group.rows] = group.fetch(position, stored)
            else:  # with an index array, numpy would copy it twice
                large.append((position, slot.size, np.ndarray(column.nbytes, np.uint8, column).data))
        for key, default in self._defaults.items():
            columns[key][group.rows] = default
        return self.size < LARGE_RECORD or group.checked or _copy_and_check(group, large)


def _gathered(records: Scattered, size: int, numbers: range | Array) -> Iterator[_Group]:
    """Copies of these records, a block at a time. A block is left out if a CRC fails."""
    items = framing.at_each_byte(records.data, opaque(size))
    step = math.ceil(len(numbers) / math.ceil(len(numbers) * size / _GATHERED_BYTES))
    for first in range(0, len(numbers), step):
        part = numbers[first : first + step]
        rows: Any = slice(int(part[0]), int(part[-1]) + 1) if part[-1] - part[0] == len(part) - 1 else part
        block = items[records.starts[rows]].view(np.uint8)
        if framing.intact_copy(block, size):
            yield _Group(block, size, None, rows, checked=True)


def _copy_and_check(group: _Group, large: list[tuple[int, int, memoryview]]) -> bool:
    """Copies the values at these positions, of these sizes, into these columns. Whether the payloads' CRCs hold.

    Each record is copied and then checked: the copy fetches memory faster, and leaves the record in the cache.
    The comparison with the layout has already checked the headers.
    """
    source = group.data.data
    starts, rows = group.numbered()
    foot = group.size - FOOT.size
    crcs = []
    for start, row in zip(starts.tolist(), rows.tolist(), strict=True):
        for position, size, target in large:
            target[row * size : (row + 1) * size] = source[start + position : start + position + size]
        crcs.append(crc32c(source[start + HEAD.size : start + foot]))
    return framing.masked(np.array(crcs, np.uint32)).tobytes() == group.fetch(foot, opaque(FOOT.size)).tobytes()


def _by_size(sizes: Array) -> list[Array]:
    """The record numbers for each size that has enough records, the commonest size first."""
    order = sizes.argsort(kind="stable")
    edges = [0, *(np.diff(sizes[order]).nonzero()[0] + 1).tolist(), len(sizes)]
    many = len(edges) - 1 > _MANY_SIZES and sizes[order[-1]] < LARGE_RECORD
    smallest = _SMALLEST_AMONG_MANY if many else _SMALLEST_GROUP
    groups = [order[start:stop] for start, stop in itertools.pairwise(edges) if stop - start >= smallest]
    return sorted(groups, key=len, reverse=True)
