"""Columns to the Arrow tables of Ray Data, and back: `schema.arrow`, with Ray's own types for tensors."""

from __future__ import annotations

import functools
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
from tfstream.schema.arrow.from_arrow import from_array, is_list
from tfstream.schema.arrow.to_arrow import TIME_UNITS, numbers, scalars, to_lists
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field, Shape, is_text
from tfstream.schema.schema import Schema
from tfstream.schema.tree import Path, key_of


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
        ends = np.cumsum([0, *map(len, column)])
        return pa.LargeListArray.from_arrays(ends, _lists(field, all_steps(column, axis), len(field.shape)))
    if is_text(field):
        return _lists(field, column, len(shape))
    if None in shape:
        return ArrowVariableShapedTensorArray.from_numpy([numbers(value) for value in column])
    if not shape and field.dtype.kind in "mM" and np.datetime_data(field.dtype) in TIME_UNITS:
        return pa.array(column)
    column = numbers(column)
    return pa.array(column) if column.ndim == 1 else ArrowTensorArray.from_numpy(np.ascontiguousarray(column))


def _lists(field: Field, column: Array, axes: int) -> Any:
    """Nested lists, none of a fixed size. Numbers have the dtypes that they have in tensors."""
    if is_text(field):
        return to_lists(column, (None,) * axes, functools.partial(scalars, field.dtype))
    return to_lists(objects(map(numbers, column)), (None,) * (axes + (field.dtype.kind == "c")), pa.array)


def from_table(table: Any, above: Path = ()) -> Iterator[ArrowColumn]:
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        path = (*above, name)
        if pa.types.is_dictionary(chunks.type):
            chunks = chunks.cast(chunks.type.value_type)
        kind = chunks.type
        if isinstance(kind, pa.BaseExtensionType) and not chunks.null_count:
            values = BlockAccessor.for_block(pa.table([chunks], names=[name])).to_numpy(name)
            assert isinstance(values, np.ndarray)
            varies = isinstance(kind, ArrowVariableShapedTensorType)
            yield ArrowColumn(path, values, Field(values[0].dtype, [None] * values[0].ndim) if varies else None)
        elif pa.types.is_struct(kind) and not chunks.null_count:
            yield from from_table(pa.table(chunks.flatten(), names=[member.name for member in kind]), path)
        elif is_list(kind) or chunks.null_count:  # `from_array` refuses a null
            try:
                field, values = from_array(chunks)
            except SchemaError as error:
                raise SchemaError(f"{key_of(path)}: {error}") from None
            yield ArrowColumn(path, values, field)
        else:
            yield ArrowColumn(path, chunks.to_numpy())
