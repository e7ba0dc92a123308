"""Fetches a large record from a daemon in pieces, several at once, so that no message grows with the sample."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from tfstream import limits
from tfstream.client.transport.requests import Requester
from tfstream.errors import CorruptionError
from tfstream.schema.batch import Array
from tfstream.tfrecord.codec.framing import OVERHEAD, Records
from tfstream.tfrecord.codec.stored_record import Outline
from tfstream.wire import messages_pb2 as pb

_IN_FLIGHT = 4
_TRAVEL_SECONDS = 1.0  # that a piece may take on a slow link, before it counts as late


def fetch_record(caller: Requester, request_of: Callable[..., pb.Request], reply: pb.Reply) -> Records:
    """The record that the reply outlines. Its CRC is left to the decoder."""
    told = reply.outline
    outline = Outline(told.head, [(extent.position, extent.size) for extent in told.extents], told.foot)
    if not (told.extents and OVERHEAD <= outline.size <= limits.RECORD_BYTES + OVERHEAD):
        raise CorruptionError(f"the daemon has outlined a record of {outline.size} bytes")
    offset = told.extents[0].offset
    records, holes = outline.allocate()
    unasked = deque(holes)
    asked: deque[tuple[pb.Request, Array]] = deque()
    while unasked or asked:
        most = max(reply.piece_bytes, limits.KIB)
        while unasked and len(asked) < _IN_FLIGHT:
            position, hole = unasked.popleft()
            if len(hole) > most:
                unasked.appendleft((position + most, hole[most:]))
            request = request_of(extent=pb.Extent(offset=offset, position=position, size=min(len(hole), most)))
            caller.send_ahead(request)
            asked.append((request, hole[:most]))
        request, hole = asked.popleft()
        # Replies may overtake each other, so the states that they carry are not used.
        reply, body = caller.call(request, held=_TRAVEL_SECONDS)
        if not 0 < len(body) <= len(hole):
            raise CorruptionError(f"the daemon gave {len(body)} bytes for an extent of {len(hole)}")
        hole[: len(body)] = np.frombuffer(body, np.uint8)
        if len(body) < len(hole):  # more readers have come, and each has a smaller share
            unasked.appendleft((request.extent.position + len(body), hole[len(body) :]))
    return records
