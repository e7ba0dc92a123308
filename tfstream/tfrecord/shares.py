"""Splits the records of some files among ranks and their workers, so that each record goes to exactly one.

Where every file's count is known, a share is one run of consecutive records, and only its bytes are read.
Otherwise workers take whole files as far as these go round, and ranks take the records of a file in turn.
Either way, the records of a rank do not depend on how many workers it has.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.errors import BadArgument, CorruptionError
from tfstream.schema.batch import Array
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.example_bytes import Mismatch
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.described import Form
from tfstream.tfrecord.discovery import paths
from tfstream.tfrecord.file import File
from tfstream.tfrecord.index import read_index
from tfstream.tfrecord.io import compression, scan
from tfstream.tfrecord.io.storage import NotFound, storage_of

_BLOCK_BYTES = 2 * framing.CACHE_BYTES

Choice = Callable[[Array], Array]
"""Which of these record numbers are wanted, as a mask."""


@dataclass(frozen=True)
class FileShare:
    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1
    records: tuple[int, int] | None = None  # a run that was chosen beforehand, in place of an equal part

    @property
    def whole(self) -> bool:
        return self.world_size == self.workers == 1

    def run(self, count: int) -> tuple[int, int]:
        """This share of `count` records."""
        if self.records is not None:
            return self.records
        start, stop = (count * rank // self.world_size for rank in (self.rank, self.rank + 1))
        size = stop - start
        return start + size * self.worker // self.workers, start + size * (self.worker + 1) // self.workers

    def turned(self, places: int) -> FileShare:
        """Another share, so that the odd records of many files do not all go to the same one."""
        rank, worker = (self.rank + places) % self.world_size, (self.worker + places) % self.workers
        return FileShare(rank, self.world_size, worker, self.workers)

    def turns(self, count: int) -> range:
        """This share of `count` records, when the shares take them in turn."""
        return range(self.worker * self.world_size + self.rank, count, self.world_size * self.workers)

    def has(self, numbers: Array, first: int = 0) -> Array:
        """A `Choice` of records in turn, from number `first` on."""
        turns = self.turns(0)
        mask: Array = (numbers % turns.step == turns.start) & (numbers >= first)
        return mask


class Indexed(File):
    """A `File` whose records come in any form, and that need not stay open."""

    def rest(self) -> None:
        """Gives up the descriptor, unless the file would have to be inflated again."""
        if self._compression is None:
            self.close()

    def awake(self) -> Indexed:
        """An open `Indexed` of one that rests."""
        return self if self._compression else _opened(self.__getstate__())

    def __reduce__(self) -> tuple[Any, ...]:
        return _resting, (self.__getstate__(),)

    def samples(self, numbers: list[int], form: Form) -> Iterator[Any]:
        return form.finish(self._decoded(numbers, form.decode), self.path, numbers)

    def run(self, start: int, stop: int, form: Form) -> Iterator[Any]:
        while start < stop:
            end = min(int(np.searchsorted(self._edges, self._edges[start] + _BLOCK_BYTES)), start + form.step, stop)
            yield from self.samples(list(range(start, end)), form)
            start = end


def _opened(state: dict[str, Any]) -> Indexed:
    file = Indexed.__new__(Indexed)
    file.__setstate__(state)
    return file


def _resting(state: dict[str, Any]) -> Indexed:
    file = _opened(state)
    file.rest()
    return file


class Files:
    """Files, and the indexes that were named for them. Those beside the files serve where none is named."""

    def __init__(self, files: list[str], indexes: paths.Paths | None) -> None:
        self.paths = files
        self.named: list[str | None] = [None] * len(files)
        self._counted: list[int] | None = None
        if indexes is None:
            return
        listed: Any = indexes if isinstance(indexes, list | tuple) else [indexes]
        if len(listed) != len(files):
            raise BadArgument(
                f"{len(listed)} indexes were given for {len(files)} files. List one for each, "
                "or pass None to use those beside the files"
            )
        for number, index in enumerate(listed):
            self.named[number] = name = None if index is None else paths.as_text(index)
            if name is not None and storage_of(name).size(name) is None:
                raise NotFound(f"{name}: no such index. Make it with `tfstream index`, or pass None")

    def count(self) -> None:
        """Makes the counts known for good. From then on, all ranks get equally many records."""
        self._counted = self.counts()

    def counts(self) -> list[int]:
        """The records in each file. A file with no index is read through, once."""
        if self._counted:
            return self._counted
        pairs = zip(self.paths, self.indexes(), strict=True)
        return [len(read_index(index)) - 1 if index else self._scan_count(path) for path, index in pairs]

    def countable(self) -> bool:
        """Whether `counts` needs to read no record."""
        return bool(self._counted) or all(self.indexes())

    @property
    def even(self) -> bool:
        return self._counted is not None

    def samples(self, form: Form, share: FileShare, order: Sequence[int] | None = None) -> Iterator[Any]:
        """One share's samples, with the files in `order`."""
        division = Division(self, not share.whole and self.countable())
        yield from division.samples(form, share, range(len(self.paths)) if order is None else order)

    def indexes(self) -> list[str | None]:
        return [index or paths.index_beside(path) for path, index in zip(self.paths, self.named, strict=True)]

    @functools.cached_property
    def _scan_counts(self) -> dict[str, int]:
        return {}

    def _scan_count(self, path: str) -> int:
        if path not in self._scan_counts:
            self._scan_counts[path] = sum(map(len, scan.checked_blocks(path)))
        return self._scan_counts[path]


class Division:
    """Files as one pass divides them: into a run of records for each share, or else into files and turns."""

    def __init__(self, files: Files, runs: bool) -> None:
        self.files = files
        self._runs = runs

    @functools.cached_property
    def counts(self) -> list[int]:
        return self.files.counts()

    @functools.cached_property
    def total(self) -> int:
        return sum(self.counts)

    def size(self, share: FileShare, order: Sequence[int]) -> int:
        """How many samples a share has."""
        if self._runs:
            start, stop = self._bounds(share)
            return stop - start
        return sum(len(part.turns(self.counts[number])) for number, part in _dealt(share, order))

    def samples(self, form: Form, share: FileShare, order: Sequence[int], skip: int = 0) -> Iterator[Any]:
        """One share's samples, with the files in `order`. The first `skip` are left out, and are not decoded."""
        if skip if share.whole else self._runs:
            return self._in_runs(form, share, order, skip)
        return self._in_turns(form, share, order, skip)

    def _bounds(self, share: FileShare) -> tuple[int, int]:
        return share.run(self.total - self.total % share.world_size if self.files.even else self.total)

    def _in_runs(self, form: Form, share: FileShare, order: Sequence[int], skip: int) -> Iterator[Any]:
        indexes = self.files.indexes()
        start, stop = self._bounds(share)
        start += skip
        for number in order:
            count = self.counts[number]
            if max(start, 0) < min(stop, count) or not count:  # an empty index is still checked against its file
                yield from _run(self.files.paths[number], indexes[number], form, max(start, 0), min(stop, count), count)
            start -= count
            stop -= count

    def _in_turns(self, form: Form, share: FileShare, order: Sequence[int], skip: int) -> Iterator[Any]:
        for number, part in _dealt(share, order):
            first = 0
            if skip:
                own = part.turns(self.counts[number])
                if skip >= len(own):
                    skip -= len(own)
                    continue
                first = own[skip]
                skip = 0
            choice = functools.partial(part.has, first=first)
            yield from _scanned(self.files.paths[number], self.files.named[number], form, choice)


def _dealt(share: FileShare, order: Sequence[int]) -> Iterator[tuple[int, FileShare]]:
    """The number of each file that a share reads, and its turn among the records of that file."""
    whole_files = len(order) - len(order) % share.workers
    for place, number in enumerate(order):
        if place >= whole_files:
            yield number, share.turned(place)
        elif place % share.workers == share.worker:
            yield number, FileShare(share.rank, share.world_size).turned(place)


def _run(path: str, index: str | None, form: Form, start: int, stop: int, count: int) -> Iterator[Any]:
    with storage_of(path).stream(path) as raw:
        seeks = index and 0 < start < stop and not compression.detect(raw.read(framing.HEAD.size))
    if seeks:
        with contextlib.closing(Indexed(path, {}, index)) as file:
            yield from file.run(start, stop, form)
    else:
        end = stop if 0 < stop < count else None
        yield from _scanned(path, index, form, lambda numbers: (start <= numbers) & (numbers < stop), end)


def _scanned(path: str, index: str | None, form: Form, choice: Choice, stop: int | None = None) -> Iterator[Any]:
    """The chosen records of a file, read from its start up to record `stop`. An index is compared with them."""
    sizes = None if index is None else np.diff(read_index(index))
    reached = 0
    for block in scan.blocks(path, _BLOCK_BYTES):
        reached = block.first + len(block.records)
        if sizes is not None and not np.array_equal(sizes[block.first : reached], block.records.sizes):
            list(block.apply(scan.checked))
            raise _stale(index, path, f"they differ before record {reached}")
        for start in range(0, len(block.records), form.step):
            part = block.slice(start, start + form.step)
            numbers = np.arange(part.first, part.first + len(part.records))
            chosen = np.flatnonzero(choice(numbers))
            for items in part.apply(functools.partial(_decode_some, form, chosen)):
                yield from form.finish(items, path, numbers[chosen[: len(items)]].tolist())
        if stop is not None and reached >= stop:
            return
    if sizes is not None and reached != len(sizes):
        raise _stale(index, path, f"it has {len(sizes)} lines for {reached} records")


def _decode_some(form: Form, chosen: Array, records: Records) -> list[Any]:
    wanted = chosen[chosen < len(records)].tolist()
    if len(wanted) == len(records):
        return form.decode(records)
    framing.check(records)  # a damaged length among the others would shift the numbers of ours
    try:
        return form.decode(records.take(wanted)) if wanted else []
    except (BadRecord, Mismatch) as error:
        error.index = wanted[error.index]
        raise


def _stale(index: str | None, path: str, reason: str) -> CorruptionError:
    return CorruptionError(f"the index {index} does not match {path}: {reason}. Run `tfstream index` on the file")
