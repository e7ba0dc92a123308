"""Arrow arrays as columns. No value is changed: what a field cannot hold is refused."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyarrow as pa

from tfstream.errors import SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array
from tfstream.schema.field import Field


def from_array(array: Any) -> tuple[Field, Array]:
    """The field that the array's type implies, and its column. Lists that are not of a fixed size are a varying axis.

    The column may be read-only. A `SchemaError` from here does not name the column.
    """
    leaves = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    levels = []
    while is_list(leaves.type):
        _refuse_nulls(leaves)
        levels.append(leaves)
        leaves = leaves.flatten()
    _refuse_nulls(leaves)
    if pa.types.is_null(leaves.type):
        raise SchemaError("has only empty lists, of no type. Cast the column to a typed list")
    flat = leaves.to_numpy(zero_copy_only=False)
    text: type | None = str if pa.types.is_string(leaves.type) or pa.types.is_large_string(leaves.type) else None
    text = bytes if pa.types.is_binary(leaves.type) or pa.types.is_large_binary(leaves.type) else text
    field = Field(text or flat.dtype, [getattr(level.type, "list_size", None) for level in levels])
    if None not in field.shape:
        return field, flat.reshape(len(array), *field.shape)
    shapes = _shapes(levels).tolist()
    ends = np.cumsum([math.prod(shape) for shape in shapes], dtype=np.int64)
    return field, objects(part.reshape(shape) for part, shape in zip(np.split(flat, ends), shapes, strict=False))


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _shapes(levels: list[Any]) -> Array:
    """The shape of each row. An axis inside an empty list has the size 0, unless its size is fixed."""
    shapes = np.zeros((len(levels[0]), len(levels)), np.int64)
    for axis, level in enumerate(levels):
        if pa.types.is_fixed_size_list(level.type):
            shapes[:, axis] = level.type.list_size
            continue
        lengths = level.value_lengths().to_numpy()
        rows = np.repeat(np.arange(len(shapes)), shapes[:, :axis].prod(axis=1))
        shapes[rows, axis] = lengths
        if (shapes[rows, axis] != lengths).any():
            raise SchemaError(f"cannot make arrays of {levels[0].type}: the lists within one row differ in length")
    return shapes


def _refuse_nulls(values: Any) -> None:
    if values.null_count:
        raise SchemaError("holds a null, which a stream cannot store. Fill or filter the nulls first")
