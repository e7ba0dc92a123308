"""Streams as datasets of whole batches, for `DataLoader(dataset, batch_size=None)`.

Each process that iterates over a dataset makes its own connections.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy.typing as npt
from torch.utils.data import IterableDataset, get_worker_info

from tfstream.adapters.ranges import Range
from tfstream.adapters.torch.epochs import EpochDataset, Order
from tfstream.adapters.torch.frameworks import Callers, callers
from tfstream.adapters.torch.loops import Cursor, Place, Setting
from tfstream.adapters.torch.processes import Ranks, Shared, agreed, end_with_trainer, worker_of
from tfstream.adapters.torch.tensors import TensorBatch
from tfstream.attributes import StrictAttributes
from tfstream.client.reader.reader import Start
from tfstream.client.replay.replay import Replay
from tfstream.errors import BadArgument
from tfstream.tfrecord.discovery.paths import PathLike

_WORKERS = 256  # that have a count of their own
_UNLIMITED = 2**62
_SEED_STEP = 0x9E3779B97F4A7C15F39CC0605CEDC835

# For each of Lightning's trainers, the live datasets of its last two epochs, by epoch and `_continues`.
_live: weakref.WeakKeyDictionary[Any, dict[tuple[int, str], StreamDataset]] = weakref.WeakKeyDictionary()


class StreamDataset(EpochDataset[TensorBatch]):
    """The batches of a `Reader`, which also has the arguments. Every pass covers the range that is fixed here.

    A `start` position resumes its own epoch. Any other epoch is a whole pass, in a new order if it is shuffled.
    The shuffled pass of a loaded state keeps the range that it began with.

    `rank` and `world_size` come from `torch.distributed` (from `group`, if one is given) unless they are given.
    Rank 0 then fixes the range for all, so every rank must make the dataset, after `init_process_group`.
    """

    _setting: Setting | None = None  # of the last loop
    _collectives_before = 0  # when that loop began
    _resumed: Place | None = None  # in a shuffled pass, whose range may not be this dataset's
    _continues: str | None = None  # equal in datasets that would read the same samples again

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
        super().__init__(Ranks(rank, world_size, group))
        rank, world_size = self._agreed = self._ranks.now()
        if batch_size is None and world_size > 1:
            raise BadArgument("ranks must agree on their batches: give a batch_size, or world_size=1 to read all")
        own = Range.of(source, stream, batch_size=batch_size, fields=fields, shuffle=shuffle, on_gap=on_gap)
        own = own.changed(start=start, stop=stop, follow=follow, name=name, timeout=timeout, keys=keys)
        alone, own = own, own.changed(rank=rank, world_size=world_size)
        self._range = own.changed(**agreed(lambda for_all: (alone if for_all else own).bounds(), self._agreed, group))
        if start not in ("latest", "committed"):
            self._continues = repr((source, stream, start))

    def commit(self, position: Mapping[str, Any], *, all_ranks: bool | None = None) -> None:
        """Stores a batch's position under `name`, for `start="committed"`.

        With `all_ranks` it counts for every rank. That is the default for ranks that train in lockstep: gradients
        are enabled, and the ranks have waited for one another in this loop. Others each commit for themselves.
        """
        setting = self._setting or self._with_ranks(Setting(), Callers())
        if all_ranks is None:
            all_ranks = setting.trains and self._ranks.collectives() > self._collectives_before
        self._from(self._range.arguments["start"], setting).commit(position, all_ranks=all_ranks)

    def __len__(self) -> int:
        """This rank's batches in the running loop, or else in the next. Lightning is told those of a whole pass."""
        found = callers()
        setting = self._with_ranks(Setting(plain=self._is_plain()), found)
        epoch = self._present_epoch()
        if found.trainer is not None:
            self._check_ranks(setting, found)
        if found.training_epoch is not None:  # it keeps the number for all epochs, and counts what was done itself
            epoch = max(epoch, self._range.epoch()) + 1
        count = self._from(self._pending_progress(epoch), setting).count(epoch)
        if count is None:
            raise TypeError("this StreamDataset has no len(): that needs a batch_size, and a stop or follow=False")
        return count

    def __bool__(self) -> bool:
        return True

    # The progress of a pass is a Reader's `start`.

    def _from(self, start: Any, setting: Setting) -> Range:
        return self._range.changed(start=start, rank=setting.rank, world_size=setting.world_size)

    def _has_end(self) -> bool:
        stop = self._range.arguments["stop"]
        return not self._range.arguments["follow"] or None not in (stop if isinstance(stop, list) else [stop])

    def _first_epoch(self) -> int:
        return self._range.epoch()

    def _check_ranks(self, setting: Setting, found: Callers) -> None:
        ranks = setting.rank, setting.world_size
        if ranks == self._agreed or setting.world_size == 1:
            return
        if not setting.accelerate and found.trainer is None:
            raise BadArgument(
                "this StreamDataset was made before init_process_group, so every rank would read all of the stream. "
                "Make it afterwards, or give it world_size=1 if that is what you want"
            )
        # The framework has made the ranks since, and calls this on all of them.
        own = self._range
        bounds = agreed(lambda for_all: own.changed(rank=0, world_size=1).bounds() if for_all else {}, ranks, None)
        self._range = own.changed(**bounds)
        self._agreed = ranks

    def _cut_short(self, place: Place) -> None:
        if not self._has_end():  # the epochs of a live stream follow one another
            self._resume_at(place)

    def _take_over(self, trainer: Any, epoch: int) -> None:
        if self._has_end() or self._continues is None:
            return
        recent = {key: dataset for key, dataset in _live.get(trainer, {}).items() if key[0] >= epoch - 1}
        former = recent.get((epoch - 1, self._continues))
        if former is not None and former is not self and self._setting is None and self._loaded is None:
            self._resume_at(former._reached()[0])
        _live[trainer] = {**recent, (epoch, self._continues): self}

    def _is_shuffled(self) -> bool:
        shuffle = self._range.arguments["shuffle"]
        return shuffle is not None and shuffle is not False

    def _order(self, setting: Setting) -> Order:
        return "by epoch" if self._is_shuffled() else "fixed"

    def _repeats_its_batches(self) -> bool:
        return self._range.arguments["batch_size"] is not None

    def _start_progress(self, epoch: int, setting: Setting) -> Any:
        self._setting = setting
        self._collectives_before = self._ranks.collectives()
        return self._from(self._pending_progress(epoch), setting).start_of(epoch)

    def _pending_progress(self, epoch: int) -> Any:
        if self._resumed is not None and self._resumed.epoch == epoch:
            return self._resumed.progress
        return self._range.arguments["start"]

    def _following_progress(self, progress: Any) -> Any:
        return self._range.arguments["start"] if self._is_shuffled() else progress

    def _read(self, cursor: Cursor) -> Iterator[TensorBatch]:
        end_with_trainer()
        epoch, start = cursor.start
        cursor.splits = not cursor.setting.plain and cursor.setting.batch_size > 1
        for batch in self._from(start, cursor.setting).batches(epoch, cursor.turn, cursor.setting.workers):
            if batch is not None:
                cursor.earlier = cursor.mark
                cursor.mark = batch.position
                cursor.items = 0
                yield TensorBatch.of(batch)

    def _settled_mark(self, cursor: Cursor) -> Any:
        if cursor.ended:
            return cursor.mark
        cursor.splits = cursor.splits or cursor.items > 1
        return cursor.earlier if cursor.splits else cursor.mark

    def _progress_of(self, cursor: Cursor) -> Any:
        return self._settled_mark(cursor)

    def _merge_progress(self, before: Any, worker: Any) -> Any:
        return worker

    def _is_over(self, place: Place, setting: Setting) -> bool:
        if not self._has_end():
            return False
        rest = self._from(place.progress, setting).changed(batch_size=self._range.arguments["batch_size"] or 1)
        return rest.count(place.epoch) == 0

    def _resume_at(self, place: Place) -> None:
        if place.progress is None:
            return
        began = self._range.changed(start=place.progress).bounds()["began"]  # refuses another stream or seed
        if self._is_shuffled():  # its position fixes the range, which must hold for this pass only
            self._resumed = place
            self._range = self._range.changed(began=began)
        else:
            self._range = self._range.changed(start=place.progress, began=began)

    def _dump_progress(self, progress: Any) -> Any:
        # A time that no sample has reached yet is still the dataset's own `start`, which `torch.load` would refuse.
        starts = progress if isinstance(progress, list) else [progress]
        return None if any(isinstance(start, datetime) for start in starts) else {"start": progress}

    def _parse_progress(self, saved: Any) -> Any:
        return saved["start"]


class ReplayDataset(StrictAttributes, IterableDataset[TensorBatch]):
    """The batches of a `Replay`, which also has the arguments. Each rank, worker and loop draws differently.

    `rank` and `world_size` come from `torch.distributed` (from `group`, if one is given) unless they are given.
    Priorities and `state_dict` need `num_workers=0`. A pickle or a copy has the state.
    """

    _framework_ranks: tuple[int, int] | None = None  # those that Accelerate needs
    _replay_ranks: tuple[int, int] | None = None
    _in_loop: Replay | None = None  # in a worker, the replay of its present loop
    _worker_state: Mapping[str, Any] | None = None  # in a worker, what its next loop goes on from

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
            "exclude": _listed(exclude),
            "fields": _listed(fields),
            "weights": _listed(weights),
            "timeout": timeout,
            "keys": keys,
        }
        self._replay: Replay | None = None
        self._loaded = False
        self._loops = Shared([0] * _WORKERS)
        self._draws = Shared([0] * _WORKERS)  # for `max_ratio`, which counts over all loops
        self._capacity = Shared([0])  # 0 until it is set
        self._made(seed).close()  # refuses bad arguments here

    @property
    def beta(self) -> float:
        return self._own().beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._own().beta = value

    @property
    def capacity(self) -> int | None:
        """Setting it holds from the next draw, in loader workers too."""
        return self._own().capacity

    @capacity.setter
    def capacity(self, value: int | None) -> None:
        self._own().capacity = value
        self._capacity.values[0] = min(self._own().capacity or _UNLIMITED, _UNLIMITED)

    def update_priorities(self, offsets: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """As `Replay.update_priorities`. Tensors may be on any device."""
        self._refuse_workers("priorities")
        self._own().update_priorities(*(v.cpu() if hasattr(v, "cpu") else v for v in (offsets, priorities)))

    def state_dict(self) -> dict[str, Any]:
        """As `Replay.state_dict`. torchdata's `StatefulDataLoader` also takes one from each of its workers."""
        if get_worker_info() is not None:
            loops = self._loops.values[worker_of()[0] % _WORKERS]
            replay = self._in_loop.state_dict() if self._in_loop else self._worker_state
            return {"loops": loops, "replay": replay}
        callers().check_loader_state()
        self._refuse_workers("the dataset's own state_dict()", " or the state_dict() of a StatefulDataLoader")
        return self._own().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if get_worker_info() is not None:
            self._loops.values[worker_of()[0] % _WORKERS] = max(state["loops"] - 1, 0)
            self._worker_state = state["replay"]
            return
        self._own().load_state_dict(state)
        self._loaded = True

    def __iter__(self) -> Iterator[TensorBatch]:
        if get_worker_info() is None:
            return map(TensorBatch.of, iter(lambda: next(self._own(), None), None))
        place = worker_of()[0] % _WORKERS
        loop = self._loops.values[place]
        self._loops.values[place] = loop + 1
        if self._in_loop is not None:
            self._in_loop = self._worker_state = None
        return self._in_worker(loop)

    def __copy__(self) -> ReplayDataset:
        return copy.deepcopy(self)  # or the two would draw from one replay

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_capacity": Shared([0]), "_draws": Shared([0] * _WORKERS), **state})

    def _follow(self, found: Callers) -> None:
        """Before a loader's loop: draws for the ranks that a framework asks for."""
        self._framework_ranks = found.ranks_for(self, type(self).__iter__ is ReplayDataset.__iter__)

    def _in_worker(self, loop: int) -> Iterator[TensorBatch]:
        if self._loaded:
            raise _no_workers("load_state_dict()")
        end_with_trainer()
        with self._made(None if self._seed is None else (int(self._seed) + loop * _SEED_STEP) % 2**128) as replay:
            replay._as_worker(*worker_of())
            place = worker_of()[0] % _WORKERS
            paced = self._arguments["max_ratio"] is not None
            if self._worker_state is not None:
                replay.load_state_dict(self._worker_state)
            elif paced and self._draws.values[place]:
                replay.load_state_dict({**replay.state_dict(), "draws": self._draws.values[place]})
            self._in_loop = replay
            while True:
                if capacity := self._capacity.values[0]:
                    replay.capacity = None if capacity == _UNLIMITED else capacity
                if (batch := next(replay, None)) is None:
                    return
                if paced:
                    self._draws.values[place] = replay.state_dict()["draws"]
                yield TensorBatch.of(batch)

    def _made(self, seed: int | None) -> Replay:
        rank, world_size = self._framework_ranks or self._ranks.now()
        return Replay(**self._arguments, rank=rank, world_size=world_size, seed=seed)

    def _own(self) -> Replay:
        """The trainer's replay. If the ranks have changed since it was made, a new one takes its state over."""
        ranks = self._framework_ranks or self._ranks.now()
        if self._replay is None or ranks != self._replay_ranks:
            replay = self._made(self._seed)
            if self._replay is not None:
                replay.load_state_dict(self._replay.state_dict())
            self._replay = replay
            self._replay_ranks = ranks
        return self._replay

    def _refuse_workers(self, what: str, other_cure: str = "") -> None:
        if self._loops.values[0]:
            raise _no_workers(what, other_cure)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else value


def _no_workers(what: str, other_cure: str = "") -> BadArgument:
    return BadArgument(
        f"{what} cannot work with loader workers: each has its own copy of the replay, and draws ahead of the "
        f"trainer. Use num_workers=0{other_cure}"
    )
