"""The pass of a reader that has a source to itself and reads all its samples in order.

It needs every record, so it prefetches runs of them and cuts the runs into batches. Its batches are full even across
a gap. A record leaves the buffer only once it is decoded, so a call that raised can be repeated and loses nothing.
"""

from __future__ import annotations

from collections import deque

import numpy as np

from tfstream import limits
from tfstream.client.prefetch import LARGEST_BATCH
from tfstream.client.reader.batching import DecodedBatches
from tfstream.client.reader.gaps import report_gap
from tfstream.client.reader.position import Mark, ReaderShare
from tfstream.client.reader.source_range import SourceRange
from tfstream.client.sequences.orphans import as_gaps
from tfstream.client.sources.chains import FramesGone
from tfstream.client.sources.source_set import SourceSet
from tfstream.errors import CorruptionError, ExpiredError, SchemaError
from tfstream.schema.batch import Array, Columns
from tfstream.schema.encoding_table import is_packed
from tfstream.tfrecord.codec import scratch
from tfstream.tfrecord.codec.framing import BadRecord, Records

# Small batches are decoded together and copied apart. For a batch above this size, the copy costs more than it saves.
DECODE_BYTES = 512 * limits.KIB
_TOGETHER = 4  # and so many times that are decoded at once
_UNCOPIED = 16  # so many times more if records are mostly values of varying size: only references to those are copied


class SequentialPass:
    """Has the interface of `InOrderPass`."""

    def __init__(self, sources: SourceSet, share: ReaderShare, part: SourceRange, start: int) -> None:
        self.next = start
        self.round = 0  # unused: there are no workers
        self.done = False
        self._sources = sources
        self._share = share
        self._part = part
        self._feed = part.feed
        self._least = share.batch_size or 1  # the samples that a batch waits for
        self._from_oldest = part.from_oldest  # until the first record comes, retention may move the start
        self._runs: deque[tuple[int, Records]] = deque()  # prefetched, each with its first offset
        self._buffered = 0  # the records in `_runs`
        self._fetch_at = start
        self._record_bytes = 0  # the mean of the last run
        self._buffers = scratch.Recycler(LARGEST_BATCH)

    @property
    def ready(self) -> bool:
        """Whether a batch is in memory."""
        return self._buffered >= self._least

    def advance(self, wait: float) -> DecodedBatches | None:
        if self._is_large() and (decoded := self._decode_as_it_comes()) is not None:
            return decoded
        while self._fill(wait):
            if (decoded := self._decode()) is not None:
                return decoded
            wait = 0.0
        return None

    def _decode_bytes(self) -> int:
        is_varying = self._feed.chosen.sample_bytes * _UNCOPIED < self._record_bytes
        return DECODE_BYTES * _UNCOPIED if is_varying else DECODE_BYTES

    def _is_large(self) -> bool:
        """Whether the next batch is worth decoding in pieces, and is all stored and not yet all fetched."""
        needed = self._least - self._buffered
        if needed <= 0 or self._least * self._record_bytes <= self._decode_bytes():
            return False
        if any(map(is_packed, self._feed.chosen.fields.values())):  # a codec makes its own arrays, on several threads
            return False
        return self._fetch_at + needed <= self._part.available()[0]

    def _decode_as_it_comes(self) -> DecodedBatches | None:
        """Fast path: decodes each run into its rows of the batch while it is in the processor's cache.

        At anything unusual, such as a gap, damage or a new field, it returns None and has changed nothing.
        """
        size = self._least
        schema = self._feed.chosen
        runs = self._runs.copy()
        fetch_at = self._fetch_at
        offsets = np.empty(size, np.int64)
        columns: Columns = {}
        filled = 0
        try:
            while filled < size:
                if not runs:
                    runs.append((fetch_at, self._feed.read(fetch_at, self._part.stop)))
                    fetch_at += len(runs[0][1])
                start, records = runs.popleft()
                if not len(records) or self._feed.chosen is not schema:
                    return None
                rows = slice(filled, min(size, filled + len(records)))
                count = rows.stop - filled
                offsets[rows] = np.arange(start, start + count)
                columns = columns or self._empty_batch(self._feed.decode(Records.join([]), offsets[:0]))
                self._feed.decode(records.slice(0, count), offsets[rows], into={k: c[rows] for k, c in columns.items()})
                if count < len(records):
                    runs.append((start + count, records.slice(count, len(records))))
                filled = rows.stop
        except (ExpiredError, CorruptionError, SchemaError):
            return None
        self._runs = runs
        self._buffered = sum(len(records) for _, records in runs)
        self._fetch_at = fetch_at
        self.next = int(offsets[-1]) + 1
        return DecodedBatches(columns, offsets + self._feed.base, [size], [self.next])

    def _empty_batch(self, like: Columns) -> Columns:
        def empty(column: Array) -> Array:
            shape = (self._least, *column.shape[1:])
            return np.empty(shape, object) if column.dtype == object else self._buffers.empty(shape, column.dtype)

        return {key: empty(column) for key, column in like.items()}

    def _fill(self, wait: float) -> bool:
        """Returns whether the buffer has come to hold a batch, which may be the last and a short one."""
        while (needed := self._least - self._buffered) > 0:
            # For a single sample the read itself waits, which saves a round trip.
            until = self._fetch_at + needed if needed > 1 else 0
            end, final = self._part.available(until, wait)
            if final and self._fetch_at >= end:
                break
            if not final and end < until:
                return False
            if not self._fetch(wait) and not self._part.available()[1]:
                return False
            wait = 0.0
        if not self._buffered:
            self.next = self._fetch_at
            self.done = True
        return not self.done

    def last_mark(self) -> Mark:
        return Mark(self.next)

    def _fetch(self, wait: float) -> bool:
        """Buffers one run of records, or moves past a gap. Returns whether it did either."""
        try:
            records = self._feed.read(self._fetch_at, self._part.stop, wait)
        except ExpiredError as error:
            by_retention = self._feed.gap(error)[0] == 0
            if self._share.skips_gaps:
                report_gap(self._feed, error.start, error.stop)
            elif by_retention and self._runs:  # the buffered records are too few for a batch, and are deleted too
                start = self._runs[0][0]
                message = f"{self._feed}: retention has deleted offsets {start} up to {error.stop}"
                raise ExpiredError(message, start, error.stop) from None
            elif by_retention and self._from_oldest:
                self._part.began_at = error.stop
            else:
                raise
            self._fetch_at = min(error.stop, self._part.stop)
            return True
        if count := len(records):
            self._runs.append((self._fetch_at, records))
            self._fetch_at += count
            self._buffered += count
            self._record_bytes = len(records.data) // count
            self._from_oldest = False
        return count > 0

    def _decode(self) -> DecodedBatches | None:
        """Takes whole batches from the buffer. If a record is damaged, takes the batches before it.

        Returns None if it has taken out video frames that are gone instead.
        """
        head = self._runs[0][1]
        allowed = self._sources.chosen.allowance.count
        size = self._share.batch_size or min(len(head), allowed)
        most = self._decode_bytes() * len(head) // len(head.data)
        fitting = min(self._buffered, allowed, most * _TOGETHER if size <= most else size)
        count = min(self._buffered, max(1, fitting // size) * size)
        while True:
            records, offsets = self._peek(count)
            try:
                columns = self._feed.decode(records, offsets)
                break
            except (CorruptionError, FramesGone) as error:
                if isinstance(error, FramesGone) and len(orphans := self._part.skippable(self._share, error)):
                    self._part.report_orphans(self._share, orphans)
                    self._remove(orphans)
                    return None
                good = error.__cause__.index if isinstance(error.__cause__, BadRecord) else count // 2
                count = good - good % self._least
                if not count:
                    raise
        self._drop(count)
        self.next = int(offsets[-1]) + 1
        ends = [*range(size, count, size), count]
        resume_at = [*(offsets[size - 1 : -1 : size] + 1).tolist(), self.next]
        return DecodedBatches(columns, offsets + self._feed.base, ends, resume_at)

    def _peek(self, count: int) -> tuple[Records, Array]:
        """The first `count` buffered records, and their offsets."""
        parts, offsets = [], []
        for start, records in self._runs:
            parts.append(records.slice(0, count))
            offsets.append(np.arange(start, start + len(parts[-1]), dtype=np.int64))
            count -= len(parts[-1])
            if not count:
                break
        return Records.join(parts), np.concatenate(offsets)

    def _remove(self, offsets: Array) -> None:
        """Takes these sorted offsets out of the buffer."""
        kept = []
        for low, high in as_gaps(offsets):
            while low < high:
                start, records = self._runs.popleft()
                stop = start + len(records)
                if start < low:
                    kept.append((start, records.slice(0, low - start)))
                if high < stop:
                    self._runs.appendleft((high, records.slice(high - start, len(records))))
                low = max(low, stop)
        self._runs.extendleft(reversed(kept))
        self._buffered -= len(offsets)

    def _drop(self, count: int) -> None:
        self._buffered -= count
        while count > 0:
            start, records = self._runs.popleft()
            if count < len(records):
                self._runs.appendleft((start + count, records.slice(count, len(records))))
            count -= len(records)
