"""Checks what each client may do to each stream. A user is a client's public key in hex, proved by the handshake.

Every request is checked against the current grants, so revoking a key also affects its open connections. A
stream's grants cover its annotations.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

from tfstream.daemon.config.settings import AuthSettings, is_local
from tfstream.store.format.layout import owner_of
from tfstream.wire.messages import Refused


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")


class Grants:
    """Thread-safe, because `update` replaces the table whole. It cannot turn authentication on or off."""

    def __init__(self, auth: AuthSettings) -> None:
        self._unauthenticated = auth.keys is None
        self.update(auth)

    def update(self, auth: AuthSettings) -> None:
        self._grants = {
            client.key.hex(): (name, {grant: _any_of(getattr(client, grant)) for grant in ("write", "read", "admin")})
            for name, client in auth.clients.items()
        }

    def knows(self, user: str) -> bool:
        return self._unauthenticated or user in self._grants

    def name_of(self, user: str) -> str:
        """The client's name in `auth.clients`. Empty if it has none."""
        return self._grants.get(user, ("", {}))[0]

    def may(self, user: str, stream: str, grant: str) -> bool:
        try:
            self._permit(user, stream, grant)
        except Refused:
            return False
        return True

    def may_read(self, user: str, stream: str) -> bool:
        return self.may(user, stream, "read")

    def admin(self, user: str, stream: str, ingest: str) -> None:
        """With no keys, only a daemon whose `ingest` address is closed to other hosts takes such requests there."""
        if self._unauthenticated and not is_local(ingest):
            raise Refused(
                "this daemon has no keys and is open to the network, so it deletes and repairs nothing for a client. "
                "Run the command on its host, with its root in place of the address. Or set up keys, with a grant "
                "of `admin`",
                "denied",
            )
        self._permit(user, stream, "admin")

    def write(self, user: str, stream: str) -> None:
        self._permit(user, stream, "write")

    def read(self, user: str, stream: str | None) -> None:
        """A stream of None stands for the list of streams."""
        self._permit(user, stream, "read")

    def _permit(self, user: str, stream: str | None, action: str) -> None:
        if self._unauthenticated:
            return
        name, patterns = self._grants.get(user, (None, {}))
        if name is None:
            raise Refused(f"the key {user} has been revoked. Add it to the daemon's auth.clients again", "denied")
        # The answer does not reveal whether the stream exists. The slice bounds the work; valid names are shorter.
        if stream is not None and not patterns[action].match(owner_of(stream)[:256]):
            verb = "administer" if action == "admin" else action
            raise Refused(
                f"the client {name} may not {verb} {owner_of(stream)!r:.150}. "
                f"Add it to the daemon's auth.clients.{name}.{action}",
                "denied",
            )
