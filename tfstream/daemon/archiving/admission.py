"""Keeps producers from beginning a stream under a name that another stream has in the archive.

Its samples could never be uploaded. Only a name that the root lacks is looked up, so no stream that exists ever waits
for the archive. If the archive does not answer soon, a new stream is begun all the same: its samples are safer on the
disk than in a producer.
"""

from __future__ import annotations

import contextlib
import math
import shlex
import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tfstream.errors import Busy, Error, StorageError
from tfstream.objects.bucket import Bucket
from tfstream.objects.workers import Workers
from tfstream.store.archive import claims
from tfstream.store.archive.listing import holds_stream
from tfstream.store.format.layout import is_name, stream_names
from tfstream.store.fs import archive_notes
from tfstream.store.fs.lock import holder_of
from tfstream.text import logger
from tfstream.wire.messages import Refused

log = logger("tfstream.archive")

# In seconds:
_PATIENCE = 3.0  # while the archive answers no look-up at all
_KEPT = 30.0  # an answer that lets producers in
_KEPT_REFUSAL = 1.0  # one that does not, from its first use
_REMINDER = 60.0  # between two lines about producers that wait for a restore


@dataclass(frozen=True)
class _Holder:
    """The stream that has a name. If it was removed, `obstacle` says why it cannot be moved aside."""

    identity: bytes
    obstacle: str = ""


@dataclass
class _Lookup:
    answer: Future[_Holder | None]
    began: float
    expires: float


class Admission:
    """For the ingest thread, which it never blocks."""

    def __init__(self, objects: Bucket, root: Path) -> None:
        self._objects = objects
        self._root = root
        self._workers = Workers("tfstream-archive-names", 4)
        self._lookups: dict[str, _Lookup] = {}  # oldest first
        self._answered = -math.inf  # when the archive last did; the workers set it
        self._reminded = -math.inf

    def survey(self) -> None:
        """Logs, in the background, which of the archive's streams the root has lost."""
        self._workers.submit(self._survey)

    def check(self, name: str, identity: bytes) -> None:
        """Raises unless a producer may go on. `identity` is that of the stream which it has been writing, if any."""
        root = self._root
        if identity and archive_notes.removal_note(root, identity).exists():
            return
        if (archive_notes.restoring(root) / name).is_dir() and holder_of(archive_notes.restore_lock(root)):
            raise Busy(f"{name} to be restored", "archive")
        now = time.monotonic()
        lookup = self._lookup(name, now)
        answer = lookup.answer
        waiting = Busy(f"{self._objects.url} to say whether it has a stream {name}", "archive")
        if not answer.done() and now - max(lookup.began, self._answered) < _PATIENCE:
            raise waiting
        is_known = answer.done() and answer.exception() is None
        if (holder := answer.result() if is_known else None) is None and (is_known or not identity):
            return
        if answer.done():
            lookup.expires = min(lookup.expires, now + _KEPT_REFUSAL)
        if holder is None:
            raise waiting  # it would be told that its stream is gone, and lose what it holds
        restore = self._restore(name)
        if identity == holder.identity:
            if now - self._reminded >= _REMINDER:
                self._reminded = now
                log.warning("%s: producers wait, since only the archive has this stream. Run: %s", name, restore)
            raise Busy(f"{name} to be restored. On the daemon's host, run: {restore}", "restore")
        if holder.obstacle:
            cure = "Let the daemon delete objects there (s3:DeleteObject), move them away yourself"
            raise self._refusal(name, f"It was removed, but cannot be moved aside: {holder.obstacle}. {cure}")
        raise self._refusal(name, f"To go on with it, run `{restore}` on the daemon's host. Or change archive.url")

    def conflict(self, name: str) -> Refused:
        """For a stream that the root has already."""
        cure = f"To go on with that one, remove the root's with `tfstream rm`, and run `{self._restore(name)}`"
        return self._refusal(name, f"{cure}. Or change archive.url, move that one's objects away")

    def forget(self, name: str) -> None:
        self._lookups.pop(name, None)

    def _restore(self, *names: str) -> str:
        return shlex.join(["tfstream", "restore", self._objects.url, str(self._root.absolute()), *names])

    def _survey(self) -> None:
        with contextlib.suppress(Error, OSError):  # look-ups and uploads report an archive that fails
            absent = set(self._objects.list(self._objects.url).folders).difference(stream_names(self._root))
            if lost := ", ".join(filter(self._is_lost, sorted(absent))):
                log.warning("the archive has streams that the root lacks: %.400s. Run: %s", lost, self._restore())

    def _is_lost(self, name: str) -> bool:
        objects = self._objects
        if not is_name(name) or claims.is_set_aside(name) or not holds_stream(objects, f"{objects.url}/{name}"):
            return False
        identity = claims.holder(objects, name)
        return identity is not None and not archive_notes.removal_note(self._root, identity).exists()

    def _refusal(self, name: str, cure: str) -> Refused:
        return Refused(
            f"the daemon's archive, {self._objects.url}, holds another stream named {name}, so these samples could "
            f"not be archived. {cure}, or choose another stream",
            "archive_conflict",
        )

    def _lookup(self, name: str, now: float) -> _Lookup:
        lookups = self._lookups
        for other in (name, next(iter(lookups), name)):
            if other in lookups and lookups[other].expires < now:
                lookups.pop(other).answer.cancel()
        if name not in lookups:
            lookups[name] = _Lookup(self._workers.submit(partial(self._ask, name)), now, now + _KEPT)
        return lookups[name]

    def _ask(self, name: str) -> _Holder | None:
        """On a worker. None if the name is free, or will be."""
        try:
            identity = claims.holder(self._objects, name)
        except (Error, OSError) as error:
            log.warning("%s: cannot find out whether the archive has another stream of this name: %s", name, error)
            raise
        self._answered = time.monotonic()
        if identity is None or not archive_notes.removal_note(self._root, identity).exists():
            return None if identity is None else _Holder(identity)
        try:
            claims.try_moving(self._objects, name, identity)
        except StorageError as error:
            return _Holder(identity, str(error))
        return None
