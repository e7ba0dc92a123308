"""A Reader's range, pinned once, so that any process can read its part of it any number of times."""

from __future__ import annotations

import secrets
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from tfstream.client.arguments import listed
from tfstream.client.reader.commits import NEEDS_A_NAME, Commits
from tfstream.client.reader.position import Position, ReaderShare
from tfstream.client.reader.reader import WorkerReader, waits_of
from tfstream.client.reader.worker_plan import WorkerPlan
from tfstream.client.sources.source_set import SourceSet
from tfstream.errors import BadArgument
from tfstream.schema.batch import Batch

_EXTRAS = ("common_end", "began", "token")  # kept beside a Reader's arguments: see `RangePlan` and `Commits`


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

    @contextmanager
    def plan(self, epoch: int | None = None) -> Iterator[WorkerPlan]:
        """Connects to the sources, for questions about the range."""
        with closing(self.reader(epoch=epoch)) as reader:
            yield reader.plan

    def bounds(self) -> dict[str, Any]:
        """Arguments for `changed` that pin this range: they mean the same at any later moment, in any worker.

        The bounds of a range without ranks hold for every rank too.
        """
        with self.plan() as plan:
            bounds = {**plan.pinned(), "common_end": plan.common_end, "began": plan.began().dump()}
            bounds["agreed_annotations"] = plan.pinned_annotations()
        if self.arguments.get("world_size", 1) == 1:
            # All ranks will get these bounds, so a stream that was found finished has an end for all of them.
            bounds["common_end"] = plan.common_end or None not in listed(bounds["stop"])
            if any(isinstance(start, Mapping) and start.get("owner") for start in listed(self.arguments.get("start"))):
                del bounds["start"]  # this position holds for one rank only, and each other rank has its own
                bounds["began"] = None
        return bounds

    def start_of(self, epoch: int) -> Any:
        """The `start` of an epoch, decided once for all workers of a loop.

        Whether a position holds in another epoch depends on whether the stream is finished, which may change
        while the workers start.
        """
        with self.plan(epoch) as plan:
            return plan.pinned(for_one_loop=True)["start"]

    def epoch(self) -> int:
        """The epoch that `start` lies in."""
        with self.plan() as plan:
            plan.resolve_all()  # looks up "committed"
            return plan.epoch

    def count(self, epoch: int | None) -> int | None:
        """The number of batches in an epoch, if that is known."""
        with self.plan(epoch) as plan:
            return plan.batch_count()

    def batches(self, epoch: int | None, worker: int = 0, workers: int = 1) -> Generator[Batch | None, None, None]:
        """One worker's batches of an epoch. Yields None after every moment of waiting, so that the caller can stop."""
        with closing(self.reader(epoch=epoch, worker=worker, workers=workers)) as reader:
            yield from reader.polled()

    def commit(self, position: Any, *, all_ranks: bool = False) -> None:
        """As `Reader.commit`. It makes no Reader, because retention may have deleted the range's start."""
        given = self.arguments
        if given.get("name") is None:
            raise BadArgument(NEEDS_A_NAME)
        share = ReaderShare(given.get("batch_size"), given.get("rank", 0), given.get("world_size", 1))
        began = Position.load(given["began"]) if given.get("began") else None
        waits = waits_of(given.get("timeout"), given.get("follow", True))
        sources = SourceSet(given["source"], given["stream"], None, given.get("keys"), *waits)
        with closing(Commits(sources, given["name"], given.get("token", ""))) as commits:
            commits.commit(Position.load(position), share, began, all_ranks)

    def reader(self, **options: Any) -> WorkerReader:
        """A new reader of this range. `options` are its `epoch`, `worker` and `workers`."""
        reader = WorkerReader(**{key: value for key, value in self.arguments.items() if key not in _EXTRAS}, **options)
        reader.plan.common_end = self.arguments.get("common_end", reader.plan.common_end)
        return reader
