"""The protobuf wire format of a `tf.train.Example`, and the errors for a payload that cannot be decoded.

An opening is the tags and lengths that come before some values. A run is the bytes of a packed list of numbers.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tfstream.errors import SchemaError
from tfstream.schema import dtypes
from tfstream.schema.batch import Array
from tfstream.schema.rows import Buffer, Kind
from tfstream.tfrecord.codec import example_pb2, varint
from tfstream.tfrecord.codec.framing import BadRecord

FIRST, SECOND = b"\x0a", b"\x12"  # the tags of fields 1 and 2, when a length follows
TAGS: dict[Kind, bytes] = {"raw": FIRST, "strings": FIRST, "float": SECOND, "int": b"\x1a"}
LISTS: dict[Kind, str] = {"raw": "bytes_list", "strings": "bytes_list", "float": "float_list", "int": "int64_list"}

_PIECE_BYTES = 64 * 1024
_LONG_RUN = 4 * _PIECE_BYTES


class Mismatch(SchemaError):
    """Record number `index` of a block is intact, but does not fit the schema."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class NotExample(BadRecord):
    """A record whose CRCs hold, but whose payload is another message. File readers do not report it as damage."""


@contextlib.contextmanager
def renumbered(numbers: Sequence[int]) -> Iterator[None]:
    """For work on a selection of records: an error about item i becomes one about record `numbers[i]`."""
    try:
        yield
    except (BadRecord, Mismatch) as error:
        error.index = numbers[error.index]
        raise


def opening(tag: bytes, length: int) -> bytes:
    """The tag and the length of a protobuf field of `length` bytes."""
    return tag + varint.one(length)


def field(tag: bytes, data: bytes) -> bytes:
    return opening(tag, len(data)) + data


@functools.lru_cache(maxsize=1024)
def list_opening(kind: Kind, length: int) -> bytes:
    """A Feature up to its values. The values of "strings" carry their own tags."""
    inner = b"" if kind == "strings" or (kind != "raw" and not length) else opening(FIRST, length)
    return opening(TAGS[kind], len(inner) + length) + inner


def key_opening(key: str, length: int) -> bytes:
    """A map entry up to its value. TensorFlow's fast parser wants the key first."""
    inner = field(FIRST, key.encode()) + opening(SECOND, length)
    return opening(FIRST, len(inner) + length) + inner


@functools.lru_cache(maxsize=8192)
def entry_opening(key: str, kind: Kind, length: int) -> bytes:
    """A feature's map entry up to its values, which take `length` bytes."""
    inner = list_opening(kind, length)
    return key_opening(key, len(inner) + length) + inner


def string_list(items: Iterable[Buffer]) -> bytes:
    """The values of a bytes_list."""
    return b"".join([piece for item in items for piece in (opening(FIRST, len(item)), item)])


def parse(payloads: Iterable[Buffer], message: Any = example_pb2.Example) -> list[Any]:
    parsed: list[Any] = []
    try:
        for payload in payloads:
            parsed.append(message.FromString(payload))
    except (DecodeError, UnicodeDecodeError):
        raise not_example(len(parsed), message.DESCRIPTOR.name) from None
    return parsed


def not_example(index: int, name: str = "Example") -> NotExample:
    return NotExample(f"it is not a tf.train.{name}. tfstream.tfrecord.records reads any payload", index)


def packed(body: bytes, kind: Kind, index: int) -> bytes:
    """The numbers of a serialized Int64List or FloatList as one packed run, however they were written."""
    run = body[only_field_start(body) :]
    if run and (run[-1] < 0x80 if kind == "int" else len(run) % 4 == 0):
        return run
    try:
        numbers = (example_pb2.Int64List if kind == "int" else example_pb2.FloatList).FromString(body)
    except DecodeError:
        raise not_example(index) from None
    numbers.DiscardUnknownFields()
    body = numbers.SerializeToString()
    return body[only_field_start(body) :]


def only_field_start(message: Buffer) -> int:
    """Where the bytes of field 1 start, if the message holds nothing else. Otherwise the message's length."""
    try:
        length, start = varint.length_at(message, 1)
    except IndexError:
        return len(message)
    return start if message[0] == FIRST[0] and start + length == len(message) else len(message)


def integers(key: str, runs: Sequence[Buffer], dtype: dtypes.DType) -> Iterator[tuple[Array, list[int]]]:
    """Decodes one run for each record. Yields pieces: the values of some records, and the edges between them.

    Small pieces keep the temporary arrays in the cache, and avoid page faults.
    """
    ends = np.zeros(len(runs) + 1, np.int64)
    np.fromiter(map(len, runs), np.int64, len(runs)).cumsum(out=ends[1:])
    first = 0
    while first < len(runs):
        stop = max(int(ends.searchsorted(ends[first] + _PIECE_BYTES, "right")) - 1, first + 1)
        edges = ends[first : stop + 1] - ends[first]
        if edges[-1] > _LONG_RUN:
            with renumbered([first]):
                values = _long_run(key, runs[first], dtype)
            yield values, [0, len(values)]
            first = stop
            continue
        try:
            values, counts = varint.decode(np.frombuffer(b"".join(runs[first:stop]), np.uint8), edges)
        except ValueError as error:
            raise not_example(first + int(edges.searchsorted(error.args[0], "right")) - 1) from None
        misfit = first_misfit(values, dtype)
        if misfit is not None:
            value = values.astype(np.int64)[misfit]
            index = first + int(counts.searchsorted(misfit, "right")) - 1
            raise Mismatch(f"{key}: {value} does not fit {dtype.name}. Declare it as int64", index)
        yield values.astype(dtype), counts.tolist()
        first = stop


def _long_run(key: str, run: Buffer, dtype: dtypes.DType) -> Array:
    """Decodes one run in pieces, since the temporary arrays take some 30 bytes for each value."""
    data = np.frombuffer(run, np.uint8)
    starts = range(0, len(data), _PIECE_BYTES)
    values = np.empty(sum(int(np.count_nonzero(data[start : start + _PIECE_BYTES] < 0x80)) for start in starts), dtype)
    start = done = 0
    while start < len(data):
        stop = min(start + _PIECE_BYTES, len(data)) - 1
        stop += int((data[stop : stop + varint.WIDEST] < 0x80).argmax()) + 1
        if data[stop - 1] >= 0x80:
            raise not_example(0)
        for piece, _ in integers(key, [data[start:stop].data], dtype):
            values[done : done + len(piece)] = piece
            done += len(piece)
        start = stop
    return values


def integer_arrays(key: str, runs: Sequence[Buffer], dtype: dtypes.DType) -> list[Array]:
    """`integers`, as one array for each record."""
    pieces = integers(key, runs, dtype)
    return [
        values if len(edges) == 2 else values[start:stop].copy()
        for values, edges in pieces
        for start, stop in itertools.pairwise(edges)
    ]


def first_misfit(values: Array, dtype: dtypes.DType) -> int | None:
    """The flat index of the first of these unsigned values that, as an int64, does not fit `dtype`."""
    if dtype.itemsize == 8 or not values.size:
        return None
    low, high = _bounds(dtype)
    if int(np.maximum.reduce(values, axis=None)) <= high:
        return None
    signed = values.view(np.int64) if values.itemsize == 8 else values.astype(np.int64)
    outside = (signed < low) | (signed > high)
    return int(outside.argmax()) if outside.any() else None


_bounds = functools.lru_cache(maxsize=None)(dtypes.bounds)
