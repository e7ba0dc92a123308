"""Normalises the input of a writer: samples, or columns. Columns may be on disk, so they are read a block at a time."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema import tree
from tfstream.schema.arrays import BYTES_LIKE, as_array
from tfstream.schema.packer import Packer, batch_length
from tfstream.schema.rows import Rows

BLOCK_BYTES = limits.MIB  # encoded at a time
BLOCK_SAMPLES = 8192


def columns_or_samples(data: Any) -> Iterable[Any]:
    """A `Mapping` of columns, or else an iterable of samples, which has a length if `data` has one."""
    if isinstance(data, Mapping):
        return data
    if isinstance(data, np.ndarray) and data.dtype.names:
        return {name: data[name] for name in data.dtype.names}
    if hasattr(data, "keys") and hasattr(data, "columns"):  # a DataFrame iterates the names of its columns
        return dict(tree.as_sample(data))
    if not isinstance(data, (str, *BYTES_LIKE, np.ndarray)):
        if isinstance(data, Iterable):
            return data
        if isinstance(data, Sized) and hasattr(data, "__getitem__"):
            return _MapStyleSamples(data)
    raise SchemaError(f"expected a dict of columns or an iterable of samples, got {type(data).__name__}")


class _MapStyleSamples:
    """A map-style dataset as an iterable. It stops at `len()`, since many datasets never raise IndexError."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        return (self._dataset[number] for number in range(len(self)))


def sliceable(column: Any) -> Any:
    if isinstance(column, collections.deque):
        return list(column)
    return column if hasattr(column, "__getitem__") else as_array(column)


def typical(column: Any) -> Any:
    """Just enough of a column to infer its field."""
    if isinstance(column, collections.deque):
        return list(column)
    uniform = getattr(column, "dtype", object) != np.dtype(object) and len(getattr(column, "shape", ())) > 0
    return column[:1] if uniform and hasattr(column, "__getitem__") else column


def blocks(packer: Packer, flat: dict[str, Any]) -> Iterator[Rows]:
    """The rows of sliceable columns, in blocks of about `BLOCK_BYTES`."""
    count = batch_length(flat)
    start = 0
    step = 1 if packer.layout.tail else min(BLOCK_BYTES // max(packer.layout.head_size, 1) + 1, BLOCK_SAMPLES)
    while start < count:
        rows = packer.flat_rows({key: column[start : start + step] for key, column in flat.items()})
        yield rows
        start += step
        step = min(BLOCK_BYTES * rows.count // max(len(rows.data), 1) + 1, 8 * step, BLOCK_SAMPLES)
