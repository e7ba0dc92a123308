"""Streams as Ray datasets, and datasets into streams.

Ray may run any task again. A read task names a fixed range of one stream identity, and gives the same rows in the same
tables on every attempt. A write task is a producer whose id is a hash of its rows, so the stream drops those that an
earlier attempt has stored.
"""

from __future__ import annotations

import functools
import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray.data
from ray.data.block import BlockAccessor, BlockMetadata

from tfstream import limits
from tfstream.adapters.arrow import ArrowColumn, empty_table, from_table, to_table
from tfstream.client.arguments import absolute, field_names, seconds, skips_gaps
from tfstream.client.producer.producer import NamedProducer, declare_fields
from tfstream.client.sources.chosen_fields import ChosenFields
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.opening import addresses_of, open_source
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.transport.ingest_channel import check_target
from tfstream.client.waiting import log
from tfstream.errors import CorruptionError, ExpiredError, StorageError
from tfstream.schema import tree
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import check_name
from tfstream.store.source import Source
from tfstream.tfrecord.codec.decoder import DecodeBudget, Decoder
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire.sockets import is_address

__all__ = ["read", "write"]

_LOCAL = "local://"  # Ray's own mark for a folder that only the driver's node has
_THIS_HOST = ("ipc://", "tcp://127.0.0.1:", "tcp://localhost:", "tcp://[::1]:")
_TABLE_BYTES = 2 * limits.MIB


def read(
    sources: PathLike | Sequence[PathLike],
    stream: str,
    *,
    fields: str | Iterable[str] | None = None,
    on_gap: str = "raise",
    timeout: float | None = 60.0,
    keys: PathLike | None = None,
    **options: Any,
) -> ray.data.Dataset:
    """The samples that a stream has now, with one column for each field's key.

    Args:
        sources: a daemon's reader address, a root or an archive's URL, or a list of those. Each must have the stream.
        stream: the stream's name.
        fields: the keys of the only fields, or groups of fields, to read. `select_columns` does as well.
        on_gap: "raise" an `ExpiredError` at samples that are gone, or log them and "skip".
        timeout: the seconds that a daemon may take to answer.
        keys: the key file for a daemon that encrypts, at the same path on every node.
        options: passed on to `ray.data.read_datasource`, such as `override_num_blocks` and `concurrency`.
    """
    places = addresses_of(sources)
    keys = _for_tasks(keys) if keys else None
    access = _Access(check_name(stream), keys, seconds(timeout), skips_gaps(on_gap))
    names = field_names(fields)
    merged = ChosenFields(None)
    extents = [_extent_at(_for_tasks(place), access, merged) for place in places]
    schema = merged.schema if names is None else merged.schema.select(names)
    on_driver = any(os.fspath(place).startswith((_LOCAL, *_THIS_HOST)) for place in places)
    dataset: ray.data.Dataset = ray.data.read_datasource(_Source(extents, schema, access, on_driver), **options)
    return dataset


def write(
    dataset: ray.data.Dataset,
    target: PathLike,
    stream: str,
    *,
    schema: Mapping[str, Any] | None = None,
    timeout: float | None = 60.0,
    keys: PathLike | None = None,
    concurrency: int | None = None,
    ray_remote_args: Mapping[str, Any] | None = None,
) -> int:
    """Appends a dataset's rows to a stream, and returns their number once all are on disk.

    Args:
        dataset: its columns become fields.
        target: a daemon's ingest address, or a root on the driver's node.
        stream: the stream's name. It is created on first use.
        schema: a nested dict of `Field`, for all fields or some.
        timeout: the seconds after which a task's wait for the target raises `Timeout`.
        keys: the key file for a daemon that encrypts, at the same path on every node.
        concurrency: the most tasks to run at once. A root takes only one.
        ray_remote_args: Ray's options for each task.
    """
    place = _for_tasks(target)
    check_target(place, stream)
    sink = _Sink(place, Schema.of(schema), _Access(stream, _for_tasks(keys) if keys else None, seconds(timeout)))
    concurrency = concurrency if is_address(place) else 1
    dataset.write_datasink(sink, concurrency=concurrency, ray_remote_args=dict(ray_remote_args or {}))
    return sink.written


def _for_tasks(place: PathLike) -> str:
    """A task runs in another working directory, and tfstream would take Ray's `local://` for an object store."""
    return absolute(os.fspath(place).removeprefix(_LOCAL))


@dataclass(frozen=True)
class _Access:
    """What a task needs, besides an address, to open the stream."""

    stream: str
    keys: PathLike | None
    timeout: float | None
    skips_gaps: bool = False

    def open(self, address: str) -> Source:
        return open_source(address, self.stream, keys=self.keys, timeout=self.timeout, patience=self.timeout)


@dataclass(frozen=True)
class _Extent:
    """What one source had when `read` was called."""

    address: str
    identity: bytes
    first: int
    end: int
    sample_bytes: float
    complete: bool  # it has no known gap


def _extent_at(address: str, access: _Access, merged: ChosenFields) -> _Extent:
    """Also adds the source's fields to `merged`."""
    with closing(Feed(lambda _: access.open(address), address, access.stream, 0, merged)) as feed:
        if (state := feed.refresh()) is None:
            raise SourceSet(address, access.stream, None, access.keys).missing()
        shards = feed.source.shards(state.first)
    size = sum(shard.size for shard in shards) / max(1, sum(shard.count - shard.lost for shard in shards))
    # The stream may have grown since `state`, and an archive may lack a shard in its middle.
    present = sum(max(0, min(shard.count, state.end - shard.first)) - shard.lost for shard in shards)
    return _Extent(address, state.identity, state.first, state.end, size, present == state.end - state.first)


class _Source(ray.data.Datasource):
    def __init__(self, extents: list[_Extent], schema: Schema, access: _Access, on_driver: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._extents = extents
        self._schema = schema
        self._access = access
        self._on_driver = on_driver
        self._projection_map: dict[str, str] | None = None

    def get_name(self) -> str:
        return "Tfstream"

    @property
    def supports_distributed_reads(self) -> bool:
        return not self._on_driver

    def supports_projection_pushdown(self) -> bool:
        return True

    def estimate_inmemory_data_size(self) -> int:
        return sum(int((extent.end - extent.first) * self._row_bytes(extent)) for extent in self._extents)

    def _names(self) -> list[str]:
        return list(self._schema.fields if self._projection_map is None else self._projection_map)

    def _row_bytes(self, extent: _Extent) -> float:
        """A row's size in memory, as far as it is known. Compression and defaults make it far larger than on disk."""
        return max(extent.sample_bytes, self._schema.select(self._names()).sample_bytes)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ray.data.ReadTask]:
        names = self._names()
        # Rows with no column still have to be counted, so one field is always read.
        schema = self._schema.select(names or list(self._schema.fields)[:1])
        empty = empty_table(schema).select(names)
        size = self.estimate_inmemory_data_size()
        tasks = []
        for extent in self._extents:
            count = extent.end - extent.first
            row_bytes = self._row_bytes(extent)
            parts = min(count, math.ceil(parallelism * count * row_bytes / max(1, size)) or 1)
            step = math.ceil(_TABLE_BYTES / max(1, row_bytes))
            for part in range(parts):
                start, stop = extent.first + count * part // parts, extent.first + count * (part + 1) // parts
                rows = stop - start if extent.complete and not self._access.skips_gaps else None
                metadata = BlockMetadata(
                    num_rows=rows, size_bytes=int((stop - start) * row_bytes), input_files=None, exec_stats=None
                )
                tables = functools.partial(_tables, extent, range(start, stop, step), schema, names, self._access)
                functools.update_wrapper(tables, _tables)  # Ray asks a task of over 1 MiB for its function's name
                tasks.append(ray.data.ReadTask(tables, metadata, empty.schema, per_task_row_limit))
        nothing = BlockMetadata(num_rows=0, size_bytes=0, input_files=None, exec_stats=None)
        return tasks or [ray.data.ReadTask(lambda: [empty], nothing, empty.schema)]


def _tables(extent: _Extent, cuts: range, schema: Schema, names: list[str], access: _Access) -> Iterator[Any]:
    """The body of a read task: the offsets from `cuts.start` up to `cuts.stop`, `cuts.step` at most in a table."""
    where = f"stream {access.stream} at {extent.address}"
    with closing(access.open(extent.address)) as source:
        state = source.refresh()
        if state is None or state.identity != extent.identity or state.end < cuts.stop:
            raise StorageError(
                f"{where} is not the one that the driver saw. Was it replaced? If only the driver's node has this "
                f"folder, put {_LOCAL} before it"
            )
        keys = [key for key in schema.fields if key in state.schema.fields]
        wanted = keys if 0 < len(keys) < len(state.schema) else None
        decoder = Decoder(schema)
        budget = DecodeBudget(schema)
        for first, records in _pieces(source, cuts, wanted, access.skips_gaps):
            # Values that inflate need smaller tables. The budget depends only on the samples, so attempts agree.
            row = 0
            while len(part := records.slice(row, row + budget.count)):
                try:
                    columns = decoder.decode(part)
                except BadRecord as error:
                    damaged = f"the sample at offset {first + row + error.index} is damaged"
                    raise CorruptionError(f"{where}: {damaged}: {error}. Run `tfstream verify`") from None
                budget.measure(columns)
                row += len(part)
                yield to_table(schema, columns).select(names)


def _pieces(source: Source, cuts: range, keys: list[str] | None, skip: bool) -> Iterator[tuple[int, Records]]:
    """The records, cut only at `cuts` and at gaps, each piece with its first offset.

    When Ray retries a task, it skips as many tables as the first attempt gave. So every attempt must cut in the same
    places, although the size of a source's replies depends on its load.
    """
    first = start = cuts.start
    held: list[Records] = []
    while start < cuts.stop:
        try:
            records = source.read(start, cuts.stop, keys)
        except ExpiredError as error:
            if not skip:
                raise
            log.warning("tfstream: skipped: %s", error)
            if held:
                yield first, Records.join(held)
            first = start = error.stop
            held = []
            continue
        while len(records):
            end = min(start + cuts.step - (start - cuts.start) % cuts.step, cuts.stop)
            held.append(records.slice(0, end - start))
            start += len(held[-1])
            records = records.slice(len(held[-1]), len(records))
            if start == end:
                yield first, Records.join(held)
                first = start
                held = []


class _Sink(ray.data.Datasink[int]):
    def __init__(self, target: str, declared: Schema, access: _Access) -> None:
        self._target = target
        self._declared = declared
        self._access = access
        self._job = os.urandom(16)
        self.written = 0

    def get_name(self) -> str:
        return "Tfstream"

    @property
    def supports_distributed_writes(self) -> bool:
        return is_address(self._target) and not self._target.startswith(_THIS_HOST)

    @property
    def min_bytes_per_write(self) -> int:
        """Also keeps Ray from fusing the write with the stage before it, which a retry would then compute anew."""
        return (16 if is_address(self._target) else 128) * limits.MIB  # at a root, each task seals a shard

    def write(self, blocks: Iterable[Any], ctx: Any) -> int:
        tables = (BlockAccessor.for_block(block).to_arrow() for block in blocks)
        batches = [list(from_table(table)) for table in tables if table.num_rows and table.num_columns]
        if not batches:
            return 0
        name = _digest(self._job + ctx.task_idx.to_bytes(8, "little"), batches)
        options: dict[str, Any] = {"schema": self._declared, "timeout": self._access.timeout, "keys": self._access.keys}
        count = 0
        producer = NamedProducer(name, self._target, self._access.stream, **options)
        with producer:
            typed = [(column.path, column.field) for column in batches[0] if column.field is not None]
            known = declare_fields(
                producer, lambda has: Schema(item for item in typed if tree.key_of(item[0]) not in has.fields)
            )
            stored = producer.resume()
            for columns in batches:
                rows = slice(max(0, stored - count), len(columns[0].values))
                if rows.start < rows.stop:
                    leaves = [(known.paths.get(tree.key_of(c.path), c.path), c.values[rows]) for c in columns]
                    producer.send_batch(tree.build(leaves))
                count += rows.stop
        return count

    def on_write_complete(self, write_result: Any) -> None:
        self.written = sum(write_result.write_returns)


def _digest(task: bytes, batches: list[list[ArrowColumn]]) -> bytes:
    """A task's producer id. An attempt with other rows gets another id, so none of them is dropped as stored."""
    digest = hashlib.sha256(task)
    for column in (column for columns in batches for column in columns):
        for value in column.values if column.values.dtype == object else [column.values]:
            if isinstance(value, np.ndarray) and value.dtype != object:
                digest.update(repr(value.shape).encode())
                digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            else:
                data = value.tolist() if isinstance(value, np.ndarray) else value
                data = data if isinstance(data, bytes) else repr(data).encode()
                digest.update(b"%d:%b" % (len(data), data))
    return digest.digest()[:16]
