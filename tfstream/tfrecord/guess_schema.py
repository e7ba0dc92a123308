"""Suggests a schema for files that have none, from their first records."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfstream import limits
from tfstream.schema.batch import Array
from tfstream.schema.encodings import images
from tfstream.schema.field import Field
from tfstream.tfrecord import untyped
from tfstream.tfrecord.discovery.paths import Paths, files_of
from tfstream.tfrecord.io import scan

_READ_BYTES = 32 * limits.MIB  # at most, to make a suggestion


def suggest_schema(paths: Paths, *, records: int = 1000) -> dict[str, Field]:
    """Fields that read the first records of these files. Raises as `read` does for what is not an Example."""
    columns = untyped.columns_of(_first_blocks(files_of(paths), records))
    return {key: field_of(column) for key, column in columns.items()}


def _first_blocks(files: list[str], records: int) -> Iterator[untyped.UntypedBlock]:
    decode = untyped.Untyped().decode
    max_bytes = _READ_BYTES
    for path in files:
        for block in scan.blocks(path):
            yield from block.slice(0, records).apply(decode)
            records -= len(block.records)
            max_bytes -= len(block.records.data)
            if records <= 0 or max_bytes <= 0:
                return


def field_of(column: Array) -> Field:
    """The field that reads a column which was loaded with no schema."""
    dtype = "bytes" if column[0].dtype == object else column[0].dtype.name
    if column.ndim == 1 or not column.shape[1]:
        return Field(dtype, (None,), default=... if all(map(len, column)) else np.empty(0, column[0].dtype))
    if column.shape[1] > 1:
        return Field(dtype, column.shape[1:])
    formats = set(map(images.format_of, column[:, 0])) if dtype == "bytes" else {None}
    return Field(dtype, encoding=formats.pop() if len(formats) == 1 else None)
