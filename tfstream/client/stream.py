"""Stream: one stream's extent, shards and episodes, and its samples by offset. Every call sees its present state."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NoReturn, overload

import numpy as np
import numpy.typing as npt

from tfstream.attributes import StrictAttributes
from tfstream.client.annotations import Annotations
from tfstream.client.arguments import field_names, integer, seconds
from tfstream.client.episodes import Episode, signed_id
from tfstream.client.episodes import episode_id as checked_id
from tfstream.client.reader.position import Position
from tfstream.client.selection.condition import Condition
from tfstream.client.selection.listing import KnownIds, Listing
from tfstream.client.selection.selector import Selector
from tfstream.client.sources.chains import FramesGone
from tfstream.client.sources.opening import PATIENCE, list_streams
from tfstream.client.sources.source_set import SourceSet, join
from tfstream.client.stats import FieldStats
from tfstream.client.waiting import Wait, log
from tfstream.errors import BadArgument, ExpiredError, Timeout
from tfstream.schema.batch import Array, Batch, Columns, batch_of
from tfstream.schema.encoding_table import video_keys
from tfstream.schema.schema import Schema
from tfstream.store.state import Shard, StreamState
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.discovery.paths import PathLike

SHARD_POLL = 0.1

Fields = str | Iterable[str] | None
Keys = tuple[str, ...] | None  # of the fields to read; None for all


class NoSuchOffset(BadArgument, IndexError):
    """An offset that the stream has not reached."""


class Stream(StrictAttributes):
    """A stream that exists. Get one from `tfstream.open`."""

    def __init__(
        self, source: PathLike, stream: str, *, keys: PathLike | None = None, timeout: float | None = PATIENCE
    ) -> None:
        if isinstance(source, list | tuple):
            raise BadArgument("a Stream has one source. Open each, or give the list to Reader or Replay")
        self._sources = SourceSet(source, stream, None, keys, seconds(timeout))
        self._feed = self._sources.all[0]
        self._access: dict[str, Any] = {"keys": keys, "timeout": timeout}  # for the readers that it makes
        self._known_ids = KnownIds(self._feed)
        self._unmatched = ""  # the last condition that selected nothing
        self._state()

    def _state(self) -> StreamState:
        self._sources.contact()
        state = self._feed.refresh()
        if state is None:
            raise self._sources.missing()
        return state

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be pickled or copied. Call tfstream.open in the process that needs it")

    def __repr__(self) -> str:
        return f"<tfstream {self._feed}>"

    @property
    def schema(self) -> dict[str, Any]:
        """The fields, nested as a sample is."""
        return self._state().schema.nested()

    @property
    def first(self) -> int:
        """The oldest offset that is still stored."""
        return self._state().first

    @property
    def end(self) -> int:
        """The offset that the next sample will get."""
        return self._state().end

    @property
    def finished(self) -> bool:
        """Whether the stream takes no more samples."""
        return self._state().finished

    def __len__(self) -> int:
        state = self._state()
        return state.end - state.first

    def read(
        self, start: int | None = None, stop: int | None = None, *, fields: Fields = None, where: str | None = None
    ) -> Batch:
        """The samples from `start` up to `stop`, or as far as they go, as one batch in memory.

        With `fields`, only those keys or groups are read. With `where`, only the samples that it selects.
        Without a `start`, the samples whose video has lost its keyframe to retention are left out.
        """
        condition = Condition.parse(where)
        state = self._state()
        keys = _keys_of(state, fields)
        from_oldest = start is None
        start = state.first if start is None else integer("start", start)
        stop = state.end if stop is None else min(integer("stop", stop), state.end)
        offsets = np.arange(start, max(start, stop)) if condition is None else self._select(condition, start, stop)
        if video_keys(_schema_of(state.schema, keys).fields):
            batch = self._take_frames(offsets, keys, from_oldest)
        elif condition is None:
            batch = self._batch(self._read_range(start, stop, keys), offsets, keys)
        else:
            batch = self._take(offsets, keys, in_order=True)
        position = Position(self._sources.stream, starts={state.identity.hex(): min(start, stop)})
        position.move_to(state, stop)
        batch.position = position.dump()
        return batch

    def _read_range(self, start: int, stop: int, keys: Keys) -> list[Columns]:
        parts: list[Columns] = []
        offset = start
        while offset < stop:
            records = self._feed.read(offset, stop) if keys is None else self._feed.source.read(offset, stop, keys)
            parts.append(self._feed.decode(records, np.arange(offset, offset + len(records)), keys))
            offset += len(records)
        if parts and parts[0].keys() != parts[-1].keys():
            return self._read_range(start, stop, keys)  # the stream gained a field meanwhile
        return parts

    def _take_frames(self, offsets: Array, keys: Keys, skips_trimmed: bool) -> Batch:
        while True:
            try:
                return self._take(offsets, keys)
            except FramesGone as error:
                if not (skips_trimmed and error.trimmed.any()):
                    raise
                offsets = np.setdiff1d(offsets, error.offsets[error.trimmed], assume_unique=True)

    def _select(self, condition: Condition, start: int, stop: int) -> Array:
        """Leaves out the samples that were lost to damage. Those that retention has deleted are an error."""
        selector = Selector(self._feed)
        offsets = selector.select(condition, start, stop)
        if selector.judged < stop - start and start < (first := self.first):
            raise ExpiredError(f"{self._feed}: retention has deleted the offsets below {first}", start, first)
        if selector.judged and not len(offsets):
            self._warn_once(condition, selector.explain())
        return offsets

    def _warn_once(self, condition: Condition, why: str) -> None:
        """A program that polls for matches is not told again."""
        if condition.text != self._unmatched:
            self._unmatched = condition.text
            log.warning("tfstream: %s", why)

    def take(self, offsets: npt.ArrayLike, *, fields: Fields = None) -> Batch:
        """The samples at these offsets, in that order, repeats included. With `fields`, only those keys or groups."""
        wanted = np.asarray(offsets)
        if wanted.ndim != 1 or (wanted.size and wanted.dtype.kind not in "iu"):
            raise BadArgument(f"offsets must be a list of integers, got {offsets!r:.80}")
        self._sources.contact()
        keys = None if fields is None else _keys_of(self._state(), fields)
        if wanted.size:
            low, high = int(wanted.min()), int(wanted.max())
            state = self._feed.state
            if state is None or low < 0 or high >= state.end:
                state = self._state()
            if low < 0 or high >= state.end:
                bad = low if low < 0 else high
                raise NoSuchOffset(f"{self._feed} has no offset {bad}: it holds {state.first} up to {state.end}")
        return self._take(wanted.astype(np.int64), keys)

    def _take(self, offsets: Array, keys: Keys, in_order: bool = False) -> Batch:
        return self._batch([self._sources.gather(offsets, in_order, keys=keys)] if len(offsets) else [], offsets, keys)

    def _batch(self, parts: list[Columns], offsets: Array, keys: Keys) -> Batch:
        columns = join(parts or [self._feed.decode(Records.join([]), offsets, keys)])
        batch = batch_of(_schema_of(self._sources.chosen.schema, keys), columns)
        batch.offsets = offsets
        return batch

    def to_arrow(
        self,
        start: int | None = None,
        stop: int | None = None,
        *,
        fields: Fields = None,
        where: str | None = None,
        on_gap: str = "raise",
    ) -> Any:
        """What `read` gives, as a `pyarrow.RecordBatchReader` that reads in flat memory. `on_gap` is a `Reader`'s.

        The end, the fields and the annotations are those of this moment.
        """
        from tfstream.client.arrow_reader import arrow_reader  # it needs pyarrow

        state = self._state()
        access = {"fields": field_names(fields), "where": where, "on_gap": on_gap, **self._access}
        return arrow_reader(self._feed, state, start, stop, **access)

    def stats(
        self, fields: Fields = None, where: str | None = None, *, progress: bool | None = None
    ) -> dict[str, FieldStats]:
        """For each key of numbers, bools or times, its statistics over every stored sample that `where` selects.

        It reads them all, in flat memory. By default only a terminal shows the progress bar.
        """
        from tfstream.client.stats.scan import scan  # its progress bar is slow to import

        feed = self._feed
        return scan(feed.address, feed.stream, self._state(), fields, where, progress=progress, **self._access)

    @overload
    def shards(self, follow: Literal[False] = False) -> list[Shard]: ...
    @overload
    def shards(self, follow: Literal[True]) -> Iterator[Shard]: ...
    def shards(self, follow: bool = False) -> list[Shard] | Iterator[Shard]:
        """The sealed shards, oldest first. With `follow`, also each later one, until the stream is finished."""
        if follow:
            return self._follow_shards()
        self._state()
        return [shard for shard in self._feed.source.shards() if shard.sealed and shard.lost < shard.count]

    def _follow_shards(self) -> Iterator[Shard]:
        offset = None  # where the next shard should begin
        wait = Wait(None)
        while True:
            try:
                state = self._state()
                shards = self._feed.source.shards(offset or 0)
                first = self.first if shards else state.first
            except Timeout:
                wait.check(f"{self._feed}, which is down")
                time.sleep(SHARD_POLL)
                continue
            for shard in shards:
                if not shard.sealed:
                    break
                if offset is not None and offset < min(shard.first, first):
                    message = f"{self._feed}: the shards of offsets {offset} up to {shard.first} were deleted unseen"
                    raise ExpiredError(message, offset, shard.first)
                if shard.lost < shard.count:  # a shard that is wholly lost has no file
                    yield shard
                offset = shard.first + shard.count
                wait = Wait(None)
            if state.finished and max(offset or 0, state.first) >= state.end:
                return
            wait.check(f"the next shard of {self._feed} to be sealed")
            time.sleep(SHARD_POLL)

    def episodes(self, where: str | None = None) -> list[Episode]:
        """The episodes that have a stored step, in the order in which they began.

        With `where`, only those of which it selects a sample. Each still has all of its steps.
        """
        condition = Condition.parse(where)
        state = self._state()
        if condition is not None:
            condition.check(state.schema)
        listing = Listing(self._feed, state)
        episodes = listing.episodes(condition)
        if condition is not None and not episodes and state.first < state.end:
            self._warn_once(condition, listing.explain(condition))
        return episodes

    def annotate(self, episode_id: int | Episode | None = None, /, **values: Any) -> None:
        """Gives an episode these values: numbers, bools or short strings. None removes a name.

        They are on disk when this returns. The episode, an id or an `Episode`, must have a stored step.
        """
        given = values.pop("episode_id", None) if episode_id is None else episode_id
        episode = checked_id(given, "the episode's id")
        if not self._known_ids.has(signed_id(episode), self._state()):
            raise BadArgument(
                f"{self._feed} has no episode {episode}. If its steps were sent just now, flush the producer first"
            )
        self._annotations.append(episode, values)

    @property
    def annotation_count(self) -> int:
        """How many times `annotate` has been called on this stream, by anyone. It is a value for `annotations_at`."""
        self._sources.contact()
        return self._annotations.count()

    @functools.cached_property
    def _annotations(self) -> Annotations:
        return Annotations(self._feed)

    def close(self) -> None:
        """Frees the connection and files. Dropping the stream does the same."""
        self._sources.close()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _schema_of(schema: Schema, keys: Keys) -> Schema:
    return schema if keys is None else schema.select(keys)


def _keys_of(state: StreamState, fields: Fields) -> Keys:
    names = field_names(fields)
    return None if names is None else tuple(state.schema.select(names).fields)


def open(source: PathLike, stream: str, *, keys: PathLike | None = None, timeout: float | None = PATIENCE) -> Stream:
    """The stream of this name at a daemon's reader address, in a root, or in an archive.

    This call, and each later one on the stream, raises `Timeout` if the source has not answered for `timeout` seconds.
    """
    return Stream(source, stream, keys=keys, timeout=timeout)


def streams(source: PathLike, *, keys: PathLike | None = None, timeout: float | None = PATIENCE) -> list[str]:
    """The names of a source's streams, sorted."""
    return list_streams(source, keys=keys, timeout=seconds(timeout))
