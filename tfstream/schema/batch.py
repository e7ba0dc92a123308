"""What readers yield."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

if TYPE_CHECKING:
    from tfstream.schema.schema import Schema

Array = npt.NDArray[Any]
Columns = dict[str, Array]
"""A batch without its nesting: one column for each key."""

MASK = "window_mask"
"""The column that stands for `batch.mask` where there are only columns. Images often have a field named `mask`."""


class _Unset:
    """Stands in for an attribute that was never set on a batch.

    Every batch that tfstream makes has `offsets`. A batch with none was rebuilt from its columns, as by
    `type(batch)(columns)`, and has lost its attributes: None would be a wrong answer.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: Any, owner: type | None = None) -> Any:
        if batch is None or "offsets" in vars(batch):
            return None
        name = self._name
        cure = (
            "To resume, save the dataset's state_dict(), or read .position before the batch is rebuilt"
            if name == "position"
            else f"Make it a column first: DataLoader(..., collate_fn=lambda b: {{**b, {name!r}: b.{name}}})"
        )
        raise AttributeError(
            f"this batch has lost its .{name}, because it was rebuilt from its columns, as Accelerate, Lightning "
            f"and DistributedDataParallel do. {cure}"
        )


class Batch(dict[str, Any]):
    """Samples as columns: the nesting of a sample, with one leading axis on every leaf.

    `offsets` names each sample in its stream. `position` is where a reader goes on after this batch.
    A `Replay` sets `weights`. Windows have a `mask`, which is a dict for windows by field. The others are None.
    On a batch that was rebuilt from its columns alone, all four raise `AttributeError`.
    """

    __slots__ = ("__dict__", "__weakref__", "_schema")  # the schema is a slot, so that no pickle or tensor copy has it
    _schema: Schema

    offsets: Any = _Unset()
    position: Any = _Unset()
    mask: Any = _Unset()
    weights: Any = _Unset()

    def copy(self) -> Batch:
        """A shallow copy, with the attributes."""
        result = type(self)(self)
        vars(result).update(vars(self))
        if hasattr(self, "_schema"):
            result._schema = self._schema
        return result

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def to_arrow(self) -> Any:
        """A `pyarrow.Table` with a column for each key, and `offset`. It may share the batch's memory.

        A `Replay` adds the column `weight`, and padded windows `window_mask`.
        """
        conversion = importlib.import_module("tfstream.schema.arrow.to_arrow")  # it imports this module
        return conversion.batch_table(self, self._schema.fields if hasattr(self, "_schema") else {})


def batch_of(schema: Schema, columns: Columns) -> Batch:
    """These columns, nested. The batch keeps the schema, since an empty or ragged column does not show its type."""
    batch = Batch(schema.nest(columns))
    batch._schema = schema
    return batch
