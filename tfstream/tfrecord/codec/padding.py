"""Chooses the widths to which integers of a fixed shape are padded.

Padded varints give many records one layout, which is fast to write and to read. But one large or negative number
would widen all the others, so arrays are padded only while the records stay within 15% of the shortest varints.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tfstream.schema.batch import Array
from tfstream.schema.rows import Slot
from tfstream.tfrecord.codec import varint
from tfstream.tfrecord.codec.framing import OVERHEAD

SHORTEST = 0
"""In place of a width: the integers are not padded."""

Widths = dict[str, int]  # by feature

_MOST_PADDING = 0.15
_FEATURE_BYTES = 10  # the least that protobuf puts around a key and its values


class Padding:
    """`slots` are those of fixed size. Only they count towards a record's size."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._integers = [slot for slot in slots if slot.kind == "int" and slot.count and slot.dtype != bool]
        self._counts = {slot.feature: slot.count or 0 for slot in self._integers}
        self._other_bytes = OVERHEAD + sum(
            len(slot.feature) + _FEATURE_BYTES + (0 if slot.feature in self._counts else slot.size) for slot in slots
        )
        self._always_allowed = self._allowed(sum(self._counts.values()))  # even if every integer would fit one byte

    def widths(self, column_of: Callable[[Slot], Array], earlier: Widths) -> Widths:
        """For a block of rows, whose integers `column_of` gives with a row each. Keeps `earlier` widths if it can."""
        needed = {}
        kept = {}
        padded_bytes = 0
        for slot in self._integers:
            width = varint.width(column_of(slot))
            # Odd widths keep a counter in one layout from 128 to two million, for at most one byte.
            needed[slot.feature] = width = min(width | 1, varint.WIDEST) if slot.count == 1 else width
            kept[slot.feature] = width = max(width, earlier.get(slot.feature, 1))
            padded_bytes += width * self._counts[slot.feature]
        if padded_bytes <= self._always_allowed:
            return kept
        columns = {slot.feature: column_of(slot) for slot in self._integers}
        shortest = {name: varint.total_bytes(column) / len(column) for name, column in columns.items()}
        if padded_bytes <= self._allowed(sum(shortest.values())):
            return kept
        # A scalar costs 9 bytes at most, which is not worth the layout.
        padding = {name: n * needed[name] - shortest[name] for name, n in self._counts.items() if n > 1}
        while sum(padding.values()) > _MOST_PADDING * (self._other_bytes + sum(shortest.values())):
            worst = max(padding, key=padding.__getitem__)
            needed[worst] = SHORTEST
            del padding[worst]
        return needed

    def _allowed(self, shortest_bytes: float) -> float:
        """The most bytes for a record's padded integers, given their size as the shortest varints."""
        return shortest_bytes + _MOST_PADDING * (self._other_bytes + shortest_bytes)
