"""A fixed range of one stream, read as records of one schema. The stream may be written and trimmed meanwhile."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.client.annotations import Annotations
from tfstream.client.arguments import integer
from tfstream.client.episodes import Episode, scan
from tfstream.client.reader.reader import waits_of
from tfstream.client.selection.annotation_table import AnnotationTable
from tfstream.client.selection.bitmap import Bitmap
from tfstream.client.selection.condition import Condition
from tfstream.client.selection.listing import episodes_in
from tfstream.client.selection.selector import Selector
from tfstream.client.sources.chains import FramesGone
from tfstream.client.sources.source_set import SourceSet
from tfstream.datasets.episode_keys import EPISODE, EpisodeKeys, is_among
from tfstream.datasets.frames import put_images
from tfstream.errors import BadArgument, CorruptionError, Error, ExpiredError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.rows import RowLayout, Rows
from tfstream.schema.schema import Schema
from tfstream.store.format.annotation import Value
from tfstream.store.read.root_source import RootSource
from tfstream.store.state import Shard, has_steps
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.decoder import DecodeBudget, Decoder
from tfstream.tfrecord.codec.encoder import Encoder
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.discovery.paths import PathLike

Bound = int | datetime | None

_TAKE_BYTES = limits.MIB
_BLOCK_BYTES = 4 * limits.MIB


class _Reading:
    """How `blocks` decodes one choice of fields. `count` is how many samples to take next."""

    def __init__(self, schema: Schema, packed: Collection[str]) -> None:
        self.video = tuple(key for key in video_keys(schema.fields) if key not in packed)
        self.decoder = Decoder(schema, packed=[*packed, *self.video])
        self._budget = DecodeBudget(schema.select(key for key in schema.fields if key not in packed))
        self.count = 1

    def measure(self, records: Records, columns: Columns) -> None:
        self._budget.measure(columns)
        fitting = _BLOCK_BYTES // (int(records.sizes.max()) + 1) + 1
        self.count = min(fitting, self._budget.count, max(self.count, 4 * len(records)))


class StreamRange:
    """The offsets from `start` up to `stop`. Call `select` and `set_schema` before reading records.

    Offsets that were lost to damage are skipped. Offsets that retention has deleted are an `ExpiredError`.
    Video frames become images. `records` skips a sample whose frame cannot be decoded, and counts it in `orphans`.
    """

    def __init__(self, source: PathLike, stream: str, start: Bound, stop: Bound, keys: PathLike | None) -> None:
        # Each record is read once. Mapped pages would stay in the process until the export ends.
        sources = SourceSet(source, stream, None, keys, *waits_of(None, follow=False), mapped=False)
        self.close = sources.close
        self._fields = sources.chosen
        self.feed = sources.all[0]
        state = self.feed.refresh()
        if state is None:
            raise sources.missing()
        self.state = state
        start = self.feed.start_at(start) if isinstance(start, datetime) else start
        stop = self.feed.offset_at(stop) if isinstance(stop, datetime) else stop
        self.start = state.first if start is None else integer("start", start)
        self.stop = state.end if stop is None else min(integer("stop", stop), state.end)
        if self.start < state.first:
            message = f"{self}: retention has deleted offsets {self.start} to {state.first}. Start there or later"
            raise ExpiredError(message, self.start, state.first)
        if self.start > self.stop:
            raise BadArgument(f"{self}: start is {self.start}, which is past the end at {self.stop}")
        self.lost = self.orphans = 0
        self.selected: Bitmap | None = None  # None for all
        self.annotations_at = 0
        self._readings: dict[tuple[tuple[str, ...], tuple[str, ...]], _Reading] = {}

    def __len__(self) -> int:
        return self.stop - self.start

    def __str__(self) -> str:
        return str(self.feed)

    def select(self, condition: Condition | None, annotations_at: int | None, among: list[StreamRange]) -> str | None:
        """Fixes the number of annotations, and judges the range. If nothing is selected, returns why.

        The condition may name the fields of any range `among` those of the export.
        """
        count = Annotations(self.feed).count() if has_steps(self.state.schema) else 0
        self.annotations_at = count if annotations_at is None else integer("annotations_at", annotations_at)
        if self.annotations_at > count:
            raise BadArgument(f"annotations_at is {annotations_at}, but {self} has only {count} annotations")
        for other in among:
            self._fields.include(other.feed, other.state)
        if condition is None:
            return None
        selector = Selector(self.feed, self.annotations_at)
        self.selected = Bitmap(self.start, self.stop, selector.masks(condition, self.start, self.stop, self.stop))
        self.lost = len(self) - selector.judged
        if self.lost:
            self._require_kept(self.start)
        return None if self.selected.count else selector.explain()

    def deselect(self, keys: set[Any]) -> set[Any]:
        """Takes the episodes with these keys out of the selection. Returns those of the keys that the range has."""
        found: set[Any] = set()
        self.lost = len(self)

        def masks() -> Iterator[tuple[int, Array]]:
            for first, ids in self.episode_ids(self.start, self.stop):
                excluded = is_among(ids, keys)
                found.update(ids[excluded].tolist())
                self.lost -= len(ids)
                yield first, self.mask(first, first + len(ids)) & ~excluded

        self.selected = Bitmap(self.start, self.stop, masks())
        return found

    def mask(self, start: int, stop: int) -> Array:
        """Whether each of these offsets is selected."""
        return np.ones(stop - start, bool) if self.selected is None else self.selected.mask(start, stop)

    def annotations(self, ids: Iterable[int]) -> dict[int, dict[str, Value]]:
        """The values of those of these episodes that have any. Ids are signed."""
        if not self.annotations_at:
            return {}
        table = AnnotationTable(self.feed)
        table.catch_up(self.annotations_at)
        listed = list(ids)
        return {episode: values for episode, values in zip(listed, table.of(listed), strict=True) if values}

    def set_schema(self, schema: Schema, exported: Schema) -> None:
        """Sets the fields to read, which may be more or fewer than the stream's. `exported` may change encodings."""
        self._schema = schema
        self._reencoded = tuple(k for k, f in schema.fields.items() if f.encoding != exported.fields[k].encoding)
        self._decoder = Decoder(schema)
        self._layout = RowLayout(exported)
        self._encoder = Encoder(exported)
        self._keys = self._asked_for(schema)

    def _asked_for(self, schema: Schema) -> list[str] | None:
        """The keys to ask the source for, or None for all."""
        needed = [key for key in schema.fields if key in self.state.schema.fields]
        return needed if 0 < len(needed) < len(self.state.schema.fields) else None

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
            raise self._deleted(offset)

    def is_whole_stream(self) -> bool:
        """Whether the range has every sample that the stream ever had."""
        return (self.start, self.stop) == (0, self.state.end) and not any(shard.lost for shard, _, _ in self.shards())

    def is_linkable(self, shard: Shard, start: int, stop: int) -> bool:
        """Whether the file at the shard's path, on this host, is exactly this part of the export."""
        whole = (start, stop) == (shard.first, shard.first + shard.count)
        return whole and shard.sealed and not shard.lost and self._is_as_stored(shard) and self._is_here(shard)

    def records(self, shard: Shard, start: int, stop: int) -> Iterator[tuple[Array, Records]]:
        """The selected records of a part of one shard, checked, with their offsets."""
        as_stored = self._is_as_stored(shard)
        most = self._schema.affordable
        for offsets, records in self._selected_records(shard, start, stop):
            if as_stored:
                with self.naming_damage(offsets):
                    framing.check(records)
                yield offsets, records
                continue
            for row in range(0, len(records), most):
                yield from self._encoded(records.slice(row, row + most), offsets[row : row + most])

    def take(self, offsets: Array) -> Rows:
        # Decoded values may be far larger than their rows.
        most = self._schema.affordable if self._reencoded else len(offsets)
        parts = (offsets[row : row + most] for row in range(0, len(offsets), most))
        return self._layout.join([self._rows(self._take(part, self._keys), part) for part in parts])

    def blocks(
        self, offsets: Array, keys: Collection[str] | None, packed: Collection[str]
    ) -> Iterator[tuple[Array, Columns]]:
        """The samples at `offsets`, in blocks of a few MiB. For `keys` and `packed`, see `SelectedEpisode.blocks`."""
        choice = (tuple(self._schema.fields if keys is None else keys), tuple(packed))
        if (reading := self._readings.get(choice)) is None:
            reading = self._readings[choice] = _Reading(self.feed.chosen.select(choice[0]), packed)
        while len(offsets):
            part, offsets = offsets[: reading.count], offsets[reading.count :]
            records = self._take(part, self._asked_for(reading.decoder.schema))
            with self.naming_damage(part):
                columns = reading.decoder.decode(records)
            if reading.video:
                columns.update(self.feed.decode(records, part, reading.video))
            reading.measure(records, columns)
            yield part, columns

    def episodes(self) -> Iterator[Episode]:
        return episodes_in(self._steps(self.start, self.stop))

    def episode_keys(self) -> EpisodeKeys:
        return EpisodeKeys(self.state.schema, EPISODE, str(self))

    def episode_ids(self, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        """Runs of the samples' episode keys, each with its first offset. `episode_id` need not be exported."""
        if has_steps(self.state.schema):  # then the journal has a copy of the ids
            yield from ((first, steps[EPISODE]) for first, steps in self._steps(start, stop))
            return
        keys = self.episode_keys()
        decoder = Decoder(self.state.schema.select(EPISODE))
        for offsets, records in self._read(start, stop, [EPISODE]):
            with self.naming_damage(offsets):
                column = decoder.decode(records)[EPISODE]
            yield int(offsets[0]), keys.of(column, int(offsets[0]))

    def _selected_records(self, shard: Shard, start: int, stop: int) -> Iterator[tuple[Array, Records]]:
        """No other record is read. Counts the missing ones in `lost`, unless the selection has done so."""
        if self.selected is not None and not (mask := self.selected.mask(start, stop)).all():
            offsets = start + np.flatnonzero(mask)
            step = _TAKE_BYTES * shard.count // max(shard.size, 1) + 1
            for first in range(0, len(offsets), step):
                yield offsets[first : first + step], self._take(offsets[first : first + step], self._keys)
            return
        self.lost += stop - start
        for offsets, records in self._read(start, stop, self._keys):
            self.lost -= len(records)
            yield offsets, records

    def _take(self, offsets: Array, keys: list[str] | None) -> Records:
        try:
            return self.feed.source.take(offsets, keys)
        except ExpiredError as error:
            raise self._deleted(error.start) from None

    def _read(self, start: int, stop: int, keys: list[str] | None) -> Iterator[tuple[Array, Records]]:
        """Unchecked records with their offsets, skipping the gaps that damage has left."""
        while start < stop:
            try:
                records = self.feed.source.read(start, stop, keys)
            except ExpiredError as error:
                self._require_kept(start)
                start = error.stop
                continue
            yield np.arange(start, start + len(records)), records
            start += len(records)

    def _steps(self, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        for first, steps in scan(self.feed, start, stop):
            if first > start:
                self._require_kept(start)
            start = first + len(steps)
            yield first, steps
        if start < stop:
            self._require_kept(start)

    def _encoded(self, records: Records, offsets: Array) -> Iterator[tuple[Array, Records]]:
        """Yields once, unless every sample is an orphan."""
        while len(offsets):
            try:
                rows = self._rows(records, offsets)
            except FramesGone as error:
                kept = np.flatnonzero(~np.isin(offsets, error.offsets))
                self.orphans += len(offsets) - len(kept)
                records = records.take(kept)
                offsets = offsets[kept]
            else:
                yield offsets, self._encoder.encode(rows)
                return

    def _rows(self, records: Records, offsets: Array) -> Rows:
        with self.naming_damage(offsets):
            rows = self._decoder.rows(records)
        if not self._reencoded:
            return rows
        return put_images(self._layout, rows, self.feed.decode(records, offsets, self._reencoded))

    def _is_as_stored(self, shard: Shard) -> bool:
        """Whether the shard's records have exactly the exported fields, and so need no encoding."""
        if self._reencoded:
            return False
        stored = list(self.state.schema.fields)
        return shard.fields <= len(stored) and set(stored[: shard.fields]) == self._schema.fields.keys()

    def _is_here(self, shard: Shard) -> bool:
        """Whether the shard's path leads to this stream. A daemon reports paths on its own host."""
        if self.feed.source.is_local:
            return True
        folder = Path(shard.path).parent
        with contextlib.suppress(Error, OSError), contextlib.closing(RootSource(folder.parent, folder.name)) as local:
            state = local.refresh() if folder.is_absolute() else None
            return state is not None and state.identity == self.state.identity
        return False

    def _require_kept(self, offset: int) -> None:
        """For a gap at `offset`: raises if its cause is retention, as opposed to damage."""
        state = self.feed.refresh()
        if state is None or offset < state.first:
            raise self._deleted(offset)

    def _deleted(self, offset: int) -> ExpiredError:
        message = f"{self}: retention deleted offset {offset} during the export. Give a later start"
        return ExpiredError(message, offset, self.feed.state.first if self.feed.state else offset + 1)

    @contextlib.contextmanager
    def naming_damage(self, offsets: Array) -> Iterator[None]:
        try:
            yield
        except BadRecord as error:
            raise CorruptionError(
                f"{self}: the sample at offset {offsets[error.index]} is damaged: {error}. Run `tfstream repair`"
            ) from None
