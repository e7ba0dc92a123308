"""The arrays of .npy and .npz files. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import io
import math
import os
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tfstream.datasets.inputs.array_io.disk_array import DiskArray, ReadRows, Skip, members
from tfstream.errors import CorruptionError, RefusedError
from tfstream.schema.batch import Array

MAGIC = b"\x93NUMPY"


def arrays_in_npy(path: str, skip: Skip) -> Iterator[tuple[str, DiskArray]]:
    return members(os.path.splitext(os.path.basename(path))[0], _disk_array(path, None, os.path.getsize(path), skip))


def arrays_in_npz(path: str, skip: Skip) -> Iterator[tuple[str, DiskArray]]:
    with zipfile.ZipFile(path) as archive:
        files = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]  # `is_dir` fails on ""
        entries = [(entry, archive.getinfo(entry.filename)) for entry in files]
    for entry, latest in entries:
        name = entry.filename
        if not name.endswith(".npy"):
            skip("members that are not arrays", f"{name} in {path}")
        elif entry is not latest:
            skip("arrays that a later one of the same name replaces", f"{name} in {path}")
        else:
            yield from members(name.removesuffix(".npy"), _disk_array(path, name, entry.file_size, skip))


def _disk_array(path: str, member: str | None, size: int, skip: Skip) -> DiskArray:
    """The array of a .npy file, or of one `member` of a .npz file. `size` is that of the file or the member."""

    def open_file(stack: contextlib.ExitStack) -> IO[bytes]:
        if member is None:
            return stack.enter_context(open(path, "rb"))
        return stack.enter_context(stack.enter_context(zipfile.ZipFile(path)).open(member))

    where = path if member is None else f"{member.removesuffix('.npy')} in {path}"
    with contextlib.ExitStack() as stack:
        file = open_file(stack)
        shape, fortran, dtype = _header(file)
        header_size = file.tell()
        row_size = math.prod(shape[1:]) * dtype.itemsize
        needed = math.prod(shape) * dtype.itemsize
        if not dtype.hasobject and (min(shape, default=0) < 0 or header_size + needed > size):
            raise CorruptionError(
                f"{where} is cut short: its shape {shape} takes {needed} bytes, and it has {size - header_size}"
            )
        if not dtype.hasobject and header_size + needed < size:
            file.seek(header_size + needed)
            if file.read(len(MAGIC)) == MAGIC:
                raise RefusedError(f"{where} holds several arrays, one after the other. Save each to a file of its own")
            skip("bytes after the end of an array", f"{size - header_size - needed} in {where}")

    def open_rows(stack: contextlib.ExitStack) -> ReadRows:
        if dtype.hasobject:
            raise ValueError("it holds Python objects, which only a pickle could give back")
        file = open_file(stack)
        file.read(header_size)  # not a seek, which can turn off zipfile's CRC check
        if fortran:  # rows are not contiguous in Fortran order
            data = np.memmap(path, np.uint8, "r", header_size) if member is None else file.read(needed)
            whole: Array = np.ndarray(shape, dtype, data, order="F")
            return lambda start, stop: whole[start:stop]
        return lambda start, stop: np.ndarray((stop - start, *shape[1:]), dtype, file.read((stop - start) * row_size))

    return DiskArray(where, dtype, shape, open_rows)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    version = npy.read_magic(file)
    if version == (1, 0):
        return npy.read_array_header_1_0(file)
    if version == (3, 0):  # version 2 in UTF-8, for which numpy has no public reader
        text = file.read(int.from_bytes(file.read(4), "little")).decode().encode("ascii", "backslashreplace")
        file = io.BytesIO(len(text).to_bytes(4, "little") + text)
    return npy.read_array_header_2_0(file)
