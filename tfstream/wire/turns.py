"""Turns for messages that are larger than their producer's window.

ZeroMQ receives a whole message before the daemon can refuse it. So such a message is sent only when its turn has come,
or the daemon's memory would grow with the number of producers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tfstream.limits import MIB

_BYTES = 64 * MIB
TURN_SECONDS = 10.0  # a producer that has stopped holds up the others for at most this long
_Key = TypeVar("_Key", bound=Hashable)


class Turns(Generic[_Key]):
    """First come, first served. `over` says whether a message is durable, or will never come."""

    def __init__(self, over: Callable[[_Key], bool]) -> None:
        self._over = over
        self._waiting: dict[_Key, int] = {}
        self._given: dict[_Key, tuple[int, float]] = {}

    def has(self, key: _Key) -> bool:
        return key in self._given

    def ask(self, key: _Key, size: int) -> None:
        if key not in self._given:
            self._waiting[key] = size

    def give(self, now: float) -> list[_Key]:
        """Ends the turns that are over, and returns the keys whose turn has just come."""
        self._given = {key: turn for key, turn in self._given.items() if now < turn[1] and not self._over(key)}
        used = sum(size for size, _ in self._given.values())
        given = []
        while self._waiting:
            key, size = next(iter(self._waiting.items()))
            if not self._over(key):
                if used and used + size > _BYTES:
                    break
                self._given[key] = (size, now + TURN_SECONDS)
                used += size
                given.append(key)
            del self._waiting[key]
        return given
