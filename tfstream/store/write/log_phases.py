"""The life cycle of a `Log`. A pair that `TRANSITIONS` lacks cannot happen."""

from __future__ import annotations

from enum import Enum, auto


class LogPhase(Enum):
    OPENING = auto()  # taking the stream's lock, and recovering for the first time
    WRITING = auto()  # taking and committing samples
    FINISHING = auto()  # taking no more samples: the stream's end is queued or durable
    RECOVERING = auto()  # a write or the encoder failed; recovery is tried again with backoff
    RELEASING = auto()  # sealing the last shards before the lock is released
    CLOSED = auto()


class LogEvent(Enum):
    RECOVERED = auto()
    FINISH = auto()  # a client asked for it, or recovery found a finished stream
    FAIL = auto()  # an error that may pass
    STOP = auto()  # the log was closed, or met an error that will not pass
    RELEASED = auto()


TRANSITIONS = {
    (LogPhase.OPENING, LogEvent.RECOVERED): LogPhase.WRITING,
    (LogPhase.OPENING, LogEvent.FAIL): LogPhase.RECOVERING,
    (LogPhase.OPENING, LogEvent.STOP): LogPhase.RELEASING,
    (LogPhase.WRITING, LogEvent.FINISH): LogPhase.FINISHING,
    (LogPhase.WRITING, LogEvent.FAIL): LogPhase.RECOVERING,
    (LogPhase.WRITING, LogEvent.STOP): LogPhase.RELEASING,
    (LogPhase.FINISHING, LogEvent.FAIL): LogPhase.RECOVERING,
    (LogPhase.FINISHING, LogEvent.STOP): LogPhase.RELEASING,
    (LogPhase.RECOVERING, LogEvent.RECOVERED): LogPhase.WRITING,
    (LogPhase.RECOVERING, LogEvent.FAIL): LogPhase.RECOVERING,
    (LogPhase.RECOVERING, LogEvent.STOP): LogPhase.RELEASING,
    (LogPhase.RELEASING, LogEvent.RELEASED): LogPhase.CLOSED,
}
