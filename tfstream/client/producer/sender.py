"""The state behind a `Producer`. It keeps every sample until the target has it on disk.

A `Sender` outlives a `Producer` that is dropped unclosed, so that its timer can flush and close it. These may call it:

    the caller's threads    everything. `Producer.send` adds a row to `buffer` with no lock: see `row_buffer`
    the timer thread        `serve` when callers have gone quiet; `seal`, a flush and `release` for an orphan
    a signal handler        everything, possibly in the middle of another call: see `interrupted`
    the signal watcher      `seal`, a flush and `release`, if the main thread is stuck in C code
    exit hooks              a flush; then `seal`, another flush and `release`
    the garbage collector   `orphan`, on any thread
    a child of `fork`       `detach`, while it has no other thread

`lock` is never held during a wait for the target. It is reentrant, so that a signal handler cannot deadlock on it.
"""

from __future__ import annotations

import copy
import enum
import itertools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.client.producer import exit_hooks
from tfstream.client.producer.flushing import flush_while_progressing
from tfstream.client.producer.row_buffer import RowBuffer
from tfstream.client.producer.schema_handshake import SchemaHandshake
from tfstream.client.producer.spool import Spool
from tfstream.client.producer.timer import SenderTimer
from tfstream.client.producer.video import VideoPacker
from tfstream.client.transport.ingest_channel import IngestChannel, Link, link_to
from tfstream.client.waiting import from_signal_handler
from tfstream.errors import Error, RefusedError
from tfstream.schema.packer import Packer
from tfstream.schema.rows import Buffer
from tfstream.schema.schema import Schema
from tfstream.store.policy import Policy
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire.ingest_client import Outbox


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
    (SenderState.UNCONNECTED, SenderEvent.CONNECT): SenderState.AGREEING,
    (SenderState.UNCONNECTED, SenderEvent.SEAL): SenderState.CLOSING,
    (SenderState.AGREEING, SenderEvent.AGREE): SenderState.SENDING,
    (SenderState.AGREEING, SenderEvent.SEAL): SenderState.CLOSING,
    (SenderState.AGREEING, SenderEvent.FORK): SenderState.UNCONNECTED,
    (SenderState.SENDING, SenderEvent.SEAL): SenderState.CLOSING,
    (SenderState.SENDING, SenderEvent.FORK): SenderState.UNCONNECTED,
    (SenderState.CLOSING, SenderEvent.RELEASE): SenderState.CLOSED,
}
TRANSITIONS = {pair: _CHANGES.get(pair, pair[0]) for pair in itertools.product(SenderState, SenderEvent)}
"""The next state, by state and event.

An event that `_CHANGES` does not list leaves the state as it is. It is not an error, because events race: one thread
may close a producer while another agrees its schema.
"""


@dataclass(frozen=True)
class SenderSettings:
    """A producer's arguments, once they are checked."""

    target: PathLike
    stream: str
    keys: PathLike | None
    policy: Policy
    buffer_bytes: int
    drops: bool
    spool: Path | None
    spool_bytes: int
    timeout: float | None  # of `send` and `flush`
    stall_timeout: float | None  # of the first contact and `close`: the seconds that may pass with no progress
    gather_seconds: float = 0.0  # see `gather_for`
    video_bytes: int = 2 * limits.GIB
    name: str = ""

    def link(self, place: PathLike) -> Link:
        return link_to(place, self.stream, self.keys, self.policy)


class Sender:
    def __init__(self, settings: SenderSettings, declared: Schema, producer_id: bytes) -> None:
        # Any thread may read these two. Each is replaced in one step, with no lock.
        self.settings = settings
        self.state = SenderState.UNCONNECTED
        self._reset(declared, producer_id)
        exit_hooks.watch(self)

    def _reset(self, declared: Schema, producer_id: bytes) -> None:
        """Makes all that belongs to one process. A child of `fork` needs new locks too, as it may inherit them held."""
        # Guarded by `lock`, as are the calls of `channel`. Counters may be read without it.
        self.lock = threading.RLock()
        self.outbox = Outbox(self.settings.stream, producer_id)
        self.outbox.name = self.settings.name
        self.buffer = RowBuffer(self.outbox)

        self.handshake = SchemaHandshake(self, declared)  # constant; it has a lock of its own

        # Set by `connect`, under the handshake's lock or in the constructor.
        self.channel: IngestChannel | None = None  # `release` clears it, under `_release_lock`
        self.spool: Spool | None = None

        # Set by `start_sending`, under the handshake's lock, and then constant.
        self.packer: Packer | None = None
        self.video: VideoPacker | None = None
        self.row: Callable[[Any], Buffer | None] = self.handshake.first_row  # None if `video` has to make the row

        self.timer = SenderTimer(self)
        self._release_lock = threading.RLock()  # makes a second `release` wait until the first has finished

    def _apply(self, event: SenderEvent) -> None:
        # This needs no lock. An IntEnum hashes in C, so neither a thread nor a signal handler can run in between.
        self.state = TRANSITIONS[self.state, event]

    @property
    def closed(self) -> bool:
        """Whether it refuses samples. It may still be flushing those that it has."""
        return self.state >= SenderState.CLOSING

    @property
    def interrupted(self) -> bool:
        """Under `lock`: whether this is a signal handler that has interrupted a change of the outbox.

        Such a handler leaves the outbox and the channel alone. It may add rows to `buffer`, and flush a copy.
        """
        channel = self.channel
        return self.buffer.unloading or (channel is not None and channel.pumping)

    # UNCONNECTED and AGREEING

    def connect(self) -> IngestChannel:
        """Opens the link and starts the timer. If Ctrl-C ends this early, the next call completes it."""
        channel = self.channel
        if channel is None:
            exit_hooks.watch(self)  # a child of `fork` starts with no senders on its list
            if self.settings.spool is not None:
                self.spool = Spool(self.settings.spool, self.settings, self.outbox)
            link = self.settings.link(self.settings.target) if self.spool is None else self.spool.link
            channel = self.channel = IngestChannel(link, self.outbox, self.lock)
            if self.closed:  # meanwhile, by another thread or a signal handler
                self.release()
                self.require_open()
        if self.state is SenderState.UNCONNECTED:
            self.timer.start()
            self._apply(SenderEvent.CONNECT)
        return channel

    def start_sending(self, packer: Packer, video: VideoPacker | None) -> None:
        # Until a process has freed a larger block, glibc returns each message's memory to the kernel, and the page
        # faults double the cost of sending large samples. This block is freed at once, and none of it is touched.
        np.empty(16 * limits.MIB, np.uint8)
        self.buffer.fields = len(packer.schema)
        self.video = video  # before `packer`, which tells other threads that the schema is settled
        self.packer = packer
        self._apply(SenderEvent.AGREE)
        # Last, so that after Ctrl-C the next `send` returns to the handshake.
        self.row = packer.row if video is None else lambda sample: None

    # SENDING

    def ship(self, row: Buffer) -> None:
        """Called by `send` when the buffer is due, after it has added `row`. Raises if `row` came too late."""
        with self.lock:
            if not self.closed:
                self.serve()
                return
            if not self.interrupted:
                self.buffer.close()
            if row not in self.buffer.rows:
                return
            self.buffer.rows.remove(row)
        self.require_open()

    def serve(self, *, raises: bool = True) -> None:
        """Under `lock`: ships the buffered rows, takes replies, and tells `send` how much it may gather next."""
        outbox, channel, buffer = self.outbox, self.channel, self.buffer
        if channel is None or self.interrupted:
            self.timer.wakeup.set()  # the timer ships the signal handler's rows
            return
        now = monotonic()
        count = len(buffer.rows)
        buffer.unload()  # it leaves no room, so after Ctrl-C the next `send` comes here first
        channel.pump()
        if outbox.finished:
            outbox.fail(outbox.finished_error())
        error = outbox.error or (None if self.spool is None else self.spool.error)
        sending = self.state is SenderState.SENDING
        buffer.reopen(self._room() if sending and error is None else -1, self.timer.next_due(now, count))
        if error is not None and raises and sending:
            raise self.with_count(error) if error is outbox.error else copy.copy(error)

    def _room(self) -> int:
        """How many bytes of rows fit both the next message and `buffer_bytes`."""
        outbox = self.outbox
        assert self.packer is not None and outbox.welcome is not None
        most = outbox.welcome.message_samples * self.packer.layout.head_size
        return min(outbox.message_bytes, most, self.settings.buffer_bytes - outbox.bytes)

    # CLOSING and CLOSED

    def close(self) -> None:
        """Seals, flushes and releases. If it is interrupted, the timer thread finishes the job."""
        if self.state is SenderState.CLOSED:
            return
        releases = False
        try:
            idle = self.seal()
            try:
                flush_while_progressing(self, self.settings.stall_timeout)
            except Error as error:
                releases = idle and not from_signal_handler(error)
                if releases and self.unconfirmed:
                    exit_hooks.note_failed_close()
                raise
            releases = idle
        finally:
            if releases:
                self.release()
            else:
                self.orphan()

    def seal(self) -> bool:
        """Refuses further samples. False if a call that a signal handler has interrupted still needs the channel."""
        with self.lock:
            self._apply(SenderEvent.SEAL)
            if self.interrupted:
                self.buffer.seal()
                return False
            self.buffer.close()
            return True

    def release(self) -> None:
        """Frees the thread, the link and the spool. Call it after `seal`."""
        with self.lock:
            if self.interrupted:
                return
            self.outbox.fail(self.closed_error())  # ends the waits of other threads
        with self._release_lock:
            if self.spool is not None:
                self.spool.stop()
            channel, self.channel = self.channel, None
            self.timer.wakeup.set()
            if channel is not None:
                channel.close()
            if self.video is not None:
                self.video.free()
            self._apply(SenderEvent.RELEASE)
        exit_hooks.forget(self)

    def orphan(self) -> None:
        """Has the timer thread close this sender. It never waits, so the garbage collector may call it."""
        self.timer.orphaned = True
        self.timer.wakeup.set()
        if self.channel is None:
            exit_hooks.forget(self)

    def detach(self) -> None:
        """In a child of `fork`: becomes a new producer, and leaves the parent's samples, sockets and files alone."""
        if self.state is not SenderState.CLOSED:
            self._reset(self.handshake.declared, os.urandom(16))
            self._apply(SenderEvent.FORK)

    # Counts and errors, in any state

    def counts(self) -> tuple[int, int, int, int]:
        """The fields of `Stats`."""
        with self.lock:
            outbox, channel = self.outbox, self.channel
            if channel is not None and not self.interrupted:
                channel.pump()
            confirmed = outbox.confirmed
            if self.spool is not None:
                confirmed = max(0, confirmed - self.spool.undelivered())
            return outbox.number + self.buffer.count, confirmed, outbox.dropped, outbox.bytes + self.buffer.bytes

    @property
    def unconfirmed(self) -> int:
        """How many samples are on neither the target's disk nor the spool's."""
        with self.lock:
            return self.outbox.number + self.buffer.count - self.outbox.confirmed

    def unconfirmed_text(self) -> str:
        count = self.unconfirmed
        return f"{count} sample{'' if count == 1 else 's'} unconfirmed"

    def with_count(self, error: Error) -> Error:
        """If `error` has stopped the outbox, a copy that says how many samples are unconfirmed. Otherwise `error`."""
        if error is not self.outbox.error:
            return error
        error.__traceback__ = None  # its frames would keep a dropped `Producer` alive
        counted = copy.copy(error)
        counted.args = (f"{error} ({self.unconfirmed_text()})",)
        return counted

    def require_open(self) -> None:
        """Call it without `lock`: if the process is ending, it blocks the thread instead of raising."""
        if self.closed:
            exit_hooks.halt_if_ending()
            raise self.closed_error()

    def closed_error(self) -> Error:
        return RefusedError(f"this producer of {self.settings.stream} is closed. Make a new one")
