"""The interface between the epoch logic and a kind of data, which is a stream or a set of files.

The *progress* of a pass is opaque outside `Passes` and its cursor. It is the same on all ranks after each step.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tfstream.adapters.torch.processes import Ranks, worker_of

Order = Literal["fixed", "by epoch", "random"]
"""What the order of a pass depends on: nothing, the epoch, or also PyTorch's random state."""


@dataclass(frozen=True)
class LoopSetup:
    """Who reads in a loop, and how the loader batches the items."""

    rank: int = 0
    world_size: int = 1
    workers: int = 1
    in_workers: bool = False  # the loader reads in other processes, ahead of the trainer
    batch_size: int = 1
    drop_last: bool = False
    in_order: bool = True
    unwrapped: bool = True  # no wrapper or subclass changes what the dataset yields
    trains: bool = False  # gradients were enabled when the loop began
    synchronizes: bool = False  # ranks are expected to exchange gradients or metrics after each batch
    lightning: bool = False
    accelerate: bool = False
    dispatched: bool = False  # Accelerate reads on rank 0 for several ranks


class EpochPosition(NamedTuple):
    epoch: int
    progress: Any


@dataclass
class WorkerCursor(ABC):
    """How far one process has read in a pass."""

    setup: LoopSetup
    start: EpochPosition
    turn: int = field(default_factory=lambda: worker_of()[0])  # how many workers give a batch before this one
    last_item: Any = None  # set by `Passes.read` to identify the item that it last yielded
    steps_from_item: int = 0  # how many items the loader has made since then
    splits: bool = False  # a wrapper hands out each item in parts
    ended: bool = False
    skipped: int = 0  # samples that a condition has left out, up to the last item

    @abstractmethod
    def progress(self) -> Any:
        """The progress after the last item that went into the loader whole, or None if no item has."""

    def position(self) -> EpochPosition:
        progress = self.progress()
        return self.start if progress is None else EpochPosition(self.start.epoch, progress)

    def restarted(self, start: EpochPosition, turn: int | None = None) -> WorkerCursor:
        return type(self)(self.setup, start, worker_of()[0] if turn is None else turn)


class Passes(ABC):
    """What each epoch of a dataset contains. Only `read` and `following_progress` run in a loader's workers."""

    dataset: Any  # set by the dataset that holds this
    ranks: Ranks
    repeatable = True  # a pass that is read again comes in the same batches
    live_key: str | None = None  # equal for live datasets that would read the same samples
    skipped = 0  # in the running or last loop, up to the last batch that the trainer has received
    _resumed: EpochPosition | None = None

    @property
    def is_live(self) -> bool:
        """Whether a pass has no end, so that each epoch continues where the last one stopped."""
        return False

    def first_epoch(self) -> int:
        return 0

    def resume_at(self, position: EpochPosition) -> None:
        """Makes loops over the position's epoch start at that position."""
        self._resumed = position

    def pending_progress(self, epoch: int) -> Any:
        """Where a loop over `epoch` would start, or None for the beginning of the pass."""
        return self._resumed.progress if self._resumed is not None and self._resumed.epoch == epoch else None

    def merge_progress(self, before: Any, of_worker: Any) -> Any:
        """The progress of all workers together, after one of them has given a batch."""
        return of_worker

    def dump_settings(self) -> dict[str, Any]:
        """What has been set since the dataset was made, as further keys of its state."""
        return {}

    def load_settings(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Takes up what `dump_settings` has added to a state."""

    @abstractmethod
    def check_ranks(self, setup: LoopSetup) -> None:
        """Before each loop: raises if these ranks cannot share the data."""

    @abstractmethod
    def order(self, setup: LoopSetup) -> Order: ...

    @abstractmethod
    def plan(self, epoch: int, setup: LoopSetup, chosen_epoch: int | None) -> WorkerCursor:
        """A cursor at the start of a new loop. `chosen_epoch` is the last number that `set_epoch` was given."""

    @abstractmethod
    def read(self, cursor: WorkerCursor) -> Iterator[Any]:
        """One worker's items. Sets `cursor.last_item` before it yields each."""

    @abstractmethod
    def following_progress(self, progress: Any) -> Any:
        """The progress at the start of the next epoch. Every worker must get the same result."""

    @abstractmethod
    def is_over(self, position: EpochPosition, setup: LoopSetup) -> bool:
        """Whether the pass is known to have nothing after this position."""

    @abstractmethod
    def dump_progress(self, progress: Any) -> Any:
        """The progress as a JSON value."""

    @abstractmethod
    def parse_progress(self, saved: Any) -> Any: ...
