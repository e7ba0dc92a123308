"""The state behind a `Producer`: it keeps every sample until the target has it on disk.

It outlives a `Producer` that is dropped unclosed, so that its thread can flush and close it.

The caller's own `send` ships what is due and takes acknowledgements. A thread would starve beside a busy simulation, so
the one thread here only covers for a caller that has gone quiet.

`lock` guards the tray, the outbox and the channel. It is reentrant, so a signal handler gets in while the call that it
interrupted is changing them. Such a handler only adds to the tray, and flushes a copy of the outbox.
"""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from tfstream import limits
from tfstream.client.producer import exit_hooks, signals
from tfstream.client.producer.row_buffer import RowBuffer
from tfstream.client.producer.schema_handshake import SchemaHandshake
from tfstream.client.producer.spool import Spool
from tfstream.client.transport.ingest_channel import IngestChannel, link_to, pause_after
from tfstream.client.waiting import Flag, Wait, from_signal_handler
from tfstream.errors import Error, RefusedError, Timeout
from tfstream.schema.packer import Packer, too_large
from tfstream.schema.rows import Rows
from tfstream.schema.schema import Schema
from tfstream.store.policy import Policy
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire.ingest_client import Outbox

_LINGER = 0.002
_FEW_ROWS, _FEW_BYTES = 64, 256 * limits.KIB  # a larger batch is worth a message of its own
_FAST_ROWS = 200  # in one linger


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
    timeout: float | None
    """Of `send` and `flush`."""
    patience: float | None
    """Of the first contact and of `close`."""


class Sender:
    def __init__(self, settings: SenderSettings, declared: Schema, producer_id: bytes) -> None:
        self.settings = settings
        self.closed = False
        """Whether it refuses samples. It may still be flushing those that it has."""
        self._released = False
        self._start_afresh(declared, producer_id)
        exit_hooks.watch(self)

    def detach(self) -> None:
        """In a child of `fork`: becomes a new producer, and leaves the parent's samples, sockets and files alone."""
        if not self._released:
            self._start_afresh(self._agreement.declared, os.urandom(16))

    def _start_afresh(self, declared: Schema, producer_id: bytes) -> None:
        self.lock = threading.RLock()
        self.outbox = Outbox(self.settings.stream, producer_id)
        self.tray = RowBuffer(self.outbox)
        self.packer: Packer | None = None
        self._fields = 0
        self.row: Callable[[Any], bytes] = self._first_row
        self._agreement = SchemaHandshake(declared, self.settings.patience, self.connect, self._hint)
        self._releasing = threading.RLock()
        self._channel: IngestChannel | None = None
        self._spool: Spool | None = None
        self._last_shipment = 0.0
        self._stirred = Flag()
        self._dozing = False
        self._orphaned = False

    # The first contact

    def connect(self) -> IngestChannel:
        if self._channel is not None:
            return self._channel
        exit_hooks.watch(self)
        settings = self.settings
        if settings.spool is None:
            link = link_to(settings.target, settings.stream, settings.keys, settings.policy)
        else:
            place = settings.spool, settings.spool_bytes
            self._spool = Spool(*place, settings.stream, settings.target, settings.keys, settings.policy)
            link = self._spool.link
        channel = self._channel = IngestChannel(link, self.outbox, self.lock)
        if self.closed:  # meanwhile, by another thread or a signal handler
            self.release()
            self.require_open()
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread in an exit hook, where `close` follows
            threading.Thread(target=self._cover, name="tfstream-producer", daemon=True).start()
        return channel

    def agree(self, first: Any, *, batched: bool) -> Packer | None:
        """None for an empty batch, which says too little about a schema."""
        self.require_open()
        packer = self._agreement.settle(first, batched=batched)
        if packer is not None:
            self._fields = len(packer.schema)
            self.packer = packer
            self.row = packer.row
        return packer

    def declare(self, lacking: Callable[[Schema], Schema]) -> Schema:
        self.require_open()
        return self._agreement.declare(lacking)

    def _first_row(self, sample: Any) -> bytes:
        packer = self.agree(sample, batched=False)
        assert packer is not None
        return packer.row(sample)

    def _hint(self) -> Schema | None:
        return None if self._spool is None else self._spool.target_schema(self.settings.patience)

    # Sending

    def ship(self, row: bytes) -> None:
        """Called by `send` when the tray is due, after it has added `row`."""
        with self.lock:
            if not self.closed:
                self._serve()
                return
            if not self.interrupted:
                self.tray.close(self._fields)
            if row not in self.tray.rows:
                return
            self.tray.rows.remove(row)
        exit_hooks.halt_if_ending()
        raise self._closed_error()

    def admit(self, rows: Rows) -> None:
        """Takes all of the rows, or drops those with no room, or raises having taken none."""
        try:
            self._admit(rows)
        except Error as error:
            exit_hooks.halt_if_ending()
            raise self._counted(error) from None

    def _admit(self, rows: Rows) -> None:
        outbox, channel, size = self.outbox, self._channel, len(rows.data)
        with self.lock:
            if self._gathers(rows):
                return
            earlier = outbox.number + len(self.tray.rows)
        if channel is None:
            raise self._closed_error()
        assert outbox.welcome is not None
        if size > outbox.welcome.sample_bytes and rows.largest() > outbox.welcome.sample_bytes:
            raise too_large(rows.largest(), outbox.welcome.sample_bytes)

        def taken() -> bool:
            if self.closed:
                raise self._closed_error()
            self._serve()
            free = self.settings.buffer_bytes - outbox.bytes
            if not outbox.bytes or (free >= 0 and outbox.confirmed >= earlier):
                free = max(size, free)  # its turn has come, however large it is and whatever other threads send
            if size <= free or self.interrupted:  # no room can come while a signal handler holds up the channel
                self._take(rows)
                return True
            if self.settings.drops:
                part = next(rows.split(max(0, free), rows.count), rows)
                kept = part.count if len(part.data) <= free else 0
                self._take(rows.slice(0, kept))
                outbox.dropped += rows.count - kept
                if self._spool is not None:
                    self._spool.dropped = outbox.dropped
            return self.settings.drops

        with self.lock:
            if taken():
                return
        channel.until(taken, Wait(self.settings.timeout), lambda: f"room: {self._unconfirmed_text()} by ")

    def _gathers(self, rows: Rows) -> bool:
        """Lets a few small rows wait for others, as `send` does. Call under the lock."""
        tray = self.tray
        if not 0 < rows.count <= _FEW_ROWS or len(rows.data) > min(tray.room, _FEW_BYTES):
            return False
        tray.room -= len(rows.data)
        if not tray.put(rows.singles(), whole_messages=False):
            return False
        if monotonic() >= tray.due:
            self._serve()
        return True

    def _take(self, rows: Rows) -> None:
        outbox = self.outbox
        assert outbox.welcome is not None
        if self._gathers(rows):
            return
        self.tray.room = -1
        parts = list(rows.split(outbox.message_bytes, outbox.welcome.message_samples))
        if not self.tray.put(parts, whole_messages=True):
            raise self._closed_error()
        self._serve()

    @property
    def interrupted(self) -> bool:
        """Under the lock: whether this is a signal handler, and the call that it interrupted is changing the outbox."""
        channel = self._channel
        return self.tray.unloading or (channel is not None and channel.pumping)

    def _serve(self, *, raises: bool = True) -> None:
        """Ships the waiting rows, and takes replies. Call under the lock."""
        outbox, channel, tray = self.outbox, self._channel, self.tray
        if channel is None or tray.unloading or channel.pumping:
            self._stirred.set()  # this is a signal handler, so leave its rows to the timer
            return
        now, crowded, count, room = monotonic(), False, len(tray.rows), -1
        if count:
            crowded, self._last_shipment = now - self._last_shipment < _LINGER, now
        tray.unload(self._fields)  # it leaves no room, so after Ctrl-C the next `send` comes here first
        channel.pump()
        if outbox.finished and outbox.error is None:
            outbox.error = RefusedError(f"{outbox.stream} is finished, and takes no more samples")
        error = outbox.error or (None if self._spool is None else self._spool.error)
        if error is None and self.packer is not None and outbox.welcome is not None:
            most = outbox.welcome.message_samples * self.packer.layout.head_size
            room = min(outbox.message_bytes, most, self.settings.buffer_bytes - outbox.bytes)
        # While the timer dozes, each row is shipped at once. It is woken when rows should gather.
        if self._dozing and (crowded or outbox.unsent or outbox.flying > 2):
            self._dozing = False
            self._stirred.set()
        due = 0.0
        if not self._dozing:
            # The faster the caller is, or the further the daemon is behind, the more they gain from larger messages.
            due = now + _LINGER * min(10, max(1, min(5, count // _FAST_ROWS), outbox.flying + outbox.unsent - 1))
        tray.reopen(room, due)
        if error is not None and raises and self.packer is not None and not self.closed:
            raise self._counted(error) if error is outbox.error else copy.copy(error)

    def _cover(self) -> None:
        """The timer: ships the last rows of a burst, keeps the session alive, and closes an orphan."""
        stirred = self._stirred
        while self._channel is not None and not self._orphaned:
            delay = self.tray.due - monotonic()
            if delay <= 0 and self.lock.acquire(blocking=False):
                try:
                    delay = self._look()
                except Error:
                    delay = 1.0  # the caller's next call raises it
                finally:
                    self.lock.release()
            signals.renew()
            stirred.wait(max(delay, _LINGER))
            stirred.clear()
        if self._channel is not None:
            self._close_orphan()

    def _look(self) -> float:
        """One visit of the timer. Returns how long it may sleep."""
        outbox, channel = self.outbox, self._channel
        if channel is None:
            return 0.0
        self._dozing = False
        if self.tray.rows:
            self._serve()
            return 0.0
        if not channel.waiters:  # it would take the reply that they are waiting for
            channel.pump()
        self._dozing, self.tray.due = True, 0.0
        if self.tray.rows:
            return 0.0  # its sender may have seen the earlier `due`
        if outbox.unsent and not channel.waiters:
            return pause_after(monotonic() - (outbox.heard or 0.0), _LINGER)
        return 0.1 if outbox.bytes else 1.0

    # Counting

    def counts(self) -> tuple[int, int, int, int]:
        """The fields of `Stats`."""
        with self.lock:
            outbox, channel = self.outbox, self._channel
            if channel is not None and not self.interrupted:
                channel.pump()
            confirmed = outbox.confirmed
            if self._spool is not None:
                confirmed = max(0, confirmed - self._spool.undelivered())
            return outbox.number + self.tray.count, confirmed, outbox.dropped, outbox.bytes + self.tray.bytes

    @property
    def unconfirmed(self) -> int:
        """How many samples are on no disk: neither the target's nor the spool's."""
        with self.lock:
            return self.outbox.number + self.tray.count - self.outbox.confirmed

    def _unconfirmed_text(self) -> str:
        count = self.unconfirmed
        return f"{count} sample{'' if count == 1 else 's'} unconfirmed"

    def _counted(self, error: Error) -> Error:
        if error is not self.outbox.error:
            return error
        error.__traceback__ = None  # its frames would keep a dropped `Producer` alive
        counted = copy.copy(error)
        counted.args = (f"{error} ({self._unconfirmed_text()})",)
        return counted

    def _closed_error(self) -> Error:
        return RefusedError(f"this producer of {self.settings.stream} is closed. Make a new one")

    # Flushing and closing

    def flush(self, wait: Wait, *, local: bool) -> None:
        with self.lock:
            channel = self._channel
            if channel is None:
                return
            twin = self._twin() if self.interrupted else None
            if twin is None and self.tray.rows:
                self._serve(raises=False)  # a spool still takes these rows if its forwarding has failed
            channel = twin or channel
            goal = channel.outbox.number
        outbox = channel.outbox
        try:
            channel.until(lambda: outbox.confirmed >= goal, wait, lambda: f"{self._unconfirmed_text()} by ")
        except Error as error:
            raise self._counted(error) from None
        finally:
            if twin is not None:
                self.outbox.confirmed = max(self.outbox.confirmed, outbox.confirmed)
                twin.close()
        if self._spool is not None and not local:
            self._spool.drain(wait)

    def _twin(self) -> IngestChannel:
        """A new link for a copy of all that is unconfirmed. The numbers are the same, so nothing is stored twice."""
        settings = self.settings
        outbox = self.outbox.copy()
        self.tray.copy(outbox).unload(self._fields)
        link = link_to(settings.spool or settings.target, settings.stream, settings.keys, settings.policy)
        twin = IngestChannel(link, outbox)
        twin.copies = True
        return twin

    def flush_while_progressing(self, patience: float | None, *, local: bool = False) -> None:
        """Gives up after `patience` seconds in which nothing was confirmed, or after the user's own timeout."""
        while True:
            before = self.outbox.confirmed, self.counts()[1]
            try:
                return self.flush(Wait(patience), local=local)
            except Timeout as error:
                stalled = (self.outbox.confirmed, self.counts()[1]) == before
                if stalled or self.settings.timeout is not None or from_signal_handler(error):
                    raise

    def require_open(self) -> None:
        if self.closed:
            exit_hooks.halt_if_ending()
            raise self._closed_error()

    def seal(self) -> bool:
        """Refuses further samples. False if the call that a signal handler has interrupted still needs the channel."""
        with self.lock:
            self.closed = True
            if self.interrupted:
                self.tray.seal()
                return False
            self.tray.close(self._fields)
            return True

    def close(self) -> None:
        """If anything but a failure of the flush ends this early, the timer's thread takes over."""
        if self._released:
            return
        releases = False
        try:
            idle = self.seal()
            try:
                self.flush_while_progressing(self.settings.patience)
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

    def orphan(self) -> None:
        """Has the timer's thread close this sender. It never waits, so the garbage collector may call it."""
        self._orphaned = True
        self._stirred.set()
        if self._channel is None:
            exit_hooks.forget(self)

    def _close_orphan(self) -> None:
        self.seal()
        failure = None
        try:
            self.flush_while_progressing(self.settings.timeout, local=True)
            self.flush_while_progressing(self.settings.patience)
        except Error as error:
            failure = error
        exit_hooks.conclude(self, failure)

    def release(self) -> None:
        """Frees the thread, the link and the spool. Call after `seal`."""
        with self.lock:
            if self.interrupted:
                return
            self.outbox.error = self.outbox.error or self._closed_error()  # ends the waits of other threads
        with self._releasing:
            if self._spool is not None:
                self._spool.stop()
            channel, self._channel = self._channel, None
            self._stirred.set()
            if channel is not None:
                channel.close()
            self._released = True
        exit_hooks.forget(self)
