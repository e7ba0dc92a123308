"""A seeded order of `range(size)` that needs no table.

Positions of shuffled passes rest on this exact order, so it can never change.
"""

from __future__ import annotations

import hashlib
import math

import numpy as np

from tfstream.schema.batch import Array

_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_HALF = np.uint64(32)


class Permutation:
    """An eight-round Feistel network on the smallest near-square that holds `size` cells."""

    def __init__(self, size: int, seed: int, epoch: int, salt: str = "") -> None:
        self._size = np.uint64(size)
        rows = max(4, math.isqrt(size) + 1)
        self._sides = np.uint64(rows), np.uint64(max(4, -(-size // rows)))
        self._keys = np.frombuffer(hashlib.sha512(f"{seed} {epoch}{salt}".encode()).digest(), "<u8")

    def __call__(self, places: Array) -> Array:
        """The items at these places of the order."""
        items = self._scramble(places.astype(np.uint64))
        # A cell past the end is sent on along its cycle, which returns to the range.
        while len(outside := np.flatnonzero(items >= self._size)):
            items[outside] = self._scramble(items[outside])
        return items.astype(np.int64)

    def _scramble(self, cells: Array) -> Array:
        side, other = self._sides
        left, right = np.divmod(cells, other)
        for key in self._keys:
            mixed = (right + key) * _ODD[0]
            mixed ^= mixed >> _HALF
            mixed *= _ODD[1]
            total = left + (((mixed >> _HALF) * side) >> _HALF)
            left, right = right, np.minimum(total, total - side)  # modulo `side`: a negative result wraps upwards
            side, other = other, side
        result: Array = left * other + right
        return result


class Windowed:
    """An order that keeps to a few places at a time, for stores where each place costs a request.

    The range is cut into runs of `run` neighbours. The runs are permuted, and then the items of each `runs` of them.
    """

    def __init__(self, size: int, seed: int, epoch: int, run: int, runs: int) -> None:
        self._size, self._seed, self._epoch, self._run, self._window = size, seed, epoch, run, run * runs
        self._runs = Permutation(size // run, seed, epoch, " runs")
        # Each pass cuts the range at other places, and leaves another short run for its end.
        self._shift = int(Permutation(size, seed, epoch)(np.zeros(min(size, 1))).sum())

    def __call__(self, places: Array) -> Array:
        windows, mixed = np.divmod(places, self._window)
        for window in np.unique(windows).tolist():
            start, inside = window * self._window, windows == window
            order = Permutation(min(self._window, self._size - start), self._seed, self._epoch, f" {window}")
            mixed[inside] = start + order(mixed[inside])
        runs, within = np.divmod(mixed, self._run)
        whole = runs < self._size // self._run
        runs[whole] = self._runs(runs[whole])
        items: Array = (runs * self._run + within + self._shift) % self._size
        return items
