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
_TEMPORARY = 256 * KIB
_BYTE = np.dtype(np.uint8)
_this_thread = threading.local()


class Recycler:
    """Keeps a few idle buffers of up to `largest` bytes, for as long as it lives. Threads may share it."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._idle: deque[Array] = deque(maxlen=8)  # its methods are atomic, so threads need no lock

    def empty(self, shape: int | tuple[int, ...], dtype: DType = _BYTE) -> Array:
        """Like `np.empty`, for a dtype that holds no objects."""
        size = (shape if isinstance(shape, int) else math.prod(shape)) * dtype.itemsize
        if not _SMALLEST <= size <= self._largest:
            return np.empty(shape, dtype)
        buffer = self._buffer(size)
        # Through a memoryview, so that views of `array` keep `array` alive, and not only `buffer`.
        array: Array = np.frombuffer(buffer.data, np.uint8, size)
        weakref.finalize(array, _take_back, weakref.ref(self._idle), buffer).atexit = False
        return np.ndarray(shape, dtype, array)

    def _buffer(self, size: int) -> Array:
        with contextlib.suppress(IndexError):  # another thread took the last one
            for _ in range(len(self._idle)):
                buffer = self._idle.pop()
                if size <= len(buffer) <= size + size // 4:  # a kept array must not pin much more than it holds
                    return buffer
                self._idle.appendleft(buffer)
        return np.empty(size + size // 8, np.uint8)  # the next batch may be a little larger


def _take_back(idle: weakref.ref[deque[Array]], buffer: Array) -> None:
    if (buffers := idle()) is not None:
        buffers.append(buffer)


empty = Recycler(5 * MIB).empty


def temporary(size: int) -> Array:
    """`size` bytes that this thread's next call may overwrite. It is cheaper than `empty`, and stays in the cache."""
    if size > _TEMPORARY:
        return np.empty(size, np.uint8)
    if not hasattr(_this_thread, "buffer"):
        _this_thread.buffer = np.empty(_TEMPORARY, np.uint8)
    buffer: Array = _this_thread.buffer
    return buffer[:size]
