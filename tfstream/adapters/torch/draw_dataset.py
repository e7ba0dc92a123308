"""The base class of the datasets that draw at random, from one replay or from a mix of several.

The trainer keeps its replay for life. A loader worker makes a new one for each loop, and follows what the trainer sets.
"""

from __future__ import annotations

import contextlib
import copy
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy.typing as npt
from torch.utils.data import IterableDataset, get_worker_info

from tfstream.adapters.torch.frameworks import FrameworkContext, detect_frameworks
from tfstream.adapters.torch.processes import Mailbox, Ranks, Shared, exit_with_trainer, worker_of
from tfstream.adapters.torch.tensors import TensorBatch
from tfstream.attributes import StrictAttributes
from tfstream.client.replay.mix import Mix
from tfstream.client.replay.replay import Replay, WorkerReplay
from tfstream.errors import BadArgument

Self = TypeVar("Self")

_WORKER_SLOTS = 256  # in the shared counters; further workers share slots
_SEED_STEP = 0x9E3779B97F4A7C15F39CC0605CEDC835  # added to a worker's seed for each loop


class ReplayHolder:
    """The arguments of one replay, and the `Replay` that this process has made of them."""

    def __init__(self, ranks: Ranks, seed: int | None, arguments: dict[str, Any]) -> None:
        self._ranks = ranks
        self._seed = seed
        self._arguments = arguments
        self.accelerate_ranks: tuple[int, int] | None = None
        # In the trainer
        self.loaded = False  # it was given a state, which workers could not follow
        self._replay: Replay | None = None
        self._replay_ranks: tuple[int, int] | None = None  # the ranks that `_replay` was made for
        # In shared memory
        self._settings = Mailbox({})  # the attributes that the trainer has set
        self._loops = Shared([0] * _WORKER_SLOTS)  # how many loops each worker has begun
        self._draws = Shared([0] * _WORKER_SLOTS)  # each worker's draws in all loops, for `max_ratio`
        # In a worker
        self._worker_replay: Replay | None = None  # of its current loop
        self._worker_state: Mapping[str, Any] | None = None  # that its next loop continues from

    @classmethod
    def of_released(cls, state: dict[str, Any]) -> ReplayHolder:
        """Takes the attributes that the first release's `ReplayDataset` pickled out of `state`."""
        holder = cls(state.pop("_ranks"), state.pop("_seed"), state.pop("_arguments"))
        holder.loaded = state.pop("_loaded")
        holder._replay = state.pop("_replay")
        holder._loops = state.pop("_loops")
        return holder

    def new_replay(self) -> Replay:
        return Replay(**self._arguments, **self._rank_arguments(), seed=self._seed)

    def _rank_arguments(self) -> dict[str, Any]:
        rank, world_size = self.accelerate_ranks or self._ranks.now()
        return {"rank": rank, "world_size": world_size}

    # In the trainer

    @property
    def replay(self) -> Replay:
        """If the ranks have changed since the replay was made, a new replay takes over its state."""
        ranks = self.accelerate_ranks or self._ranks.now()
        if self._replay is None or ranks != self._replay_ranks:
            replay = self.new_replay()
            if self._replay is not None:
                replay.load_state_dict(self._replay.state_dict())
            self._replay = replay
            self._replay_ranks = ranks
        return self._replay

    @property
    def has_workers(self) -> bool:
        return bool(self._loops.values[0])

    def set(self, name: str, value: Any) -> None:
        """Sets an attribute of the replay, and of those in the workers."""
        replay = self.replay
        before = getattr(replay, name)
        setattr(replay, name, value)
        try:
            self._settings.post({**self._settings.value, name: getattr(replay, name)})
        except BadArgument:
            setattr(replay, name, before)
            raise

    # In a worker

    def begin_worker_loop(self) -> int:
        """Returns the loop's number."""
        loop: int = self._loops.values[_worker_slot()]
        self._loops.values[_worker_slot()] = loop + 1
        if self._worker_replay is not None:
            self._worker_replay = self._worker_state = None
        return loop

    @contextlib.contextmanager
    def in_worker(self, loop: int) -> Iterator[Replay]:
        if self.loaded:
            raise _no_workers("load_state_dict()")
        seed = None if self._seed is None else (int(self._seed) + loop * _SEED_STEP) % 2**128
        with _FollowingReplay(self._settings, **self._arguments, **self._rank_arguments(), seed=seed) as replay:
            if self._worker_state is not None:
                replay.load_state_dict(self._worker_state)
            elif draws := self._draws.values[_worker_slot()]:
                replay.load_state_dict({**replay.state_dict(), "draws": draws})
            self._worker_replay = replay
            yield replay

    def count_worker_draws(self) -> None:
        if self._worker_replay is not None and self._arguments["max_ratio"] is not None:
            self._draws.values[_worker_slot()] = self._worker_replay.state_dict()["draws"]

    def dump_worker(self) -> dict[str, Any]:
        replay = self._worker_replay.state_dict() if self._worker_replay else self._worker_state
        return {"loops": self._loops.values[_worker_slot()], "replay": replay}

    def load_worker(self, state: Mapping[str, Any]) -> None:
        self._loops.values[_worker_slot()] = max(state["loops"] - 1, 0)
        self._worker_state = state["replay"]


class _FollowingReplay(WorkerReplay):
    """A worker's replay, which takes up the trainer's settings, also while it waits for samples."""

    def __init__(self, settings: Mailbox, **arguments: Any) -> None:
        worker, workers = worker_of()
        super().__init__(worker=worker, workers=workers, **arguments)
        self._settings = settings
        self._adopted: dict[str, Any] | None = None

    def _before_attempt(self) -> None:
        self._settings.fetch()
        if self._settings.value is not self._adopted:
            for name, value in self._settings.value.items():
                setattr(self, name, value)
            self._adopted = self._settings.value


class DrawDataset(StrictAttributes, IterableDataset[TensorBatch]):
    """Users subclass its subclasses, so it has few attributes of its own."""

    @abstractmethod
    def replay_holders(self) -> Sequence[ReplayHolder]:
        """For the adapter: one for each replay."""

    @abstractmethod
    def _joined(self, *replays: Replay) -> Replay | Mix:
        """What draws this dataset's batches from these replays."""

    def update_priorities(self, offsets: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """As `Replay.update_priorities`. Tensors may be on any device."""
        self._refuse_workers("priorities")
        self._in_trainer().update_priorities(*(v.cpu() if hasattr(v, "cpu") else v for v in (offsets, priorities)))

    def state_dict(self) -> dict[str, Any]:
        """That of the `Replay` or the `Mix`. torchdata's `StatefulDataLoader` also takes one from each worker."""
        if get_worker_info() is not None:
            return {"replays": [holder.dump_worker() for holder in self.replay_holders()]}
        detect_frameworks().check_loader_state()
        self._refuse_workers("the dataset's own state_dict()", " or the state_dict() of a StatefulDataLoader")
        return self._in_trainer().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if get_worker_info() is not None:
            for holder, own in zip(self.replay_holders(), state.get("replays", [state]), strict=True):
                holder.load_worker(own)
            return
        self._in_trainer().load_state_dict(state)
        for holder in self.replay_holders():
            holder.loaded = True

    def begin_loop(self, frameworks: FrameworkContext) -> None:
        """For the adapter's DataLoader hooks: draws for the ranks that Accelerate asks for."""
        ranks = frameworks.accelerate_ranks(self, type(self).__iter__ is DrawDataset.__iter__)
        for holder in self.replay_holders():
            holder.accelerate_ranks = ranks

    def __iter__(self) -> Iterator[TensorBatch]:
        if get_worker_info() is None:
            return map(TensorBatch.of, iter(lambda: next(self._in_trainer(), None), None))
        return self._in_worker({holder: holder.begin_worker_loop() for holder in self.replay_holders()})

    def __copy__(self: Self) -> Self:
        return copy.deepcopy(self)  # a shallow copy would draw from the same replays

    def _in_trainer(self) -> Replay | Mix:
        return self._joined(*(holder.replay for holder in self.replay_holders()))

    def _in_worker(self, loops: dict[ReplayHolder, int]) -> Iterator[TensorBatch]:
        exit_with_trainer()
        with contextlib.ExitStack() as stack:
            for batch in self._joined(*(stack.enter_context(holder.in_worker(n)) for holder, n in loops.items())):
                for holder in loops:
                    holder.count_worker_draws()
                yield TensorBatch.of(batch)

    def _refuse_workers(self, what: str, alternative: str = "") -> None:
        if any(holder.has_workers for holder in self.replay_holders()):
            raise _no_workers(what, alternative)


def _worker_slot() -> int:
    return worker_of()[0] % _WORKER_SLOTS


def _no_workers(what: str, alternative: str = "") -> BadArgument:
    return BadArgument(
        f"{what} cannot work with loader workers: each has its own copy of the replay, and draws ahead of the "
        f"trainer. Use num_workers=0{alternative}"
    )
