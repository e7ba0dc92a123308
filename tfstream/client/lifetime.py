"""Flushes open producers when the process ends, and detaches them in a child of `fork`."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable

from tfstream.errors import Error
from tfstream.text import logger

log = logger()

_open: dict[object, tuple[Callable[[], None], Callable[[], None]]] = {}
_registered: set[int] = set()


def watch(producer: object, detach: Callable[[], None], close: Callable[[], None]) -> None:
    _open[producer] = detach, close
    if os.getpid() not in _registered:
        _registered.add(os.getpid())
        # The children of multiprocessing leave through os._exit, which skips atexit.
        if (process := sys.modules.get("multiprocessing.process")) and process.parent_process() is not None:
            from multiprocessing.util import Finalize

            Finalize(None, _close_after_threads, exitpriority=0)


def forget(producer: object) -> None:
    _open.pop(producer, None)


def _close_all() -> None:
    for _, close in list(_open.values()):
        try:
            close()
        except Error as error:
            log.error("tfstream: at exit: %s", error)


def _close_after_threads() -> None:
    """Finalizers run before the process waits for its threads, which may still be sending."""
    threading._shutdown()  # type: ignore[attr-defined]
    _close_all()


def _detach_all() -> None:
    while _open:
        _open.popitem()[1][0]()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_detach_all)
