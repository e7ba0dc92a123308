"""Both directions of one loop: `WorkerChannel` takes its plan to the workers, and `LoopTracker` records what returns.

A `LoopTracker` counts only the batches that came out of the loader, never those that the workers have prefetched.
"""

from __future__ import annotations

import collections
import contextvars
import weakref
from collections.abc import Mapping
from typing import Any

from tfstream.adapters.torch.frameworks import FrameworkContext
from tfstream.adapters.torch.passes import EpochPosition, WorkerCursor
from tfstream.adapters.torch.processes import Mailbox

CHANNELS: contextvars.ContextVar[Mapping[Any, WorkerChannel]] = contextvars.ContextVar("tfstream_channels")
"""The channels by their `EpochTracker`, while a loader's own code runs. A forked worker keeps them for life."""


class WorkerChannel:
    """Holds the plan of a loader's current loop, and this process's cursor in it.

    A worker inherits the plan when it starts. Persistent workers read later plans from shared memory.
    """

    plan: WorkerCursor

    def __init__(self, persistent: bool) -> None:
        self._mailbox = Mailbox() if persistent else None
        self._cursor: WorkerCursor | None = None

    def post(self, plan: WorkerCursor) -> None:
        self.plan = plan
        self._cursor = None
        if self._mailbox is not None:
            self._mailbox.post(plan)

    @property
    def cursor(self) -> WorkerCursor:
        """Also brings `plan` up to date."""
        if self._mailbox is not None and self._mailbox.fetch():
            self.plan = self._mailbox.value
            self._cursor = None
        if self._cursor is None:
            self._cursor = self.plan.restarted(self.plan.start)
        return self._cursor

    @cursor.setter
    def cursor(self, cursor: WorkerCursor) -> None:
        self._cursor = cursor


class LoopTracker:
    """The positions after the last few batches of a loop, in the trainer's process."""

    def __init__(self, plan: WorkerCursor, frameworks: FrameworkContext, after_finished_state: bool) -> None:
        self.plan = plan
        self.setup = plan.setup
        self.under_lightning = frameworks.training_epoch is not None
        self.lookahead = 0  # batches that a framework has taken from the loader but not yet given to the step
        self.loader_batches = 0  # batches that came out of the loader
        self.batches = 0  # those of them from this dataset's first item on; a wrapper may read another dataset first
        self.torchdata_state: Any = None  # the loader's state before the batch that Lightning holds back
        self.exhausted = False  # the loader has raised StopIteration
        self.closed = False  # the loader's iterator is gone
        self.exact = plan.setup.in_order or plan.setup.workers == 1  # one position describes all workers
        self.cursor: WorkerCursor | None = None  # replaces the positions in a loop that has no loader
        self._positions = collections.deque([plan.start])
        self._after_finished_state = after_finished_state
        self._prepared = None if frameworks.prepared is None else weakref.ref(frameworks.prepared)
        self._trainer = weakref.ref(frameworks.trainer) if self.under_lightning else None
        self._accelerate_iteration = getattr(frameworks.prepared, "iteration", 0)

    @property
    def latest(self) -> EpochPosition:
        return self._positions[-1]

    @property
    def has_items(self) -> bool:
        return self.batches > 0 or (self.cursor is not None and self.cursor.last_item is not None)

    def add(self, position: EpochPosition) -> None:
        self.batches += 1
        self._positions.append(position)
        if len(self._positions) > self.lookahead + 1:
            self._positions.popleft()

    def delivered(self, before_lookahead: bool = False) -> tuple[EpochPosition, bool]:
        """The position after what the training step has been given, and whether the pass is known to end there.

        `before_lookahead` says that Accelerate is asking between two steps, before it has read ahead.
        """
        if self.cursor is not None:
            return self.cursor.position(), self.exhausted
        batches_per_step = self.lookahead or 1
        held_back = self.batches % batches_per_step
        if self._ended_by_accelerate() or (self.exhausted and not held_back):
            return self.latest, True
        if self.batches and not held_back and not before_lookahead:
            held_back = self.lookahead
        return self._positions[-1 - held_back], self._ended_by_lightning()

    def miscounted_by_lightning(self) -> bool:
        """Whether Lightning may have carried a finished epoch's batch count into this epoch, and so ends it early.

        That happens when it resumes with `max_steps`, or with a dataset that has grown.
        """
        trainer = None if self._trainer is None else self._trainer()
        if trainer is None or not self._after_finished_state or self.exhausted or self.lookahead:
            return False
        return bool(0 < self.batches < trainer.num_training_batches)

    def _ended_by_accelerate(self) -> bool:
        """Whether Accelerate has given its last step. A rank that is sent its batches has no other sign of the end."""
        prepared = None if self._prepared is None else self._prepared()
        if prepared is None:
            return False
        return bool(prepared.end_of_dataloader or getattr(prepared, "iteration", 0) > self._accelerate_iteration)

    def _ended_by_lightning(self) -> bool:
        """Whether Lightning has given its epoch's last step. It stops there, without exhausting the loader."""
        trainer = None if self._trainer is None else self._trainer()
        if trainer is None or self.miscounted_by_lightning():
            return False
        return bool(trainer.is_last_batch) and self.batches > self.lookahead
