"""Wraps a few public methods of PyTorch's `DataLoader` and of torchdata's `StatefulDataLoader`.

The hooks tell our datasets when a loop begins, and which of the prefetched batches have reached the trainer. For a
loader over any other dataset, each hook only calls the original method.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from tfstream.adapters.torch import private_apis, wrapper_state
from tfstream.adapters.torch.epoch_dataset import epoch_datasets_in, is_unwrapped
from tfstream.adapters.torch.epoch_tracker import STATE_KEY, EpochTracker
from tfstream.adapters.torch.frameworks import (
    DispatchCheck,
    FrameworkContext,
    datasets_in,
    detect_frameworks,
    unsharded,
)
from tfstream.adapters.torch.loop_tracker import CHANNELS, LoopTracker, WorkerChannel
from tfstream.adapters.torch.passes import LoopSetup, WorkerCursor
from tfstream.adapters.torch.private_apis import TORCHDATA_BATCHES, TORCHDATA_FINISHED
from tfstream.adapters.torch.streams import ReplayDataset
from tfstream.adapters.torch.wrapper_state import STARTS_KEY

_Loops = list[tuple[EpochTracker, LoopTracker]]  # a pair for each of our datasets under one loader

_channels_of: weakref.WeakKeyDictionary[Any, dict[int, WorkerChannel]] = weakref.WeakKeyDictionary()  # by loader


class _WorkerReport:
    """A worker's position in each dataset after a batch. Not a tuple, so that `pin_memory` leaves it alone."""

    def __init__(self, cursors: list[WorkerCursor]) -> None:
        self.positions = [None if cursor.last_item is None else cursor.position() for cursor in cursors]
        self.splits = any(cursor.splits for cursor in cursors)


class _ReportedBatch(NamedTuple):
    batch: Any
    report: _WorkerReport


def _collate_with_report(collate: Callable[[Any], Any], channels: list[WorkerChannel], items: Any) -> _ReportedBatch:
    cursors = [channel.cursor for channel in channels]
    if len(cursors) == 1:  # with several datasets, it is unknown which of them the items came from
        cursors[0].steps_from_item += 1
    return _ReportedBatch(collate(items), _WorkerReport(cursors))


class _TrackingIterator:
    """Wraps a loader's iterator. It takes the report off each batch, and gives it to the trackers."""

    def __init__(self, inner: Any, loops: _Loops, channels: Any, frameworks: FrameworkContext) -> None:
        self._inner = inner
        self._loops = loops
        self._channels = channels
        self._frameworks: FrameworkContext | None = frameworks  # until the first batch
        self._dispatch_check = DispatchCheck(frameworks) if frameworks.dispatches_to_ranks else None
        self._saves_torchdata_state = False

    def __iter__(self) -> _TrackingIterator:
        return self

    def __next__(self) -> Any:
        if self._frameworks is not None:
            self._before_first_batch(self._frameworks)
        token = CHANNELS.set(self._channels)
        try:
            if self._saves_torchdata_state:
                self._loops[0][1].torchdata_state = copy.deepcopy(self._inner.state_dict())
            batch = next(self._inner)
        except StopIteration:
            for _, loop in self._loops:
                loop.torchdata_state = None
                loop.exhausted = loop.setup.unwrapped or loop.batches > 0  # a wrapper need not read all its datasets
            raise
        finally:
            CHANNELS.reset(token)
        for _, loop in self._loops:
            loop.loader_batches += 1
        if isinstance(batch, _ReportedBatch):
            batch, report = batch
            for (tracker, loop), position in zip(self._loops, report.positions, strict=True):
                if position is not None:
                    tracker.receive(loop, position)
                if report.splits and loop.setup.workers > 1:
                    loop.exact = False
        if self._dispatch_check is not None:
            self._dispatch_check.check(batch)
        return batch

    def _before_first_batch(self, frameworks: FrameworkContext) -> None:
        """This cannot run in `iter`, because Lightning decides only afterwards whether it reads ahead."""
        self._frameworks = None
        if not self._loops:
            return
        for _, loop in self._loops:
            loop.lookahead = frameworks.lookahead()
        tracker, loop = self._loops[0]
        if loop.under_lightning and loop.lookahead and not loop.setup.unwrapped:
            self._saves_torchdata_state = hasattr(self._inner, "state_dict")
        skip = tracker.batches_to_skip
        tracker.batches_to_skip = 0
        for _ in range(skip):
            next(self)

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __del__(self) -> None:
        for _, loop in self._loops:
            loop.closed = True


def _begin_loops(loader: Any, frameworks: FrameworkContext) -> _Loops:
    """Begins a loop in each of our datasets, and posts its plan."""
    setup = LoopSetup(
        workers=max(loader.num_workers, 1),
        batch_size=loader.batch_size or 1,
        drop_last=loader.drop_last,
        in_order=getattr(loader, "in_order", True),
        yields_steps=loader.batch_size is not None or frameworks.training_epoch is not None or frameworks.evaluates,
        unwrapped=is_unwrapped(unsharded(loader.dataset)),
    )
    if not loader.persistent_workers or loader not in _channels_of:
        _channels_of[loader] = {}
    channels = _channels_of[loader]
    loops = []
    for dataset in epoch_datasets_in(loader.dataset):
        loop = dataset.begin_loop(setup, frameworks)
        if id(dataset) not in channels:
            channels[id(dataset)] = WorkerChannel(loader.persistent_workers)
        channels[id(dataset)].post(loop.plan)
        loops.append((dataset.epoch_tracker, loop))
    return loops


@contextlib.contextmanager
def _connected(loader: Any) -> Iterator[None]:
    """Workers that start within this block inherit the channels, and add a report to each batch."""
    channels = _channels_of[loader]
    in_order = [channels[id(dataset)] for dataset in epoch_datasets_in(loader.dataset)]
    collate = loader.collate_fn
    loader.collate_fn = functools.partial(_collate_with_report, collate, in_order)
    token = CHANNELS.set(channels)
    try:
        yield
    finally:
        CHANNELS.reset(token)
        loader.collate_fn = collate


def _iter(original: Callable[..., Any], loader: Any) -> Any:
    datasets = epoch_datasets_in(loader.dataset)
    replays = [dataset for dataset in datasets_in(loader.dataset) if isinstance(dataset, ReplayDataset)]
    if not datasets and not replays:
        return original(loader)
    frameworks = detect_frameworks()
    for replay in replays:
        replay.begin_loop(frameworks)
    if frameworks.training_epoch is not None and any(dataset.epoch_tracker.passes.is_live for dataset in datasets):
        state = private_apis.lightning_loader_state(frameworks.trainer.fit_loop, loader)
        if state is not None:
            loader.load_state_dict(state)
    loops = _begin_loops(loader, frameworks)
    with _connected(loader):
        return _TrackingIterator(original(loader), loops, _channels_of[loader], frameworks)


def _init(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> None:
    """Gives PyTorch's loader `state_dict` and `load_state_dict`, which Lightning's checkpoints look for."""
    original(loader, *args, **kwargs)
    dataset = loader.dataset
    if isinstance(dataset, ReplayDataset):
        resumable = not loader.num_workers
    else:
        resumable = bool(epoch_datasets_in(dataset)) and getattr(loader, "in_order", True)
    # Accelerate would call `state_dict` at every step, and never save the result.
    if not resumable or hasattr(loader, "state_dict") or detect_frameworks().prepared is not None:
        return
    if isinstance(dataset, ReplayDataset) or is_unwrapped(dataset):
        loader.state_dict = dataset.state_dict
        loader.load_state_dict = dataset.load_state_dict
    else:
        loader.state_dict = functools.partial(wrapper_state.state_dict, dataset)
        loader.load_state_dict = functools.partial(wrapper_state.load_state_dict, dataset)


def _torchdata_state_dict(original: Callable[..., Any], loader: Any) -> Any:
    """The dataset's own state, or for a wrapper torchdata's state together with the start of the loop."""
    if is_unwrapped(dataset := unsharded(loader.dataset)):
        return dataset.state_dict()
    datasets = epoch_datasets_in(loader.dataset)
    if not datasets:
        return original(loader)
    frameworks = detect_frameworks()
    frameworks.check_loader_state()
    if loader not in _channels_of:  # torchdata is about to start the first loop, in order to have a state
        _begin_loops(loader, frameworks)
    starts = wrapper_state.start_states(loader.dataset)
    loop = datasets[0].epoch_tracker.loop
    with _connected(loader):
        return {**((loop and loop.torchdata_state) or original(loader)), STARTS_KEY: starts}


def _torchdata_load_state_dict(original: Callable[..., Any], loader: Any, state_dict: Mapping[str, Any]) -> None:
    dataset = unsharded(loader.dataset)
    if is_unwrapped(dataset) and STATE_KEY in state_dict:
        dataset.load_state_dict(state_dict)
        return
    if STARTS_KEY in state_dict:
        wrapper_state.load_start_states(loader.dataset, state_dict[STARTS_KEY])
        _channels_of.pop(loader, None)
        if wrapper_state.is_finished(state_dict[STARTS_KEY]):  # Lightning ends an epoch without telling the loader
            state_dict = {**state_dict, TORCHDATA_FINISHED: True} if wrapper_state.has_state(dataset) else {}
    elif is_unwrapped(dataset) and not loader.num_workers and state_dict.get("dataset_state", {}) is None:
        # The state is from a dataset that had no `state_dict`. torchdata would restart the pass instead of skipping.
        dataset.epoch_tracker.batches_to_skip = 0 if state_dict[TORCHDATA_FINISHED] else state_dict[TORCHDATA_BATCHES]
        return
    original(loader, state_dict)


def _wrap(loader_class: type, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(loader_class, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    method.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]  # for `getfullargspec`
    setattr(loader_class, name, method)


@functools.cache
def install() -> None:
    _wrap(DataLoader, "__init__", _init)
    if private_apis.LIGHTNING_SAVED_INIT in vars(DataLoader):
        _wrap(DataLoader, private_apis.LIGHTNING_SAVED_INIT, _init)
    _wrap(DataLoader, "__iter__", _iter)
    try:
        from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]
    except ImportError:
        return
    _wrap(StatefulDataLoader, "__iter__", _iter)
    _wrap(StatefulDataLoader, "state_dict", _torchdata_state_dict)
    _wrap(StatefulDataLoader, "load_state_dict", _torchdata_load_state_dict)
