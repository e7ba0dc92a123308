"""An array on disk, as the readers of numpy and HDF5 files describe it."""

from __future__ import annotations

import contextlib
import functools
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.errors import CorruptionError, Error, SchemaError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import Field
from tfstream.tfrecord.writer_input import BLOCK_BYTES, BLOCK_SAMPLES

_FAILURES = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)

ReadRows = Callable[[int, int], Array]
"""Reads the rows from `start` up to `stop`. Ranges must be read in order, with none left out.

An array with no axis has one row.
"""
Skip = Callable[[str, str], None]
"""Reports something that is left out: its kind, and its name."""


def ignore(what: str, name: str) -> None:
    """The `Skip` of a pass that reports nothing."""


@dataclass(frozen=True)
class DiskArray:
    """`where` names the array in messages. `open` takes the stack that will close the file."""

    where: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    open: Callable[[contextlib.ExitStack], ReadRows]
    image: Field | None = None  # the field of rows that are image files, which are read as `bytes`

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def is_pickled(self) -> bool:
        return self.dtype.hasobject and not _h5py_marks(self.dtype) and self.image is None

    def whole(self) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        with contextlib.ExitStack() as stack, reading(self.where):
            return self.open(stack)(0, len(self) if self.shape else 1).reshape(self.shape)

    def can_be_ids(self) -> bool:
        """Whether each row is one number or one string."""
        plain = self.dtype.kind in "iufSU" or _h5py_marks(self.dtype).get("vlen") in (str, bytes)
        return plain and all(size == 1 for size in self.shape[1:])

    def field(self) -> Field:
        if self.image is not None:
            return self.image
        dtype = self.dtype
        shape = self.shape[1:]
        marks = _h5py_marks(dtype)
        varying = marks.get("vlen")
        try:
            if varying in (str, bytes) or dtype.kind in "SU":
                return Field(varying or (str if dtype.kind == "U" else bytes), shape)
            if varying is not None and not shape:
                return Field(varying, (None,))
            if varying is not None or "ref" in marks:
                raise SchemaError("it holds " + ("references" if "ref" in marks else "several ragged rows a sample"))
            if dtype.hasobject:
                raise SchemaError("it holds Python objects, which only a pickle could give back")
            return Field(dtype.newbyteorder("="), shape)
        except SchemaError as error:
            raise SchemaError(f"{self.where}: {error}. Leave it out with --fields") from None


Table = dict[str, DiskArray]
"""Arrays by key."""


def blocks_of(table: Table) -> Iterator[Columns]:
    """The rows, about `BLOCK_BYTES` at a time. An array may have one row fewer than the others."""
    with contextlib.ExitStack() as stack:
        reads = {}
        for key, column in table.items():
            with reading(column.where):
                reads[key] = column.open(stack)
        count = max(map(len, table.values()))
        start = 0
        row_size = sum(
            BLOCK_BYTES if c.dtype == object else math.prod(c.shape[1:]) * c.dtype.itemsize for c in table.values()
        )
        step = min(BLOCK_BYTES // (row_size + 1) + 1, BLOCK_SAMPLES)  # rows. It grows while objects are small
        while start < count:
            stop = count if start + step >= count - 1 else start + step  # so that no column of a block is empty
            block = {}
            for key, read in reads.items():
                with reading(table[key].where):
                    block[key] = read(start, min(stop, len(table[key])))
            yield block
            size = sum(c.nbytes + (sum(map(len, c.flat)) if c.dtype == object else 0) for c in block.values())
            start = stop
            step = min(BLOCK_BYTES * step // (size + 1) + 1, 8 * step, BLOCK_SAMPLES)


@contextlib.contextmanager
def reading(where: str) -> Iterator[None]:
    """Turns what a damaged file raises into an error that names it."""
    try:
        yield
    except Error:
        raise
    except _FAILURES as error:
        raise CorruptionError(f"cannot read {where}: {error}") from None


def members(key: str, column: DiskArray) -> Iterator[tuple[str, DiskArray]]:
    """The array itself, or an array for each member of its structured dtype. Each comes with its key."""
    if column.dtype.names is None:
        yield key, column
    for name in column.dtype.names or ():
        dtype = column.dtype[name]
        opener = functools.partial(_open_member, column, name)
        member = DiskArray(f"{name} of {column.where}", dtype.base, (*column.shape, *dtype.shape), opener)
        yield from members(f"{key}/{name}", member)


def _h5py_marks(dtype: np.dtype[Any]) -> dict[str, Any]:
    """How h5py marks strings and ragged rows ("vlen"), and references ("ref")."""
    return dict(dtype.metadata or {})


def _open_member(column: DiskArray, name: str, stack: contextlib.ExitStack) -> ReadRows:
    read = column.open(stack)
    if _h5py_marks(column.dtype[name].base).get("vlen") is str:  # h5py decodes only whole datasets of strings
        decode = np.frompyfunc(bytes.decode, 1, 1)
        return lambda start, stop: decode(read(start, stop)[name])
    return lambda start, stop: read(start, stop)[name]
