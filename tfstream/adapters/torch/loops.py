"""One loop over a dataset, as the trainer sees it and as a worker does.

The trainer decides a `LoopPlan` once, and a `WorkerChannel` takes it to all workers. Each worker reads from a
`Cursor`, and every batch brings that cursor's `Place` back. So the trainer's `Loop` knows what was handed to the
training step, whatever the workers have fetched.
"""

from __future__ import annotations

import collections
import contextvars
import pickle
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfstream.adapters.torch.frameworks import Callers
from tfstream.adapters.torch.processes import Shared, worker_of
from tfstream.errors import BadArgument

_PLAN_WORDS = 32 * 1024

CHANNELS: contextvars.ContextVar[dict[int, WorkerChannel]] = contextvars.ContextVar("tfstream_channels")
"""By the dataset's `id`, while a loader's own code runs. A forked worker keeps it for life."""


@dataclass(frozen=True)
class Setting:
    """Who reads in a loop, and how the loader batches what it reads."""

    rank: int = 0
    world_size: int = 1
    workers: int = 1
    batch_size: int = 1
    drop_last: bool = False
    in_order: bool = True
    steps: bool = False  # whether each item of a loader is known to be one step: it batches, or Lightning steps on it
    plain: bool = True  # whether nothing lies between that loader and the dataset's own `__iter__`
    trains: bool = False  # whether gradients were enabled when the loop began
    evaluates: bool = False  # whether Lightning validates or tests in this loop
    accelerate: bool = False
    dispatched: bool = False  # whether rank 0 reads for several ranks


class Place(NamedTuple):
    """A point in a pass. What `progress` holds is the dataset's own affair."""

    epoch: int
    progress: Any


@dataclass(frozen=True)
class LoopPlan:
    setting: Setting
    place: Place


@dataclass
class Cursor:
    """How far one process has come."""

    setting: Setting
    start: Place
    turn: int  # how many other workers give a batch before this one's first
    mark: Any = None  # the dataset's note of the last item that it gave
    ended: bool = False
    # Streams only. A wrapper may hand out a batch in parts, and then the last one is still open.
    earlier: Any = None  # the mark before `mark`
    items: int = 0  # that the loader has made since `mark`
    splits: bool = False


class WorkerChannel:
    """Takes the plan of each loop to the workers of one loader. Persistent workers read it from shared memory."""

    def __init__(self, persistent: bool) -> None:
        self._shared = Shared([0] * _PLAN_WORDS) if persistent else None  # a serial number, a length, the plan
        self._serial = 0
        self._cursor: Cursor | None = None
        self._plan: LoopPlan | None = None

    def post(self, plan: LoopPlan) -> None:
        self._plan = plan
        self._cursor = None
        if self._shared is not None:
            data = pickle.dumps(plan)
            room = memoryview(self._shared.values).cast("B")[16:]
            if len(data) > len(room):
                raise BadArgument("this position is too large for persistent workers. Use persistent_workers=False")
            room[: len(data)] = data
            self._serial += 1
            self._shared.values[1] = len(data)
            self._shared.values[0] = self._serial

    @property
    def plan(self) -> LoopPlan:
        if self._shared is not None and (serial := self._shared.values[0]) != self._serial:
            self._plan = pickle.loads(memoryview(self._shared.values).cast("B")[16 : 16 + self._shared.values[1]])
            self._serial = serial
            self._cursor = None
        assert self._plan is not None
        return self._plan

    @property
    def cursor(self) -> Cursor:
        plan = self.plan
        if self._cursor is None:
            self._cursor = Cursor(plan.setting, plan.place, worker_of()[0])
        return self._cursor

    @cursor.setter
    def cursor(self, cursor: Cursor) -> None:
        self._cursor = cursor


class Loop:
    """The trainer's record of a loop: the place after each of the last batches that came out of the loader."""

    def __init__(self, plan: LoopPlan, found: Callers, after_finished_state: bool) -> None:
        self.setting = plan.setting
        self.start = plan.place
        self._after_finished_state = after_finished_state
        self.under_lightning = found.training_epoch is not None
        self.lookahead = 0  # batches that a framework takes before it gives the step the one before them
        self.taken = 0  # batches that came out of the loader
        self.batches = 0  # those of them since this dataset's first item
        self.loader_state: Any = None  # torchdata's, from before the batch that Lightning holds back
        self.stopped = False  # whether the loader has run out
        self.closed = False  # whether its iterator is gone
        self.exact = plan.setting.in_order or plan.setting.workers == 1
        self.cursor: Cursor | None = None  # stands in for the places where there is no loader
        self._places = collections.deque([plan.place], 1)
        self._prepared = None if found.prepared is None else weakref.ref(found.prepared)
        self._trainer = weakref.ref(found.trainer) if self.under_lightning else None
        self._iteration = getattr(found.prepared, "iteration", 0)

    @property
    def latest(self) -> Place:
        return self._places[-1]

    def add(self, place: Place) -> None:
        self.batches += 1
        if self._places.maxlen != self.lookahead + 1:
            self._places = collections.deque(self._places, self.lookahead + 1)
        self._places.append(place)

    def ended_by_accelerate(self) -> bool:
        """Whether Accelerate has given its last step. Ranks that it sends their batches to have no other sign."""
        prepared = None if self._prepared is None else self._prepared()
        if prepared is None:
            return False
        return bool(prepared.end_of_dataloader or getattr(prepared, "iteration", 0) > self._iteration)

    def ended_by_lightning(self) -> bool:
        """Whether Lightning has given its epoch's last step. It stops there, and does not ask for another batch."""
        trainer = None if self._trainer is None else self._trainer()
        if trainer is None or self.miscounted_by_lightning():
            return False
        return bool(trainer.is_last_batch) and self.batches > self.lookahead

    def miscounted_by_lightning(self) -> bool:
        """Whether it may have carried the count of a finished epoch into this one, which it then ends early.

        It does so when it resumes with `max_steps`, or with a dataset that has grown.
        """
        trainer = None if self._trainer is None else self._trainer()
        if trainer is None or not self._after_finished_state or self.stopped or self.lookahead:
            return False
        return bool(0 < self.batches < trainer.num_training_batches)

    def given(self, before_lookahead: bool = False) -> tuple[Place, bool]:
        """The place after what the training step has been given, and whether that is known to be all."""
        step = self.lookahead or 1
        held = self.batches % step
        if self.ended_by_accelerate() or (self.stopped and not held):
            return self.latest, True
        if self.lookahead and self.batches and not held and not before_lookahead:
            held = step
        return self._places[-1 - held], self.ended_by_lightning()
