"""One epoch of a loader over files: each worker's samples, from any point on, balanced among the ranks.

The order depends only on a `Progress`. So an epoch is resumed by replaying its shuffle on record numbers, and reading
only from the oldest record that was still in the shuffle queue.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tfstream.tfrecord.described import Form
from tfstream.tfrecord.loaders import mixing
from tfstream.tfrecord.shares import Division, Files, FileShare

Balance = Literal["none", "batches", "samples", "full"]
"""What must be equal on all ranks: nothing, the number of batches, or of samples. With "full", there is one rank,
and only its very last batch may be short."""

Read = Callable[[int, FileShare, int], Iterable[Any]]
"""Takes the number of a split, a share, and how often the split has been read through. Returns the share's items."""


class Progress(NamedTuple):
    """Everything that decides the order of an epoch, and how far it has come. It is the same on all ranks."""

    files: int  # a checksum of the files' names and the splits' weights
    file_seed: int
    sample_seed: int
    shuffle_epoch: int
    queue_size: int
    infinite: bool
    world_size: int
    batch_size: int
    drop_last: bool  # the DataLoader's, not the dataset's
    balance: Balance
    runs: list[bool]  # for each split, whether a share is one run of records
    done: list[int]  # for each worker's share, its samples so far
    next_share: int = 0  # whose batch comes next


class FileEpoch:
    """One epoch over some splits, each with its weight."""

    def __init__(self, splits: Sequence[tuple[Files, float]], progress: Progress) -> None:
        self._progress = progress
        self._divisions = [Division(files, runs) for (files, _), runs in zip(splits, progress.runs, strict=True)]
        self._weights = [weight for _, weight in splits]
        self._workers = len(progress.done)
        self._equalizes_ranks = progress.balance in ("batches", "samples")

    def samples(self, form: Form, rank: int, worker: int) -> Iterator[Any]:
        """The samples that a worker has not yet delivered."""
        done = self._progress.done[worker]
        to_skip = self._delivered_prefixes(rank, worker, done) if done else [0] * len(self._divisions)

        def read(split: int, share: FileShare, cycle: int) -> Iterable[Any]:
            division = self._divisions[split]
            order = self._order(split, cycle)
            skip = min(to_skip[split], division.size(share, order)) if to_skip[split] else 0
            to_skip[split] -= skip
            samples = division.samples(form, share, order, skip)
            # Placeholders keep the shuffle the same. They all fall among the first `done` samples, which are dropped.
            return itertools.chain(itertools.repeat(None, skip), samples) if skip else samples

        samples = self._mixed(self._sources(read, rank, worker), rank, worker)
        if self._equalizes_ranks:
            samples = itertools.islice(itertools.chain(samples, self._padding(form)), self._lengths(worker)[rank])
        return itertools.islice(samples, done, None) if done else samples

    def repeats(self) -> int:
        """How many samples, over all ranks, come a second time so that the ranks are balanced."""
        if not self._equalizes_ranks:
            return 0
        return sum(
            max(0, length - size)
            for worker in range(self._workers)
            for length, size in zip(self._lengths(worker), self._sizes(worker), strict=True)
        )

    def is_over(self) -> bool:
        """Whether the rank with the fewest samples has given them all. The answer is the same on all ranks."""
        progress = self._progress
        unit = progress.batch_size if progress.drop_last else 1
        return all(done >= min(self._lengths(worker)) // unit * unit for worker, done in enumerate(progress.done))

    def _sizes(self, worker: int) -> list[int]:
        """For each rank, the records of this worker."""
        sizes = [0] * self._progress.world_size
        for split, division in enumerate(self._divisions):
            order = self._order(split, 0)
            sizes = [size + division.size(self._share(split, rank, worker), order) for rank, size in enumerate(sizes)]
        return sizes

    def _lengths(self, worker: int) -> list[int]:
        """For each rank, the samples of this worker once they are balanced."""
        progress = self._progress
        sizes = self._sizes(worker)
        batch = progress.batch_size
        if not self._equalizes_ranks:
            return sizes
        if progress.drop_last:
            return [min(sizes) // batch * batch] * len(sizes)
        if progress.balance == "samples":
            return [max(sizes)] * len(sizes)
        fewest_for_last_batch = (max(sizes) - 1) // batch * batch + 1
        return [max(size, fewest_for_last_batch) for size in sizes]

    def _padding(self, form: Form) -> Iterator[Any]:
        while any(division.total for division in self._divisions):
            for split, division in enumerate(self._divisions):
                yield from division.samples(form, FileShare(), self._order(split, 0))

    def _share(self, split: int, rank: int, worker: int) -> FileShare:
        if self._progress.balance == "full":
            return FileShare(0, 1, worker, self._workers, self._full_runs[worker][split])
        return FileShare(rank, self._progress.world_size, worker, self._workers).rotated(split)

    @functools.cached_property
    def _full_runs(self) -> list[list[tuple[int, int]]]:
        """For each worker, a run in each split. Together they exactly fill that worker's batches."""
        totals = [division.total for division in self._divisions]
        left = list(totals)
        batches, rest = divmod(sum(totals), self._progress.batch_size)
        result = []
        for worker in range(self._workers):
            wanted = len(range(worker, batches, self._workers)) * self._progress.batch_size
            wanted += rest if worker == batches % self._workers else 0
            runs = []
            for split, total in enumerate(totals):
                taken = wanted * left[split] // max(sum(left[split:]), 1)
                start = total - left[split]
                runs.append((start, start + taken))
                left[split] -= taken
                wanted -= taken
            result.append(runs)
        return result

    def _order(self, split: int, cycle: int) -> Sequence[int]:
        progress = self._progress
        count = len(self._divisions[split].files.paths)
        if not progress.queue_size or count == 1:
            return range(count)
        random = np.random.default_rng([progress.file_seed, progress.shuffle_epoch, cycle])
        order: list[int] = random.permutation(count).tolist()
        return order

    def _sources(self, read: Read, rank: int, worker: int) -> list[Iterator[Any]]:
        sources = []
        for split in range(len(self._divisions)):
            share = self._share(split, rank, worker)
            if self._progress.infinite:
                sources.append(mixing.cycled(functools.partial(read, split), share))
            else:
                sources.append(iter(read(split, share, 0)))
        return sources

    def _mixed(self, sources: list[Iterator[Any]], rank: int, worker: int) -> Iterator[Any]:
        progress = self._progress
        seed = np.random.SeedSequence(progress.sample_seed, spawn_key=(progress.shuffle_epoch, rank, worker))
        random = np.random.default_rng(seed)
        items = sources[0] if len(sources) == 1 else mixing.mixed([*zip(sources, self._weights, strict=True)], random)
        return mixing.shuffled(items, progress.queue_size, random) if progress.queue_size else items

    def _delivered_prefixes(self, rank: int, worker: int, done: int) -> list[int]:
        """For each split, the longest prefix of its records that lies wholly within the first `done` samples."""
        if len(self._divisions) == 1 and not self._progress.queue_size:
            return [done]

        def read(split: int, share: FileShare, cycle: int) -> Iterable[int]:
            return itertools.repeat(split, self._divisions[split].size(share, self._order(split, cycle)))

        numbered: list[Iterator[Any]] = [enumerate(source) for source in self._sources(read, rank, worker)]
        prefixes = [0] * len(self._divisions)
        ahead: list[set[int]] = [set() for _ in prefixes]  # delivered before an earlier record of their split
        for number, split in itertools.islice(self._mixed(numbered, rank, worker), done):
            delivered = ahead[split]
            delivered.add(number)
            while prefixes[split] in delivered:
                delivered.remove(prefixes[split])
                prefixes[split] += 1
        return prefixes
