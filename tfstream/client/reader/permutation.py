"""A seeded order of `range(size)` that needs no table.

Saved positions of shuffled passes depend on this exact order, so it can never change.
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
        # Cycle walking: a cell past the end is scrambled again until it is back in the range.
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


class WindowedPermutation:
    """An order with locality, for object stores, where every jump costs a request.

    The range is cut into runs of `run` neighbours. The runs are permuted, and then the items within each window
    of `runs` runs.

    With several `lanes`, a window's row of runs is cut into so many equal parts, and place p draws from part
    `p % lanes`. A rank that takes every n-th place then needs one n-th of the runs, if n divides `lanes`.
    """

    def __init__(self, size: int, seed: int, epoch: int, run: int, runs: int, lanes: int = 1) -> None:
        self._lanes = lanes
        self._size = size
        self._key = seed, epoch
        self._run = run
        self._window = run * runs
        self._runs = Permutation(size // run, seed, epoch, " runs")
        # The range is rotated, so that each epoch has other runs, and other items in the short run that comes last.
        self._shift = int(Permutation(size, seed, epoch)(np.zeros(min(size, 1))).sum())

    def __call__(self, places: Array) -> Array:
        windows, mixed = np.divmod(places, self._window)
        for window in np.unique(windows).tolist():
            start = window * self._window
            inside = windows == window
            mixed[inside] = start + self._mix(mixed[inside], window, min(self._window, self._size - start))
        runs, within = np.divmod(mixed, self._run)
        whole = runs < self._size // self._run
        runs[whole] = self._runs(runs[whole])
        items: Array = (runs * self._run + within + self._shift) % self._size
        return items

    def _mix(self, places: Array, window: int, size: int) -> Array:
        """The order within a window of `size` items."""
        length, longer = divmod(size, self._lanes)  # the first `longer` lanes have one more item, which comes last
        order = Permutation(length, *self._key, f" {window}")
        if self._lanes == 1:
            return order(places)
        within, lane = np.divmod(places, self._lanes)
        body = within < length
        # The lanes share one permutation, and each begins at another place of it.
        within[body] = order((within + lane * length // self._lanes)[body] % max(1, length))
        items: Array = lane * length + np.minimum(lane, longer) + within
        return items
