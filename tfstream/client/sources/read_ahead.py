"""Chooses the ranges that a reader in order asks its daemon for before it needs them. It does no I/O."""

from __future__ import annotations

import functools
from collections import deque

import numpy as np

from tfstream.limits import KIB, MIB
from tfstream.wire import messages_pb2 as pb

_CAUGHT_UP_BYTES = 32 * KIB  # after a smaller answer, the reader has caught up
_BLOCK_BYTES = 4 * MIB
_IN_FLIGHT = 3
_IN_FLIGHT_BYTES = 12 * MIB


class ReadAhead:
    def __init__(self) -> None:
        self._asked: deque[tuple[int, int]] = deque()  # and not yet answered, in order
        self._largest_block = 0  # so far: an older daemon does not say how much it would send

    def at(self, start: int, stop: int) -> tuple[int, int] | None:
        """The next range that was asked for, if it begins at `start` and ends by `stop`."""
        asked = self._asked
        return asked[0] if asked and asked[0][0] == start and asked[0][1] <= stop else None

    def clear(self) -> None:
        self._asked.clear()

    def after(self, start: int, reply: pb.Reply, size: int, end: int) -> list[tuple[int, int]]:
        """The ranges to ask for, up to `end`, now that the read from `start` has brought `size` bytes."""
        asked = self._asked
        count = reply.columns or reply.block.count or reply.HasField("outline")
        following = start + count
        new = []
        if asked and following < (stop := asked.popleft()[1]):  # the daemon stopped short, as at a shard's end
            asked.appendleft((following, stop))
            new.append(asked[0])
        if size < _CAUGHT_UP_BYTES:
            return new
        if size > _BLOCK_BYTES // 2:
            _keep_freed_blocks()
        self._largest_block = max(self._largest_block, size)
        step = max(1, count * min(reply.piece_bytes or self._largest_block, _BLOCK_BYTES) // size)
        most = max(1, min(_IN_FLIGHT, _IN_FLIGHT_BYTES * count // (step * size)))
        while len(asked) < most and (low := asked[-1][1] if asked else following) < end:
            asked.append((low, min(low + step, end)))
            new.append(asked[-1])
        return new


@functools.cache
def _keep_freed_blocks() -> None:
    """glibc keeps up to twice the largest block that was ever freed, and gives the rest back to the kernel.

    With several answers in flight, ZeroMQ would then fault in each one's memory anew. This block is never touched.
    """
    np.empty(_IN_FLIGHT_BYTES + _BLOCK_BYTES, np.uint8)
