"""A fixed range of one stream, read as records of one schema while the stream goes on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import numpy as np

from tfstream.client import episodes
from tfstream.client.arguments import integer
from tfstream.client.reader.reader import waits_of
from tfstream.client.sources.source_set import SourceSet
from tfstream.errors import BadArgument, CorruptionError, Error, ExpiredError
from tfstream.schema.batch import Array
from tfstream.schema.rows import Rows
from tfstream.schema.schema import Schema
from tfstream.store.read.root_source import RootSource
from tfstream.store.state import Shard
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.codec.projection import Decoder, Encoder
from tfstream.tfrecord.discovery.paths import PathLike

Bound = int | datetime | None


class StreamRange:
    """The offsets from `start` up to `stop`. Those lost to damage are passed over; those deleted are an error."""

    def __init__(self, source: PathLike, stream: str, start: Bound, stop: Bound, keys: PathLike | None) -> None:
        self._feeds = SourceSet(source, stream, None, keys, *waits_of(None, follow=False))
        self.close, self.feed = self._feeds.close, self._feeds.all[0]
        if isinstance(view := self.feed.source, RootSource):
            # Each record is read once, and mapped pages would stay in the process until the export ends.
            self.feed.source = RootSource(view.folder.root, stream, mapped=False)
        state = self.feed.refresh()
        if state is None:
            raise self._feeds.missing()
        self.state = state
        start = self.feed.start_at(start) if isinstance(start, datetime) else start
        stop = self.feed.offset_at(stop) if isinstance(stop, datetime) else stop
        self.start = state.first if start is None else integer("start", start)
        self.stop = state.end if stop is None else min(integer("stop", stop), state.end)
        if self.start < state.first:
            message = f"{self.feed}: retention has deleted offsets {self.start} to {state.first}. Start there or later"
            raise ExpiredError(message, self.start, state.first)
        if self.start > self.stop:
            raise BadArgument(f"{self.feed}: start is {self.start}, which is past the end at {self.stop}")
        self.lost = 0

    def __len__(self) -> int:
        return self.stop - self.start

    def use(self, schema: Schema) -> None:
        """Sets the schema of the records that are given."""
        self._schema, self._decoder, self._encoder = schema, Decoder(schema), Encoder(schema)
        own = self.state.schema.fields
        self._keys = (
            None if own.keys() <= schema.fields.keys() else [key for key in schema.fields if key in own] or None
        )

    def shards(self) -> Iterator[tuple[Shard, int, int]]:
        """Each shard in the range, with the part of the range that it holds."""
        offset = self.start
        for shard in self.feed.source.shards(self.start):
            if offset == self.stop:
                break
            stop = min(shard.first + shard.count, self.stop)
            yield shard, offset, stop
            offset = stop
        if offset < self.stop:
            raise self._overtaken(offset)

    def is_whole_stream(self) -> bool:
        """Whether the range has every sample that the stream ever had."""
        return (self.start, self.stop) == (0, self.state.end) and not any(shard.lost for shard, _, _ in self.shards())

    def is_linkable(self, shard: Shard, start: int, stop: int) -> bool:
        """Whether the file at the shard's path, on this host, is exactly this part of the export."""
        whole = (start, stop) == (shard.first, shard.first + shard.count)
        return whole and shard.sealed and not shard.lost and self._is_as_stored(shard) and self._is_here(shard)

    def records(self, shard: Shard, start: int, stop: int) -> Iterator[tuple[Array, Records]]:
        """Checked records of a part of one shard, with their offsets."""
        as_stored, most = self._is_as_stored(shard), self._schema.affordable
        while start < stop:
            try:
                records = self.feed.source.read(start, stop, self._keys)
            except ExpiredError as error:
                self._check_kept(start)
                self.lost += min(error.stop, stop) - start
                start = error.stop
                continue
            offsets = np.arange(start, start + len(records))
            start += len(records)
            if as_stored:
                with self._damage(offsets):
                    framing.check(records)
                yield offsets, records
                continue
            for row in range(0, len(records), most):
                part = offsets[row : row + most]
                yield part, self._encoder.encode(self.rows(records.slice(row, row + most), part))

    def column(self, key: str, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        """Runs of one field's values, each with its first offset. The field need not be among those exported."""
        decoder = Decoder(self.state.schema.select(key))
        while start < stop:
            try:
                records = self.feed.source.read(start, stop, [key])
            except ExpiredError as error:
                self._check_kept(start)
                start = error.stop
                continue
            with self._damage(np.arange(start, start + len(records))):
                values = decoder.decode(records)[key]
            yield start, values
            start += len(records)

    def take(self, offsets: Array) -> Rows:
        try:
            return self.rows(self.feed.source.take(offsets, self._keys), offsets)
        except ExpiredError as error:
            raise self._overtaken(error.start) from None

    def rows(self, records: Records, offsets: Array) -> Rows:
        with self._damage(offsets):
            return self._decoder.rows(records)

    def steps(self, start: int | None = None, stop: int | None = None) -> Iterator[tuple[int, Array]]:
        offset, stop = self.start if start is None else start, self.stop if stop is None else stop
        for first, steps in episodes.scan(self.feed, offset, stop):
            if first > offset:
                self._check_kept(offset)
            offset = first + len(steps)
            yield first, steps
        if offset < stop:
            self._check_kept(offset)

    def _is_as_stored(self, shard: Shard) -> bool:
        stored = list(self.state.schema.fields)
        return shard.fields <= len(stored) and set(stored[: shard.fields]) == self._schema.fields.keys()

    def _is_here(self, shard: Shard) -> bool:
        """A daemon's paths are those of its own host, where this host may have another stream or nothing."""
        if isinstance(self.feed.source, RootSource):
            return True
        folder = Path(shard.path).parent
        with contextlib.suppress(Error, OSError), contextlib.closing(RootSource(folder.parent, folder.name)) as view:
            state = view.refresh() if folder.is_absolute() else None
            return state is not None and state.identity == self.state.identity
        return False

    def _check_kept(self, offset: int) -> None:
        state = self.feed.refresh()
        if state is None or offset < state.first:
            raise self._overtaken(offset)

    def _overtaken(self, offset: int) -> ExpiredError:
        message = f"{self.feed}: retention deleted offset {offset} during the export. Give a later start"
        return ExpiredError(message, offset, self.feed.state.first if self.feed.state else offset + 1)

    @contextlib.contextmanager
    def _damage(self, offsets: Array) -> Iterator[None]:
        try:
            yield
        except BadRecord as error:
            raise CorruptionError(
                f"{self.feed}: the sample at offset {offsets[error.index]} is damaged: {error}. Run `tfstream repair`"
            ) from None
