"""Turns a tree's leaves into numpy arrays and back, bit for bit. It never imports PyTorch or JAX.

numpy has no bfloat16 and no 8-bit floats. They are held as unsigned integers of their size, so that neither the daemon
nor a PyTorch program needs the package `ml_dtypes`.
"""

from __future__ import annotations

import functools
import re
import sys
from typing import Any, NamedTuple, cast

import numpy as np

from tfstream.errors import SchemaError
from tfstream.schema import dtypes
from tfstream.schema.arrays import as_array
from tfstream.schema.batch import Array

try:  # here, because a child of `fork` would hang on an import that a fetcher's thread had begun
    import ml_dtypes
except ImportError:
    ml_dtypes = None  # type: ignore[assignment]

_SMALL_FLOAT = re.compile(r"bfloat16|float8_[a-z0-9]+")


class Leaf(NamedTuple):
    kind: str  # "tensor" (PyTorch's), "array" (anyone else's), "scalar" (numpy's) or "number" (Python's)
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


@functools.lru_cache(maxsize=64)
def stored_dtype(name: str) -> dtypes.DType:
    """The dtype that holds the bits of a leaf's values."""
    if _SMALL_FLOAT.fullmatch(name):
        return np.dtype(np.uint16 if name == "bfloat16" else np.uint8)
    dtype = dtypes.resolve(name)
    if dtype.kind in "SU":
        raise SchemaError("an array of strings is not a weight")
    return dtype


def to_numpy(value: Any) -> tuple[Leaf, Array]:
    """What the leaf is, and its values in their stored dtype. They may share its memory."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        name = str(value.dtype).removeprefix("torch.")
        try:
            if _SMALL_FLOAT.fullmatch(name):
                value = value.detach().view(torch.int16 if name == "bfloat16" else torch.int8)
            array = value.numpy(force=True)
        except (TypeError, ValueError, RuntimeError) as error:
            raise SchemaError(f"only a dense tensor that holds its values can be published: {error}") from None
        return Leaf("tensor", name, array.shape), array.view(stored_dtype(name))
    if not hasattr(value, "__array__") and not isinstance(value, int | float | complex):
        raise SchemaError(
            f"a {type(value).__name__} cannot be published. A tree is made of dicts, lists and tuples, with arrays, "
            "tensors, numbers, strings and None in them. For a PyTorch model, pass model.state_dict() or "
            "list(model.parameters())"
        )
    array = as_array(value)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    kind = "scalar" if isinstance(value, np.generic) else "array" if hasattr(value, "__array__") else "number"
    name = _name_of(array.dtype)
    return Leaf(kind, name, array.shape), array.view(stored_dtype(name))


@functools.lru_cache(maxsize=64)
def _name_of(dtype: dtypes.DType) -> str:
    """`dtype.name` takes microseconds, which count in a tree of thousands of leaves."""
    if dtype.kind in "OSUT" or dtype.names:
        raise SchemaError("its values are not numbers of one dtype. Give an array of numbers")
    return dtype.name


def prepare(leaf: Leaf, stored: Array) -> Array:
    """The slow half of `restore`, for a background thread: gives small floats a dtype that numpy can compute with."""
    if not _SMALL_FLOAT.fullmatch(leaf.dtype) or _torch_for(leaf) is not None:
        return stored
    if (dtype := getattr(ml_dtypes, leaf.dtype, None)) is not None:
        return cast(Array, stored.view(dtype))
    if leaf.dtype != "bfloat16":
        raise SchemaError(f"{leaf.dtype} needs the ml_dtypes package: pip install ml-dtypes")
    wide: Array = stored.astype(np.uint32)
    wide <<= 16  # a bfloat16 is the upper half of the float32 of the same value
    return wide.view(np.float32)


def restore(leaf: Leaf, prepared: Array) -> Any:
    """The leaf as the user gets it. It shares the memory of `prepared`."""
    torch = _torch_for(leaf)
    if torch is None:
        return prepared.item() if leaf.kind == "number" else prepared[()] if leaf.kind == "scalar" else prepared
    if not _SMALL_FLOAT.fullmatch(leaf.dtype):
        return torch.from_numpy(prepared)
    if not hasattr(torch, leaf.dtype):
        raise SchemaError(f"PyTorch {torch.__version__} has no {leaf.dtype}. Upgrade it")
    if prepared.dtype == np.float32:  # it was widened before PyTorch was imported
        return torch.from_numpy(prepared).to(torch.bfloat16)
    return torch.from_numpy(prepared.view(f"i{prepared.itemsize}")).view(getattr(torch, leaf.dtype))


def _torch_for(leaf: Leaf) -> Any:
    return sys.modules.get("torch") if leaf.kind == "tensor" else None
