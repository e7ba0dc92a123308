"""Ends a stream: producers are refused from then on, and following readers stop at its end."""

from __future__ import annotations

from pathlib import Path

from tfstream.client.transport.ingest_channel import link_to
from tfstream.client.transport.requests import Requester
from tfstream.store.format.layout import root_lock
from tfstream.store.fs.lock import holder_of
from tfstream.store.policy import Policy
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.sockets import is_address


def finish(target: PathLike, stream: str, *, keys: PathLike | None = None, timeout: float | None = 10.0) -> int:
    """Returns the stream's end. A root that a daemon is serving is finished through that daemon."""
    if not is_address(target) and (ingest := holder_of(root_lock(Path(target).expanduser())).get("ingest")):
        target = str(ingest).replace("//*:", "//127.0.0.1:").replace("//0.0.0.0:", "//127.0.0.1:")
    requester = Requester(
        lambda: link_to(target, stream, keys, Policy()), None, timeout if is_address(target) else None
    )
    try:
        return int(requester.call(pb.Request(stream=stream, finish=pb.Empty()))[0].state.end)
    finally:
        requester.close()
