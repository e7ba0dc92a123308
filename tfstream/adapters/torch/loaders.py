"""Lets this package's datasets follow the DataLoader that reads them.

PyTorch tells an iterable dataset nothing about its loader: when a loop begins, or which of the batches that the
workers fetched have reached the trainer. Without that, workers and ranks cannot agree on when an epoch is over.
So `install` wraps a few public methods of `DataLoader` and of torchdata's `StatefulDataLoader`. For a loader with
any other dataset, each wrapper only calls the original.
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

from tfstream.adapters.torch import wrappers
from tfstream.adapters.torch.epochs import STATE_KEY, EpochDataset
from tfstream.adapters.torch.frameworks import Callers, DispatchCheck, callers, datasets_in, unsharded
from tfstream.adapters.torch.loops import CHANNELS, Loop, Place, Setting, WorkerChannel
from tfstream.adapters.torch.streams import ReplayDataset, StreamDataset
from tfstream.adapters.torch.wrappers import STARTS_KEY, epoch_datasets

_FINISHED_KEY = "_iterator_finished"  # in torchdata's own state

_channels: weakref.WeakKeyDictionary[Any, dict[int, WorkerChannel]] = weakref.WeakKeyDictionary()  # of each loader


class _Marked(NamedTuple):
    """A batch on its way from a worker, with the place that it leads to in each dataset."""

    batch: Any
    places: Any
    splits: bool  # whether a wrapper hands out a stream's batches in parts


class _Places:
    """An object that pinning leaves alone."""

    def __init__(self, places: list[Place | None]) -> None:
        self.places = places


class _Marker:
    """The loader's `collate_fn`, which also marks each batch."""

    def __init__(self, collate: Callable[[Any], Any], pairs: list[tuple[EpochDataset[Any], WorkerChannel]]) -> None:
        self._collate = collate
        self._pairs = pairs

    def __call__(self, items: Any) -> _Marked:
        cursors = [(dataset, channel.cursor) for dataset, channel in self._pairs]
        if len(cursors) == 1:  # among several, an item may come from another
            cursors[0][1].items += 1
        places = [None if cursor.mark is None else dataset._place_of(cursor) for dataset, cursor in cursors]
        return _Marked(self._collate(items), _Places(places), any(cursor.splits for _, cursor in cursors))


class _Batches:
    """A loader's iterator, which takes the marks off the batches and tells the datasets."""

    def __init__(self, inner: Any, loops: list[tuple[EpochDataset[Any], Loop]], channels: Any, found: Callers) -> None:
        self._inner = inner
        self._loops = loops
        self._channels = channels
        self._found: Callers | None = found
        self._dispatch = DispatchCheck(found) if found.slices else None
        self._keeps_state = False

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        if self._found is not None:
            self._start(self._found)
        token = CHANNELS.set(self._channels)
        try:
            if self._keeps_state:
                self._loops[0][1].loader_state = copy.deepcopy(self._inner.state_dict())
            batch = next(self._inner)
        except StopIteration:
            for _, loop in self._loops:
                loop.loader_state = None
                loop.stopped = loop.setting.plain or loop.batches > 0  # a wrapper need not read all that it holds
            raise
        finally:
            CHANNELS.reset(token)
        for _, loop in self._loops:
            loop.taken += 1
        if isinstance(batch, _Marked):
            for (dataset, loop), place in zip(self._loops, batch.places.places, strict=True):
                if place is not None:
                    dataset._receive(loop, place)
                if batch.splits and loop.setting.workers > 1:
                    loop.exact = False
            batch = batch.batch
        if self._dispatch is not None:
            self._dispatch.check(batch)
        return batch

    def _start(self, found: Callers) -> None:
        """Before the first batch, when Lightning has decided whether to read ahead."""
        self._found = None
        if not self._loops:
            return
        for _, loop in self._loops:
            loop.lookahead = found.lookahead()
        dataset, loop = self._loops[0]
        if loop.under_lightning and loop.lookahead and not loop.setting.plain:
            self._keeps_state = hasattr(self._inner, "state_dict")
        skip = dataset._batches_to_skip
        dataset._batches_to_skip = 0
        for _ in range(skip):
            next(self)

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __del__(self) -> None:
        for _, loop in self._loops:
            loop.closed = True


def _plain_dataset(loader: Any) -> EpochDataset[Any] | None:
    """The loader's dataset, if it is ours and nothing changes what it yields."""
    dataset = unsharded(loader.dataset)
    return dataset if isinstance(dataset, EpochDataset) and dataset._is_plain() else None


def _begin(loader: Any, found: Callers) -> list[tuple[EpochDataset[Any], Loop]]:
    """Decides a new loop for each dataset, and posts its plan."""
    setting = Setting(
        workers=max(loader.num_workers, 1),
        batch_size=loader.batch_size or 1,
        drop_last=loader.drop_last,
        in_order=getattr(loader, "in_order", True),
        steps=loader.batch_size is not None or found.training_epoch is not None or found.evaluates,
        plain=_plain_dataset(loader) is not None,
    )
    datasets = epoch_datasets(loader.dataset)
    if not loader.persistent_workers or loader not in _channels:
        _channels[loader] = {}
    loops = []
    for dataset in datasets:
        loop, plan = dataset._begin_loop(setting, found)
        if id(dataset) not in _channels[loader]:
            _channels[loader][id(dataset)] = WorkerChannel(loader.persistent_workers)
        _channels[loader][id(dataset)].post(plan)
        loops.append((dataset, loop))
    return loops


@contextlib.contextmanager
def _connected(loader: Any) -> Iterator[None]:
    """Workers that start within this block have the channels, and mark their batches."""
    channels = _channels[loader]
    collate = loader.collate_fn
    loader.collate_fn = _Marker(collate, [(one, channels[id(one)]) for one in epoch_datasets(loader.dataset)])
    token = CHANNELS.set(channels)
    try:
        yield
    finally:
        CHANNELS.reset(token)
        loader.collate_fn = collate


def _iter(original: Callable[..., Any], loader: Any) -> Any:
    ours = [one for one in datasets_in(loader.dataset) if isinstance(one, EpochDataset | ReplayDataset)]
    if not ours:
        return original(loader)
    found = callers()
    for dataset in ours:
        if isinstance(dataset, ReplayDataset):
            dataset._follow(found)
    is_live = any(isinstance(dataset, StreamDataset) and not dataset._has_end() for dataset in ours)
    if is_live and (state := found.withheld_state(loader)) is not None:
        loader.load_state_dict(state)  # a live stream's next epoch does not start over
    loops = _begin(loader, found)
    with _connected(loader):
        return _Batches(original(loader), loops, _channels[loader], found)


def _init(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    dataset = loader.dataset
    if isinstance(dataset, ReplayDataset):
        resumable = not loader.num_workers
    else:
        resumable = bool(epoch_datasets(dataset)) and getattr(loader, "in_order", True)
    # Lightning's checkpoints look for these two. Accelerate would call the first at every step, and never save it.
    if not resumable or hasattr(loader, "state_dict") or callers().prepared is not None:
        return
    if isinstance(dataset, ReplayDataset) or (isinstance(dataset, EpochDataset) and dataset._is_plain()):
        loader.state_dict = dataset.state_dict
        loader.load_state_dict = dataset.load_state_dict
    else:
        loader.state_dict = functools.partial(wrappers.state_dict, dataset)
        loader.load_state_dict = functools.partial(wrappers.load_state_dict, dataset)


def _state_dict(original: Callable[..., Any], loader: Any) -> Any:
    if (dataset := _plain_dataset(loader)) is not None:
        return dataset.state_dict()
    datasets = epoch_datasets(loader.dataset)
    if not datasets:
        return original(loader)
    found = callers()
    found.check_loader_state()
    if loader not in _channels:  # torchdata is about to start the first loop, in order to have a state
        _begin(loader, found)
    starts = wrappers.start_states(loader.dataset)
    loop = datasets[0]._loop
    with _connected(loader):
        return {**((loop and loop.loader_state) or original(loader)), STARTS_KEY: starts}


def _load_state_dict(original: Callable[..., Any], loader: Any, state_dict: Mapping[str, Any]) -> None:
    dataset = _plain_dataset(loader)
    if dataset is not None and STATE_KEY in state_dict:
        dataset.load_state_dict(state_dict)
        return
    if STARTS_KEY in state_dict:
        wrappers.load_start_states(loader.dataset, state_dict[STARTS_KEY])
        _channels.pop(loader, None)
        if wrappers.is_finished(state_dict[STARTS_KEY]):  # Lightning ends an epoch without telling the loader
            state_dict = {**state_dict, _FINISHED_KEY: True} if wrappers.has_state(unsharded(loader.dataset)) else {}
    elif dataset is not None and not loader.num_workers and state_dict.get("dataset_state", {}) is None:
        # It was saved with no state of the dataset, which torchdata would now take for the start of a pass.
        dataset._batches_to_skip = 0 if state_dict[_FINISHED_KEY] else state_dict["_num_yielded"]
        return
    original(loader, state_dict)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    method.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]  # for `getfullargspec`
    setattr(kind, name, method)


@functools.cache
def install() -> None:
    _wrap(DataLoader, "__init__", _init)
    if "__old__init__" in vars(DataLoader):  # within one of Lightning's hooks, after which it puts this one back
        _wrap(DataLoader, "__old__init__", _init)
    _wrap(DataLoader, "__iter__", _iter)
    try:
        from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]
    except ImportError:
        return
    _wrap(StatefulDataLoader, "__iter__", _iter)
    _wrap(StatefulDataLoader, "state_dict", _state_dict)
    _wrap(StatefulDataLoader, "load_state_dict", _load_state_dict)
