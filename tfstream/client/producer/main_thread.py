"""Lets any thread run a function on the main thread, which alone can install a Python signal handler."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable

# Python's C API reads and sets the operating system's handler from any thread. `signal` needs the main thread.
get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(
    ("PyOS_setsig", ctypes.pythonapi)
)

_Callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, _Callback, ctypes.c_void_p)(("Py_AddPendingCall", ctypes.pythonapi))
_DO_NOTHING = ctypes.cast(ctypes.CDLL(None).abs, ctypes.c_void_p).value or 0


def is_current() -> bool:
    return threading.current_thread() is threading.main_thread()


class MainThreadCall:
    """`function` runs between two bytecodes of the main thread, as a signal handler does.

    Never free an instance: the interpreter may still hold the address of its callback.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._callback = _Callback(self._run)
        self._pending = False

    def request(self) -> None:
        """Returns at once. Requests that come before the function has started count as one."""
        if self._pending or not threading.main_thread().is_alive():
            return
        self._pending = True
        if _add_pending_call(self._callback, None):
            self._pending = False  # Python's queue is full
        else:
            _wake()

    def _run(self, _: object) -> int:
        self._pending = False
        self._function()
        return 0


def _wake() -> None:
    """Interrupts the main thread if it waits for a lock, a thread or a future, so that it runs pending calls.

    SIGURG is ignored by default, so a handler that does nothing changes nothing else.
    """
    main = threading.main_thread().ident
    if main is not None and get_native_handler(signal.SIGURG) in (signal.SIG_DFL, _DO_NOTHING):
        set_native_handler(signal.SIGURG, _DO_NOTHING)
        signal.pthread_kill(main, signal.SIGURG)
