"""Who is producing: the daemon's list of producers, for `tfstream ls --producers` and the metrics. It does no I/O.

A member outlasts its sessions, so that a producer that has gone can still be named. Memory stays bounded under churn:
of those with no session only the latest are kept, and those that have closed never push out those that have not.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from tfstream.wire import messages
from tfstream.wire import messages_pb2 as pb

IDLE_SECONDS = 10.0  # with no sample
LOST_SECONDS = 35.0  # with no message, which is three missed Pings
REMEMBERED_SECONDS = 3600.0  # after its last message
GONE_MEMBERS = 1024  # so many that have closed are remembered, and as many others with no session
_RATE_SECONDS = 5.0  # a rate is the mean of the last 5 to 10 s
_PAGE = 1000  # members in one reply


@dataclass(eq=False, slots=True)
class Member:
    """One producer of one stream. Times are by the monotonic clock, and numbers are those of its samples."""

    serial: int  # in order of arrival
    stream: str
    identity: bytes  # of the stream
    id: bytes
    user: str
    arrived: float
    heard: float  # its last message
    fed: float  # its last sample, or its arrival
    counted: tuple[tuple[float, int], tuple[float, int]]  # two earlier times, and `samples` at each
    peer: bytes = b""
    name: str = ""  # only if the user has chosen one
    process: str = ""
    sporadic: bool = False  # a long time with no sample is normal
    pings: bool = True
    sessions: int = 0
    samples: int = 0  # taken since it arrived
    made: int = 0
    durable: int = 0
    dropped: int = 0
    ending: str = ""  # "closed", "failed" or "lost", if its last sign of life was one of those

    @property
    def label(self) -> str:
        return self.name or self.process or f"unnamed-{self.id[:4].hex()}"

    @property
    def backlog(self) -> int:
        return max(0, self.made - self.durable)

    def state(self, now: float) -> str:
        """One of the words that messages.proto lists for `ProducerStatus.state`."""
        if self.ending:
            return self.ending
        if self.pings and now - self.heard > LOST_SECONDS:
            return "lost"
        if self.samples and now - self.fed < IDLE_SECONDS:
            return "sending"
        return "blocked" if self.backlog else "idle"

    def gone(self, now: float) -> bool:
        return self.state(now) in ("closed", "failed", "lost")

    def hear(self, now: float) -> None:
        self.heard = now
        self.ending = ""

    def took(self, count: int, expected: int) -> None:
        """Call after `hear`."""
        self.fed = self.heard
        self.samples += count
        if expected > self.made:
            self.made = expected
        if self.fed - self.counted[1][0] >= _RATE_SECONDS:
            self.counted = self.counted[1], (self.fed, self.samples)

    def status(self, now: float, key: str, is_replaced: bool) -> pb.ProducerStatus:
        state = "replaced" if is_replaced else self.state(now)
        since, before = self.counted[0]
        return pb.ProducerStatus(
            stream=self.stream,
            name=self.label,
            process=self.process,
            key=key,
            state=state,
            samples=self.samples,
            rate=(self.samples - before) / max(now - since, 1.0) if state == "sending" else 0.0,
            backlog=self.backlog,
            dropped=self.dropped,
            since_heard=max(0.0, now - self.heard),
            since_sample=max(0.0, now - self.fed),
        )


class Roster:
    """Only the ingest thread changes it. Any thread may call `members` and `page`."""

    def __init__(self) -> None:
        self._members: dict[tuple[bytes, bytes, str, str], Member] = {}  # in order of arrival
        self._by_peer: dict[bytes, Member] = {}
        # Those with no session, the oldest first. A member is in at most one.
        self._closed: OrderedDict[Member, None] = OrderedDict()
        self._absent: OrderedDict[Member, None] = OrderedDict()
        self._serials = itertools.count(1)

    def join(self, peer: bytes, user: str, stream: str, identity: bytes, hello: pb.Hello, now: float) -> Member:
        """Call when a session begins."""
        process = _cut(hello.process)  # a spool or a forwarder keeps its id when it is restarted
        key = identity, hello.producer, user, process
        if (member := self._members.get(key)) is None:
            counted = (now, 0), (now, 0)
            member = Member(next(self._serials), stream, identity, hello.producer, user, now, now, now, counted)
            self._members[key] = member
        self._unlist(member)
        self._by_peer[peer] = member
        member.peer = peer
        member.sessions += 1
        member.name = _cut(hello.name)
        member.process = process
        member.pings = not hello.keep  # a publisher talks only while it publishes
        member.sporadic = hello.sporadic or bool(hello.keep)
        member.made = hello.made
        member.hear(now)
        return member

    def leave(self, member: Member) -> None:
        """Call when a session ends."""
        member.sessions -= 1
        self._file(member)

    def last_of(self, peer: bytes) -> Member | None:
        """The producer whose latest session was on this connection."""
        return self._by_peer.get(peer)

    def bye(self, member: Member, bye: pb.Ping, now: float) -> None:
        member.hear(now)
        member.ending = "failed" if bye.failed else "closed"
        member.made = max(member.made, bye.made)
        member.dropped = max(member.dropped, bye.dropped)
        self._file(member)

    def forget(self, stream: str) -> None:
        """Call once the stream's sessions have ended."""
        for member in [member for member in (*self._closed, *self._absent) if member.stream == stream]:
            self._remove(member)

    def members(self, now: float) -> list[Member]:
        return [member for member in list(self._members.values()) if now - member.heard < REMEMBERED_SECONDS]

    def page(
        self, request: pb.Request, now: float, may_read: Callable[[str], bool], key_name: Callable[[str], str]
    ) -> pb.Reply:
        """Answers a `producers` request."""
        reply = pb.Reply()
        members = self.members(now)
        over = replaced(members, now)
        for member in members:
            if member.serial > request.producers and request.stream in ("", member.stream) and may_read(member.stream):
                reply.producers.append(member.status(now, key_name(member.user), member in over))
                if len(reply.producers) == _PAGE:
                    reply.offset = member.serial
                    break
        return reply

    def _file(self, member: Member) -> None:
        """Puts a member that has no session among those of its kind, of which the oldest may have to go."""
        if member.sessions:
            return
        self._closed.pop(member, None)
        self._absent.pop(member, None)
        if member.ending == "closed" and not (member.samples or member.backlog or member.dropped):
            self._remove(member)  # it only asked for the schema
            return
        gone = self._closed if member.ending == "closed" else self._absent
        gone[member] = None
        if len(gone) > GONE_MEMBERS:
            self._remove(next(iter(gone)))

    def _unlist(self, member: Member) -> None:
        self._closed.pop(member, None)
        self._absent.pop(member, None)
        if self._by_peer.get(member.peer) is member:
            del self._by_peer[member.peer]

    def _remove(self, member: Member) -> None:
        self._unlist(member)
        del self._members[member.identity, member.id, member.user, member.process]


def replaced(members: list[Member], now: float) -> set[Member]:
    """Those that are lost or have failed, and whose name or id a later producer of their stream has taken."""
    latest = {(each.identity, each.user, key): each.arrived for each in members for key in (each.label, each.id)}
    return {
        each
        for each in members
        if each.state(now) in ("lost", "failed")
        and any(latest[each.identity, each.user, key] > each.heard for key in (each.label, each.id))
    }


def _cut(text: str) -> str:
    return text[: messages.NAME_CHARACTERS]
