"""The streams of one root that this process writes, each opened on first use."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from tfstream import limits
from tfstream.errors import RefusedError
from tfstream.store.format.layout import StreamFolder
from tfstream.store.fs.disk import Disk
from tfstream.store.policy import Policy
from tfstream.store.write.commit_log import Log


class LogRegistry:
    """`opening` sees each log before its threads start. The other callbacks are those of `Log`."""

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
        self._policy, self._changed, self._disk = policy, changed, disk or Disk()
        self._ingest, self._committed, self._opening = ingest, committed, opening
        self._logs: dict[str, Log] = {}

    def all(self) -> list[Log]:
        return list(self._logs.values())

    def get(self, name: str) -> Log | None:
        """The stream's log, if it has been opened. Safe on any thread."""
        return self._logs.get(name)

    def open(self, name: str, *, create: bool) -> Log | None:
        """The stream's log. One that has given up is tried again: the stream may have been repaired or released."""
        known = self._logs.get(name)
        if known is not None and known.error is None:
            return known
        folder = StreamFolder(self.root, name)
        if known is not None:
            known.join()
        elif not create and not folder.exists():
            return None
        elif len(self._logs) >= limits.STREAMS:
            raise RefusedError(
                f"{self.root} has {limits.STREAMS} streams, the limit. "
                "Remove some and restart the daemon, or use another root"
            )
        made = Log(
            folder, self._policy(name), self._disk, self._changed, ingest=self._ingest, committed=self._committed
        )
        self._logs[name] = made
        self._opening(made)
        made.start()
        return made

    def set_policy(self, policy: Callable[[str], Policy]) -> None:
        self._policy = policy
        for each in self.all():
            each.set_policy(policy(each.name))

    def close(self, timeout: float | None = None) -> bool:
        """Drains, seals and releases every stream. False if the time ran out; no confirmed sample depends on it."""
        deadline = None if timeout is None else time.monotonic() + timeout
        for each in self.all():
            each.submit()
            each.close()
        done = [each.join(None if deadline is None else max(0.0, deadline - time.monotonic())) for each in self.all()]
        return all(done)
