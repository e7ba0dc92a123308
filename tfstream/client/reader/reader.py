"""Reader: the samples of a stream in batches, each once, from a start that can be saved.

The position on a batch covers that batch's whole round and nothing after it, whatever has been read ahead.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NoReturn

from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import integer, rank_of, seconds
from tfstream.client.reader.batching import Block, ReaderShare
from tfstream.client.reader.commits import Commits, unnamed
from tfstream.client.reader.position import Position, seed_of
from tfstream.client.reader.range_plan import RangePlan
from tfstream.client.sources.opening import PATIENCE
from tfstream.client.sources.source_set import SourceSet
from tfstream.client.waiting import Wait
from tfstream.errors import BadArgument
from tfstream.schema.batch import Batch
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import check_name
from tfstream.tfrecord.discovery.paths import PathLike

Start = str | int | datetime | Mapping[str, Any]

BOUNDED_TIMEOUT = 300.0  # the default with follow=False: long enough for a daemon's restart and recovery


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
        rank: which of `world_size` readers this is. Ranks get disjoint samples and equally many batches.
        world_size: how many ranks share the stream.
        shuffle: a seed, for one pass in random order. The range must have an end.
        name: the name under which `commit` stores positions.
        on_gap: "raise" an `ExpiredError` at samples that are gone, or log them and "skip".
        timeout: the seconds to wait for a batch before `Timeout`. The reader can be used again after it.
            By default a reader that follows waits without a limit, and any other for five minutes.
        keys: the key file for a daemon that encrypts.
    """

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
        rank: int = 0,
        world_size: int = 1,
        shuffle: int | None = None,
        name: str | None = None,
        on_gap: str = "raise",
        timeout: float | None = None,
        keys: PathLike | None = None,
    ) -> None:
        if on_gap not in ("raise", "skip"):
            raise BadArgument(f"on_gap must be 'raise' or 'skip', got {on_gap!r:.80}")
        size = None if batch_size is None else integer("batch_size", batch_size, 1, 2**40)
        self._share = ReaderShare(size, *rank_of(rank, world_size), skips_gaps=on_gap == "skip")
        if size is None and world_size > 1:
            raise BadArgument("ranks must agree on their batches: with world_size > 1, give a batch_size")
        self._name = None if name is None else check_name(name, "reader")
        self._timeout, patience = waits_of(timeout, follow)
        self._feeds = SourceSet(source, stream, fields, keys, self._timeout, patience)
        # Commits have connections of their own, so that another thread can commit while this one waits.
        self._ledger = None
        if name is not None:
            own_feeds = SourceSet(source, stream, None, keys, self._timeout, patience)
            self._ledger = Commits(own_feeds, name, secrets.token_hex(8))
        seed = None if shuffle is None or shuffle is False else seed_of(shuffle)
        self._block = Block({}, None, [], [])  # type: ignore[arg-type]
        self._index = 0
        self._schema = Schema(())
        try:
            self._route = RangePlan(self._feeds, self._share, start, stop, bool(follow), seed, self._name)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Reader:
        return self

    def __next__(self) -> Batch:
        if self._index == len(self._block.ends):
            self._block, self._index = self._next_block(), 0
            self._schema = self._feeds.view.schema
        block, index = self._block, self._index
        if len(block.ends) == 1:
            columns, offsets = block.columns, block.offsets
        else:
            rows = slice(block.ends[index - 1] if index else 0, block.ends[index])
            columns = {key: column[rows].copy() for key, column in block.columns.items()}
            offsets = block.offsets[rows].copy()
        batch = Batch(self._schema.nest(columns))
        batch.offsets = offsets
        batch.position = self._route.position_at(block.marks[index])
        self._index = index + 1
        return batch

    def _next_block(self) -> Block:
        wait, pause = Wait(self._timeout), 0.001
        while (block := self._route.advance(0.0 if self._feeds.many else wait.remaining())) is None:
            if self._route.done:
                raise StopIteration
            wait.check(self._route.awaited())
            if self._feeds.many:
                time.sleep(wait.remaining(pause))
                pause = min(2 * pause, 0.05)
        return block

    def commit(self, position: Mapping[str, Any], *, all_ranks: bool = False) -> None:
        """Stores a batch's position durably under this reader's name, for `start="committed"`.

        It counts for this rank, and the name's position is that of its slowest rank. With `all_ranks` it counts for
        all, which is right only if all have finished that batch's round, as ranks in lockstep have after a step.
        """
        if self._ledger is None:
            raise unnamed()
        share = replace(self._share, worker=0, workers=1)
        began = None if share.whole or all_ranks else self._route.began()
        self._ledger.commit(Position.load(position), share, began, all_ranks)

    def close(self) -> None:
        """Frees the connections and files. Dropping the reader does the same."""
        self._index = len(self._block.ends)
        self._feeds.close()
        if self._ledger is not None:
            self._ledger.close()

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Reader cannot be pickled or copied. Save a batch's .position, and pass it as start=")

    # For the adapters. All but the last come before the first batch.

    def _pinned(self) -> dict[str, Any]:
        """`start`, `stop` and `follow` that give another reader this very range at any later moment."""
        return self._route.pinned(Wait(self._timeout))

    def _as_worker(self, worker: int, workers: int) -> None:
        """Yields only the rounds `worker`, `worker + workers`, ... of this rank."""
        if workers > 1 and self._share.batch_size is None:
            raise BadArgument("workers must agree on their batches: with more than one, give a batch_size")
        self._share.worker, self._share.workers = rank_of(worker, workers)

    def _set_epoch(self, epoch: int) -> None:
        """Reads pass number `epoch`. A start position holds only within its own pass, unless the range has no end."""
        self._route.epoch = integer("epoch", epoch)

    def _epoch(self) -> int:
        """The number of the pass that is to be read."""
        self._route.settle(Wait(self._timeout), lambda: True)
        return self._route.pass_number()

    def _batch_count(self) -> int | None:
        """The batches of this rank, over all its workers. None without an end or a batch size."""
        return self._route.rounds(Wait(self._timeout))

    def _chosen_schema(self) -> Schema:
        """The fields of the batches. Waits for the stream."""
        self._route.settle(Wait(self._timeout), lambda: self._feeds.view.whole is not None)
        return self._feeds.view.schema
