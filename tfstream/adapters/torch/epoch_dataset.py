"""The base class of the datasets that have epochs.

Its methods have two kinds of caller. The trainer's calls go to the `EpochTracker`. Calls from inside a loader, in a
worker or not, find a `WorkerChannel`, and only move that process's cursor.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from tfstream.adapters.torch.epoch_tracker import EpochTracker
from tfstream.adapters.torch.frameworks import FrameworkContext, datasets_in, detect_frameworks
from tfstream.adapters.torch.loop_tracker import CHANNELS, LoopTracker, WorkerChannel
from tfstream.adapters.torch.passes import EpochPosition, LoopSetup, Passes, WorkerCursor
from tfstream.adapters.torch.processes import worker_of
from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import integer
from tfstream.errors import BadArgument

T = TypeVar("T")


class _EpochAttribute:
    """The number of the pass that is being read; between loops, of the pass that the next loop reads.

    Unlike a property, this lets a user's subclass set an attribute of the same name.
    """

    def __get__(self, dataset: Any, owner: type | None = None) -> Any:
        return self if dataset is None else dataset.epoch_tracker.epoch()


class EpochDataset(StrictAttributes, IterableDataset[T]):
    """Users subclass its subclasses, so it keeps its state in one attribute and has few public names."""

    epoch = _EpochAttribute()
    _spawned_channel: WorkerChannel | None = None  # a spawned worker inherits no `CHANNELS`

    def __init__(self, passes: Passes) -> None:
        self._epoch_tracker = EpochTracker(passes, type(self).__name__)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the pass that the next loop reads. Every rank must be given the same number."""
        epoch = integer("epoch", epoch)
        frameworks = detect_frameworks()
        prepared_datasets = datasets_in(getattr(frameworks.prepared, "dataset", None))
        if frameworks.accelerate_starts_loop and any(dataset is self for dataset in prepared_datasets):
            return  # this is Accelerate's own count, which starts from 0 again after every resume
        self._epoch_tracker.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and the position after the last batch that the training step was given. It holds for all ranks."""
        tracker = self._epoch_tracker
        if (channel := self._channel()) is not None:
            cursor = channel.cursor
            turn = cursor.turn if cursor.progress() is None else cursor.setup.workers - 1
            return {**tracker.dump(cursor.position(), False), "turn": turn}
        frameworks = detect_frameworks()
        frameworks.check_loader_state()
        if tracker.loop is not None and not tracker.loop.exact:
            raise BadArgument(
                "this loop has no single place to resume from, because its workers are not read in turn, are in "
                "different epochs, or split the stream's batches. Use in_order=True, and leave repeating the dataset "
                "to the training loop; or save the state_dict() of a StatefulDataLoader over your wrapper"
            )
        return tracker.dump(*tracker.delivered(before_lookahead=frameworks.prepared is not None))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop continue from a `state_dict`, which may be another rank's."""
        if (channel := self._channel()) is None:
            self._epoch_tracker.load(state)
            return
        position = self._epoch_tracker.parse(state).position
        cursor = channel.cursor
        if position.progress is not None and position.epoch >= channel.plan.start.epoch:
            channel.cursor = cursor.restarted(position, state.get("turn"))

    @property
    def epoch_tracker(self) -> EpochTracker:
        """For the adapter's DataLoader hooks."""
        return self._epoch_tracker

    def begin_loop(self, setup: LoopSetup, frameworks: FrameworkContext) -> LoopTracker:
        """For the adapter's DataLoader hooks: decides what a new loop reads."""
        return self._epoch_tracker.begin_loop(self._with_ranks(setup, frameworks), frameworks)

    def __iter__(self) -> Iterator[T]:
        # Both generators yield a single iterator. So errors come from `next`, where one from `iter` would kill a
        # persistent worker, and a loop can continue after an error in a transform, which would end a generator.
        if (channel := self._channel()) is not None:
            return itertools.chain.from_iterable(self._through_loader(channel))
        if get_worker_info() is not None:
            self._epoch_tracker.adopt_trainers_choice()
        return itertools.chain.from_iterable(self._without_loader())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epoch_tracker": copy.copy(self._epoch_tracker), "_spawned_channel": self._channel()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_epoch_tracker" not in state:  # a pickle of the first release
            chosen = vars(self).pop("_epoch").values[0]
            passes = self._take_released_passes(vars(self))
            self._epoch_tracker = EpochTracker(passes, type(self).__name__, None if chosen < 0 else chosen)

    @abstractmethod
    def _take_released_passes(self, state: dict[str, Any]) -> Passes:
        """Makes `Passes` of the attributes that the first release pickled, and removes those from `state`."""

    def _read_items(self, cursor: WorkerCursor) -> Iterator[T]:
        return self._epoch_tracker.passes.read(cursor)

    def _channel(self) -> WorkerChannel | None:
        return self._spawned_channel or CHANNELS.get({}).get(id(self))

    def _with_ranks(self, setup: LoopSetup, frameworks: FrameworkContext) -> LoopSetup:
        accelerate_ranks = frameworks.accelerate_ranks(self, setup.unwrapped)
        rank, world_size = accelerate_ranks or self._epoch_tracker.passes.ranks.now()
        return dataclasses.replace(
            setup,
            rank=rank,
            world_size=world_size,
            trains=torch.is_grad_enabled(),
            evaluates=frameworks.evaluates,
            lightning=frameworks.trainer is not None,
            accelerate=accelerate_ranks is not None,
            dispatched=frameworks.dispatches_to_ranks,
        )

    def _through_loader(self, channel: WorkerChannel) -> Iterator[Iterator[T]]:
        last = channel.cursor
        if last.ended and not last.setup.unwrapped:  # a wrapper repeats this dataset within one loop
            progress = self._epoch_tracker.passes.following_progress(last.start.progress)
            cursor = last.restarted(EpochPosition(last.start.epoch + 1, progress))
        else:
            cursor = last.restarted(last.start, last.turn)
        channel.cursor = cursor
        yield self._read_items(cursor)
        cursor.ended = True

    def _without_loader(self) -> Iterator[Iterator[T]]:
        """A direct loop over the dataset, or one by a loader whose hooks could not find the dataset in its wrapper."""
        loop = self.begin_loop(LoopSetup(workers=worker_of()[1], unwrapped=is_unwrapped(self)), detect_frameworks())
        loop.cursor = loop.plan
        if get_worker_info() is not None:  # a worker cannot know whether the others finish, so its epoch stays
            self._epoch_tracker.loop = None
        try:
            yield self._read_items(loop.cursor)
            loop.exhausted = True
        finally:
            loop.closed = True


def is_unwrapped(dataset: Any) -> bool:
    """Whether this is an `EpochDataset` whose `__iter__` no subclass has replaced."""
    return isinstance(dataset, EpochDataset) and type(dataset).__iter__ is EpochDataset.__iter__


def epoch_datasets_in(wrapper: Any) -> list[EpochDataset[Any]]:
    return [dataset for dataset in datasets_in(wrapper) if isinstance(dataset, EpochDataset)]
