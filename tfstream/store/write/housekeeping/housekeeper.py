"""Seals a stream's complete shards and applies retention, in a task of its own so that no commit waits for them.

The task runs when a shard is complete, a setting changes or a deadline comes. It polls only while a step is failing.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from tfstream.errors import Busy, Error, StorageError
from tfstream.store.format.journal import Journal
from tfstream.store.format.layout import JOURNAL, OPEN, SEALED, StreamFolder
from tfstream.store.fs import reclaim
from tfstream.store.fs.lock import Lock
from tfstream.store.policy import Policy, holds_weights
from tfstream.store.write.context import WriteContext
from tfstream.store.write.housekeeping import sealing
from tfstream.store.write.housekeeping.retention import Retention
from tfstream.store.write.housekeeping.scalar_copies import ScalarCopies
from tfstream.text import logger

log = logger("tfstream.store")

_RETRY_SECONDS = 1.0
_OVERSIZE_SECONDS = 1.0  # how long the open shard's growth may keep a stream over `keep_bytes`
_TRIM_SECONDS = 0.1  # after a new version of weights, so that deleting an old one does not slow its delivery


class Housekeeper:
    """`changed` is called after each shard that is sealed, and after each deletion. Any thread may read any field."""

    def __init__(
        self, folder: StreamFolder, policy: Policy, context: WriteContext, changed: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._disk = context.disk
        self._scheduler = context.scheduler
        self._changed = changed
        self.scalars = ScalarCopies()

        # Each is assigned by one other thread, which then wakes the task.
        self.policy = policy
        self.released = 0
        """Shards below this offset are deleted whatever the policy: a spool has delivered them."""
        self.held: int | None = None
        """No shard from this offset on is deleted: the archive does not have it yet. Weights do not wait for it."""

        # The commit task's.
        self._lock: Lock | None = None  # the stream's, from `start` until `stop`
        self.stopping = False
        """Once set, all work is left to `stop`, and deleting by age to the next start: a stop has a deadline."""
        self._open_bytes = 0
        self._versions: tuple[int, int] | None = None  # of a stream of weights: its `keep`, and its end
        self._unsealed: deque[tuple[int, int]] = deque()  # first offsets and sizes; a round pops from the left

        # Changed only in a round, which holds `_round_lock`.
        self._round_lock = threading.Lock()
        self._retention = Retention(folder, self._disk)
        self._counted = False
        self.displaced = False
        """Whether the stream's folder was removed or replaced. Its files may be another writer's: touch none."""
        self.problem = ""
        """Why the last round failed, if it did."""
        self.first = 0
        """The stream's first offset."""
        self.sealed_end = 0
        """Every shard below this offset is sealed."""
        self.sealed = self.deleted = self.errors = 0

    @property
    def stored_bytes(self) -> int:
        return self._retention.stored_bytes + sum(size for _, size in list(self._unsealed)) + self._open_bytes

    @property
    def backlog(self) -> int:
        """How many complete shards are not sealed yet."""
        return len(self._unsealed)

    def release_below(self, offset: int) -> None:
        self.released = offset
        self.wake()

    def hold_from(self, offset: int) -> None:
        self.held = offset
        self.wake()

    def wake(self) -> None:
        if self._lock is not None and not self.stopping:
            self._scheduler.wake(self._run)

    # Called by a command's thread, which waits for the disk.

    def seal_now(self) -> None:
        """Seals the complete shards."""
        with self._between_rounds():
            self._seal()

    def trim(self, offset: int) -> None:
        """Deletes the sealed shards below `offset`, whatever the policy is and the archive has."""
        with self._between_rounds():
            if not self._counted:
                self._count()
                self._counted = True
            self._apply(Policy(), released=offset, held=None)
            self._retention.reclaimer.drain()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No shard is sealed or deleted inside this block, while commits go on. It may replace sealed shards."""
        with self._between_rounds():
            try:
                yield
            finally:
                self._retention.measure_again()

    @contextlib.contextmanager
    def _between_rounds(self) -> Iterator[None]:
        try:
            with self._round_lock:
                if self._lock is None:
                    raise Busy(f"{self._folder.name} to be recovered", "storage")
                if not self._lock.in_place():
                    raise StorageError(f"{self._folder.path} was removed or replaced")
                yield
        finally:
            self.wake()

    # Called by the commit task.

    def start(self, lock: Lock) -> None:
        """Call once recovery has found no damage. A second call does nothing."""
        if self._lock is None:
            self.first = min(self._folder.scan()[JOURNAL], default=0)
            self._lock = lock
            self.wake()

    def note_journal(self, newest: Journal) -> None:
        """Call before `start` if the stream exists, and after each commit."""
        if holds_weights(newest.schema):
            self._versions = (newest.header.keep, newest.map.end)
            if self._lock is not None:
                self._scheduler.wake_in(self._run, _TRIM_SECONDS)
        self._open_bytes = newest.map.size + newest.size
        bound = self.policy.keep_bytes
        if bound is not None and self._lock is not None and self.stored_bytes > bound:
            self._scheduler.wake_in(self._run, _OVERSIZE_SECONDS)

    def completed(self, first: int) -> None:
        self._open_bytes = 0
        if all(first != waiting for waiting, _ in list(self._unsealed)):
            try:
                self._unsealed.append((first, self._folder.file(first, OPEN).stat().st_size))
            except FileNotFoundError:
                return  # it was sealed meanwhile
        self.wake()

    def stop(self) -> None:
        """Runs the last round, which seals every complete shard."""
        with self._round_lock:
            if (lock := self._lock) is not None:
                self._lock = None
                self._round(lock)
                self._retention.reclaimer.close()

    # The housekeeping task.

    def _run(self) -> float | None:
        with self._round_lock:
            if self._lock is None:
                return None
            self._round(self._lock)
            if len(self._retention.reclaimer):
                return reclaim.PERIOD
            return _RETRY_SECONDS if self.problem else self._retention.recheck_in

    def _round(self, lock: Lock) -> None:
        problems = []
        # Deleting goes on when sealing fails: it may be what frees the disk.
        for step in (self._seal, self._retain, self._reclaim):
            try:
                if not lock.in_place():
                    self.displaced = True
                    self._changed()
                    break
                step()
            except Exception as error:
                self.errors += 1
                problems.append(str(error) if isinstance(error, (OSError, Error)) else repr(error))
        problem = "; ".join(dict.fromkeys(problems))
        if problem and problem != self.problem:
            log.error("%s: %s; will try again", self._folder.name, problem)
        self.problem = problem

    def _seal(self) -> None:
        if not self._counted:
            self._count()
            self._counted = True
            self._changed()
        while self._unsealed:
            first = self._unsealed[0][0]
            end = sealing.seal(self._folder, first, self._disk, self.scalars.get(first), hurry=self.stopping)
            self.scalars.drop(first)
            # Shards are sealed in order, unless a repair or a restore has left them otherwise.
            if first == self._retention.end and not self._folder.file(end, SEALED).exists():
                self._retention.count([first, end])
                self.sealed_end = end
            else:
                self._count()
            self._unsealed.popleft()
            self.sealed += 1
            self._changed()
            with contextlib.suppress(Exception):  # sealing goes on; the round tries both again, and reports them
                self._retain()
                self._reclaim()

    def _count(self) -> None:
        files = self._folder.scan()
        end = min([max(files[JOURNAL], default=0), *files[OPEN]])
        self._retention.count([first for first in files[JOURNAL] if first < end] + [end])
        self.sealed_end = end

    def _reclaim(self) -> None:
        needed = self.policy.min_free + 2 * self.policy.shard_limit
        self._retention.reclaimer.sweep(lambda: self._disk.free(self._folder.root) < needed)

    def _retain(self) -> None:
        if not self._counted:
            return
        policy = replace(self.policy, keep_age=None) if self.stopping else self.policy
        released = self.released
        held = self.held
        if self._versions is not None:
            keep, end = self._versions
            released = max(released, end - keep) if keep else released
            held = end - 1
        self._apply(policy, released=released, held=held)

    def _apply(self, policy: Policy, *, released: int, held: int | None) -> None:
        unsealed = self.stored_bytes - self._retention.stored_bytes
        try:
            self.deleted += self._retention.apply(policy, time.time_ns(), unsealed, released=released, held=held)
        finally:
            if self._retention.first != self.first:
                self.first = self._retention.first
                self._changed()
