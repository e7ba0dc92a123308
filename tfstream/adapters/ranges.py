"""A Reader's range, fixed once, so that any process can read its part of it any number of times."""

from __future__ import annotations

import secrets
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tfstream.client.reader.batching import ReaderShare
from tfstream.client.reader.commits import Commits, unnamed
from tfstream.client.reader.position import Position
from tfstream.client.reader.reader import Reader, waits_of
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import Wait
from tfstream.errors import Timeout
from tfstream.schema.batch import Batch
from tfstream.schema.schema import Schema

_POLL = 0.25
_EXTRAS = ("common_end", "began", "token")  # kept beside a Reader's arguments: see `Route` and `Commits`


@dataclass(frozen=True)
class Range:
    """The arguments of a Reader. It holds no connection, so it can be forked and pickled."""

    arguments: dict[str, Any]

    @classmethod
    def of(cls, source: Any, stream: str, **arguments: Any) -> Range:
        fields = arguments.get("fields")
        if fields is not None and not isinstance(fields, str):
            arguments["fields"] = list(fields)
        return cls({"source": source, "stream": stream, "token": secrets.token_hex(8), **arguments})

    def changed(self, **arguments: Any) -> Range:
        return Range({**self.arguments, **arguments})

    def bounds(self) -> dict[str, Any]:
        """Arguments for `changed` that mean at any later moment, in any worker, what this range means now.

        Those of a range without ranks hold for all ranks too.
        """
        with self._reader() as reader:
            bounds = reader._pinned()
            began: dict[str, Any] | None = reader._route.began().dump()
            common_end = reader._route.common_end
        if self.arguments.get("world_size", 1) == 1:
            # This look speaks for all, so a stream that it found finished has an end for all.
            common_end = common_end or None not in _listed(bounds["stop"])
            if any(isinstance(start, Mapping) and start.get("owner") for start in _listed(self.arguments.get("start"))):
                del bounds["start"]  # it holds for one rank only, and each of the others has its own
                began = None
        return {**bounds, "common_end": common_end, "began": began}

    def start_of(self, epoch: int) -> Any:
        """The `start` of a pass, for all workers of one loop.

        Whether a position holds in another epoch depends on whether the stream is finished, which may change
        while the workers start.
        """
        with self._reader(epoch) as reader:
            return reader._pinned()["start"]

    def schema(self) -> Schema:
        with self._reader() as reader:
            return reader._chosen_schema()

    def epoch(self) -> int:
        """The number of the pass that `start` lies in."""
        with self._reader() as reader:
            return reader._epoch()

    def count(self, epoch: int | None) -> int | None:
        """The batches of a pass, if that is known."""
        with self._reader(epoch) as reader:
            return reader._batch_count()

    def stored(self) -> bool:
        """Whether all of the range has been written, so that its count can no longer change."""
        with self._reader() as reader:
            return reader._route.stored()

    def batches(self, epoch: int | None, worker: int = 0, workers: int = 1) -> Generator[Batch | None, None, None]:
        """One pass. While it waits it yields None now and then, so that a caller can find out it is unwanted."""
        with self._reader(epoch) as reader:
            reader._as_worker(worker, workers)
            timeout, reader._timeout = reader._timeout, _POLL
            while True:
                wait = Wait(timeout)
                try:
                    while (batch := _poll(reader)) is None:
                        wait.check(reader._route.awaited())
                        yield None
                except StopIteration:
                    return
                yield batch

    def commit(self, position: Any, *, all_ranks: bool = False) -> None:
        """As `Reader.commit`. It makes no Reader, because the bounds may have expired since."""
        given = self.arguments
        if given.get("name") is None:
            raise unnamed()
        share = ReaderShare(given.get("batch_size"), given.get("rank", 0), given.get("world_size", 1))
        began = Position.load(given["began"]) if given.get("began") else None
        waits = waits_of(given.get("timeout"), given.get("follow", True))
        feeds = SourceSet(given["source"], given["stream"], None, given.get("keys"), *waits)
        with closing(Commits(feeds, given["name"], given.get("token", ""))) as ledger:
            ledger.commit(Position.load(position), share, began, all_ranks)

    def _reader(self, epoch: int | None = None) -> Reader:
        reader = Reader(**{key: value for key, value in self.arguments.items() if key not in _EXTRAS})
        reader._route.common_end = self.arguments.get("common_end", reader._route.common_end)
        if epoch is not None:
            reader._set_epoch(epoch)
        return reader


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _poll(reader: Reader) -> Batch | None:
    try:
        return next(reader)
    except Timeout:
        return None
