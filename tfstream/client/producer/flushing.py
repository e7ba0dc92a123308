"""Waits until a sender's samples are durable. Any thread or signal handler may flush, and several may at once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfstream.client.transport.ingest_channel import IngestChannel
from tfstream.client.waiting import Wait, from_signal_handler
from tfstream.errors import Error, Timeout
from tfstream.wire.sockets import Connection

if TYPE_CHECKING:
    from tfstream.client.producer.sender import Sender


def flush(sender: Sender, wait: Wait, *, local: bool) -> None:
    """Returns once every sample sent so far is on the target's disk, or with `local` on the spool's."""
    with sender.lock:
        channel = sender.channel
        if channel is None:
            return
        second = _second_channel(sender) if sender.interrupted else None
        if second is None and sender.buffer.rows:
            sender.serve(raises=False)  # a spool still takes these rows if its forwarding has failed
        channel = second or channel
        outbox = channel.outbox
        goal = outbox.number
    try:
        channel.until(lambda: outbox.confirmed >= goal, wait, lambda: f"{sender.unconfirmed_text()} by ")
    except Error as error:
        raise sender.with_count(error) from None
    finally:
        if second is not None:
            sender.outbox.confirmed = max(sender.outbox.confirmed, outbox.confirmed)
            second.close()
    if sender.spool is not None and not local:
        sender.spool.drain(wait)


def flush_while_progressing(sender: Sender, seconds: float | None, *, local: bool = False) -> None:
    """Gives up after `seconds` with no progress. If the user has set a timeout, progress buys no time."""
    while True:
        before = _progress(sender)
        try:
            return flush(sender, Wait(seconds), local=local)
        except Timeout as error:
            if _progress(sender) == before or sender.settings.timeout is not None or from_signal_handler(error):
                raise


def _progress(sender: Sender) -> tuple[int, ...]:
    """The samples confirmed by the link and by the target, which differ only with a spool, and those on their way."""
    forwarded = 0 if sender.spool is None else sender.spool.progress
    return sender.outbox.confirmed, sender.counts()[1], sender.outbox.progress, forwarded


def _second_channel(sender: Sender) -> IngestChannel:
    """For a signal handler that has interrupted the use of the channel: a new one, with all that is unconfirmed.

    The samples keep their numbers, so the target stores none of them twice.
    """
    outbox = sender.outbox.copy()
    sender.buffer.copy(outbox).unload()
    link = sender.settings.link(sender.settings.spool or sender.settings.target)
    if isinstance(link, Connection):
        link.zero_copy = False
    return IngestChannel(link, outbox)
