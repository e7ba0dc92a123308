"""Decodes records of fixed shapes where they lie, in any mix of a few layouts, with one copy of each value.

This is only a shortcut: whatever it does not recognise as sound it leaves to `Decoder`, which names the fault.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from crc32c import crc32c

from tfstream.errors import Error
from tfstream.schema.batch import Array, Columns
from tfstream.schema.dtypes import opaque
from tfstream.tfrecord.codec import example_bytes, framing, varint
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.fixed_layout import FixedLayout
from tfstream.tfrecord.codec.framing import CACHE_BYTES, FOOT, HEAD, Records

_MASKED_ZERO, _LEFT, _RIGHT = (np.array(word, np.uint32) for word in (framing.masked_crc(b""), 15, 17))
_FEW_SIZES = 8
_MANY = 64  # fewer large records of one size, side by side, are decoded faster by the decoder
_LARGE = 2048  # from this size on, a CRC call for each record costs less than a copy for one call
_CROWD = 1024  # from so many small records on, those of the usual size are worth decoding apart
_LAYOUTS = 32
_WORDS = 512  # a layout that takes more to compare is mostly integers, which gain nothing here


@dataclass(frozen=True)
class Scattered:
    """Framed records at the bytes `starts` of `data`. No other byte of `data` may be touched."""

    data: Array
    starts: Array
    sizes: Array

    def at(self, starts: Array, sizes: Array) -> Scattered:
        """Other records of the same memory. A subclass keeps its checks of that memory."""
        other = copy.copy(self)
        vars(other).update(starts=starts, sizes=sizes)
        return other

    def items(self, dtype: Any, places: Array) -> Array:
        """The values of `dtype` that start at these bytes."""
        dtype = np.dtype(dtype)
        found: Array = np.ndarray(len(self.data) - dtype.itemsize + 1, dtype, self.data, 0, (1,))[places]
        return found

    def sound(self) -> bool:
        """Whether the CRC of every payload matches."""
        return self._signed(list(map(crc32c, self._payloads())))

    def sound_items(self, size: int, places: Array) -> Array | None:
        """`items` of `size` bytes, one in each record, or None unless the records are `sound`.

        Each record is copied and then checked: the copy fetches memory faster, and leaves it in the cache.
        """
        found, crcs = np.empty(len(places), opaque(size)), []
        source, target = self.data.data, found.view(np.uint8).data
        for start, place, payload in zip(range(0, found.nbytes, size), places.tolist(), self._payloads(), strict=True):
            target[start : start + size] = source[place : place + size]
            crcs.append(crc32c(payload))
        return found if self._signed(crcs) else None

    def _payloads(self) -> list[memoryview]:
        return framing.views(self.data, self.starts + HEAD.size, self.starts + self.sizes - FOOT.size)

    def _signed(self, plain: list[int]) -> bool:
        crcs, stored = np.array(plain, np.uint32), self.items("<u4", self.starts + self.sizes - FOOT.size)
        # Masking rotates a CRC, and adds what it makes of 0.
        return bool((stored == ((crcs >> _LEFT) | (crcs << _RIGHT)) + _MASKED_ZERO).all())

    def collect(self) -> Records:
        """A copy of the records, back to back."""
        starts, sizes = self.starts, self.sizes
        if sizes.tobytes() == sizes[:1].tobytes() * len(sizes):
            return Records(self.items((np.void, int(sizes[0])), starts).view(np.uint8), sizes)
        ends, kinds = sizes.cumsum(), set(sizes.tolist())
        if len(kinds) > _FEW_SIZES:
            pieces = map(self.data.data.__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist()))
            return Records(np.frombuffer(b"".join(pieces), np.uint8), sizes)
        data = np.empty(int(ends[-1]), np.uint8)
        for size in kinds:
            rows, item = sizes == size, np.dtype((np.void, size))
            np.ndarray(len(data) - size + 1, item, data, 0, (1,))[ends[rows] - size] = self.items(item, starts[rows])
        return Records(data, sizes)


def _unmasked_crc(block: Array) -> int:
    """Unmasks each row's last CRC in place. With sound payloads, the block's CRC then depends only on the headers."""
    count, size = block.shape
    feet: Array = np.ndarray(count, np.uint32, block, size - FOOT.size, (size,))
    rotated = feet - _MASKED_ZERO
    np.bitwise_or(rotated << _LEFT, rotated >> _RIGHT, feet)
    crc: int = crc32c(block.data)
    return crc


class _Layout(FixedLayout):
    def __init__(self, record: Array) -> None:
        super().__init__(record)
        self._record = record
        self._crcs: dict[int, int] = {}  # of the last number of records

    def columns(self, block: Array, fields: Any) -> Columns | None:
        """The values in a `(count, size)` array, if all its records are sound and of this layout. It is spoilt."""
        if not self.matches_all(block):
            return None
        columns, count, size = {}, len(block), self.size
        for slot, position, width in self._values:
            field = fields[slot.key]
            if width:
                digits: Array = np.ndarray((count, slot.count or 0, width), np.uint8, block, position, (size, width, 1))
                numbers = varint.read_padded(digits)
                if example_bytes.first_misfit(numbers, slot.dtype) is not None:
                    return None
                values = numbers.astype(field.dtype, "C")
            else:
                values = np.ndarray(count, opaque(slot.size), block, position, (size,)).copy()
            columns[slot.key] = np.ndarray((count, *field.shape), field.dtype, values)
        if count not in self._crcs:
            self._crcs = {count: _unmasked_crc(np.tile(self._record, (count, 1)))}
        return columns if _unmasked_crc(block) == self._crcs[count] else None

    def spans(self) -> dict[str, tuple[int, int]]:
        """For each field with stored values, their position, and the width of a varint or 0."""
        return {slot.key: (position, width) for slot, position, width in self._values}

    def words(self) -> Array:
        """Rows of a position, a mask and a value: the 8-byte words that tell a record of this layout."""
        mask, expected = np.zeros((2, self.size), np.uint8)
        where = slice(None) if self._places is None else self._places
        mask[where], expected[where] = self._mask, self._expected
        places = np.unique(np.minimum(np.flatnonzero(mask) & -8, self.size - 8))
        masks, values = (np.ndarray(self.size - 7, np.int64, part, 0, (1,))[places] for part in (mask, expected))
        return np.stack([places, masks, values])


class Picker:
    """Knows one layout for each record size that it has met."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._layout = layout = decoder.layout
        self._known: dict[int, tuple[_Layout, Array]] = {}
        self._sizes = np.zeros(1, np.int64)
        self._words: Array = np.empty(0, np.int64)
        self._positions = self._widths = self._words
        self._largest = max(range(len(layout.slots)), key=lambda index: layout.slots[index].size, default=0)
        self._useful = not layout.tail and all(slot.count for slot in layout.slots)

    def decode(self, records: Scattered | Records) -> Columns | Records:
        """As `Decoder.decode`, or else the records, for that."""
        if isinstance(records, Scattered):
            if self._useful and (columns := self._alike(records)):
                return columns
            if self._useful and records.sizes[0] >= _LARGE and (columns := self._columns(records, checks=True)):
                return columns
            if self._useful and len(records.sizes) >= _CROWD and (columns := self._by_majority(records)):
                return columns
            records = records.collect()
        sizes = records.sizes
        large = len(sizes) >= _MANY and sizes[0] >= _LARGE
        if not self._useful or not len(sizes) or (not large and records.common_size()):
            return records
        ends = sizes.cumsum()
        if ends[-1] != len(records.data) or sizes.min() < framing.OVERHEAD:
            return records
        placed = Scattered(records.data, ends - sizes, sizes)
        if not large:
            framing.check(records)
        elif not placed.sound():
            return records
        return self._columns(placed) or records

    def _alike(self, records: Scattered) -> Columns | None:
        """Small records of one size, as most draws of a replay are, where the number of numpy calls is the cost."""
        sizes = records.sizes
        count, size = len(sizes), int(sizes[0])
        if size >= _LARGE or count * size > CACHE_BYTES or sizes.tobytes() != sizes[:1].tobytes() * count:
            return None
        if size not in self._known and not self._learn(records, 0):
            return None
        block: Array = np.ndarray((count, size), np.uint8, records.items(opaque(size), records.starts))
        return self._known[size][0].columns(block, self._layout.schema.fields)

    def _by_majority(self, records: Scattered) -> Columns | None:
        """Decodes one block of the usual size, with a stand-in for each other record, and then puts those in."""
        starts, sizes = records.starts, records.sizes
        probes = np.arange(0, len(sizes), len(sizes) // 9)
        usual = probes[sizes[probes].argsort()[len(probes) // 2]]
        others = (sizes != sizes[usual]).nonzero()[0]
        if not 0 < len(others) < len(sizes) // 2:
            return None
        alike = starts.copy()
        alike[others] = starts[usual]
        try:
            columns = self._decoder.decode(records.at(alike, np.full_like(sizes, sizes[usual])).collect())
            rest = self.decode(records.at(starts[others], sizes[others]))
            for key, column in (self._decoder.decode(rest) if isinstance(rest, Records) else rest).items():
                columns[key][others] = column
        except Error:
            return None  # its index is not the record's
        return columns

    def _columns(self, records: Scattered, checks: bool = False) -> Columns | None:
        """With `checks`, the CRCs are checked too, while the largest field is copied."""
        while True:
            kinds = self._sizes.searchsorted(records.sizes)
            known = self._sizes.take(kinds, mode="clip") == records.sizes
            if np.count_nonzero(known) == len(known):
                break
            if not self._learn(records, int(known.argmin())):
                return None
        positions = self._positions.take(kinds, axis=1) + records.starts
        slots, bulk = self._layout.slots, None
        if checks and slots[self._largest].kind != "int":
            bulk = records.sound_items(slots[self._largest].size, positions[self._largest])
        if checks and bulk is None and not records.sound():
            return None
        places, masks, values = self._words.take(kinds, axis=1)
        if (records.items(np.int64, places + records.starts[:, None]) & masks).tobytes() != values.tobytes():
            return None
        columns, count = {}, len(kinds)
        for slot, starts, widths in zip(slots, positions, self._widths, strict=True):
            field: Any = self._layout.schema.fields[slot.key]
            if bulk is not None and slot is slots[self._largest]:
                column = bulk.view(field.dtype)
            elif slot.kind != "int":
                column = records.items((np.void, slot.size), starts).view(field.dtype)
            else:
                column, choices = np.empty((count, slot.count or 0), field.dtype), set(widths.tolist())
                for width in choices:
                    rows = slice(None) if len(choices) == 1 else (widths[kinds] == width).nonzero()[0]
                    digits = records.items((np.void, column.shape[1] * width), starts[rows]).view(np.uint8)
                    numbers = varint.read_padded(digits.reshape(-1, column.shape[1], width))
                    if example_bytes.first_misfit(numbers, slot.dtype) is not None:
                        return None
                    column[rows] = numbers
            columns[slot.key] = column.reshape(count, *field.shape)
        return columns

    def _learn(self, records: Scattered, row: int) -> bool:
        start, size = int(records.starts[row]), int(records.sizes[row])
        record = records.data[start : start + size].copy()
        payload = framing.payload_at(record.data, 0)
        if payload is None or len(payload) + framing.OVERHEAD != size:
            return False
        layout = _Layout.learn(record, self._layout, exact=False)
        if not isinstance(layout, _Layout) or len(self._known) == _LAYOUTS:
            self._useful = False
            return False
        spans, words = layout.spans(), layout.words()
        if len(spans) < len(self._layout.slots) or words.shape[1] > _WORDS:
            self._useful = False
            return False
        self._known[size] = layout, words
        ordered = [self._known[size] for size in sorted(self._known)]
        longest = np.arange(max(words.shape[1] for _, words in ordered))
        self._sizes = np.array(sorted(self._known), np.int64)
        self._words = np.stack([words.take(longest, axis=1, mode="clip") for _, words in ordered], axis=1)
        table = np.array([list(known.spans().values()) for known, _ in ordered], np.int64)
        self._positions, self._widths = np.ascontiguousarray(table.T)
        return True
