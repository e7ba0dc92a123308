"""Answers `Annotate` requests, for both sockets. It waits for the disk, so it is called on workers."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tfstream import limits
from tfstream.errors import Busy
from tfstream.store.format import annotation
from tfstream.store.format.layout import DiskError, StreamFolder, check_name
from tfstream.store.fs.disk import Disk
from tfstream.store.state import StreamState, removed
from tfstream.store.write.annotation_log import AnnotationLog, Origin
from tfstream.store.write.registry import LogRegistry
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.messages import Refused

TURN_SECONDS = 1.0  # how long a worker waits for another process that annotates the root
_CACHED_LOGS = 64
_ID_BYTES = 16


class Annotator:
    """Thread-safe. `permit(user, stream)` raises unless the user may write to the stream."""

    def __init__(self, logs: LogRegistry, permit: Callable[[str, str], None], disk: Disk) -> None:
        self._logs = logs
        self._permit = permit
        self._disk = disk
        self._log_of = functools.lru_cache(_CACHED_LOGS)(self._open)

    def answer(self, user: str, request: pb.Request, state: StreamState | None) -> pb.Reply:
        """`state` is that of the request's stream."""
        stream = check_name(request.stream)
        self._permit(user, stream)
        state = annotated_stream(request, state)
        asked = request.annotate
        annotations = _checked(asked)
        if (writing := self._logs.get(stream)) is not None and (reason := writing.pause()):
            raise Busy(reason, "disk_full")
        origin = Origin((asked.writer, asked.forwarder), asked.number, asked.seen, asked.mark)
        try:
            expected, mark = self._log_of(stream, state.identity).append_once(annotations, origin)
        except DiskError as error:
            raise Busy(f"its disk to work again: {error}", "storage") from None
        return pb.Reply(welcome=pb.Welcome(expected=expected, mark=mark))

    def _open(self, stream: str, identity: bytes) -> AnnotationLog:
        return AnnotationLog(StreamFolder(self._logs.root, stream), identity, self._disk, TURN_SECONDS)


def annotated_stream(request: pb.Request, state: StreamState | None) -> StreamState:
    """Returns `state`, unless the stream is missing or is not the one that the request means."""
    if request.identity and (state is None or state.identity != request.identity):
        raise removed(request.stream)
    if state is None:
        raise Refused(f"there is no stream {request.stream}", "refused")
    return state


def _checked(asked: pb.Annotate) -> list[tuple[int, str]]:
    """Every reader of the stream has to understand what is stored, whatever client has sent it."""
    if len(asked.writer) != _ID_BYTES or len(asked.mark) > _ID_BYTES or asked.number >= messages.LAST_NUMBER:
        raise Refused(f"an Annotate needs a writer of {_ID_BYTES} bytes, a mark of no more, and a number below 2**62")
    if not len(asked.episodes) == len(asked.values) <= limits.MESSAGE_SAMPLES:
        raise Refused(f"an Annotate holds up to {limits.MESSAGE_SAMPLES} episodes, and values for each")
    texts = [annotation.dumps(annotation.loads(text)) for text in asked.values]
    return list(zip(asked.episodes, texts, strict=True))
