"""The dtypes that a field can have, and casts between them that lose nothing."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np

from tfstream.errors import SchemaError
from tfstream.schema.batch import Array

DType = np.dtype[Any]

BYTES: DType = np.dtype(bytes)
STR: DType = np.dtype(str)
_SMALL_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e5m2")  # numpy gets these from ml_dtypes


def resolve(spec: Any) -> DType:
    """The native dtype that `spec` names. Strings of every width are `BYTES` or `STR`."""
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str) and spec in _SMALL_FLOATS:
        try:
            spec = getattr(importlib.import_module("ml_dtypes"), spec)
        except ImportError:
            raise SchemaError(f"{spec} needs the ml_dtypes package: pip install ml-dtypes") from None
    try:
        # numpy reads None as float64, and parses a string with commas as a structure.
        dtype: DType | None = None if spec is None or "," in str(spec) else np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None:
        raise SchemaError(f"{spec!r:.80} is not a dtype. Use a name such as 'float32', 'bytes' or 'str'")
    if dtype.kind in "SUT":
        return BYTES if dtype.kind == "S" else STR
    if dtype.name in _SMALL_FLOATS:
        return dtype
    if dtype.kind not in "biufcmM" or dtype.char in "gG":
        raise SchemaError(f"dtype {dtype} cannot be stored. Use numbers, bool, bytes or str, in nested dicts")
    return np.dtype(dtype.name)


@functools.lru_cache(maxsize=1024)
def opaque(size: int) -> DType:
    """A dtype of `size` opaque bytes. With it, numpy copies a strided row in one step and not byte by byte."""
    return np.dtype((np.void, size))


def _kind(dtype: DType) -> str:
    return "f" if dtype.kind == "V" and dtype.name in _SMALL_FLOATS else dtype.kind


def bounds(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer or bool dtype."""
    if dtype.kind == "b":
        return 0, 1
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def cast(array: Array, dtype: DType, *, rounds: bool) -> tuple[Array, Any]:
    """`array` as `dtype`, and a mask (or one bool) of the values that the cast did not keep.

    With `rounds`, a float counts as kept unless it overflows.
    """
    if array.dtype == dtype or array.dtype.name == dtype.name:
        return array.astype(dtype, copy=False), False
    source, target = _kind(array.dtype), _kind(dtype)
    numbers = source in "biufc" and target in "biufc" and (source != "c" or target == "c")
    if not numbers and not (source == target and source in "mM"):
        return array, True
    array = array.astype(array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else array.dtype)
    with np.errstate(all="ignore"):
        if target == "c" and source != "c":
            real, lost = cast(array, np.empty(0, dtype).real.dtype, rounds=rounds)
            return real.astype(dtype), lost
        result = array.astype(dtype)
        if target in "biu":
            return result, _outside(array, dtype)
        if source in "biu":
            return result, _outside(result, array.dtype) | (result.astype(array.dtype) != array)
        if rounds and target in "fc":
            return result, (np.isfinite(array) != np.isfinite(result)) | (np.isnan(array) != np.isnan(result))
        if np.can_cast(array.dtype, dtype) and target in "fc":
            return result, False
        return result, (_bits(result.astype(array.dtype)) != _bits(array)).any(axis=-1)


def _bits(array: Array) -> Array:
    return array.ravel().view(np.uint8).reshape(*array.shape, array.itemsize)


def _outside(array: Array, dtype: DType) -> Any:
    """Which values are not integers in the range of `dtype`."""
    low, high = bounds(dtype)
    if _kind(array.dtype) == "f":
        wide = array.astype(np.float64)
        return ~((wide >= float(low)) & (wide < float(high + 1)) & (wide == np.trunc(wide)))
    own_low, own_high = bounds(array.dtype)
    scalar = array.dtype.type
    return (array < scalar(max(low, own_low))) | (array > scalar(min(high, own_high)))
