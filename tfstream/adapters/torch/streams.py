"""Streams as datasets of whole batches, for `DataLoader(dataset, batch_size=None)`.

Each process that iterates over a dataset makes its own connections.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from tfstream.adapters.ranges import Range
from tfstream.adapters.torch.draw_dataset import DrawDataset, ReplayHolder
from tfstream.adapters.torch.epoch_dataset import Computed, EpochDataset, is_unwrapped
from tfstream.adapters.torch.frameworks import FrameworkContext, detect_frameworks
from tfstream.adapters.torch.passes import LoopSetup
from tfstream.adapters.torch.processes import Ranks, decided_by_rank_0
from tfstream.adapters.torch.stream_passes import StreamPasses
from tfstream.adapters.torch.tensors import TensorBatch
from tfstream.client.reader.reader import Start
from tfstream.client.replay.mix import Mix
from tfstream.client.replay.replay import Replay
from tfstream.client.sequences.window import EPISODES, Window, WindowArgument
from tfstream.errors import BadArgument
from tfstream.tfrecord.discovery.paths import PathLike


class StreamDataset(EpochDataset[TensorBatch]):
    """The batches of a `Reader`, which also has the arguments. Every pass covers the range that is fixed here.

    A `start` position resumes its own epoch. Any other epoch is a whole pass, in a new order if it is shuffled.
    The shuffled pass of a loaded state keeps the range that it began with.

    `rank` and `world_size` come from `torch.distributed` (from `group`, if one is given) unless they are given.
    Rank 0 then fixes the range and the number of annotations for all, so every rank must make the dataset, after
    `init_process_group`.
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
        where: str | None = None,
        annotations_at: int | Sequence[int | None] | None = None,
        window: WindowArgument = None,
        stride: int = 1,
        pad: bool = False,
        by: tuple[str, str] = EPISODES,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: int | None = None,
        shuffle_run: int | None = None,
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
        whole = whole.changed(where=where, annotations_at=annotations_at, shuffle_run=shuffle_run)
        if windows := Window.parse(window, pad, by, stride):
            whole = whole.changed(**windows.dump())
        share = whole.changed(rank=rank, world_size=world_size)
        bounds = decided_by_rank_0(lambda for_all: (whole if for_all else share).bounds(), (rank, world_size), group)
        super().__init__(StreamPasses(ranks, (rank, world_size), share.changed(**bounds)))
        if start not in ("latest", "committed"):
            self._passes.live_key = repr((source, stream, start))

    @property
    def where(self) -> str | None:
        """In order, it can be set between batches, on all ranks at the same one. With loader workers, between loops."""
        return self._passes.where

    @where.setter
    def where(self, value: str | None) -> None:
        if value != self.where and self.epoch_tracker.workers_are_reading():
            raise BadArgument(
                "where cannot change within a loop that has loader workers: they have read ahead of the trainer under "
                "the old condition. Set it before iter(loader), or use num_workers=0"
            )
        self._passes.change_where(value)

    @Computed
    def skipped(self) -> int:
        """The samples or windows that `where` has left out in the running or the last loop, for all ranks together."""
        return self._passes.skipped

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
            raise TypeError(
                "this StreamDataset has no len(): that needs a batch_size, and a stop or follow=False. "
                "With where or window, all of the range must be stored"
            )
        return count

    def __bool__(self) -> bool:
        return True

    @property
    def _passes(self) -> StreamPasses:
        return cast(StreamPasses, self.epoch_tracker.passes)

    def _take_released_passes(self, state: dict[str, Any]) -> StreamPasses:
        return StreamPasses(state.pop("_ranks"), state.pop("_agreed"), state.pop("_range"))


class ReplayDataset(DrawDataset):
    """The batches of a `Replay`, which also has the arguments. Each rank, worker and loop draws differently.

    `rank` and `world_size` come from `torch.distributed` (from `group`, if one is given) unless they are given.
    Priorities and `state_dict` need `num_workers=0`. A pickle or a copy has the state.
    """

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        stream: str,
        *,
        batch_size: int,
        where: str | None = None,
        window: WindowArgument = None,
        pad: bool = False,
        by: tuple[str, str] = EPISODES,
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
        windows = Window.parse(window, pad, by)
        arguments = {
            "source": source,
            "stream": stream,
            "batch_size": batch_size,
            "where": where,
            "window": windows and windows.argument,  # `window` may hold iterators
            "pad": pad,
            "by": by,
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
        self._holder = ReplayHolder(Ranks(rank, world_size, group), seed, arguments)
        self._holder.new_replay().close()  # refuses bad arguments here

    @property
    def beta(self) -> float:
        return self._holder.replay.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._holder.replay.beta = value

    @property
    def capacity(self) -> int | None:
        """Setting it holds from the next draw, in loader workers too."""
        return self._holder.replay.capacity

    @capacity.setter
    def capacity(self, value: int | None) -> None:
        self._holder.set("capacity", value)

    @property
    def where(self) -> str | None:
        """Setting it holds from the next draw, in loader workers too."""
        return self._holder.replay.where

    @where.setter
    def where(self, value: str | None) -> None:
        self._holder.set("where", value)

    def replay_holders(self) -> Sequence[ReplayHolder]:
        return [self._holder]

    def _joined(self, *replays: Replay) -> Replay:
        return replays[0]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_holder" not in state:
            self._holder = ReplayHolder.of_released(vars(self))


class MixDataset(DrawDataset):
    """The batches of a `Mix`: one batch of each dataset, joined. Each rank, worker and loop draws differently.

    Set `where`, `capacity` and `beta` on the `datasets`. Priorities and `state_dict` need `num_workers=0`.
    """

    def __init__(self, *datasets: ReplayDataset) -> None:
        if not datasets or not all(isinstance(dataset, ReplayDataset) for dataset in datasets):
            raise BadArgument(f"a MixDataset takes one or more ReplayDatasets, got {datasets!r:.200}")
        if len(set(map(id, datasets))) < len(datasets):
            raise BadArgument("a MixDataset takes each ReplayDataset once. For a larger share, raise its batch_size")
        self._datasets = datasets
        self._mix: Mix | None = None  # of this process's present replays
        Mix(*(holder.new_replay() for holder in self.replay_holders())).close()  # refuses replays that differ here

    @property
    def datasets(self) -> tuple[ReplayDataset, ...]:
        return self._datasets

    def replay_holders(self) -> Sequence[ReplayHolder]:
        return [holder for dataset in self._datasets for holder in dataset.replay_holders()]

    def _joined(self, *replays: Replay) -> Mix:
        if self._mix is None or self._mix.replays != replays:
            self._mix = Mix(*replays)
        return self._mix


def _reiterable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else value
