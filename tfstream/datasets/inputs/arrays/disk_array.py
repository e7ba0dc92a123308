"""An array on disk, as the readers of numpy and HDF5 files describe it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.errors import SchemaError
from tfstream.schema.batch import Array
from tfstream.schema.field import Field

ReadRows = Callable[[int, int], Array]
"""Reads the rows from `start` up to `stop`. Ranges must be read in order, with none left out."""
Skip = Callable[[str, str], None]
"""Reports something that is left out: its kind, and its name."""


@dataclass(frozen=True)
class DiskArray:
    """`where` names the array in messages. `open` takes the stack that will close the file."""

    where: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    open: Callable[[contextlib.ExitStack], ReadRows]

    def __len__(self) -> int:
        return self.shape[0]

    def can_be_ids(self) -> bool:
        """Whether each row is one number or one string."""
        plain = self.dtype.kind in "iufSU" or _h5py_marks(self.dtype).get("vlen") in (str, bytes)
        return plain and all(size == 1 for size in self.shape[1:])

    def field(self) -> Field:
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
