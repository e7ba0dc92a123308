"""Ends a stream: producers are refused from then on, and following readers stop at its end."""

from __future__ import annotations

from tfstream.client.transport.ingest_channel import link_to
from tfstream.client.transport.manage import ingest_address_of
from tfstream.client.transport.requests import Requester
from tfstream.store.policy import Policy
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.sockets import is_address


def finish(target: PathLike, stream: str, *, keys: PathLike | None = None, timeout: float | None = 10.0) -> int:
    """Returns the stream's end. A root that a daemon is serving is finished at that daemon's address.

    The root's mailbox, which `manage` uses, would need the right to write the root, and older daemons have none.
    """
    if not is_address(target):
        target = ingest_address_of(target) or target
    requester = Requester(
        lambda: link_to(target, stream, keys, Policy()), None, timeout if is_address(target) else None
    )
    try:
        return int(requester.call(pb.Request(stream=stream, finish=pb.Empty()))[0].state.end)
    finally:
        requester.close()
