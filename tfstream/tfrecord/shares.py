"""Splits the records of some files among ranks and their workers, so that each record goes to exactly one.

Where every file's count is known, a share is one run of consecutive records, and only its bytes are read.
Otherwise workers take whole files as far as these go round, and ranks take the records of a file in turn.
Either way, the records of a rank do not depend on how many workers it has.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.errors import BadArgument, CorruptionError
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


@dataclass(frozen=True)
class FileShare:
    """The records that one worker of one rank reads."""

    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1
    records: tuple[int, int] | None = None  # a run that was chosen beforehand, in place of an equal part

    @property
    def whole(self) -> bool:
        return self.world_size == self.workers == 1

    def run(self, count: int) -> tuple[int, int]:
        """The start and the stop of this share, when each share is one run of `count` records."""
        if self.records is not None:
            return self.records
        start, stop = (count * rank // self.world_size for rank in (self.rank, self.rank + 1))
        size = stop - start
        return start + size * self.worker // self.workers, start + size * (self.worker + 1) // self.workers

    def rotated(self, places: int) -> FileShare:
        """The share `places` further on, so that the leftover records of many files do not all go to one worker."""
        rank = (self.rank + places) % self.world_size
        return FileShare(rank, self.world_size, (self.worker + places) % self.workers, self.workers)

    def turns(self, count: int = sys.maxsize) -> range:
        """The numbers of this share's records, when the shares take `count` records in turn."""
        return range(self.worker * self.world_size + self.rank, count, self.world_size * self.workers)


class Indexed(File):
    """A `File` that returns records in any `Form`, and can be closed between uses to save descriptors."""

    def rest(self) -> None:
        """Closes the file, unless it is compressed and would have to be inflated again."""
        if self._compression is None:
            self.close()

    def awake(self) -> Indexed:
        """An open copy of this file, after `rest`."""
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
    """Files, and the indexes that were named for them. Where none is named, the one beside the file is used."""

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
        """Fixes the counts, for `drop_last`: from then on, all ranks get equally many records."""
        self._counted = self.counts()

    def counts(self) -> list[int]:
        """The records in each file. A file with no index is read through, once."""
        if self._counted:
            return self._counted
        pairs = list(zip(self.paths, self.indexes(), strict=True))
        for path, index in pairs:
            if not index and path not in self._scan_counts:
                self._scan_counts[path] = sum(map(len, scan.checked_blocks(path)))
        return [len(read_index(index)) - 1 if index else self._scan_counts[path] for path, index in pairs]

    def countable(self) -> bool:
        """Whether `counts` needs to read no record."""
        return bool(self._counted) or all(self.indexes())

    @property
    def even(self) -> bool:
        """Whether the last few records are dropped so that all ranks get equally many."""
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


class Division:
    """How one epoch divides some files. With `runs`, a share is one run of records. Otherwise shares take turns."""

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
        in_runs = skip > 0 if share.whole else self._runs  # a lone reader needs the counts only to skip
        return (self._in_runs if in_runs else self._in_turns)(form, share, order, skip)

    def _bounds(self, share: FileShare) -> tuple[int, int]:
        return share.run(self.total - self.total % share.world_size if self.files.even else self.total)

    def _in_runs(self, form: Form, share: FileShare, order: Sequence[int], skip: int) -> Iterator[Any]:
        indexes = self.files.indexes()
        start, stop = self._bounds(share)
        start += skip
        for number in order:
            count = self.counts[number]
            wanted = range(max(start, 0), min(stop, count))
            if wanted or not count:  # an empty index is still checked against its file
                yield from _read_run(self.files.paths[number], indexes[number], form, wanted)
            start -= count
            stop -= count

    def _in_turns(self, form: Form, share: FileShare, order: Sequence[int], skip: int) -> Iterator[Any]:
        for number, part in _dealt(share, order):
            if skip and skip >= (size := len(part.turns(self.counts[number]))):
                skip -= size
            else:
                yield from _scan(self.files.paths[number], self.files.named[number], form, part.turns()[skip:])
                skip = 0


def _dealt(share: FileShare, order: Sequence[int]) -> Iterator[tuple[int, FileShare]]:
    """The number of each file that a share reads, and its turn among the records of that file."""
    whole_files = len(order) - len(order) % share.workers
    for place, number in enumerate(order):
        if place >= whole_files:
            yield number, share.rotated(place)
        elif place % share.workers == share.worker:
            yield number, FileShare(share.rank, share.world_size).rotated(place)


def _read_run(path: str, index: str | None, form: Form, wanted: range) -> Iterator[Any]:
    """Seeks to the run where an index allows that, and otherwise reads the file from its start."""
    with storage_of(path).stream(path) as raw:
        seeks = index and wanted and wanted.start > 0 and not compression.detect(raw.read(framing.HEAD.size))
    if seeks:
        with contextlib.closing(Indexed(path, {}, index)) as file:
            yield from file.run(wanted.start, wanted.stop, form)
    else:
        yield from _scan(path, index, form, wanted)


def _scan(path: str, index: str | None, form: Form, wanted: range) -> Iterator[Any]:
    """Reads a file from its start, decodes only the wanted records, and checks the index against what it reads."""
    sizes = None if index is None else np.diff(read_index(index))
    reached = 0
    for block in scan.blocks(path, _BLOCK_BYTES):
        reached = block.first + len(block.records)
        if sizes is not None and not np.array_equal(sizes[block.first : reached], block.records.sizes):
            list(block.apply(scan.checked))  # if the file is damaged, report that and not the index
            raise _stale(index, path, f"they differ before record {reached}")
        for start in range(0, len(block.records), form.step):
            part = block.slice(start, start + form.step)
            numbers = _below(wanted, part.first + len(part.records))[len(_below(wanted, part.first)) :]
            for items in part.apply(functools.partial(_decode_some, form, numbers, part.first)):
                yield from form.finish(items, path, numbers[: len(items)])
        # The reader of an index's last record goes on, to check that the file ends there too.
        if reached >= wanted.stop and (sizes is None or wanted.stop < len(sizes)):
            return
    if sizes is not None and reached != len(sizes):
        raise _stale(index, path, f"it has {len(sizes)} lines for {reached} records")


def _below(numbers: range, stop: int) -> range:
    return range(numbers.start, min(numbers.stop, stop), numbers.step)


def _decode_some(form: Form, numbers: range, first: int, records: Records) -> list[Any]:
    """Decodes the records with these numbers, out of `records`, which begin with number `first`."""
    numbers = _below(numbers, first + len(records))
    if len(numbers) == len(records):
        return form.decode(records)
    framing.check(records)  # a damaged length in another share's record would shift the numbers
    try:
        return form.decode(records.take([number - first for number in numbers])) if numbers else []
    except (BadRecord, Mismatch) as error:
        error.index = numbers[error.index] - first
        raise


def _stale(index: str | None, path: str, reason: str) -> CorruptionError:
    return CorruptionError(f"the index {index} does not match {path}: {reason}. Run `tfstream index` on the file")
