"""Random orders for loaders: a weighted mix of splits, and a queue that shuffles. Neither loses a sample."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfstream.errors import BadArgument
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.shares import Files, FileShare

_DRAWS = 1024  # random numbers drawn in one call
_END = object()


def splits_of(data_pattern: Any, index_pattern: Any, splits: Mapping[Any, float]) -> list[tuple[Files, float]]:
    """The files and the weight of each split whose weight is above 0."""
    weights = list(splits.values()) if isinstance(splits, Mapping) else []
    if not all(isinstance(weight, numbers.Real) and 0 <= weight < math.inf for weight in weights) or not any(weights):
        raise BadArgument(f"splits is a dict of weights of at least 0, not all of them 0; got {splits!r:.200}")
    result = []
    for name, weight in splits.items():
        if weight:
            index = None if index_pattern is None else _filled(index_pattern, name)
            result.append((Files(paths.files_of(_filled(data_pattern, name)), index), float(weight)))
    return result


def _filled(pattern: Any, name: Any) -> str:
    try:
        return paths.as_text(pattern).format(name)
    except (LookupError, ValueError) as error:
        raise BadArgument(
            f"cannot put the split {name!r} into {pattern} ({error!r}). Mark its place with {{}}"
        ) from None


def cycled(read: Callable[[FileShare, int], Iterable[Any]], share: FileShare) -> Iterator[Any]:
    """Chains `read(share, 0)`, `read(share, 1)` and so on. An empty share reads the whole split, to keep its weight."""
    for number in itertools.count():
        samples = iter(read(share, number))
        first = next(samples, _END)
        if first is not _END:
            yield first
            yield from samples
        elif share.whole:
            return
        else:
            share = FileShare()


def mixed(sources: list[tuple[Iterator[Any], float]], random: np.random.Generator) -> Iterator[Any]:
    """Draws from the sources by their weights, until all have ended."""
    while sources:
        weights = np.array([weight for _, weight in sources])
        weights /= weights.max()
        for choice in random.choice(len(sources), _DRAWS, p=weights / weights.sum()).tolist():
            sample = next(sources[choice][0], _END)
            if sample is _END:
                sources = sources[:choice] + sources[choice + 1 :]
                break
            yield sample


def shuffled(samples: Iterator[Any], size: int, random: np.random.Generator) -> Iterator[Any]:
    """A shuffle buffer of `size` samples: each new sample replaces a random one, which is yielded."""
    queue = list(itertools.islice(samples, size))
    places = itertools.chain.from_iterable(random.integers(size, size=_DRAWS).tolist() for _ in itertools.count())
    for sample, place in zip(samples, places, strict=False):
        yield queue[place]
        queue[place] = sample
    random.shuffle(queue)
    while queue:
        yield queue.pop()
