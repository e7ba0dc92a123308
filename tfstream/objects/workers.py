"""Threads that wait for a network or a disk. Unlike an executor's, they hold up no exit, and restart in a fork."""

from __future__ import annotations

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

A = TypeVar("A")
T = TypeVar("T")


class Workers:
    """A job must not wait for another job of the same workers."""

    def __init__(self, name: str, count: int) -> None:
        self._name, self._count = name, count
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._run, name=self._name, daemon=True).start()
        return future

    def map(self, job: Callable[[A], T], items: Iterable[A]) -> Iterator[T]:
        """Results in order, with no more under way than there are threads."""
        pending: deque[Future[T]] = deque()
        try:
            for item in items:
                pending.append(self.submit(partial(job, item)))
                if len(pending) >= self._count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._idle, self._unstarted = threading.Semaphore(0), threading.Semaphore(self._count)

    def _run(self) -> None:
        while True:
            _complete(*self._jobs.get())
            self._idle.release()


def _complete(job: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


DOWNLOADS = Workers("tfstream-download", 16)
UPLOADS = Workers("tfstream-upload", 8)
