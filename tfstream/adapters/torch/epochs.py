"""The epochs of a dataset: which pass a loop reads, when the next begins, and the state that resumes one.

Only the trainer's process moves to another epoch, and only by what came out of its loader. Ranks that take
equally many batches therefore agree, with no message between them.
"""

from __future__ import annotations

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from tfstream.adapters.torch.frameworks import Callers, callers, datasets_in
from tfstream.adapters.torch.loops import CHANNELS, Cursor, Loop, LoopPlan, Place, Setting, WorkerChannel
from tfstream.adapters.torch.processes import Ranks, Shared, worker_of
from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import integer
from tfstream.errors import BadArgument

T = TypeVar("T")

Order = Literal["fixed", "by epoch", "random"]
"""What the order of a pass depends on: nothing, the epoch, or also PyTorch's random state."""

STATE_KEY = "tfstream"
"""In a dataset's state, the version of its form."""

_VERSION = 1
_UNSET = -1


class _Epoch:
    """The number of the pass that is being read; between loops, of the one that the next loop reads.

    Unlike a property, it gives way to an attribute of this name that a user's subclass sets.
    """

    def __get__(self, dataset: Any, owner: type | None = None) -> Any:
        return self if dataset is None else dataset._present_epoch()


class EpochDataset(StrictAttributes, IterableDataset[T]):
    """A dataset that is read in passes. A subclass says what a pass is, by the methods at the end."""

    _epoch: int | None = None  # of the last loop, or the one chosen since
    _chosen: Shared  # by `set_epoch`, for persistent workers that get no plan
    _chosen_seen = _UNSET
    _just_chosen = False  # whether `set_epoch` was called since the last loop began
    _loaded: tuple[Place, bool] | None = None  # by `load_state_dict`, until the next loop
    _resumed_epoch: int | None = None  # the unfinished pass of a loaded state
    _batches_to_skip = 0  # by the next loader, which resumes a state that has only their number
    _lead: int | None = None  # this dataset's epoch minus Lightning's
    _loop: Loop | None = None
    _inherited: WorkerChannel | None = None  # in a spawned worker

    epoch = _Epoch()

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._chosen = Shared([_UNSET])

    def set_epoch(self, epoch: int) -> None:
        """Chooses the pass that the next loop reads. Every rank must be given the same number."""
        epoch = integer("epoch", epoch)
        found = callers()
        if found.starts_loop and any(one is self for one in datasets_in(getattr(found.prepared, "dataset", None))):
            return  # Accelerate's own count, which starts from 0 again after every resume
        if self._loaded is not None and epoch != self._loaded[0].epoch:
            self._batches_to_skip = 0
        self._chosen.values[0] = self._chosen_seen = self._epoch = epoch
        self._just_chosen = True
        self._loop = None

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and the place after the last batch that the training step was given. It holds for all ranks."""
        channel = self._channel()
        if channel is not None:  # asked from within a loader, so it is this worker's own
            cursor = channel.cursor
            turn = cursor.turn if self._settled_mark(cursor) is None else cursor.setting.workers - 1
            return {**self._state_at(self._place_of(cursor), False), "turn": turn}
        found = callers()
        found.check_loader_state()
        if self._loop is not None and not self._loop.exact:
            raise BadArgument(
                "this loop has no single place to resume from, because its workers are not read in turn, are in "
                "different epochs, or split the stream's batches. Use in_order=True, and leave repeating the dataset "
                "to the training loop; or save the state_dict() of a StatefulDataLoader over your wrapper"
            )
        return self._state_at(*self._reached(before_lookahead=found.prepared is not None))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from a `state_dict`, which may be another rank's."""
        try:
            if state[STATE_KEY] != _VERSION:
                raise ValueError(f"its version is {state[STATE_KEY]!r:.20}, and this tfstream reads {_VERSION}")
            epoch = integer("epoch", state["epoch"])
            place = Place(epoch, None if state["progress"] is None else self._parse_progress(state["progress"]))
            finished = bool(state["finished"])
            lead = None if state["lead"] is None else int(state["lead"])
        except (LookupError, TypeError, ValueError) as error:
            raise BadArgument(f"this is not the state_dict() of this {type(self).__name__}: {error}") from None
        channel = self._channel()
        if channel is not None:
            plan = channel.plan
            if place.progress is not None and place.epoch >= plan.place.epoch:
                channel.cursor = Cursor(plan.setting, place, state.get("turn", worker_of()[0]))
            return
        self._resume_at(place)
        self._loaded = place, finished
        self._resumed_epoch = None if finished else epoch
        self._batches_to_skip = 0
        self._epoch = epoch + finished
        self._lead = lead
        self._just_chosen = False
        self._loop = None

    def __iter__(self) -> Iterator[T]:
        # Errors come from `next`, because one from `iter` would kill a persistent worker.
        channel = self._channel()
        if channel is not None:
            return itertools.chain.from_iterable(self._through_loader(channel))
        if self._chosen.values[0] != self._chosen_seen and get_worker_info() is not None:
            self._chosen_seen = self._epoch = self._chosen.values[0]
            self._loop = None
        return itertools.chain.from_iterable(self._without_loader())

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_loop": None}
        if (channel := self._channel()) is not None:
            state["_inherited"] = channel
        elif self._loop is not None:
            state["_epoch"] = self._next_epoch()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state.get("_epoch"), Shared):  # pickles of datasets that had no epoch but the chosen one
            chosen = state["_epoch"].values[0]
            state = {**state, "_chosen": Shared([_UNSET]), "_epoch": None if chosen == _UNSET else chosen}
        vars(self).update(state)

    # The trainer's side.

    def _begin_loop(self, setting: Setting, found: Callers) -> tuple[Loop, LoopPlan]:
        """Decides what a new loop reads."""
        setting = self._with_ranks(setting, found)
        self._check_ranks(setting, found)
        epoch = self._next_epoch()
        if found.training_epoch is not None:
            self._take_over(found.trainer, found.training_epoch)
            epoch = self._epoch_under_lightning(epoch, found.training_epoch)
        if getattr(found.prepared, "skip_batches", 0):
            self._skip_once(found.prepared, epoch, setting)
        plan = LoopPlan(setting, Place(epoch, self._start_progress(epoch, setting)))
        self._epoch = epoch
        self._just_chosen = False
        self._loop = Loop(plan, found, self._loaded is not None and self._loaded[1])
        self._loaded = None
        return self._loop, plan

    def _skip_once(self, prepared: Any, epoch: int, setting: Setting) -> None:
        """Accelerate's `skip_first_batches` counts from the start of a pass, and does not say of which."""
        if epoch == self._resumed_epoch:  # the loaded state has passed over them already
            prepared.skip_batches = 0
            self._resumed_epoch = None
            return
        order = self._order(setting)
        knows_epoch = epoch > 0 or self._chosen_seen != _UNSET
        if order == "random" or (order == "by epoch" and not knows_epoch):
            raise BadArgument(
                f"skip_first_batches would skip other samples than were trained on, because this {type(self).__name__} "
                "is shuffled and does not know the order of the interrupted pass. Call dataset.set_epoch(epoch) first"
                f"{', and give the dataset a seed' if order == 'random' else ''}. Or call "
                "accelerator.register_for_checkpointing(dataset) before saving and loading, which needs no skipping"
            )

    def _epoch_under_lightning(self, own: int, theirs: int) -> int:
        """Lightning's count also moves on when it cuts an epoch short, and all its checkpoints have it."""
        last = self._loop if self._loop is not None and self._loop.under_lightning else None
        keeps_own = self._just_chosen or (self._loaded is not None and not self._loaded[1])
        if last is not None and last.miscounted_by_lightning() and not self._just_chosen:
            self._resume_at(last.latest)
            keeps_own = True
        if keeps_own:
            self._lead = own - theirs
        elif self._lead is None:
            self._lead = max(own - theirs, 0)
        epoch = max(own, theirs + self._lead)
        if last is not None and last.latest.epoch < epoch:
            self._cut_short(self._reached()[0])
        return epoch

    def _with_ranks(self, setting: Setting, found: Callers) -> Setting:
        theirs = found.ranks_for(self, setting.plain)
        rank, world_size = theirs or self._ranks.now()
        return dataclasses.replace(
            setting,
            rank=rank,
            world_size=world_size,
            trains=torch.is_grad_enabled(),
            evaluates=found.evaluates,
            accelerate=theirs is not None,
            dispatched=found.slices,
        )

    def _receive(self, loop: Loop, place: Place) -> None:
        """Notes that a batch has come out of the loader."""
        before = loop.latest
        if place.epoch == before.epoch:
            place = Place(place.epoch, self._merge_progress(before.progress, place.progress))
        elif loop.batches and loop.setting.workers > 1:
            loop.exact = False
        loop.add(place)
        if self._loop is not loop:
            self._loop = loop
            if place.epoch == self._epoch:  # `set_epoch` came after `iter`, and named this very pass
                self._just_chosen = False

    def _current_epoch(self) -> int:
        if self._epoch is None:
            self._epoch = self._first_epoch()
        return self._epoch

    def _present_epoch(self) -> int:
        loop = self._loop
        if loop is not None and not loop.closed and (loop.lookahead or not loop.stopped):
            return self._current_epoch() if self._just_chosen else loop.latest.epoch
        return self._next_epoch()

    def _next_epoch(self) -> int:
        loop = self._loop
        if loop is None or self._just_chosen:
            return self._current_epoch()
        place, finished = self._reached()
        # A loop may stop at the last batch, without asking for another.
        return place.epoch + (finished or loop.stopped or self._at_end(loop, place))

    def _reached(self, before_lookahead: bool = False) -> tuple[Place, bool]:
        """The place after what the training step has been given, and whether the pass is finished."""
        loop = self._loop
        if loop is None:
            if self._loaded is not None and not self._just_chosen:
                return self._loaded
            return Place(self._current_epoch(), self._pending_progress(self._current_epoch())), False
        if loop.cursor is not None:
            return self._place_of(loop.cursor), loop.stopped
        return loop.given(before_lookahead)

    def _at_end(self, loop: Loop, place: Place) -> bool:
        begun = loop.batches or (loop.cursor is not None and loop.cursor.mark is not None)
        return bool(begun) and loop.exact and self._is_over(place, loop.setting)

    def _state_at(self, place: Place, finished: bool) -> dict[str, Any]:
        return {
            STATE_KEY: _VERSION,
            "epoch": place.epoch,
            "finished": bool(finished),
            "progress": None if place.progress is None else self._dump_progress(place.progress),
            "lead": self._lead,
        }

    # The reading side, in a worker or in the trainer's process.

    def _channel(self) -> WorkerChannel | None:
        return self._inherited or CHANNELS.get({}).get(id(self))

    def _place_of(self, cursor: Cursor) -> Place:
        if self._settled_mark(cursor) is None:
            return cursor.start
        return Place(cursor.start.epoch, self._progress_of(cursor))

    # These two yield one iterator, not its items, so that an error in a transform does not end them.

    def _through_loader(self, channel: WorkerChannel) -> Iterator[Iterator[T]]:
        last = channel.cursor
        if last.ended and not last.setting.plain:  # a wrapper is going through this dataset once more
            start = Place(last.start.epoch + 1, self._following_progress(last.start.progress))
            cursor = Cursor(last.setting, start, worker_of()[0])
        else:
            cursor = Cursor(last.setting, last.start, last.turn)
        channel.cursor = cursor
        yield self._read(cursor)
        cursor.ended = True

    def _without_loader(self) -> Iterator[Iterator[T]]:
        worker, workers = worker_of()
        loop, plan = self._begin_loop(Setting(workers=workers, plain=self._is_plain()), callers())
        loop.cursor = Cursor(plan.setting, plan.place, worker)
        if get_worker_info() is not None:  # it cannot know whether the other workers finish, so its epoch stays
            self._loop = None
        try:
            yield self._read(loop.cursor)
            loop.stopped = True
        finally:
            loop.closed = True

    def _is_plain(self) -> bool:
        return type(self).__iter__ is EpochDataset.__iter__

    # What a subclass provides.

    def _first_epoch(self) -> int:
        return 0

    def _check_ranks(self, setting: Setting, found: Callers) -> None:
        """Called before each loop, in the trainer."""

    def _cut_short(self, place: Place) -> None:
        """Lightning has ended an epoch at this place."""

    def _take_over(self, trainer: Any, epoch: int) -> None:
        """Lightning is about to train on this dataset, which may replace the one of its last epoch."""

    @abstractmethod
    def _order(self, setting: Setting) -> Order: ...

    def _repeats_its_batches(self) -> bool:
        """Whether a pass that is read again comes in the same batches."""
        return True

    def _settled_mark(self, cursor: Cursor) -> Any:
        """The mark of the last item that has gone into the loader whole."""
        return cursor.mark

    @abstractmethod
    def _start_progress(self, epoch: int, setting: Setting) -> Any:
        """The progress at which a loop over this epoch starts."""

    @abstractmethod
    def _pending_progress(self, epoch: int) -> Any:
        """The same before any loop is known, or None for the very start."""

    @abstractmethod
    def _following_progress(self, progress: Any) -> Any:
        """The progress at the start of the next epoch. It must come out the same in every worker."""

    @abstractmethod
    def _read(self, cursor: Cursor) -> Iterator[T]:
        """One worker's items. It sets `cursor.mark` before it yields each."""

    @abstractmethod
    def _progress_of(self, cursor: Cursor) -> Any:
        """The progress at a cursor's mark, as far as its worker knows."""

    @abstractmethod
    def _merge_progress(self, before: Any, worker: Any) -> Any:
        """The progress of all workers, after one of them has given a batch."""

    @abstractmethod
    def _is_over(self, place: Place, setting: Setting) -> bool:
        """Whether the pass is known to have nothing after this place."""

    @abstractmethod
    def _resume_at(self, place: Place) -> None:
        """Makes `_start_progress` give this progress for its epoch."""

    @abstractmethod
    def _dump_progress(self, progress: Any) -> Any: ...

    @abstractmethod
    def _parse_progress(self, saved: Any) -> Any: ...
