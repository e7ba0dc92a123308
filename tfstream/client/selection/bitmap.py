"""The verdicts on a fixed range of offsets, at one bit each, for jobs that select once and then read in any order."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tfstream.schema.batch import Array

_ONES = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class Bitmap:
    """The selected offsets from `start` up to `stop`. `masks` are as `Selector.masks` yields them."""

    def __init__(self, start: int, stop: int, masks: Iterable[tuple[int, Array]]) -> None:
        self.start = start
        self.stop = stop
        self.count = 0
        self._bits = np.zeros(-(-(stop - start) // 8), np.uint8)
        for first, mask in masks:
            byte, bit = divmod(first - start, 8)
            packed = np.packbits(np.concatenate([np.zeros(bit, bool), mask]), bitorder="little")
            self._bits[byte : byte + len(packed)] |= packed
            self.count += int(np.count_nonzero(mask))

    def mask(self, start: int, stop: int) -> Array:
        """Whether each offset of a part of the range is selected."""
        byte, bit = divmod(start - self.start, 8)
        return np.unpackbits(self._bits[byte:], count=bit + stop - start, bitorder="little")[bit:].view(bool)

    def part(self, start: int, stop: int) -> Bitmap:
        return Bitmap(start, stop, [(start, self.mask(start, stop))])

    def cuts(self, parts: int) -> list[int]:
        """The bounds of at most so many parts of the range, with about equally many selected offsets in each."""
        ends = np.cumsum(_ONES[self._bits], dtype=np.int64)
        inner = self.start + 8 * (ends.searchsorted(np.arange(1, parts) * (self.count / parts)) + 1)
        return sorted({self.start, *inner.clip(max=self.stop).tolist(), self.stop})

    def holds(self, offsets: Array) -> Array:
        """Whether each of these offsets is selected."""
        places = offsets - self.start
        found: Array = (self._bits[places >> 3] >> (places & 7) & 1).astype(bool)
        return found
