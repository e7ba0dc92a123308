"""For each stored step, where the steps before and after it in its sequence are. It takes 8 bytes for each offset."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfstream.client.sequences.linker import Linker
from tfstream.client.sequences.sliding import SlidingArray
from tfstream.schema.batch import Array

_FARTHEST = 2**32 - 1


class StepLinks:
    """For each offset, the distance to the next and to the previous step of its sequence. 0 means no link."""

    def __init__(self) -> None:
        self._ahead = SlidingArray(np.uint32)
        self._behind = SlidingArray(np.uint32)
        self._linker = Linker()
        self._oldest = 0

    def cover(self, start: int, stop: int) -> None:
        """Makes room for these offsets, and forgets those before `start`."""
        self._oldest = start
        self._ahead.cover(start, stop)
        self._behind.cover(start, stop)

    def add(self, offsets: Array, steps: Array) -> tuple[Array, Array]:
        """Links these steps, which are newer than all earlier ones.

        Returns the rows whose step number does not rise, and the sorted offsets that were unlinked because their
        chain may mix two episodes.
        """
        previous, repeats, unsure = self._linker.link(offsets, steps, self._oldest)
        linked = (previous >= 0) & (offsets - previous <= _FARTHEST)
        self.join(previous[linked], offsets[linked])
        return repeats, self._unlink(unsure) if len(unsure) else unsure

    def join(self, earlier: Array, later: Array) -> None:
        """Links each of `earlier` to the step at the same place in `later`."""
        distances = later - earlier
        self._ahead.array[earlier - self._ahead.base] = distances
        self._behind.array[later - self._behind.base] = distances

    def _unlink(self, newest: Array) -> Array:
        """Removes all links of the chains that end at these offsets. Returns all their offsets, sorted."""
        offsets = np.sort(np.concatenate([newest, *self.back(newest, _FARTHEST)]))
        self._ahead.array[offsets - self._ahead.base] = 0
        self._behind.array[offsets - self._behind.base] = 0
        return offsets

    def back(self, offsets: Array, count: int) -> Iterator[Array]:
        """Yields the offsets 1, 2, ... `count` steps before these, leaving out those that have no such step."""
        for _ in range(count):
            distances = self._behind.array[offsets - self._behind.base]
            offsets = offsets - distances
            offsets = offsets[(distances > 0) & (offsets >= self._oldest)]
            yield offsets
            if not len(offsets):
                return

    def following(self, start: int, stop: int, count: int) -> Iterator[Array]:
        """Yields the offsets 1, 2, ... `count` steps after each sequence's last step between `start` and `stop`."""
        offsets = np.arange(start, stop)
        for _ in range(count):
            distances = self._ahead.array[offsets - self._ahead.base]
            offsets = offsets + distances
            offsets = offsets[(distances > 0) & (offsets >= stop)]
            if not len(offsets):
                return
            yield offsets

    def depths(self, offsets: Array, most: int) -> Array:
        """How many steps each of these has before it, counting no further than `most`."""
        depths = np.zeros(len(offsets), np.int64)
        for _ in range(most):
            distances = self._behind.array[offsets - self._behind.base]
            moves = (distances > 0) & (offsets - distances >= self._oldest)
            if not moves.any():
                break
            offsets = offsets - distances * moves
            depths += moves
        return depths

    def cut(self, offsets: Array) -> None:
        """Takes these steps out of their sequences."""
        for earlier in self.back(offsets, 1):
            self._ahead.array[earlier - self._ahead.base] = 0
        self._behind.array[self.rows(offsets, 0, 1)[:, 1] - self._behind.base] = 0
        self._behind.array[offsets - self._behind.base] = 0

    def rows(self, current: Array, before: int, after: int) -> Array:
        """A row of offsets around each current step. No link within `before` steps may lead to a forgotten offset."""
        places = np.empty((before + 1 + after, len(current)), np.int64)
        places[before] = current - self._ahead.base
        for step in range(before, 0, -1):
            np.subtract(places[step], self._behind.array.take(places[step]), out=places[step - 1])
        for step in range(before, before + after):
            np.add(places[step], self._ahead.array.take(places[step]), out=places[step + 1])
        rows: Array = np.add(places.T, self._ahead.base, order="C")
        return rows
