"""Checks samples and batches against a schema, and copies them into rows.

The rows share no memory with the caller's arrays, and nothing is kept of a sample that is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema.arrays import BYTES_LIKE, as_array, element_count, text_bytes
from tfstream.schema.batch import Array
from tfstream.schema.compiled_packer import compile_row_function, compile_rows_function
from tfstream.schema.dtypes import opaque
from tfstream.schema.encoding_table import encoding_of, is_packed
from tfstream.schema.field import Field, check_value_size, default_value, fit, is_text
from tfstream.schema.rows import (
    COPY_BYTES,
    HUGE_BYTES,
    LENGTH,
    Buffer,
    RowLayout,
    Rows,
    array_bytes,
    concatenate,
    is_plain_bytes,
    is_plain_vector,
)
from tfstream.schema.schema import Schema, stores_shape

Parts = tuple[bytes, bytes]
"""One field's part of a head, and of a tail."""

_Views = tuple[Buffer, Buffer]  # `Parts` that may share memory with the caller's value
_LONGEST_VALUE = (1 << 31) - 1


class Packer:
    """Makes the rows of one schema. `row(sample)` gives one row, `rows(batch)` many.

    With a `limit`, a sample whose row would clearly be over it is refused before any value is copied, and a large
    row may be a `memoryview` instead of `bytes`.
    """

    def __init__(self, schema: Schema, limit: int | None = None) -> None:
        schema.check_writable()
        self.schema = schema
        self.layout = RowLayout(schema)
        self._value_slots = {slot.key: slot for slot in self.layout.slots}  # of the values, not of stored shapes
        self._defaults: dict[str, Parts] = {}
        self._default_bytes = 0
        self._limit = limit
        # If no value of varying size is larger than this, the row is within the limit.
        self._value_limit = _LONGEST_VALUE
        if limit is not None:
            if self.layout.head_size > limit:
                raise too_large(self.layout.head_size, limit)
            self._value_limit = (limit - self.layout.head_size) // max(1, len(self.layout.tail))
        self._join: Callable[[Any], Buffer] = b"".join if limit is None else concatenate
        # The compiled function leaves a huge value of varying size to `general_row`, which copies it faster.
        self._small_limit = self._value_limit if limit is None else min(self._value_limit, HUGE_BYTES)
        join = self._join if self.layout.head_size >= HUGE_BYTES else b"".join
        self.row = compile_row_function(self.layout, self._small_value, self.general_row, self._small_limit, join)

    def general_row(self, sample: Any) -> Any:
        """The reference for `row`: the same result, with no fast path."""
        return self.flat_row(self.schema.flatten(sample))

    def flat_row(self, flat: dict[str, Any]) -> Buffer:
        """`row` for the result of `Schema.flatten`."""
        self._check_size(flat)
        parts = [self._value(key, flat[key]) if key in flat else self.default(key) for key in self.schema.fields]
        return self._join([head for head, _ in parts] + [tail for _, tail in parts])

    @functools.cached_property
    def rows(self) -> Callable[[Any], Rows]:
        return compile_rows_function(self.layout, self._fit_column, self.general_rows)

    def general_rows(self, batch: Any) -> Rows:
        """The reference for `rows`."""
        return self.flat_rows(self.schema.flatten(batch))

    def flat_rows(self, flat: dict[str, Any]) -> Rows:
        """`rows` for the result of `Schema.flatten`."""
        count = batch_length(flat)
        usual = self._usual_columns(flat) if count and self.layout.tail else {}
        heads = np.empty((count, self.layout.head_size), np.uint8)
        tails: list[list[Buffer]] = []
        start = 0
        for key, slot in self._value_slots.items() if count else ():
            place = heads[:, start : slot.offset + slot.size]
            start = slot.offset + slot.size
            if key in flat and slot.count is not None:
                copy_column(place, self._fit_column(key, flat[key]))
                continue
            parts: list[_Views]
            if key not in flat:
                parts = [self.default(key)]
            else:
                parts = _usual_parts(flat[key]) if usual[key] else [self._value(key, item) for item in flat[key]]
            place[:] = np.frombuffer(b"".join([head for head, _ in parts]), np.uint8).reshape(len(parts), -1)
            if slot.count is None:
                tails.append([tail for _, tail in parts] * (count // len(parts)))
        if not self.layout.tail:
            return Rows(heads.reshape(-1).data, count)
        starts = map(bytes if self.layout.head_size <= COPY_BYTES else array_bytes, heads)
        pieces = [piece for row in zip(starts, *tails, strict=True) for piece in row]
        edges = np.cumsum([0, *map(len, pieces)])[:: len(tails) + 1]
        return Rows(self._join(pieces) if edges[-1] >= count * HUGE_BYTES else b"".join(pieces), count, edges)

    def widen(self, rows: Rows, old: RowLayout) -> Rows:
        """Rows of an earlier schema as rows of this one, with the defaults of the fields that joined since."""
        added = [self.default(key) for key in list(self.schema.fields)[len(old.schema) :]]
        head, tail = (b"".join(parts) for parts in zip(*added, strict=True))
        if not self.layout.tail:
            extra = np.broadcast_to(np.frombuffer(head, np.uint8), (rows.count, len(head)))
            return Rows(np.hstack([old.heads(rows), extra]).reshape(-1).data, rows.count)
        size = old.head_size
        return self.layout.collect([b"".join((row[:size], head, row[size:], tail)) for row in rows.singles()])

    def _usual_columns(self, flat: dict[str, Any]) -> dict[str, bool]:
        """For each column of varying size, whether its values are small and need no conversion. Checks the sizes."""
        keys = [slot.key for slot in self.layout.tail if slot.key in flat]
        usual = {key: _is_usual(self.schema.fields[key], flat[key], self._value_limit) for key in keys}
        if self._limit is not None and not all(usual.values()):
            for values in zip(*(flat[key] for key in keys), strict=False):
                self._check_size(dict(zip(keys, values, strict=True)))
        return usual

    def _check_size(self, flat: dict[str, Any]) -> None:
        if self._limit is None:
            return
        sizes = {slot.key: self._least_bytes(slot.key, flat[slot.key]) for slot in self.layout.tail if slot.key in flat}
        total = self.layout.head_size + sum(sizes.values())
        if total > self._limit:
            raise SchemaError(f"{max(sizes, key=sizes.__getitem__)}: {too_large(total, self._limit)}")

    def _least_bytes(self, key: str, value: Any) -> int:
        """A lower bound on the bytes that a value of varying size adds to a row. It is 0 if compressed."""
        field = self.schema.fields[key]
        encoding = encoding_of(field)
        if isinstance(value, BYTES_LIKE) or (is_text(field) and not encoding.takes_files):
            return text_bytes(value)
        size = element_count(value) * field.dtype.itemsize
        if not encoding.compresses:
            return size
        try:
            check_value_size(size)
        except SchemaError as error:
            raise self.schema.blame(key, error) from None
        return 0

    def _small_value(self, key: str, value: Any) -> _Views:
        """`_value` for the compiled function. Any `SchemaError` makes that fall back to `general_row`."""
        measured = self._limit is not None and self._value_slots[key].count is None
        if measured and self._least_bytes(key, value) > self._small_limit:
            raise SchemaError(f"{key}: may make the sample too large")
        return self._value(key, value)

    def _fit_column(self, key: str, value: Any) -> Array:
        field = self.schema.fields[key]
        if (
            type(value) is np.ndarray
            and value.dtype is field.dtype
            and value.shape[1:] == field.shape
            and not field.labels
        ):
            return value  # skipping `fit` takes a third off a small batch
        try:
            return fit(field, value, rounds=key not in self.schema.inferred, batched=True)
        except SchemaError as error:
            raise self.schema.blame(key, error) from None

    def default(self, key: str) -> Parts:
        """The head and the tail of a field's default."""
        if (parts := self._defaults.get(key)) is None:
            field = self.schema.fields[key]
            # Video stores its default as an empty value, so a daemon needs no codec to fill it in.
            head, tail = self._value(key, b"" if encoding_of(field).chained else default_value(field))
            parts = bytes(head), bytes(tail)
            size = len(head) + len(tail)
            if size <= COPY_BYTES or self._default_bytes + size <= HUGE_BYTES:  # an idle stream keeps its packer
                self._defaults[key] = parts
                self._default_bytes += size
        return parts

    def _value(self, key: str, value: Any) -> _Views:
        field = self.schema.fields[key]
        encoding = encoding_of(field)
        shape = b""
        data: Buffer
        try:
            if encoding.takes_files:
                data = encoding.pack(field, value)
            else:
                array = fit(field, value, rounds=key not in self.schema.inferred)
                if is_packed(field):
                    data = encoding.pack(field, array)
                else:
                    data = _strings(array) if is_text(field) else array_bytes(array)
                shape = np.array(array.shape, np.int64).tobytes() if stores_shape(field) else b""
        except SchemaError as error:
            raise self.schema.blame(key, error) from None
        if self._value_slots[key].count is not None:
            return data, b""
        if len(data) > _LONGEST_VALUE:
            raise SchemaError(f"{key}: {len(data)} bytes are more than a record can hold")
        return shape + LENGTH.pack(len(data)), data


def _strings(array: Array) -> bytes:
    items: list[bytes] = [item.encode() if isinstance(item, str) else item for item in array.flat]
    return b"".join([LENGTH.pack(len(item)) + item for item in items]) if array.ndim else items[0]


def too_large(size: int, limit: int) -> SchemaError:
    """A `limit` below this version's own is that of an older daemon."""
    cure = "Upgrade the daemon, or split it" if size <= limits.SAMPLE_BYTES else "Split it"
    return SchemaError(f"a sample of {size} bytes is over the limit of {limit}. {cure}")


def _is_usual(field: Field, column: Any, most: int) -> bool:
    """Whether every value in a column of varying size is stored as it is, in at most `most` bytes."""
    if is_plain_bytes(field):
        return all(type(item) is bytes and len(item) <= most for item in column)
    if field.dtype.kind == "U" and not field.shape and field.encoding is None:
        return all(type(item) is str and item.isascii() and len(item) <= most for item in column)
    if is_plain_vector(field):
        dtype = field.dtype
        return all(type(v) is np.ndarray and v.dtype == dtype and v.ndim == 1 and v.nbytes <= most for v in column)
    return False


def _usual_parts(column: Any) -> list[_Views]:
    if type(next(iter(column))) is str:
        return [(LENGTH.pack(len(item)), item.encode()) for item in column]
    if type(next(iter(column))) is bytes:
        return [(LENGTH.pack(len(item)), item) for item in column]
    return [
        (LENGTH.pack(item.nbytes), array_bytes(item) if item.nbytes >= HUGE_BYTES else item.tobytes())
        for item in column
    ]


def batch_length(flat: dict[str, Any]) -> int:
    """The number of samples in these columns, which must agree on it."""
    lengths = {}
    for key, column in flat.items():
        try:
            if isinstance(column, (str, bytes, dict)):
                raise TypeError
            lengths[key] = len(column if hasattr(column, "__len__") else as_array(column))
        except (TypeError, SchemaError):
            raise SchemaError(f"{key}: a column needs a leading axis, with one value for each sample") from None
    if not lengths:
        raise SchemaError("a batch needs at least one column")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{key} has {length}" for key, length in lengths.items())
        raise SchemaError(f"the columns differ in length: {listed:.600}")
    return next(iter(lengths.values()))


def copy_column(place: Array, column: Array) -> None:
    """Copies each sample's bytes into its row of `place`, a uint8 array whose rows need not be contiguous."""
    if place.size:
        item = opaque(place.shape[1])
        place.view(item)[:] = np.ascontiguousarray(column).reshape(len(place), -1).view(item)
