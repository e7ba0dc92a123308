"""The rows that wait to become a message. Every sample passes through here, so their order here numbers them.

`Producer.send` appends without the sender's lock, which would make it a quarter slower. Three rules keep that safe:

- `rows` is always the same list, and rows are moved to the outbox only from its front.
- `room` is only a hint, which racing threads may overrun.
- `send` appends first, and then reads `due`. `seal` clears `due` before `close` takes the last rows. So a `send`
  that comes too late always goes on to `Sender.ship`, which takes its row back.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

from tfstream.schema.rows import Rows
from tfstream.wire.ingest_client import Outbox


class RowBuffer:
    """Call its methods under `Sender.lock`."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.fields = 0  # how many fields each row has; set before the first row comes

        # `Producer.send` uses these three with no lock.
        self.rows: list[Any] = []  # single rows as `bytes`, and `Rows` that each make a whole message
        self.room = -1  # how many bytes `send` may add without asking for admission
        self.due = 0.0  # when to ship the rows, by the monotonic clock

        # Guarded by the lock.
        self.unloading = False
        self._sealed = False  # takes no more rows
        self._closed = False  # sealed, and moves no more rows to the outbox
        # A move to the outbox, noted before it begins. It has happened once the outbox's number differs from this one.
        self._move_number: int | None = None
        self._move_length = 0  # in entries of `rows`

    @property
    def count(self) -> int:
        """How many samples are here, and not yet in the outbox."""
        return sum(entry.count if type(entry) is Rows else 1 for entry in self._waiting())

    @property
    def bytes(self) -> int:
        return sum(len(entry.data if type(entry) is Rows else entry) for entry in self._waiting())

    def put(self, entries: Sequence[Any]) -> bool:
        """Adds all of the entries, or none if the buffer is sealed."""
        if self._sealed:
            return False
        self.rows += entries
        return True

    def unload(self) -> None:
        """Moves the rows to the outbox. If Ctrl-C ends this early, the next call completes it."""
        self.room = -1
        try:
            self.unloading = True
            while self.rows and not self._closed:
                if not self._moved():
                    self._move()
                # No call comes between these two, so KeyboardInterrupt cannot either.
                del self.rows[: self._move_length]
                self._move_number = None
        finally:
            self.unloading = False

    def reopen(self, room: int, due: float) -> None:
        if not self._sealed:
            self.room = room
            self.due = due

    def seal(self) -> None:
        """Makes every later `send` take the lock. Safe in a signal handler that has interrupted `unload`."""
        self._sealed = True
        self.room = -1
        self.due = 0.0

    def close(self) -> None:
        """Unloads for the last time. A row that comes later stays here, until its `send` takes it back."""
        self.seal()
        self.unload()
        self._closed = True

    def copy(self, outbox: Outbox) -> RowBuffer:
        """The same rows, to be unloaded into a copy of the outbox."""
        twin = copy.copy(self)
        twin.rows = list(self.rows)
        twin._outbox = outbox
        return twin

    def _moved(self) -> bool:
        """Whether the front of `rows` is in the outbox already."""
        return self._move_number not in (None, self._outbox.number)

    def _waiting(self) -> list[Any]:
        return [] if self._closed else self.rows[self._move_length if self._moved() else 0 :]

    def _move(self) -> None:
        """Makes one message of the front of `rows`."""
        outbox = self._outbox
        assert outbox.welcome is not None
        front = self.rows[0]
        if type(front) is Rows:
            parts = [front.data]
            count = front.count
        else:
            parts = list(itertools.takewhile(_is_single, self.rows[: outbox.welcome.message_samples]))
            count = len(parts)
        self._move_length = len(parts)
        self._move_number = outbox.number
        outbox.add(parts, count, self.fields)


_is_single = bytes.__instancecheck__  # `isinstance(entry, bytes)`, with no Python call for each row
