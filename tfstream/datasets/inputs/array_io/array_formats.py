"""The formats of files that hold arrays. A file's first bytes decide its format, and failing that its suffix."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfstream.datasets.inputs.array_io import hdf5, npy
from tfstream.datasets.inputs.array_io.disk_array import DiskArray, Skip
from tfstream.tfrecord.discovery.natural_order import in_natural_order
from tfstream.tfrecord.io.storage import storage_of


class ArrayFormat(NamedTuple):
    arrays_in: Callable[[str, Skip], Iterator[tuple[str, DiskArray]]]  # the arrays of a file, each with its key
    suffixes: tuple[str, ...]
    magic: bytes
    magic_positions: tuple[int, ...] = (0,)


_ZIP = b"PK\3\4"
NPY = ArrayFormat(npy.arrays_in_npy, (".npy",), npy.MAGIC)
NPZ = ArrayFormat(npy.arrays_in_npz, (".npz",), _ZIP)
HDF5 = ArrayFormat(hdf5.arrays_in, (".h5", ".hdf5"), b"\x89HDF\r\n\x1a\n", (0, 512))  # MATLAB puts 512 bytes first
_FORMATS = [NPY, NPZ, HDF5]
BY_SUFFIX = {suffix: format for format in _FORMATS for suffix in format.suffixes}


def format_of(path: str) -> ArrayFormat | None:
    by_name = BY_SUFFIX.get(os.path.splitext(path)[1].lower())
    if not os.path.isfile(path):  # a broken link counts, so that reading it names the fault
        return by_name if os.path.islink(path) and not os.path.exists(path) else None
    with open(path, "rb") as file:
        start = file.read(1024)
    if start.startswith(_ZIP) and not start[30 : 30 + int.from_bytes(start[26:28], "little")].endswith(b".npy"):
        return by_name  # by its first member's name, it is another kind of archive, such as a spreadsheet
    for format in _FORMATS:
        if any(start.startswith(format.magic, position) for position in format.magic_positions):
            return format
    return by_name


def files_in(folder: str) -> list[str]:
    """The array files of a folder, in natural order. X.tfrecord.npy beside X.tfrecord is a sidecar, and is left out."""
    names = set(storage_of(folder).names(folder) or ()) if os.path.isdir(folder) else set()
    found = []
    for name in names:
        stem, suffix = os.path.splitext(name)
        if suffix.lower() in BY_SUFFIX and not name.startswith(".") and not (".tfrec" in stem and stem in names):
            found.append(os.path.join(folder, name))
    return in_natural_order(found)


def files_below(folder: str) -> list[str]:
    """As `files_in`, with those of its subfolders. A folder of TFRecord files has none."""
    found = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if any(".tfrec" in name for name in names) or os.path.realpath(parent) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += files_in(parent)
    return in_natural_order(found)
