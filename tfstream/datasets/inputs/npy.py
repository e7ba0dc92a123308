"""The arrays of .npy and .npz files as columns. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import io
import math
import os
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tfstream.datasets.inputs.columns import DiskArray, Read, Skip, members
from tfstream.errors import CorruptionError, RefusedError
from tfstream.schema.batch import Array

MAGIC = b"\x93NUMPY"


def npy_columns(path: str, skip: Skip) -> Iterator[tuple[str, DiskArray]]:
    return members(os.path.splitext(os.path.basename(path))[0], _column(path, None, os.path.getsize(path), skip))


def npz_columns(path: str, skip: Skip) -> Iterator[tuple[str, DiskArray]]:
    with zipfile.ZipFile(path) as archive:
        entries = [(entry, archive.getinfo(entry.filename)) for entry in archive.infolist() if not entry.is_dir()]
    for entry, latest in entries:
        name = entry.filename
        if not name.endswith(".npy"):
            skip("members that are not arrays", f"{name} in {path}")
        elif entry is not latest:
            skip("arrays that a later one of the same name replaces", f"{name} in {path}")
        else:
            yield from members(name.removesuffix(".npy"), _column(path, name, entry.file_size, skip))


def _column(path: str, member: str | None, size: int, skip: Skip) -> DiskArray:
    def open_file(stack: contextlib.ExitStack) -> IO[bytes]:
        if member is None:
            return stack.enter_context(open(path, "rb"))
        return stack.enter_context(stack.enter_context(zipfile.ZipFile(path)).open(member))

    where = path if member is None else f"{member.removesuffix('.npy')} in {path}"
    with contextlib.ExitStack() as stack:
        file = open_file(stack)
        shape, fortran, dtype = _header(file)
        head = file.tell()
        row, needed = math.prod(shape[1:]) * dtype.itemsize, math.prod(shape) * dtype.itemsize
        if not dtype.hasobject and (min(shape, default=0) < 0 or head + needed > size):
            raise CorruptionError(
                f"{where} is cut short: its shape {shape} takes {needed} bytes, and it has {size - head}"
            )
        if not dtype.hasobject and head + needed < size:
            file.seek(head + needed)
            if file.read(len(MAGIC)) == MAGIC:
                raise RefusedError(f"{where} holds several arrays, one after the other. Save each to a file of its own")
            skip("bytes after the end of an array", f"{size - head - needed} in {where}")

    def opened(stack: contextlib.ExitStack) -> Read:
        if dtype.hasobject:
            raise ValueError("it holds Python objects, which only a pickle could give back")
        file = open_file(stack)
        file.read(head)  # a seek can turn off zipfile's check of the CRC
        if fortran:  # its rows lie all over the file
            data = np.memmap(path, np.uint8, "r", head) if member is None else file.read(needed)
            whole: Array = np.ndarray(shape, dtype, data, order="F")
            return lambda start, stop: whole[start:stop]
        return lambda start, stop: np.ndarray((stop - start, *shape[1:]), dtype, file.read((stop - start) * row))

    return DiskArray(where, dtype, shape, opened)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    version = npy.read_magic(file)
    if version == (1, 0):
        return npy.read_array_header_1_0(file)
    if version == (3, 0):  # version 2 in UTF-8, for which numpy has no public reader
        text = file.read(int.from_bytes(file.read(4), "little")).decode().encode("ascii", "backslashreplace")
        file = io.BytesIO(len(text).to_bytes(4, "little") + text)
    return npy.read_array_header_2_0(file)
