"""A copy in memory of the scalar fields of one shard's samples, from which its column file is made.

The writer takes the values from the rows that it encodes, so sealing need not read the shard. A copy keeps to a small
share of the shard's bytes: it gives up its longest strings first, and then everything.
"""

from __future__ import annotations

import itertools
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfstream.limits import KIB, MIB
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import is_packed
from tfstream.schema.field import is_text
from tfstream.schema.rows import RowLayout, Rows
from tfstream.schema.schema import Schema
from tfstream.store.policy import holds_weights
from tfstream.tfrecord.codec import framing

SHARE = 20
"""A shard is at least so many times as large as its column file. Otherwise its records are about as quick to read."""
MOST_BYTES = 32 * MIB
LONGEST_STRING = 64 * KIB


@dataclass(frozen=True)
class Scalars:
    """The scalar fields of some samples. `numbers` has a row of bytes for each. Long strings are left out."""

    fields: ScalarFields
    numbers: Array
    strings: dict[str, list[bytes]]

    def slice(self, start: int, stop: int) -> Scalars:
        strings = {key: items[start:stop] for key, items in self.strings.items()}
        return Scalars(self.fields, self.numbers[start:stop], strings)


class ScalarFields:
    """The fields of a schema that a column file can hold: the scalars that no encoding packs."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._layout = RowLayout(schema)
        keys = {key for key, field in schema.fields.items() if not field.shape and not is_packed(field)}
        slots = [slot for slot in self._layout.slots if slot.key in keys and slot.count is not None]
        edges = list(itertools.accumulate((slot.size for slot in slots), initial=0))
        self.numbers = {slot.key: slice(*edges[number : number + 2]) for number, slot in enumerate(slots)}
        """Each number's bytes in a row of `Scalars.numbers`."""
        self.width = edges[-1]
        self.strings = [key for key, field in schema.fields.items() if key in keys and is_text(field)]
        self._places = np.array([slot.offset + byte for slot in slots for byte in range(slot.size)], np.intp)
        tail = self._layout.tail
        self._length_places = np.array([slot.offset + byte for slot in tail for byte in range(4)], np.intp)
        self._in_tail = {slot.key: number for number, slot in enumerate(tail) if slot.key in keys}
        is_small_part = bool(tail) or self.width * SHARE <= self._layout.head_size
        self.may_pay = bool(keys) and is_small_part and not holds_weights(schema)
        """False if the schema alone shows that its shards get no column file."""

    def of_rows(self, rows: Rows) -> Scalars | None:
        """None unless `may_pay`. Of each row, only the bytes that are needed are touched."""
        if not self.may_pay:
            return None
        data = np.frombuffer(rows.data, np.uint8)
        if rows.edges is None:
            return Scalars(self, data.reshape(rows.count, -1).take(self._places, axis=1), {})
        starts = rows.edges[:-1, None]
        strings = {}
        if self.strings:
            lengths = data.take(starts + self._length_places).view("<u4")
            ends = lengths.cumsum(axis=1, dtype=np.int64) + starts + self._layout.head_size
            for key, number in self._in_tail.items():
                own = lengths[:, number]
                if own.max() <= LONGEST_STRING and own.sum() <= max(len(data) // SHARE, 4 * KIB):
                    strings[key] = list(map(bytes, framing.views(data, ends[:, number] - own, ends[:, number])))
        return Scalars(self, data.take(starts + self._places), strings)

    def of_columns(self, columns: Columns, count: int) -> Scalars:
        """`columns` hold all the numbers, and any of the strings."""
        numbers = np.empty((count, self.width), np.uint8)
        for key, place in self.numbers.items():
            numbers[:, place] = np.frombuffer(columns[key].tobytes(), np.uint8).reshape(count, -1)
        strings = {
            key: [item.encode() if isinstance(item, str) else item for item in columns[key]]
            for key in self.strings
            if key in columns
        }
        short = {key: items for key, items in strings.items() if max(map(len, items)) <= LONGEST_STRING}
        return Scalars(self, numbers, short)


class ScalarCopy:
    """Any thread may call it. To read chunks, hold `lock` from the look at `keys` and `count` on."""

    def __init__(self, fields: ScalarFields) -> None:
        self.fields = fields
        self.lock = threading.Lock()
        self.keys = [*fields.numbers, *fields.strings]
        """The fields that it still holds."""
        self.count = self.nbytes = 0
        self._numbers = bytearray()
        self._strings = {key: (array("I", [0]), bytearray()) for key in fields.strings}  # the edges, and the bytes

    def add(self, parts: Sequence[Scalars], most_bytes: int) -> None:
        """Appends samples, and then shrinks."""
        with self.lock:
            for part in parts:
                self.count += len(part.numbers)
                if self.keys:
                    self._numbers += part.numbers.tobytes()
                for key, (edges, data) in list(self._strings.items()):
                    if (items := part.strings.get(key)) is None:
                        self._give_up(key)
                    else:
                        edges.extend(itertools.accumulate(map(len, items), initial=edges.pop()))
                        data += b"".join(items)
        self.shrink(most_bytes)

    def shrink(self, most_bytes: int) -> None:
        """Gives up fields until the rest fit."""
        with self.lock:
            while self._strings and self._size() > most_bytes:
                self._give_up(max(self._strings, key=lambda key: len(self._strings[key][1])))
            if self._size() > most_bytes:
                self.keys = []
                self._numbers = bytearray()
            self.nbytes = self._size()

    def chunk(self, key: str, start: int, stop: int) -> bytes:
        """The values of one field, for the samples with these numbers, in the form that a column file has them."""
        if key in self._strings:
            edges, data = self._strings[key]
            return np.diff(edges[start : stop + 1]).astype("<u4").tobytes() + data[edges[start] : edges[stop]]
        width = self.fields.width
        rows = np.frombuffer(self._numbers, np.uint8, (stop - start) * width, start * width).reshape(-1, width)
        values = rows[:, self.fields.numbers[key]]
        # A row may hold any byte for True, and its record holds 1.
        return (values != 0 if self.fields.schema.fields[key].dtype == bool else values).tobytes()

    def _size(self) -> int:
        return len(self._numbers) + sum(len(edges) * 4 + len(data) for edges, data in self._strings.values())

    def _give_up(self, key: str) -> None:
        self.keys = [other for other in self.keys if other != key]
        del self._strings[key]
