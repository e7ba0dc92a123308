"""The threads that decode: one bounded pool for the process, for codecs that work without the GIL.

The caller always works too, and never waits for a thread that has not begun. So a call also finishes when the pool is
busy, when it is made from inside another call, and when no thread can start, as at exit.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from tfstream.errors import BadArgument

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

A = TypeVar("A")
T = TypeVar("T")

VARIABLE = "TFSTREAM_DECODE_THREADS"
_MOST_BY_DEFAULT = 8


def thread_count() -> int:
    """How many threads decode a batch, counting the caller's."""
    if given := os.environ.get(VARIABLE):
        if not given.isdecimal() or not int(given):
            raise BadArgument(f"{VARIABLE} must be a whole number of 1 or more, got {given!r:.80}")
        return int(given)
    if _is_worker():
        return 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # the processes that torchrun started on this machine
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // max(1, int(ranks) if ranks.isdecimal() else 1), _MOST_BY_DEFAULT))


def run(job: Callable[[A], T], items: Iterable[A]) -> list[T]:
    """`[job(item) for item in items]`, on several threads. It pays for jobs of 0.1 ms or more without the GIL.

    Raises the error of the first item that fails. No job is still running when it returns or raises.
    """
    pending = deque(enumerate(items))
    threads = thread_count() if len(pending) > 1 else 1
    if threads == 1:
        return [job(item) for _, item in pending]
    results: list[Any] = [None] * len(pending)
    errors: dict[int, BaseException] = {}

    def work(caught: type[BaseException]) -> None:
        while True:
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            try:
                results[index] = job(item)
            except caught as error:
                errors[index] = error
                pending.clear()  # every earlier item has been taken, so the first error will be among these

    def assist(busy: threading.Lock) -> None:
        with busy:
            work(BaseException)

    locks = [threading.Lock() for _ in range(min(threads, len(pending)) - 1)]
    try:
        _submit(threads - 1, assist, locks)
        work(Exception)  # Ctrl-C goes straight up
    finally:
        pending.clear()
        for lock in locks:
            with lock:
                pass
    if errors:
        raise errors.pop(min(errors))
    return results


def _submit(threads: int, job: Callable[[A], None], items: list[A]) -> None:
    executor = None
    try:
        executor = _executor(threads)
        for item in items:
            executor.submit(job, item)
    except BaseException as error:
        # Ctrl-C can leave the executor with a thread that it does not know of, which would hold up the exit.
        _executor.cache_clear()
        if executor is not None:
            executor.shutdown(wait=False)
        if not isinstance(error, RuntimeError):  # which says that no thread can start
            raise


@functools.lru_cache(maxsize=1)
def _executor(threads: int) -> ThreadPoolExecutor:
    """Its threads start on demand, and end when it is dropped."""
    from concurrent.futures import ThreadPoolExecutor  # the import raises RuntimeError once the main thread has ended

    return ThreadPoolExecutor(threads, "tfstream-decode")


def _is_worker() -> bool:
    """Whether this is one of several processes that share the cores, as a loader's workers and Ray's do."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process()) or "RAY_RAYLET_PID" in os.environ


os.register_at_fork(after_in_child=_executor.cache_clear)
