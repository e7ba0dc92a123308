"""Stacks samples whose shapes differ, by padding each axis at its end."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tfstream.adapters.torch.tensors import TensorBatch, refuse_second_batching, tensor_of
from tfstream.errors import SchemaError
from tfstream.schema import dtypes
from tfstream.schema.arrays import as_array
from tfstream.schema.batch import Array
from tfstream.schema.tree import Path, key_of


def pad_collate(samples: Any, *, value: float | Mapping[str, float] = 0, lengths: bool = False) -> Any:
    """A `collate_fn` that pads. It takes a list of samples, or a batch of a `StreamDataset` or a `ReplayDataset`.

    Dicts and tuples keep their nesting. A list, such as the steps of a sequence, is an axis. Strings stay in lists.

    Args:
        samples: what the DataLoader hands over.
        value: what to pad with; or a dict of that by key, with 0 for the other keys.
        lengths: return a pair: the batch, and in the same nesting each sample's length along its first axis.
            A leaf that has no axis has None.
    """
    fills = value if isinstance(value, Mapping) else None

    def leaf(items: Any, path: Path) -> tuple[Any, Any]:
        names = [name for name in path if isinstance(name, str)]
        fill = value if fills is None else fills.get(key_of(path), fills.get("/".join(names), 0))
        try:
            return _stacked(items, fill)
        except SchemaError as error:
            raise SchemaError(f"{key_of(path) or 'the samples'}: {error}") from None

    if isinstance(samples, Mapping):
        columns, sizes = _pad_columns(samples, (), leaf)
        batch: Any = copy.copy(samples)
        batch.update(columns)
    elif not len(samples):
        raise SchemaError("there are no samples to stack")
    elif isinstance(samples[0], TensorBatch):
        refuse_second_batching()
    else:
        batch, sizes = _stack_samples(samples, (), leaf)
    return (batch, sizes) if lengths else batch


def _unzipped(like: Any, pairs: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    """Splits each child's (batch, lengths) pair, and returns two containers of the same kind as `like`."""
    batches = [batch for batch, _ in pairs]
    lengths = [length for _, length in pairs]
    if isinstance(like, Mapping):
        return dict(zip(like, batches, strict=True)), dict(zip(like, lengths, strict=True))
    make = getattr(like, "_make", tuple)  # the documented constructor of a named tuple
    return make(batches), make(lengths)


def _child_keys(node: Any) -> Any:
    return node.keys() if isinstance(node, Mapping) else range(len(node)) if isinstance(node, tuple) else None


def _stack_samples(items: Sequence[Any], path: Path, leaf: Any) -> tuple[Any, Any]:
    keys = _child_keys(items[0])
    for number, item in enumerate(items):
        if _child_keys(item) != keys:
            raise SchemaError(
                f"{key_of(path) or 'the samples'}: sample {number} has {list(_child_keys(item) or ())!r:.400}, "
                f"and sample 0 has {list(keys or ())!r:.400}. Choose keys with a description, or defaults in a schema"
            )
    if keys is None:
        return (None, None) if items[0] is None else leaf(items, path)
    return _unzipped(items[0], [_stack_samples([item[key] for item in items], (*path, key), leaf) for key in keys])


def _pad_columns(node: Any, path: Path, leaf: Any) -> tuple[Any, Any]:
    keys = _child_keys(node)
    if keys is not None:
        return _unzipped(node, [_pad_columns(node[key], (*path, key), leaf) for key in keys])
    if not isinstance(node, np.ndarray) or not node.dtype.hasobject or not node.size:
        return tensor_of(node), None
    # In a whole episode, a field with a varying axis is itself an object array, with an array for each step.
    items = [list(item) if _holds_arrays(item) else item for item in node.flat]
    padded, sizes = leaf(items, path)
    if isinstance(padded, list):
        return node, None
    return padded.reshape(*node.shape, *padded.shape[1:]), sizes.reshape(node.shape)


def _holds_arrays(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.hasobject and isinstance(next(item.flat, None), np.ndarray)


def _stacked(items: Sequence[Any], fill: Any) -> tuple[Any, torch.Tensor | None]:
    has_axis = all(isinstance(item, list) or getattr(item, "ndim", 0) for item in items)
    sizes = torch.tensor([len(item) for item in items]) if has_axis else None
    if any(map(_is_text, items)):
        return list(items), sizes
    return tensor_of(_padded(items, fill)), sizes


def _is_text(item: Any) -> bool:
    if isinstance(item, list):
        return any(map(_is_text, item))
    return isinstance(item, bytes | str | memoryview) or (isinstance(item, np.ndarray) and item.dtype.kind in "OSU")


def _padded(items: Sequence[Any], fill: Any) -> Array:
    # An empty list has neither a dtype nor a number of axes, so it is only padding.
    arrays = {
        number: _padded(item, fill) if isinstance(item, list) else as_array(item)
        for number, item in enumerate(items)
        if not isinstance(item, list) or item
    }
    if not arrays:
        return np.empty((len(items), 0), np.float32)
    shapes = {array.shape for array in arrays.values()}
    if len({len(shape) for shape in shapes}) > 1:
        raise SchemaError(f"the shapes {sorted(shapes)!r:.200} have different numbers of axes")
    kinds = {array.dtype for array in arrays.values() if array.size} or {next(iter(arrays.values())).dtype}
    if len(kinds) > 1:
        raise SchemaError(f"the samples have different dtypes: {', '.join(sorted(kind.name for kind in kinds))}")
    result = np.empty((len(items), *map(max, zip(*shapes, strict=True))), kinds.pop())
    if len(shapes) > 1 or len(arrays) < len(items):
        padding, lost = dtypes.cast(np.asarray(fill), result.dtype, rounds=True)
        if np.any(lost) and fill != 0:
            raise SchemaError(f"the padding {fill!r:.80} does not fit {result.dtype.name}. Give a value for each key")
        result[...] = padding if fill != 0 else np.zeros((), result.dtype)
    for number, array in arrays.items():
        corner: Any = (number, *map(slice, array.shape))
        result[corner] = array
    return result
