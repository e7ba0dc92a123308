"""Converts numpy values and batches to tensors. Every bit, and a batch's attributes, survive a DataLoader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from tfstream import limits
from tfstream.adapters.torch.private_apis import default_collate_fn_map
from tfstream.errors import BadArgument
from tfstream.schema.batch import Batch

# Shared memory costs a file and a connection for each tensor. Up to this size, the worker's pipe is faster.
_PIPED_BYTES = 256 * limits.KIB


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """The same nesting, with `function` of each leaf."""
    if isinstance(node, dict):
        return {key: map_leaves(function, value) for key, value in node.items()}
    if type(node) in (tuple, list):
        return type(node)(map_leaves(function, value) for value in node)
    return function(node)


def tensor_of(value: Any) -> Any:
    """Numbers as a tensor that shares their memory, and times as int64. Anything else stays as it is."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OSU":
        return value
    array = np.asarray(value)
    if array.dtype.kind in "mM":
        return torch.from_numpy(array.view(np.int64))
    if array.dtype.isbuiltin == 2:  # bfloat16 and float8, which PyTorch has but does not take from numpy
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def needs_conversion(value: Any) -> bool:
    """Whether `default_collate` would refuse or alter this value, or the values of this field."""
    return _has_unsupported_dtype(value) or _is_narrow_float(value)


def collatable(leaf: Any) -> Any:
    """The leaf in a form that `default_collate` keeps exactly."""
    if _has_unsupported_dtype(leaf):
        return tensor_of(leaf)
    return np.asarray(leaf) if _is_narrow_float(leaf) else leaf


def _is_narrow_float(value: Any) -> bool:
    """`default_collate` passes such a scalar through a double, which changes the bits of a NaN."""
    return hasattr(value, "dtype") and value.dtype.char in "efF" and not value.shape


def _has_unsupported_dtype(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return dtype is not None and (
        dtype.isbuiltin == 2 or dtype.kind in "mM" or (dtype == np.uint64 and not value.shape)
    )


class TensorBatch(Batch):
    """A Batch of tensors. Columns of strings, and those with an axis that varies, are numpy arrays of objects."""

    @classmethod
    def of(cls, batch: Batch, function: Callable[[Any], Any] = tensor_of) -> TensorBatch:
        result = cls(map_leaves(function, batch))
        for name, value in vars(batch).items():
            setattr(result, name, value if name == "position" else map_leaves(function, value))
        return result

    def to(self, *args: Any, **kwargs: Any) -> TensorBatch:
        """The batch with `Tensor.to` of its columns, its `mask` and its `weights`. Its `offsets` stay."""
        result = self.of(self, lambda leaf: leaf.to(*args, **kwargs) if isinstance(leaf, torch.Tensor) else leaf)
        if "offsets" in vars(self):
            result.offsets = self.offsets
        return result

    def __copy__(self) -> Batch:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        sent = self.of(self, _PipedTensor.of) if torch.utils.data.get_worker_info() else self
        return TensorBatch, (dict(sent),), vars(sent)


class _PipedTensor:
    """A small tensor that goes from a worker to the trainer as bytes, and not through shared memory."""

    def __init__(self, array: Any) -> None:
        self._array = array

    @classmethod
    def of(cls, leaf: Any) -> Any:
        if type(leaf) is not torch.Tensor:
            return leaf
        try:
            array = leaf.numpy()
        except (TypeError, RuntimeError):  # on a device, in a graph, or of a dtype that numpy lacks
            return leaf
        return cls(array) if array.nbytes <= _PIPED_BYTES else leaf

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)


def refuse_second_batching(*_: Any, **__: Any) -> NoReturn:
    raise BadArgument("this dataset yields whole batches. Give the DataLoader batch_size=None")


# A stack of batches would keep only the first batch's position.
default_collate_fn_map[TensorBatch] = refuse_second_batching
