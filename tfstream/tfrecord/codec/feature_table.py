"""Fast path: locates the features of all records in a block at once, with numpy, and copies nothing.

It reads only the usual form of a map entry: a key, and then one packed run of numbers or one string.
For any other form it returns None, and the caller parses the records with protobuf. Nothing here raises.
"""

from __future__ import annotations

import contextlib

import numpy as np
from google.protobuf.message import DecodeError

from tfstream.limits import KIB, MIB
from tfstream.schema.batch import Array
from tfstream.schema.dtypes import opaque
from tfstream.schema.rows import Kind
from tfstream.tfrecord.codec import example_pb2, varint
from tfstream.tfrecord.codec.example_bytes import FIRST, SECOND, TAGS
from tfstream.tfrecord.codec.framing import FOOT, HEAD, Records, at_each_byte, common_size, views

_FEW = 24  # up to this many records, protobuf is faster
_MOST_ENTRIES = 4096  # in one record; each costs a round of numpy calls
_ROUND_BYTES = 128 * KIB  # protobuf copies about so many in the time of a round
_LARGE_BYTES = 4 * MIB
# As 0-d arrays, which numpy takes in half the time of scalars.
_ONE, _TWO, _TOP_BITS, _EVEN_DIGITS, _ODD_DIGITS, _LOW_PAIR, _HIGH_PAIR = (
    np.array(word, np.int64) for word in (1, 2, 0x80808080, 0x007F007F, 0x3F803F80, 0x3FFF, 0x3FFF << 14)
)
_IS_LIST_TAG = np.array([bytes([tag]) in TAGS.values() for tag in range(256)])
# For a length of no valid width, and of 1 to 4 bytes: the mask of its bits, and its size with the tag before it.
_LENGTH_MASKS = np.array([-1, 0xFF, 0xFFFF, 0xFFFFFF, 0xFFFFFFFF], np.int64)
_OPENING_SIZES = np.array([1 << 40, 2, 3, 4, 5], np.int64)


class FeatureTable:
    """The map entries of a block of Examples. Each array has an item for each entry."""

    def __init__(self, records: Records, owners: Array, starts: Array, stops: Array) -> None:
        data = records.data
        self.entries = len(owners)
        self._records = records
        self._owners = owners  # the numbers of the records
        self._stops = stops
        self._last_asked: tuple[str, Kind, bool] | None = None
        self._last_found: tuple[Array, Array] | None = None
        tags, self._keys, key_stops = _fields(data, starts, stops)
        self._key_sizes = key_stops - self._keys
        self._is_pair = (tags == FIRST[0]) & (key_stops < stops)
        tags, self._features, ends = _fields(data, key_stops, stops)
        self._is_pair &= (tags == SECOND[0]) & (ends == stops)
        self._tags, lists, ends = _fields(data, self._features, stops)
        self._usual = (ends == stops) & _IS_LIST_TAG.take(self._tags)
        tags, values, ends = _fields(data, lists, stops)
        self._usual &= (lists == stops) | ((tags == FIRST[0]) & (ends == stops))
        # An empty bytes_list has no value, which is not the same as one empty value.
        self._tags[(lists == stops) & (self._tags == FIRST[0])] = 0
        self._starts = np.minimum(values, stops)

    @classmethod
    def of(cls, records: Records) -> FeatureTable | None:
        """`parse`, if it pays: for many records, or for large values, which protobuf would copy twice."""
        if len(records) > _FEW:
            return cls.parse(records)
        return cls.parse(records, len(records.data) // _ROUND_BYTES) if len(records.data) > _LARGE_BYTES else None

    @classmethod
    def parse(cls, records: Records, most_entries: int = _MOST_ENTRIES) -> FeatureTable | None:
        """None unless protobuf would accept every record, and each has at least one entry."""
        ends = records.sizes.cumsum() - FOOT.size
        tags, positions, stops = _fields(records.data, records.starts + HEAD.size, ends)
        if not _all((tags == FIRST[0]) & (stops == ends) & (positions < ends)):
            return None
        owners = np.arange(len(records))
        rounds: list[tuple[Array, Array, Array]] = []  # round n has the n-th entry of each record
        while len(owners):
            tags, starts, positions = _fields(records.data, positions, ends)
            if not _all((tags == FIRST[0]) & (positions <= ends)) or len(rounds) == most_entries:
                return None
            rounds.append((owners, starts, positions))
            if not _all(more := positions < ends):
                owners, positions, ends = owners[more], positions[more], ends[more]
        table = cls(records, *map(np.concatenate, zip(*rounds, strict=True)))
        return table if table._is_valid() else None

    def runs(self, key: str, kind: Kind, *, empty: bool) -> list[memoryview] | None:
        """Each record's packed run or single string, if all have one. With `empty`, a run may have no numbers."""
        places = self._places(key, kind, empty=empty)
        return places and views(self._records.data, *places)

    def padded_scalars(self, key: str) -> Array | None:
        """Each record's one integer, unsigned, if all take equally many bytes, as they do when tfstream writes them."""
        places = self._places(key, "int", empty=False)
        if places is None or not 0 < (width := common_size(places[1] - places[0])) <= varint.WIDEST:
            return None
        digits = at_each_byte(self._records.data, opaque(width))[places[0]].view(np.uint8).reshape(-1, 1, width)
        return varint.read_padded(digits)[:, 0] if np.count_nonzero(digits < 0x80) == len(digits) else None

    def _places(self, key: str, kind: Kind, *, empty: bool) -> tuple[Array, Array] | None:
        """Where each of `runs` starts and stops. Remembered, since a caller may try several ways to read them."""
        if (key, kind, empty) != self._last_asked:
            self._last_found = self._find(key, kind, empty=empty)
            self._last_asked = key, kind, empty
        return self._last_found

    def _find(self, key: str, kind: Kind, *, empty: bool) -> tuple[Array, Array] | None:
        data = self._records.data
        count = len(self._records)
        name = key.encode()
        found = (self._key_sizes == len(name)).nonzero()[0]
        if len(found) < count or not name or name.endswith(b"\0") or kind == "strings":
            return None
        found = found[at_each_byte(data, f"S{len(name)}")[self._keys[found]] == name]
        found = found[self._owners[found].argsort(kind="stable")]
        if self._owners[found].tobytes() != self._owners[:count].tobytes():  # unless each record has the key once
            return None
        starts, stops = self._starts[found], self._stops[found]
        good = self._usual[found] & (self._tags[found] == TAGS[kind][0])
        if kind != "raw":
            whole_numbers = data[stops - 1] < 0x80 if kind == "int" else (stops - starts) % 4 == 0
            good &= np.where(starts == stops, empty, whole_numbers)
        return (starts, stops) if _all(good) else None

    def spans(self) -> dict[str, tuple[int, int, int]] | None:
        """For a table of one record, by key: the tag of the list, and where its values start and stop."""
        if not _all(self._usual | (self._features == self._stops)):
            return None
        keys = [str(key, "utf-8") for key in views(self._records.data, self._keys, self._keys + self._key_sizes)]
        spans = zip((self._tags * self._usual).tolist(), self._starts.tolist(), self._stops.tolist(), strict=True)
        return dict(zip(keys, spans, strict=True))

    def _is_valid(self) -> bool:
        """Protobuf also refuses a record for a bad key or a bad Feature that nobody asks for."""
        if not _all(self._is_pair):
            return False
        data = self._records.data
        try:
            for size in set(self._key_sizes.tolist()) - {0}:
                for key in set(at_each_byte(data, f"S{size}")[self._keys[self._key_sizes == size]].tolist()):
                    key.decode()
            for entry in (~self._usual).nonzero()[0].tolist():
                example_pb2.Feature.FromString(data[self._features[entry] : self._stops[entry]].tobytes())
        except (UnicodeDecodeError, DecodeError):
            return False
        return True


def _all(mask: Array) -> bool:
    """`mask.all()`, in a fifth of the time for a short array."""
    return int(np.count_nonzero(mask)) == len(mask)


def _fields(data: Array, positions: Array, ends: Array) -> tuple[Array, Array, Array]:
    """The tag of the protobuf field at each position, and where its bytes start and stop.

    A field that does not lie wholly before its end is given a stop beyond that end. A record's CRC follows every
    end, so the four bytes that are read for a length always exist.
    """
    places = np.minimum(positions, ends - _ONE)
    words = at_each_byte(data[1:], np.uint32)[places].astype(np.int64)
    last_bytes = ~words & _TOP_BITS
    masks = last_bytes ^ (last_bytes - _ONE)  # up to the first byte that ends a varint; -1 if none does
    words &= masks
    # Close the gaps between the groups of 7 bits, and then between those of 14.
    words = (words & _EVEN_DIGITS) | (words >> _ONE & _ODD_DIGITS)
    words = (words & _LOW_PAIR) | (words >> _TWO & _HIGH_PAIR)
    starts = positions + _OPENING_SIZES.take(_LENGTH_MASKS.searchsorted(masks))
    if len(data) >= 1 << 28:  # only then can a length take five bytes
        for index in ((masks < 0) & (positions < ends)).nonzero()[0].tolist():
            with contextlib.suppress(IndexError):
                words[index], starts[index] = varint.length_at(data.data, int(positions[index]) + 1)
    return data.take(places), starts, starts + words
