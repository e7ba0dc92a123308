"""Copies a stream's annotations to a `Forwarder`'s target, once each, in order, and after the samples that they judge.

As with samples, the target knows how many it has of this source, and keeps a mark of the last: its CRC and its term.
So it can gather several sources, and have annotations of its own. A source that has none costs the target nothing.
"""

from __future__ import annotations

import struct
import time
import zlib
from collections.abc import Callable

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
from tfstream.wire import messages_pb2 as pb

log = logger()

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 10.0
_TURN_SECONDS = 60.0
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
        self._skip_gaps = skip_gaps
        self._delivered: int | None = None  # None until the target has said
        self._goal = (0, 0)  # a count of annotations, and an end of the stream that was seen after it
        self._poll_at = 0.0
        self._problem = ""

    def follow(
        self, channel: IngestChannel, samples_delivered: int, survived: type[Error], *, last: bool = False
    ) -> None:
        """Sends what is due. It is cheap to call often, as it looks only now and then, and on the `last` call.

        An error of the class `survived` is logged, and the work is tried again later.
        """
        if time.monotonic() < self._poll_at and not last:
            return
        try:
            if self._goal[0] <= (self._delivered or 0) or last:
                self._poll_at = time.monotonic() + _POLL_SECONDS
                count = self.source.count()
                if count > self._goal[0] and (state := self.source.stream.refresh()) is not None:
                    self._goal = (count, state.end)
            if self._goal[0] > (self._delivered or 0) and samples_delivered >= self._goal[1]:
                self.deliver(channel, self._goal[0])
        except survived as error:
            self._poll_at = time.monotonic() + _RETRY_SECONDS
            if str(error) != self._problem:
                self._problem = str(error)
                log.warning("tfstream: the annotations of %s are not forwarded yet: %s", channel.outbox.stream, error)

    def deliver(self, channel: IngestChannel, count: int) -> None:
        """Returns once the target has the first `count` annotations on disk."""
        while count and (self._delivered is None or self._delivered < count):
            start = self._delivered or 0
            batch = [] if self._delivered is None else self._batch(start, count)
            mark = _MARK.pack(_crc(batch[-1]), self._state().terms.before(start + len(batch))) if batch else b""
            expected, stored = self._send(channel, batch, Origin((self._state().identity, True), start, mark=mark))
            if expected and not self._has_mark(expected, stored):
                raise CorruptionError(
                    f"the target has {expected} annotations of this source, which has fewer or others. "
                    "Was the source restored or copied? Make its new annotations at the target"
                )
            self._delivered = expected

    def close(self) -> None:
        self._requester.close()
        self.source.close()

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
        batch = []
        size = 0
        for episode, values in found:
            batch.append((episode, annotation.dumps(values)))
            size += len(batch[-1][1].encode())
            if size >= _BATCH_BYTES:
                break
        return batch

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

    def _send(self, channel: IngestChannel, batch: list[tuple[int, str]], origin: Origin) -> tuple[int, bytes]:
        outbox = channel.outbox
        if isinstance(channel.link, LocalLink) and (target := channel.link.log) is not None:
            try:
                return AnnotationLog(target.folder, outbox.identity, Disk(), _TURN_SECONDS).append_once(batch, origin)
            except Busy as error:
                raise Timeout(f"gave up after {_TURN_SECONDS:.0f} s waiting for {error}") from None
        annotate = pb.Annotate(writer=origin.key[0], forwarder=True, number=origin.number, mark=origin.mark)
        annotate.episodes.extend(episode for episode, _ in batch)
        annotate.values.extend(values for _, values in batch)
        request = pb.Request(stream=outbox.stream, identity=outbox.identity, annotate=annotate)
        try:
            reply, _ = self._requester.call(request)
        except RefusedError as error:
            raise RefusedError(f"the target has the samples, but refuses their annotations: {error}") from None
        return reply.welcome.expected, reply.welcome.mark


def _crc(stored: tuple[int, str]) -> int:
    return zlib.crc32(f"{stored[0]} {stored[1]}".encode())
