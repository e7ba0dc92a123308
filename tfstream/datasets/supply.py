"""Turns what users hand to `write` into records, a block at a time: columns, samples, or items and a function."""

from __future__ import annotations

import collections
import itertools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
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

_TASK_ITEMS = 64
_SLAB_BYTES = 128 * limits.MIB

_job: tuple[Packer, Transform | None]  # of a worker process


class Shards(StrictAttributes, list[Any]):
    """A split whose shards you lay out yourself: each item is one shard, as columns or as an iterable."""


class Supply:
    """The data of one split or one shard. It is read once."""

    def __init__(self, where: str, data: Any, transform: Transform | None) -> None:
        if transform is None or not isinstance(data, np.ndarray):  # a transform takes an array's rows as its items
            try:
                data = writer_input.columns_or_samples(data)
            except SchemaError as error:
                raise SchemaError(f"{where}: {error}") from None
        self._where, self._transform = where, transform
        self._columns = data if isinstance(data, Mapping) else None
        self._items = iter(data)
        self._first: list[Any] = []  # the sample that gave the schema
        self.count = len(data) if isinstance(data, Sized) else None
        if self._columns is not None:
            try:
                leaves = [(path, column) for path, column in tree.leaves(data) if not tree.is_branch(column)]
                self.count = batch_length({tree.key_of(path): column for path, column in leaves})
            except SchemaError as error:
                raise SchemaError(f"{where}: {error}") from None
            if transform is not None:
                self._columns = None
                # By position: `column[n]` of a pandas Series is the row that is labelled n.
                by_row = [(path, getattr(column, "iloc", column)) for path, column in leaves]
                self._items = (tree.build((path, column[n]) for path, column in by_row) for n in range(self.count))

    def schema(self, declared: Schema) -> Schema | None:
        """`declared`, completed from the columns or the first sample. None if there is no sample."""
        try:
            if self._columns is not None:
                leaves = tree.leaves(self._columns, set(declared.paths.values()))
                return infer(tree.build((path, _telling(value)) for path, value in leaves), declared, batched=True)
            self._first = [_sample(self._transform, item) for item in itertools.islice(self._items, 1)]
            return infer(self._first[0], declared) if self._first else None
        except SchemaError as error:
            raise SchemaError(f"{self._where}: {error}") from None

    def records(self, packer: Packer, workers: int) -> Iterator[Records]:
        try:
            yield from encoded(packer.schema, self._rows(packer, workers))
        except SchemaError as error:
            raise SchemaError(f"{self._where}: {error}") from None

    def _rows(self, packer: Packer, workers: int) -> Iterator[Rows]:
        if self._columns is not None:
            flat = packer.schema.flatten(self._columns)
            sliced = {key: by_chunks(writer_input.sliceable(column)) for key, column in flat.items()}
            return writer_input.blocks(packer, sliced)
        first = list(_rows_of((packer, None), enumerate(self._first)))
        items = enumerate(self._items, len(first))
        job = packer, self._transform
        rest = _in_workers(job, items, workers) if workers else _rows_of(job, items)
        return _collected(packer, itertools.chain(first, rest))


class _Slabs:
    """A column that is read `rows` at a time, however small the slices that are asked of it in order."""

    def __init__(self, column: Any, rows: int) -> None:
        self._column, self._rows = column, rows
        self._start, self._slab = 0, column[:0]

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, which: slice) -> Any:
        start, stop, _ = which.indices(len(self))
        parts = []
        while start < stop:
            if not self._start <= start < self._start + len(self._slab):
                self._start, self._slab = start - start % self._rows, ()
                self._slab = self._column[self._start : self._start + self._rows]
            parts.append(self._slab[start - self._start : stop - self._start].copy())
            start += len(parts[-1])
        return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _telling(column: Any) -> Any:
    """Strings and ragged rows that are on disk are judged by the first of them."""
    on_disk = not isinstance(column, np.ndarray) and getattr(column, "dtype", None) == np.dtype(object)
    return column[: writer_input.BLOCK_SAMPLES] if on_disk else writer_input.typical(column)


def by_chunks(column: Any) -> Any:
    """HDF5 inflates a whole chunk for any row of it, so a compressed dataset is read a row of chunks at a time."""
    if not (getattr(column, "compression", None) and isinstance(getattr(column, "chunks", None), tuple)):
        return column
    row, chunk = math.prod(column.shape[1:]) * column.dtype.itemsize + 1, column.chunks[0]
    return _Slabs(column, min(chunk * (writer_input.BLOCK_BYTES // (chunk * row) + 1), _SLAB_BYTES // row + 1))


def encoded(schema: Schema, blocks: Iterable[Rows]) -> Iterator[Records]:
    encoder = Encoder(schema)
    for rows in blocks:
        encoder.reset()  # or one negative number would widen its column for good
        yield encoder.encode(rows)


def _collected(packer: Packer, rows: Iterable[bytes]) -> Iterator[Rows]:
    held, size = [], 0
    for row in rows:
        held.append(row)
        size += len(row)
        if size >= writer_input.BLOCK_BYTES or len(held) == writer_input.BLOCK_SAMPLES:
            yield packer.layout.collect(held)
            held, size = [], 0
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


def _rows_of(job: tuple[Packer, Transform | None], items: Iterable[tuple[int, Any]]) -> Iterator[bytes]:
    packer, transform = job
    for number, item in items:
        sample = _sample(transform, item)
        try:
            yield packer.row(sample)
        except SchemaError as error:
            named = f" (from {item!r:.200})" if transform else ""
            raise SchemaError(f"sample {number}{named}: {error}") from None


def _in_workers(
    job: tuple[Packer, Transform | None], items: Iterator[tuple[int, Any]], workers: int
) -> Iterator[bytes]:
    """`_rows_of`, in the same order. The workers are forked, so the function may be a lambda or use open files."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (job,))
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


def _start_worker(job: tuple[Packer, Transform | None]) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    np.random.seed()  # or every worker would draw the numbers that its parent draws next
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(task: list[tuple[int, Any]]) -> list[bytes]:
    return list(_rows_of(_job, task))
