"""However a process ends, its open producers are flushed, or its exit status says that they were not.

At a normal end there are two steps. `_flush_at_exit` is an ordinary exit hook, and leaves the producers usable for the
hooks and threads that outlast it. `_close_at_exit` runs after all of those. `signals` covers SIGTERM and SIGHUP.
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
from tfstream.client.transport.ingest_channel import IngestChannel
from tfstream.client.waiting import Wait, from_signal_handler
from tfstream.errors import Error, RefusedError, Timeout
from tfstream.text import logger

if TYPE_CHECKING:
    from tfstream.client.producer.sender import Sender

log = logger()

LOSS_STATUS = 120  # Python's own status for buffered data that it could not write at exit
_LAST_THREAD = "tfstream-exit"
_SECOND_CHANCE = 0.5  # seconds, for a target that has let one wait at exit run out
_SPOOL_SECONDS = 5.0  # after a signal, for delivering samples that are safe in a spool


class _Process:
    """What a child of `fork` does not inherit."""

    def __init__(self) -> None:
        self.open: dict[Sender, None] = {}
        self.hooked = False
        self.exiting = False
        self.closing = False  # the last step of a normal end has begun
        self.dying = False  # of a signal
        self.lost = False
        self.ctrl_c = False  # during the flush at exit
        self.timed_out: dict[object, Timeout] = {}  # for each target, the first wait at exit that it let run out


_process = _Process()
_senders: weakref.WeakSet[Sender] = weakref.WeakSet()  # with those that this process has inherited, and not used


def watch(sender: Sender) -> None:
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
    """Never returns to a thread that the process is about to end. Call it with no lock held.

    After the last flush a `send` must not return, and an error would only print a traceback.
    """
    while _process.dying or (_process.closing and threading.current_thread().daemon):
        time.sleep(1)


def note_failed_close() -> None:
    """Python only prints the error of a `close` that an exit hook has called."""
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
    IngestChannel.copies = True
    for sender in list(_process.open):
        _flush_to_the_end(sender)


def _close_at_exit() -> None:
    halt_if_ending()
    _process.closing = True
    IngestChannel.copies = True
    senders = list(_process.open)
    for sender in senders:
        sender.seal()
    for sender in senders:
        conclude(sender, _flush_to_the_end(sender))


def _anything_lost() -> bool:
    return _process.lost or any(sender.unconfirmed for sender in list(_process.open))


def _flush_to_the_end(sender: Sender) -> Error | None:
    """Only Ctrl-C cuts this short: whatever else a signal handler raises asks for the exit that is under way."""
    settings = sender.settings
    while not _process.ctrl_c:
        try:
            if settings.spool is not None:
                sender.flush_while_progressing(settings.patience, local=True)
            hurried = settings.target in _process.timed_out
            sender.flush_while_progressing(_SECOND_CHANCE if hurried else settings.patience)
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
    """`atexit` lets go of the arguments of its hooks once all of them have run, while threads are still alive."""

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
    util.register_after_fork(_process, lambda _: _add_finalizers())  # a child clears them after it has run its imports
    if util.is_exiting() and _leaves_by_os_exit() and not _in_exit_hook():
        _start_last_thread()  # the finalizers have had their turn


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
    """Those that the process waits for, apart from the main one."""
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
    # The others' own threads keep them going meanwhile, but not one whose call the signal has interrupted.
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
        sender.flush(Wait(seconds if timeout is None else min(seconds, timeout)), local=local)
    except Error as error:
        log.error("tfstream: flushing %s after a signal: %s", sender.settings.stream, error)
        return False
    return True


def _forget_parent() -> None:
    global _process
    _process = _Process()
    for sender in list(_senders):
        sender.detach()


atexit.register(_flush_at_exit)
os.register_at_fork(after_in_child=_forget_parent)
