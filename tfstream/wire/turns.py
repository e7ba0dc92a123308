"""Turns: permits for messages that are larger than their producer's window, and the joining of their pieces.

A turn stands for the daemon's memory. It lasts from the permit until the message is on disk, or will never come. So
that memory does not grow with the number of producers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from tfstream import limits
from tfstream.errors import Busy
from tfstream.schema.batch import Array
from tfstream.schema.rows import Buffer

_SHORT_BYTES = 16 * limits.MIB  # messages up to this size have a line of their own, so they never wait for huge ones
_LINE_BYTES = 48 * limits.MIB  # the turns of one line share this
_AT_ONCE = 2  # turns that a line gives whatever their size: one message arrives while another is written
# A producer loses its turn, or its place in line, after so many seconds of silence:
_PATIENCE = 10.0
_PATIENCE_ALONE = 30.0  # if nobody waits

_Holder = TypeVar("_Holder")


@dataclass(eq=False)
class _Turn(Generic[_Holder]):
    holder: _Holder
    number: int  # the Ping's `sent`
    size: int
    heard: float  # when it was last asked for, or a piece came
    given: bool = False
    rows: Array | None = None  # where the pieces are joined
    first: int = 0  # the number of their first row
    received: int = 0
    stored: Callable[[], bool] | None = None  # set once the message has come: whether it has left the memory


@dataclass
class _Line(Generic[_Holder]):
    waiting: dict[_Holder, _Turn[_Holder]] = field(default_factory=dict)
    given: list[_Turn[_Holder]] = field(default_factory=list)


class Turns(Generic[_Holder]):
    """First come, first served. A holder has one turn for a message to come, and one for each that awaits the disk.

    The messages that one stream is receiving have one of the `_AT_ONCE` places between them. So its producers cannot
    hold up another stream, however slow their links are.
    """

    def __init__(self, stream_of: Callable[[_Holder], object] = lambda holder: holder) -> None:
        self._stream_of = stream_of
        self._lines: tuple[_Line[_Holder], ...] = (_Line(), _Line())
        self._coming: dict[_Holder, _Turn[_Holder]] = {}

    def ask(self, holder: _Holder, number: int, size: int, now: float) -> None:
        turn = self._coming.get(holder)
        if turn is None or (turn.number, turn.size) != (number, size):
            self.cancel(holder)
            self._coming[holder] = self._line(size).waiting[holder] = _Turn(holder, number, size, now)
        elif not turn.given:
            turn.heard = now

    def cancel(self, holder: _Holder) -> None:
        """Ends the turn for the holder's next message, or its wait, and frees the pieces."""
        if (turn := self._coming.pop(holder, None)) is not None:
            line = self._line(turn.size)
            if turn.given:
                line.given.remove(turn)
            else:
                del line.waiting[holder]

    def give(self, now: float) -> Iterator[tuple[_Holder, int]]:
        """Ends the turns that are over. Yields the holder and the number of each turn that has just come."""
        for line in self._lines:
            for turn in line.given[:]:
                if turn.stored is not None:
                    if turn.stored():
                        line.given.remove(turn)
                elif now - turn.heard > (_PATIENCE if line.waiting else _PATIENCE_ALONE):
                    self.cancel(turn.holder)
            for turn in self._next_in(line, now) if line.waiting else ():
                line.given.append(line.waiting.pop(turn.holder))
                turn.given = True
                yield turn.holder, turn.number

    def _next_in(self, line: _Line[_Holder], now: float) -> list[_Turn[_Holder]]:
        """The waiting turns that have room. Silent ones that are met on the way lose their places in line."""
        used = sum(turn.size for turn in line.given)
        receiving = {self._stream_of(turn.holder) for turn in line.given if turn.stored is None}
        writing = sum(turn.stored is not None for turn in line.given)
        passed_over = set()  # streams, whose later turns must not overtake
        chosen = []
        silent = []
        for turn in line.waiting.values():
            stream = self._stream_of(turn.holder)
            fits = used + turn.size <= _LINE_BYTES
            if now - turn.heard > _PATIENCE:
                silent.append(turn.holder)
            elif not fits and len(receiving) + writing >= _AT_ONCE:
                break
            elif stream in passed_over or (not fits and stream in receiving):
                passed_over.add(stream)
            else:
                chosen.append(turn)
                receiving.add(stream)
                used += turn.size
        for holder in silent:
            self.cancel(holder)
        return chosen

    def has(self, holder: _Holder, size: int) -> bool:
        """Whether the holder may send a message of this size."""
        turn = self._coming.get(holder)
        return turn is not None and turn.given and size <= turn.size

    def in_line(self, holder: _Holder) -> bool:
        """Whether the holder waits for a turn, or has one."""
        return holder in self._coming or any(turn.holder is holder for line in self._lines for turn in line.given)

    def awaiting_disk(self) -> Iterator[tuple[_Holder, int]]:
        """The holder and the size of each turn whose message has come."""
        for line in self._lines:
            yield from ((turn.holder, turn.size) for turn in line.given if turn.stored is not None)

    def join(self, holder: _Holder, first: int, size: int, position: int, piece: Buffer, now: float) -> Buffer | None:
        """Adds a piece of `size` bytes of rows, which are numbered from `first`. Returns them once they are whole."""
        if not self.has(holder, size):
            raise Busy("a turn to send a large sample", "gap")
        turn = self._coming[holder]
        if turn.rows is None:
            turn.rows = np.empty(size, np.uint8)
            turn.first = first
        if position > turn.received or (first, size) != (turn.first, len(turn.rows)):
            raise Busy("a large sample to be sent again", "gap")
        if position + len(piece) > turn.received:
            turn.received = position + len(piece)
            turn.rows[position : turn.received] = np.frombuffer(piece, np.uint8)
            turn.heard = now
        return turn.rows.data if turn.received == size else None

    def arrived(self, holder: _Holder, stored: Callable[[], bool]) -> None:
        """Call when a message has come under a turn, which then lasts until `stored`."""
        turn = self._coming.pop(holder)
        turn.rows = None
        turn.stored = stored

    def _line(self, size: int) -> _Line[_Holder]:
        return self._lines[size > _SHORT_BYTES]
