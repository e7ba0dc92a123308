"""Columns as tensors. A column with a varying axis is passed as its flat values and its samples' shapes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfstream.schema.batch import Array
from tfstream.schema.field import Field
from tfstream.tfrecord.tf_snippet import type_name


def dtype_of(field: Field) -> Any:
    return tf.as_dtype(type_name(field))


def plain(array: Array, field: Field) -> Array:
    """The same bits, in the dtype that TensorFlow has for the field."""
    return array if array.dtype.hasobject else array.view(dtype_of(field).as_numpy_dtype)


def flattened(column: Array, field: Field) -> tuple[Array, Array]:
    """All values of a column with an axis that varies, and the shape of each sample."""
    values = np.concatenate([value.ravel() for value in column])
    return plain(values, field), np.array([value.shape for value in column], np.int64)


def ragged(values: Any, shapes: Any, field: Field, count: int | None = None) -> Any:
    """A batch from `flattened`. It is ragged up to the last axis that varies."""
    last = max(axis for axis, size in enumerate(field.shape) if size is None)
    shapes = tf.ensure_shape(shapes, [count, len(field.shape)])
    rows = [tf.reduce_prod(shapes[:, :axis], axis=1) for axis in range(last + 2)]  # of each sample, at each depth
    result = tf.reshape(values, [tf.reduce_sum(rows[-1]), *field.shape[last + 1 :]])
    for axis in reversed(range(last + 1)):
        if field.shape[axis] is None:
            lengths = tf.repeat(shapes[:, axis], rows[axis]) if axis else shapes[:, 0]
            result = tf.RaggedTensor.from_row_lengths(result, lengths, validate=False)
        else:
            total = count if count and not axis else tf.reduce_sum(rows[axis])
            result = tf.RaggedTensor.from_uniform_row_length(result, field.shape[axis], total, validate=False)
    return result


def shapes_by_size(sizes: Any, field: Field) -> Any:
    """The shapes of samples with so many values, for a field with one axis that varies."""
    known = math.prod(size for size in field.shape if size is not None)
    return tf.stack([sizes // known if size is None else tf.ones_like(sizes) * size for size in field.shape], axis=1)
