"""The loop behind the reader socket. It holds requests until their samples exist, and has workers answer them.

The loop never touches the disk and takes no source's lock. Each kind of work has workers of its own, so a slow search,
fsync or archive delays no other kind. Nothing is done for a stream that nobody reads, and between requests no stream
has a descriptor, but for a shard or a large record that a reader is in the middle of. A slow or dead reader costs the
replies that it has not taken, and for a few seconds its cache pins and that descriptor.
"""

from __future__ import annotations

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tfstream import limits
from tfstream.daemon.archiving.archiver import Archiver
from tfstream.daemon.fair_workers import FairWorkers
from tfstream.daemon.poller import Poller
from tfstream.daemon.readers.open_requests import LEAST_COST, OpenRequest, OpenRequests
from tfstream.daemon.readers.read_requests import NeedsTime, OpenRecord, Serving, answer
from tfstream.daemon.readers.read_throttle import ReadThrottle, catch_up_bytes
from tfstream.daemon.readers.recent_readers import RecentlyUsed, RecentReaders
from tfstream.daemon.readers.reply_budget import ReplyBudget
from tfstream.errors import Busy, Error, ExpiredError, StorageError
from tfstream.schema.batch import Array
from tfstream.store.archive.tiered_source import NeedsArchive, TieredSource
from tfstream.store.format.layout import OutOfDescriptors, annotations_of, check_log_name, owner_of, stream_names
from tfstream.store.format.scalar_copy import ScalarCopy
from tfstream.store.read.root_source import RootSource
from tfstream.store.read.shard_cache import pinning
from tfstream.store.state import StreamState
from tfstream.store.write.commit_log import Log
from tfstream.store.write.registry import LogRegistry
from tfstream.text import logger
from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.messages import Refused
from tfstream.wire.sockets import Listener

log = logger("tfstream.reads")

_THREADS = {
    "tail": 3,
    "records": 4,
    "journals": 3,
    "positions": 3,
    "annotations": 3,
    "archive": 5,
    "scans": 3,
    "whole": 3,
}
_SLOW_WORK = ("scans", "whole")  # on one large record: choosing its fields, or waiting for room to send it whole
_WORK_OF = {
    **dict.fromkeys(("watch", "read", "take", "extent"), "records"),
    **dict.fromkeys(("commit", "positions"), "positions"),
    "annotate": "annotations",
}
_OF_NO_STREAM = ("list", "producers")
_TAIL_SAMPLES = 64  # a read this near the end finds its records in the page cache
_LONGEST_WAIT = 5.0
_TICK = 0.05  # timers are rounded up to this, so that many share a wake-up
_POLLS_A_TICK = 50  # of streams that another process writes, or that do not exist yet
_BLOCK_BYTES = 4 * limits.MIB  # a reply costs as much of the interpreter as it takes to send a megabyte
_REPLY_BYTES = 48 * limits.MIB  # shared among the readers


@dataclass(frozen=True)
class _Reply:
    head: bytes  # serialized, without the request's id
    body: Array | None
    stream_exists: bool
    catch_up_bytes: int
    pins: list[object]
    opened: OpenRecord | None = None


_Result = _Reply | Error | NeedsArchive | NeedsTime | None  # None: the request should wait
_Done = tuple[list[OpenRequest], _Result]


class ReaderLoop:
    """`permit(user, stream)` raises unless the user may read the stream. `ingest` is named to a lost producer."""

    def __init__(
        self,
        listener: Listener,
        logs: LogRegistry,
        permit: Callable[[str, str | None], None],
        ingest: str,
        throttle: ReadThrottle,
        archiver: Archiver,
        annotate: Callable[[str, pb.Request, StreamState | None], pb.Reply],
        producers: Callable[[pb.Request, str], pb.Reply],
    ) -> None:
        # Any thread may use these.
        self._logs = logs
        self._permit = permit
        self._ingest = ingest
        self._archiver = archiver
        self._annotate = annotate
        self._producers = producers
        self._budget = ReplyBudget()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="tfstream-reads", daemon=True)
        self.loop: Poller[str | _Done | Callable[[], None]] = Poller(listener)
        # Only the loop's thread changes these.
        self._listener = listener
        self._throttle = throttle
        self._workers = {work: FairWorkers(f"tfstream-read-{work}", count) for work, count in _THREADS.items()}
        self._open = OpenRequests()
        self._held: dict[str, list[OpenRequest]] = {}
        self._timers: dict[int, set[str]] = {}  # for each tick, the streams whose held requests are looked at again
        self._throttled: deque[tuple[float, OpenRequest, _Reply]] = deque()  # with the time when each is due
        self._sources = RecentlyUsed(self._new_source)
        self._readers = RecentReaders()
        self.refusals: Counter[str] = Counter()
        self.sent_bytes: Counter[str] = Counter()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def readers(self) -> Counter[str]:
        """For each stream, the readers that have asked for something lately."""
        return Counter(stream for _, stream in {(peer, owner_of(name)) for peer, name in list(self._readers.entries)})

    def start(self) -> None:
        self._thread.start()

    def changed(self, changed: Log) -> None:
        """Safe on any thread."""
        if changed.name in self._held:
            self.loop.post(changed.name)

    def removed(self, stream: str) -> None:
        """Safe on any thread."""
        self.loop.post(partial(self._forget, stream))

    def stop(self) -> bool:
        """False if the loop is stuck, and still has its socket."""
        self._stopping = True
        self.loop.ring()
        self._thread.join(0.5)
        return not self.alive

    def _run(self) -> None:
        while not self._stopping:
            seconds = self._sweep() - time.monotonic()
            self.loop.sleep(None if seconds == math.inf else seconds)
            self._take_news()
            for peer, message, user in self._listener.messages(64, 4 * limits.MIB):
                self._receive(peer, message, user)
        self._listener.close()

    def _take_news(self) -> None:
        """A method of its own, so that no variable keeps the last reply, and its part of the budget, during a sleep."""
        for news in self.loop.news():
            if isinstance(news, str):
                self._release(news)
            elif isinstance(news, tuple):
                self._finish(*news)
            else:
                news()

    def _forget(self, stream: str) -> None:
        """Drops what is kept of a removed stream, and has the requests that wait for it answered."""
        names = (stream, annotations_of(stream))
        for key in [key for key in self._readers.entries if key[1] in names]:
            del self._readers.entries[key]
        for name in names:
            self._sources.entries.pop(name, None)
            self.sent_bytes.pop(name, None)
            self._release(name)

    def _sweep(self) -> float:
        """Does what is due, and returns the time when the next thing will be."""
        now = time.monotonic()
        while self._throttled and min(self._throttled[0][0], self._throttle.until) <= now:
            self._send(*self._throttled.popleft()[1:])
        for tick in [tick for tick in self._timers if tick * _TICK <= now]:
            for stream in self._timers.pop(tick):
                self._release(stream)
        throttled = min(self._throttled[0][0], now + _TICK / 4) if self._throttled else math.inf
        timer = min(self._timers, default=math.inf) * _TICK
        return min(throttled, timer, self._sources.expire(now), self._readers.expire(now))

    def _receive(self, peer: bytes, message: messages.Message, user: str) -> None:
        request_id = 0
        cost = max(len(message), LEAST_COST)
        try:
            request, kind, body = messages.parse_request(message)
            request_id = request.id
            if kind in messages.INGEST_KINDS:
                raise Refused(f"this is the daemon's reader socket. Write to {self._ingest}", "wrong_socket")
            if kind not in _OF_NO_STREAM:
                self._permit(user, check_log_name(request.stream))
            if not self._open.has_room(request.stream, cost):
                raise Busy("the daemon to answer other readers", "overloaded")
        except Error as error:
            self._refuse(peer, request_id, error)
            return
        if self._open.has(peer, request_id):
            return  # the client has repeated it
        until = request.read.start + 1 if kind == "read" else request.watch.until
        deadline = time.monotonic() + min((request.read.wait_ms or request.watch.wait_ms) / 1000, _LONGEST_WAIT)
        opened = self._readers.open_record(peer, request.stream) if kind == "extent" else None
        asked = OpenRequest(peer, user, request, kind, body, cost, until, deadline, opened)
        self._open.add(asked)
        if asked.is_early(self._durable(request.stream), if_unknown=False):
            self._hold(asked)
        else:
            self._submit([asked])

    def _durable(self, stream: str) -> StreamState | None:
        """The stream's state, if this daemon writes it."""
        writing = self._logs.get(stream)
        return None if writing is None else writing.state

    def _hold(self, asked: OpenRequest) -> None:
        stream = asked.request.stream
        self._held.setdefault(stream, []).append(asked)
        state = self._durable(stream)  # a commit may have come before `changed` could find the stream in `_held`
        if not asked.is_early(state, if_unknown=True):
            self.loop.post(stream)
        last = math.ceil(asked.deadline / _TICK)
        ticks = range(int(time.monotonic() / _TICK) + 1, last) if state is None else ()
        tick = next((tick for tick in ticks if len(self._timers.get(tick, ())) < _POLLS_A_TICK), last)
        self._timers.setdefault(tick, set()).add(stream)

    def _release(self, stream: str) -> None:
        """Looks at a stream's held requests again. Readers that tail it together share one answer."""
        state = self._durable(stream)
        groups: dict[object, list[OpenRequest]] = {}
        for asked in self._held.pop(stream, []):
            if asked.is_early(state, if_unknown=False):
                self._hold(asked)
            else:
                groups.setdefault(asked if state is None else asked.sharing_key(), []).append(asked)
        for group in groups.values():
            self._submit(group)

    def _submit(self, group: list[OpenRequest], work: str = "") -> None:
        asked = group[0]
        stream = asked.request.stream
        source = None if asked.kind in _OF_NO_STREAM else self._sources.use(stream)
        work = work or _WORK_OF.get(asked.kind, "journals")
        follows = work == "records" and asked.kind in ("watch", "read")
        if follows and source and source.state and (state := self._durable(stream)):
            work = "tail" if asked.kind == "watch" or state.end - asked.until < _TAIL_SAMPLES else work
        self._workers[work].submit(stream if source else "", partial(self._serve, group, source, work))

    def _new_source(self, stream: str) -> RootSource:
        def copied(first: int) -> ScalarCopy | None:
            writing = self._logs.get(stream)
            return None if writing is None else writing.housekeeper.scalars.get(first)

        trusted = partial(self._durable, stream)
        return RootSource(self._logs.root, stream, trusted=trusted, copied=copied, mapped=False, keep_open=False)

    def _finish(self, group: list[OpenRequest], result: _Result) -> None:
        if isinstance(result, NeedsArchive):
            self._submit(group, "archive")
            return
        if isinstance(result, NeedsTime):
            self._submit(group, "scans" if group[0].request.takes_outline else "whole")
            return
        stream = group[0].request.stream
        known = self._sources.entries.get(stream)
        if known and (isinstance(result, StorageError) or known[0].state is None):
            del self._sources.entries[stream]  # the folder holds no stream, or may hold another one
        if (writing := self._logs.get(stream)) and (written := writing.state):
            seen = known[0].state if known else None
            if seen is None or seen.identity != written.identity:
                writing.check_place()  # its folder may have been removed, and the loop must not wait by a stale state
        now = time.monotonic()
        for asked in group:
            if result is None:
                self._hold(asked)
            elif isinstance(result, _Reply) and (due := self._throttle.due(result.catch_up_bytes, now)) > now:
                self._throttled.append((due, asked, result))
            else:
                self._send(asked, result)

    def _send(self, asked: OpenRequest, result: _Reply | Error) -> None:
        request = asked.request
        self._open.remove(asked)
        if isinstance(result, Error):
            self._refuse(asked.peer, request.id, result)
            return
        if result.stream_exists:
            self._readers.answered(asked, result.pins, result.opened)
            self.sent_bytes[request.stream] += 0 if result.body is None else len(result.body)
        # Protobuf parses two messages in a row as one.
        self._listener.send(asked.peer, pb.Reply(id=request.id).SerializeToString() + result.head, result.body)

    def _refuse(self, peer: bytes, request_id: int, error: Error) -> None:
        self.refusals[messages.reason_of(error)] += 1
        if not isinstance(error, (Busy, ExpiredError)):
            log.warning("refused a reader: %s", error)
        self._listener.send(peer, messages.refusal(error, request_id))

    # The methods below run on workers.

    def _serve(self, group: list[OpenRequest], source: RootSource | None, work: str) -> None:
        self.loop.post((group, self._result(group[0], source, work)))

    def _result(self, asked: OpenRequest, source: RootSource | None, work: str) -> _Result:
        try:
            return self._answer(asked, source, work)
        except OutOfDescriptors as error:
            return Busy(f"the daemon to have a free descriptor ({error})", "overloaded")
        except (Error, NeedsArchive, NeedsTime) as error:
            return error.with_traceback(None)  # or its frames would keep large buffers and descriptors
        except Exception as error:
            log.exception("failed to answer a reader")
            return StorageError(f"the daemon failed to answer: {error!r}")

    def _answer(self, asked: OpenRequest, source: RootSource | None, work: str) -> _Reply | None:
        request = asked.request
        self._permit(asked.user, request.stream if source else None)  # it may have been revoked meanwhile
        if asked.kind == "producers":
            return _Reply(self._producers(request, asked.user).SerializeToString(), None, False, 0, [])
        if source is None:
            names = [name for name in stream_names(self._logs.root) if self._permitted(asked.user, name)]
            return _Reply(pb.Reply(streams=names).SerializeToString(), None, False, 0, [])
        if asked.kind == "annotate":
            return _Reply(self._annotate(asked.user, request, source.refresh()).SerializeToString(), None, False, 0, [])
        if asked.deadline > time.monotonic() and asked.is_early(source.refresh(), if_unknown=not request.identity):
            return None
        readers = max(1, len(self._readers.entries))
        patient = work in ("archive", *_SLOW_WORK)
        tiers = TieredSource(source, self._archiver.view(request.stream), patient=patient, readers=readers)
        largest = _BLOCK_BYTES if asked.kind in ("read", "extent") else limits.MIB
        max_bytes = max(32 * limits.KIB, min(largest, _REPLY_BYTES // (3 * readers)))
        if asked.kind in ("read", "take") and self._budget.has_slack:  # most of those readers have gone, or keep up
            max_bytes = largest
        serving = Serving(self._budget, work in _SLOW_WORK, asked.opened)
        with pinning() as pins:
            reply, body, opened = answer(tiers, request, asked.kind, asked.body, max_bytes, serving)
        if body is not None:
            self._budget.watch(body)
        behind = 0 if body is None else catch_up_bytes(request, reply, len(body))
        return _Reply(reply.SerializeToString(), body, reply.HasField("state"), behind, pins, opened)

    def _permitted(self, user: str, stream: str) -> bool:
        try:
            self._permit(user, stream)
        except Error:
            return False
        return True
