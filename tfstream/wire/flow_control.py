"""Bounds the bytes that producers keep in the daemon's memory, so that a stream whose disk hangs stops no other.

Each producer that is sending gets a window from a shared total. A message that is larger than that needs a turn.
"""

from __future__ import annotations

import time
from collections import Counter

from tfstream import limits
from tfstream.store.write.commit_log import Log
from tfstream.wire.peers import Session
from tfstream.wire.turns import Turns

_CREDIT_BYTES = 48 * limits.MIB  # shared among the producers that are sending
_LARGEST_WINDOW = 32 * limits.MIB
_SMALLEST_WINDOW = 16 * limits.KIB
_BUFFER_BYTES = 96 * limits.MIB  # for producers that do not keep to their windows, and disks that hang
_HUNG_SECONDS = 10.0  # a commit that takes longer counts as hung
_HUNG_BYTES = 160 * limits.MIB  # a larger commit gets more time, in proportion


class FlowControl:
    """All fields belong to the ingest thread."""

    def __init__(self) -> None:
        self.turns: Turns[Session] = Turns(lambda session: session.log)
        self.sending: set[Session] = set()  # since the last `tick`
        self._sent_before: set[Session] = set()  # between the last two
        self._buffered: dict[Log, int] = {}  # the logs that have bytes which are not durable yet
        self.buffered_bytes = 0
        self._hung_bytes = 0  # the part of those that belongs to hung streams, as of the last `tick`

    @property
    def backlog_bytes(self) -> int:
        """The bytes that wait for a working disk. Throttling readers would not help a hung stream."""
        return self.buffered_bytes - self._hung_bytes

    def window(self) -> int:
        share = _CREDIT_BYTES // max(1, len(self.sending), len(self._sent_before))
        return max(_SMALLEST_WINDOW, min(_LARGEST_WINDOW, share))

    def has_room(self, stream: Log, size: int) -> bool:
        """Whether a message that has no turn may be taken."""
        if not self.buffered_bytes or self.buffered_bytes + size <= _BUFFER_BYTES:
            return True
        self.count(stream)
        buffered = Counter(self._buffered)
        for session, size_of_turn in self.turns.awaiting_disk():  # turns have a bound of their own
            buffered[session.log] = max(0, buffered[session.log] - size_of_turn)
        streams = len(self._buffered) + (stream not in self._buffered)
        return fits_fair_share(buffered[stream] + size, buffered.total() + size, _BUFFER_BYTES, streams)

    def count(self, stream: Log) -> None:
        """Call when the stream's buffered bytes may have changed."""
        size = stream.buffered_bytes
        self.buffered_bytes += size - self._buffered.pop(stream, 0)
        if size:
            self._buffered[stream] = size

    def tick(self) -> None:
        """Call about once a second."""
        self._sent_before = self.sending
        self.sending = set()
        self._hung_bytes = sum(size for stream, size in self._buffered.items() if is_hung(stream))

    def leave(self, session: Session) -> None:
        self.turns.cancel(session)
        self.sending.discard(session)
        self._sent_before.discard(session)

    def forget(self, stream: Log) -> None:
        self.buffered_bytes -= self._buffered.pop(stream, 0)
        self._hung_bytes = min(self._hung_bytes, self.buffered_bytes)


def fits_fair_share(own: int, total: int, bound: int, streams: int) -> bool:
    """Past the bound, a stream's `own` bytes may still fill an equal share: a hung stream must not stop the rest."""
    return total <= bound or own <= bound // streams


def is_hung(stream: Log) -> bool:
    since = stream.busy_since
    return since is not None and time.monotonic() - since > _HUNG_SECONDS * max(1, stream.buffered_bytes / _HUNG_BYTES)


def has_left_memory(session: Session, end: int) -> bool:
    """Whether the samples below `end` are durable or dropped. Those of a hung stream count as buffered instead."""
    return session.seat.durable >= end or not session.log.holds(session.seat) or is_hung(session.log)
