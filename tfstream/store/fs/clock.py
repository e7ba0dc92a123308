"""The uptime and the boot id. The wall clock can be set wrongly. The uptime cannot, but it restarts at each boot."""

from __future__ import annotations

import os
import time
from pathlib import Path

SECOND = 10**9
EARLIEST = 1_704_067_200 * SECOND
"""The start of 2024, before any stream was written. A clock that shows an earlier time has not been set."""

_UPTIME = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # CLOCK_BOOTTIME runs while the host is suspended


def _boot() -> bytes:
    try:
        return bytes.fromhex(Path("/proc/sys/kernel/random/boot_id").read_text().strip().replace("-", ""))
    except (OSError, ValueError):
        return os.urandom(16)  # so only this process compares its uptimes


BOOT = _boot()
"""The boot id. Two uptimes can be compared only if their boot ids are equal."""


def uptime() -> int:
    """In nanoseconds."""
    return time.clock_gettime_ns(_UPTIME)
