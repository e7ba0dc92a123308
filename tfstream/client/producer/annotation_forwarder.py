"""Copies a stream's annotations to a `Forwarder`'s target, once each, in order, and after the samples that they judge.

As with samples, the target knows how many it has of this source, and keeps a mark of the last: its CRC and its term.
So it can gather several sources, and have annotations of its own. A source that has none costs the target nothing.
"""

from __future__ import annotations

import contextlib
import hashlib
import struct
import time
import zlib
from collections.abc import Callable, Iterable

from tfstream import limits
from tfstream.client.sources.annotation_source import AnnotationSource
from tfstream.client.transport.ingest_channel import IngestChannel, Link
from tfstream.client.transport.local_link import LocalLink
from tfstream.client.transport.requests import Requester
from tfstream.errors import Busy, CorruptionError, Error, ExpiredError, RefusedError, Timeout
from tfstream.store.format import annotation
from tfstream.store.fs.disk import Disk
from tfstream.store.state import StreamState
from tfstream.store.write.annotation_log import AnnotationLog, Origin
from tfstream.text import logger
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb

log = logger()

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 10.0
_TURN_SECONDS = 60.0
_ANSWER_SECONDS = 5.0  # then a request counts as lost. This doubles each time, for the sake of slow links
_LONGEST_ANSWER_SECONDS = 300.0
_BATCH = 4096  # annotations
_BATCH_BYTES = limits.MIB
_MARK = struct.Struct("<II")


class AnnotationForwarder:
    """`connect` opens another link to the target, which has `timeout` seconds to answer. One thread uses this object.

    The methods take the `channel` that carries the samples, once it has been welcomed.
    """

    def __init__(
        self, source: AnnotationSource, connect: Callable[[], Link], *, skip_gaps: bool, timeout: float | None
    ) -> None:
        self.source = source
        self._requester = Requester(connect, timeout, timeout)
        self._connect = connect
        self._link: Link | None = None  # of `follow`, which cannot use the requester: that waits
        self._answer_by: float | None = None  # set while a request on that link is unanswered
        self._patience = _ANSWER_SECONDS
        self._skip_gaps = skip_gaps
        self._delivered: int | None = None  # None until the target has said
        self._goal = (0, 0)  # a count of annotations, and an end of the stream that was seen after it
        self._poll_at = 0.0
        self._problem = ""

    def follow(self, channel: IngestChannel, samples_delivered: int, *, last: bool = False) -> None:
        """Sends a batch if one is due. It is cheap to call often, and only the `last` call waits for the target.

        An `Error` is logged, and the work is tried again later.
        """
        if time.monotonic() < self._poll_at and self._answer_by is None and not last:
            return
        try:
            if self._answer_by is not None and not last and not self._collect():
                return
            if self._goal[0] <= (self._delivered or 0) or last:
                self._poll_at = time.monotonic() + _POLL_SECONDS
                count = self.source.count()
                if count > self._goal[0] and (state := self.source.stream.refresh()) is not None:
                    self._goal = (count, state.end)
            if self._goal[0] > (self._delivered or 0) and samples_delivered >= self._goal[1]:
                (self.deliver if last else self._post)(channel, self._goal[0])
        except Error as error:
            self._poll_at = time.monotonic() + (_POLL_SECONDS if isinstance(error, Busy) else _RETRY_SECONDS)
            if (problem := f"waiting for {error}" if isinstance(error, Busy) else str(error)) != self._problem:
                self._problem = problem
                log.warning("tfstream: the annotations of %s are not forwarded yet: %s", channel.outbox.stream, problem)

    def deliver(self, channel: IngestChannel, count: int) -> None:
        """Returns once the target has the first `count` annotations on disk."""
        self._hang_up()  # a request that comes twice is stored once
        while count and (self._delivered is None or self._delivered < count):
            self._note(*_store(channel, self._requester, *self._next(count)))

    def close(self) -> None:
        self._hang_up()
        self._requester.close()
        self.source.close()

    def _post(self, channel: IngestChannel, count: int) -> None:
        """Stores the next batch in a root whose lock is free, or sends it to the daemon for `_collect`."""
        batch, origin = self._next(count)
        if (target := _local_log(channel, 0)) is not None:
            self._note(*target.append_once(batch, origin))
            return
        self._link = self._link or self._connect()
        self._link.send(messages.request_head(_request(channel, batch, origin)))
        self._answer_by = time.monotonic() + self._patience

    def _collect(self) -> bool:
        """Takes the daemon's answer. False if it has not come yet."""
        assert self._link is not None and self._answer_by is not None
        if (received := self._link.receive()) is None:
            if time.monotonic() < self._answer_by:
                return False
            name = self._link.name
            self._hang_up()
            self._patience = min(2 * self._patience, _LONGEST_ANSWER_SECONDS)
            raise Busy(f"an answer from {name}")
        self._answer_by = None
        reply = messages.parse_reply(received[0])
        if reply.HasField("refusal"):
            raise messages.error_of(reply.refusal)
        self._note(reply.welcome.expected, reply.welcome.mark)
        return True

    def _hang_up(self) -> None:
        if self._link is not None:
            self._link.close()
        self._link = self._answer_by = None

    def _next(self, count: int) -> tuple[list[tuple[int, str]], Origin]:
        """The next batch of the first `count` annotations. It is empty until the target has said how many it has."""
        start = self._delivered or 0
        batch = [] if self._delivered is None else self._batch(start, count)
        mark = _MARK.pack(_crc(batch[-1]), self._state().terms.before(start + len(batch))) if batch else b""
        return batch, Origin((self._state().identity, True), start, mark=mark)

    def _note(self, expected: int, mark: bytes) -> None:
        """Takes the target's word on what it has."""
        if expected and not self._has_mark(expected, mark):
            raise CorruptionError(
                f"the target has {expected} annotations of this source, which has fewer or others. "
                "Was the source restored or copied? Make its new annotations at the target"
            )
        self._delivered = expected

    def _state(self) -> StreamState:
        assert self.source.log.state is not None
        return self.source.log.state

    def _batch(self, start: int, stop: int) -> list[tuple[int, str]]:
        stop = min(stop, start + _BATCH)
        try:
            found = self.source.read(start, stop)
        except ExpiredError as gap:
            if not self._skip_gaps:
                raise
            log.warning("tfstream: not forwarded: %s", gap)
            found = [(0, {})] * (min(stop, gap.stop) - start)  # they keep the numbers of the rest
        return _one_batch((episode, annotation.dumps(values)) for episode, values in found)

    def _has_mark(self, count: int, mark: bytes) -> bool:
        """Whether the first `count` annotations of the source are those that the target has."""
        if count > self._state().end and count > self.source.count():
            return False
        if len(mark) != _MARK.size:  # a repair of the target may have lost it
            return True
        crc, term = _MARK.unpack(mark)
        if self._state().terms.contradict(count, term):
            return False
        try:
            [(episode, values)] = self.source.read(count - 1, count)
        except ExpiredError:
            return True
        return bool(_crc((episode, annotation.dumps(values))) == crc)


def send_annotations(
    channel: IngestChannel, connect: Callable[[], Link], id: bytes, annotations: list[tuple[int, str]], timeout: float
) -> None:
    """Stores a fixed list once, under an `id` of 16 bytes and the list's own digest. A repeat sends only the rest."""
    key = (hashlib.sha256(id + repr(annotations).encode()).digest()[:16], True)
    delivered = 0
    with contextlib.closing(Requester(connect, timeout, timeout)) as requester:
        while delivered < len(annotations):
            batch = _one_batch(annotations[delivered : delivered + _BATCH])
            delivered, _ = _store(channel, requester, batch, Origin(key, delivered))


def _one_batch(annotations: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    batch = []
    size = 0
    for episode, values in annotations:
        batch.append((episode, values))
        size += len(values.encode())
        if size >= _BATCH_BYTES:
            break
    return batch


def _store(
    channel: IngestChannel, requester: Requester, batch: list[tuple[int, str]], origin: Origin
) -> tuple[int, bytes]:
    """Waits until the target has the batch on disk. Returns how many it has of this origin, and their last mark."""
    if (target := _local_log(channel, _TURN_SECONDS)) is not None:
        try:
            return target.append_once(batch, origin)
        except Busy as error:
            raise Timeout(f"gave up after {_TURN_SECONDS:.0f} s waiting for {error}") from None
    try:
        reply, _ = requester.call(_request(channel, batch, origin))
    except RefusedError as error:
        raise RefusedError(f"the target has the samples, but refuses their annotations: {error}") from None
    return reply.welcome.expected, reply.welcome.mark


def _local_log(channel: IngestChannel, seconds: float) -> AnnotationLog | None:
    """The target's annotations, if this process writes its root. `seconds` is how long to wait for their lock."""
    if isinstance(channel.link, LocalLink) and (target := channel.link.log) is not None:
        return AnnotationLog(target.folder, channel.outbox.identity, Disk(), seconds)
    return None


def _request(channel: IngestChannel, batch: list[tuple[int, str]], origin: Origin) -> pb.Request:
    annotate = pb.Annotate(writer=origin.key[0], forwarder=True, number=origin.number, mark=origin.mark)
    annotate.episodes.extend(episode for episode, _ in batch)
    annotate.values.extend(values for _, values in batch)
    return pb.Request(stream=channel.outbox.stream, identity=channel.outbox.identity, annotate=annotate)


def _crc(stored: tuple[int, str]) -> int:
    return zlib.crc32(f"{stored[0]} {stored[1]}".encode())
