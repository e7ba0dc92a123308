"""The thread that does a stream's slow chores, so that no commit waits for them: sealing and retention."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from tfstream.errors import Error
from tfstream.store.format.layout import JOURNAL, OPEN, SEALED, StreamFolder
from tfstream.store.fs import reclaim
from tfstream.store.fs.disk import Disk
from tfstream.store.policy import Policy
from tfstream.store.write import sealing
from tfstream.store.write.retention import Retention
from tfstream.text import logger

log = logger("tfstream.store")

_PERIOD = 1.0


class Housekeeper:
    """`policy` gives the present settings, and `open_bytes` the open shard's size. `changed` hears of each chore."""

    def __init__(
        self,
        folder: StreamFolder,
        disk: Disk,
        policy: Callable[[], Policy],
        open_bytes: Callable[[], int],
        changed: Callable[[], None],
    ) -> None:
        self._folder, self._disk = folder, disk
        self._policy, self._open_bytes, self._changed = policy, open_bytes, changed
        self._retention = Retention(folder, disk)
        self._waiting: deque[tuple[int, int]] = deque()
        self._wake = threading.Event()
        self._stopping = False
        self._counted = False
        self._thread = threading.Thread(target=self._run, name=f"tfstream-keep-{folder.name}", daemon=True)
        self.problem = ""
        """Why the last round of chores failed, if it did."""
        self.first = 0
        """The stream's first offset."""
        self.sealed_end = 0
        """Every shard below this offset is sealed."""
        self.released = 0
        """Shards below this offset are deleted whatever the policy: a spool has delivered them."""
        self.held: int | None = None
        """No shard from this offset on is deleted: the archive does not have it yet."""
        self.sealed = self.deleted = self.errors = 0

    @property
    def stored_bytes(self) -> int:
        return self._retention.stored_bytes + sum(size for _, size in list(self._waiting)) + self._open_bytes()

    @property
    def backlog(self) -> int:
        """How many complete shards are not sealed yet."""
        return len(self._waiting)

    def start(self) -> None:
        """Call once recovery has found no damage. Calling it again does nothing."""
        if self._thread.ident is None:
            self.first = min(self._folder.scan()[JOURNAL], default=0)
            self._thread.start()

    def completed(self, first: int) -> None:
        if all(first != waiting for waiting, _ in list(self._waiting)):
            try:
                self._waiting.append((first, self._folder.file(first, OPEN).stat().st_size))
            except FileNotFoundError:
                return  # it was sealed meanwhile
        self.wake()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        """Seals what is complete, and ends the thread."""
        self._stopping = True
        self.wake()
        if self._thread.ident is not None:
            self._thread.join()

    def _run(self) -> None:
        while True:
            stopping = self._stopping
            self._wake.clear()
            problems = []
            # Deleting goes on when sealing fails: it may be what frees the disk.
            for chore in (self._seal, self._retain, self._reclaim):
                try:
                    chore()
                except Exception as error:
                    self.errors += 1
                    problems.append(str(error) if isinstance(error, (OSError, Error)) else repr(error))
            problem = "; ".join(dict.fromkeys(problems))
            if problem and problem != self.problem:
                log.error("%s: %s; will try again", self._folder.name, problem)
            self.problem = problem
            if stopping:
                self._retention.reclaimer.close()
                return
            policy = self._policy()
            bounded = policy.keep_age is not None or policy.keep_bytes is not None
            period = _PERIOD if problem or bounded else None
            if not self._stopping:
                self._wake.wait(reclaim.PERIOD if len(self._retention.reclaimer) else period)

    def _seal(self) -> None:
        if not self._counted:
            self._count()
            self._counted = True
            self._changed()
        while self._waiting:
            first = self._waiting[0][0]
            end = sealing.seal(self._folder, first, self._disk)
            if first == self._retention.end and not self._sealed_already(end):
                self._retention.count([first, end])
                self.sealed_end = end
            else:
                self._count()
            self._waiting.popleft()
            self.sealed += 1
            self._changed()
            self._retain()
            self._reclaim()

    def _sealed_already(self, first: int) -> bool:
        """Shards are sealed in order, unless a repair or a restore has left them otherwise."""
        return self._folder.file(first, SEALED).exists()

    def _count(self) -> None:
        files = self._folder.scan()
        end = min([max(files[JOURNAL], default=0), *files[OPEN]])
        self._retention.count([first for first in files[JOURNAL] if first < end] + [end])
        self.sealed_end = end

    def _reclaim(self) -> None:
        policy = self._policy()
        needed = policy.min_free + 2 * policy.shard_limit
        self._retention.reclaimer.sweep(lambda: self._disk.free(self._folder.root) < needed)

    def _retain(self) -> None:
        if not self._counted:
            return
        unsealed = self.stored_bytes - self._retention.stored_bytes
        try:
            self.deleted += self._retention.apply(
                self._policy(), time.time_ns(), unsealed, released=self.released, held=self.held
            )
        finally:
            if self._retention.first != self.first:
                self.first = self._retention.first
                self._changed()
