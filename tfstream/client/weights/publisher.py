"""`Publisher`: stores each tree as one sample, and returns its offset once it is durable.

At most one version is unconfirmed at a time. So the offset that comes with an Ack is that version's.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tfstream.attributes import StrictAttributes
from tfstream.client.arguments import absolute, integer, seconds
from tfstream.client.transport.ingest_channel import IngestChannel, check_target, link_to
from tfstream.client.transport.local_link import LOCAL_POLICY
from tfstream.client.waiting import Wait
from tfstream.client.weights.layout import Layout, Nodes, flatten, schema_for
from tfstream.errors import RefusedError, SchemaError
from tfstream.schema.schema import Schema
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire import messages_pb2 as pb
from tfstream.wire.ingest_client import Outbox

_FIRST_CONTACT_SECONDS = 30.0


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
        own = self._connections.setdefault(os.getpid(), _Connection())
        with own.lock:
            if own.publishing:
                raise RefusedError("a signal handler cannot publish while the publisher's own `publish` is under way")
            try:
                own.publishing = True
                return self._publish(own, tree)
            finally:
                own.publishing = False
                if self._closed:
                    own.close()

    def close(self) -> None:
        """Frees the connection, or the stream of a root. A `publish` that is still waiting raises `RefusedError`."""
        self._closed = True
        if (own := self._connections.get(os.getpid())) is not None:
            with own.lock:
                if not own.publishing:
                    own.close()

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        options: dict[str, Any] = {"keep": self._keep, "keys": self._keys, "timeout": self._timeout}
        return functools.partial(Publisher, self._target, self._name, **options), ()

    def _publish(self, own: _Connection, tree: Any) -> int:
        self._require_open()
        nodes, arrays = flatten(tree)
        wait = Wait(None if self._timeout is ... else self._timeout)
        if own.layout is None:
            self._connect(own, nodes, Wait(_FIRST_CONTACT_SECONDS) if self._timeout is ... else wait)
        assert own.layout is not None and own.channel is not None
        outbox = own.channel.outbox
        own.layout.check(nodes)
        self._await(own.channel, wait, lambda: outbox.confirmed >= outbox.number)  # an earlier call may have given up
        outbox.add(own.layout.row(arrays), 1, own.layout.fields)
        del arrays  # those of another device are copies
        self._await(own.channel, wait, lambda: outbox.confirmed >= outbox.number)
        return outbox.own_end - 1

    def _connect(self, own: _Connection, nodes: Nodes, wait: Wait) -> None:
        """Creates the stream if there is none. A stream that refuses the tree is left as it was, `keep` included."""
        proposal = schema_for(nodes)
        own.close()
        outbox = Outbox(self._name, os.urandom(16), vet=_refuse_old_daemon)
        channel = own.channel = IngestChannel(link_to(self._target, self._name, self._keys, LOCAL_POLICY), outbox)

        def greet(proposal: Schema | None) -> Schema | None:
            outbox.propose(proposal)
            self._await(channel, wait, lambda: outbox.ready)
            return outbox.schema

        stored = greet(None)
        if outbox.finished:
            raise outbox.finished_error()
        try:
            stored = stored or greet(proposal)
        except SchemaError:  # another producer may have created the stream first
            if (stored := greet(None)) is None:
                raise
        assert stored is not None
        layout = Layout(stored, f"stream {self._name} at {self._target}")
        layout.check(nodes)
        outbox.keep = self._keep
        greet(None)
        own.layout = layout

    def _await(self, channel: IngestChannel, wait: Wait, condition: Callable[[], bool]) -> None:
        def done() -> bool:
            if condition():
                return True
            self._require_open()
            return False

        channel.until(done, wait, lambda: f"a version of {self._name} to be stored by ")

    def _require_open(self) -> None:
        if self._closed:
            raise RefusedError(f"this publisher of {self._name} is closed. Make a new one")


class _Connection:
    """What a publisher has in one process. `lock` guards the rest, and is reentrant for signal handlers."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.publishing = False
        self.channel: IngestChannel | None = None
        self.layout: Layout | None = None  # set once the stream has accepted this publisher

    def close(self) -> None:
        channel = self.channel
        self.channel = self.layout = None
        if channel is not None:
            channel.close()


def _refuse_old_daemon(welcome: pb.Welcome) -> None:
    if not welcome.takes_keep:
        raise RefusedError("this daemon is too old to take a Publisher's weights. Upgrade it")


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
