"""Finds the intact records of a damaged file, also those that lie beyond the damage."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfstream.tfrecord.codec import framing

_WINDOW = 1 << 16


class Stretch(NamedTuple):
    """A range of bytes. `whole`: it is an intact record. `counted`: its header is intact, so it is one record."""

    position: int
    size: int
    whole: bool
    counted: bool


def mapped(path: str | os.PathLike[str]) -> memoryview:
    """The bytes of a file, without reading them all into memory. A missing file has none."""
    try:
        with open(path, "rb") as file:
            empty = not os.fstat(file.fileno()).st_size
            return memoryview(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except FileNotFoundError:
        return memoryview(b"")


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
