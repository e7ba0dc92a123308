"""A sum tree over a sliding range of offsets, for draws in proportion to their masses.

Nodes cover fixed spans of offsets and are always summed afresh from their children. So the tree depends on
its leaves alone, not on their history: rounding never builds up, and a restored tree draws the same.
"""

from __future__ import annotations

import numpy as np

from tfstream.client.sequences.sliding import SlidingArray
from tfstream.schema.batch import Array

FAN_BITS, LEVELS = 4, 3
FAN = 1 << FAN_BITS
SPAN = FAN**LEVELS  # offsets under one node of the top level; the alignment of a SlidingArray

MIN_MASS = np.float32(1e-35)  # of a priority of 0, which is drawn only when there is nothing else


class SumTree:
    """A mass for each offset, 0 if it cannot be drawn. `count` is the number of masses above 0."""

    def __init__(self) -> None:
        self.count = 0
        self.leaves = SlidingArray(np.float32)
        self._sums = [SlidingArray(np.float64, FAN**level) for level in range(1, LEVELS + 1)]
        self._least = [SlidingArray(np.float32, FAN**level, np.inf) for level in range(1, LEVELS + 1)]

    @property
    def total(self) -> float:
        return float(self._sums[-1].array.sum())

    @property
    def least(self) -> float:
        """The smallest mass above `MIN_MASS`, or infinity."""
        return float(self._least[-1].array.min(initial=np.inf))

    def cover(self, start: int, stop: int) -> None:
        """Makes room for these offsets. Those before `start` must have been cleared."""
        for level in (self.leaves, *self._sums, *self._least):
            level.cover(start, stop)

    def get(self, offsets: Array) -> Array:
        masses: Array = self.leaves.array[offsets - self.leaves.base]
        return masses

    def set(self, offsets: Array, masses: Array | float) -> None:
        """`offsets` are sorted and distinct."""
        if len(offsets):
            leaves = self.leaves.array
            places = offsets - self.leaves.base
            self.count -= int(np.count_nonzero(leaves[places]))
            leaves[places] = masses
            self.count += int(np.count_nonzero(leaves[places]))
            self._sum_above(places)

    def fill(self, start: int, stop: int, mass: float) -> None:
        for low in range(start, stop, 16 * SPAN):
            self.set(np.arange(low, min(low + 16 * SPAN, stop)), mass)

    def _sum_above(self, nodes: Array) -> None:
        """Recomputes the sums and minimums of the ancestors of these sorted leaves."""
        for level, (sums, least) in enumerate(zip(self._sums, self._least, strict=True)):
            nodes = nodes >> FAN_BITS
            nodes = nodes[np.concatenate(([True], nodes[1:] != nodes[:-1]))]
            if level == 0:
                below = self.leaves.array.reshape(-1, FAN)[nodes]
                smallest = np.where(below > MIN_MASS, below, np.float32(np.inf))
            else:
                below = self._sums[level - 1].array.reshape(-1, FAN)[nodes]
                smallest = self._least[level - 1].array.reshape(-1, FAN)[nodes]
            sums.array[nodes] = below.sum(axis=1, dtype=np.float64)
            least.array[nodes] = smallest.min(axis=1)

    def draw(self, random: np.random.Generator, count: int) -> Array:
        # Each level gets its own random number. The remainder of a single number is too coarse beside a large mass.
        dice = random.random((LEVELS + 1, count))
        running = np.cumsum(self._sums[-1].array)
        nodes = np.searchsorted(running, (1 - dice[0]) * running[-1])
        for level, die in zip((*self._sums[-2::-1], self.leaves), dice[1:], strict=True):
            running = level.array.reshape(-1, FAN)[nodes].cumsum(axis=1, dtype=np.float64)
            nodes = nodes * FAN + (running >= ((1 - die) * running[:, -1])[:, None]).argmax(axis=1)
        offsets: Array = nodes + self.leaves.base
        return offsets
