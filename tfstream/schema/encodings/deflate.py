"""The deflate library: ISA-L, which is several times faster, where it has a build; zlib elsewhere."""

from __future__ import annotations

import functools
import importlib
import zlib
from typing import Any


@functools.cache
def library() -> Any:
    """A module with the interface of `zlib`, for the levels 1 to 3."""
    try:
        return importlib.import_module("isal.isal_zlib")
    except ImportError:
        return zlib
