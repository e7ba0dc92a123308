"""Batches of tensors, which keep their bits and their attributes on the way through a DataLoader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from tfstream import limits
from tfstream.errors import BadArgument
from tfstream.schema.batch import Batch

# Shared memory costs a file and a connection for each tensor. Up to this size, the worker's pipe is faster.
_PIPED_BYTES = 256 * limits.KIB


def mapped(function: Callable[[Any], Any], node: Any) -> Any:
    """The same nesting, with `function` of each leaf."""
    if isinstance(node, dict):
        return {key: mapped(function, value) for key, value in node.items()}
    if type(node) in (tuple, list):
        return type(node)(mapped(function, value) for value in node)
    return function(node)


def tensor_of(value: Any) -> Any:
    """Numbers as a tensor on the same memory, and times as their counts. Anything else stays as it is."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OSU":
        return value
    array = np.asarray(value)
    if array.dtype.kind in "mM":
        return torch.from_numpy(array.view(np.int64))
    if array.dtype.isbuiltin == 2:  # bfloat16 and float8, which PyTorch has but does not take from numpy
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


class TensorBatch(Batch):
    """A Batch of tensors. Columns of strings, and those with an axis that varies, are numpy arrays of objects."""

    @classmethod
    def of(cls, batch: Batch, function: Callable[[Any], Any] = tensor_of) -> TensorBatch:
        result = cls(mapped(function, batch))
        for name, value in vars(batch).items():
            setattr(result, name, value if name == "position" else function(value))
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
        sent = self.of(self, _Piped.of) if torch.utils.data.get_worker_info() else self
        return TensorBatch, (dict(sent),), vars(sent)


class _Piped:
    """A small tensor, which is pickled as its bytes."""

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
        return _unpiped, (self._array,)


def _unpiped(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def batched_twice(*_: Any, **__: Any) -> NoReturn:
    raise BadArgument("this dataset yields whole batches. Give the DataLoader batch_size=None")


# Stacked batches would carry the position of the first alone.
default_collate_fn_map[TensorBatch] = batched_twice
