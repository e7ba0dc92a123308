"""Opens the `Source` that an address, a folder or a URL names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfstream.client.sources.daemon_source import DaemonSource
from tfstream.client.transport.requests import GRACE, Requester
from tfstream.errors import BadArgument
from tfstream.objects.backend import is_url
from tfstream.objects.bucket import Bucket
from tfstream.store.archive.archive_source import ArchiveSource
from tfstream.store.archive.listing import archived_streams
from tfstream.store.format.layout import stream_names
from tfstream.store.read.root_source import RootSource
from tfstream.store.source import Source
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.sockets import Connection, is_address

PATIENCE = 10.0  # the default wait for an answer, wherever nobody has asked to follow a stream
MOST_SOURCES = 1 << 15


def addresses_of(source: PathLike | Sequence[PathLike]) -> list[PathLike]:
    """Checks a user's argument that names one source or a list of them."""
    addresses: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not 0 < len(addresses) <= MOST_SOURCES or not all(isinstance(a, str | os.PathLike) for a in addresses):
        raise BadArgument(f"a source is a reader address, a root, a URL or a list of those, got {source!r:.200}")
    return addresses


def open_source(
    source: PathLike,
    stream: str,
    *,
    keys: PathLike | None = None,
    timeout: float | None = None,
    patience: float | None = PATIENCE,
    grace: float = GRACE,
    mapped: bool = True,
) -> Source:
    """Does no I/O. A daemon or a store may take `timeout` seconds for any answer, and `patience` for its first.

    A daemon that listens has at least `grace` seconds, and a store at least one attempt.
    Without `mapped`, a root is never mapped into memory.
    """
    if is_address(source):
        caller = Requester(lambda: Connection(str(source), keys), timeout, patience, str(source), grace)
        return DaemonSource(caller, stream)
    if is_url(source):
        return ArchiveSource(Bucket(str(source), None, timeout, patience), stream)
    return RootSource(_root(source), stream, mapped=mapped)


def list_streams(source: PathLike, *, keys: PathLike | None = None, timeout: float | None = PATIENCE) -> list[str]:
    if not isinstance(source, str | os.PathLike):
        raise BadArgument(f"a source is a reader address, a root or a URL, got {source!r:.200}")
    if not is_address(source):
        if is_url(source):
            return archived_streams(Bucket(str(source), None, timeout, timeout))
        return stream_names(_root(source))
    caller = Requester(lambda: Connection(str(source), keys), timeout, timeout, str(source))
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
