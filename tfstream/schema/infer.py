"""The schema that a first sample implies."""

from __future__ import annotations

from collections import deque
from numbers import Number
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema import tree
from tfstream.schema.arrays import BYTES_LIKE, as_array
from tfstream.schema.field import Field
from tfstream.schema.schema import Schema


def infer(sample: Any, declared: Schema, *, batched: bool = False) -> Schema:
    """`declared`, completed from a sample or a batch, in the sample's order."""
    known = dict(declared.items())
    fields: list[tuple[tree.Path, Field]] = []
    inferred = []
    empty = dict(declared.empty)
    for path, value in tree.leaves(sample, set(known)):
        if len(fields) + len(empty) > limits.FIELDS:
            raise SchemaError(f"more fields than the limit of {limits.FIELDS}. Put them in arrays")
        if path in known:
            fields.append((path, known.pop(path)))
        elif tree.is_branch(value):
            empty[path] = tuple if isinstance(value, tuple) else dict
        else:
            try:
                fields.append((path, _column_field(value) if batched else _field(value)))
            except SchemaError as error:
                in_tuple = batched and isinstance(path[-1], int)
                hint = ". A tuple is a group of fields: give a column as a list or an array" if in_tuple else ""
                raise SchemaError(f"{tree.key_of(path)}: {error}{hint}") from None
            inferred.append(tree.key_of(path))
    if not fields and not known:
        raise SchemaError("a sample needs at least one field")
    return Schema([*fields, *known.items()], [*inferred, *declared.inferred], empty.items())


def _field(value: Any) -> Field:
    if type(value) is int:
        return Field("int64")
    array = as_array(value)
    if array.dtype.kind != "O":
        return Field(array.dtype, array.shape)
    first = array.flat[0] if array.size else b""
    if not isinstance(first, (str, *BYTES_LIKE)):
        odd = next((item for item in array.flat if not isinstance(item, Number)), first)
        what = f"{odd!r:.80}" + ("" if odd is first else " among numbers")
        raise SchemaError(f"cannot store {what}. Use arrays, numbers, bytes and str, in dicts and tuples")
    return Field(str if isinstance(first, str) else bytes, array.shape)


def _column_field(column: Any) -> Field:
    dtype = getattr(column, "dtype", None)  # of an array, or a pandas Series
    of_objects = getattr(dtype, "kind", "") == "O" and column.ndim
    listed = isinstance(column, (list, deque)) or of_objects
    if listed and any(isinstance(item, list) or np.ndim(item) for item in column):
        fields = [_field(item) for item in column]
        shapes = {field.shape for field in fields}
        if len({len(shape) for shape in shapes}) > 1:
            raise SchemaError(f"the values differ in their number of axes: {sorted(shapes, key=len)!r:.200}")
        if len(shapes) > 1:
            # An empty list says nothing about the dtype.
            kinds = {field.dtype for field in fields if 0 not in field.shape} or {fields[0].dtype}
            shape = [axes[0] if len(set(axes)) == 1 else None for axes in zip(*shapes, strict=True)]
            try:
                return Field(np.result_type(*kinds), shape)
            except TypeError:
                raise SchemaError(f"the values differ in dtype: {sorted(kind.name for kind in kinds)}") from None
    whole = _field(column)
    if not whole.shape:
        raise SchemaError("a column needs a leading axis, with one value for each sample")
    return Field(whole.dtype, whole.shape[1:])
