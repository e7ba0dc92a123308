"""The requests that the reader loop has taken and not yet answered, and the bound on their memory."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tfstream.daemon.readers.read_requests import OpenRecord
from tfstream.limits import KIB, MIB
from tfstream.schema.rows import Buffer
from tfstream.store.state import StreamState
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.flow_control import fits_fair_share

_MOST_BYTES = 32 * MIB
LEAST_COST = 2 * KIB  # what even the smallest request counts as


@dataclass(frozen=True, eq=False)
class OpenRequest:
    peer: bytes
    user: str
    request: pb.Request
    kind: str
    body: Buffer
    cost: int  # in bytes
    until: int  # the end that it waits for
    deadline: float
    opened: OpenRecord | None  # from the reader's last reply

    def is_early(self, state: StreamState | None, *, if_unknown: bool) -> bool:
        """Whether the request should still wait, for a stream in this state."""
        if time.monotonic() >= self.deadline:
            return False
        if state is None:
            return if_unknown
        return not state.reaches(self.until) and self.request.identity in (b"", state.identity)

    def sharing_key(self) -> tuple[Any, ...]:
        """Held requests with the same key get the same reply."""
        asked = self.request
        known = asked.identity, asked.fields, asked.terms
        return (
            self.user,
            self.kind,
            self.until,
            known,
            asked.takes_outline,
            asked.read.columns,
            asked.read.stop,
            *asked.read.keys,
        )


class OpenRequests:
    """Only the loop's thread uses it."""

    def __init__(self) -> None:
        self._ids: set[tuple[bytes, int]] = set()  # each with its peer
        self._bytes = 0
        self._bytes_of: Counter[str] = Counter()  # by stream

    def has(self, peer: bytes, request_id: int) -> bool:
        return (peer, request_id) in self._ids

    def has_room(self, stream: str, cost: int) -> bool:
        """Past the bound, a stream with few open requests is still served: a hung stream must not lock out the rest."""
        total = self._bytes + cost
        own = self._bytes_of[stream] + cost
        return total <= 2 * _MOST_BYTES and fits_fair_share(own, total, _MOST_BYTES, len(self._bytes_of) + 1)

    def add(self, asked: OpenRequest) -> None:
        self._ids.add((asked.peer, asked.request.id))
        self._count(asked.request.stream, asked.cost)

    def remove(self, asked: OpenRequest) -> None:
        self._ids.remove((asked.peer, asked.request.id))
        self._count(asked.request.stream, -asked.cost)

    def _count(self, stream: str, cost: int) -> None:
        self._bytes += cost
        if left := self._bytes_of.pop(stream, 0) + cost:
            self._bytes_of[stream] = left
