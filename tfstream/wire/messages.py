"""Messages as bytes, and errors as refusals. Nothing here does I/O."""

from __future__ import annotations

import struct
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError

from tfstream import limits
from tfstream.errors import Busy, CorruptionError, Error, ExpiredError, RefusedError, SchemaError, StorageError
from tfstream.schema.rows import Buffer
from tfstream.tfrecord.codec.framing import OVERHEAD, Records
from tfstream.wire import messages_pb2 as pb

VERSION = 1
INGEST_KINDS = frozenset({"hello", "append", "ping", "bye", "finish", "manage"})
PIECE_BYTES = limits.MIB
NAME_CHARACTERS = 128  # of a producer's name
LAST_NUMBER = 1 << 62  # the numbers of samples and annotations are below this

_LENGTH = struct.Struct("<I")
_HEADER_BYTES = limits.SCHEMA_BYTES + limits.MIB
_ERRORS: dict[pb.Refusal.Kind, type[Error]] = {
    pb.Refusal.RETRY: Busy,
    pb.Refusal.SCHEMA: SchemaError,
    pb.Refusal.STORAGE: StorageError,
    pb.Refusal.CORRUPTION: CorruptionError,
    pb.Refusal.EXPIRED: ExpiredError,
}


class Refused(RefusedError):
    """A refusal with its label for the daemon's metrics."""

    def __init__(self, message: str, reason: str = "malformed") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class TwoFrames:
    """An Append whose rows are sent as a frame of their own, so that they need not be copied behind their header."""

    head: bytes
    body: Buffer

    def __len__(self) -> int:
        return len(self.head) + len(self.body)


Message = Buffer | TwoFrames


def request_head(request: pb.Request) -> bytes:
    """The bytes of a request before its body."""
    request.version = VERSION
    header = request.SerializeToString()
    return _LENGTH.pack(len(header)) + header


def parse_request(message: Message) -> tuple[pb.Request, str, memoryview]:
    """The header, its kind, and the body."""
    if isinstance(message, TwoFrames):
        request, kind, rest = parse_request(message.head)
        if kind != "append" or len(rest):
            raise Refused("not a tfstream request: only the rows of an Append may be a second frame")
        return request, kind, memoryview(message.body)
    view = memoryview(message)
    end = _LENGTH.size + (_LENGTH.unpack_from(view)[0] if len(view) >= _LENGTH.size else 0)
    if end > min(len(view), _HEADER_BYTES):
        raise Refused("not a tfstream request: it must begin with the length of its header, and be one frame")
    try:
        request = pb.Request.FromString(bytes(view[_LENGTH.size : end]))
    except (DecodeError, UnicodeDecodeError):
        raise Refused("not a tfstream request: its header does not parse") from None
    if request.version != VERSION:
        raise Refused(f"the request has protocol version {request.version}, and this daemon speaks {VERSION}")
    kind = request.WhichOneof("kind")
    if kind is None:
        raise Refused("this daemon does not know that kind of request. Upgrade it")
    return request, kind, view[end:]


def pieces(message: TwoFrames, piece_bytes: int) -> list[TwoFrames]:
    """An Append as several, each with a piece of its rows."""
    request, _, rows = parse_request(message)
    request.append.size = len(rows)
    made = []
    for position in range(0, len(rows), piece_bytes):
        request.append.position = position
        made.append(TwoFrames(request_head(request), rows[position : position + piece_bytes]))
    return made


def refuses_two_frames(refused: pb.Refusal) -> bool:
    """Whether this is what a daemon that takes no pieces says to a request in two frames."""
    return refused.message.startswith("not a tfstream request: it must be one frame")


def parse_reply(message: Buffer) -> pb.Reply:
    try:
        return pb.Reply.FromString(bytes(message))
    except (DecodeError, UnicodeDecodeError):
        raise CorruptionError("the answer is not a tfstream daemon's. Check the address") from None


def as_text(message: object) -> str:
    """`message` as valid Unicode, which protobuf requires and which a file name need not be."""
    return str(message).encode(errors="replace").decode()


def refusal(error: Error, request_id: int) -> bytes:
    reply = pb.Reply(id=request_id, refusal=pb.Refusal(kind=_kind_of(error), message=as_text(error)))
    if isinstance(error, ExpiredError):
        reply.refusal.start = error.start
        reply.refusal.stop = error.stop
    return reply.SerializeToString()


def error_of(refused: pb.Refusal) -> Error:
    if refused.kind == pb.Refusal.EXPIRED:
        return ExpiredError(refused.message, refused.start, refused.stop)
    return _ERRORS.get(refused.kind, RefusedError)(refused.message)


def reason_of(error: Error) -> str:
    """One of a few fixed words, for a metric's label."""
    if isinstance(error, (Busy, Refused)):
        return error.reason
    return str(pb.Refusal.Kind.Name(_kind_of(error))).lower()


def _kind_of(error: Error) -> pb.Refusal.Kind:
    return next((kind for kind, cls in _ERRORS.items() if isinstance(error, cls)), pb.Refusal.REFUSED)


def block_of(records: Records) -> pb.Block:
    sizes = records.sizes
    uniform = not len(sizes) or (sizes == sizes[0]).all()
    return pb.Block(count=len(sizes), sizes=b"" if uniform else sizes.astype("<u4").tobytes())


def records_of(block: pb.Block, body: Buffer) -> Records:
    data = np.frombuffer(body, np.uint8)
    count = block.count
    if count * OVERHEAD <= len(data) and len(block.sizes) in (0, 4 * count):
        stated = np.frombuffer(block.sizes, "<u4").astype(np.int64)
        sizes = stated if len(stated) else np.full(count, len(data) // max(count, 1), np.int64)
        if sizes.sum() == len(data) and (not len(stated) or stated.min() >= OVERHEAD):
            return Records(data, sizes)
    raise CorruptionError(f"an answer of {len(data)} bytes does not hold the {count} records that it names")
