"""Reads records that have the byte layout of one that was parsed before, by strided views.

Two records of one size have the same layout if they agree in every byte outside the values, and in the
continuation bits of their varints. A pattern accepts only what the general path would read the same way.
"""

from __future__ import annotations

import numpy as np

from tfstream.schema.batch import Array
from tfstream.schema.dtypes import opaque
from tfstream.schema.field import default_value
from tfstream.schema.rows import RowLayout, Slot
from tfstream.tfrecord.codec import example_bytes, varint
from tfstream.tfrecord.codec.framing import CACHE_BYTES, FOOT, HEAD

_FEW = 16
_SPARSE = 8  # where fewer than one byte in so many is compared, those bytes are gathered first


class FixedLayout:
    """The layout of one record, for a schema whose fields all have a fixed size."""

    def __init__(self, record: Array) -> None:
        self.size = len(record)
        self._values: list[tuple[Slot, int, int]] = []  # with the position, and the width of a varint or 0
        self._defaults: list[tuple[Slot, Array]] = []
        self._places: Array | None = None
        self._mask = self._expected = np.empty(0, np.uint8)
        self._tiled = self._mask, b""

    @classmethod
    def learn(cls, record: Array, layout: RowLayout, *, exact: bool) -> FixedLayout | None:
        """None if the record is of an unusual form, or does not hold just what the schema says."""
        spans = example_bytes.spans(record.data, HEAD.size, len(record) - FOOT.size)
        if spans is None or (exact and len(spans) != len(layout.slots)):
            return None
        pattern, mask = cls(record), np.full(len(record), 0xFF, np.uint8)
        mask[-FOOT.size :] = 0
        for _, start, stop in spans.values():
            mask[start:stop] = 0
        for slot in layout.slots:
            span, field = spans.get(slot.feature.encode()), layout.schema.fields[slot.key]
            if span is None and field.default is not ...:
                pattern._defaults.append((slot, default_value(field).reshape(-1)))
                continue
            if span is None or span[0] != example_bytes.TAGS[slot.kind]:
                return None
            _, start, stop = span
            width = 0
            if slot.kind == "int" and slot.count:
                width, rest = divmod(stop - start, slot.count)
                if rest or not 0 < width <= varint.WIDEST:
                    return None
                if (record[start:stop] >> 7).tobytes() != (b"\1" * (width - 1) + b"\0") * slot.count:
                    return None
                mask[start:stop] = 0x80
            elif stop - start != slot.size:
                return None
            if slot.count:
                pattern._values.append((slot, start, width))
        if np.count_nonzero(mask) * _SPARSE < len(mask):
            pattern._places = np.flatnonzero(mask)
            mask, record = mask[pattern._places], record[pattern._places]
        pattern._mask, pattern._expected = mask, record & mask
        return pattern

    def _compared(self, block: Array) -> Array:
        masked: Array = (block if self._places is None else block.take(self._places, axis=1)) & self._mask
        return masked

    def matches_all(self, block: Array) -> bool:
        if self._places is not None or block.size > CACHE_BYTES or len(block) < _FEW:
            return self._compared(block).tobytes() == self._expected.tobytes() * len(block)
        # Against copies of the mask that lie in a row, numpy has one long loop to run, and not a short one each.
        if len(self._tiled[0]) < block.size:
            self._tiled = np.tile(self._mask, len(block)), self._expected.tobytes() * len(block)
        masks, expected = self._tiled
        return expected.startswith((block.reshape(-1) & masks[: block.size]).data)

    def matches(self, block: Array) -> Array:
        """Which rows of a `(count, size)` array have this layout."""
        item = f"S{len(self._mask)}"
        same: Array = self._compared(block).view(item)[:, 0] == self._expected.view(item)
        return same

    def read(self, block: Array, columns: dict[str, Array], where: slice | Array) -> bool:
        """Copies matching records into `(count, values)` columns. False if an integer does not fit its field."""
        count = len(block)
        for slot, position, width in self._values:
            column = columns[slot.key]
            if width:
                shape = (count, slot.count or 0, width)
                values = varint.read_padded(np.ndarray(shape, np.uint8, block, position, (self.size, width, 1)))
                if example_bytes.first_misfit(values, slot.dtype) is not None:
                    return False
                column[where] = values
            else:
                item = opaque(slot.size)
                np.ndarray(len(column), item, column)[where] = np.ndarray(count, item, block, position, (self.size,))
        for slot, default in self._defaults:
            columns[slot.key][where] = default
        return True
