"""Converts users' values into numpy arrays. A value is never changed: a lossy conversion is refused."""

from __future__ import annotations

import datetime
import math
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.errors import SchemaError
from tfstream.schema import dtypes
from tfstream.schema.batch import Array

BYTES_LIKE = (bytes, bytearray, memoryview)
_LISTS = (list, tuple, deque)
_TIMES = (datetime.date, datetime.timedelta)
_SAME_SIZE = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}  # torch cannot export these to numpy


def objects(items: Iterable[Any]) -> Array:
    """A 1-D object array of `items`, whatever their shapes."""
    return np.fromiter(items, object)


def size_of(value: Any) -> int:
    """The bytes of an array, with those of the arrays and strings that it holds."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(size_of, value.flat)) if value.dtype == object else 0)
    return len(value) if isinstance(value, bytes | str) else 0


def as_array(value: Any) -> Array:
    """`value` as an array. Strings are held as objects, because numpy's own types drop trailing NULs."""
    if type(value) is np.ndarray and value.dtype.kind not in "OSUT":
        return value
    if isinstance(value, (str, *BYTES_LIKE, PurePath)):
        return objects([_plain(value)]).reshape(())
    if value is None or isinstance(value, Mapping):
        raise SchemaError(f"expected an array, a number or a string, got {type(value).__name__}")
    if np.ma.is_masked(value):
        raise SchemaError("a masked array would lose its mask. Send .filled() and the mask as two fields")
    try:
        if type(value) is np.ndarray and value.dtype.kind == "O":
            shape = value.shape
            array = _from_lists(value.tolist())
            return array.reshape(shape) if value.size == 0 else array
        if isinstance(value, _LISTS):
            return _from_lists(value)
        array = np.asarray(_plain(value))
        if array.dtype.kind == "O" and array.ndim:  # such as a pandas Series of arrays
            return as_array(array)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise SchemaError(f"cannot make an array of this {type(value).__name__}: {error}") from None
    return array.astype(object) if array.dtype.kind in "SUT" else array


def element_count(value: Any, depth: int = 0) -> int:
    """A lower bound on the numbers in `value`, found without copying or converting it."""
    if isinstance(value, _LISTS):
        if not value or depth > limits.AXES:
            return 0
        return len(value) * element_count(value[0], depth + 1)
    try:
        return int(math.prod(getattr(value, "shape", ())))
    except (TypeError, ValueError):
        return 0


def text_bytes(value: Any, depth: int = 0) -> int:
    """A lower bound on the bytes of the strings in `value`, found without copying them."""
    if isinstance(value, (str, *BYTES_LIKE)):
        return value.nbytes if isinstance(value, memoryview) else len(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = value.ravel().tolist()
    if isinstance(value, _LISTS) and depth <= limits.AXES:
        return sum(text_bytes(item, depth + 1) for item in value)
    return 0


def _from_lists(value: Any) -> Array:
    first = value
    for _ in range(64):
        if isinstance(first, _LISTS) and first:
            first = first[0]
    if isinstance(first, (str, *BYTES_LIKE)):
        return np.array(value, object)
    value = _with_arrays(value, 0)
    array: Array = np.asarray(value)
    if array.dtype.kind in "SU":
        return np.array(value, object)
    if array.dtype.kind in "fc" and array.size:
        # numpy converts integers to floats in a list that has a float, or that mixes int64 and uint64.
        with np.errstate(all="ignore"):
            large = np.abs(array.astype(np.complex128)) >= 2.0**53
        if large.any():
            for given, made in zip(np.array(value, object)[large], array[large].tolist(), strict=True):
                if isinstance(given, (int, np.integer)) and int(given) != made:
                    raise SchemaError(f"{given} and the numbers beside it fit no one dtype")
    return array


def _with_arrays(value: Any, depth: int) -> Any:
    """Nested lists, with `as_array` applied to the tensors and masked arrays in them."""
    if not isinstance(value, _LISTS):
        return as_array(value) if hasattr(value, "__array__") else _plain(value)
    if depth > limits.AXES:
        raise SchemaError(f"lists are nested deeper than the limit of {limits.AXES} axes")
    if all(kind in (int, float, bool, np.ndarray) or issubclass(kind, np.generic) for kind in set(map(type, value))):
        return value
    return [_with_arrays(item, depth + 1) for item in value]


def _plain(value: Any) -> Any:
    """Converts what numpy would keep as an object (a time, a path) or refuse (a tensor on a GPU)."""
    if isinstance(value, _TIMES):
        return _from_time(value)
    if isinstance(value, PurePath):
        return str(value)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    value = value.detach().cpu().resolve_conj().resolve_neg()
    name = str(value.dtype).removeprefix("torch.")
    if name in _SAME_SIZE:
        return value.view(getattr(torch, _SAME_SIZE[name])).numpy().view(dtypes.resolve(name))
    return value


def _from_time(value: datetime.date | datetime.timedelta) -> Any:
    """A time with a zone becomes UTC."""
    if hasattr(value, "to_numpy"):  # pandas' times have nanoseconds
        return value.to_numpy()
    if isinstance(value, datetime.timedelta):
        return np.timedelta64(value // datetime.timedelta(microseconds=1), "us")
    if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
        value = value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
    return np.datetime64(value)
