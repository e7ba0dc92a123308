"""Finds the intact records of a damaged file, also those beyond the damage, or beyond an unreadable sector."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfstream.limits import GIB, MIB
from tfstream.tfrecord.codec import framing

_WINDOW = 1 << 16
_SECTOR = 512
_PAGE = 4096
_IN_MEMORY = GIB
_UNREADABLE = (errno.EIO, errno.EBADMSG, errno.EILSEQ, errno.ENODATA)  # the others are for a failed checksum or medium

_Path = str | os.PathLike[str]


class Stretch(NamedTuple):
    """A range of bytes. `whole`: it is an intact record. `counted`: its header is intact, so it is one record."""

    position: int
    size: int
    whole: bool
    counted: bool


def is_unreadable(error: BaseException | None) -> bool:
    """Whether this is the error of a bad sector."""
    return isinstance(error, OSError) and error.errno in _UNREADABLE


@contextlib.contextmanager
def past_bad_sectors() -> Iterator[None]:
    """Suppresses their errors."""
    try:
        yield
    except OSError as error:
        if not is_unreadable(error):
            raise


def read_around(path: _Path, position: int, size: int) -> tuple[bytes, list[tuple[int, int]]]:
    """Bytes of a file, with zeros where it cannot be read, and those ranges. Checksums tell which records they hit."""
    parts = []
    bad: list[tuple[int, int]] = []
    with open(path, "rb", buffering=0) as file:
        stop = min(position + size, os.fstat(file.fileno()).st_size)
        for low in range(position, stop, MIB):
            high = min(low + MIB, stop)
            with past_bad_sectors():
                parts.append(os.pread(file.fileno(), high - low, low))  # it stops short of a page that fails
                low += len(parts[-1])
            for start, end, data in _sectors(path, low, high) if low < high else ():
                parts.append(bytes(end - start) if data is None else data)
                if data is None:
                    bad.append((bad.pop()[0] if bad and bad[-1][1] == start else start, end))
    return b"".join(parts), bad


def pieces(path: _Path) -> Iterator[tuple[bytes, list[tuple[int, int]]]]:
    """`read_around`, for a whole file."""
    return (read_around(path, position, 4 * MIB) for position in range(0, os.stat(path).st_size, 4 * MIB))


def content(path: _Path) -> memoryview:
    """The bytes of a file, with zeros where it cannot be read. A missing file has none.

    Touching a mapped page that cannot be read kills the process. So the file is copied: into memory, or if it is large,
    into an unnamed file beside it. Only a large file that has just been read to its end is mapped itself.
    """
    try:
        size = os.stat(path).st_size
        if size <= _IN_MEMORY:
            data = bytearray()
            for piece, _ in pieces(path):
                data += piece
            return memoryview(data).toreadonly()
        is_readable = not any(bad for _, bad in pieces(path))
    except FileNotFoundError:
        return memoryview(b"")
    with open(path, "rb") if is_readable else tempfile.TemporaryFile(dir=os.path.dirname(path) or ".") as file:
        if not is_readable:
            file.writelines(piece for piece, _ in pieces(path))
            file.flush()
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _sectors(path: _Path, low: int, high: int) -> Iterator[tuple[int, int, bytes | None]]:
    """Reads a range in the smallest units. One bad sector fails a whole folio of the page cache, which may be large."""
    unit, flags = _smallest_read(path)
    fd = os.open(path, flags)
    try:
        with mmap.mmap(-1, unit) as aligned:
            for position in range(low - low % unit, high, unit):
                start, end = max(position, low), min(position + unit, high)
                count = 0
                with past_bad_sectors():
                    count = os.preadv(fd, [aligned], position)
                yield start, end, aligned[start - position : end - position] if position + count >= end else None
    finally:
        os.close(fd)


def _smallest_read(path: _Path) -> tuple[int, int]:
    """Its size, and the flags for opening the file. It bypasses the page cache where that is possible."""
    flags = os.O_RDONLY | getattr(os, "O_DIRECT", 0)
    for unit in (_SECTOR, _PAGE):
        with contextlib.suppress(OSError), open(os.open(path, flags), "rb", 0) as file, mmap.mmap(-1, unit) as aligned:
            with past_bad_sectors():
                os.preadv(file.fileno(), [aligned], 0)
            return unit, flags
    return _PAGE, os.O_RDONLY


def stretches(data: memoryview, start: int = 0, stop: int | None = None) -> Iterator[Stretch]:
    """Splits the bytes from `start` to `stop` into stretches. Bytes past the end of `data` count as damaged."""
    stop = len(data) if stop is None else stop
    data = data[:stop]
    position = start
    while position < stop:
        length = framing.length_in(data[position:])
        if length is not None and position + length + framing.OVERHEAD <= len(data):
            size = length + framing.OVERHEAD
            yield Stretch(position, size, framing.payload_at(data, position) is not None, True)
        else:
            # A truncated record is not searched: its payload may itself hold TFRecords.
            following = None if length is not None else _next_record(data, position + 1)
            size = (stop if following is None else following) - position
            yield Stretch(position, size, False, False)
        position += size


def _next_record(data: memoryview, start: int) -> int | None:
    for low in range(start, len(data) - framing.OVERHEAD + 1, _WINDOW):
        count = min(_WINDOW, len(data) - framing.OVERHEAD + 1 - low)
        lengths = np.ndarray(count, "<u8", data, low, (1,))
        crcs = np.ndarray(count, "<u4", data, low + 8, (1,))
        for place in np.flatnonzero((lengths < len(data)) & ((lengths > 0) | (crcs > 0))).tolist():
            if framing.payload_at(data, low + place) is not None:
                return int(low + place)
    return None
