"""Worker threads and timers for tasks that run again and again, so that an idle task costs nothing.

A task is a function that does whatever work is pending, and returns the seconds until it is due again, or None. It
never runs on two workers at once, so a task that hangs takes only one. It may be run early, and must not wait for a
task that is not running.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import threading
import time
from collections.abc import Callable

from tfstream.text import logger

log = logger("tfstream.store")

Task = Callable[[], float | None]
_Entry = tuple[float, int, Task]  # a time, and a number that breaks ties

_HEAD_START = 1.0  # seconds by which an urgent task overtakes others in the queue; a bound, so that none starves


class Scheduler:
    """Starts one timer thread, and up to `workers` threads as they are needed. All methods are thread-safe."""

    def __init__(self, name: str, workers: int) -> None:
        self._name = name
        self._most_workers = workers
        self._lock = threading.Lock()
        self._alarm = threading.Condition(self._lock)  # the timer thread waits here

        # Guarded by `_lock`.
        self._order = itertools.count()
        self._ready: list[_Entry] = []  # a heap
        self._woken: dict[Task, _Entry] = {}  # in `_ready`, or to be put there when its present run ends
        self._running: set[Task] = set()
        self._timers: list[_Entry] = []  # sorted
        self._timer_of: dict[Task, _Entry] = {}
        self._timer_thread: threading.Thread | None = None
        self._workers: list[threading.Thread] = []
        self._idle: list[threading.Condition] = []  # a stack: the worker that ran last has the warmest caches
        self._closed = False

    def wake(self, task: Task, *, urgent: bool = False) -> None:
        """Has a run of the task begin after this call. Raises RuntimeError if not even one worker can be started."""
        with self._lock:
            self._wake(task, urgent)

    def wake_in(self, task: Task, seconds: float) -> None:
        """Has the task run in `seconds` at the latest. Call this only after the first `wake`."""
        with self._lock:
            self._set_timer(task, seconds)

    def close(self, timeout: float | None = None) -> None:
        """Drops the timers, and waits for the threads, which end when no task is left to run."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().notify()
            self._alarm.notify()
            threads = [*self._workers, self._timer_thread]
        for thread in filter(None, threads):
            thread.join(timeout)

    def _wake(self, task: Task, urgent: bool) -> None:
        if task in self._woken:
            return
        entry = (time.monotonic() - urgent * _HEAD_START, next(self._order), task)
        if task not in self._running:
            self._call_worker()
            heapq.heappush(self._ready, entry)
        self._woken[task] = entry

    def _call_worker(self) -> None:
        if self._idle:
            self._idle.pop().notify()
        elif len(self._workers) < self._most_workers:
            try:
                self._timer_thread = self._timer_thread or _start(self._run_timers, f"{self._name}-timer")
                self._workers.append(_start(self._run_tasks, self._name))
            except RuntimeError:  # a limit on threads, or the interpreter is exiting; one worker is enough
                if not self._workers:
                    raise

    def _set_timer(self, task: Task, seconds: float) -> None:
        due = time.monotonic() + seconds
        if (present := self._timer_of.get(task)) is not None:
            if present[0] <= due:
                return
            del self._timers[bisect.bisect_left(self._timers, present)]
        entry = self._timer_of[task] = (due, next(self._order), task)
        bisect.insort(self._timers, entry)
        if self._timers[0] is entry:
            self._alarm.notify()

    def _run_timers(self) -> None:
        with self._alarm:
            while not self._closed:
                seconds = self._timers[0][0] - time.monotonic() if self._timers else None
                if seconds is None or seconds > 0:
                    self._alarm.wait(seconds)
                else:
                    task = self._timers.pop(0)[2]
                    del self._timer_of[task]
                    self._wake(task, urgent=False)

    def _run_tasks(self) -> None:
        called = threading.Condition(self._lock)
        with self._lock:
            while self._ready or not self._closed:
                if self._ready:
                    self._run(heapq.heappop(self._ready)[2])
                else:
                    self._idle.append(called)
                    called.wait()
            self._workers.remove(threading.current_thread())

    def _run(self, task: Task) -> None:
        """Called with the lock, which it releases while the task runs."""
        del self._woken[task]
        self._running.add(task)
        self._lock.release()
        seconds = None
        try:
            seconds = task()
        except Exception:
            log.exception("a task of %s failed", self._name)
        finally:
            self._lock.acquire()
        self._running.remove(task)
        if task in self._woken:
            heapq.heappush(self._ready, self._woken[task])
        if seconds is not None:
            self._set_timer(task, seconds)


def _start(run: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
