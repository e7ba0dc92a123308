"""FieldStats: the counts, range, mean and deviation of one field."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from tfstream.attributes import StrictAttributes
from tfstream.client.stats.moments import Moments
from tfstream.client.stats.row_sample import MOST_ROWS, RowSample
from tfstream.errors import BadArgument
from tfstream.schema.batch import Array
from tfstream.schema.field import Field, is_text


class FieldStats(StrictAttributes):
    """Statistics of a field of numbers, bools or times. NaNs and infinities are counted, and left out of the rest.

    `min`, `max`, `mean` and `std` have one value for each element, in an array of this `shape`: the field's, without
    the axes that vary. A complex field has one more axis, for its two parts. Where an element has no finite value,
    they are NaN.
    """

    def __init__(self, field: Field, quantiles: bool = False, sample_rows: int = MOST_ROWS) -> None:
        if is_text(field):
            raise BadArgument(f"a field of {field.dtype.name} has no statistics")
        self._field = field
        self._shape = (*(n for n in field.shape if n is not None), *[2] * (field.dtype.kind == "c"))
        self._count = 0
        self._first_nan: int | None = None
        self._values = 0  # finite or not
        self._moments = Moments.empty(_numbers(np.empty(0, field.dtype)).dtype, math.prod(self._shape))
        self._sample = RowSample(math.prod(self._shape), sample_rows) if quantiles else None
        self._sample_columns: Array | None = None  # after `pooled`: the sample's columns that each element joins

    def add(self, values: Array, offsets: npt.ArrayLike) -> None:
        """Takes a column of a batch, and the offsets of its samples."""
        if not len(values):
            return
        offsets = np.asarray(offsets)
        if None in self._field.shape:
            parts = list(map(self._as_rows, values) if None in self._field.shape[1:] else values)
            lengths: Any = list(map(len, parts))
            rows = np.concatenate(parts)
        else:
            lengths = 1
            rows = values
        matrix = _numbers(rows).reshape(len(rows), math.prod(self._shape))
        missing = np.isnat(rows).reshape(matrix.shape) if rows.dtype.kind in "mM" else None
        if not self._moments.add(matrix, missing):
            bad = (~np.isfinite(matrix) if missing is None else missing).any(axis=1)
            self._note_nan(int(np.repeat(offsets, lengths)[bad].min()))
        if self._sample is not None:
            self._sample.add(
                matrix if missing is None else np.where(missing, np.nan, matrix), [offsets[0], self._count]
            )
        self._count += len(values)
        self._values += matrix.size

    def _as_rows(self, value: Array) -> Array:
        """A value of varying shape, with all the axes that vary as its first."""
        varying = [axis for axis, size in enumerate(self._field.shape) if size is None]
        moved = np.moveaxis(value, varying, range(len(varying)))
        return moved.reshape(math.prod(moved.shape[: len(varying)]), *moved.shape[len(varying) :])

    def _note_nan(self, offset: int | None) -> None:
        if offset is not None and (self._first_nan is None or offset < self._first_nan):
            self._first_nan = offset

    def merge(self, other: FieldStats) -> None:
        """Adds the samples that `other` has taken, of the same field."""
        if (other._shape, other._field.dtype) != (self._shape, self._field.dtype):
            raise BadArgument(f"the statistics of {other._field} cannot be merged into those of {self._field}")
        self._moments = self._moments.joined(other._moments)
        self._count += other._count
        self._values += other._values
        self._note_nan(other._first_nan)
        if self._sample is not None and other._sample is not None:
            self._sample.merge(other._sample)
        else:
            self._sample = None

    def pooled(self, keep: int | Iterable[int] = ()) -> FieldStats:
        """The statistics over all axes but these. `keep=-1` gives one value for each channel of an image."""
        axes = [keep] if isinstance(keep, int) else list(keep)
        elements = np.arange(math.prod(self._shape)).reshape(self._shape)
        try:
            moved = np.moveaxis(elements, axes, range(-len(axes), 0))
        except ValueError:
            raise BadArgument(f"keep={keep!r:.80} does not name distinct axes of the shape {self._shape}") from None
        result = copy.copy(self)
        pooled_axes = moved.ndim - len(axes)
        result._shape = moved.shape[pooled_axes:]
        groups = moved.reshape(math.prod(moved.shape[:pooled_axes]), math.prod(result._shape))
        result._moments = self._moments.folded(groups)
        earlier = self._sample_columns
        result._sample_columns = groups if earlier is None else np.concatenate(earlier[:, groups])
        return result

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def count(self) -> int:
        """The number of samples."""
        return self._count

    @property
    def first_nan(self) -> int | None:
        """The lowest offset of a sample that holds a NaN or an infinity."""
        return self._first_nan

    @property
    def nans(self) -> int:
        """How many values are NaN or infinite."""
        return self._values - int(self._moments.count.sum())

    @property
    def finite(self) -> Any:
        """How many finite values each element has had."""
        return self._shaped(self._moments.count.copy())

    @property
    def min(self) -> Any:
        return self._end(self._moments.low)

    @property
    def max(self) -> Any:
        return self._end(self._moments.high)

    @property
    def mean(self) -> Any:
        """In float64. That of times counts their unit."""
        return self._shaped(self._moments.mean())

    @property
    def std(self) -> Any:
        """The deviation of the whole population, as `numpy.std` gives it, in float64."""
        return self._shaped(self._moments.std())

    def quantile(self, q: npt.ArrayLike) -> Any:
        """As `numpy.quantile`, over up to 100,000 random samples. It needs `quantiles=True`."""
        q = np.asarray(q, np.float64)
        if self._sample is None:
            raise BadArgument("these statistics were made without quantiles=True")
        rows = self._sample.rows()
        if rows is None or not rows.size:
            return self._shaped(np.full((*q.shape, math.prod(self._shape)), np.nan))
        if self._sample_columns is not None:
            rows = rows[:, self._sample_columns].reshape(-1, math.prod(self._shape))
        rows = rows.astype(np.float64)
        if np.isfinite(rows).all():
            return self._shaped(np.quantile(rows, q, axis=0))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # for an element with no finite value
            return self._shaped(np.nanquantile(np.where(np.isfinite(rows), rows, np.nan), q, axis=0))

    def _end(self, values: Array) -> Any:
        seen = self._moments.count > 0
        if self._field.dtype.kind in "mM":
            return self._shaped(np.where(seen, values, np.iinfo(np.int64).min).view(self._field.dtype))
        return self._shaped(values.copy() if seen.all() else np.where(seen, values, np.nan))

    def _shaped(self, values: Array) -> Any:
        return values.reshape(values.shape[:-1] + self._shape)[()]

    def __repr__(self) -> str:
        whole = self.pooled()
        return (
            f"<FieldStats of {self._count} samples, shape {self._shape}: min {whole.min}, max {whole.max}, "
            f"mean {whole.mean:.6g}, std {whole.std:.6g}, nans {self.nans}, first_nan {self._first_nan}>"
        )


def _numbers(values: Array) -> Array:
    """The same values as integers, float32 or float64."""
    kind = values.dtype.kind
    if kind == "c":
        return np.stack([values.real, values.imag], axis=-1)
    if kind in "bmM":
        return values.view(np.uint8 if kind == "b" else np.int64)
    return values if kind in "iu" or values.itemsize >= 4 else values.astype(np.float32)
