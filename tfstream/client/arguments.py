"""Checks of the arguments that clients share, so that a mistake is named where it was made."""

from __future__ import annotations

import math
import numbers
import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tfstream.errors import BadArgument
from tfstream.wire.sockets import is_address


def integer(name: str, value: Any, least: int = 0, most: int = 2**62) -> int:
    """`value` as an int within the bounds. A float passes if it is whole and small enough to be exact."""
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) <= 2**53:
        value = int(value)  # as in capacity=1e6
    try:
        result = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        result = None
    if result is None or result < least:
        raise BadArgument(f"{name} must be an integer of at least {least}, got {value!r:.80}")
    if result > most:
        raise BadArgument(f"{name} must be at most {most}, got {value!r:.80}")
    return result


def number(name: str, value: Any) -> float:
    if getattr(value, "ndim", None) == 0:  # an array or a tensor of one number
        value = value.item()
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise BadArgument(f"{name} must be a finite number of at least 0, got {value!r:.80}")
    return float(value)


def seconds(value: Any) -> float | None:
    return None if value is None or (isinstance(value, float) and value == math.inf) else number("timeout", value)


def rank_of(rank: Any, world_size: Any) -> tuple[int, int]:
    world_size = integer("world_size", world_size, 1)
    return integer("rank", rank, 0, world_size - 1), world_size


def seed_of(shuffle: Any) -> int:
    return integer("shuffle is a seed: it", shuffle, 0, 2**128)


def skips_gaps(on_gap: Any) -> bool:
    if on_gap not in ("raise", "skip"):
        raise BadArgument(f"on_gap must be 'raise' or 'skip', got {on_gap!r:.80}")
    return bool(on_gap == "skip")


def absolute(place: str | os.PathLike[str]) -> str:
    """A path, an address or a URL in a form that names the same place from any working directory."""
    text = os.fspath(place)
    if text.startswith("ipc://") and not text.startswith("ipc://@"):  # "@" begins an abstract name, not a path
        return f"ipc://{Path(text.removeprefix('ipc://')).absolute()}"
    return text if not text or "://" in text or is_address(text) else str(Path(text).expanduser().absolute())


def listed(value: Any) -> list[Any]:
    """An argument that may be one value or a list of values, as a list."""
    return list(value) if isinstance(value, list | tuple) else [value]


def field_names(fields: Any) -> list[str] | None:
    if fields is None:
        return None
    names = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    if not names or not all(isinstance(name, str) for name in names):
        raise BadArgument(f"fields must name at least one field, as in ['obs', 'arm/q'], got {fields!r:.200}")
    return names
