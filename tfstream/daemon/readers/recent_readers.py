"""What the reader loop keeps for a reader between its requests, until the reader has been silent for a while."""

from __future__ import annotations

import math
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tfstream.daemon.readers.open_requests import OpenRequest
from tfstream.daemon.readers.read_requests import OpenRecord

_READER_SECONDS = 15.0
_KEPT_RECORDS = 32  # each has a descriptor. Any other record is opened again for each piece

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class RecentlyUsed(Generic[_Key, _Value]):
    """Values that are dropped once they have not been used for `_READER_SECONDS`."""

    def __init__(self, make: Callable[[_Key], _Value]) -> None:
        self._make = make
        self.entries: OrderedDict[_Key, tuple[_Value, float]] = OrderedDict()  # with their expiry, soonest first

    def use(self, key: _Key) -> _Value:
        value = self.entries[key][0] if key in self.entries else self._make(key)
        self.entries[key] = value, math.ceil(time.monotonic() + _READER_SECONDS)
        self.entries.move_to_end(key)
        return value

    def expire(self, now: float) -> float:
        """Returns the time of the next expiry."""
        while self.entries:
            if (expiry := next(iter(self.entries.values()))[1]) > now:
                return expiry
            self.entries.popitem(last=False)
        return math.inf


@dataclass
class _KeptRecord:
    """Shared by the readers that are fetching one record. It is emptied when newer ones need the descriptor."""

    opened: OpenRecord | None


@dataclass
class _Reader:
    """What is kept for one peer and stream."""

    pins: dict[str, list[object]] = field(default_factory=dict)  # of its last request of each kind
    kept: _KeptRecord | None = None


class RecentReaders(RecentlyUsed[tuple[bytes, str], _Reader]):
    """The key is a peer and a stream. Only the loop's thread changes it."""

    def __init__(self) -> None:
        super().__init__(lambda _: _Reader())
        # By stream and offset, the least recently used first. An entry goes with its last reader.
        self._kept: weakref.WeakValueDictionary[tuple[str, int], _KeptRecord] = weakref.WeakValueDictionary()

    def open_record(self, peer: bytes, stream: str) -> OpenRecord | None:
        """The record that this reader is fetching in pieces, if it is still open."""
        known = self.entries.get((peer, stream))
        return known[0].kept.opened if known and known[0].kept else None

    def answered(self, asked: OpenRequest, pins: list[object], opened: OpenRecord | None) -> None:
        reader = self.use((asked.peer, asked.request.stream))
        reader.kept = None if opened is None else self._keep(asked, opened)
        if asked.kind in ("read", "take", "steps"):
            reader.pins[asked.kind] = pins

    def _keep(self, asked: OpenRequest, opened: OpenRecord) -> _KeptRecord:
        key = asked.request.stream, opened.offset
        kept = self._kept.pop(key, None) or _KeptRecord(opened)
        if asked.kind != "extent":  # it was opened just now, and the stream may have been replaced
            kept.opened = opened
        self._kept[key] = kept
        if len(self._kept) > _KEPT_RECORDS:
            self._kept.pop(next(iter(self._kept))).opened = None
        return kept
