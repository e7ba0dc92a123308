"""Arrow arrays as columns. No value is changed: what a field cannot hold is refused.

The columns may be read-only. A `SchemaError` from here does not name the column.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfstream.errors import SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array
from tfstream.schema.dtypes import BYTES, STR, DType
from tfstream.schema.field import Field, Shape


def from_array(array: Any) -> tuple[Field, Array]:
    """The field that the array's type implies, and its column. A list with no fixed size is an axis that varies."""
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    *levels, leaves = levels_of(array)
    if any(level.null_count for level in (*levels, leaves)):
        raise SchemaError("holds a null, which a stream cannot store. Fill or filter the nulls first")
    if pa.types.is_null(leaves.type):
        raise SchemaError("has only empty lists, of no type. Cast the column to a typed list")
    flat = leaves.to_numpy(zero_copy_only=False)
    text = text_dtype(leaves.type)
    field = Field(flat.dtype if text is None else text, [getattr(level.type, "list_size", None) for level in levels])
    return field, from_lists(array, field.shape, lambda _: flat)


def from_lists(array: Any, shape: Shape, leaves: Callable[[Any], Array]) -> Array:
    """The inverse of `to_lists`. A null list counts as empty."""
    levels = levels_of(array)
    flat = leaves(levels[len(shape)])
    if None not in shape:
        return flat.reshape(len(array), *[size or 0 for size in shape])
    shapes = shapes_of(levels, shape).tolist()
    ends = np.cumsum([math.prod(sizes) for sizes in shapes], dtype=np.int64)
    return objects(part.reshape(sizes) for part, sizes in zip(np.split(flat, ends), shapes, strict=False))


def from_scalars(dtype: DType, values: Any) -> Array:
    """The inverse of `to_arrow.scalars`."""
    flat: Array = (values.flatten() if dtype.kind == "c" else values).to_numpy(zero_copy_only=False)
    return flat if dtype.kind in "SU" else flat.view(dtype) if dtype.kind == "c" else flat.astype(dtype, copy=False)


def levels_of(array: Any) -> list[Any]:
    """The array, the items of its lists, theirs, and so on down to the elements."""
    levels = [array]
    while is_list(levels[-1].type):
        levels.append(levels[-1].flatten())
    return levels


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def text_dtype(kind: Any) -> DType | None:
    if kind in (pa.string(), pa.large_string()):
        return STR
    return BYTES if kind in (pa.binary(), pa.large_binary()) else None


def lengths_of(lists: Any) -> Array:
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lengths


def shapes_of(levels: list[Any], shape: Shape) -> Array:
    """The shape of each row. A varying axis inside an empty list has the size 0."""
    shapes = np.tile(np.array([size or 0 for size in shape], np.int64), (len(levels[0]), 1))
    for axis, size in enumerate(shape):
        if size is None:
            lengths = lengths_of(levels[axis])
            rows = np.repeat(np.arange(len(shapes)), shapes[:, :axis].prod(axis=1))
            shapes[rows, axis] = lengths
            if (shapes[rows, axis] != lengths).any():
                raise SchemaError(f"cannot make arrays of {levels[0].type}: the lists within one row differ in length")
    return shapes
