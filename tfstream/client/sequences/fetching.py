"""Fetches the values of windows. Each field is decoded only at the steps that the window gives it."""

from __future__ import annotations

import numpy as np

from tfstream.client.sequences.window import Window
from tfstream.client.sources.chosen_fields import Widened
from tfstream.client.sources.source_set import SourceSet
from tfstream.schema.batch import Array, Batch, Columns, batch_of
from tfstream.schema.encoding_table import is_packed
from tfstream.schema.field import Field, is_text
from tfstream.schema.schema import Schema


def fetch_windows(
    sources: SourceSet, window: Window, rows: Array, in_order: bool = False, planned: Schema | None = None
) -> Columns:
    """Columns with one item for each of `rows`, which hold batch offsets. The rest is as for `SourceSet.gather`."""
    sources.chosen.frames.keeps_frames = window.span > window.stride
    while True:
        schema = sources.chosen.schema if planned is None else planned
        try:
            if window.by_field is not None:
                return _by_field(sources, window, rows, in_order, schema)
            real = _real(window, rows)
            columns = _gather(sources, rows.ravel() if real.all() else rows[real], in_order, schema)
            return {key: _padded(column, real, schema.fields[key]) for key, column in columns.items()}
        except Widened:
            if planned is not None:
                raise


def window_batch(schema: Schema, window: Window, columns: Columns, rows: Array) -> Batch:
    """The batch of these windows, with `offsets` and `mask`."""
    batch = batch_of(schema, columns)
    batch.offsets = rows[:, window.before].copy()
    real = _real(window, rows)
    if window.by_field is None:
        batch.mask = real
    else:
        batch.mask = {name: real.take(np.add(steps, window.before), 1) for name, steps in window.by_field.items()}
        vars(batch)["_steps"] = window.by_field  # for n_step_returns
    if not window.pad:
        vars(batch)["_unpadded"] = True  # for n_step_returns, which cannot tell that from a mask of ones
    return batch


def _real(window: Window, rows: Array) -> Array:
    """False for padding: an offset that repeats its neighbour on the side of the current step."""
    real = np.ones(rows.shape, bool)
    if window.pad:
        moves = rows[:, 1:] != rows[:, :-1]
        real[:, : window.before] = moves[:, : window.before]
        real[:, window.before + 1 :] = moves[:, window.before :]
    return real


def _by_field(sources: SourceSet, window: Window, rows: Array, in_order: bool, schema: Schema) -> Columns:
    groups: dict[tuple[int, ...] | None, list[str]] = {}
    for key in schema.fields:
        steps = window.steps_of(key)
        groups.setdefault(None if steps is None else tuple(steps), []).append(key)
    columns = {}
    for own_steps, keys in groups.items():
        offsets = rows.take(np.add(own_steps or 0, window.before), 1)
        for key, column in _gather(sources, offsets.ravel(), in_order, schema, tuple(keys)).items():
            columns[key] = column.reshape(offsets.shape + column.shape[1:])
    return columns


def _gather(
    sources: SourceSet, offsets: Array, in_order: bool, schema: Schema, keys: tuple[str, ...] | None = None
) -> Columns:
    """Where windows overlap or repeat a step, and that is worth a copy, each sample is fetched and decoded once."""
    fields = [schema.fields[key] for key in keys or schema.fields]
    # Copying a column of varying shapes would make its rows share their arrays.
    if (in_order or any(map(is_packed, fields))) and not any(None in field.shape for field in fields):
        distinct, places = np.unique(offsets, return_inverse=True)
        if len(distinct) < 0.9 * len(offsets):
            return {key: column[places] for key, column in sources.gather(distinct, in_order, schema, keys).items()}
    return sources.gather(offsets, in_order, schema, keys)


def _padded(column: Array, mask: Array, field: Field) -> Array:
    """The steps of `column` in their windows, with zeros or empty values where `mask` is False."""
    shape = mask.shape + column.shape[1:]
    if len(column) == mask.size:
        return column.reshape(shape)
    padded = np.zeros(shape, column.dtype)
    if None in field.shape:
        padded.fill(np.empty([n or 0 for n in field.shape], object if is_text(field) else field.dtype))
    elif is_text(field):
        padded.fill(b"" if field.dtype.kind == "S" else "")
    padded[mask] = column
    return padded
