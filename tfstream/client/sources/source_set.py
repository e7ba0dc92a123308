"""One stream name at one or many sources, as decoded columns under one schema.

With many sources no call blocks for long: a source that does not answer is left to a thread
until it does, and nobody else touches it meanwhile.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.client.arguments import field_names
from tfstream.client.sources.opening import PATIENCE, list_streams, open_source
from tfstream.client.waiting import Wait, log
from tfstream.errors import BadArgument, CorruptionError, Error, ExpiredError, SchemaError, StorageError, Timeout
from tfstream.schema.batch import Array, Columns
from tfstream.schema.field import is_text
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import check_name
from tfstream.store.source import Source
from tfstream.store.state import StreamState
from tfstream.tfrecord.codec.decoder import Allowance, Decoder
from tfstream.tfrecord.codec.framing import BadRecord, Records
from tfstream.tfrecord.codec.scattered import Picker, Scattered
from tfstream.tfrecord.discovery.paths import PathLike

OFFSET_BITS = 48  # in a batch's offsets; the bits above them hold the source's place in its list
MOST_SOURCES = 1 << 15
FETCH_BYTES = limits.MIB
DOWN_AFTER = 3.0
LEAST_TIMEOUT = 1.0  # however short the caller's wait for samples, a healthy source needs a moment to answer


class Widened(Exception):
    """A field joined while samples were fetched, so that fewer of them may be affordable."""


class SourceSet:
    """The sources of one reader. `schema` holds the chosen fields, once any source has shown the stream."""

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        stream: str,
        fields: str | Iterable[str] | None = None,
        keys: PathLike | None = None,
        timeout: float | None = None,
        patience: float | None = None,
        *,
        mapped: bool = True,
    ) -> None:
        """A source has `timeout` seconds for any answer, and `patience` for its first: 10 if neither is given."""
        addresses = list(source) if isinstance(source, list | tuple) else [source]
        if not 0 < len(addresses) <= MOST_SOURCES or not all(isinstance(a, str | os.PathLike) for a in addresses):
            raise BadArgument(f"a source is a reader address, a root, a URL or a list of those, got {source!r:.200}")
        if keys is not None and not isinstance(keys, str | os.PathLike):
            raise BadArgument(f"keys is the path of a key file, got a {type(keys).__name__}")
        self.stream = check_name(stream)
        self.many = len(addresses) > 1
        self.view = View(fields)
        self._keys = keys
        self._mapped = mapped
        self._timeout = timeout
        self._patience = PATIENCE if timeout is None and patience is None else patience
        self._grace = LEAST_TIMEOUT
        if self.many:
            self._timeout = DOWN_AFTER if timeout is None else min(timeout / 2, DOWN_AFTER)
            self._patience = None
            self._grace = min(LEAST_TIMEOUT, DOWN_AFTER)
        self.all = [Feed(self.open(a), str(a), stream, index, self.view) for index, a in enumerate(addresses)]
        self.view.feeds = self.all
        self.asked = self.all[0]
        self._contacted = not self.many
        self.close = weakref.finalize(self, _close, self.all)
        self.close.atexit = False

    def __iter__(self) -> Iterator[Feed]:
        return iter(self.all)

    def __len__(self) -> int:
        return len(self.all)

    def __str__(self) -> str:
        return f"stream {self.stream} at {len(self)} sources" if self.many else str(self.all[0])

    def open(self, address: Any) -> Source:
        return open_source(
            address,
            self.stream,
            keys=self._keys,
            timeout=self._timeout,
            patience=self._patience,
            grace=self._grace,
            mapped=self._mapped,
        )

    def contact(self) -> None:
        """The first time, calls all of many sources at once, so that those which are down cost one wait in all."""
        if not self.close.alive:
            raise BadArgument(f"{self} was closed here. Open it again")
        if not self._contacted:
            self._contacted = True
            probes = {feed: feed.probe() for feed in self if not feed.source.is_local}
            deadline = time.monotonic() + max(self._timeout or 0, self._grace)
            for feed, tried in probes.items():
                tried.wait(max(0.0, deadline - time.monotonic()))
                if not feed.up():
                    feed.report()

    def lose(self, feed: Feed, error: Timeout) -> None:
        """Goes on without a source that did not answer, if there are others."""
        if not self.many:
            raise error
        feed.report()
        feed.probe()

    def describe(self, what: str) -> str:
        """What a wait is for, with the sources that are down."""
        down = [feed.address for feed in self if not feed.up()]
        return f"{what} (no answer from {', '.join(down):.400})" if down else what

    def missing(self) -> StorageError:
        if self.many:
            return StorageError(f"none of the {len(self)} sources has a stream {self.stream}")
        address = self.all[0].address
        try:
            names = list_streams(address, keys=self._keys)
        except Error as error:
            return StorageError(f"there is no {self}: {error}")
        others = f"Its streams are {', '.join(names):.400}" if names else "It has no streams yet"
        return StorageError(f"there is no {self}. {others}")

    def gather(self, offsets: Array, in_order: bool = False, planned: Schema | None = None) -> Columns:
        """The samples at a batch's `offsets`. If a source fails, `self.asked` is that source.

        Raises `Widened` rather than decode them under another schema than the one that was `planned` for.
        """
        if not self.many:
            records = self.asked.take(offsets, in_order)
            self.view.expect(planned)
            return self.asked.decode(records, offsets)
        owners = offsets >> OFFSET_BITS
        order = np.argsort(owners, kind="stable")
        taken = []
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            feed = self.asked = self.all[owners[rows[0]]]
            own = offsets[rows] - feed.base
            taken.append((feed, feed.take(own, in_order), own))
        # Decoding waits for the last answer, which may have added a field.
        self.view.expect(planned)
        parts = []
        for feed, records, own in taken:
            self.asked = feed  # records in a mapped shard can turn out to be gone as late as this
            parts.append(feed.decode(records, own))
        columns = join(parts)
        back = np.argsort(order)
        return {key: column[back] for key, column in columns.items()}


class View:
    """The fields that a reader gives: those chosen, of all that its sources have."""

    def __init__(self, fields: str | Iterable[str] | None) -> None:
        self.fields = field_names(fields)
        self.feeds: list[Feed] = []
        self.whole: Schema | None = None
        self.schema = Schema(())
        self.allowance = Allowance(self.schema)
        self.identities: dict[bytes, Feed] = {}
        self._varies = True
        self._record_bytes = 0.0
        self._count = 0

    def include(self, feed: Feed, state: StreamState) -> None:
        """Adds a source's fields. Before a chosen field is called missing, all other sources are asked for it."""
        whole = self._merged(self.whole, feed, state)
        if whole is self.whole:
            return
        try:
            schema = whole if self.fields is None else whole.select(self.fields)
        except SchemaError:
            whole, schema = self._search(whole, [other for other in self.feeds if other is not feed])
        self.whole, self.schema, self.allowance = whole, schema, Allowance(schema)
        self._varies = any(None in f.shape or is_text(f) or f.encoding for f in whole.fields.values())

    def _search(self, whole: Schema, others: list[Feed]) -> tuple[Schema, Schema]:
        for other in others:
            if (state := other.peek()) is not None:
                whole = self._merged(whole, other, state)
        try:
            return whole, whole.select(self.fields or ())
        except SchemaError as error:
            if down := [other.address for other in others if not other.up()]:
                raise SchemaError(f"{error} (no answer from {', '.join(down):.400})") from None
            raise error from None

    def _merged(self, whole: Schema | None, feed: Feed, state: StreamState) -> Schema:
        twin = self.identities.setdefault(state.identity, feed)
        if twin is not feed:
            raise BadArgument(f"{twin.address} and {feed.address} hold the very same stream. List only one of them")
        if whole is None or len(self.identities) == 1:
            return state.schema
        try:
            state.schema.extend(whole)
            return whole.extend(state.schema)
        except SchemaError as error:
            raise SchemaError(f"{feed} does not match the other sources: {error}") from None

    def expect(self, schema: Schema | None) -> None:
        if schema is not None and schema is not self.schema:
            raise Widened

    def measure(self, sizes: Array) -> None:
        self._record_bytes = max(float(sizes.mean() if self._varies else sizes[0]), 0.9 * self._record_bytes)
        self._count = len(sizes)

    def affordable(self) -> int:
        """How many samples to ask for at once. Where sizes vary, the last ones say little about the next."""
        if not self._record_bytes:
            return 1
        count = min(max(1, int(FETCH_BYTES / self._record_bytes)), self.allowance.count)
        return min(count, 4 * self._count, 1024) if self._varies else count


class Feed:
    """One source. `state` is the last that it showed, and may be read while it is down."""

    def __init__(self, source: Source, address: str, stream: str, index: int, view: View) -> None:
        self.source = source
        self.address = address
        self.index = index
        self.base = index << OFFSET_BITS
        self.state: StreamState | None = None
        self._stream = stream
        self._view = view
        self._keys: list[str] | None = None
        self._record_bytes = 0
        self._decoder: tuple[Schema, Decoder, Picker] | None = None
        self._probe: threading.Thread | None = None
        self._probing = False
        self._reported = False
        self._closed = False

    def __str__(self) -> str:
        return f"stream {self._stream} at {self.address}"

    def refresh(self, until: int = 0, wait: float = 0.0) -> StreamState | None:
        self.source.refresh(until, wait)
        self._adopt()
        return self.state

    def peek(self) -> StreamState | None:
        """The state of one of many sources, if it answers. It is not taken over."""
        if not self.up():
            return None
        try:
            return self.source.refresh()
        except Timeout:
            self.report()
            self.probe()
            return None

    def read(self, start: int, stop: int, wait: float = 0.0, needed: int = 1) -> Records:
        """A root or an archive gives the `needed` records of a large batch in one piece, which saves joining them."""
        size = needed * self._record_bytes
        while True:
            if size > FETCH_BYTES // 2:
                records = self.source.read(start, stop, self._keys, wait, max_bytes=2 * size, max_count=needed)
            else:
                records = self.source.read(start, stop, self._keys, wait)
            if not self._adopt():
                self._record_bytes = len(records.data) // (len(records) or 1)
                return records

    def take(self, offsets: Array, in_order: bool) -> Records | Scattered:
        """Offsets `in_order` are worth reading ahead of. Others are best left where they are, if that is a root."""
        while True:
            found = None if in_order else self.source.scatter(offsets)
            records = found or self.source.take(offsets, self._keys)
            if not self._adopt():
                self._view.measure(records.sizes)
                return records

    def decode(self, records: Records | Scattered, offsets: Array) -> Columns:
        schema = self._view.schema
        if self._decoder is None or self._decoder[0] is not schema:
            decoder = Decoder(schema)
            self._decoder = schema, decoder, Picker(decoder)
        try:
            picked = self._decoder[2].decode(records)
            columns = self._decoder[1].decode(picked) if isinstance(picked, Records) else picked
        except BadRecord as error:
            raise CorruptionError(
                f"{self}: the sample at offset {offsets[error.index]} is damaged: {error}. "
                "`tfstream verify` shows the extent, and `tfstream repair` saves the rest"
            ) from error
        self._view.allowance.measure(columns)
        return columns

    def offset_at(self, when: datetime) -> int:
        return self.source.offset_at(max(0, min(round(when.timestamp() * 1e6) * 1000, 2**63 - 1)))

    def start_at(self, when: datetime) -> int:
        """As `offset_at`, but raises `ExpiredError` if retention has deleted a sample that was stored since `when`."""
        offset = self.offset_at(when)
        first = self.source.state.first if self.source.state else 0
        if offset < first:
            raise ExpiredError(
                f"{self}: retention has deleted the offsets below {first}, and some of them were stored since {when}. "
                "Start at that offset, or at a later time",
                offset,
                first,
            )
        return offset

    def gap(self, error: ExpiredError) -> tuple[int, int]:
        """The offsets that `error` shows to be gone. They start at 0 if it was retention that took them."""
        state = self.refresh()
        first = state.first if state else 0
        return (0, max(first, error.stop)) if error.start < first else (error.start, error.stop)

    def _adopt(self) -> bool:
        """Takes over the source's state. True if the last answer may lack a chosen field that it announced."""
        state, keys = self.source.state, self._keys
        if state is self.state:
            return False
        if state is not None and (self.state is None or len(state.schema) != len(self.state.schema)):
            self._view.include(self, state)
            if self._view.fields is not None:
                self._keys = [key for key in self._view.schema.fields if key in state.schema.fields] or None
        self.state = state
        return keys is not None and keys != self._keys

    def up(self) -> bool:
        if self._probe is None:
            return True
        if self._probing:
            if not self._probe.is_alive() and self._probing:  # the thread stayed behind in a fork
                self.probe()
            return False
        if self._reported:
            log.warning("tfstream: %s answers again", self)
        self._probe, self._reported = None, False
        return True

    def report(self) -> None:
        self._reported = True
        log.warning("tfstream: %s is down: it does not answer. It is tried until it does", self)

    def probe(self) -> threading.Event:
        """Calls the source in a thread until it answers. The event is set once the first call has ended."""
        tried = threading.Event()
        self._probing = True
        self._probe = threading.Thread(target=self._call_until_answered, args=[tried], name="tfstream-probe")
        self._probe.daemon = True
        self._probe.start()
        return tried

    def _call_until_answered(self, tried: threading.Event) -> None:
        wait = Wait(None)
        while not self._closed:
            try:
                self.source.refresh()
            except Timeout:
                tried.set()
                wait.check(f"{self}, which is down")
                time.sleep(0.1)
                continue
            except (Error, OSError):
                pass  # the reader's own next call meets it again, and raises it
            break
        self._probing = False
        tried.set()
        if self._closed:
            self.source.close()

    def close(self) -> None:
        self._closed = True
        if not self._probing:
            self.source.close()


def _close(feeds: list[Feed]) -> None:
    for feed in feeds:
        feed.close()


def join(parts: Sequence[Columns]) -> Columns:
    return parts[0] if len(parts) == 1 else {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
