"""However a process ends, its open producers are flushed, or its exit status says that they were not.

A normal exit has two steps. `_flush_at_exit` is an ordinary `atexit` hook, and leaves the producers open for the hooks
and threads that run later. `_close_at_exit` runs after all of those. A child of `multiprocessing` that skips `atexit`
takes the same steps from finalizers. `_on_signal` covers SIGTERM and SIGHUP, which `signals` catches.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from typing import TYPE_CHECKING, Any

from tfstream.client.producer import signals
from tfstream.client.producer.flushing import flush, flush_while_progressing
from tfstream.client.waiting import Wait, from_signal_handler
from tfstream.errors import Error, RefusedError, Timeout
from tfstream.text import logger
from tfstream.wire.sockets import Connection

if TYPE_CHECKING:
    from tfstream.client.producer.sender import Sender

log = logger()

LOSS_STATUS = 120  # Python's own status for buffered data that it could not write at exit
_LAST_THREAD = "tfstream-exit"
_SECOND_CHANCE = 0.5  # seconds to wait at exit for a target that has timed out there before
_SPOOL_SECONDS = 5.0  # after a signal, for delivering samples that are safe in a spool


class _ExitState:
    """This process's senders, and how far its exit has come. A child of `fork` starts with a new one.

    There is no lock, since signal handlers use it. Flags are only ever set, and `open` is copied before any loop.
    """

    def __init__(self) -> None:
        # Written by any thread.
        self.open: dict[Sender, None] = {}  # an ordered set, which keeps orphans alive
        self.hooked = False  # the exit hooks are registered
        self.lost = False  # samples may be lost, so the exit status must say so

        # Written by the thread that ends the process.
        self.exiting = False  # `_flush_at_exit` has begun
        self.closing = False  # `_close_at_exit` has begun
        self.dying = False  # a signal will end the process after the flush
        self.ctrl_c = False  # the user has interrupted the flush at exit
        self.timed_out: dict[object, Timeout] = {}  # by target: the first timeout at exit


_process = _ExitState()
_senders: weakref.WeakSet[Sender] = weakref.WeakSet()  # includes inherited senders that a child has not used yet


def watch(sender: Sender) -> None:
    """Has `sender` flushed when the process ends, until `forget`."""
    _senders.add(sender)
    _process.open[sender] = None
    halt_if_ending()
    if sys.is_finalizing():
        raise RefusedError("Python is shutting down, and can send nothing more. Send from an `atexit` hook instead")
    if not _process.hooked:
        _process.hooked = True
        atexit.register(lambda _: None, _AfterExitHooks())
        if "multiprocessing.util" in sys.modules:
            _hook_into_multiprocessing()
    signals.take_over(_on_signal)


def forget(sender: Sender) -> None:
    _process.open.pop(sender, None)
    signals.give_back(unless=lambda: bool(_process.open))


def halt_if_ending() -> None:
    """Blocks for ever a thread that is about to be killed with the process. Call it with no lock held.

    After the last flush a `send` must not return, and an error would only print a traceback.
    """
    while _process.dying or (_process.closing and threading.current_thread().daemon):
        time.sleep(1)


def note_failed_close() -> None:
    """If an exit hook called `close`, Python only prints the error. So the exit status has to be set here."""
    if _process.exiting or _in_exit_hook():
        _process.lost = True


def _in_exit_hook() -> bool:
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()


def conclude(sender: Sender, failure: Error | None) -> None:
    """Releases a sealed sender whose errors reach no caller. A loss goes to the log and to the exit status."""
    stream = sender.settings.stream
    if lost := sender.unconfirmed:
        _process.lost = True
        log.error("tfstream: %d samples of %s may be lost: %s", lost, stream, failure or "the flush was interrupted")
    elif failure is not None:
        log.warning("tfstream: closing a producer of %s: %s", stream, failure)
    sender.release()


# A normal end


def _flush_at_exit() -> None:
    halt_if_ending()
    _process.exiting = True
    Connection.zero_copy = False
    crashed = _ends_by_error()
    for sender in list(_process.open):
        sender.outbox.crashed |= crashed
        _flush_to_the_end(sender)


def _ends_by_error() -> bool:
    """Whether an exception that nobody has caught ends the process. In a child, finalizers run while it is raised."""
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    return isinstance(error, Exception)


def _close_at_exit() -> None:
    halt_if_ending()
    _process.closing = True
    Connection.zero_copy = False
    senders = list(_process.open)
    for sender in senders:
        sender.seal()
    for sender in senders:
        conclude(sender, _flush_to_the_end(sender))


def _anything_lost() -> bool:
    return _process.lost or any(sender.unconfirmed for sender in list(_process.open))


def _flush_to_the_end(sender: Sender) -> Error | None:
    """Only Ctrl-C cuts this short. Any other exception from a signal handler asks for an exit, which is under way."""
    settings = sender.settings
    while not _process.ctrl_c:
        try:
            if settings.spool is not None:
                flush_while_progressing(sender, settings.stall_timeout, local=True)
            hurried = settings.target in _process.timed_out
            flush_while_progressing(sender, _SECOND_CHANCE if hurried else settings.stall_timeout)
            break
        except KeyboardInterrupt:
            _process.ctrl_c = True
        except BaseException as error:
            if isinstance(error, SystemExit) or from_signal_handler(error):
                continue
            if isinstance(error, Timeout):
                return _process.timed_out.setdefault(settings.target, error)
            return error if isinstance(error, Error) else Error(repr(error))
    return None


class _AfterExitHooks:
    """Runs after every exit hook, while daemon threads still live: that is when `atexit` frees its hooks' arguments."""

    def __init__(self) -> None:
        self._process = _process

    def __del__(self) -> None:
        if self._process is not _process:
            return  # a child of `fork` has dropped its parent's hooks
        try:
            _close_at_exit()
        finally:
            if _anything_lost():
                sys.stderr = _Unflushable(sys.stderr)


class _Unflushable:
    """Stands in for `sys.stderr`, and fails Python's last flush of it.

    That is the one way to change the exit status that skips none of Python's cleanup, such as closing the user's files.
    """

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            sys.stderr = self._stream
            raise OSError("samples were lost")


# The children of multiprocessing's fork and forkserver leave through `os._exit`, and run only its own finalizers.


def _hook_into_multiprocessing() -> None:
    from multiprocessing import util

    _add_finalizers()
    util.register_after_fork(_process, lambda _: _add_finalizers())  # a child clears its finalizers after its imports
    if util.is_exiting() and _leaves_by_os_exit() and not _in_exit_hook():
        _start_last_thread()  # the finalizers have run already


def _add_finalizers() -> None:
    from multiprocessing import util

    util.Finalize(None, _flush_in_child, exitpriority=sys.maxsize)
    util.Finalize(None, _close_in_child, exitpriority=-sys.maxsize)


def _leaves_by_os_exit() -> bool:
    import multiprocessing

    spawned = multiprocessing.get_start_method(allow_none=True) == "spawn" and "--multiprocessing-fork" in sys.orig_argv
    return multiprocessing.parent_process() is not None and not spawned


def _flush_in_child() -> None:
    if _leaves_by_os_exit():
        _flush_at_exit()


def _close_in_child() -> None:
    if not _leaves_by_os_exit():
        return
    if _other_threads() and threading.main_thread().is_alive():
        # Before Python 3.12.4, finalizers run before the child waits for its threads, which may still be sending.
        _start_last_thread()
    else:
        _close_and_set_status()


def _start_last_thread() -> None:
    threading.Thread(target=_close_after_threads, name=_LAST_THREAD, daemon=False).start()


def _other_threads() -> list[threading.Thread]:
    """The threads that the process waits for, apart from the main thread and `_LAST_THREAD`."""
    threads = [thread for thread in threading.enumerate() if thread.is_alive() and not thread.daemon]
    return [thread for thread in threads if thread is not threading.main_thread() and thread.name != _LAST_THREAD]


def _close_after_threads() -> None:
    threading.main_thread().join()
    while threads := _other_threads():
        threads[0].join()
    _close_and_set_status()


def _close_and_set_status() -> None:
    try:
        _close_at_exit()
    finally:
        if _anything_lost():
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            os._exit(LOSS_STATUS)


# SIGTERM and SIGHUP


def _on_signal(seconds: float, dying: bool) -> bool:
    """Flushes every producer within `seconds`, and closes it if the process is `dying`. False if samples are left."""
    _process.dying |= dying
    deadline = time.monotonic() + seconds
    senders = list(_process.open)
    if dying:
        for sender in senders:
            sender.seal()
    # A sender whose call the signal has interrupted goes first. The others' timer threads keep sending meanwhile.
    senders.sort(key=lambda sender: not sender.interrupted)
    flushed = [sender for sender in senders if _flush_by(sender, deadline, local=True)]
    deadline = min(deadline, time.monotonic() + _SPOOL_SECONDS)
    for sender in flushed:
        if sender.settings.spool is not None:
            _flush_by(sender, deadline, local=False)
    if dying:
        for sender in flushed:
            sender.release()
    return len(flushed) == len(senders) and not _process.lost


def _flush_by(sender: Sender, deadline: float, *, local: bool) -> bool:
    seconds = max(0.0, deadline - time.monotonic())
    timeout = sender.settings.timeout
    try:
        flush(sender, Wait(seconds if timeout is None else min(seconds, timeout)), local=local)
    except Error as error:
        log.error("tfstream: flushing %s after a signal: %s", sender.settings.stream, error)
        return False
    return True


def _forget_parent() -> None:
    global _process
    _process = _ExitState()
    for sender in list(_senders):
        sender.detach()


atexit.register(_flush_at_exit)
os.register_at_fork(after_in_child=_forget_parent)
