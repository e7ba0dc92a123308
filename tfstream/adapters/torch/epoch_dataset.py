"""The base class of the datasets that have epochs.

Its methods have two kinds of caller. The trainer's calls go to the `EpochTracker`. Calls from inside a loader, in a
worker or not, find a `WorkerChannel`, and only move that process's cursor.
"""

from __future__ import annotations

import copy
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from tfstream.adapters.torch.epoch_tracker import EpochTracker
from tfstream.adapters.torch.frameworks import datasets_in, detect_frameworks
from tfstream.adapters.torch.loop_tracker import CHANNELS, WorkerChannel
from tfstream.adapters.torch.passes import EpochPosition, LoopSetup, Passes
from tfstream.adapters.torch.processes import worker_of
from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import integer
from tfstream.errors import BadArgument

T = TypeVar("T")


class Computed:
    """Like a read-only property, but a user's subclass may set an attribute of the same name."""

    def __init__(self, get: Callable[[Any], int]) -> None:
        self._get = get
        self.__doc__ = get.__doc__

    def __get__(self, dataset: Any, owner: type | None = None) -> Any:
        return self if dataset is None else self._get(dataset)


class EpochDataset(StrictAttributes, IterableDataset[T]):
    """Users subclass its subclasses, so it has few attributes of its own."""

    epoch_tracker: EpochTracker  # for the adapter's DataLoader hooks
    _spawned_channel: WorkerChannel | None = None  # a spawned worker inherits no `CHANNELS`

    def __init__(self, passes: Passes) -> None:
        self._attach(EpochTracker(passes))

    @Computed
    def epoch(self) -> int:
        """The number of the pass that is being read; between loops, of the pass that the next loop reads."""
        return self.epoch_tracker.epoch()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the pass that the next loop reads. Every rank must be given the same number."""
        epoch = integer("epoch", epoch)
        frameworks = detect_frameworks()
        prepared_datasets = datasets_in(getattr(frameworks.prepared, "dataset", None))
        if frameworks.accelerate_starts_loop and any(dataset is self for dataset in prepared_datasets):
            return  # this is Accelerate's own count, which starts from 0 again after every resume
        self.epoch_tracker.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and the position after the last batch that the training step was given. It holds for all ranks."""
        tracker = self.epoch_tracker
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
            self.epoch_tracker.load(state)
            return
        position = self.epoch_tracker.parse(state)[0]
        cursor = channel.cursor
        if position.progress is not None and position.epoch >= channel.plan.start.epoch:
            channel.cursor = cursor.restarted(position, state.get("turn"))

    def __iter__(self) -> Iterator[T]:
        # Both generators yield a single iterator. So errors come from `next`, where one from `iter` would kill a
        # persistent worker, and a loop can continue after an error in a transform, which would end a generator.
        if (channel := self._channel()) is not None:
            return itertools.chain.from_iterable(self._through_loader(channel))
        if get_worker_info() is not None:
            self.epoch_tracker.adopt_trainers_choice()
        return itertools.chain.from_iterable(self._without_loader())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_spawned_channel": self._channel()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "epoch_tracker" in state:
            self._attach(copy.copy(state["epoch_tracker"]))  # so that a shallow copy has its own epoch
        else:  # a pickle of the first release
            chosen = vars(self).pop("_epoch").values[0]
            self._attach(EpochTracker(self._take_released_passes(vars(self)), None if chosen < 0 else chosen))

    def _attach(self, tracker: EpochTracker) -> None:
        vars(self)["epoch_tracker"] = tracker
        tracker.passes.dataset = self

    @abstractmethod
    def _take_released_passes(self, state: dict[str, Any]) -> Passes:
        """Makes `Passes` of the attributes that the first release pickled, and removes those from `state`."""

    def _channel(self) -> WorkerChannel | None:
        return self._spawned_channel or CHANNELS.get({}).get(self.epoch_tracker)

    def _through_loader(self, channel: WorkerChannel) -> Iterator[Iterator[T]]:
        last = channel.cursor
        if last.ended and not last.setup.unwrapped:  # a wrapper repeats this dataset within one loop
            progress = self.epoch_tracker.passes.following_progress(last.start.progress)
            cursor = last.restarted(EpochPosition(last.start.epoch + 1, progress))
        else:
            cursor = last.restarted(last.start, last.turn)
        channel.cursor = cursor
        yield self.epoch_tracker.passes.read(cursor)
        cursor.ended = True

    def _without_loader(self) -> Iterator[Iterator[T]]:
        """A direct loop over the dataset, or one by a loader whose hooks could not find the dataset in its wrapper."""
        setup = LoopSetup(workers=worker_of()[1], unwrapped=is_unwrapped(self))
        loop = self.epoch_tracker.begin_loop(setup, detect_frameworks())
        loop.cursor = loop.plan
        if get_worker_info() is not None:  # a worker cannot know whether the others finish, so its epoch stays
            self.epoch_tracker.loop = None
        try:
            yield self.epoch_tracker.passes.read(loop.cursor)
            loop.exhausted = True
        finally:
            loop.closed = True


def is_unwrapped(dataset: Any) -> bool:
    """Whether this is an `EpochDataset` whose `__iter__` no subclass has replaced."""
    return isinstance(dataset, EpochDataset) and type(dataset).__iter__ is EpochDataset.__iter__


def trackers_in(wrapper: Any) -> list[EpochTracker]:
    return [dataset.epoch_tracker for dataset in datasets_in(wrapper) if isinstance(dataset, EpochDataset)]
