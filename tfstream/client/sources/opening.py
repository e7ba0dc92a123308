"""Opens the `Source` that an address, a folder or a URL names."""

from __future__ import annotations

import os
from pathlib import Path

from tfstream.client.sources.daemon_source import RemoteSource
from tfstream.client.transport.requests import GRACE, Caller
from tfstream.errors import BadArgument
from tfstream.objects.backend import is_url
from tfstream.objects.bucket import Objects
from tfstream.store.archive.archive_source import ArchiveView
from tfstream.store.archive.listing import archived_streams
from tfstream.store.format.layout import stream_names
from tfstream.store.read.root_source import StreamView
from tfstream.store.source import Source
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.sockets import Connection, is_address

PATIENCE = 10.0  # the default wait for an answer, wherever nobody has asked to follow a stream


def open_source(
    source: PathLike,
    stream: str,
    *,
    keys: PathLike | None = None,
    timeout: float | None = None,
    patience: float | None = PATIENCE,
    grace: float = GRACE,
) -> Source:
    """Does no I/O. A daemon or a store may take `timeout` seconds for any answer, and `patience` for its first.

    A daemon that listens has at least `grace` seconds, and a store at least one attempt.
    """
    if is_address(source):
        caller = Caller(lambda: Connection(str(source), keys), timeout, patience, str(source), grace)
        return RemoteSource(caller, stream)
    if is_url(source):
        return ArchiveView(Objects(str(source), None, timeout, patience), stream)
    return StreamView(_root(source), stream)


def list_streams(source: PathLike, *, keys: PathLike | None = None, timeout: float | None = PATIENCE) -> list[str]:
    if not isinstance(source, str | os.PathLike):
        raise BadArgument(f"a source is a reader address, a root or a URL, got {source!r:.200}")
    if not is_address(source):
        if is_url(source):
            return archived_streams(Objects(str(source), None, timeout, timeout))
        return stream_names(_root(source))
    caller = Caller(lambda: Connection(str(source), keys), timeout, timeout, str(source))
    try:
        return list(caller.call(pb.Request(list=pb.Empty()))[0].streams)
    finally:
        caller.close()


def _root(source: PathLike) -> Path:
    text = os.fspath(source)
    if "://" in text or not text:
        raise BadArgument(f"cannot read from {source!r}. Give a daemon's reader address, a folder or a URL")
    if text.startswith(("s3:/", "gs:/")):
        raise BadArgument(f"{text} is a URL that has lost a slash, as in a Path. Give it as a str")
    return Path(source).expanduser().absolute()
