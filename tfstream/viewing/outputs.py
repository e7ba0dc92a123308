"""Where a recording goes. Rerun's own queues hold hundreds of megabytes, so each output keeps them empty."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.resources
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import rerun as rr

from tfstream import atomic, limits
from tfstream.client.waiting import Wait
from tfstream.errors import BadArgument, StorageError

_WINDOW_OPTIONS = (
    "--bind=127.0.0.1",
    "--port=auto",
    "--memory-limit=2GiB",
    "--hide-welcome-screen",
    "--threads=4",  # one of them waits on the pipe. With its default on a small machine, none would be left to draw
)
_PR_SET_PDEATHSIG = 1
_FAREWELL = 2.0  # seconds that a viewer gets to take the last data, after Ctrl-C


class Closed(Exception):
    """The user has closed the window."""


class Output(ABC):
    """Draw into `recording`, and `send` each piece. Call `finish` after the last, and `close` in any case."""

    def __init__(self, stream: str) -> None:
        rr.set_strict_mode(True)  # or the SDK turns every exception into a warning, Ctrl-C too
        self.recording = rr.RecordingStream("tfstream-" + re.sub(r"[^\w-]", "_", stream), default_enabled=True)
        if not rr.is_enabled(self.recording):
            raise BadArgument("the environment variable RERUN turns Rerun off. Unset it")
        self.recording.set_log_time_enabled(False)
        self.recording.set_log_tick_enabled(False)
        self.recording.send_recording_name(stream)
        self.is_blank = True  # the viewer has no layout yet
        self.is_stuck = False  # after `close`: the SDK waits for a viewer, and would keep the process from ending

    @abstractmethod
    def send(self, live_until: int | None = None) -> None:
        """Hands over what was drawn. A live piece, which a viewer may skip, says the time of its newest step."""

    def wait(self) -> None:  # noqa: B027
        """Blocks until a live viewer is ready for more, if `send` has not."""

    def finish(self) -> None:  # noqa: B027
        """Completes the recording."""

    def linger(self) -> None:  # noqa: B027
        """Blocks for as long as the viewer needs this process."""

    def close(self) -> None:
        self.recording.disconnect()


class File(Output):
    """An .rrd file, which gets its name when it is whole.

    The SDK writes to a pipe, which a thread copies to the file. After a failed write of its own, it may hang for good.
    A `live` view gets no index, since the SDK would keep that in memory until the end.
    """

    def __init__(self, stream: str, path: Path, live: bool) -> None:
        super().__init__(stream)
        try:
            self._file = atomic.PendingFile(path)
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from None
        self._failure: OSError | None = None  # only the copier sets it
        reading, writing = os.pipe()
        self._copier = threading.Thread(target=self._copy, args=(reading,), daemon=True)
        self._copier.start()
        try:
            self.recording.save(f"/dev/fd/{writing}", write_footer=not live)
        finally:
            os.close(writing)

    def _copy(self, pipe: int) -> None:
        """Until the SDK closes the pipe. It goes on reading after a failure, so that the SDK never sees one."""
        while data := os.read(pipe, limits.MIB):
            try:
                if self._failure is None:
                    self._file.write(data)
            except OSError as error:
                self._failure = error
        os.close(pipe)

    def _check(self) -> None:
        if self._failure is not None:
            raise StorageError(f"cannot write {self._file.path}: {self._failure.strerror}")

    def _disconnect(self) -> None:
        self.recording.disconnect()
        self._copier.join()

    def send(self, live_until: int | None = None) -> None:
        self.recording.flush()
        self._check()

    def finish(self) -> None:
        self._disconnect()
        self._check()
        try:
            self._file.finish()
        except OSError as error:
            raise StorageError(f"cannot write {self._file.path}: {error.strerror}") from None
        self._file.publish()
        atomic.sync_folder(self._file.path.parent)

    def close(self) -> None:
        try:
            self._disconnect()
        finally:
            self._file.discard()


class Window(Output):
    """Rerun's native viewer, which reads a pipe. It ends with this process."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._pieces = rr.binary_stream(self.recording)
        # The program itself: the `rerun` on the PATH is a wrapper, whose child would outlive it.
        program = importlib.resources.files("rerun_cli") / "rerun"
        self._viewer = subprocess.Popen(
            [str(program), "-", *_WINDOW_OPTIONS],
            stdin=subprocess.PIPE,
            env={"RUST_LOG": "error", **os.environ, "CI": "1"},  # with CI set, it sends no usage reports
            preexec_fn=_die_with_parent(),
            start_new_session=True,
        )

    def send(self, live_until: int | None = None) -> None:
        assert self._viewer.stdin is not None
        try:
            self._viewer.stdin.write(self._pieces.read() or b"")
            self._viewer.stdin.flush()
        except BrokenPipeError:
            self.linger()

    def wait(self) -> None:
        if self._viewer.poll() is not None:
            self.linger()

    def linger(self) -> None:
        if status := self._viewer.wait():
            raise StorageError(f"Rerun's window failed with status {status}. Use --web, or --save FILE.rrd")
        raise Closed

    def close(self) -> None:
        self._viewer.kill()
        with contextlib.suppress(BrokenPipeError), self._viewer:
            super().close()


def _die_with_parent() -> Callable[[], None] | None:
    """What a child runs first, so that Linux kills it however this process ends."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    parent = os.getpid()

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    return arrange


class Connection(Output):
    """A viewer or relay that runs elsewhere. A `live` view waits for it, and goes on when it comes back."""

    def __init__(self, stream: str, url: str, live: bool) -> None:
        super().__init__(stream)
        self._url = url if "://" in url else f"rerun+http://{url}/relay"
        self._live = live
        try:
            parts = urlsplit(self._url)
            self._address = parts.hostname, parts.port or (9876 if parts.scheme == "rerun+http" else 443)
            rr.GrpcSink(self._url)
        except (ValueError, RuntimeError):
            raise BadArgument(
                f"{url} is no viewer's address. Write HOST:PORT or rerun+http://HOST:PORT/relay"
            ) from None
        self._call: threading.Thread | None = None
        self._connect()

    def _connect(self) -> None:
        """The SDK would queue all that is drawn until the viewer listens, so this waits for that first."""
        wait = Wait(None)
        while True:
            try:
                socket.create_connection(self._address, timeout=5).close()
                break
            except OSError as error:
                if not self._live:
                    raise StorageError(f"no viewer answers at {self._url}: {error}. Start `rerun` there") from None
                wait.check(f"a viewer at {self._url}")
                time.sleep(0.25)
        self.recording.connect_grpc(self._url)
        self.is_blank = True

    def send(self, live_until: int | None = None) -> None:
        if failure := self._run(self.recording.flush):
            if not self._live:
                raise StorageError(f"the viewer at {self._url} did not take the recording: {failure}")
            self._connect()

    def finish(self) -> None:
        self._run(self.recording.disconnect)

    def close(self) -> None:
        if self._call is None or not self._call.is_alive():
            self._run(self.recording.disconnect, _FAREWELL)
        self.is_stuck = self._call is not None and self._call.is_alive()

    def _run(self, call: Callable[[], None], timeout: float | None = None) -> str:
        """Returns its failure, if any. It runs in a thread, because the SDK does not notice Ctrl-C while it waits."""
        failures = []

        def run() -> None:
            try:
                call()
            except RuntimeError as error:
                failures.append(str(error))

        self._call = threading.Thread(target=run, daemon=True)
        self._call.start()
        self._call.join(timeout)
        return "".join(failures)
