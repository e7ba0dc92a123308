"""A uniform random sample of a matrix's rows, in bounded memory. It holds all of them while they are few."""

from __future__ import annotations

import numpy as np

from tfstream.schema.batch import Array

MOST_ROWS = 100_000
_MOST_VALUES = 1 << 22
_LEAST_ROWS = 16


class RowSample:
    """Each row draws a number, and the rows with the lowest are kept. So two samples can be joined."""

    def __init__(self, width: int, most_rows: int = MOST_ROWS) -> None:
        self._size = max(_LEAST_ROWS, min(most_rows, _MOST_VALUES // max(1, width)))
        self._parts: list[tuple[Array, Array]] = []  # the draws, and their rows
        self._held = 0
        self._bar = 1.0  # no row with a higher draw can be among the lowest

    def add(self, matrix: Array, seed: list[int]) -> None:
        self._keep(np.random.default_rng(seed).random(len(matrix)), matrix)

    def merge(self, other: RowSample) -> None:
        for draws, rows in other._parts:
            self._keep(draws, rows)

    def rows(self) -> Array | None:
        if not self._parts:
            return None
        self._compact()
        return self._parts[0][1]

    def _keep(self, draws: Array, rows: Array) -> None:
        kept = np.flatnonzero(draws < self._bar)
        if len(kept):
            self._parts.append((draws[kept], rows[kept]))
            self._held += len(kept)
            if self._held > 2 * self._size:
                self._compact()

    def _compact(self) -> None:
        draws, rows = (np.concatenate(arrays) for arrays in zip(*self._parts, strict=True))
        if len(draws) > self._size:
            lowest = np.argpartition(draws, self._size)[: self._size]
            draws = draws[lowest]
            rows = rows[lowest]
            self._bar = float(draws.max())
        self._parts = [(draws, rows)]
        self._held = len(draws)
