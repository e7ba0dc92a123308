"""How windows appear in frameworks whose batches are only columns, each of a declared shape: tf.data and Ray."""

from __future__ import annotations

import numpy as np

from tfstream.client.sequences.window import Window
from tfstream.errors import SchemaError
from tfstream.schema.batch import MASK, Array
from tfstream.schema.field import Shape
from tfstream.schema.schema import Schema

__all__ = ["MASK", "all_steps", "mask_sizes", "step_axis"]


def step_axis(window: Window | None, key: str) -> Shape:
    """The axis that windows put between the batch's and a field's own: none, of a fixed size, or varying."""
    if window is None:
        return ()
    if window.whole_episodes:
        return (None,)
    steps = window.steps_of(key)
    return () if steps is None else (len(steps),)


def all_steps(column: Array, axis: Shape) -> Array:
    """A column of windows as a column of their steps, one window after the other."""
    if not axis:
        return column
    if axis[0] is None:
        return np.concatenate(list(column))
    return column.reshape(len(column) * axis[0], *column.shape[2:])


def mask_sizes(window: Window | None, schema: Schema) -> dict[str | None, int]:
    """The steps in each mask, by its key in `window`; under None if that is a number. Only padding needs masks."""
    if window is None or not window.pad:
        return {}
    if MASK in schema.nested():
        raise SchemaError(f"pad=True adds the column {MASK}, and the stream has one. Leave that out with fields=")
    if window.by_field is None:
        return {None: window.span}
    return {name: len(steps) for name, steps in window.by_field.items()}
