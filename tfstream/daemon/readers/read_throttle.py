"""Gives ingest priority over catch-up reads: while ingest is busy, they share a fraction of its rate.

The ingest loop calls `worked`, and the reader loop calls `due`. They share one attribute, which is replaced whole.
"""

from __future__ import annotations

from tfstream.limits import MIB
from tfstream.wire import messages_pb2 as pb

_BEHIND_BYTES = 64 * MIB  # a reader that is nearer to the end than this is tailing, and is never throttled
_PERIOD = 0.1
_PAUSE = 0.02  # with nothing received for so long, and nothing left to write, ingest has stopped
_BUSY_SHARE = 0.5
_BACKLOG_BYTES = 16 * MIB
_READ_SHARE = 0.25
_LEAST_RATE = 64 * MIB


def catch_up_bytes(request: pb.Request, reply: pb.Reply, size: int) -> int:
    """`size` for the reply to a read that is far from the stream's end; 0 for any other."""
    if request.HasField("extent"):
        least = request.extent.position + size  # that its record has
        return size if (reply.state.end - request.extent.offset - 1) * least > _BEHIND_BYTES else 0
    if not request.HasField("read") or not reply.block.count:
        return 0
    behind = (reply.state.end - request.read.start) * size // reply.block.count
    return size if behind > _BEHIND_BYTES else 0


class ReadThrottle:
    def __init__(self) -> None:
        self._began = self._busy = 0.0
        self._bytes = 0
        self._writing = False
        self._busy_until = self._heard = 0.0
        self._limit = (0.0, 0.0)  # bytes a second, and until when
        self._free_at = 0.0

    def worked(self, began: float, now: float, size: int, backlog: int) -> None:
        """One round of ingest, which took in `size` bytes and left `backlog` bytes waiting for the disk."""
        self._busy += now - began
        self._bytes += size
        rate = self._limit[0]
        if (elapsed := now - self._began) >= _PERIOD:
            if self._busy > _BUSY_SHARE * elapsed or backlog > _BACKLOG_BYTES:
                rate = max(_LEAST_RATE, _READ_SHARE * self._bytes / elapsed)
                self._busy_until = now + 3 * _PERIOD
            self._began = now
            self._busy = self._bytes = 0
        if size or self._writing:  # producers that waited for the disk need a moment to send again
            self._heard = now
        self._writing = backlog > 0
        self._limit = rate, self._busy_until if backlog else min(self._busy_until, self._heard + _PAUSE)

    @property
    def until(self) -> float:
        """When the throttle ends, unless ingest goes on."""
        return self._limit[1]

    def due(self, size: int, now: float) -> float:
        """When a catch-up reply of this size may be sent."""
        rate, until = self._limit
        if now >= until:
            self._free_at = now
        if now >= until or not size:
            return now
        due = max(now, self._free_at)
        self._free_at = due + size / rate
        return due
