"""One turn of a measurement."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any


def calls_per_second(call: Callable[[], Any], seconds: float) -> float:
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        call()
        calls += 1
    return calls / elapsed
