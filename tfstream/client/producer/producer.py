"""`Producer`: checks samples, and hands them to a `Sender`, which keeps them until they are on disk.

Only callers' threads and signal handlers use a `Producer`. All shared state, and its lock, are in the `Sender`.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from time import monotonic
from typing import Any, Literal

from tfstream import limits
from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import seconds
from tfstream.client.producer.backpressure import admit
from tfstream.client.producer.flushing import flush
from tfstream.client.producer.sender import Sender, SenderSettings, SenderState
from tfstream.client.transport.ingest_channel import check_target
from tfstream.client.transport.local_link import LOCAL_POLICY
from tfstream.client.waiting import Wait
from tfstream.errors import BadArgument
from tfstream.schema.rows import Rows
from tfstream.schema.schema import Schema
from tfstream.store.policy import Policy
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire.messages import NAME_CHARACTERS, as_text
from tfstream.wire.sockets import is_address

_STALL_TIMEOUT = 30.0


@dataclass(frozen=True)
class Stats:
    """A producer's counts of samples, and the bytes that it holds in memory."""

    sent: int
    confirmed: int
    dropped: int
    buffered_bytes: int

    @property
    def unconfirmed(self) -> int:
        return self.sent - self.confirmed


class Producer(StrictAttributes):
    """Appends samples to a stream, once each and in order. Threads may share one; a child of `fork` starts afresh.

    Args:
        target: a daemon's ingest address, or a root to write with no daemon.
        stream: the stream's name. It is created on first use.
        name: what `tfstream ls --producers` and the alerts call it. By default the host's name and the process id.
        schema: a nested dict of `Field`, for all fields or some. The rest come from the stream or the first sample.
        buffer_bytes: how much to hold while it is unconfirmed.
        when_full: "block" waits for room; "drop" drops the newest samples, and counts them.
        spool: a local folder that takes every sample first, so that no daemon has to be in reach.
        timeout: seconds after which any wait raises `Timeout`; None for never. By default the first contact and
            `close` give up after 30 s without progress, and `send` and `flush` wait for as long as it takes.
        keys: the client's key file, if the daemon asks for one.
        spool_bytes: the bound of the spool.
        shard_bytes: the bound of a shard, when the target is a root.
        video_bytes: the bound on the memory of video encoders, of which each running episode has its own.
    """

    _id = b""  # random, unless a subclass sets it

    def __init__(
        self,
        target: PathLike,
        stream: str,
        *,
        name: str | None = None,
        schema: Mapping[str, Any] | None = None,
        buffer_bytes: int = 64 * limits.MIB,
        when_full: Literal["block", "drop"] = "block",
        spool: PathLike | None = None,
        timeout: Any = ...,
        keys: PathLike | None = None,
        spool_bytes: int = 10 * limits.GIB,
        shard_bytes: int = Policy.shard_bytes,
        video_bytes: int = SenderSettings.video_bytes,
    ) -> None:
        check_target(target, stream)
        if name is not None and not (isinstance(name, str) and 0 < len(name) <= NAME_CHARACTERS):
            raise BadArgument(f"name must be a string of 1 to {NAME_CHARACTERS} characters, not {name!r:.200}")
        if when_full not in ("block", "drop"):
            raise BadArgument(f"when_full must be 'block' or 'drop', not {when_full!r}")
        sizes = {"buffer_bytes": buffer_bytes, "spool_bytes": spool_bytes, "shard_bytes": shard_bytes}
        sizes.update(video_bytes=video_bytes)
        for option, size in sizes.items():
            if not (isinstance(size, Real) and size > 0):
                raise BadArgument(f"{option} must be a number of bytes above 0, not {size!r}")
        if not isinstance(spool, str | os.PathLike | None):
            raise BadArgument(f"spool must be a folder, not {spool!r}")
        timeout = timeout if timeout is ... else seconds(timeout)
        # These paths are opened later, when the working directory may have changed.
        target = target if is_address(target) else Path(target).expanduser().absolute()
        spool = None if spool is None else Path(spool).expanduser().absolute()
        keys = Path(keys).expanduser().absolute() if keys and isinstance(keys, str | os.PathLike) else keys
        options: dict[str, Any] = {"schema": schema, "when_full": when_full, **sizes}
        options.update(spool=spool, timeout=timeout, keys=keys, name=name)
        self._remake = functools.partial(Producer, target, stream, **options)
        settings = SenderSettings(
            target=target,
            stream=stream,
            keys=keys,
            policy=replace(LOCAL_POLICY, shard_bytes=int(shard_bytes)),
            buffer_bytes=int(buffer_bytes),
            drops=when_full == "drop",
            spool=spool,
            spool_bytes=int(spool_bytes),
            timeout=None if timeout is ... else timeout,
            stall_timeout=_STALL_TIMEOUT if timeout is ... else timeout,
            video_bytes=int(video_bytes),
            name=as_text(name or ""),
        )
        self._sender = Sender(settings, Schema.of(schema), self._id or os.urandom(16))
        self._before_close: dict[object, Callable[[], None]] = {}  # see `close_hooks`
        self._when_dropped = weakref.finalize(self, self._sender.orphan)
        self._when_dropped.atexit = False
        if spool is not None:
            self._sender.connect()  # what an earlier run left in the spool is delivered even if nothing new is sent

    def send(self, sample: Mapping[str, Any]) -> None:
        """Checks and copies one sample. A wrong one raises `SchemaError`, and leaves no trace."""
        sender = self._sender
        row = sender.row(sample)
        if row is None:
            _send_video(sender, sample, batched=False)
            return
        buffer = sender.buffer
        size = len(row)
        if size > buffer.room:
            assert sender.packer is not None
            admit(sender, sender.packer.layout.collect([row]))
            return
        # No lock is taken here. `row_buffer` says why that is safe, and why the order of these steps matters.
        buffer.room -= size
        buffer.rows.append(row)
        if monotonic() >= buffer.due:
            sender.ship(row)

    def send_batch(self, columns: Mapping[str, Any]) -> None:
        """Checks and copies samples that are given as columns. If any is wrong, none is sent."""
        sender = self._sender
        packer = sender.packer if sender.state is SenderState.SENDING else None
        rows = sender.handshake.settle(columns, batched=True) if packer is None else None
        if sender.video is not None:
            _send_video(sender, columns, batched=True)
        elif packer is not None:
            admit(sender, packer.rows(columns))
        elif rows is not None:
            admit(sender, rows)

    def flush(self, timeout: Any = ..., local: bool = False) -> None:
        """Returns once every sample sent so far is on the target's disk, or with `local` on the spool's."""
        sender = self._sender
        sender.require_open()
        flush(sender, Wait(sender.settings.timeout if timeout is ... else seconds(timeout)), local=local)

    def close(self) -> None:
        """Flushes, and frees everything. If it cannot flush, it raises and says how many samples are unconfirmed."""
        sender = self._sender
        try:
            while self._before_close and not sender.closed:
                # These last samples must not wait for room, or `close` could outlast its timeout.
                sender.settings = replace(sender.settings, buffer_bytes=sys.maxsize)
                self._before_close.popitem()[1]()
        finally:
            sender.close()
        self._when_dropped.detach()

    @property
    def stats(self) -> Stats:
        return Stats(*self._sender.counts())

    def __enter__(self) -> Producer:
        return self

    def __exit__(self, _: object = None, error: object = None, *__: object) -> None:
        self._sender.outbox.crashed = isinstance(error, Exception)
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process is a new producer with the same arguments."""
        return self._remake, ()


def _send_video(sender: Sender, given: Mapping[str, Any], *, batched: bool) -> None:
    def deliver(rows: Rows) -> bool:
        dropped = sender.outbox.dropped
        admit(sender, rows)
        return sender.outbox.dropped == dropped  # another thread's drop costs only a keyframe

    assert sender.video is not None
    sender.require_open()
    sender.video.send(given, batched, deliver)


# What adapters need of a producer, beyond its public interface.


def declare_fields(producer: Producer, lacking: Callable[[Schema], Schema]) -> Schema:
    """Calls `lacking` with the user's and the stream's fields, and declares those that it returns.

    Declares nothing once a sample has been sent. Returns all the fields that are known.
    """
    return producer._sender.handshake.declare(lacking)


def is_closed(producer: Producer) -> bool:
    return producer._sender.closed


def gather_for(producer: Producer, seconds: float) -> None:
    """Lets rows gather for so long, for a caller that flushes when it needs them. It saves most commits' CPU time."""
    producer._sender.settings = replace(producer._sender.settings, gather_seconds=seconds)


def close_hooks(producer: Producer) -> dict[object, Callable[[], None]]:
    """The functions that `close` calls first, so that an adapter can send the samples that it has held back."""
    return producer._before_close


class NamedProducer(Producer):
    """A producer with a given id of 16 bytes, so that a retried task can skip the samples that it has stored."""

    def __init__(self, producer_id: bytes, target: PathLike, stream: str, **options: Any) -> None:
        self._id = producer_id
        super().__init__(target, stream, **options)

    def resume(self) -> int:
        """Returns how many samples the stream has under this id, and numbers on from there.

        Call it after `declare_fields`, which makes the first contact, and before the first `send`.
        """
        with self._sender.lock:
            outbox = self._sender.outbox
            outbox.number = outbox.confirmed
            return outbox.number
