"""Has the main thread call a function, on behalf of another thread. Only the main one can install a signal handler."""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable

# Python's C API reads and sets the operating system's handler from any thread. `signal` does so only on the main one.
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
    """`function` runs between two bytecodes of the main thread, as a signal handler does. Keep the errand for ever."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._callback = _Callback(self._run)
        self._pending = False

    def request(self) -> None:
        """Returns at once. It is one request until the main thread has taken it."""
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
    """A thread that waits for a lock, another thread or a future runs pending calls when a signal interrupts it.

    SIGURG is ignored by default, so a handler that does nothing changes nothing else.
    """
    main = threading.main_thread().ident
    if main is not None and get_native_handler(signal.SIGURG) in (signal.SIG_DFL, _DO_NOTHING):
        set_native_handler(signal.SIGURG, _DO_NOTHING)
        signal.pthread_kill(main, signal.SIGURG)
