"""What readers yield."""

from __future__ import annotations

from typing import Any

import numpy.typing as npt

Array = npt.NDArray[Any]
Columns = dict[str, Array]
"""A batch without its nesting: one column for each key."""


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

    offsets: Any = _Unset()
    position: Any = _Unset()
    mask: Any = _Unset()
    weights: Any = _Unset()

    def copy(self) -> Batch:
        """A shallow copy, with the attributes."""
        result = type(self)(self)
        vars(result).update(vars(self))
        return result
