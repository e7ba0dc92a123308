"""A sum tree over a sliding range of offsets, for draws in proportion to their masses.

Nodes cover fixed spans of offsets and are always summed afresh from their children. So the tree depends on
its leaves alone, not on their history: rounding never builds up, and a restored tree draws the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tfstream.client.sequences.sliding import SlidingArray
from tfstream.schema.batch import Array

FAN_BITS, LEVELS = 4, 3
FAN = 1 << FAN_BITS
SPAN = FAN**LEVELS  # offsets under one node of the top level; the alignment of a SlidingArray
_SPANS_AT_ONCE = 16  # bounds the temporary arrays

MIN_MASS = np.float32(1e-35)  # of a priority of 0, which is drawn only when there is nothing else


class SumTree:
    """A mass for each offset, 0 if it cannot be drawn. An offset that is switched off keeps its mass, and counts as 0.

    `count` is the number of offsets that can be drawn. Changes to whole ranges are summed only when a sum is needed,
    which for a uniform draw among many offsets is never.
    """

    def __init__(self) -> None:
        self.count = 0
        self.leaves = SlidingArray(np.float32)
        self._switches: SlidingArray | None = None  # None while all offsets are on
        self._sums = [SlidingArray(np.float64, FAN**level) for level in range(1, LEVELS + 1)]
        self._least = [SlidingArray(np.float32, FAN**level, np.inf) for level in range(1, LEVELS + 1)]
        self._stale = SlidingArray(bool, SPAN)  # the top nodes under which the sums are out of date
        self._any_stale = False

    @property
    def total(self) -> float:
        self._sum_stale()
        return float(self._sums[-1].array.sum())

    @property
    def least(self) -> float:
        """The smallest mass above `MIN_MASS`, or infinity."""
        self._sum_stale()
        return float(self._least[-1].array.min(initial=np.inf))

    def cover(self, start: int, stop: int) -> None:
        """Makes room for these offsets. Those before `start` must have been cleared."""
        for level in (self.leaves, self._switches, self._stale, *self._sums, *self._least):
            if level is not None:
                level.cover(start, stop)

    def get(self, offsets: Array) -> Array:
        """The masses, also of offsets that are switched off."""
        masses: Array = self.leaves.array.take(offsets - self.leaves.base)
        return masses

    def drawable(self, offsets: Array) -> Array:
        """Those of `offsets` that can be drawn."""
        if self._switches is not None:
            offsets = offsets.compress(self._switches.array.take(offsets - self._switches.base))
        kept: Array = offsets.compress(self.get(offsets) > 0)
        return kept

    def set(self, offsets: Array, masses: Array | float) -> None:
        """`offsets` are sorted and distinct."""
        if len(offsets):
            places = offsets - self.leaves.base
            self.count -= self._count_at(places)
            self.leaves.array[places] = masses
            self.count += self._count_at(places)
            self._sum_above(places >> FAN_BITS)

    def fill(self, start: int, stop: int, mass: float) -> None:
        with self._changing(start, stop) as places:
            self.leaves.array[places] = mass

    def switch(self, start: int, on: Array) -> None:
        """Switches the offsets from `start` on or off. From the first call on, an offset is off until it is named."""
        if self._switches is None:
            with self._changing(self.leaves.base, self.leaves.base + len(self.leaves.array)):
                self._switches = SlidingArray(bool)
                self._switches.base = self.leaves.base
                self._switches.array = np.zeros(len(self.leaves.array), bool)
        with self._changing(start, start + len(on)) as places:
            self._switches.array[places] = on

    def any_on(self) -> bool:
        return self._switches is None or bool(self._switches.array.any())

    def switch_all_on(self) -> None:
        with self._changing(self.leaves.base, self.leaves.base + len(self.leaves.array)):
            self._switches = None

    @contextmanager
    def _changing(self, start: int, stop: int) -> Iterator[slice]:
        """Gives the places of these offsets, and afterwards notes that they have changed."""
        low = start - self.leaves.base
        high = max(start, stop) - self.leaves.base
        before = self._count_at(slice(low, high))
        yield slice(low, high)
        self.count += self._count_at(slice(low, high)) - before
        self._stale.array[low // SPAN : -(-high // SPAN)] = True
        self._any_stale = True

    def _count_at(self, places: Array | slice) -> int:
        drawable = self.leaves.array[places] > 0
        if self._switches is not None:
            drawable &= self._switches.array[places]
        return int(np.count_nonzero(drawable))

    def _leaves_under(self, nodes: Array) -> Array:
        masses: Array = self.leaves.array.reshape(-1, FAN).take(nodes, 0)
        if self._switches is not None:
            masses *= self._switches.array.reshape(-1, FAN).take(nodes, 0)
        return masses

    def _sum_stale(self) -> None:
        if self._any_stale:
            tops = np.flatnonzero(self._stale.array)
            for row in range(0, len(tops), _SPANS_AT_ONCE):
                firsts = tops[row : row + _SPANS_AT_ONCE, None] * (SPAN // FAN)
                self._sum_above((firsts + np.arange(SPAN // FAN)).ravel())
            self._stale.array[tops] = False
            self._any_stale = False

    def _sum_above(self, nodes: Array) -> None:
        """Recomputes the sums and minimums of these sorted nodes of the lowest level, and of their ancestors."""
        for level, (sums, least) in enumerate(zip(self._sums, self._least, strict=True)):
            nodes = nodes[np.concatenate(([True], nodes[1:] != nodes[:-1]))]
            if level == 0:
                below = self._leaves_under(nodes)
                smallest = np.where(below > MIN_MASS, below, np.float32(np.inf))
            else:
                below = self._sums[level - 1].array.reshape(-1, FAN)[nodes]
                smallest = self._least[level - 1].array.reshape(-1, FAN)[nodes]
            sums.array[nodes] = below.sum(axis=1, dtype=np.float64)
            least.array[nodes] = smallest.min(axis=1)
            nodes = nodes >> FAN_BITS

    def draw(self, random: np.random.Generator, count: int) -> Array:
        self._sum_stale()
        # Each level gets its own random number. The remainder of a single number is too coarse beside a large mass.
        dice = random.random((LEVELS + 1, count))
        running = np.cumsum(self._sums[-1].array)
        nodes = np.searchsorted(running, (1 - dice[0]) * running[-1])
        for level, die in zip((*self._sums[-2::-1], None), dice[1:], strict=True):
            below = self._leaves_under(nodes) if level is None else level.array.reshape(-1, FAN).take(nodes, 0)
            running = below.cumsum(axis=1, dtype=np.float64)
            nodes = nodes * FAN + (running >= ((1 - die) * running[:, -1])[:, None]).argmax(axis=1)
        offsets: Array = nodes + self.leaves.base
        return offsets
