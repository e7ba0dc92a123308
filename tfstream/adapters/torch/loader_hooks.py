"""Wraps a few public methods of PyTorch's `DataLoader` and of torchdata's `StatefulDataLoader`.

The hooks tell our datasets when a loop begins, and which of the prefetched batches have reached the trainer. For a
loader over any other dataset, each hook only calls the original method.

A user's dataset may wrap or subclass ours, and its items need not match ours. Unless such a *wrapper* passes our
state on, it is resumed by reading its loop again from the start, and dropping the batches that were trained on.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from tfstream.adapters.torch import private_apis
from tfstream.adapters.torch.draw_dataset import DrawDataset
from tfstream.adapters.torch.epoch_dataset import is_unwrapped, trackers_in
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
from tfstream.client.waiting import log

_STARTS_KEY = "tfstream_starts"  # in the state of a loader over a wrapper

_Loops = list[tuple[EpochTracker, LoopTracker]]  # a pair for each of our datasets under one loader

# For each loader. The keys are weak, because a tracker leads to its dataset, which may hold the loader.
_channels_of: weakref.WeakKeyDictionary[Any, MutableMapping[EpochTracker, WorkerChannel]] = weakref.WeakKeyDictionary()


class _WorkerReport:
    """A worker's position in each dataset after a batch. Not a tuple, so that `pin_memory` leaves it alone."""

    def __init__(self, cursors: list[WorkerCursor]) -> None:
        self.positions = [None if cursor.last_item is None else cursor.position() for cursor in cursors]
        self.skipped = [cursor.skipped for cursor in cursors]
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
            for (tracker, loop), position, skipped in zip(self._loops, report.positions, report.skipped, strict=True):
                if position is not None:
                    tracker.receive(loop, position)
                    tracker.passes.skipped = skipped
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
    yields_steps = loader.batch_size is not None or frameworks.training_epoch is not None
    setup = LoopSetup(
        workers=max(loader.num_workers, 1),
        in_workers=loader.num_workers > 0,
        batch_size=loader.batch_size or 1,
        drop_last=loader.drop_last,
        in_order=getattr(loader, "in_order", True),
        synchronizes=frameworks.evaluates or (yields_steps and torch.is_grad_enabled()),
        unwrapped=is_unwrapped(unsharded(loader.dataset)),
    )
    if not loader.persistent_workers or loader not in _channels_of:
        _channels_of[loader] = weakref.WeakKeyDictionary()
    channels = _channels_of[loader]
    loops = []
    for tracker in trackers_in(loader.dataset):
        loop = tracker.begin_loop(setup, frameworks)
        if tracker not in channels:
            channels[tracker] = WorkerChannel(loader.persistent_workers)
        channels[tracker].post(loop.plan)
        loops.append((tracker, loop))
    return loops


@contextlib.contextmanager
def _connected(loader: Any) -> Iterator[None]:
    """Workers that start within this block inherit the channels, and add a report to each batch."""
    channels = _channels_of[loader]
    in_order = [channels[tracker] for tracker in trackers_in(loader.dataset)]
    collate = loader.collate_fn
    loader.collate_fn = functools.partial(_collate_with_report, collate, in_order)
    token = CHANNELS.set(channels)
    try:
        yield
    finally:
        CHANNELS.reset(token)
        loader.collate_fn = collate


def _iter(original: Callable[..., Any], loader: Any) -> Any:
    trackers = trackers_in(loader.dataset)
    replays = [dataset for dataset in datasets_in(loader.dataset) if isinstance(dataset, DrawDataset)]
    if not trackers and not replays:
        return original(loader)
    frameworks = detect_frameworks()
    for replay in reversed(replays):  # a mix comes before its parts, and decides for them
        replay.begin_loop(frameworks)
    if frameworks.training_epoch is not None and any(tracker.passes.is_live for tracker in trackers):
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
    if isinstance(dataset, DrawDataset):
        resumable = not loader.num_workers
    else:
        resumable = bool(trackers_in(dataset)) and getattr(loader, "in_order", True)
    # Accelerate would call `state_dict` at every step, and never save the result.
    if not resumable or hasattr(loader, "state_dict") or detect_frameworks().prepared is not None:
        return
    if isinstance(dataset, DrawDataset) or is_unwrapped(dataset):
        loader.state_dict = dataset.state_dict
        loader.load_state_dict = dataset.load_state_dict
    else:
        loader.state_dict = functools.partial(_wrapper_state_dict, dataset)
        loader.load_state_dict = functools.partial(_load_wrapper_state_dict, dataset)


def _has_state(wrapper: Any) -> bool:
    return hasattr(wrapper, "state_dict") and hasattr(wrapper, "load_state_dict")


def _wrapper_state_dict(wrapper: Any) -> dict[str, Any]:
    trackers = trackers_in(wrapper)
    if _has_state(wrapper) and all(tracker.loop is None or tracker.loop.exact for tracker in trackers):
        return {"dataset": wrapper.state_dict()}
    if not all(tracker.passes.repeatable for tracker in trackers):
        return {_STARTS_KEY: [tracker.dump(*tracker.delivered()) for tracker in trackers], "batches": 0}
    starts = [tracker.dump_loop_start() for tracker in trackers]
    loop = trackers[0].loop
    batches = trackers[0].batches_to_skip if loop is None else max(loop.loader_batches - loop.lookahead, 0)
    return {_STARTS_KEY: starts, "batches": 0 if any(start["finished"] for start in starts) else batches}


def _load_loop_starts(wrapper: Any, state: Mapping[str, Any]) -> None:
    for tracker, start in zip(trackers_in(wrapper), state[_STARTS_KEY], strict=True):
        tracker.load(start, of_loop_start=True)


def _load_wrapper_state_dict(wrapper: Any, state: Mapping[str, Any]) -> None:
    if _STARTS_KEY not in state:
        wrapper.load_state_dict(state["dataset"])
        return
    _load_loop_starts(wrapper, state)
    trackers_in(wrapper)[0].batches_to_skip = state["batches"]
    if state["batches"]:
        log.warning(
            "tfstream: resuming %s by reading %d batches again. That is exact only if they are the same as before, "
            "from as many ranks and workers. To spare it, have your dataset pass on state_dict and load_state_dict",
            *(type(wrapper).__name__, state["batches"]),
        )


def _torchdata_state_dict(original: Callable[..., Any], loader: Any) -> Any:
    """The dataset's own state, or for a wrapper torchdata's state together with the start of the loop."""
    if is_unwrapped(dataset := unsharded(loader.dataset)):
        return dataset.state_dict()
    if not (trackers := trackers_in(loader.dataset)):
        return original(loader)
    frameworks = detect_frameworks()
    frameworks.check_loader_state()
    if loader not in _channels_of:  # torchdata is about to start the first loop, in order to have a state
        _begin_loops(loader, frameworks)
    starts = [tracker.dump_loop_start() for tracker in trackers]
    loop = trackers[0].loop
    with _connected(loader):
        return {**((loop and loop.torchdata_state) or original(loader)), _STARTS_KEY: starts}


def _torchdata_load_state_dict(original: Callable[..., Any], loader: Any, state_dict: Mapping[str, Any]) -> None:
    dataset = unsharded(loader.dataset)
    if is_unwrapped(dataset) and STATE_KEY in state_dict:
        dataset.load_state_dict(state_dict)
        return
    if _STARTS_KEY in state_dict:
        _load_loop_starts(loader.dataset, state_dict)
        _channels_of.pop(loader, None)
        if any(start["finished"] for start in state_dict[_STARTS_KEY]):  # Lightning stops before StopIteration
            state_dict = {**state_dict, TORCHDATA_FINISHED: True} if _has_state(dataset) else {}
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
