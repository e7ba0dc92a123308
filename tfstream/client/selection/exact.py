"""Comparisons and arithmetic on columns, with the results that Python's own numbers would give.

numpy wraps integers around, and rounds them to compare them with floats. Here a column of numbers has a bool, integer
or float dtype, or else holds Python's ints and floats as objects: the slow form, for when nothing else is exact.
A result never depends on the form. A constant is a column of one value. Callers silence numpy's float warnings.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tfstream.schema.batch import Array
from tfstream.schema.dtypes import DType, bounds

Operator = Callable[[Any, Any], Any]

EXACT_IN_FLOAT = 2**53  # float64 holds every integer up to this
_FEW_MEMBERS = 8  # comparing with each is faster than a search
_MIRRORED: dict[Operator, Operator] = {
    operator.eq: operator.eq,
    operator.lt: operator.gt,
    operator.le: operator.ge,
    operator.gt: operator.lt,
    operator.ge: operator.le,
}


def constant(value: float | str | bytes | None) -> Array:
    if isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63):
        return np.array([value], np.float64 if isinstance(value, float) else np.int64)
    return np.array([value], object)


def rounded(value: Any, dtype: DType | None) -> Any:
    """A float as a field of this dtype would store it, unless it would become zero or infinite there."""
    if dtype is None or dtype.kind not in "fV" or not isinstance(value, float):
        return value
    stored = float(np.array(value).astype(dtype))
    return stored if stored and math.isfinite(stored) else value


def native(column: Array) -> Array:
    """A field's column in a dtype that numpy computes with quickly."""
    return column.astype(np.float32) if column.dtype.kind in "fV" and column.itemsize < 4 else column


def truth(column: Array) -> Array:
    """Which numbers are neither zero nor NaN."""
    return column if column.dtype == bool else (column != 0) & (column == column)


def compare(op: Operator, left: Array, right: Array) -> Array:
    """`op` is one of == < <= > >=."""
    if len(right) == 1:
        return _compare_with(op, left, right.item())
    if len(left) == 1:
        return _compare_with(_MIRRORED[op], right, left.item())
    common = np.result_type(left, right)
    if common.kind == "f" and any(_is_integer(side) and _largest(side) > EXACT_IN_FLOAT for side in (left, right)):
        common = np.dtype(object)
    result: Array = op(left.astype(common, copy=False), right.astype(common, copy=False))
    return result


def _compare_with(op: Operator, column: Array, value: float) -> Array:
    if _is_integer(column):
        low, high = bounds(column.dtype)
        if not low <= value <= high:  # NaN too
            return np.full(len(column), op(low, value))
        if value != math.floor(value):
            if op is operator.eq:
                return np.zeros(len(column), bool)
            op = operator.le if op in (operator.lt, operator.le) else operator.gt
        other: Any = column.dtype.type(math.floor(value))
    elif column.dtype.kind == "f" and _float(value) == value:
        dtype = column.dtype if float(column.dtype.type(value)) == value else np.dtype(np.float64)
        column = column.astype(dtype, copy=False)
        other = dtype.type(value)
    else:
        column = column.astype(object, copy=False)
        other = np.array([value], object)
    return np.asarray(op(column, other))


class Members:
    """The numbers or the strings of a list after `in`."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = {value for value in values if value == value}
        self._sorted: dict[DType, Array] = {}  # those that a column of this dtype can hold

    def holds(self, column: Array) -> Array:
        if column.dtype == object:
            return np.fromiter(map(self._values.__contains__, column.tolist()), bool, len(column))
        if (members := self._sorted.get(column.dtype)) is None:
            members = self._sorted[column.dtype] = self._fitting(column.dtype)
        if len(members) > _FEW_MEMBERS:
            result: Array = members.take(members.searchsorted(column), mode="clip") == column
            return result
        result = np.zeros(len(column), bool)
        for member in members:
            result |= column == member
        return result

    def _fitting(self, dtype: DType) -> Array:
        if dtype.kind == "f":
            return np.sort(np.array([v for v in self._values if float(dtype.type(_float(v))) == v], dtype))
        low, high = bounds(dtype)
        return np.sort(np.array([int(v) for v in self._values if low <= v <= high and v == int(v)], dtype))


def calculate(op: Operator, left: Array, right: Array) -> Array:
    """`+ - * // %` are exact on integers, where a division by zero gives NaN. All else is computed in float64."""
    if op in (operator.truediv, operator.pow) or "f" in (left.dtype.kind, right.dtype.kind):
        left, right = np.broadcast_arrays(_floats(left), _floats(right))
        result = np.asarray(op(left, right))
        if op is operator.pow:
            result[np.isnan(left) | np.isnan(right)] = np.nan  # an unset value stays unset, even to the power of 0
        return result
    if _is_integer(left) and _is_integer(right):
        sizes = _largest(left), _largest(right)
        divides = op in (operator.floordiv, operator.mod)
        if max(*sizes, math.prod(sizes) if op is operator.mul else 0 if divides else sum(sizes)) < 2**63:
            result = np.asarray(op(left.astype(np.int64, copy=False), right.astype(np.int64, copy=False)))
            return np.where(right == 0, np.nan, result.astype(object)) if divides and not right.all() else result
    each = np.frompyfunc(lambda a, b: _calculate_one(op, a, b), 2, 1)
    return np.asarray(each(left.astype(object), right.astype(object)))


def _calculate_one(op: Operator, left: float, right: float) -> Any:
    if isinstance(left, float) or isinstance(right, float):
        return float(op(np.float64(_float(left)), np.float64(_float(right))))
    return math.nan if right == 0 and op in (operator.floordiv, operator.mod) else op(left, right)


def signed(op: Callable[[Any], Any], column: Array) -> Array:
    """`op` is a negation or `abs`."""
    if _is_integer(column):
        column = column.astype(np.int64 if _largest(column) < 2**63 else object)
    result: Array = op(column)
    return result


def _is_integer(column: Array) -> bool:
    return column.dtype.kind in "biu"


def _largest(integers: Array) -> int:
    return max(-int(integers.min(initial=0)), int(integers.max(initial=0)))


def _float(value: float) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _floats(column: Array) -> Array:
    if column.dtype == object:
        return np.fromiter(map(_float, column.tolist()), np.float64, len(column))
    return column.astype(np.float64, copy=False)
