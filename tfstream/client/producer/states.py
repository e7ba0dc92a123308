"""The life cycle of a `Sender`, and so of a `Producer`. No event reopens a sender that has begun to close."""

from __future__ import annotations

import enum


class SenderState(enum.IntEnum):
    UNCONNECTED = enum.auto()  # no link and no thread yet
    AGREEING = enum.auto()  # connected. The first sample that fits settles the schema
    SENDING = enum.auto()
    CLOSING = enum.auto()  # refuses samples, and still delivers those that it has
    CLOSED = enum.auto()  # the link, the spool and the thread are freed


class SenderEvent(enum.IntEnum):
    CONNECT = enum.auto()  # the first `send`, or the constructor if there is a spool
    AGREE = enum.auto()  # the target has accepted the schema
    SEAL = enum.auto()  # `close`, the last exit hook, a fatal signal, or the timer of a dropped producer
    RELEASE = enum.auto()  # the last flush has ended, well or not
    FORK = enum.auto()  # in the child only


_CHANGES = {
    SenderState.UNCONNECTED: {
        SenderEvent.CONNECT: SenderState.AGREEING,
        SenderEvent.SEAL: SenderState.CLOSING,
    },
    SenderState.AGREEING: {
        SenderEvent.AGREE: SenderState.SENDING,
        SenderEvent.SEAL: SenderState.CLOSING,
        SenderEvent.FORK: SenderState.UNCONNECTED,
    },
    SenderState.SENDING: {
        SenderEvent.SEAL: SenderState.CLOSING,
        SenderEvent.FORK: SenderState.UNCONNECTED,
    },
    SenderState.CLOSING: {SenderEvent.RELEASE: SenderState.CLOSED},
    SenderState.CLOSED: {},
}
TRANSITIONS = {state: dict.fromkeys(SenderEvent, state) | changes for state, changes in _CHANGES.items()}
"""The next state, by state and event.

An event that `_CHANGES` does not list leaves the state as it is. It is not an error, because events race: one thread
may close a producer while another agrees its schema.
"""
