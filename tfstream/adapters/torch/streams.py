"""Streams as datasets of whole batches, for `DataLoader(dataset, batch_size=None)`.

Each process that iterates over a dataset makes its own connections.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy.typing as npt
from torch.utils.data import IterableDataset, get_worker_info

from tfstream.adapters.ranges import Range
from tfstream.adapters.torch.epoch_dataset import EpochDataset, is_unwrapped
from tfstream.adapters.torch.frameworks import FrameworkContext, detect_frameworks
from tfstream.adapters.torch.passes import LoopSetup
from tfstream.adapters.torch.processes import Ranks, Shared, decided_by_rank_0, exit_with_trainer, worker_of
from tfstream.adapters.torch.stream_passes import StreamPasses
from tfstream.adapters.torch.tensors import TensorBatch
from tfstream.attributes import StrictAttributes
from tfstream.client.reader.reader import Start
from tfstream.client.replay.replay import Replay, WorkerReplay
from tfstream.errors import BadArgument
from tfstream.tfrecord.discovery.paths import PathLike

_WORKER_SLOTS = 256  # in the shared counters; further workers share slots
_UNLIMITED = 2**62
_SEED_STEP = 0x9E3779B97F4A7C15F39CC0605CEDC835  # added to a worker's seed for each loop


class StreamDataset(EpochDataset[TensorBatch]):
    """The batches of a `Reader`, which also has the arguments. Every pass covers the range that is fixed here.

    A `start` position resumes its own epoch. Any other epoch is a whole pass, in a new order if it is shuffled.
    The shuffled pass of a loaded state keeps the range that it began with.

    `rank` and `world_size` come from `torch.distributed` (from `group`, if one is given) unless they are given.
    Rank 0 then fixes the range for all, so every rank must make the dataset, after `init_process_group`.
    """

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        stream: str,
        *,
        batch_size: int | None = None,
        start: Start | Sequence[Start] = "earliest",
        stop: int | Sequence[int | None] | None = None,
        follow: bool = True,
        fields: str | Iterable[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: int | None = None,
        name: str | None = None,
        on_gap: str = "raise",
        timeout: float | None = None,
        keys: PathLike | None = None,
        group: Any = None,
    ) -> None:
        ranks = Ranks(rank, world_size, group)
        rank, world_size = ranks.now()
        if batch_size is None and world_size > 1:
            raise BadArgument("ranks must agree on their batches: give a batch_size, or world_size=1 to read all")
        whole = Range.of(source, stream, batch_size=batch_size, fields=fields, shuffle=shuffle, on_gap=on_gap)
        whole = whole.changed(start=start, stop=stop, follow=follow, name=name, timeout=timeout, keys=keys)
        share = whole.changed(rank=rank, world_size=world_size)
        bounds = decided_by_rank_0(lambda for_all: (whole if for_all else share).bounds(), (rank, world_size), group)
        super().__init__(StreamPasses(ranks, (rank, world_size), share.changed(**bounds)))
        if start not in ("latest", "committed"):
            self._passes.live_key = repr((source, stream, start))

    def commit(self, position: Mapping[str, Any], *, all_ranks: bool | None = None) -> None:
        """Stores a batch's position under `name`, for `start="committed"`.

        With `all_ranks` it counts for every rank. That is the default for ranks that train in lockstep: gradients
        are enabled, and the ranks have waited for one another in this loop. Others each commit for themselves.
        """
        setup = self.epoch_tracker.last_setup or self.epoch_tracker.complete_setup(LoopSetup(), FrameworkContext())
        self._passes.commit(position, setup, all_ranks)

    def __len__(self) -> int:
        """This rank's batches in the running loop, or else in the next. Lightning is told those of a whole pass."""
        frameworks = detect_frameworks()
        setup = self.epoch_tracker.complete_setup(LoopSetup(unwrapped=is_unwrapped(self)), frameworks)
        epoch = self.epoch_tracker.epoch()
        if setup.lightning:
            self._passes.check_ranks(setup)
        if frameworks.training_epoch is not None:
            # Lightning uses the number for all epochs, and subtracts the trained batches itself. So count a pass
            # that no position lies in.
            epoch = max(epoch, self._passes.first_epoch()) + 1
        count = self._passes.count(epoch, setup)
        if count is None:
            raise TypeError("this StreamDataset has no len(): that needs a batch_size, and a stop or follow=False")
        return count

    def __bool__(self) -> bool:
        return True

    @property
    def _passes(self) -> StreamPasses:
        return cast(StreamPasses, self.epoch_tracker.passes)

    def _take_released_passes(self, state: dict[str, Any]) -> StreamPasses:
        return StreamPasses(state.pop("_ranks"), state.pop("_agreed"), state.pop("_range"))


class ReplayDataset(StrictAttributes, IterableDataset[TensorBatch]):
    """The batches of a `Replay`, which also has the arguments. Each rank, worker and loop draws differently.

    `rank` and `world_size` come from `torch.distributed` (from `group`, if one is given) unless they are given.
    Priorities and `state_dict` need `num_workers=0`. A pickle or a copy has the state.
    """

    _accelerate_ranks: tuple[int, int] | None = None
    _replay_ranks: tuple[int, int] | None = None  # the ranks that `_replay` was made for
    _worker_replay: Replay | None = None  # in a worker, the replay of its current loop
    _worker_state: Mapping[str, Any] | None = None  # in a worker, the state that its next loop continues from

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        stream: str,
        *,
        batch_size: int,
        window: int | None = None,
        pad: bool = False,
        capacity: int | None = None,
        min_size: int = 1,
        alpha: float | None = None,
        beta: float = 0.4,
        max_ratio: float | None = None,
        exclude: Iterable[int] = (),
        fields: str | Iterable[str] | None = None,
        weights: Sequence[float] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        keys: PathLike | None = None,
        group: Any = None,
    ) -> None:
        self._ranks = Ranks(rank, world_size, group)
        self._seed = seed
        self._arguments: dict[str, Any] = {
            "source": source,
            "stream": stream,
            "batch_size": batch_size,
            "window": window,
            "pad": pad,
            "capacity": capacity,
            "min_size": min_size,
            "alpha": alpha,
            "beta": beta,
            "max_ratio": max_ratio,
            "exclude": _reiterable(exclude),
            "fields": _reiterable(fields),
            "weights": _reiterable(weights),
            "timeout": timeout,
            "keys": keys,
        }
        self._replay: Replay | None = None  # the trainer's own
        self._loaded = False
        self._loops = Shared([0] * _WORKER_SLOTS)  # how many loops each worker has begun
        self._draws = Shared([0] * _WORKER_SLOTS)  # each worker's draws in all loops, for `max_ratio`
        self._capacity = Shared([0])  # 0 until `capacity` is set
        Replay(**self._replay_arguments(seed)).close()  # refuses bad arguments here

    @property
    def beta(self) -> float:
        return self._trainer_replay().beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._trainer_replay().beta = value

    @property
    def capacity(self) -> int | None:
        """Setting it holds from the next draw, in loader workers too."""
        return self._trainer_replay().capacity

    @capacity.setter
    def capacity(self, value: int | None) -> None:
        self._trainer_replay().capacity = value
        self._capacity.values[0] = min(self._trainer_replay().capacity or _UNLIMITED, _UNLIMITED)

    def update_priorities(self, offsets: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """As `Replay.update_priorities`. Tensors may be on any device."""
        self._refuse_workers("priorities")
        self._trainer_replay().update_priorities(*(v.cpu() if hasattr(v, "cpu") else v for v in (offsets, priorities)))

    def state_dict(self) -> dict[str, Any]:
        """As `Replay.state_dict`. torchdata's `StatefulDataLoader` also takes one from each of its workers."""
        if get_worker_info() is not None:
            loops = self._loops.values[_worker_slot()]
            replay = self._worker_replay.state_dict() if self._worker_replay else self._worker_state
            return {"loops": loops, "replay": replay}
        detect_frameworks().check_loader_state()
        self._refuse_workers("the dataset's own state_dict()", " or the state_dict() of a StatefulDataLoader")
        return self._trainer_replay().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if get_worker_info() is not None:
            self._loops.values[_worker_slot()] = max(state["loops"] - 1, 0)
            self._worker_state = state["replay"]
            return
        self._trainer_replay().load_state_dict(state)
        self._loaded = True

    def begin_loop(self, frameworks: FrameworkContext) -> None:
        """For the adapter's DataLoader hooks: draws for the ranks that Accelerate asks for."""
        self._accelerate_ranks = frameworks.accelerate_ranks(self, type(self).__iter__ is ReplayDataset.__iter__)

    def __iter__(self) -> Iterator[TensorBatch]:
        if get_worker_info() is None:
            return map(TensorBatch.of, iter(lambda: next(self._trainer_replay(), None), None))
        slot = _worker_slot()
        loop = self._loops.values[slot]
        self._loops.values[slot] = loop + 1
        if self._worker_replay is not None:
            self._worker_replay = self._worker_state = None
        return self._in_worker(loop)

    def __copy__(self) -> ReplayDataset:
        return copy.deepcopy(self)  # a shallow copy would draw from the same replay

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's pickles lack these two counters.
        vars(self).update({"_capacity": Shared([0]), "_draws": Shared([0] * _WORKER_SLOTS), **state})

    def _in_worker(self, loop: int) -> Iterator[TensorBatch]:
        if self._loaded:
            raise _no_workers("load_state_dict()")
        exit_with_trainer()
        worker, workers = worker_of()
        seed = None if self._seed is None else (int(self._seed) + loop * _SEED_STEP) % 2**128
        with WorkerReplay(worker=worker, workers=workers, **self._replay_arguments(seed)) as replay:
            slot = _worker_slot()
            paced = self._arguments["max_ratio"] is not None
            if self._worker_state is not None:
                replay.load_state_dict(self._worker_state)
            elif paced and self._draws.values[slot]:
                replay.load_state_dict({**replay.state_dict(), "draws": self._draws.values[slot]})
            self._worker_replay = replay
            while True:
                if capacity := self._capacity.values[0]:
                    replay.capacity = None if capacity == _UNLIMITED else capacity
                if (batch := next(replay, None)) is None:
                    return
                if paced:
                    self._draws.values[slot] = replay.state_dict()["draws"]
                yield TensorBatch.of(batch)

    def _replay_arguments(self, seed: int | None) -> dict[str, Any]:
        rank, world_size = self._accelerate_ranks or self._ranks.now()
        return {**self._arguments, "rank": rank, "world_size": world_size, "seed": seed}

    def _trainer_replay(self) -> Replay:
        """If the ranks have changed since the replay was made, a new replay takes over its state."""
        ranks = self._accelerate_ranks or self._ranks.now()
        if self._replay is None or ranks != self._replay_ranks:
            replay = Replay(**self._replay_arguments(self._seed))
            if self._replay is not None:
                replay.load_state_dict(self._replay.state_dict())
            self._replay = replay
            self._replay_ranks = ranks
        return self._replay

    def _refuse_workers(self, what: str, alternative: str = "") -> None:
        if self._loops.values[0]:
            raise _no_workers(what, alternative)


def _worker_slot() -> int:
    return worker_of()[0] % _WORKER_SLOTS


def _reiterable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else value


def _no_workers(what: str, alternative: str = "") -> BadArgument:
    return BadArgument(
        f"{what} cannot work with loader workers: each has its own copy of the replay, and draws ahead of the "
        f"trainer. Use num_workers=0{alternative}"
    )
