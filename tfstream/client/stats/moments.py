"""Running counts, ranges and sums for each column of a matrix. Values that are not finite are counted and left out.

The sums are of distances from a pivot: one of the column's first values, or 0 if that is near them. So a small
deviation survives a large mean, as in timestamps.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tfstream.schema import dtypes
from tfstream.schema.batch import Array

_TILE_BYTES = 4 << 20  # of the floats that are summed at once, so that they stay in the processor's last cache
_NARROW = 48  # numpy reduces fewer columns than this faster if each is contiguous
_NEAR = 16  # times the range of the first values
_BYTE_ROWS = 256  # the squares of so many bytes have an exact sum in float32


@dataclass
class Moments:
    """Each array has one value for each column. `low` and `high` mean nothing where `count` is 0."""

    count: Array
    low: Array
    high: Array
    pivot: Array
    total: Array
    squares: Array

    @classmethod
    def empty(cls, dtype: dtypes.DType, width: int) -> Moments:
        """`dtype` is an integer, float32 or float64."""
        least, most = (-np.inf, np.inf) if dtype.kind == "f" else dtypes.bounds(dtype)
        ends = np.full(width, most, dtype), np.full(width, least, dtype)
        return cls(np.zeros(width, np.int64), *ends, np.zeros(width, dtype), np.zeros(width), np.zeros(width))

    def add(self, matrix: Array, missing: Array | None = None) -> bool:
        """Leaves out the values that `missing` marks too. Returns whether all values were counted."""
        rows, width = matrix.shape
        is_byte = matrix.itemsize == 1
        room = _TILE_BYTES // (4 if is_byte else 8)
        height = max(1, min(rows, _BYTE_ROWS if is_byte and width >= _NARROW else max(64, room // max(1, width))))
        span = max(1, room // height)
        whole = True
        with np.errstate(all="ignore"):
            for left in range(0, width, span):
                columns = slice(left, left + span)
                for top in range(0, rows, height):
                    place = slice(top, top + height), columns
                    tile = np.asfortranarray(matrix[place]) if width < _NARROW else matrix[place]
                    whole &= self._add_tile(tile, columns, None if missing is None else missing[place])
        return whole

    def _add_tile(self, tile: Array, columns: slice, missing: Array | None) -> bool:
        low = tile.min(axis=0)
        high = tile.max(axis=0)
        if tile.dtype.kind == "f" and not (np.isfinite(low.min()) and np.isfinite(high.max())):
            missing = ~np.isfinite(tile)
        if missing is not None:
            low = np.where(missing, self.low[columns], tile).min(axis=0)
            high = np.where(missing, self.high[columns], tile).max(axis=0)
        count = self.count[columns]
        if tile.itemsize == 1:  # these sums are exact, and need no pivot
            distances: Array = tile.astype(np.float32 if len(tile) <= _BYTE_ROWS else np.float64)
        else:
            if not count.all():
                is_far = np.abs(low.astype(np.float64)) > _NEAR * (high.astype(np.float64) - low)
                np.copyto(self.pivot[columns], low * is_far, where=count == 0)
            distances = _distances(tile, self.pivot[columns])
        count += len(tile)
        if missing is not None:
            distances[missing] = 0
            count -= missing.sum(axis=0)
        np.minimum(self.low[columns], low, out=self.low[columns])
        np.maximum(self.high[columns], high, out=self.high[columns])
        self.total[columns] += np.einsum("ij->j", distances)  # a matrix product would wake BLAS's threads
        self.squares[columns] += np.einsum("ij,ij->j", distances, distances)
        return missing is None or not missing.any()

    def folded(self, groups: Array) -> Moments:
        """Column n of the result joins the columns `groups[:, n]`."""
        count = self.count[groups]
        result = Moments.empty(self.low.dtype, groups.shape[1])
        if not len(groups):
            return result
        result.count = count.sum(axis=0)
        result.low = self.low[groups].min(axis=0)
        result.high = self.high[groups].max(axis=0)
        if self.low.itemsize > 1:
            result.pivot = result.low.copy()
        with np.errstate(all="ignore"):
            shift = np.where(count > 0, _distances(self.pivot[groups], result.pivot), 0)
            total = self.total[groups]
            result.total = (total + count * shift).sum(axis=0)
            result.squares = (self.squares[groups] + shift * (2 * total + count * shift)).sum(axis=0)
        return result

    def joined(self, other: Moments) -> Moments:
        both = Moments(*(np.concatenate(pair) for pair in zip(vars(self).values(), vars(other).values(), strict=True)))
        return both.folded(np.arange(len(both.count)).reshape(2, len(self.count)))

    def mean(self) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.pivot + self.total / self.count)

    def std(self) -> Array:
        with np.errstate(all="ignore"):
            std = np.sqrt(np.maximum(self.squares / self.count - (self.total / self.count) ** 2, 0))
        return np.where(np.isfinite(self.squares), std, np.inf)  # squares overflow from about 1e154 on


def _distances(values: Array, pivot: Array) -> Array:
    """`values - pivot` in float64. Integers of 64 bits are subtracted first, since float64 would round them."""
    rough = values.astype(np.float64)
    if not pivot.any():
        return rough
    rough -= pivot.astype(np.float64)
    if values.dtype.kind == "f" or values.itemsize < 8:
        return rough
    return np.where(np.abs(rough) < 2.0**62, (values - pivot).view(np.int64), rough)
