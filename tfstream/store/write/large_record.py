"""A large sample's record, encoded a part at a time while the commit task writes it.

So the sample is in memory once, as its row, and the ingest thread spends no time on it. The bytes are those that a new
`Encoder` makes of the row, unless its padded varints would not fit a record: then they are the shortest ones.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.rows import Buffer, Slot, split_strings
from tfstream.tfrecord.codec import example_bytes, framing, varint
from tfstream.tfrecord.codec.framing import FOOT, OVERHEAD, Records
from tfstream.tfrecord.codec.padding import SHORTEST, Padding

LARGE_ROW = 4 * limits.MIB
"""From this size on, a row becomes a `LargeRecord`."""

_WRITE_BYTES = 2 * limits.MIB
_NUMBERS = 1 << 16  # integers are encoded so many at a time, which stays inside the processor's cache
_KEY_BYTES = 2 * limits.SCHEMA_BYTES  # more than the keys, tags and lengths of any record


class _Feature(NamedTuple):
    slot: Slot
    value: memoryview  # as the row has it
    width: int  # of its varints
    opening: bytes
    length: int  # of the value, as it is stored


class LargeRecord:
    """Stands in for the `Records` of one sample. `values` is from `RowLayout.values`.

    Raises `SchemaError` if the sample's integers make the record too large.
    """

    def __init__(self, values: Iterable[tuple[Slot, memoryview]]) -> None:
        self._values = sorted(values, key=lambda entry: entry[0].count is None)
        self.row_bytes = sum(len(value) for _, value in self._values)
        most = _KEY_BYTES + sum(
            len(value) // slot.dtype.itemsize * varint.WIDEST if _has_varints(slot) else len(value)
            for slot, value in self._values
        )
        # Measuring takes a pass over the integers, so it is left to the commit task unless it could refuse the sample.
        if most > limits.RECORD_BYTES and self.size - OVERHEAD > limits.RECORD_BYTES:
            key = max(self._features, key=lambda feature: feature.length - len(feature.value)).slot.key
            raise SchemaError(
                f"{key}: its integers make a record of {self.size} bytes, which is over the limit of "
                f"{limits.RECORD_BYTES}. A negative one takes 10 bytes. Declare the field with encoding='raw'"
            )

    def __len__(self) -> int:
        return 1

    @functools.cached_property
    def size(self) -> int:
        """With the framing."""
        return OVERHEAD + _payload_bytes(self._features)

    @property
    def sizes(self) -> Array:
        return np.array([self.size], np.int64)

    def slice(self, start: int, stop: int) -> LargeRecord | Records:
        return self if start < stop else Records.join([])

    def drain(self) -> Iterator[list[Buffer]]:
        """Yields the framed record, a few buffers for each write. It lets go of the row, so it works only once."""
        buffers: list[Buffer] = [framing.head(self.size - OVERHEAD)]
        features = self._features
        self._values = []
        del self._features
        crc = waiting = 0
        for part in _payload(features):
            crc = crc32c(part, crc)
            buffers.append(part)
            waiting += len(part)
            if waiting >= _WRITE_BYTES:
                yield buffers
                buffers = []
                waiting = 0
        yield [*buffers, FOOT.pack(int(framing.masked(np.array([crc], np.uint32))[0]))]

    @functools.cached_property
    def _features(self) -> list[_Feature]:
        fixed = {slot: value for slot, value in self._values if slot.count is not None}
        widths = Padding(list(fixed)).widths(lambda slot: np.frombuffer(fixed[slot], slot.dtype)[None], {})
        features = [_measure(slot, value, widths.get(slot.feature, SHORTEST)) for slot, value in self._values]
        features.sort(key=lambda feature: feature.slot.count is None or widths.get(feature.slot.feature) == SHORTEST)
        if _payload_bytes(features) > limits.RECORD_BYTES:
            features = [_measure(slot, value, SHORTEST) for slot, value in self._values]
        return features


def _has_varints(slot: Slot) -> bool:
    return slot.kind == "int" and slot.dtype != bool


def _measure(slot: Slot, value: memoryview, width: int) -> _Feature:
    length = len(value)
    if slot.kind == "strings":
        length = sum(map(len, _string_parts(value)))
    elif _has_varints(slot):
        numbers = np.frombuffer(value, slot.dtype)
        length = varint.total_bytes(numbers) if width == SHORTEST else width * len(numbers)
    return _Feature(slot, value, width, example_bytes.entry_opening(slot.feature, slot.kind, length), length)


def _entry_bytes(features: list[_Feature]) -> int:
    return sum(len(feature.opening) + feature.length for feature in features)


def _payload_bytes(features: list[_Feature]) -> int:
    entries = _entry_bytes(features)
    return len(example_bytes.opening(example_bytes.FIRST, entries)) + entries


def _payload(features: list[_Feature]) -> Iterator[Buffer]:
    yield example_bytes.opening(example_bytes.FIRST, _entry_bytes(features))
    for slot, value, width, opening, _ in features:
        yield opening
        if slot.kind == "int":
            yield from (_varints(numbers, width).data for numbers in _numbers(slot, value))
        elif slot.kind == "strings":
            yield from _string_parts(value)
        else:
            yield from (value[start : start + _WRITE_BYTES] for start in range(0, len(value), _WRITE_BYTES))


def _numbers(slot: Slot, value: memoryview) -> Iterator[Array]:
    numbers = np.frombuffer(value, np.uint8 if slot.dtype == bool else slot.dtype)
    for start in range(0, len(numbers), _NUMBERS):
        part = numbers[start : start + _NUMBERS]
        yield np.minimum(part, 1) if slot.dtype == bool else part


def _varints(numbers: Array, width: int) -> Array:
    if width == SHORTEST:
        return varint.encode(numbers, np.array([0, len(numbers)]))[0]
    digits = np.empty((len(numbers), width), np.uint8)
    varint.write_padded(numbers, digits.T)
    return digits.reshape(-1)


def _string_parts(value: memoryview) -> Iterator[Buffer]:
    """The values of a bytes_list. Short ones are joined, and long ones are not copied."""
    joined = bytearray()
    for item in split_strings(value):
        joined += example_bytes.opening(example_bytes.FIRST, len(item))
        if len(joined) + len(item) < _WRITE_BYTES:
            joined += item
        else:
            yield from (joined, item)
            joined = bytearray()
    yield joined
