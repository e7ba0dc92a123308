"""Bounds the memory of replies that exceed a reader's share.

Those are replies that hold one large record, whole; and any reply, while little is waiting to be sent.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable

from tfstream.limits import KIB, MIB
from tfstream.schema.batch import Array
from tfstream.tfrecord.codec.framing import Records

_MOST_BYTES = 32 * MIB  # or one reply of any size
_SLACK_BYTES = 16 * MIB
_WATCHED_BYTES = 32 * KIB  # the smallest share
_STALLED_SECONDS = 10.0  # ZeroMQ cannot take a reply back, so one that its reader leaves this long stops counting


class ReplyBudget:
    """Any thread may use it. A reply counts until ZeroMQ has sent it, and has let go of its bytes."""

    def __init__(self) -> None:
        self._freed = threading.Condition()  # guards `_replies`
        self._replies: dict[object, tuple[int, float]] = {}  # with its size, and when it stops counting
        self._unsent: dict[int, int] = {}  # the sizes of all but small bodies. Each change is one atomic step

    @property
    def has_slack(self) -> bool:
        unsent = self._unsent
        return len(unsent) * _WATCHED_BYTES < _SLACK_BYTES and sum(unsent.copy().values()) < _SLACK_BYTES

    def watch(self, body: Array) -> None:
        if len(body) > _WATCHED_BYTES and id(body) not in self._unsent:
            self._unsent[id(body)] = len(body)
            weakref.finalize(body, self._unsent.pop, id(body), None).atexit = False

    def spend(self, size: int, read: Callable[[], Records], *, wait: bool) -> Records | None:
        """Calls `read` once there is room for `size` bytes. Without `wait`, gives None if there is no room now."""
        reply = object()
        with self._freed:
            while (seconds := self._seconds_until_room(size)) > 0:
                if not wait:
                    return None
                self._freed.wait(seconds)
            self._replies[reply] = size, time.monotonic() + _STALLED_SECONDS
        try:
            records = read()
        except BaseException:
            self._free(reply)
            raise
        weakref.finalize(records.data, self._free, reply).atexit = False
        return records

    def _seconds_until_room(self, size: int) -> float:
        """0 if there is room. Otherwise the time after which that may change, even if no reply is sent."""
        now = time.monotonic()
        # A copy, since a garbage collection may call `_free` on this thread.
        counted = [reply for reply in self._replies.copy().values() if reply[1] > now]
        if not counted or size + sum(used for used, _ in counted) <= _MOST_BYTES:
            return 0.0
        return min(until for _, until in counted) - now

    def _free(self, reply: object) -> None:
        with self._freed:
            del self._replies[reply]
            self._freed.notify_all()
