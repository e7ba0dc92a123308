"""Copies one stream into another, once each and in order, across any restart of either side.

The source's identity is the producer's id, and its offsets are the samples' numbers. So the target itself knows where
to go on, and what it has already. A source that was restored or copied gives its next offsets to other samples. To
notice that, each message is marked with the offset, the CRC and the term of its last record, and the target keeps the
last mark. The term stands for the whole history up to that record: see `store/terms.py`.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.client.transport.ingest_channel import IngestChannel
from tfstream.client.transport.local_link import LocalLink
from tfstream.client.waiting import Wait
from tfstream.errors import CorruptionError, ExpiredError, RefusedError, SchemaError
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import check_name
from tfstream.store.source import Source
from tfstream.store.state import StreamState
from tfstream.text import logger
from tfstream.tfrecord.codec.framing import FOOT, BadRecord, Records
from tfstream.tfrecord.codec.projection import Decoder
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_client import Outbox
from tfstream.wire.sockets import Connection

log = logger()

_BUFFER_BYTES = 32 * limits.MIB
_SAVE_SECONDS = 1.0
_NEVER = 1 << 62
_MARK = struct.Struct("<Q4sI")


class Forwarder:
    """Made once the source stream exists. `step` does a little work, and waits only briefly for the target.

    With a `name`, progress is also committed at the source, as that named reader. Then retention can wait for it, and
    a target that has lost samples is an error instead of a fresh start. `saved` hears of each such commit.
    """

    def __init__(
        self,
        source: Source,
        state: StreamState,
        link: Connection | LocalLink,
        stream: str,
        *,
        name: str | None = None,
        skip_gaps: bool = False,
        saved: Callable[[int], None] = lambda offset: None,
    ) -> None:
        self._source, self._name, self._skip_gaps, self._on_saved = source, name, skip_gaps, saved
        self._origin = state.identity
        self.outbox = outbox = Outbox(stream, state.identity, forwarder=True, vet=self._check_past)
        self.channel = IngestChannel(link, outbox)
        self._proposed: Schema | None = None
        self._decoder: Decoder | None = None
        self._fields = self._skipped = 0
        self._saved: int | None = None
        self._saved_at = 0.0
        if name is not None and (stored := source.committed().get(check_name(name, "reader"))) is not None:
            try:
                outbox.identity, outbox.seen = bytes.fromhex(stored[1]["target"]), int(stored[1]["seen"])
            except (TypeError, KeyError, ValueError):
                raise RefusedError(f"the position of {name} is not a forwarder's. Choose another name") from None
            outbox.confirmed, outbox.sent, self._saved = stored[0], _NEVER, stored[0]
            saved(stored[0])

    @property
    def delivered(self) -> int:
        """The source's offset below which the target has everything on disk."""
        outbox = self.outbox
        return outbox.confirmed if outbox.bytes else max(outbox.confirmed, outbox.number + self._skipped)

    def step(self, stop: int | None = None, wait: float = 0.05) -> None:
        outbox = self.outbox
        state = self._source.state
        assert state is not None
        if self._proposed is None or len(state.schema) > len(self._proposed):
            self._proposed, self._decoder = state.schema, None
            outbox.propose(state.schema)
        self.channel.pump()
        if outbox.error is not None:
            raise outbox.error
        if self._decoder is None and outbox.ready:
            self._agreed(state)
        if outbox.confirmed > outbox.number:
            outbox.number, self._skipped = outbox.confirmed, 0
        if self._decoder is not None and time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.save()
        start = outbox.number + self._skipped
        if self._decoder is None or outbox.bytes >= _BUFFER_BYTES or (stop is not None and start >= stop):
            self.channel.link.wait(wait)
        else:
            self._copy(self._decoder, start, _NEVER if stop is None else stop, 0.002 if outbox.bytes else wait)

    def save(self) -> None:
        outbox = self.outbox
        if self._name is not None and outbox.identity and self._saved != outbox.confirmed:
            position: dict[str, Any] = {"target": outbox.identity.hex(), "seen": outbox.seen}
            self._source.commit(self._name, outbox.confirmed, position)
            self._saved, self._saved_at = outbox.confirmed, time.monotonic()
            self._on_saved(outbox.confirmed)

    def _agreed(self, state: StreamState) -> None:
        outbox = self.outbox
        assert outbox.schema is not None
        if outbox.identity == self._origin:
            raise RefusedError(f"the source and the target are one stream, {outbox.stream}")
        fields = outbox.schema.fields.items()
        if lacking := [key for key, field in fields if key not in state.schema.fields and field.default is ...]:
            raise SchemaError(
                f"the target's stream {outbox.stream} needs {', '.join(lacking):.400}, which the source does not have"
            )
        self._decoder, self._fields = Decoder(outbox.schema), len(outbox.schema)

    def _check_past(self, welcome: pb.Welcome) -> None:
        """Raises if the samples that the target has under this source's name are not this source's."""
        count = max(self.outbox.confirmed, welcome.expected)
        state = self._source.refresh() or self._source.state
        if state is None or count > state.end or (welcome.mark and not self._fits(welcome.mark, state)):
            raise CorruptionError(
                f"the target has {count} samples of this source, which has fewer or others. Was the source "
                "restored or copied? Read what is new in it with a Reader, and send that with a Producer"
            )

    def _fits(self, mark: bytes, state: StreamState) -> bool:
        """Whether the source has the record that the target has marked. A stored mark may end before its term."""
        offset, crc, term = _MARK.unpack(mark.ljust(_MARK.size, b"\0"))
        if offset >= state.end or (len(mark) == _MARK.size and state.terms.contradict(offset + 1, term)):
            return False
        try:
            return _last_crc(self._source.take(np.array([offset]))) == bytes(crc)
        except ExpiredError:
            return True

    def _copy(self, decoder: Decoder, start: int, stop: int, wait: float) -> None:
        outbox = self.outbox
        try:
            records = self._source.read(start, min(stop, start + decoder.schema.affordable), wait=wait)
        except ExpiredError as error:
            # What had expired before anything was forwarded was never promised.
            if outbox.number and not self._skip_gaps:
                raise
            log.warning("tfstream: not forwarded: %s", error)
            self._skipped += error.stop - start
            return
        state = self._source.state
        if not len(records) or state is None or self._proposed is None or len(state.schema) > len(self._proposed):
            return  # if the source has gained fields, the target has to gain them first
        try:
            rows = decoder.rows(records)
        except BadRecord as error:
            raise CorruptionError(f"offset {start + error.index} of the source is damaged: {error}") from None
        assert outbox.welcome is not None
        done = 0
        for part in rows.split(outbox.message_bytes, outbox.welcome.message_samples):
            done += part.count
            mark = _MARK.pack(start + done - 1, _last_crc(records.slice(0, done)), state.terms.before(start + done))
            outbox.add([part.data], part.count, self._fields, skipped=self._skipped, mark=mark)
            self._skipped = 0
        self.channel.pump()


def _last_crc(records: Records) -> bytes:
    return records.data[-FOOT.size :].tobytes()


def forward(
    source: Source,
    link: Connection | LocalLink,
    stream: str,
    *,
    follow: bool,
    name: str | None = None,
    skip_gaps: bool = False,
    timeout: float | None = None,
) -> int:
    """Forwards up to the source's end, or with `follow` until it is finished. Returns the offset that was reached."""
    wait = Wait(timeout)
    while (state := source.refresh(0, wait.remaining() if follow else 0)) is None:
        if not follow:
            raise RefusedError("the source has no such stream. `tfstream ls SOURCE` lists its streams")
        wait.check("the source stream to be created")
    forwarder = Forwarder(source, state, link, stream, name=name, skip_gaps=skip_gaps)
    stop, reached = None if follow else state.end, -1
    while True:
        forwarder.step(stop)
        state = source.state or state
        stop = state.end if state.finished else stop
        if stop is not None and forwarder.delivered >= stop and forwarder.outbox.ready:
            break
        if forwarder.delivered != reached or (forwarder.outbox.ready and not forwarder.outbox.bytes):
            wait, reached = Wait(timeout), forwarder.delivered
        wait.check(forwarder.channel.explain())
    forwarder.save()
    link.send(forwarder.outbox.bye())
    return forwarder.delivered
