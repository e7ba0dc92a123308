"""Every error that tfstream raises about data, disks and daemons."""

from __future__ import annotations

from tfstream.text import printable

__all__ = [
    "CorruptionError",
    "Error",
    "ExpiredError",
    "RefusedError",
    "SchemaError",
    "StorageError",
    "Timeout",
]


class Error(Exception):
    """The base of all tfstream errors. Its message is safe to print, whatever names it quotes."""

    def __str__(self) -> str:
        message = Exception.__str__(self)
        if "Traceback (most recent call last):\n" in message:  # as when a DataLoader raises its worker's error again
            return "\n".join(map(printable, message.split("\n")))
        return printable(message)


class SchemaError(Error):
    """A value does not fit its field, or two schemas disagree."""


class CorruptionError(Error):
    """Stored or received bytes are damaged."""


class ExpiredError(Error):
    """The samples at offsets `start` up to `stop` are gone: retention deleted them, or damage lost them."""

    def __init__(self, message: str, start: int = 0, stop: int = 0) -> None:
        super().__init__(message)
        self.start = start
        self.stop = stop


class RefusedError(Error):
    """A request was understood and turned down: a limit, a finished stream, a missing permission."""


class BadArgument(RefusedError, ValueError):
    """A call that cannot work, whatever the stream or the file holds. Users catch it as either of its bases."""


class StorageError(Error):
    """A disk failed or is full, a stream is in use, or it is not the stream that it was."""


class Timeout(Error, TimeoutError):
    """A wait ran out."""


class Busy(Error):
    """Internal: a request can succeed later. The message follows "waiting for"; `reason` labels it in metrics."""

    def __init__(self, message: str, reason: str = "busy") -> None:
        super().__init__(message)
        self.reason = reason
