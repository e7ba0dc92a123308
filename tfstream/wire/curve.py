"""CurveZMQ's handshake: the daemon's check of a client's key, and a client's diagnosis of a failed handshake.

ZeroMQ reports a failed handshake only to a monitor, which takes two more sockets. So a `Connection` has no monitor.
If it gets no answer, a `KeyProbe` repeats the handshake with one.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
import threading
from collections.abc import Callable

import zmq

from tfstream.errors import RefusedError
from tfstream.wire.keys import VARIABLE, Keys

_DOMAIN = b"tfstream"
_SUCCEEDED = zmq.EVENT_HANDSHAKE_SUCCEEDED
_DENIED = zmq.EVENT_HANDSHAKE_FAILED_AUTH
_MISMATCH = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_CUT = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_OPENING = b"\xff" + bytes(7) + b"\x01\x7f\x03"  # of a ZMTP greeting: the signature, and the major version
_MECHANISM = slice(12, 32)  # its place in a whole greeting
_CUTS = 2  # so many unexplained failures count as a refusal

_Dial = Callable[[int, Keys | None, Callable[["zmq.Socket[bytes]"], None]], "zmq.Socket[bytes]"]

_names = itertools.count()


def as_client(socket: zmq.Socket[bytes], keys: Keys, address: str) -> None:
    socket.curve_serverkey = keys.daemon(address)
    socket.curve_publickey = keys.public
    socket.curve_secretkey = keys.secret


def as_daemon(socket: zmq.Socket[bytes], keys: Keys) -> None:
    socket.curve_secretkey = keys.secret
    socket.curve_server = True
    socket.zap_domain = _DOMAIN
    # Not every build has this option. It matters only with no ZAP handler, and then no peer has any grant.
    with contextlib.suppress(zmq.ZMQError):
        socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)


def start_gate(socket: zmq.Socket[bytes], admit: Callable[[str, str], bool]) -> None:
    """Answers ZeroMQ's question about each new peer (ZAP) with `admit(user, host)`, until the context ends."""

    def run() -> None:
        with socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                version, request, _, host, _, mechanism, *key = socket.recv_multipart()
                user = key[0].hex() if mechanism == b"CURVE" else ""
                status = b"200" if admit(user, host.decode(errors="replace")) else b"400"
                socket.send_multipart([version, request, status, b"", user.encode(), b""])

    socket.bind("inproc://zeromq.zap.01")
    threading.Thread(target=run, name="tfstream-gate", daemon=True).start()


class MechanismProbe:
    """Asks a daemon which mechanism it uses, with the start of a greeting and no more.

    A whole greeting with the wrong mechanism would not do: the daemon may hang up before it has sent its own.
    """

    def __init__(self, dial: _Dial) -> None:
        self._socket = dial(zmq.STREAM, None, lambda socket: None)
        self._heard = b""

    def mechanism(self) -> bytes | None:
        while self._socket.poll(0):
            peer, data = self._socket.recv_multipart()
            self._heard = (self._heard + data)[: _MECHANISM.stop] if data else b""
            if not data:  # a connection has begun, or ended
                with contextlib.suppress(zmq.ZMQError):
                    self._socket.send_multipart([peer, _OPENING], zmq.NOBLOCK)
            elif len(self._heard) == _MECHANISM.stop:
                return self._heard[_MECHANISM].rstrip(b"\0")
        return None

    def close(self) -> None:
        self._socket.close()


class _TrialHandshake:
    """A trial handshake with keys, watched by a monitor."""

    def __init__(self, dial: _Dial, keys: Keys) -> None:
        self._socket = dial(zmq.DEALER, keys, self._watch)
        self._failures = 0

    def _watch(self, socket: zmq.Socket[bytes]) -> None:
        # ZeroMQ's own thread would block on a full monitor, so this one has no bound.
        self._monitor = socket.context.socket(zmq.PAIR)
        self._monitor.linger = self._monitor.rcvhwm = 0
        name = f"inproc://tfstream-probe-{next(_names)}"
        socket.monitor(name, _SUCCEEDED | _DENIED | _MISMATCH | _CUT)
        self._monitor.connect(name)

    def outcome(self) -> int | None:
        """_SUCCEEDED, _DENIED, or _CUT if it fails with no reason given."""
        while self._monitor.poll(0):
            event: int = struct.unpack("=HI", self._monitor.recv_multipart()[0])[0]
            if event in (_SUCCEEDED, _DENIED):
                return event
            self._failures += 1
            if event == _MISMATCH or self._failures >= _CUTS:  # ZeroMQ does not try again after a mismatch
                return _CUT
        return None

    def close(self) -> None:
        if not self._socket.closed:
            self._socket.monitor(None, 0)
        self._socket.close()
        self._monitor.close()


class KeyProbe:
    """`dial(kind, keys, prepare)` returns a socket that it has connected after a call of `prepare`."""

    def __init__(self, address: str, keys: Keys | None, dial: _Dial) -> None:
        self._address = address
        self._keys = keys
        self._dial = dial
        self._uses_curve = False  # a greeting has shown that the daemon uses CURVE
        self._step: MechanismProbe | _TrialHandshake = (
            MechanismProbe(dial) if keys is None else _TrialHandshake(dial, keys)
        )

    def passed(self) -> bool:
        """True if keys are not the problem, and False until that is known. Raises if they are. Never waits."""
        daemon = f"the daemon at {self._address}"
        keys = self._keys
        if isinstance(self._step, MechanismProbe):
            mechanism = self._step.mechanism()
            if keys is None:
                if mechanism == b"CURVE":
                    raise RefusedError(
                        f"{daemon} needs a key. Give a file from tfstream keygen as --keys or keys=, or in {VARIABLE}"
                    )
                return mechanism is not None
            if mechanism == b"NULL":
                raise RefusedError(
                    f"{daemon} uses no keys, and this client has {keys.path}. "
                    f"Set its auth.keys, or connect without --keys, keys= and {VARIABLE}"
                )
            if mechanism == b"CURVE":
                self.close()
                self._uses_curve = True
                self._step = _TrialHandshake(self._dial, keys)
            return False
        assert keys is not None
        outcome = self._step.outcome()
        if outcome == _DENIED:
            raise RefusedError(
                f"{daemon} does not allow the key in {keys.path}. Add {keys.public.hex()} to its auth.clients"
            )
        if outcome == _CUT:
            # A daemon with another key just hangs up. So does a proxy whose daemon is down, but a proxy never greets.
            if self._uses_curve:
                raise RefusedError(
                    f"{daemon} does not have the key that {keys.path} expects of it. "
                    "Check the address, or put that daemon's public key on the file's daemon line"
                )
            self.close()
            self._step = MechanismProbe(self._dial)
        return outcome == _SUCCEEDED

    def close(self) -> None:
        self._step.close()
