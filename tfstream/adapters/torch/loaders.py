"""Lets this package's datasets follow the DataLoader that reads them.

PyTorch tells an iterable dataset nothing about its loader: when a loop begins, or which of the batches that the
workers fetched have reached the trainer. Without that, workers and ranks cannot agree on when an epoch is over.
So `install` wraps a few public methods of `DataLoader` and of torchdata's `StatefulDataLoader`. For a loader with
any other dataset, each wrapper only calls the original.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from tfstream.adapters.torch.epochs import STATE_KEY, EpochDataset
from tfstream.adapters.torch.frameworks import Callers, DispatchCheck, callers, datasets_in, unsharded
from tfstream.adapters.torch.loops import CHANNELS, Channel, Loop, Place, Setting
from tfstream.adapters.torch.streams import ReplayDataset

_EPOCHS_KEY = "tfstream_epochs"  # added to torchdata's own state, where a wrapper holds our datasets

_channels: weakref.WeakKeyDictionary[Any, dict[int, Channel]] = weakref.WeakKeyDictionary()  # of each loader
_batches_to_skip: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class _Marked(NamedTuple):
    """A batch on its way from a worker, with the place that it leads to in each dataset."""

    batch: Any
    places: Any


class _Places:
    """An object that pinning leaves alone."""

    def __init__(self, places: list[Place | None]) -> None:
        self.places = places


class _Marker:
    """The loader's `collate_fn`, which also marks each batch."""

    def __init__(self, collate: Callable[[Any], Any], pairs: list[tuple[EpochDataset[Any], Channel]]) -> None:
        self._collate = collate
        self._pairs = pairs

    def __call__(self, items: Any) -> _Marked:
        cursors = [(dataset, channel.cursor) for dataset, channel in self._pairs]
        places = [None if cursor.mark is None else dataset._place_of(cursor) for dataset, cursor in cursors]
        return _Marked(self._collate(items), _Places(places))


class _Batches:
    """A loader's iterator, which takes the marks off the batches and tells the datasets."""

    def __init__(self, inner: Any, loops: list[tuple[EpochDataset[Any], Loop]], channels: Any, found: Callers) -> None:
        self._inner = inner
        self._loops = loops
        self._channels = channels
        self._found: Callers | None = found
        self._dispatch = DispatchCheck(found) if found.slices else None

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        if self._found is not None:
            for _, loop in self._loops:
                loop.lookahead = self._found.lookahead()
            self._found = None
        token = CHANNELS.set(self._channels)
        try:
            batch = next(self._inner)
        except StopIteration:
            for _, loop in self._loops:
                loop.stopped = loop.setting.plain or loop.batches > 0  # a wrapper need not read all that it holds
            raise
        finally:
            CHANNELS.reset(token)
        if isinstance(batch, _Marked):
            for (dataset, loop), place in zip(self._loops, batch.places.places, strict=True):
                if place is not None:
                    dataset._receive(loop, place)
            batch = batch.batch
        if self._dispatch is not None:
            self._dispatch.check(batch)
        return batch

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __del__(self) -> None:
        for _, loop in self._loops:
            loop.closed = True


def _epoch_datasets(loader: Any) -> list[EpochDataset[Any]]:
    return [dataset for dataset in datasets_in(loader.dataset) if isinstance(dataset, EpochDataset)]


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
        steps=loader.batch_size is not None or found.training_epoch is not None,
        plain=_plain_dataset(loader) is not None,
    )
    datasets = _epoch_datasets(loader)
    if not loader.persistent_workers or loader not in _channels:
        _channels[loader] = {}
    loops = []
    for dataset in datasets:
        loop, plan = dataset._begin_loop(setting, found)
        if id(dataset) not in _channels[loader]:
            _channels[loader][id(dataset)] = Channel(loader.persistent_workers)
        _channels[loader][id(dataset)].post(plan)
        loops.append((dataset, loop))
    return loops


@contextlib.contextmanager
def _connected(loader: Any) -> Iterator[None]:
    """Workers that start within this block have the channels, and mark their batches."""
    channels = _channels[loader]
    collate = loader.collate_fn
    loader.collate_fn = _Marker(collate, [(dataset, channels[id(dataset)]) for dataset in _epoch_datasets(loader)])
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
    loops = _begin(loader, found)
    with _connected(loader):
        batches = _Batches(original(loader), loops, _channels[loader], found)
    for _ in itertools.islice(batches, _batches_to_skip.pop(loader, 0)):
        pass
    return batches


def _init(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    dataset = loader.dataset
    if isinstance(dataset, ReplayDataset):
        resumable = not loader.num_workers
    else:
        resumable = isinstance(dataset, EpochDataset) and dataset._is_plain() and getattr(loader, "in_order", True)
    # Lightning's checkpoints look for these two. Accelerate would call the first at every step, and never save it.
    if resumable and not hasattr(loader, "state_dict") and callers().prepared is None:
        loader.state_dict = dataset.state_dict
        loader.load_state_dict = dataset.load_state_dict


def _state_dict(original: Callable[..., Any], loader: Any) -> Any:
    if (dataset := _plain_dataset(loader)) is not None:
        return dataset.state_dict()
    datasets = _epoch_datasets(loader)
    if not datasets:
        return original(loader)
    found = callers()
    found.check_loader_state()
    if loader not in _channels:  # torchdata is about to start the first loop, in order to have a state
        _begin(loader, found)
    places = [dataset._reached() for dataset in datasets]
    with _connected(loader):
        return {**original(loader), _EPOCHS_KEY: [place.epoch + finished for place, finished in places]}


def _load_state_dict(original: Callable[..., Any], loader: Any, state_dict: Mapping[str, Any]) -> None:
    dataset = _plain_dataset(loader)
    if dataset is not None and STATE_KEY in state_dict:
        dataset.load_state_dict(state_dict)
        return
    if _EPOCHS_KEY in state_dict:
        for one, epoch in zip(_epoch_datasets(loader), state_dict[_EPOCHS_KEY], strict=True):
            one.set_epoch(epoch)
        _channels.pop(loader, None)
    elif dataset is not None and not loader.num_workers and state_dict.get("dataset_state", {}) is None:
        # It was saved with no state of the dataset, which torchdata would now take for the start of a pass.
        _batches_to_skip[loader] = 0 if state_dict["_iterator_finished"] else state_dict["_num_yielded"]
        return
    original(loader, state_dict)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(kind, name, method)


@functools.cache
def install() -> None:
    _wrap(DataLoader, "__init__", _init)
    _wrap(DataLoader, "__iter__", _iter)
    try:
        from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]
    except ImportError:
        return
    _wrap(StatefulDataLoader, "__iter__", _iter)
    _wrap(StatefulDataLoader, "state_dict", _state_dict)
    _wrap(StatefulDataLoader, "load_state_dict", _load_state_dict)
