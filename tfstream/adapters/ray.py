"""Streams as Ray datasets, and datasets into streams.

Ray may run any task again. Read tasks are in `ray_reading`. A write task is a producer whose id is a hash of its rows,
so the stream drops those that an earlier attempt has stored.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import ray.data
from ray.data.block import BlockAccessor

from tfstream import limits
from tfstream.adapters.arrow import ArrowColumn, from_table
from tfstream.adapters.ray_reading import LOCAL, Access, Datasource, extent_of, surveyed
from tfstream.adapters.windows import mask_sizes
from tfstream.client.arguments import absolute, field_names, seconds, skips_gaps
from tfstream.client.producer.producer import NamedProducer, declare_fields
from tfstream.client.reader.query import Query
from tfstream.client.selection.condition import Condition
from tfstream.client.sequences.window import EPISODES, Window, WindowArgument
from tfstream.client.sources.chosen_fields import ChosenFields
from tfstream.client.sources.opening import addresses_of
from tfstream.client.transport.ingest_channel import check_target
from tfstream.errors import BadArgument
from tfstream.schema import tree
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import check_name
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire.sockets import is_address

__all__ = ["read", "write"]

_THIS_HOST = ("ipc://", "tcp://127.0.0.1:", "tcp://localhost:", "tcp://[::1]:")


def read(
    sources: PathLike | Sequence[PathLike],
    stream: str,
    *,
    fields: str | Iterable[str] | None = None,
    where: str | None = None,
    annotations_at: int | Sequence[int | None] | None = None,
    window: WindowArgument = None,
    stride: int = 1,
    pad: bool = False,
    by: tuple[str, str] = EPISODES,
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
        where: a condition that selects the samples. It is judged here, once for all tasks and passes.
        annotations_at: how many annotations `where` sees, or a list with a number for each source. By default all.
        window: make each row a window or an episode. This, `stride`, `pad` and `by` are as for a `Reader`.
        on_gap: "raise" an `ExpiredError` at samples that are gone, or log them and "skip".
        timeout: the seconds that a daemon may take to answer.
        keys: the key file for a daemon that encrypts, at the same path on every node.
        options: passed on to `ray.data.read_datasource`, such as `override_num_blocks` and `concurrency`.
    """
    places = addresses_of(sources)
    keys = _for_tasks(keys) if keys else None
    access = Access(check_name(stream), keys, seconds(timeout), skips_gaps(on_gap))
    names = field_names(fields)
    query = Query(Condition.parse(where), Window.parse(window, pad, by, stride))
    counts = list(annotations_at) if isinstance(annotations_at, list | tuple) else [annotations_at] * len(places)
    if len(counts) != len(places):
        raise BadArgument(f"annotations_at lists {len(counts)} numbers for {len(places)} sources")
    merged = ChosenFields(None)
    with ExitStack() as stack:
        feeds = [stack.enter_context(closing(access.feed(_for_tasks(place), merged))) for place in places]
        extents = [extent_of(feed, access) for feed in feeds]
        schema = merged.schema if names is None else merged.schema.select(names)
        if query.window is not None:
            query.window.check(merged.schema, schema)
            mask_sizes(query.window, schema)  # refuses a field that has the mask's name
        if query.condition is not None:
            query.condition.check(merged.schema)
        if not query.is_plain or video_keys(schema.fields):
            extents = [surveyed(*each, query, schema, access) for each in zip(extents, feeds, counts, strict=True)]
    on_driver = any(os.fspath(place).startswith((LOCAL, *_THIS_HOST)) for place in places)
    source = Datasource(extents, schema, query.window, access, on_driver)
    dataset: ray.data.Dataset = ray.data.read_datasource(source, **options)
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
    sink = _Sink(place, Schema.of(schema), Access(stream, _for_tasks(keys) if keys else None, seconds(timeout)))
    concurrency = concurrency if is_address(place) else 1
    dataset.write_datasink(sink, concurrency=concurrency, ray_remote_args=dict(ray_remote_args or {}))
    return sink.written


def _for_tasks(place: PathLike) -> str:
    """A task runs in another working directory, and tfstream would take Ray's `local://` for an object store."""
    return absolute(os.fspath(place).removeprefix(LOCAL))


class _Sink(ray.data.Datasink[int]):
    def __init__(self, target: str, declared: Schema, access: Access) -> None:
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
