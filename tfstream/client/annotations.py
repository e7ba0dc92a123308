"""Counts, reads and adds to the annotations of one stream at one source."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any

from tfstream.client.sources.annotation_source import AnnotationSource
from tfstream.client.sources.feed import Feed
from tfstream.client.sources.opening import PATIENCE
from tfstream.client.waiting import log
from tfstream.errors import BadArgument, Busy, ExpiredError, SchemaError, StorageError, Timeout
from tfstream.schema.arrays import as_array
from tfstream.store.format import annotation
from tfstream.store.format.annotation import Annotation, Value
from tfstream.store.format.layout import annotations_of
from tfstream.store.fs.disk import Disk
from tfstream.store.read.root_source import RootSource
from tfstream.store.write.annotation_log import AnnotationLog

_TURN_SECONDS = 6 * PATIENCE  # on a root, for the other writers
_RECOUNT_SECONDS = 10.0  # far too short for a stream to forget a writer


class Annotations:
    """They are numbered from 0, in the order in which they were stored. Making this object does no I/O."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._source = AnnotationSource(feed.source, feed.open(annotations_of(feed.stream)), str(feed))
        self._log: AnnotationLog | None = None  # on a root
        # Through a daemon, which stores a request that is repeated only once.
        self._process = 0
        self._writer = b""
        self._number = 0
        self._seen = 0  # a count from before the next request. It only has to be recent
        self._recount_at = 0.0

    def count(self) -> int:
        """How many there are now."""
        return self._source.count()

    def read(self, start: int, stop: int) -> list[Annotation]:
        """Those from `start` up to `stop`. One that a repair has given up is logged, and comes with no values."""
        found: list[Annotation] = []
        while (offset := start + len(found)) < stop:
            try:
                found += self._source.read(offset, stop)
            except ExpiredError as gap:
                log.warning("tfstream: %s. Their episodes keep their earlier values", gap)
                found += [(0, {}) for _ in range(offset, min(stop, gap.stop))]
        return found

    def append(self, episode_id: int, values: Mapping[str, Any]) -> None:
        """Stores one annotation, whole or not at all. It is on disk when this returns."""
        if not values:
            raise BadArgument("an annotation needs at least one value, as in annotate(episode_id, success=True)")
        if not -(2**63) <= (episode := int(episode_id)) < 2**64:
            raise BadArgument("an episode's id has 64 bits, and this one has more")
        episode -= (episode >= 2**63) << 64
        text = annotation.dumps({name: _plain(name, value) for name, value in values.items()})
        source = self._feed.source
        if isinstance(source, RootSource):
            self._append_to_root(source, episode, text)
            return
        if self._process != os.getpid():  # a child of `fork` must not use its parent's numbers
            self._process = os.getpid()
            self._writer = os.urandom(16)
        if time.monotonic() >= self._recount_at:
            self._seen = self.count()
            self._recount_at = time.monotonic() + _RECOUNT_SECONDS
        self._number += 1
        source.annotate(self._writer, self._number - 1, self._seen, episode, text)

    def close(self) -> None:
        """Frees the connection and files. A later call opens them again."""
        self._source.close()

    def _append_to_root(self, source: RootSource, episode: int, text: str) -> None:
        if (state := source.refresh()) is None:
            raise StorageError(f"there is no {self._feed}")
        self._log = self._log or AnnotationLog(source.folder, state.identity, Disk(), _TURN_SECONDS)
        try:
            self._log.append([(episode, text)])
        except Busy as error:
            raise Timeout(f"gave up after {_TURN_SECONDS:.0f} s waiting for {error}") from None


def _plain(name: str, value: Any) -> Value:
    """A numpy scalar, or an array or tensor of one element, as Python's own."""
    if value is None or type(value) in (bool, int, float, str):
        return value  # type: ignore[no-any-return]
    try:
        array = as_array(value) if hasattr(value, "dtype") else None
    except SchemaError as error:
        raise BadArgument(f"the annotation {name:.80}: {error}") from None
    if array is not None and array.size == 1 and array.dtype.kind not in "mM":
        # By its shortest digits, so that a float32 0.7 meets the condition `>= 0.7`.
        return float(str(array.flat[0])) if array.dtype.kind == "f" else array.item()
    return value  # type: ignore[no-any-return]
