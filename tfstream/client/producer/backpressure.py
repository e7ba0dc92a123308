"""Admits rows to a sender within `buffer_bytes`: when it is full, the caller waits or the rows are dropped.

Every batch comes this way, and so does a single row for which `send` found no room. It runs on the caller's thread.
"""

from __future__ import annotations

from time import monotonic

from tfstream import limits
from tfstream.client.producer import exit_hooks
from tfstream.client.producer.sender import Sender
from tfstream.client.producer.size_check import check_sizes
from tfstream.client.waiting import Wait
from tfstream.errors import Error
from tfstream.schema.rows import Rows

# A batch within both bounds shares a message with others, which halves the cost of sending batches of 8.
_SMALL_BATCH_ROWS = 64
_SMALL_BATCH_BYTES = 256 * limits.KIB


def admit(sender: Sender, rows: Rows) -> None:
    """Takes all of the rows, or drops those with no room, or raises having taken none. Call it without the lock."""
    outbox, channel = sender.outbox, sender.channel
    try:
        with sender.lock:
            if _gather(sender, rows):
                return
            if channel is None:
                raise sender.closed_error()
            assert outbox.welcome is not None and sender.packer is not None
            check_sizes(sender.packer.layout, rows, outbox.welcome.sample_bytes)
            earlier = outbox.number + len(sender.buffer.rows)
            if _try_admit(sender, rows, earlier):
                return
        wait = Wait(sender.settings.timeout)
        channel.until(lambda: _try_admit(sender, rows, earlier), wait, lambda: f"room: {sender.unconfirmed_text()} by ")
    except Error as error:
        exit_hooks.halt_if_ending()
        raise sender.with_count(error) from None


def _try_admit(sender: Sender, rows: Rows, earlier: int) -> bool:
    """Under the lock. Returns False if the caller must wait. `earlier` samples were sent before its call."""
    if sender.closed:
        raise sender.closed_error()
    sender.serve()
    outbox = sender.outbox
    free = sender.settings.buffer_bytes - outbox.bytes
    # A batch of any size goes once the earlier samples are confirmed, so that other threads cannot starve it.
    has_turn = not outbox.bytes or (free >= 0 and outbox.confirmed >= earlier)
    # A signal handler that holds up the channel would wait for room for ever.
    if len(rows.data) <= free or has_turn or sender.interrupted:
        _take(sender, rows)
        return True
    if not sender.settings.drops:
        return False
    part = next(rows.split(max(0, free), rows.count), rows)
    kept = part.count if len(part.data) <= free else 0
    _take(sender, rows.slice(0, kept))
    outbox.dropped += rows.count - kept
    return True


def _take(sender: Sender, rows: Rows) -> None:
    """Under the lock: adds the rows, whether or not there is room."""
    outbox = sender.outbox
    assert outbox.welcome is not None
    if _gather(sender, rows):
        return
    sender.buffer.room = -1
    if not sender.buffer.put(list(rows.split(outbox.message_bytes, outbox.welcome.message_samples))):
        raise sender.closed_error()
    sender.serve()


def _gather(sender: Sender, rows: Rows) -> bool:
    """Under the lock: adds a small batch as single rows, as `send` would. False if it is large or has no room."""
    buffer = sender.buffer
    if not 0 < rows.count <= _SMALL_BATCH_ROWS or len(rows.data) > min(buffer.room, _SMALL_BATCH_BYTES):
        return False
    buffer.room -= len(rows.data)
    if not buffer.put(rows.singles()):
        return False
    if monotonic() >= buffer.due:
        sender.serve()
    return True
