"""Unpacks the stored values of one field into its column, on several threads if they are compressed and large."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tfstream.errors import CorruptionError, SchemaError
from tfstream.limits import KIB
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import encoding_of
from tfstream.schema.encodings import parallel
from tfstream.schema.encodings.zlib import Zlib
from tfstream.schema.field import Field, Shape, default_value, is_text
from tfstream.tfrecord.codec import scratch
from tfstream.tfrecord.codec.example_bytes import Mismatch
from tfstream.tfrecord.codec.framing import BadRecord

# Threads pay only if a value takes much longer than handing over the GIL, and a column longer than waking a thread.
_THREADED_VALUE_BYTES = 16 * KIB  # as stored
_THREADED_COLUMN_BYTES = 256 * KIB
_INFLATED_PER_STORED = 16  # writing so many bytes takes about as long as decoding one

T = TypeVar("T")
Unpack = Callable[[Field, Any, Shape], Array]


def column_of(key: str, field: Field, parts: list[Any], shapes: list[Shape], unpack: Unpack) -> Array:
    """`parts` has each record's stored value, or None for the default. `unpack` makes an array of one."""

    def value(row: int, part: Any) -> Array:
        return default_value(field).copy() if part is None else unpack(field, part, shapes[row])

    shape: Any = (len(parts), *field.shape)
    if None in shape or len(parts) == 1:
        values = _each(key, field, value, parts, 0)
        return objects(values) if None in shape else np.reshape(values[0], shape)
    try:
        column = np.empty(shape, object) if is_text(field) else scratch.empty(shape, field.dtype)
    except (MemoryError, ValueError):
        _each(key, field, value, parts[:1], 0)  # a wrongly declared shape gets its own error
        raise
    encoding = encoding_of(field)
    in_place = encoding.filler(field, column) if isinstance(encoding, Zlib) else None

    def fill(row: int, part: Any) -> None:
        if in_place and part is not None:
            in_place(row, part)
        else:
            column[row, ...] = value(row, part)

    _each(key, field, in_place if in_place and field.default is ... else fill, parts, column.nbytes)
    return column


def _each(key: str, field: Field, job: Callable[[int, Any], T], parts: list[Any], inflated: int) -> list[T]:
    """The results of `job` for each row's number and part. An error names the first record that has one."""

    def run(rows: range) -> list[T]:
        results = []
        try:
            for row in rows:
                results.append(job(row, parts[row]))
        except SchemaError as error:
            raise Mismatch(f"{key}: {error}", row) from None
        except CorruptionError as error:
            raise BadRecord(f"{key}: {error}", row) from None
        return results

    if encoding_of(field).compresses:
        work = sum(map(len, filter(None, parts))) + inflated // _INFLATED_PER_STORED
        if work >= max(_THREADED_COLUMN_BYTES, _THREADED_VALUE_BYTES * len(parts)):
            return parallel.run(lambda row: run(range(row, row + 1))[0], range(len(parts)))
    return run(range(len(parts)))
