"""Columns as Arrow arrays. A column's type follows from its field, never from its values.

Each axis is one level of lists: of a fixed size, or else of any. Numbers of a fixed shape are not copied.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from tfstream.schema.batch import Array
from tfstream.schema.dtypes import DType
from tfstream.schema.field import Field, Shape

_TIME_UNITS = {(unit, 1) for unit in ("s", "ms", "us", "ns")}


def to_array(field: Field, column: Array) -> Any:
    """A column of this field's values."""
    if None in field.shape:
        shapes = np.array([value.shape for value in column], np.int64).reshape(len(column), len(field.shape))
        flat = np.concatenate([value.ravel() for value in column]) if len(column) else np.empty(0, field.dtype)
    else:
        shapes = np.broadcast_to(np.array(field.shape, np.int64), (len(column), len(field.shape)))
        flat = column.reshape(-1)
    return _nested(_scalars(field.dtype, flat), field.shape, shapes)


def lists(values: Any, size: int | None, lengths: Array) -> Any:
    """`values` in lists of these `lengths`. Few programs read lists with a fixed size of 0."""
    if size:
        return pa.FixedSizeListArray.from_arrays(values, size)
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths, dtype=np.int64)), values)


def numbers(array: Array) -> Array:
    """The same values in a dtype that every Arrow tensor can have."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind in "mM":
        return array.astype(np.int64)
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8")) else array


def _nested(values: Any, shape: Shape, shapes: Array) -> Any:
    for axis in reversed(range(len(shape))):
        if size := shape[axis]:
            values = pa.FixedSizeListArray.from_arrays(values, size)
        else:
            values = lists(values, None, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
    return values


def _scalars(dtype: DType, flat: Array) -> Any:
    if dtype.kind in "SU":
        return pa.array(flat.astype(object, copy=False), pa.large_string() if dtype.kind == "U" else pa.large_binary())
    if dtype.kind in "mM" and np.datetime_data(dtype) in _TIME_UNITS:
        return pa.array(flat)
    values = pa.array(numbers(flat).reshape(-1))
    return pa.FixedSizeListArray.from_arrays(values, 2) if dtype.kind == "c" else values
