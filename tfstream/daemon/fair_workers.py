"""A few threads that streams take turns on. No stream gets all of them, so a stuck stream holds up no other."""

from __future__ import annotations

import queue
import threading
from collections import Counter, deque
from collections.abc import Callable

from tfstream.text import logger

log = logger("tfstream.reads")

Job = Callable[[], None]


class FairWorkers:
    """Threads start on demand. A job is admitted while it is queued or running. Jobs must not raise."""

    def __init__(self, name: str, threads: int) -> None:
        self._name = name
        self._most_threads = threads
        self._queue: queue.SimpleQueue[tuple[str, Job]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards the fields below, and is never held over a job
        self._threads = 0
        self._admitted_jobs = 0
        self._admitted_of: Counter[str] = Counter()
        self._waiting: dict[str, deque[Job]] = {}

    def submit(self, stream: str, job: Job) -> None:
        with self._lock:
            if self._admitted_of[stream] == self._most_threads - 1:
                self._waiting.setdefault(stream, deque()).append(job)
                return
            self._admitted_of[stream] += 1
            self._admitted_jobs += 1
            self._queue.put((stream, job))
            if self._threads < min(self._admitted_jobs, self._most_threads):
                try:
                    threading.Thread(target=self._run, name=self._name, daemon=True).start()
                    self._threads += 1
                except RuntimeError as error:
                    log.error("cannot start a thread for readers: %s. Raise the limit on threads", error)

    def _run(self) -> None:
        while True:
            self._work(*self._queue.get())

    def _work(self, stream: str, job: Job) -> None:
        job()
        with self._lock:
            if waiting := self._waiting.get(stream):
                self._queue.put((stream, waiting.popleft()))  # behind the jobs of other streams
                return
            self._admitted_jobs -= 1
            self._admitted_of[stream] -= 1
            if not self._admitted_of[stream]:
                del self._admitted_of[stream]
                self._waiting.pop(stream, None)
