"""Stream: one stream's extent, shards and episodes, and its samples by offset. Every call sees its present state."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, overload

import numpy as np
import numpy.typing as npt

from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import integer, seconds
from tfstream.client.episodes import Episode, list_episodes
from tfstream.client.reader.position import Position
from tfstream.client.sources.opening import PATIENCE, list_streams
from tfstream.client.sources.source_set import SourceSet, join
from tfstream.client.waiting import Wait
from tfstream.errors import BadArgument, ExpiredError, Timeout
from tfstream.schema.batch import Array, Batch, Columns
from tfstream.store.state import Shard, StreamState
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.discovery.paths import PathLike

SHARD_POLL = 0.1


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

    def read(self, start: int | None = None, stop: int | None = None) -> Batch:
        """The samples from `start` up to `stop`, or as far as they go, as one batch in memory."""
        state = self._state()
        start = state.first if start is None else integer("start", start)
        stop = state.end if stop is None else min(integer("stop", stop), state.end)
        parts: list[Columns] = []
        offset = start
        while offset < stop:
            records = self._feed.read(offset, stop)
            parts.append(self._feed.decode(records, np.arange(offset, offset + len(records))))
            offset += len(records)
        if parts and parts[0].keys() != parts[-1].keys():
            return self.read(start, stop)  # the stream gained a field meanwhile
        batch = self._batch(parts, np.arange(start, max(start, stop), dtype=np.int64))
        position = Position(self._sources.stream, starts={state.identity.hex(): min(start, stop)})
        position.move_to(state, stop)
        batch.position = position.dump()
        return batch

    def take(self, offsets: npt.ArrayLike) -> Batch:
        """The samples at these offsets, in that order, repeats included."""
        wanted = np.asarray(offsets)
        if wanted.ndim != 1 or (wanted.size and wanted.dtype.kind not in "iu"):
            raise BadArgument(f"offsets must be a list of integers, got {offsets!r:.80}")
        self._sources.contact()
        if not wanted.size:
            return self._batch([], np.empty(0, np.int64))
        low, high = int(wanted.min()), int(wanted.max())
        state = self._feed.state
        if state is None or low < 0 or high >= state.end:
            state = self._state()
        if low < 0 or high >= state.end:
            bad = low if low < 0 else high
            raise NoSuchOffset(f"{self._feed} has no offset {bad}: it holds {state.first} up to {state.end}")
        wanted = wanted.astype(np.int64)
        return self._batch([self._sources.gather(wanted)], wanted)

    def _batch(self, parts: list[Columns], offsets: Array) -> Batch:
        columns = join(parts or [self._feed.decode(Records.join([]), offsets)])
        batch = Batch(self._sources.chosen.schema.nest(columns))
        batch.offsets = offsets
        return batch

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

    def episodes(self) -> list[Episode]:
        """The episodes that have a stored step, in the order in which they began. No shard is read."""
        return list_episodes(self._feed, self._state())

    def close(self) -> None:
        """Frees the connection and files. Dropping the stream does the same."""
        self._sources.close()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(source: PathLike, stream: str, *, keys: PathLike | None = None, timeout: float | None = PATIENCE) -> Stream:
    """The stream of this name at a daemon's reader address, in a root, or in an archive.

    This call, and each later one on the stream, raises `Timeout` if the source has not answered for `timeout` seconds.
    """
    return Stream(source, stream, keys=keys, timeout=timeout)


def streams(source: PathLike, *, keys: PathLike | None = None, timeout: float | None = PATIENCE) -> list[str]:
    """The names of a source's streams, sorted."""
    return list_streams(source, keys=keys, timeout=seconds(timeout))
