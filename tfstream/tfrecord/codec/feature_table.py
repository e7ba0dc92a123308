"""Finds the features of all records of a block at once, with numpy, and copies nothing.

It knows only the usual form: a key, then one packed run or one value. For any other it gives None, and the
records are parsed one by one.
"""

from __future__ import annotations

import numpy as np

from tfstream.schema.batch import Array
from tfstream.schema.rows import Kind
from tfstream.tfrecord.codec.example_bytes import FIRST, SECOND, TAGS
from tfstream.tfrecord.codec.framing import FOOT, HEAD, Records, views

_FEW = 24  # so many records are parsed faster one by one
_ENTRIES = 1024  # of one record; each costs a round of numpy calls

# As arrays, which numpy takes in half the time of scalars.
_ONE, _TWO, _TOPS, _EVEN_DIGITS, _ODD_DIGITS, _LOW_PAIR, _HIGH_PAIR = (
    np.array(word, np.int64) for word in (1, 2, 0x80808080, 0x007F007F, 0x3F803F80, 0x3FFF, 0x3FFF << 14)
)
_OWN = np.array([-1, 0xFF, 0xFFFF, 0xFFFFFF, 0xFFFFFFFF], np.int64)
_OPENING_SIZES = np.array([1 << 40, 2, 3, 4, 5], np.int64)


class FeatureTable:
    """Every map entry of a block of checked records."""

    def __init__(self, records: Records, owners: Array, starts: Array, stops: Array) -> None:
        self.entries = len(owners)
        self._data, self._count, self._owners, self._stops = records.data, len(records), owners, stops
        tags, self._keys, key_stops = _fields(records.data, starts, stops)
        self._key_sizes = key_stops - self._keys
        self._sound = (tags == FIRST[0]) & (key_stops < stops)
        tags, lists, ends = _fields(records.data, key_stops, stops)
        self._sound &= (tags == SECOND[0]) & (ends == stops)
        self._tags, runs, ends = _fields(records.data, lists, stops)
        self._usual = ends == stops
        self._empty = runs == stops
        tags, values, ends = _fields(records.data, runs, stops)
        self._usual &= self._empty | ((tags == FIRST[0]) & (ends == stops))
        self._starts = np.minimum(values, stops)

    @classmethod
    def of(cls, records: Records) -> FeatureTable | None:
        if len(records) <= _FEW:
            return None
        ends = records.sizes.cumsum() - FOOT.size
        tags, positions, stops = _fields(records.data, ends - records.sizes + FOOT.size + HEAD.size, ends)
        if not _all((tags == FIRST[0]) & (stops == ends) & (positions < ends)):
            return None
        owners = np.arange(len(records))
        rounds: list[tuple[Array, Array, Array]] = []
        while len(owners):
            tags, starts, positions = _fields(records.data, positions, ends)
            if not _all((tags == FIRST[0]) & (positions <= ends)) or len(rounds) == _ENTRIES:
                return None
            rounds.append((owners, starts, positions))
            more = positions < ends
            if not _all(more):
                owners, positions, ends = owners[more], positions[more], ends[more]
        table = cls(records, *map(np.concatenate, zip(*rounds, strict=True)))
        return table if _all(table._sound) else None

    def runs(self, key: str, kind: Kind, *, empty: bool) -> list[memoryview] | None:
        """Each record's packed run or single value, if all have one. With `empty`, a run may have no numbers."""
        name = key.encode()
        found = (self._key_sizes == len(name)).nonzero()[0]
        if len(found) < self._count or not name or name.endswith(b"\0") or kind == "strings":
            return None
        names: Array = np.ndarray(len(self._data) - len(name) + 1, f"S{len(name)}", self._data, 0, (1,))
        found = found[names[self._keys[found]] == name]
        order = found[self._owners[found].argsort(kind="stable")]
        if self._owners[order].tobytes() != self._owners[: self._count].tobytes():  # one entry in each record
            return None
        starts, stops = self._starts[order], self._stops[order]
        good = self._usual[order] & (self._tags[order] == TAGS[kind][0])
        if kind == "raw":
            good &= ~self._empty[order]
        else:
            whole = self._data[stops - 1] < 0x80 if kind == "int" else (stops - starts) % 4 == 0
            good &= np.where(starts == stops, empty, whole)
        return views(self._data, starts, stops) if _all(good) else None


def _all(mask: Array) -> bool:
    """`mask.all()`, in a fifth of its time for a short one."""
    return int(np.count_nonzero(mask)) == len(mask)


def _fields(data: Array, positions: Array, ends: Array) -> tuple[Array, Array, Array]:
    """The tag of the protobuf field at each position, and where its bytes start and stop.

    A field that is not wholly before its end is given a stop beyond it. A record's CRC follows every end, so
    the four bytes that are read for a length are always there.
    """
    places = np.minimum(positions, ends - _ONE)
    words = np.ndarray(len(data) - 4, np.uint32, data, 1, (1,))[places].astype(np.int64)
    last = ~words & _TOPS
    own = last ^ (last - _ONE)  # the bits up to the first byte that ends a varint; all of them if none does
    words &= own
    # Close the gaps between the groups of 7 bits, and then between those of 14.
    words = (words & _EVEN_DIGITS) | (words >> _ONE & _ODD_DIGITS)
    words = (words & _LOW_PAIR) | (words >> _TWO & _HIGH_PAIR)
    starts = positions + _OPENING_SIZES.take(_OWN.searchsorted(own))
    return data.take(places), starts, starts + words
