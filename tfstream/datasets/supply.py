"""Turns what users hand to `write` into records, a block at a time: columns, samples, or items and a function."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.attributes import StrictAttributes
from tfstream.errors import Error, SchemaError
from tfstream.schema import tree
from tfstream.schema.infer import infer
from tfstream.schema.packer import Packer, batch_length
from tfstream.schema.rows import Rows
from tfstream.schema.schema import Schema
from tfstream.tfrecord import writer_input
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.framing import Records

Transform = Callable[[Any], Mapping[str, Any]]
_Pack = Callable[[Iterable[tuple[int, Any]]], Iterator[bytes]]  # turns numbered items into rows

_TASK_ITEMS = 64  # at most, in one task of a worker
_SLAB_BYTES = 128 * limits.MIB  # at most, of one HDF5 column in memory

_worker_pack: _Pack  # set only in a worker process


class Shards(StrictAttributes, list[Any]):
    """A split whose shards you lay out yourself: each item is one shard, as columns or as an iterable."""


class SplitData:
    """The data of one split, or of one item of `Shards`. It is read once. `where` names it in errors."""

    def __init__(self, where: str, data: Any, transform: Transform | None) -> None:
        self._where = where
        self._transform = transform
        self._columns: Mapping[str, Any] | None = None  # if set, it is read in place of `_items`
        self._first: list[Any] = []  # the sample that `schema` has taken from `_items`
        with self._naming_errors():
            if transform is None or not isinstance(data, np.ndarray):  # a transform takes an array's rows as its items
                data = writer_input.columns_or_samples(data)
            self._items = iter(data)
            self.count = len(data) if isinstance(data, Sized) else None
            if isinstance(data, Mapping):
                leaves = [(path, column) for path, column in tree.leaves(data) if not tree.is_branch(column)]
                self.count = batch_length({tree.key_of(path): column for path, column in leaves})
                if transform is None:
                    self._columns = data
                else:
                    # `iloc` indexes a pandas Series by position, where `column[n]` would go by label.
                    by_row = [(path, getattr(column, "iloc", column)) for path, column in leaves]
                    self._items = (tree.build((path, c[n]) for path, c in by_row) for n in range(self.count))

    def schema(self, declared: Schema) -> Schema | None:
        """`declared`, completed from the columns or the first sample. None if there is no sample."""
        with self._naming_errors():
            if self._columns is not None:
                leaves = tree.leaves(self._columns, set(declared.paths.values()))
                return infer(tree.build((path, _typical(value)) for path, value in leaves), declared, batched=True)
            self._first = [_sample(self._transform, item) for item in itertools.islice(self._items, 1)]
            return infer(self._first[0], declared) if self._first else None

    def records(
        self, packer: Packer, workers: int, progress: Callable[[int], object]
    ) -> Generator[Records, None, None]:
        encoder = Encoder(packer.schema)
        with self._naming_errors():
            for rows in self._rows(packer, workers):
                encoder.reset()  # otherwise one negative number would widen its column in every later block
                progress(rows.count)
                yield encoder.encode(rows)

    def _rows(self, packer: Packer, workers: int) -> Iterator[Rows]:
        if self._columns is not None:
            flat = packer.schema.flatten(self._columns)
            sliced = {key: by_chunks(writer_input.sliceable(column)) for key, column in flat.items()}
            return writer_input.blocks(packer, sliced)
        first = list(_pack(packer, None, enumerate(self._first)))
        items = enumerate(self._items, len(first))
        pack = functools.partial(_pack, packer, self._transform)
        rest = _in_workers(pack, items, workers) if workers else pack(items)
        return _in_blocks(packer, itertools.chain(first, rest))

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except SchemaError as error:
            raise SchemaError(f"{self._where}: {error}") from None


class _BufferedColumn:
    """Reads a column in slabs of `rows`, and serves smaller slices from the current slab."""

    def __init__(self, column: Any, rows: int) -> None:
        self._column = column
        self._rows = rows
        self._start = 0
        self._slab = column[:0]

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, which: slice) -> Any:
        start, stop, _ = which.indices(len(self))
        parts = []
        while start < stop:
            if not self._start <= start < self._start + len(self._slab):
                self._start = start - start % self._rows
                self._slab = ()  # frees the old slab before the next is read
                self._slab = self._column[self._start : self._start + self._rows]
            parts.append(self._slab[start - self._start : stop - self._start].copy())
            start += len(parts[-1])
        return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _typical(column: Any) -> Any:
    """Enough of a column to infer its field. For strings and ragged rows on disk, that is the first block."""
    on_disk = not isinstance(column, np.ndarray) and getattr(column, "dtype", None) == np.dtype(object)
    return column[: writer_input.BLOCK_SAMPLES] if on_disk else writer_input.typical(column)


def by_chunks(column: Any) -> Any:
    """HDF5 inflates a whole chunk for any row of it, so a compressed dataset is read a row of chunks at a time."""
    if not (getattr(column, "compression", None) and isinstance(getattr(column, "chunks", None), tuple)):
        return column
    row = math.prod(column.shape[1:]) * column.dtype.itemsize + 1
    chunk = column.chunks[0]
    return _BufferedColumn(column, min(chunk * (writer_input.BLOCK_BYTES // (chunk * row) + 1), _SLAB_BYTES // row + 1))


def _in_blocks(packer: Packer, rows: Iterable[bytes]) -> Iterator[Rows]:
    held = []
    size = 0
    for row in rows:
        held.append(row)
        size += len(row)
        if size >= writer_input.BLOCK_BYTES or len(held) == writer_input.BLOCK_SAMPLES:
            yield packer.layout.collect(held)
            held = []
            size = 0
    if held:
        yield packer.layout.collect(held)


def _sample(transform: Transform | None, item: Any) -> Any:
    if transform is None:
        return item
    try:
        return transform(item)
    except Exception as error:
        if hasattr(error, "add_note"):
            error.add_note(f"while turning the item {item!r:.200} into a sample")
        raise


def _pack(packer: Packer, transform: Transform | None, items: Iterable[tuple[int, Any]]) -> Iterator[bytes]:
    for number, item in items:
        sample = _sample(transform, item)
        try:
            yield packer.row(sample)
        except SchemaError as error:
            named = f" (from {item!r:.200})" if transform else ""
            raise SchemaError(f"sample {number}{named}: {error}") from None


def _in_workers(pack: _Pack, items: Iterator[tuple[int, Any]], workers: int) -> Iterator[bytes]:
    """`pack(items)`, in the same order. The workers are forked, so a transform may be a lambda or use open files."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (pack,))
    waiting: collections.deque[Future[list[bytes]]] = collections.deque()
    step = 1
    try:
        while True:
            while len(waiting) < 2 * workers and (task := list(itertools.islice(items, step))):
                waiting.append(pool.submit(_work, task))
            if not waiting:
                return
            rows = waiting.popleft().result()
            step = min(writer_input.BLOCK_BYTES // (max(map(len, rows)) + 1) + 1, 2 * step, _TASK_ITEMS)
            yield from rows
    except BrokenProcessPool:
        raise Error("a worker process died: it crashed or ran out of memory. Try workers=0 to see why") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(pack: _Pack) -> None:
    global _worker_pack
    _worker_pack = pack
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    np.random.seed()  # otherwise all workers would inherit the parent's random state
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(task: list[tuple[int, Any]]) -> list[bytes]:
    return list(_worker_pack(task))
