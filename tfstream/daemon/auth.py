"""Who may do what. A user is a client's public key in hex, which the handshake has proved that it owns.

Every request is checked against the grants of that moment, so a revoked key loses the connections that it has open.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tfstream.daemon.config.settings import AuthSettings
from tfstream.wire.messages import Refused


@dataclass(frozen=True)
class _Grant:
    name: str
    streams: dict[str, re.Pattern[str]]  # by action


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")


class Grants:
    """Safe on any thread. Whether keys are needed at all is fixed at the start."""

    def __init__(self, auth: AuthSettings) -> None:
        self._open = auth.keys is None
        self.update(auth)

    def update(self, auth: AuthSettings) -> None:
        self._grants = {
            client.key.hex(): _Grant(name, {"write": _any_of(client.write), "read": _any_of(client.read)})
            for name, client in auth.clients.items()
        }

    def knows(self, user: str) -> bool:
        return self._open or user in self._grants

    def write(self, user: str, stream: str) -> None:
        self._permit(user, stream, "write")

    def read(self, user: str, stream: str | None) -> None:
        """A stream of None stands for the list of streams."""
        self._permit(user, stream, "read")

    def _permit(self, user: str, stream: str | None, action: str) -> None:
        if self._open:
            return
        grant = self._grants.get(user)
        if grant is None:
            raise Refused(f"the key {user} has been revoked. Add it to the daemon's auth.clients again", "denied")
        # The answer is the same whether the stream exists or not. No name is long enough to be cut.
        if stream is not None and not grant.streams[action].match(stream[:256]):
            raise Refused(
                f"the client {grant.name} may not {action} {stream!r:.150}. "
                f"Add it to the daemon's auth.clients.{grant.name}.{action}",
                "denied",
            )
