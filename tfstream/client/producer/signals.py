"""While a producer is open, SIGTERM and SIGHUP flush it before they end the process, unless they have a handler.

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

SIGNALS = (signal.SIGTERM, signal.SIGHUP)
FLUSH_SECONDS = 20.0  # Kubernetes and Slurm send SIGKILL after 30
_ECHO_SECONDS = 0.1  # a repeat within this time is the same request: timeout(1) signals a process and then its group
_INSTALL_ERRORS = (ValueError, OSError)  # an embedded Python may allow no handlers, even on what `threading` calls main

_DEFAULT = int(signal.SIG_DFL)
_MARKED_HANDLER = ctypes.cast(ctypes.pythonapi.PyErr_SetInterruptEx, ctypes.c_void_p).value or 0
"""A native handler that does what Python's own does, but that any call of `signal.signal` replaces.

While it is installed, the watcher knows that a signal was meant for `_handle`, and not for a user's handler that has
run and then restored `_handle`.
"""

# Python's C API reads and sets the operating system's handler from any thread. `signal` needs the main thread.
_get_native = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_native = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(("PyOS_setsig", ctypes.pythonapi))
_Callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, _Callback, ctypes.c_void_p)(("Py_AddPendingCall", ctypes.pythonapi))
_DO_NOTHING = ctypes.cast(ctypes.CDLL(None).abs, ctypes.c_void_p).value or 0


class _SignalState:
    def __init__(self) -> None:
        # `lock` guards these fields, and changes of the process's handlers.
        self.lock = threading.RLock()
        self.flush: Callable[[float, bool], bool] = lambda seconds, dying: True
        self.wanted = False  # a producer is open
        self.watching = False  # the watcher thread is running
        self.pipe: tuple[int, int] | None = None  # the wakeup descriptor: Python writes each signal's number to it
        self.python_handler = _DEFAULT  # the native handler that `signal.signal` installs

        # These need no lock.
        self.renewing = False  # the main thread has been asked to renew the handlers, and has not yet done so
        self.handled_at: float | None = None  # when the main thread began to flush


_state = _SignalState()
_masks: dict[int, set[int | signal.Signals]] = {}  # the saved signal mask of each thread that is in `fork`


def take_over(flush: Callable[[float, bool], bool]) -> None:
    """Handles the signals that have no handler. `flush(seconds, dying)` must return whether all is stored."""
    with _state.lock, contextlib.suppress(*_INSTALL_ERRORS):
        _state.flush = flush
        _state.wanted = True
        if not _on_main_thread():
            renew()
        free = [number for number in SIGNALS if _is_free(number)]
        if not free:
            return
        _listen()
        for number in free:
            if _on_main_thread():
                signal.signal(number, _handle)
                _state.python_handler = _get_native(number)
            _set_native(number, _MARKED_HANDLER)


def give_back(unless: Callable[[], bool]) -> None:
    """Undoes `take_over`. `unless` is called under the lock, so it cannot miss a producer that is being made."""
    with _state.lock, contextlib.suppress(*_INSTALL_ERRORS):
        if unless() or not _state.wanted:
            return
        _state.wanted = False
        _restore_defaults()
        if _state.pipe is not None:
            with contextlib.suppress(BlockingIOError):
                os.write(_state.pipe[1], b"\0")  # wakes the watcher, which then ends


def renew() -> None:
    """Asks the main thread to handle the signals that are at their default. Call it from another thread.

    They are at their default if no producer was made on the main thread, or if asyncio has removed its own handler.
    """
    at_default = (_get_native(n) == _DEFAULT and signal.getsignal(n) == signal.SIG_DFL for n in SIGNALS)
    main = threading.main_thread()
    if not (_state.wanted and any(at_default)) or _state.renewing or not main.is_alive():
        return
    _state.renewing = True
    if _add_pending_call(_RENEWAL, None):
        _state.renewing = False  # Python's queue is full
    elif main.ident is not None and _get_native(signal.SIGURG) in (_DEFAULT, _DO_NOTHING):
        # A main thread that waits for a lock, a thread or a future runs pending calls when a signal interrupts it.
        # SIGURG is ignored by default, so a handler that does nothing changes nothing else.
        _set_native(signal.SIGURG, _DO_NOTHING)
        signal.pthread_kill(main.ident, signal.SIGURG)


def _renew_on_main_thread(_: object) -> int:
    """Runs between two bytecodes of the main thread, as a signal handler does."""
    with _state.lock:
        _state.renewing = False
        if _state.wanted:
            take_over(_state.flush)
    return 0


_RENEWAL = _Callback(_renew_on_main_thread)  # never freed, since the interpreter may still hold its address


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_free(number: int) -> bool:
    """Whether installing a handler for this signal would displace nobody else's."""
    handler = signal.getsignal(number)
    native = _get_native(number)
    if handler is _handle:
        return native in (_DEFAULT, _state.python_handler)
    # Python does not know of the handlers that C libraries install.
    return handler == signal.SIG_DFL and _on_main_thread() and (native == _DEFAULT or _in_loader_worker())


def _in_loader_worker() -> bool:
    """PyTorch gives its loaders' workers a native SIGTERM handler, which exits at once with status 0."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and hasattr(data, "get_worker_info") and data.get_worker_info() is not None


def _restore_defaults() -> None:
    for number in SIGNALS:
        if _get_native(number) == _MARKED_HANDLER and (other := _set_native(number, _DEFAULT)) != _MARKED_HANDLER:
            _set_native(number, other)  # the main thread has just installed this one
    if not _on_main_thread():
        return
    for number in SIGNALS:
        if signal.getsignal(number) is _handle and _is_free(number):
            signal.signal(number, signal.SIG_DFL)
    if _state.pipe is not None:
        _swap_wakeup(_state.pipe[1], -1)


def _swap_wakeup(old: int, new: int) -> None:
    """Replaces the wakeup descriptor, unless it is an event loop's. Such a loop wakes the main thread itself."""
    found = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
    if found not in (old, new):
        signal.set_wakeup_fd(found, warn_on_full_buffer=False)


def _listen() -> None:
    """Points the wakeup descriptor at an empty pipe, and starts the watcher thread."""
    if _state.pipe is None:
        _state.pipe = os.pipe()
        for end in _state.pipe:
            os.set_blocking(end, False)
    while _arrived(_state.pipe[0]):
        pass  # these signals were for other handlers
    if _on_main_thread():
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
    """The watcher thread. After a signal it flushes if the main thread does not, and then enforces the deadline."""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    numbers: list[int] = []
    while not numbers:
        poller.poll()
        with _state.lock:
            numbers = [number for number in _arrived(pipe) if number in SIGNALS and signal.getsignal(number) is _handle]
            numbers = [number for number in numbers if _get_native(number) in (_MARKED_HANDLER, _DEFAULT)]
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
        # A later handler has chained to this one, as Lightning's does. That handler decides whether to exit.
        _state.flush(FLUSH_SECONDS, False)
    elif _state.handled_at is None:
        _state.handled_at = time.monotonic()
        _flush_and_die(number)
    elif time.monotonic() - _state.handled_at > _ECHO_SECONDS:
        _die(number)


def _flush_and_die(number: int) -> NoReturn:
    try:
        if _state.flush(FLUSH_SECONDS, True) and number == signal.SIGTERM and _in_loader_worker():
            os._exit(0)  # the DataLoader reports any other status as a crash
    finally:
        _die(number)


def _die(number: int) -> NoReturn:
    _set_native(number, _DEFAULT)
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container cannot die of its own signal


def _before_fork() -> None:
    """Blocks the signals until the child has its defaults back. Its signals would wake the parent's watcher instead."""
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
        _state = _SignalState()
        _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
