"""Natural order, in which frame_2 comes before frame_10. Files, folders, classes and HDF5 groups all use it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

_INTEGER = re.compile(r"([0-9]+)")
_DECIMAL = re.compile(r"((?<![0-9]\.)(?<![0-9])[0-9]+\.[0-9]+(?![0-9]|\.[0-9])|[0-9]+)")  # 1.2.3 is three integers


def in_natural_order(paths: Iterable[str]) -> list[str]:
    """Sorted folder by folder, with numbers by their value, so that t_0.25 comes before t_0.5.

    If two names would be equal as decimals, as run_1.1 and run_1.10 are, a dot is taken to separate two integers.
    """
    paths = list(paths)
    keys = {path: _key(path, _DECIMAL) for path in paths}
    if len(set(keys.values())) < len(keys):
        integer_keys = {path: _key(path, _INTEGER) for path in paths}
        keys = max(keys, integer_keys, key=lambda choice: len(set(choice.values())))
    return sorted(paths, key=lambda path: (keys[path], path))


def without_numbers(name: str) -> str:
    """What the names of one numbered series have in common."""
    return _INTEGER.sub("0", name)


def _key(path: str, number: re.Pattern[str]) -> tuple[Any, ...]:
    return tuple(
        tuple(Decimal(piece) if place % 2 else piece for place, piece in enumerate(number.split(name)))
        for name in path.split("/")
    )
