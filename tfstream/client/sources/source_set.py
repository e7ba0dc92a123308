"""One stream name at one or many sources, as decoded columns under one schema.

With many sources no call blocks for long: a source that does not answer is left to its probe until it does.
"""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial, reduce

import numpy as np

from tfstream.client.sources.chosen_fields import WHOLE_RECORD_BYTES, ChosenFields, naming_down
from tfstream.client.sources.feed import OFFSET_BITS, Feed
from tfstream.client.sources.opening import PATIENCE, addresses_of, list_streams, open_source
from tfstream.errors import BadArgument, Error, SchemaError, StorageError, Timeout
from tfstream.schema.batch import Array, Columns
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import check_name
from tfstream.store.source import Source
from tfstream.tfrecord.codec.framing import Records
from tfstream.tfrecord.codec.scattered import Scattered
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire.sockets import is_address

DOWN_AFTER = 3.0  # seconds without an answer, after which one of many sources counts as down
LEAST_TIMEOUT = 1.0  # however short the caller's wait for samples, a healthy source needs a moment to answer


class SourceSet:
    """The sources of one reader. `asked` is the feed that was called last, for the handler of its error."""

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
        addresses = addresses_of(source)
        if keys is not None and not isinstance(keys, str | os.PathLike):
            raise BadArgument(f"keys is the path of a key file, got a {type(keys).__name__}")
        self.stream = check_name(stream)
        self.many = len(addresses) > 1
        self.chosen = ChosenFields(fields)
        self._keys = keys
        grace = LEAST_TIMEOUT
        if self.many:
            timeout = DOWN_AFTER if timeout is None else min(timeout / 2, DOWN_AFTER)
            patience = None
            grace = min(LEAST_TIMEOUT, DOWN_AFTER)
        elif timeout is None and patience is None:
            patience = PATIENCE
        self._contact_seconds = max(timeout or 0, grace)
        self.open = partial(open_source, stream=stream, keys=keys, timeout=timeout, patience=patience, grace=grace)
        self.all = [
            Feed(partial(_open, self.open, address, mapped), str(address), stream, index, self.chosen)
            for index, address in enumerate(addresses)
        ]
        self._record_bytes: dict[tuple[str, ...], int] = {}  # of the last fetch of only these keys
        self.chosen.feeds = self.all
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

    def contact(self) -> None:
        """The first time, calls all of many sources at once, so that those which are down cost one wait in all."""
        if not self.close.alive:
            raise BadArgument(f"{self} was closed here. Open it again")
        if not self._contacted:
            self._contacted = True
            probes = {feed: feed.probe.start() for feed in self if not feed.source.is_local}
            deadline = time.monotonic() + self._contact_seconds
            for feed, tried in probes.items():
                tried.wait(max(0.0, deadline - time.monotonic()))
                if not feed.up():
                    feed.probe.report()

    def glimpse(self) -> Schema | None:
        """The fields of all sources, so that a mistaken argument can be refused early.

        None if a source does not answer at once, or has no such stream. Its errors are left to the first read.
        """
        with suppress(Error):
            if self.many:
                self.contact()
                states = [feed.peek() for feed in self]
            else:
                with closing(self.open(self.asked.address, timeout=0, patience=None, mapped=False)) as source:
                    states = [source.refresh()]
            schemas = [state.schema for state in states if state is not None]
            if len(schemas) == len(self):
                return reduce(Schema.extend, schemas)
        return None

    def check(self, fits: Callable[[Schema], None]) -> None:
        """Calls `fits`, which may raise a `SchemaError`, with the fields of all sources, unless none are known yet."""
        refusal = None
        if self.chosen.whole is not None:
            try:
                return fits(self.chosen.whole)
            except SchemaError as error:
                refusal = error  # but another source may have the field, or the stream may have gained it
        if (whole := self.glimpse()) is not None:
            fits(whole)
            for feed in self if refusal else ():
                feed.refresh()
        elif refusal is not None:
            raise refusal

    def lose(self, feed: Feed, error: Timeout) -> None:
        """Goes on without a source that did not answer, if there are others."""
        if not self.many:
            raise error
        feed.mark_down()

    def describe(self, what: str) -> str:
        """What a wait is for, with the sources that are down."""
        return naming_down(what, self)

    def missing(self) -> StorageError:
        if self.many:
            return StorageError(f"none of the {len(self)} sources has a stream {self.stream}")
        address = self.all[0].address
        try:
            names = list_streams(address, keys=self._keys)
        except Error as error:
            return StorageError(f"there is no {self}: {error}")
        listed = f"{', '.join(names):.400}"
        if self._keys is not None and is_address(address):  # a daemon lists only what the key may read
            others = f"This key may read {listed}" if names else "It has no streams that this key may read"
        else:
            others = f"Its streams are {listed}" if names else "It has no streams yet"
        return StorageError(f"there is no {self}. {others}")

    def gather(
        self, offsets: Array, in_order: bool = False, planned: Schema | None = None, keys: tuple[str, ...] | None = None
    ) -> Columns:
        """The samples at a batch's `offsets`. If a source fails, `self.asked` is that source.

        Raises `Widened` rather than decode them under another schema than the one that was `planned` for.
        `keys` limits the result to some of the planned fields.
        """
        if keys is None:
            return self._gather(offsets, in_order, planned, None)
        # A root gives whole records, which may be far larger than these fields. So they are fetched in pieces.
        parts = []
        while len(offsets):
            count = max(1, WHOLE_RECORD_BYTES // self._record_bytes.get(keys, WHOLE_RECORD_BYTES))
            parts.append(self._gather(offsets[:count], in_order, planned, keys))
            offsets = offsets[count:]
        return join(parts)

    def _gather(self, offsets: Array, in_order: bool, planned: Schema | None, keys: tuple[str, ...] | None) -> Columns:
        if not self.many:
            records = self._take(self.asked, offsets, in_order, keys)
            self.chosen.expect(planned)
            return self.asked.decode(records, offsets, keys, in_order)
        owners = offsets >> OFFSET_BITS
        order = np.argsort(owners, kind="stable")
        taken = []
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            feed = self.asked = self.all[owners[rows[0]]]
            own = offsets[rows] - feed.base
            taken.append((feed, self._take(feed, own, in_order, keys), own))
        # Decoding waits for the last answer, which may have added a field.
        self.chosen.expect(planned)
        parts = []
        for feed, records, own in taken:
            self.asked = feed  # records in a mapped shard can turn out to be gone as late as this
            parts.append(feed.decode(records, own, keys, in_order))
        columns = join(parts)
        back = np.argsort(order)
        return {key: column[back] for key, column in columns.items()}

    def _take(self, feed: Feed, offsets: Array, in_order: bool, keys: tuple[str, ...] | None) -> Records | Scattered:
        records = feed.take(offsets, in_order, keys)
        if keys is not None:
            self._record_bytes[keys] = int(records.sizes.max())
        return records


def _open(open_at: Callable[..., Source], address: PathLike, mapped: bool, stream: str) -> Source:
    return open_at(address, stream=stream, mapped=mapped)


def _close(feeds: list[Feed]) -> None:
    for feed in feeds:
        feed.close()


def join(parts: Sequence[Columns]) -> Columns:
    return parts[0] if len(parts) == 1 else {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
