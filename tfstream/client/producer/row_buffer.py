"""The rows that wait for their message. Every sample passes through here, so this order decides the samples' numbers.

`send` adds to them without the producer's lock, which would cost a fifth of the call. So `rows` is always the same
list, others take only from its front, and `room` is a hint that a thread may overrun. A sender appends first and then
looks at `due`; `seal` clears `due` before `close` takes the rows. So the sender of a row that comes too late notices.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

from tfstream.schema.rows import Rows
from tfstream.wire.ingest_client import Outbox


class RowBuffer:
    """Its methods are called under the producer's lock."""

    def __init__(self, outbox: Outbox) -> None:
        self.rows: list[Any] = []
        """Single rows as `bytes`, and `Rows` that each make a message of their own."""
        self.room = -1
        """How many bytes of rows `send` may add with no further thought."""
        self.due = 0.0
        """When to ship them, by the monotonic clock."""
        self.unloading = False
        self._outbox = outbox
        self._mixed = False  # whether `rows` may hold a `Rows`
        self._first: int | None = None  # the number of the first row, while rows are on their way to the outbox
        self._moving = 0  # how many entries those are
        self._sealed = False
        self._closed = False

    @property
    def count(self) -> int:
        """How many samples are here, and not yet in the outbox."""
        return sum(entry.count if type(entry) is Rows else 1 for entry in self._waiting())

    @property
    def bytes(self) -> int:
        return sum(len(entry.data if type(entry) is Rows else entry) for entry in self._waiting())

    def put(self, entries: Sequence[Any], *, whole_messages: bool) -> bool:
        """Adds all of the entries, or none if the tray is sealed."""
        if not self._sealed:
            self._mixed |= whole_messages
            self.rows += entries
            return True
        return False

    def unload(self, fields: int) -> None:
        """Moves the rows to the outbox. If Ctrl-C ends this early, the next call completes it."""
        outbox = self._outbox
        self.room = -1
        try:
            self.unloading = True
            while self.rows and not self._closed:
                if self._first is None or self._first == outbox.number:
                    self._move(fields)
                # No call comes between these, so Ctrl-C cannot leave one done without the other.
                del self.rows[: self._moving]
                self._first = None
            if not self.rows:
                self._mixed = False
        finally:
            self.unloading = False

    def reopen(self, room: int, due: float) -> None:
        if not self._sealed:
            self.room = room
            self.due = due

    def seal(self) -> None:
        """Sends every later `send` to the lock. Safe in a signal handler that has interrupted `unload`."""
        self._sealed = True
        self.room = -1
        self.due = 0.0

    def close(self, fields: int) -> None:
        """Unloads for the last time. A row that comes later stays here, for its sender to take back."""
        self.seal()
        self.unload(fields)
        self._closed = True

    def copy(self, outbox: Outbox) -> RowBuffer:
        """The same rows, to be unloaded into a copy of the outbox."""
        twin = copy.copy(self)
        twin.rows = list(self.rows)
        twin._outbox = outbox
        return twin

    def _waiting(self) -> list[Any]:
        moved = self._first is not None and self._first != self._outbox.number
        return [] if self._closed else self.rows[self._moving if moved else 0 :]

    def _move(self, fields: int) -> None:
        outbox = self._outbox
        assert outbox.welcome is not None
        front = self.rows[0]
        if type(front) is Rows:
            self._moving = 1
            self._first = outbox.number
            outbox.add([front.data], front.count, fields)
            return
        singles = self.rows[: outbox.welcome.message_samples]
        if self._mixed:
            singles = list(itertools.takewhile(lambda entry: type(entry) is not Rows, singles))
        self._moving = len(singles)
        self._first = outbox.number
        outbox.add(singles, len(singles), fields)
