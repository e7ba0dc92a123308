"""The one place that opens ZeroMQ sockets: a client's `Connection`, and the daemon's `Listener`."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import select
import socket as system_socket
import stat
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import zmq
import zmq.utils.garbage  # registers its exit hook now, so that it runs after those of the modules that import this one

from tfstream.errors import BadArgument, RefusedError, StorageError
from tfstream.schema.rows import Buffer
from tfstream.wire import curve, hosts
from tfstream.wire.keys import Keys, client_keys
from tfstream.wire.messages import Message, TwoFrames

_COPY_BELOW = 64 << 10  # larger messages pass to and from ZeroMQ with no copy
_MOST_RECEIVED = 32  # messages of one peer that ZeroMQ holds for the daemon. The rest wait in the peer's memory
_PROBE_AFTER = 0.25  # seconds with no first reply
_USER_CHARACTERS = 64  # a public key in hex
_NOW, _MORE, _EVENTS, _READABLE = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)
_contexts: dict[int, zmq.Context[zmq.Socket[bytes]]] = {}
_routes: dict[str, hosts.HostRoute] = {}  # by address: the route that answered, if the first one did not


def is_address(place: object) -> bool:
    """Whether `place` names a daemon's socket. A mistyped address raises, or it would be taken for a folder."""
    if not isinstance(place, str):
        return False
    if re.fullmatch(r"tcp://(\[[^\]]+\]|[^:/*\s]+):[0-9]{1,5}|ipc://.+", place):
        return True
    if re.match(r"(?i)\s*(tcp|ipc|udp|inproc|https?):/|[\w.-]*:[0-9]{2,5}$", place):
        raise BadArgument(f"{place!r} is not an address. Write tcp://HOST:PORT or ipc://PATH")
    return False


def _socket(kind: int) -> zmq.Socket[bytes]:
    # A child of fork must neither use nor close its parent's context.
    if os.getpid() not in _contexts:
        _contexts.setdefault(os.getpid(), zmq.Context()).set(zmq.MAX_SOCKETS, 16384)
    try:
        made = _contexts[os.getpid()].socket(kind)
    except zmq.ZMQError as error:
        raise StorageError(f"cannot open a socket: {error.strerror}. Raise the limit: ulimit -n") from None
    made.linger = 0
    return made


class Connection:
    """A DEALER socket. One thread calls it at a time, except that any thread may `wait`.

    If the first reply is late, it probes for the reason: keys that do not match, or a host name whose daemon listens
    in the other IP family.
    """

    zero_copy = True
    """False on a signal handler's connection, and on the class once the process exits.

    Zero-copy sends need a thread of pyzmq's, which starts under a lock and which pyzmq's exit hook stops for good.
    """

    def __init__(self, address: str, keys: str | os.PathLike[str] | None = None) -> None:
        self.name = f"the daemon at {address}"
        self._address = address
        self._keys = client_keys(keys)
        self._key_probe: curve.KeyProbe | None = None
        self._route_probe: curve.MechanismProbe | None = None
        self._open()

    def _open(self) -> None:
        routes = hosts.routes_to(self._address)
        self._route = _routes.get(self._address, routes[0])
        self._other_route = next((route for route in routes if route != self._route), None)
        self._unanswered: list[Message] = []  # what must be sent again if the other route is taken
        self._torn = False  # a request's first frame may have been sent without its second
        self._socket = self._dial(self._route, zmq.DEALER, self._keys)
        self._fd = int(self._socket.fileno())
        self._pid = os.getpid()
        self._probe_at: float | None = time.monotonic() + _PROBE_AFTER  # None once the handshake is known to work

    def _dial(
        self,
        route: hosts.HostRoute,
        kind: int,
        keys: Keys | None,
        prepare: Callable[[zmq.Socket[bytes]], None] = lambda socket: None,
    ) -> zmq.Socket[bytes]:
        dealer = _socket(kind)
        dealer.sndhwm = 0  # the protocol bounds what is in flight, in bytes
        dealer.reconnect_ivl, dealer.reconnect_ivl_max = 50, 500
        dealer.ipv6 = route.ipv6
        try:
            if keys is not None:
                curve.as_client(dealer, keys, self._address)
            prepare(dealer)
            dealer.connect(route.endpoint)
        except (zmq.ZMQError, RefusedError) as error:
            dealer.close()
            raise BadArgument(f"cannot connect to {self._address}: {getattr(error, 'strerror', error)}") from None
        return dealer

    def send(self, message: Message) -> None:
        if self._torn:  # by Ctrl-C. This message would become the second frame
            self.reset()
        if self._other_route is not None:
            self._unanswered.append(message)
        try:
            if isinstance(message, TwoFrames):
                self._torn = True
                self._socket.send(message.head, _NOW | _MORE)
                message = message.body
            self._socket.send(message, _NOW, len(message) < _COPY_BELOW or not self.zero_copy)
            self._torn = False
        except zmq.Again:
            # ZeroMQ has given up after a failed handshake. The message is lost, and the protocol will resend it.
            self._probe_at = self._probe_at or time.monotonic()

    def receive(self) -> tuple[Buffer, Buffer] | None:
        """A reply's header and body, if one has come. Raises if the daemon and this client disagree on keys."""
        if not self._socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            if self._probe_at is not None and time.monotonic() >= self._probe_at:
                self._check_handshake()
            return None
        if self._probe_at is not None:
            self._stop_probing()
        header = last = self._socket.recv(_NOW, False)
        while last.more:
            last = self._socket.recv(_NOW, False)
        return header.bytes, b"" if last is header else last.buffer

    def _check_handshake(self) -> None:
        self._key_probe = self._key_probe or curve.KeyProbe(self._address, self._keys, partial(self._dial, self._route))
        try:
            if self._key_probe.passed():
                self._stop_probing()
        except RefusedError:
            self.reset()
            raise
        if self._other_route is not None:
            self._route_probe = self._route_probe or curve.MechanismProbe(partial(self._dial, self._other_route))
            if self._route_probe.mechanism() is not None:
                self._take_route(self._other_route)

    def _take_route(self, route: hosts.HostRoute) -> None:
        unanswered = self._unanswered
        _routes[self._address] = route
        self.reset()
        self._other_route = None  # or a distant daemon that listens in both families would be chased back and forth
        for message in unanswered:
            self.send(message)

    def _stop_probing(self) -> None:
        if self._key_probe is not None:
            self._key_probe.close()
        if self._route_probe is not None:
            self._route_probe.close()
        self._probe_at = self._key_probe = self._route_probe = self._other_route = None
        self._unanswered = []

    def wait(self, seconds: float) -> None:
        """Returns early if a reply may have come. Call it only right after `receive` has found none."""
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        poller.poll(1000 * (seconds if self._probe_at is None else min(seconds, 0.05)))

    def reset(self) -> None:
        """Reconnects. After a network partition, a dead TCP connection can stay open for many minutes."""
        self.close()
        self._open()

    def close(self, linger: float = 0.0) -> None:
        if self._pid == os.getpid():
            self._stop_probing()
            self._socket.close(int(linger * 1000))


class Listener:
    """A bound ROUTER socket, for one thread."""

    def __init__(
        self, address: str, setting: str, *, largest: int, queued: int, ipc_mode: int, keys: Keys | None = None
    ) -> None:
        """`setting` names the address in errors. `largest` bounds a message, and `queued` each peer's queues.

        With `keys`, call `guard` first.
        """
        self._keyed = keys is not None
        self._path = address.removeprefix("ipc://") if address.startswith("ipc://") else None
        self.socket = _socket(zmq.ROUTER)
        self.socket.maxmsgsize = largest
        self.socket.sndhwm = queued
        self.socket.rcvhwm = min(queued, _MOST_RECEIVED)
        self.socket.backlog = 4096
        self.socket.tcp_keepalive = 1  # frees the connections of hosts that have vanished
        self.socket.tcp_keepalive_idle = 120
        if keys is not None:
            curve.as_daemon(self.socket, keys)
        try:
            self.address = self._bind(address, ipc_mode)
        except (zmq.ZMQError, OSError) as error:
            self.socket.close()
            cure = "Stop whatever uses it" if error.errno == errno.EADDRINUSE else "Check its host or its folder"
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
            raise StorageError(
                f"cannot listen on {address}: {reason}. {cure}, or choose another address with --{setting}"
            ) from None

    def _bind(self, address: str, ipc_mode: int) -> str:
        """Returns the address, with the port that was bound."""
        if self._path is None:
            return self._bind_tcp(address)
        if self._path.startswith("@"):
            self.socket.bind(address)
            return address
        # ZeroMQ deletes whatever is at the path, even a file, or the socket of a live daemon.
        if os.path.lexists(self._path):
            if not stat.S_ISSOCK(os.lstat(self._path).st_mode):
                raise FileExistsError(errno.EEXIST, "")
            with system_socket.socket(system_socket.AF_UNIX) as probe:
                if probe.connect_ex(self._path) == 0:
                    raise OSError(errno.EADDRINUSE, "")
        umask = os.umask(0o177)  # or others could connect before the mode is set
        try:
            self.socket.bind(address)
        finally:
            os.umask(umask)
        os.chmod(self._path, ipc_mode)
        return address

    def _bind_tcp(self, address: str) -> str:
        """Binds an interface, an address, or each address of a name that is this host's."""
        host, _, port = address.replace("//localhost:", "//127.0.0.1:").removeprefix("tcp://").rpartition(":")
        bound: list[str] = []
        for place in [host] if hosts.is_interface(host) else hosts.local_addresses(host.strip("[]")):
            self.socket.ipv6 = ":" in place
            self.socket.bind(f"tcp://[{place}]:{port}" if ":" in place else f"tcp://{place}:{port}")
            bound.append(self.socket.last_endpoint.decode())  # type: ignore[union-attr]
            port = bound[0].rpartition(":")[2]
        return bound[0]

    def messages(self, most: int, most_bytes: int) -> Iterator[tuple[bytes, Message, str]]:
        """Yields the peer, the bytes and the user of each waiting message, until either bound is reached."""
        receive = self.socket.recv
        for _ in range(most):
            try:
                peer = receive(_NOW)
            except zmq.Again:
                return
            frame = receive(_NOW, False)
            message: Message = frame.bytes if len(frame) < _COPY_BELOW else frame.buffer
            user = str(frame.get("User-Id")) if self._keyed else ""
            if frame.more:
                head = frame.bytes
                frame = receive(_NOW, False)
                message = TwoFrames(head, frame.buffer)
            while frame.more:
                frame = receive(_NOW, False)
                message = b""  # no request has three frames
            # A peer chooses its own routing id. With its key in front, it cannot take over another user's session.
            yield user.encode() + peer, message, user
            most_bytes -= len(message)
            if most_bytes <= 0:
                return

    def send(self, peer: bytes, header: bytes, body: Any = None) -> None:
        """Never blocks. A reply to a peer that has gone, or that reads nothing, is dropped."""
        self.socket.get(_EVENTS)  # or ZeroMQ may not have heard yet that the peer's queue has emptied
        self.socket.send(peer[_USER_CHARACTERS:] if self._keyed else peer, _NOW | _MORE)
        self.socket.send(header, _NOW if body is None else _NOW | _MORE)
        if body is not None:
            self.socket.send(body, _NOW, len(body) < _COPY_BELOW)

    def reaches(self, peer: bytes) -> bool:
        """False if the peer's connection has closed. ZeroMQ tells only a sender, so this sends an empty reply."""
        self.socket.router_mandatory = 1
        try:
            self.send(peer, b"")
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH  # or else its queue is full
        finally:
            self.socket.router_mandatory = 0
        return True

    def close(self) -> None:
        self.socket.close(linger=200)
        if self._path is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._path)


def guard(admit: Callable[[str, str], bool]) -> None:
    """Lets `admit(user, host)` decide on each peer of this process's listeners that have keys."""
    curve.start_gate(_socket(zmq.REP), admit)


def finish_sending() -> None:
    """Waits for the closed sockets of this process to send what they still hold. Every socket must be closed."""
    if (context := _contexts.pop(os.getpid(), None)) is not None:
        context.term()
