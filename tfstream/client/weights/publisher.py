"""`Publisher`: stores each tree as one sample, and returns its offset once it is durable.

At most one version is unconfirmed at a time. So the offset that comes with an Ack is that version's.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from typing import Any

from tfstream import limits
from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import absolute, integer, seconds
from tfstream.client.transport.ingest_channel import IngestChannel, check_target, link_to
from tfstream.client.waiting import Wait
from tfstream.client.weights.layout import Layout, Nodes, flatten, schema_for
from tfstream.errors import RefusedError, SchemaError
from tfstream.store.policy import Policy
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire.ingest_client import Outbox

_FIRST_CONTACT_SECONDS = 30.0
_LOCAL_POLICY = Policy(min_free=64 * limits.MIB)


class Publisher(StrictAttributes):
    """Publishes versions of a model's weights. Threads may share one; a copy in another process starts afresh.

    Args:
        target: a daemon's ingest address, or a root to write with no daemon.
        name: the stream's name. The first tree creates it, and fixes the structure of all later ones.
        keep: how many of the newest versions stay on the disk.
        keys: the client's key file, if the daemon asks for one.
        timeout: seconds after which `publish` raises `Timeout`; None for never. By default the first contact gives
            up after 30 s, and later `publish` waits for as long as it takes, and logs that it does.
    """

    def __init__(
        self, target: PathLike, name: str, *, keep: int = 3, keys: PathLike | None = None, timeout: Any = ...
    ) -> None:
        check_target(target, name)
        self._target = absolute(target)
        self._name = name
        self._keep = integer("keep", keep, 1, 2**32 - 1)
        self._keys = absolute(keys) if keys and isinstance(keys, str | os.PathLike) else keys
        self._timeout = timeout if timeout is ... else seconds(timeout)
        self._closed = False
        self._connections: dict[int, _Connection] = {}  # by process: a child of `fork` must not touch its parent's
        weakref.finalize(self, _abandon, self._connections)

    def publish(self, tree: Any) -> int:
        """Copies the tree, and returns its version once it is on the target's disk.

        After `Timeout` or Ctrl-C the tree may still become a version, but only before any later one of this publisher.
        """
        nodes, arrays = flatten(tree)
        own = self._connections.setdefault(os.getpid(), _Connection())
        with own.lock:
            if self._closed:
                raise self._closed_error()
            wait = Wait(None if self._timeout is ... else self._timeout)
            if own.layout is None:
                self._connect(own, nodes, Wait(_FIRST_CONTACT_SECONDS) if self._timeout is ... else wait)
            assert own.layout is not None and own.channel is not None
            row = own.layout.row(nodes, arrays)
            outbox = own.channel.outbox
            self._confirm(own.channel, wait)  # one that an earlier call gave up on
            outbox.add(row, 1, own.layout.fields)
            del row, arrays
            self._confirm(own.channel, wait)
            return outbox.seen - 1

    def close(self) -> None:
        """Frees the connection, or the stream of a root. A `publish` that another thread is waiting in raises."""
        self._closed = True
        if (own := self._connections.get(os.getpid())) is not None:
            with own.lock:
                own.close()

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        options = {"keep": self._keep, "keys": self._keys, "timeout": self._timeout}
        return functools.partial(Publisher, self._target, self._name, **options), ()

    def _connect(self, own: _Connection, nodes: Nodes, wait: Wait) -> None:
        """Creates the stream if there is none. A stream that refuses the tree is left as it was, `keep` included."""
        proposal = schema_for(nodes)
        own.close()
        link = link_to(self._target, self._name, self._keys, _LOCAL_POLICY)
        channel = own.channel = IngestChannel(link, Outbox(self._name, os.urandom(16)))
        stored = channel.greet(None, wait)
        if stored is None:
            try:
                stored = channel.greet(proposal, wait)
            except SchemaError:  # another producer may have been faster
                if (stored := channel.greet(None, wait)) is None:
                    raise
        assert stored is not None
        own.layout = Layout(stored, f"stream {self._name} at {self._target}")

    def _confirm(self, channel: IngestChannel, wait: Wait) -> None:
        outbox = channel.outbox

        def done() -> bool:
            if self._closed:
                raise self._closed_error()
            return outbox.confirmed >= outbox.number

        channel.until(done, wait, lambda: f"a version of {self._name} to be stored by ")

    def _closed_error(self) -> RefusedError:
        return RefusedError(f"this publisher of {self._name} is closed. Make a new one")


class _Connection:
    """What a publisher has in one process. `lock` guards the rest, and is reentrant for a signal handler's `close`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.channel: IngestChannel | None = None
        self.layout: Layout | None = None  # set once the stream has accepted this publisher

    def close(self) -> None:
        channel = self.channel
        self.channel = self.layout = None
        if channel is not None:
            channel.close()


def _abandon(connections: dict[int, _Connection]) -> None:
    """Closes a publisher that was dropped, or is still open at exit."""
    if (own := connections.get(os.getpid())) is None or own.channel is None:
        return
    if threading.current_thread() is not threading.main_thread():
        # The garbage collector may be running on a thread of the root's writer, which `close` waits for.
        threading.Thread(target=own.close, name="tfstream-close").start()
    elif own.lock.acquire(blocking=False):  # or else a daemon thread is still publishing at exit
        own.close()
        own.lock.release()
