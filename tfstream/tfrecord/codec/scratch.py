"""Reusable buffers for raw records and for the decoder's temporary copies.

The C library returns a large block to the kernel when it is freed, so a fresh buffer for each batch costs a page
fault for every 4 KiB, about as much as decoding it. A buffer is reused only after the array that was handed out,
and every view of that array, has been garbage collected. Decoded columns never come from here.
"""

from __future__ import annotations

import weakref
from collections import deque

import numpy as np

from tfstream.limits import KIB, MIB
from tfstream.schema.batch import Array

_SMALLEST = 128 * KIB  # the C library reuses smaller blocks itself
_LARGEST = 5 * MIB
_idle: deque[Array] = deque(maxlen=4)  # `append` and `pop` are atomic, so threads need no lock


def empty(size: int) -> Array:
    """Like `np.empty(size, np.uint8)`."""
    if not _SMALLEST <= size <= _LARGEST:
        return np.empty(size, np.uint8)
    try:
        buffer = _idle.pop()
    except IndexError:
        buffer = None
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size + size // 8, np.uint8)  # the next block may be a little larger
    # Through a memoryview, so that views of `array` keep `array` alive, and not just `buffer`.
    array: Array = np.frombuffer(buffer.data, np.uint8, size)
    weakref.finalize(array, _idle.append, buffer).atexit = False
    return array
