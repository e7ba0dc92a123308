"""Child processes that cannot outlive their parent, however it ends.

`python -m tfstream.demo.child_process MODULE ...` runs MODULE, and sends itself SIGTERM when its standard input closes.
"""

from __future__ import annotations

import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading

from tfstream.errors import Error

_STOP_SECONDS = 20


class ChildProcess:
    """Runs a Python module. `settings` are extra environment variables. Leaving its `with` block stops it."""

    def __init__(self, name: str, module: str, *arguments: object, **settings: str) -> None:
        # The settings of the user's own daemon are not meant for this one.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TFSTREAM_") and k != "NOTIFY_SOCKET"}
        self._name = name
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tfstream.demo.child_process", module, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            env={**inherited, "OPENBLAS_NUM_THREADS": "1", **settings},
            start_new_session=True,  # Ctrl-C reaches only the parent, which stops its children in order
        )

    def check(self) -> None:
        """Raises if the process has failed."""
        if status := self._process.poll():
            self._output.seek(0)
            lines = self._output.read().decode(errors="replace").strip().splitlines()
            reason = lines[-1].removeprefix("Error: ") if lines and status > 0 else f"it ended with status {status}"
            raise Error(f"the demo's {self._name} failed: {reason}")

    def __enter__(self) -> ChildProcess:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._process.communicate(timeout=_STOP_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()
            self._output.close()


def _end_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
