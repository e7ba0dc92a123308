"""Columns to the Arrow tables of Ray Data, and back. A column's type follows from its field, never from its values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray, ArrowVariableShapedTensorType

from tfstream.adapters.windows import MASK, all_steps, mask_sizes, step_axis
from tfstream.client.sequences.window import Window
from tfstream.errors import SchemaError
from tfstream.schema.arrays import objects
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field, Shape, is_text
from tfstream.schema.schema import Schema
from tfstream.schema.tree import Path, key_of

_ARROW_UNITS = {(unit, 1) for unit in ("s", "ms", "us", "ns")}


class ArrowColumn(NamedTuple):
    path: Path
    values: Array
    field: Field | None = None  # set if the Arrow type says more than the values do, such as that an axis varies


def to_table(schema: Schema, columns: Columns, window: Window | None = None, mask: Any = None) -> Any:
    """One row for each sample or window. With padding, `mask` is that of their batch."""
    arrays = {key: _to_array(field, columns[key], step_axis(window, key)) for key, field in schema.fields.items()}
    for name in mask_sizes(window, schema):
        key = MASK if name is None else f"{MASK}/{name}"
        arrays[key] = ArrowTensorArray.from_numpy(mask if name is None else mask[name])
    return pa.table(arrays)


def empty_table(schema: Schema, window: Window | None = None) -> Any:
    """No rows, with the types that `to_table` gives."""

    def one_row(field: Field, axis: Shape) -> Array:
        value = np.zeros([1 if n is None else n for n in field.shape], field.dtype)
        value = value.astype(object) if is_text(field) else value
        steps = objects([value]) if None in field.shape else value[None]
        if not axis:
            return steps
        return objects([steps]) if axis[0] is None else np.broadcast_to(steps, (1, axis[0], *steps.shape[1:]))

    columns = {key: one_row(field, step_axis(window, key)) for key, field in schema.fields.items()}
    masks = {name: np.ones((1, steps), bool) for name, steps in mask_sizes(window, schema).items()}
    return to_table(schema, columns, window, masks.get(None, masks)).slice(0, 0)


def _to_array(field: Field, column: Array, axis: Shape) -> Any:
    """`axis` is the one that windows add."""
    shape = (*axis, *field.shape)
    if axis and None in field.shape:  # the steps of one window differ in shape, so they make no tensor
        steps = all_steps(column, axis)
        ends = np.cumsum([0, *map(len, column)])
        return pa.LargeListArray.from_arrays(ends, _to_array(field, steps, ()) if is_text(field) else _lists(steps))
    if is_text(field):
        kind = pa.large_string() if field.dtype.kind == "U" else pa.large_binary()
        for _ in shape:
            kind = pa.large_list(kind)
        return pa.array([value.tolist() for value in column] if shape else column, kind)
    if None in shape:
        return ArrowVariableShapedTensorArray.from_numpy([_numbers(value) for value in column])
    if not shape and field.dtype.kind in "mM" and np.datetime_data(field.dtype) in _ARROW_UNITS:
        return pa.array(column)
    column = _numbers(column)
    return pa.array(column) if column.ndim == 1 else ArrowTensorArray.from_numpy(np.ascontiguousarray(column))


def _lists(column: Array) -> Any:
    """Arrays of varying shape as nested lists, with one level for each axis."""
    values = [_numbers(value) for value in column]
    shapes = np.array([value.shape for value in values])
    result = pa.array(np.concatenate([value.ravel() for value in values]))
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        result = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), result)
    return result


def _numbers(array: Array) -> Array:
    """The same values in a dtype that Arrow has."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind in "mM":
        return array.astype(np.int64)
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8")) else array


def from_table(table: Any, above: Path = ()) -> Iterator[ArrowColumn]:
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        path = (*above, name)
        if pa.types.is_dictionary(chunks.type):
            chunks = chunks.cast(chunks.type.value_type)
        kind = chunks.type
        _refuse_nulls(path, chunks)
        if pa.types.is_struct(kind):
            yield from from_table(pa.table(chunks.flatten(), names=[member.name for member in kind]), path)
        elif isinstance(kind, pa.BaseExtensionType):
            values = BlockAccessor.for_block(pa.table([chunks], names=[name])).to_numpy(name)
            assert isinstance(values, np.ndarray)
            varies = isinstance(kind, ArrowVariableShapedTensorType)
            yield ArrowColumn(path, values, Field(values[0].dtype, [None] * values[0].ndim) if varies else None)
        elif _is_list(kind):
            yield _from_lists(path, chunks.combine_chunks())
        else:
            yield ArrowColumn(path, chunks.to_numpy())


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _from_lists(path: Path, lists: Any) -> ArrowColumn:
    shape = []
    leaves = lists
    while _is_list(leaves.type):
        shape.append(getattr(leaves.type, "list_size", None))
        leaves = leaves.flatten()
        _refuse_nulls(path, leaves)
    flat = leaves.to_numpy(zero_copy_only=False)
    if pa.types.is_null(leaves.type):
        raise SchemaError(f"{key_of(path)}: has only empty lists, of no type. Cast the column to a typed list")
    text: type | None = str if pa.types.is_string(leaves.type) or pa.types.is_large_string(leaves.type) else None
    text = bytes if pa.types.is_binary(leaves.type) or pa.types.is_large_binary(leaves.type) else text
    try:
        field = Field(text or flat.dtype, shape)
        if None not in shape:
            return ArrowColumn(path, flat.reshape(len(lists), *shape), field)
        if len(shape) == 1:
            return ArrowColumn(path, objects(np.split(flat, np.cumsum(lists.value_lengths())[:-1])), field)
        return ArrowColumn(path, objects(np.array(value, flat.dtype) for value in lists.to_pylist()), field)
    except (SchemaError, ValueError) as error:
        raise SchemaError(f"{key_of(path)}: cannot make arrays of {lists.type}: {error}") from None


def _refuse_nulls(path: Path, values: Any) -> None:
    if values.null_count:
        raise SchemaError(f"{key_of(path)}: holds a null, which a stream cannot store. Fill or filter the nulls first")
