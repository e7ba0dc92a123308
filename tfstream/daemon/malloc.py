"""Makes glibc reuse the memory of messages while the daemon works, and give it back when the daemon rests.

By default it returns each large buffer to the kernel at once, so every received byte costs a page fault.
Under another C library this does nothing.
"""

from __future__ import annotations

import ctypes

from tfstream.limits import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)
_GLIBC = hasattr(_libc, "gnu_get_libc_version")


def keep_freed() -> None:
    """Call before any thread starts."""
    if _GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)  # only the first arena can be trimmed in full
        _libc.mallopt(_M_MMAP_THRESHOLD, 8 * MIB)
        _libc.mallopt(_M_TRIM_THRESHOLD, 128 * MIB)


def release() -> None:
    if _GLIBC:
        _libc.malloc_trim(0)
