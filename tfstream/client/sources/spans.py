"""Sets of offsets, as lists of ranges."""

from __future__ import annotations

from collections.abc import Iterable


def merged(spans: Iterable[tuple[int, int]], near: int = 0) -> list[tuple[int, int]]:
    """The same offsets, in sorted ranges that are not empty and do not touch. Holes of up to `near` are filled."""
    result: list[tuple[int, int]] = []
    for low, high in sorted(span for span in spans if span[0] < span[1]):
        if result and low <= result[-1][1] + near:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return result
