"""Sizes and durations as people write them. Ambiguous text raises ValueError."""

from __future__ import annotations

import re
from decimal import Decimal

_NUMBER = r"(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
_AMOUNT = re.compile(rf"({_NUMBER})\s*([A-Za-z]*)\s*")
_MAX_CHARACTERS = 100

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgtp", 1):
    _BYTES[f"{_letter}b"] = 1000**_power
    _BYTES.update(dict.fromkeys((_letter, f"{_letter}i", f"{_letter}ib"), 1024**_power))

_MILLISECONDS = {
    name: length
    for names, length in (
        ("ms msec millisecond milliseconds", 1),
        ("s sec secs second seconds", 1000),
        ("m min mins minute minutes", 60_000),
        ("h hr hrs hour hours", 3_600_000),
        ("d day days", 86_400_000),
        ("w week weeks", 604_800_000),
    )
    for name in names.split()
}


def _amounts(value: object) -> list[tuple[Decimal, str]]:
    """The numbers and their units, or an empty list if the text holds anything else."""
    text = str(value).strip()
    if len(text) > _MAX_CHARACTERS:
        return []
    found = []
    at = 0
    while match := _AMOUNT.match(text, at):
        found.append((Decimal(match[1]), match[2]))
        at = match.end()
    return found if at == len(text) else []


def parse_size(value: object) -> int:
    """Bytes. MB is 1000², and MiB and a bare M are 1024²."""
    amounts = _amounts(value)
    if len(amounts) != 1 or amounts[0][1].lower() not in _BYTES:
        raise ValueError(f"{value!r:.60} is not a size. Write it like 256MiB, 1.5GB or 1000000")
    number, unit = amounts[0]
    size = number * _BYTES[unit.lower()]
    if size >= 1 << 63:
        raise ValueError(f"{value!r:.60} is more than any disk holds. Write a size under 8192PiB")
    if size % 1 and _BYTES[unit.lower()] == 1:
        raise ValueError(f"{value!r:.60} is not a whole number of bytes. Add a unit, such as MiB")
    return int(size)


def parse_duration(value: object) -> float:
    """Seconds. A bare number is seconds too."""
    amounts = _amounts(value)
    if len(amounts) == 1 and not amounts[0][1]:
        return float(amounts[0][0])
    if any(unit == "M" for _, unit in amounts):
        raise ValueError(f"{value!r:.60} could be minutes or months. Write minutes as 10m, and a month as 30d")
    if not amounts or any(unit.lower() not in _MILLISECONDS for _, unit in amounts):
        raise ValueError(f"{value!r:.60} is not a duration. Write it like 500ms, 45s, 10m, 1h30m, 7d or 2w")
    return float(sum(number * _MILLISECONDS[unit.lower()] for number, unit in amounts) / 1000)


def format_size(size: int) -> str:
    """The shortest text that `parse_size` reads as exactly `size`."""
    units = [letter + tail for letter in "KMGTP" for tail in ("iB", "B")]
    exact = [f"{size // _BYTES[unit.lower()]}{unit}" for unit in units if size and size % _BYTES[unit.lower()] == 0]
    return min(exact, key=len, default=f"{size}B")


def format_duration(seconds: float) -> str:
    """Text that `parse_duration` reads as exactly `seconds`."""
    if not seconds or seconds % 1:
        return f"{seconds}s"
    text = ""
    left = int(seconds)
    for unit in "dhms":
        count, left = divmod(left, _MILLISECONDS[unit] // 1000)
        text += f"{count}{unit}" if count else ""
    return text
