"""An array with an item for each offset of a range that moves forward."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from tfstream.schema.batch import Array

ALIGNMENT = 4096  # of `base` and of the number of offsets that an array holds


class SlidingArray:
    """An array with one item for every `unit` offsets. Item 0 is that of offset `base`."""

    def __init__(self, dtype: npt.DTypeLike, unit: int = 1, fill: float = 0) -> None:
        self.array: Array = np.empty(0, dtype)
        self.base = 0
        self._unit = unit
        self._fill = fill

    def cover(self, start: int, stop: int) -> None:
        """Makes room for these offsets. Those before `start` may be forgotten."""
        held = len(self.array) * self._unit
        base = start - start % ALIGNMENT
        size = ((stop - base) * 5 // 4 // ALIGNMENT + 1) * ALIGNMENT
        if stop > self.base + held or held > 2 * size:
            kept = self.array[(base - self.base) // self._unit :][: size // self._unit]
            self.array, self.base = np.full(size // self._unit, self._fill, self.array.dtype), base
            self.array[: len(kept)] = kept

    def between(self, start: int, stop: int) -> Array:
        """A view of these offsets' items. `unit` must be 1."""
        return self.array[start - self.base : stop - self.base]
