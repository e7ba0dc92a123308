"""The Datasource behind `ray.read`, and the bodies of its tasks.

Ray may run any task again. A task names a fixed range of one stream identity, and gives the same rows in the same
tables on every attempt.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray.data
from ray.data.block import BlockMetadata

from tfstream import limits
from tfstream.adapters.arrow import empty_table, to_table
from tfstream.adapters.ray_draws import Draws
from tfstream.adapters.windows import step_axis
from tfstream.client.annotations import Annotations
from tfstream.client.arguments import integer
from tfstream.client.reader.query import Query
from tfstream.client.sequences.fetching import window_batch
from tfstream.client.sequences.orphans import Orphans
from tfstream.client.sequences.window import Window
from tfstream.client.sources.chosen_fields import ChosenFields
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.opening import open_source
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import log
from tfstream.errors import BadArgument, CorruptionError, ExpiredError, StorageError
from tfstream.schema.batch import Array
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.field import is_text
from tfstream.schema.schema import Schema
from tfstream.store.source import Source
from tfstream.store.state import StreamState
from tfstream.tfrecord.codec.decoder import DecodeBudget, Decoder
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.discovery.paths import PathLike

LOCAL = "local://"  # Ray's own mark for a folder that only the driver's node has
_TABLE_BYTES = 2 * limits.MIB


@dataclass(frozen=True)
class Access:
    """What a task needs, besides an address, to open the stream."""

    stream: str
    keys: PathLike | None
    timeout: float | None
    skips_gaps: bool = False

    def open(self, address: str, stream: str | None = None) -> Source:
        return open_source(address, stream or self.stream, keys=self.keys, timeout=self.timeout, patience=self.timeout)

    def feed(self, address: str, fields: ChosenFields) -> Feed:
        return Feed(functools.partial(self.open, address), address, self.stream, 0, fields)


@dataclass(frozen=True)
class _Extent:
    """What one source had when `read` was called."""

    address: str
    identity: bytes
    first: int
    end: int
    sample_bytes: float
    complete: bool  # it has no known gap
    draws: Draws | None = None  # with a condition, a window or video
    fields: Schema | None = None  # with `draws`: those of all sources

    @property
    def rows(self) -> int:
        return self.end - self.first if self.draws is None else self.draws.count

    def check(self, state: StreamState | None, stop: int, stream: str) -> StreamState:
        """In a task: raises unless this is the state of the same stream, and it reaches `stop`."""
        if state is None or state.identity != self.identity or state.end < stop:
            raise StorageError(
                f"stream {stream} at {self.address} is not the one that the driver saw. Was it replaced? If only the "
                f"driver's node has this folder, put {LOCAL} before it"
            )
        return state


def extent_of(feed: Feed, access: Access) -> _Extent:
    if (state := feed.refresh()) is None:
        raise SourceSet(feed.address, access.stream, None, access.keys).missing()
    shards = feed.source.shards(state.first)
    size = sum(shard.size for shard in shards) / max(1, sum(shard.count - shard.lost for shard in shards))
    # The stream may have grown since `state`, and an archive may lack a shard in its middle.
    present = sum(max(0, min(shard.count, state.end - shard.first)) - shard.lost for shard in shards)
    return _Extent(feed.address, state.identity, state.first, state.end, size, present == state.end - state.first)


def surveyed(extent: _Extent, feed: Feed, annotations_at: Any, query: Query, schema: Schema, access: Access) -> _Extent:
    present = Annotations(feed).count() if query.uses_annotations else 0
    seen = present if annotations_at is None else integer("annotations_at", annotations_at)
    if query.uses_annotations and seen > present:
        raise BadArgument(f"annotations_at is {seen}, but {feed} has only {present} annotations")
    draws = Draws(extent.first, extent.end, extent.first, query.window, access.skips_gaps)
    draws.survey(feed, query.condition, seen, _orphans(extent, feed, schema, access) if query.window is None else None)
    return replace(extent, draws=draws, fields=feed.schema)


def _orphans(extent: _Extent, feed: Feed, schema: Schema, access: Access) -> Array | None:
    """The samples with a frame whose chain retention or damage has broken. None if no video is read."""
    assert feed.state is not None
    keys = video_keys(schema.fields)
    if not (stored := [key for key in keys if key in feed.state.schema.fields]):
        return np.empty(0, np.int64) if keys else None
    with closing(access.feed(extent.address, ChosenFields(stored))) as video:
        video.refresh()
        edges = [extent.first, *(stop for _, stop in video.source.gaps(extent.first, extent.end))]
        return Orphans(video, edges).between(extent.first, extent.end)


class Datasource(ray.data.Datasource):
    def __init__(
        self, extents: list[_Extent], schema: Schema, window: Window | None, access: Access, on_driver: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._extents = extents
        self._schema = schema
        self._window = window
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
        return sum(int(extent.rows * self._row_bytes(extent)) for extent in self._extents)

    def _projected(self) -> Schema:
        """The fields to read. Rows with no such column still have to be counted, so one field is always read."""
        if self._projection_map is None:
            return self._schema
        keys = [key for key in self._projection_map if key in self._schema.fields]
        return self._schema.select(keys or list(self._schema.fields)[:1])

    def _row_bytes(self, extent: _Extent) -> float:
        """A row's size in memory, as far as it is known. Compression and defaults make it far larger than on disk."""
        schema = self._projected()
        if extent.draws is None or self._window is None:
            return max(extent.sample_bytes, schema.sample_bytes)
        episode = extent.draws.steps / max(1, extent.draws.count)
        size = unsized_steps = 0.0  # a field of no fixed size counts as a whole record
        for key, field in schema.fields.items():
            (steps,) = step_axis(self._window, key) or (1,)
            size += (steps or episode) * math.prod(n or 0 for n in field.shape) * field.dtype.itemsize
            if None in field.shape or is_text(field):
                unsized_steps = max(unsized_steps, steps or episode)
        return size + unsized_steps * extent.sample_bytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ray.data.ReadTask]:
        schema = self._projected()
        empty = empty_table(schema, self._window)
        names = empty.column_names if self._projection_map is None else list(self._projection_map)
        empty = empty.select(names)
        size = self.estimate_inmemory_data_size()
        tasks = []
        for extent in self._extents:
            row_bytes = self._row_bytes(extent)
            parts = min(extent.rows, math.ceil(parallelism * extent.rows * row_bytes / max(1, size)) or 1)
            for body, rows in _divided(extent, parts, math.ceil(_TABLE_BYTES / max(1, row_bytes))):
                exact = extent.complete and not self._access.skips_gaps and self._window is None
                metadata = BlockMetadata(
                    num_rows=rows if exact else None,
                    size_bytes=int(rows * row_bytes),
                    input_files=None,
                    exec_stats=None,
                )
                tables = functools.partial(body, schema, names, self._access)
                functools.update_wrapper(tables, _tables)  # Ray asks a task of over 1 MiB for its function's name
                tasks.append(ray.data.ReadTask(tables, metadata, empty.schema, per_task_row_limit))
        nothing = BlockMetadata(num_rows=0, size_bytes=0, input_files=None, exec_stats=None)
        return tasks or [ray.data.ReadTask(lambda: [empty], nothing, empty.schema)]


def _divided(extent: _Extent, parts: int, step: int) -> Iterator[tuple[Callable[..., Iterator[Any]], int]]:
    """The bodies of an extent's tasks, each with its number of rows. A table has at most `step` rows."""
    if extent.draws is not None:
        for draws in extent.draws.parts(parts) if parts else ():
            yield functools.partial(_drawn_tables, replace(extent, draws=draws), step), draws.count
        return
    for part in range(parts):
        start, stop = (extent.first + extent.rows * n // parts for n in (part, part + 1))
        yield functools.partial(_tables, extent, range(start, stop, step)), stop - start


def _tables(extent: _Extent, cuts: range, schema: Schema, names: list[str], access: Access) -> Iterator[Any]:
    """The body of a read task: the offsets from `cuts.start` up to `cuts.stop`, `cuts.step` at most in a table."""
    where = f"stream {access.stream} at {extent.address}"
    with closing(access.open(extent.address)) as source:
        state = extent.check(source.refresh(), cuts.stop, access.stream)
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


def _drawn_tables(extent: _Extent, rows: int, schema: Schema, names: list[str], access: Access) -> Iterator[Any]:
    """The body of a read task with a condition, a window or video: the extent's draws, `rows` at most in a table."""
    draws = extent.draws
    assert draws is not None and extent.fields is not None
    waits = access.timeout, access.timeout
    with closing(SourceSet(extent.address, access.stream, schema.fields, access.keys, *waits, mapped=False)) as sources:
        # Fields that only other sources have are decoded here too, as their defaults.
        sources.chosen.include(sources.asked, StreamState(b"", extent.fields, 0, 0, False))
        extent.check(sources.asked.refresh(), draws.stop, access.stream)
        window = draws.window
        for offsets, columns in draws.fetch(sources, rows):
            mask = window_batch(schema, window, columns, offsets).mask if window and window.pad else None
            yield to_table(schema, columns, window, mask).select(names)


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
