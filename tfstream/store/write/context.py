"""What the logs of one root share, so that threads and open files are bounded whatever the number of streams."""

from __future__ import annotations

import contextlib
import resource
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tfstream import limits
from tfstream.store.fs.disk import Disk
from tfstream.store.write.scheduler import Scheduler

WORKERS = 36
"""Workers mostly wait for syncs. It takes this many that hang at once to hold up a healthy stream."""

_FREE_SPACE_SECONDS = 0.02
_SHORTAGE_SECONDS = 60.0
_LONGEST_TURN = 1.0  # seconds; a task that hangs must not stop the others


class WriteContext:
    """`ingest` is the daemon's address, if this is a daemon. `committed` gets the duration of each commit."""

    def __init__(
        self, root: Path, disk: Disk, ingest: str | None = None, committed: Callable[[float], None] = lambda _: None
    ) -> None:
        self.root = root
        self.disk = disk
        self.ingest = ingest
        self.committed = committed
        self.scheduler = Scheduler("tfstream-write", WORKERS)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.file_slots = threading.Semaphore(most_files // 16 if most_files > 0 else limits.STREAMS)
        """A log needs a slot to keep its two files open between commits. So they take an eighth of the limit."""
        self._free = (0.0, 0)  # when the disk was last asked, and its answer; replaced whole, by any thread
        self._shortage_until = 0.0  # likewise
        self._turn = threading.Lock()

    def note_shortage(self) -> None:
        """Call when the process has run out of descriptors."""
        self._shortage_until = time.monotonic() + _SHORTAGE_SECONDS

    @property
    def short_of_descriptors(self) -> bool:
        return time.monotonic() < self._shortage_until

    @contextlib.contextmanager
    def taking_turns(self) -> Iterator[None]:
        """In a shortage, tasks run one at a time. Otherwise each would get some of its files, and all would fail."""
        has_turn = self.short_of_descriptors and self._turn.acquire(timeout=_LONGEST_TURN)
        try:
            yield
        finally:
            if has_turn:
                self._turn.release()

    def free_bytes(self) -> int:
        """The free space under the root, cached for a moment because every message asks for it."""
        now = time.monotonic()
        if now - self._free[0] > _FREE_SPACE_SECONDS:
            self._free = (now, self.disk.free(self.root))
        return self._free[1]
