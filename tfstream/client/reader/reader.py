"""Reader: the samples of a stream in batches, each once, from a start that can be saved.

The position on a batch covers that batch's whole round and nothing after it, whatever has been prefetched.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import integer, rank_of, seconds, seed_of, skips_gaps
from tfstream.client.reader.commits import NEEDS_A_NAME, Commits
from tfstream.client.reader.delivery import Delivery
from tfstream.client.reader.position import Position, ReaderShare
from tfstream.client.reader.query import Query
from tfstream.client.reader.range_plan import RangePlan
from tfstream.client.reader.schedule import InOrderSchedule, ShuffledSchedule
from tfstream.client.reader.worker_plan import WorkerPlan
from tfstream.client.selection.condition import Condition
from tfstream.client.sequences.window import EPISODES, Window, WindowArgument
from tfstream.client.sources.opening import PATIENCE
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import Wait
from tfstream.errors import BadArgument, Timeout
from tfstream.schema.batch import Batch
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import check_name
from tfstream.tfrecord.discovery.paths import PathLike

Start = str | int | datetime | Mapping[str, Any]

BOUNDED_TIMEOUT = 300.0  # the default with follow=False: long enough for a daemon's restart and recovery
POLL_SECONDS = 0.25


def waits_of(timeout: float | None, follow: bool) -> tuple[float | None, float | None]:
    """The seconds that a reader with these arguments waits for a batch, and for a source's first answer."""
    if timeout is not None:
        return seconds(timeout), None
    return None if follow else BOUNDED_TIMEOUT, PATIENCE


class Reader(StrictAttributes):
    """Iterates over a stream in batches. Like a file it is read once: a second loop goes on where the first stopped.

    Args:
        source: a daemon's reader address, a root or an archive's URL, or a list of those.
        stream: the stream's name.
        batch_size: samples in a batch. None yields whatever has arrived, at once.
        start: "earliest", "latest", "committed" (with `name`), an offset, a `datetime`, or a batch's `position`.
        stop: the offset before which to end. With a list of sources, `start` and `stop` may be lists too.
        follow: wait for new samples until the stream is finished. False ends at the stream's present end.
        fields: the keys of the only fields, or groups of fields, to read.
        where: a condition, such as "version >= 7 and episode.hash < 0.9". Only the samples that it selects are read.
        annotations_at: how many of the stream's annotations `where` sees, or a list with a number for each source.
            By default those of the `start` position, or else those that are there now.
        window: each draw is so many consecutive steps; or, for each key of a dict, those steps counted from the
            current one; or with "episode", one complete episode. A window is selected when its current step is.
        stride: only the windows whose current step is a multiple of this.
        pad: also give the windows that reach past an end of their episode. `batch.mask` marks the real steps.
        by: the id and the counter that make a sequence of steps.
        rank: which of `world_size` readers this is. Ranks get disjoint samples and equally many batches.
        world_size: how many ranks share the stream.
        shuffle: a seed, for one pass in random order. The range must have an end.
        shuffle_run: shuffles runs of so many neighbours, and then the samples of 256 runs or more at a time. Each rank
            keeps to its own runs, so it downloads only its part of an archive. Give every rank the same number.
        name: the name under which `commit` stores positions.
        on_gap: "raise" an `ExpiredError` at samples that are gone, or log them and "skip".
        timeout: the seconds to wait for a batch before `Timeout`. The reader can be used again after it.
            By default a reader that follows waits without a limit, and any other for five minutes.
        keys: the key file for a daemon that encrypts.
    """

    _agreed_annotations: Sequence[int | None] | None = None  # set by `WorkerReader`, for the plan
    _plan_class: ClassVar[type[RangePlan]] = RangePlan

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        stream: str,
        *,
        batch_size: int | None = None,
        start: Start | Sequence[Start] = "earliest",
        stop: int | Sequence[int | None] | None = None,
        follow: bool = True,
        fields: str | Iterable[str] | None = None,
        where: str | None = None,
        annotations_at: int | Sequence[int | None] | None = None,
        window: WindowArgument = None,
        stride: int = 1,
        pad: bool = False,
        by: tuple[str, str] = EPISODES,
        rank: int = 0,
        world_size: int = 1,
        shuffle: int | None = None,
        shuffle_run: int | None = None,
        name: str | None = None,
        on_gap: str = "raise",
        timeout: float | None = None,
        keys: PathLike | None = None,
    ) -> None:
        skip = skips_gaps(on_gap)
        size = None if batch_size is None else integer("batch_size", batch_size, 1, 2**40)
        share = ReaderShare(size, *rank_of(rank, world_size), skips_gaps=skip)
        if size is None and world_size > 1:
            raise BadArgument("ranks must agree on their batches: with world_size > 1, give a batch_size")
        name = None if name is None else check_name(name, "reader")
        seed = None if shuffle is None or shuffle is False else seed_of(shuffle)
        if shuffle_run is not None:
            shuffle_run = integer("shuffle_run", shuffle_run, 1, 2**30)
            if seed is None:
                raise BadArgument("shuffle_run says how to shuffle, and needs a seed: add shuffle=0")
        self._window = Window.parse(window, pad, by, stride)
        query = Query(Condition.parse(where), self._window)
        self._where = where
        self._timeout, patience = waits_of(timeout, follow)
        self._sources = SourceSet(source, stream, fields, keys, self._timeout, patience)
        # Commits have connections of their own, so that another thread can commit while this one waits for a batch.
        self._commits = None
        if name is not None:
            commit_sources = SourceSet(source, stream, None, keys, self._timeout, patience)
            self._commits = Commits(commit_sources, name, secrets.token_hex(8))
        try:
            self._plan = self._plan_class(
                *(self._sources, share, start, stop),
                follow=bool(follow),
                seed=seed,
                shuffle_run=shuffle_run,
                name=name,
                timeout=self._timeout,
                query=query,
                annotations_at=annotations_at,
                agreed_annotations=self._agreed_annotations,
            )
        except BaseException:
            self._disconnect()
            raise
        self._schedule = InOrderSchedule(self._plan) if seed is None else ShuffledSchedule(self._plan)
        self._delivery = Delivery(self._plan, self._schedule)

    @property
    def where(self) -> str | None:
        """The condition. In order, a new one holds from the next batch. All ranks must set it after the same batch."""
        return self._where

    @where.setter
    def where(self, where: str | None) -> None:
        query = Query(Condition.parse(where), self._window)
        if where == self._where:
            return
        if not isinstance(self._schedule, InOrderSchedule):
            raise BadArgument("a shuffled pass keeps its condition. For another one, make a new Reader")
        if self._plan.share.workers > 1:
            raise BadArgument("loader workers are each at another batch, so cannot change their condition together")
        self._delivery.change_query(query)
        self._where = where

    @property
    def skipped(self) -> int:
        """How many samples or windows the condition has left out: up to the last batch, or all once the pass is over.

        It counts from where this reader started, and for all ranks together.
        """
        return self._delivery.skipped

    def __iter__(self) -> Reader:
        return self

    def __next__(self) -> Batch:
        return self._delivery.next(self._timeout)

    def commit(self, position: Mapping[str, Any], *, all_ranks: bool = False) -> None:
        """Stores a batch's position durably under this reader's name, for `start="committed"`.

        It counts for this rank, and the name's position is that of its slowest rank. With `all_ranks` it counts for
        all, which is right only if all have finished that batch's round, as ranks in lockstep have after a step.
        """
        if self._commits is None:
            raise BadArgument(NEEDS_A_NAME)
        share = replace(self._plan.share, worker=0, workers=1)
        began = None if share.whole or all_ranks else self._plan.began()
        self._commits.commit(Position.load(position), share, began, all_ranks)

    def close(self) -> None:
        """Frees the connections and files. Dropping the reader does the same."""
        self._delivery.prefetcher.stop_and(self._close)

    def _close(self) -> None:
        self._delivery.discard()
        self._disconnect()

    def _disconnect(self) -> None:
        self._sources.close()
        if self._commits is not None:
            self._commits.close()

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Reader cannot be pickled or copied. Save a batch's .position, and pass it as start=")


class WorkerReader(Reader):
    """The adapters' reader: it reads one loader worker's rounds of one epoch, and shows its `plan`."""

    _plan_class = WorkerPlan
    _plan: WorkerPlan

    def __init__(
        self,
        source: Any,
        stream: str,
        *,
        epoch: int | None = None,
        worker: int = 0,
        workers: int = 1,
        agreed_annotations: Sequence[int | None] | None = None,
        **arguments: Any,
    ) -> None:
        self._agreed_annotations = agreed_annotations
        if workers > 1 and arguments.get("batch_size") is None:
            raise BadArgument("workers must agree on their batches: with more than one, give a batch_size")
        super().__init__(source, stream, **arguments)
        self._plan.chosen_epoch = None if epoch is None else integer("epoch", epoch)
        self._plan.share.worker, self._plan.share.workers = rank_of(worker, workers)

    @property
    def plan(self) -> WorkerPlan:
        self._delivery.prefetcher.stop()
        return self._plan

    @property
    def schema(self) -> Schema:
        """The fields of the last batch."""
        return self._delivery.schema

    def polled(self) -> Iterator[Batch | None]:
        """The batches, and None after every moment of waiting, so that the caller can give up."""
        self._timeout = POLL_SECONDS
        wait = Wait(self._plan.timeout)
        while True:
            try:
                batch = next(self)
            except StopIteration:
                return
            except Timeout:
                batch = None
            if batch is None:
                wait.check(self._schedule.awaited())
            yield batch
            if batch is not None:
                wait = Wait(self._plan.timeout)
