"""Takes a command's request to whichever process writes a stream. `wire.manager` answers it."""

from __future__ import annotations

import contextlib
from pathlib import Path

from tfstream.client.transport.ingest_channel import link_to
from tfstream.client.transport.requests import Requester
from tfstream.store.format.layout import root_lock
from tfstream.store.fs.lock import holder_of
from tfstream.store.policy import Policy
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.sockets import is_address

_FIRST_ANSWER_SECONDS = 10.0


def manage(target: PathLike, stream: str, asked: pb.Manage, *, keys: PathLike | None = None) -> pb.Reply:
    """`target` is a daemon's ingest address, or a root. A root needs no keys, even if a daemon is serving it."""
    patience = _FIRST_ANSWER_SECONDS if is_address(target) else None
    with contextlib.closing(Requester(lambda: link_to(target, stream, keys, Policy()), None, patience)) as requester:
        requester.call(pb.Request(stream=stream, manage=pb.Manage()))  # once it has answered, it may take its time
        return requester.call(pb.Request(stream=stream, manage=asked))[0]


def ingest_address_of(root: PathLike) -> str | None:
    """Where this host can reach the daemon that is serving a root. None if there is none."""
    ingest = holder_of(root_lock(Path(root).expanduser())).get("ingest")
    return str(ingest).replace("//*:", "//127.0.0.1:").replace("//0.0.0.0:", "//127.0.0.1:") if ingest else None
