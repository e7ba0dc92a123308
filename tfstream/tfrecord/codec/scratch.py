"""Recycles the large buffers that reading allocates for every batch.

The C library returns a large block to the kernel when it is freed, so each fresh buffer costs a page fault for every
4 KiB, about as much as decoding it. A buffer from `empty` is reused only when it would otherwise have been freed:
after the array that was handed out, and every view of that array, has been garbage collected.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections import deque

import numpy as np

from tfstream.limits import KIB, MIB
from tfstream.schema.batch import Array
from tfstream.schema.dtypes import DType

_SMALLEST = 128 * KIB  # the C library reuses smaller blocks itself
_LARGEST = 5 * MIB
_TEMPORARY = 256 * KIB
_BYTE = np.dtype(np.uint8)
_idle: deque[Array] = deque(maxlen=8)  # its methods are atomic, so threads need no lock
_this_thread = threading.local()


def empty(shape: int | tuple[int, ...], dtype: DType = _BYTE) -> Array:
    """Like `np.empty`, for a dtype that holds no objects."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * dtype.itemsize
    if not _SMALLEST <= size <= _LARGEST:
        return np.empty(shape, dtype)
    buffer = _buffer(size)
    # Through a memoryview, so that views of `array` keep `array` alive, and not only `buffer`.
    array: Array = np.frombuffer(buffer.data, np.uint8, size)
    weakref.finalize(array, _idle.append, buffer).atexit = False
    return np.ndarray(shape, dtype, array)


def temporary(size: int) -> Array:
    """`size` bytes that this thread's next call may overwrite. It is cheaper than `empty`, and stays in the cache."""
    if size > _TEMPORARY:
        return np.empty(size, np.uint8)
    if not hasattr(_this_thread, "buffer"):
        _this_thread.buffer = np.empty(_TEMPORARY, np.uint8)
    buffer: Array = _this_thread.buffer
    return buffer[:size]


def _buffer(size: int) -> Array:
    with contextlib.suppress(IndexError):  # another thread took the last one
        for _ in range(len(_idle)):
            buffer = _idle.pop()
            if size <= len(buffer) <= size + size // 4:  # an array that is kept must not pin much more than it holds
                return buffer
            _idle.appendleft(buffer)
    return np.empty(size + size // 8, np.uint8)  # the next batch may be a little larger
