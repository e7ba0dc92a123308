"""Copies one stream into another, once each and in order, across any restart of either side.

The source's identity serves as the producer's id, and its offsets as the sample numbers. So the target knows which
samples it has, and the forwarder needs no state of its own.

A restored or copied source reuses offsets for different samples. To detect that, each message carries a mark: the
offset, CRC and term of its last record. The target stores the last mark, and returns it in each Welcome. A term
identifies the stream's whole history up to a record: see `store/terms.py`.
"""

from __future__ import annotations

import contextlib
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tfstream import limits
from tfstream.client.producer.annotation_forwarder import AnnotationForwarder
from tfstream.client.transport.ingest_channel import IngestChannel, Link
from tfstream.client.waiting import Wait
from tfstream.errors import CorruptionError, Error, ExpiredError, RefusedError, SchemaError
from tfstream.schema.schema import Schema
from tfstream.store.format.layout import check_name
from tfstream.store.policy import holds_weights
from tfstream.store.source import Source
from tfstream.store.state import StreamState
from tfstream.text import logger
from tfstream.tfrecord.codec.decoder import Decoder
from tfstream.tfrecord.codec.framing import FOOT, BadRecord, Records
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_client import Outbox

log = logger()

_BUFFER_BYTES = 32 * limits.MIB
_SAVE_SECONDS = 1.0
_UNBOUNDED = 1 << 62
_MARK = struct.Struct("<Q4sI")


class Forwarder:
    """Forwards a source stream that exists. One thread calls `step`, which does a little work and waits briefly.

    With a `name`, progress is also committed at the source, as that named reader. Retention can then wait for it, and
    a target that has lost samples is an error instead of a fresh start. `saved` is called with each committed offset.
    """

    def __init__(
        self,
        source: Source,
        state: StreamState,
        link: Link,
        stream: str,
        *,
        name: str | None = None,
        skip_gaps: bool = False,
        saved: Callable[[int], None] = lambda offset: None,
    ) -> None:
        self._source = source
        self._source_identity = state.identity
        self._name = name
        self._skip_gaps = skip_gaps
        self._on_saved = saved
        self.outbox = Outbox(stream, state.identity, forwarder=True, vet=self._check_history)
        self.channel = IngestChannel(link, self.outbox)
        self._proposed: Schema | None = None
        self._decoder: Decoder | None = None  # None until the target has accepted the proposed schema
        self._skipped = 0  # expired offsets that the next message must tell the target of
        self._saved: int | None = None
        self._saved_at = 0.0
        if name is not None and (stored := source.committed().get(check_name(name, "reader"))) is not None:
            self._resume(*stored)

    def _resume(self, offset: int, position: Any) -> None:
        try:
            self.outbox.identity = bytes.fromhex(position["target"])
            self.outbox.seen = int(position["seen"])
        except (TypeError, KeyError, ValueError):
            raise RefusedError(f"the position of {self._name} is not a forwarder's. Choose another name") from None
        self.outbox.confirmed = self._saved = offset
        self.outbox.sent = _UNBOUNDED  # the last run may have sent more than it saved
        self._on_saved(offset)

    @property
    def delivered(self) -> int:
        """The source's offset below which the target has everything on disk."""
        outbox = self.outbox
        return outbox.confirmed if outbox.bytes else max(outbox.confirmed, outbox.number + self._skipped)

    def step(self, stop: int | None = None, wait: float = 0.05) -> None:
        outbox = self.outbox
        state = self._source.state
        assert state is not None
        if self._has_new_fields(state):
            self._proposed = state.schema
            self._decoder = None
            outbox.propose(state.schema)
        self.channel.pump()
        self.channel.log_warnings()
        if outbox.error is not None:
            raise outbox.error
        if self._decoder is None and outbox.ready:
            self._decoder = self._decoder_for_target(state)
        if outbox.confirmed > outbox.number:
            outbox.number = outbox.confirmed
            self._skipped = 0
        if self._decoder is not None and time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.save()
        start = outbox.number + self._skipped
        if self._decoder is None or outbox.bytes >= _BUFFER_BYTES or (stop is not None and start >= stop):
            self.channel.link.wait(wait)
        else:
            self._copy(self._decoder, start, _UNBOUNDED if stop is None else stop, 0.002 if outbox.bytes else wait)

    def save(self) -> None:
        outbox = self.outbox
        if self._name is not None and outbox.identity and self._saved != outbox.confirmed:
            position: dict[str, Any] = {"target": outbox.identity.hex(), "seen": outbox.seen}
            self._source.commit(self._name, outbox.confirmed, position)
            self._saved = outbox.confirmed
            self._saved_at = time.monotonic()
            self._on_saved(outbox.confirmed)

    def _has_new_fields(self, state: StreamState) -> bool:
        return self._proposed is None or len(state.schema) > len(self._proposed)

    def _decoder_for_target(self, state: StreamState) -> Decoder:
        outbox = self.outbox
        assert outbox.schema is not None
        if outbox.identity == self._source_identity:
            raise RefusedError(f"the source and the target are one stream, {outbox.stream}")
        fields = outbox.schema.fields.items()
        if lacking := [key for key, field in fields if key not in state.schema.fields and field.default is ...]:
            raise SchemaError(
                f"the target's stream {outbox.stream} needs {', '.join(lacking):.400}, which the source does not have"
            )
        return Decoder(outbox.schema)

    def _check_history(self, welcome: pb.Welcome) -> None:
        """Raises if the samples that the target has under this source's identity differ from the source's."""
        count = max(self.outbox.confirmed, welcome.expected)
        state = self._source.refresh() or self._source.state
        if state is None or count > state.end or (welcome.mark and not self._has_mark(welcome.mark, state)):
            raise CorruptionError(
                f"the target has {count} samples of this source, which has fewer or others. Was the source "
                "restored or copied? Read what is new in it with a Reader, and send that with a Producer"
            )

    def _has_mark(self, mark: bytes, state: StreamState) -> bool:
        """Whether the source has the marked record. A mark from an earlier release has no term."""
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
            # Samples that had expired before the first one was forwarded are not a gap in the target.
            if outbox.number and not self._skip_gaps:
                raise
            log.warning("tfstream: not forwarded: %s", error)
            self._skipped += error.stop - start
            return
        state = self._source.state
        if not len(records) or state is None or self._has_new_fields(state):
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
            outbox.add([part.data], part.count, len(decoder.schema), skipped=self._skipped, mark=mark)
            self._skipped = 0
        self.channel.pump()


def _last_crc(records: Records) -> bytes:
    return records.data[-FOOT.size :].tobytes()


def forward(
    source: Source,
    link: Link,
    stream: str,
    *,
    follow: bool,
    name: str | None = None,
    skip_gaps: bool = False,
    timeout: float | None = None,
    annotations: AnnotationForwarder | None = None,
) -> int:
    """Forwards up to the source's end, or with `follow` until it is finished. Returns the offset that was reached."""
    wait = Wait(timeout)
    annotated = None
    if annotations and not follow:
        with contextlib.suppress(Error):  # it comes again once the samples are delivered
            annotated = annotations.source.count()  # first, so their samples are in
    while (state := source.refresh(0, wait.remaining() if follow else 0)) is None:
        if not follow:
            raise RefusedError("the source has no such stream. `tfstream ls SOURCE` lists its streams")
        wait.check("the source stream to be created")
    if holds_weights(state.schema):
        raise RefusedError(
            "the source is a stream of weights, and a copy would have neither its version numbers nor its `keep`. "
            "Subscribe to the source, or publish to both places"
        )
    forwarder = Forwarder(source, state, link, stream, name=name, skip_gaps=skip_gaps)
    stop = None if follow else state.end
    reached = None
    forwarder.outbox.sporadic = True  # if the source is idle, that is for its own daemon to report
    try:
        while True:
            forwarder.outbox.source_end = state.end if stop is None else stop
            forwarder.step(stop)
            state = source.state or state
            stop = state.end if state.finished else stop
            if stop is not None and forwarder.delivered >= stop and forwarder.outbox.ready:
                break
            if annotations and follow and forwarder.outbox.ready:
                annotations.follow(forwarder.channel, forwarder.delivered)
            progress = (forwarder.delivered, forwarder.outbox.progress)
            if progress != reached or (forwarder.outbox.ready and not forwarder.outbox.bytes):
                wait = Wait(timeout)
                reached = progress
            wait.check(forwarder.channel.explain())
        forwarder.save()
    except Exception:
        forwarder.outbox.crashed = True
        raise
    finally:
        forwarder.channel.say_bye()
    if annotations:
        annotations.deliver(forwarder.channel, annotations.source.count() if annotated is None else annotated)
    return forwarder.delivered
