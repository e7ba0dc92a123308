"""Sends the daemon's status to systemd (sd_notify). It never blocks or raises, and does nothing without systemd."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping
from pathlib import Path


class Notifier:
    def __init__(self, environ: Mapping[str, str]) -> None:
        address = environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        period = environ.get("WATCHDOG_USEC", "")
        ours = environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._folder = environ.get("RUNTIME_DIRECTORY", "").partition(":")[0]
        self.active = bool(address)
        # The seconds without WATCHDOG=1 after which systemd kills the daemon.
        self.watchdog = int(period) / 1e6 if self.active and ours and period.isdecimal() and int(period) else None

    def reloaded(self, taken: bool) -> None:
        """Writes a reload's result to a file, for the unit's ExecReload or a container's tfstream-reload."""
        if self._folder:
            with contextlib.suppress(OSError):
                Path(self._folder, "reload").write_text("ok\n" if taken else "refused\n")

    def send(self, **fields: object) -> None:
        """`send(ready=1, status="...")` sends READY=1 and STATUS=..."""
        if not self.active:
            return
        # A line break in a value would start a field of its own.
        lines = [f"{name.upper()}={' '.join(str(value).split())[:500]}" for name, value in fields.items()]
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto("\n".join(lines).encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
