"""Columns as Arrow arrays. A column's type follows from its field, never from its values.

Each axis is one level of lists: of a fixed size, or else of any. Numbers of a fixed shape are not copied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from tfstream.errors import SchemaError
from tfstream.schema import tree
from tfstream.schema.arrays import as_array
from tfstream.schema.batch import MASK, Array, Batch
from tfstream.schema.dtypes import BYTES, STR, DType
from tfstream.schema.encoding_table import IMAGES
from tfstream.schema.field import Field, Shape

OFFSET = "offset"
IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})  # an encoded one, as Hugging Face has it
TIME_UNITS = {(unit, 1) for unit in ("s", "ms", "us", "ns")}
_DAYS = np.dtype("datetime64[D]")


def to_array(field: Field, column: Array) -> Any:
    """A column of this field's values."""
    return to_lists(column, field.shape, lambda flat: scalars(field.dtype, flat))


def to_lists(column: Array, shape: Shape, leaves: Callable[[Array], Any]) -> Any:
    """A column of values of this shape, as nested lists. `leaves` converts all their elements at once."""
    if None in shape:
        shapes = np.array([value.shape for value in column], np.int64).reshape(len(column), len(shape))
        flat = np.concatenate([value.ravel() for value in column]) if len(column) else column
    else:
        shapes = np.broadcast_to(np.array(shape, np.int64), (len(column), len(shape)))
        flat = column.reshape(-1)
    values = leaves(flat)
    for axis, size in reversed(list(enumerate(shape))):
        if size:  # few programs read lists with a fixed size of 0
            values = pa.FixedSizeListArray.from_arrays(values, size)
        else:
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            values = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), values)
    return values


def scalars(dtype: DType, flat: Array) -> Any:
    """A vector of this dtype, in a type that holds each value exactly."""
    if dtype.kind in "SU":
        return pa.array(flat.astype(object, copy=False), pa.large_string() if dtype.kind == "U" else pa.large_binary())
    flat = flat.astype(dtype, copy=False)
    if dtype.kind in "mM" and np.datetime_data(dtype) in TIME_UNITS:
        return pa.array(flat)
    if dtype == _DAYS:
        return pa.array(flat.view(np.int64), mask=np.isnat(flat)).cast(pa.int32()).cast(pa.date32())
    values = pa.array(flat.astype(np.float32) if dtype == np.float16 else numbers(flat).reshape(-1))  # for DuckDB
    return pa.FixedSizeListArray.from_arrays(values, 2) if dtype.kind == "c" else values


def numbers(array: Array) -> Array:
    """The same values in a dtype that every Arrow tensor can have."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind in "mM":
        return array.astype(np.int64)
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8")) else array


def image_array(files: Array) -> Any:
    """Image files as a column of the type `IMAGE`."""
    return pa.StructArray.from_arrays([pa.array(files, pa.binary()), pa.nulls(len(files), pa.string())], fields=IMAGE)


def is_picture(field: Field) -> bool:
    """Whether Parquet holds it as `IMAGE`. A float32 PNG has a number's bytes in each pixel, which no viewer knows."""
    return field.encoding in IMAGES and field.dtype != np.float32


def free_name(name: str, keys: Iterable[str]) -> str:
    """The name for a column beside the fields: with a `_` at its end if a field has it. SQL ignores the case."""
    taken = {key.lower() for key in keys}
    while name.lower() in taken:
        name += "_"
    return name


def batch_table(batch: Batch, fields: dict[str, Field]) -> Any:
    """`Batch.to_arrow`. The batch may have been changed, so `fields` are only hints."""
    arrays = {}
    for path, column in tree.leaves(batch):
        key = tree.key_of(path)
        if column is not None and not tree.is_branch(column):
            try:
                arrays[key] = _any_column(column, fields.get(key))
            except (SchemaError, ValueError, TypeError) as error:
                raise SchemaError(f"{key}: cannot be an Arrow column: {error}") from None
    known = vars(batch)
    masks = None if "_unpadded" in known else known.get("mask")
    added = {OFFSET: known.get("offsets"), "weight": known.get("weights")}
    added |= {f"{MASK}/{name}": mask for name, mask in masks.items()} if isinstance(masks, dict) else {MASK: masks}
    for name, column in added.items():
        if column is not None:
            arrays[free_name(name, arrays)] = _any_column(column, None)
    if len(lengths := set(map(len, arrays.values()))) > 1:
        raise SchemaError(f"a table's columns have one length, and this batch's have {sorted(lengths)}")
    return pa.table(arrays)


def _any_column(column: Any, field: Field | None) -> Any:
    """A column of samples, of windows or of whole episodes."""
    column = column if isinstance(column, np.ndarray) and column.dtype == object else as_array(column)
    if not column.ndim:
        raise SchemaError("it has no leading axis")
    if column.dtype != object:
        return to_lists(column, column.shape[1:], lambda flat: scalars(flat.dtype, flat))
    return to_lists(column, column.shape[1:], lambda flat: _objects(flat, field))


def _objects(items: Array, field: Field | None) -> Any:
    """Strings; or arrays, each of which is a value with a varying axis, or an episode's values."""
    if not len(items):
        if field is None:
            return pa.nulls(0)
        return to_array(field, items) if None in field.shape else scalars(field.dtype, items)
    first = items[0]
    if not isinstance(first, np.ndarray):
        return scalars(STR if isinstance(first, str) else BYTES, items)
    if first.dtype == object and first.size and isinstance(first.flat[0], np.ndarray):
        return to_lists(items, (None,) * first.ndim, lambda flat: _objects(flat, field))
    shape: Shape = (None,) * first.ndim
    if field is not None:
        declared = field.shape if None in field.shape else (None, *field.shape)
        if len(declared) == first.ndim and all(
            size is None or all(item.shape[axis] == size for item in items) for axis, size in enumerate(declared)
        ):
            shape = declared
    text = Field(field.dtype) if field is not None and first.dtype == object else None
    return to_lists(items, shape, lambda flat: _any_column(flat, text))
