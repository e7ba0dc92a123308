"""While a producer is open, SIGTERM and SIGHUP flush it before they end the process, unless others handle them.

Python runs a handler only on the main thread, and only between two bytecodes. So a watcher thread also hears of each
signal, through Python's wakeup descriptor, and acts if the main thread is stuck in a C call.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from tfstream.client.producer import main_thread
from tfstream.client.producer.main_thread import get_native_handler, set_native_handler

SIGNALS = (signal.SIGTERM, signal.SIGHUP)
FLUSH_SECONDS = 20.0  # Kubernetes and Slurm send SIGKILL after 30
_ECHO_SECONDS = 0.1  # a repeat within this time is the same request: timeout(1) signals a process and then its group
_REFUSALS = (ValueError, OSError)  # an embedded Python may allow no handlers, even on what `threading` calls main

_DEFAULT = int(signal.SIG_DFL)
_OURS = ctypes.cast(ctypes.pythonapi.PyErr_SetInterruptEx, ctypes.c_void_p).value or 0
"""Does what Python's own native handler does. Any call of `signal.signal` replaces it. So while it is in place, the
watcher knows that a signal was for `_handle`, and not for a handler that has run and then put `_handle` back."""


class _State:
    """`lock` guards the handlers, `pipe`, `watching` and `wanted`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.flush: Callable[[float, bool], bool] = lambda seconds, dying: True
        self.pipe: tuple[int, int] | None = None  # Python writes the number of each signal to it
        self.watching = False
        self.wanted = False
        self.pythons = _DEFAULT  # the native handler that `signal.signal` installs
        self.handled_at: float | None = None  # when the main thread began to flush


_state = _State()
_masks: dict[int, set[int | signal.Signals]] = {}  # of the threads that are forking


def take_over(flush: Callable[[float, bool], bool]) -> None:
    """`flush(seconds, dying)` is called on a signal."""
    with _state.lock, contextlib.suppress(*_REFUSALS):
        _state.flush = flush
        _state.wanted = True
        if not main_thread.is_current():
            renew()
        free = [number for number in SIGNALS if _is_free(number)]
        if not free:
            return
        _listen()
        for number in free:
            if main_thread.is_current():
                signal.signal(number, _handle)
                _state.pythons = get_native_handler(number)
            set_native_handler(number, _OURS)


def give_back(unless: Callable[[], bool]) -> None:
    with _state.lock, contextlib.suppress(*_REFUSALS):
        if unless() or not _state.wanted:
            return
        _state.wanted = False
        _restore_defaults()
        if _state.pipe is not None:
            with contextlib.suppress(BlockingIOError):
                os.write(_state.pipe[1], b"\0")  # wakes the watcher, which then ends


def renew() -> None:
    """For any other thread than the main one: has that take over the signals that are at their default.

    They are if no producer was made there, or if a handler has come and gone, as one of asyncio's does.
    """
    at_default = (get_native_handler(n) == _DEFAULT and signal.getsignal(n) == signal.SIG_DFL for n in SIGNALS)
    if _state.wanted and any(at_default):
        _renewal.request()


def _renew_on_main_thread() -> None:
    with _state.lock:
        if _state.wanted:
            take_over(_state.flush)


_renewal = main_thread.MainThreadCall(_renew_on_main_thread)


def _is_free(number: int) -> bool:
    handler = signal.getsignal(number)
    native = get_native_handler(number)
    if handler is _handle:
        return native in (_DEFAULT, _state.pythons)
    # Python does not know of the handlers that C libraries install.
    return handler == signal.SIG_DFL and main_thread.is_current() and (native == _DEFAULT or _in_loader_worker())


def _in_loader_worker() -> bool:
    """PyTorch gives its loaders' workers a native SIGTERM handler, which exits at once with status 0."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and hasattr(data, "get_worker_info") and data.get_worker_info() is not None


def _restore_defaults() -> None:
    for number in SIGNALS:
        if get_native_handler(number) == _OURS and (other := set_native_handler(number, _DEFAULT)) != _OURS:
            set_native_handler(number, other)  # the main thread has installed it just now
    if not main_thread.is_current():
        return
    for number in SIGNALS:
        if signal.getsignal(number) is _handle and _is_free(number):
            signal.signal(number, signal.SIG_DFL)
    if _state.pipe is not None:
        _swap_wakeup(_state.pipe[1], -1)


def _swap_wakeup(old: int, new: int) -> None:
    """Leaves an event loop's descriptor in place. Such a loop wakes the main thread itself."""
    found = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
    if found not in (old, new):
        signal.set_wakeup_fd(found, warn_on_full_buffer=False)


def _listen() -> None:
    if _state.pipe is None:
        _state.pipe = os.pipe()
        for end in _state.pipe:
            os.set_blocking(end, False)
    while _arrived(_state.pipe[0]):
        pass  # those were for other handlers
    if main_thread.is_current():
        _swap_wakeup(-1, _state.pipe[1])
    if not _state.watching:
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread in an exit hook
            threading.Thread(target=_watch, args=(_state.pipe[0],), name="tfstream-signals", daemon=True).start()
            _state.watching = True


def _arrived(pipe: int) -> bytes:
    try:
        return os.read(pipe, 4096)
    except BlockingIOError:
        return b""


def _watch(pipe: int) -> None:
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    numbers: list[int] = []
    while not numbers:
        poller.poll()
        with _state.lock:
            numbers = [number for number in _arrived(pipe) if number in SIGNALS and signal.getsignal(number) is _handle]
            numbers = [number for number in numbers if get_native_handler(number) in (_OURS, _DEFAULT)]
            if not numbers and not _state.wanted:
                _state.watching = False
                return
    time.sleep(_ECHO_SECONDS)
    _restore_defaults()  # so that a second signal ends the process at once
    if _state.handled_at is None:
        _flush_and_die(numbers[0])
    time.sleep(FLUSH_SECONDS + 1)
    _die(numbers[0])


def _handle(number: int, frame: object) -> None:
    if signal.getsignal(number) is not _handle:
        # Another handler calls the one that it found, as Lightning's does. It decides how the process goes on.
        _state.flush(FLUSH_SECONDS, False)
    elif _state.handled_at is None:
        _state.handled_at = time.monotonic()
        _flush_and_die(number)
    elif time.monotonic() - _state.handled_at > _ECHO_SECONDS:
        _die(number)


def _flush_and_die(number: int) -> NoReturn:
    try:
        if _state.flush(FLUSH_SECONDS, True) and number == signal.SIGTERM and _in_loader_worker():
            os._exit(0)  # the loader takes any other end for a crash
    finally:
        _die(number)


def _die(number: int) -> NoReturn:
    set_native_handler(number, _DEFAULT)
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container cannot die of its own signal


def _before_fork() -> None:
    """Until the child has its defaults back, a signal for it would be lost, and would wake its parent's watcher."""
    if _state.pipe is not None:
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _after_fork() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    global _state
    try:
        _restore_defaults()
        for end in _state.pipe or ():
            os.close(end)
    finally:
        _state = _State()
        _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
