"""What the ingest server keeps for each connection: a phase, and at most one session and one open question."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from tfstream.schema.schema import Schema
from tfstream.store.write.commit_log import Log
from tfstream.store.write.sequencer import Seat
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.roster import Member


class PeerPhase(Enum):
    """Where one connection stands. Append and Ping need a session."""

    UNKNOWN = auto()  # nothing is kept of it
    ASKING = auto()  # its Hello or Finish waits for the disk
    IN_SESSION = auto()
    ASKING_IN_SESSION = auto()  # as when a producer proposes a new field while its samples are in flight


class PeerEvent(Enum):
    ASK = auto()  # a Hello or a Finish came, which replaces any earlier one
    WELCOME = auto()  # the Hello was answered with a new session
    FINISHED = auto()  # the Finish was answered
    END = auto()  # a Bye, a refusal, a long silence, or a Hello for a stream that does not exist


TRANSITIONS = {
    (PeerPhase.UNKNOWN, PeerEvent.ASK): PeerPhase.ASKING,
    (PeerPhase.ASKING, PeerEvent.ASK): PeerPhase.ASKING,
    (PeerPhase.ASKING, PeerEvent.WELCOME): PeerPhase.IN_SESSION,
    (PeerPhase.ASKING, PeerEvent.FINISHED): PeerPhase.UNKNOWN,
    (PeerPhase.IN_SESSION, PeerEvent.ASK): PeerPhase.ASKING_IN_SESSION,
    (PeerPhase.ASKING_IN_SESSION, PeerEvent.ASK): PeerPhase.ASKING_IN_SESSION,
    (PeerPhase.ASKING_IN_SESSION, PeerEvent.WELCOME): PeerPhase.IN_SESSION,
    (PeerPhase.ASKING_IN_SESSION, PeerEvent.FINISHED): PeerPhase.IN_SESSION,
    **{(phase, PeerEvent.END): PeerPhase.UNKNOWN for phase in PeerPhase},
}


@dataclass(eq=False)
class Session:
    peer: bytes
    user: str
    log: Log
    seat: Seat
    dropped: int  # how many samples the producer has said it dropped
    heard: float
    member: Member
    probed: bool = False  # its connection was tried after it was last heard


@dataclass(frozen=True)
class Question:
    """A Hello or a Finish."""

    request: pb.Request
    proposal: Schema | None
    user: str
    log: Log
