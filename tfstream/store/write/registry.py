"""The streams of one root that this process writes, each opened on first use."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from tfstream import limits
from tfstream.errors import Busy, RefusedError
from tfstream.store.format.layout import OutOfDescriptors, StreamFolder, check_name
from tfstream.store.fs.disk import Disk
from tfstream.store.policy import Policy
from tfstream.store.write.commit_log import Log
from tfstream.store.write.context import WriteContext


class LogRegistry:
    """`all` and `get` are safe on any thread, and the rest is for the ingest thread.

    `opening` sees each log before it starts. `Log` explains `changed`, and `WriteContext` the other arguments.
    """

    def __init__(
        self,
        root: Path,
        policy: Callable[[str], Policy],
        changed: Callable[[Log], None],
        *,
        disk: Disk | None = None,
        ingest: str | None = None,
        committed: Callable[[float], None] = lambda seconds: None,
        opening: Callable[[Log], None] = lambda log: None,
    ) -> None:
        self.root = root
        self._policy = policy
        self._changed = changed
        self._opening = opening
        self._context = WriteContext(root, disk or Disk(), ingest, committed)
        self.disk = self._context.disk
        self.is_daemon = ingest is not None
        self._logs: dict[str, Log] = {}
        self._suspended: set[str] = set()

    def all(self) -> list[Log]:
        return list(self._logs.values())

    def get(self, name: str) -> Log | None:
        """The stream's log, if it has been opened."""
        return self._logs.get(name)

    def open(self, name: str, *, create: bool) -> Log | None:
        """The stream's log. A log that has given up is replaced: the stream may have been repaired or released."""
        if name in self._suspended:
            raise Busy(f"{name} to be removed", "storage")
        known = self._logs.get(name)
        if known is not None and known.error is None:
            return known
        folder = StreamFolder(self.root, check_name(name))
        try:
            if known is None and not create and not folder.exists():
                return None
        except OutOfDescriptors as error:
            raise Busy(f"a free file descriptor: {error}", "storage") from None
        if known is None and len(self._logs) >= limits.STREAMS:
            raise RefusedError(
                f"{self.root} has {limits.STREAMS} streams, the limit. "
                "Remove some with `tfstream rm`, or use another root"
            )
        return self._start(folder)

    def suspend(self, name: str) -> Log | None:
        """Closes the stream's log, and returns it to be joined. The stream is not opened again until `resume`."""
        self._suspended.add(name)
        if (log := self._logs.get(name)) is not None:
            log.submit()
            log.close()
        return log

    def forget(self, name: str) -> None:
        """Drops the closed log of a stream that is gone."""
        del self._logs[name]

    def resume(self, name: str) -> None:
        self._suspended.remove(name)
        if (closed := self._logs.get(name)) is not None:
            self._start(closed.folder)

    def set_policy(self, policy: Callable[[str], Policy]) -> None:
        self._policy = policy
        for log in self.all():
            log.set_policy(policy(log.name))

    def close(self, timeout: float | None = None) -> bool:
        """Drains, seals and releases every stream. False if the time ran out, which loses no confirmed sample."""
        began = time.monotonic()
        for log in self.all():
            log.submit()
            log.close()
        closed = all(log.join(timeout and max(0.0, began + timeout - time.monotonic())) for log in self.all())
        self._context.scheduler.close(None if closed else 0)
        return closed

    def _start(self, folder: StreamFolder) -> Log:
        log = self._logs[folder.name] = Log(folder, self._policy(folder.name), self._context, self._changed)
        self._opening(log)
        log.start()
        return log
