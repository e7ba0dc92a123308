"""Calls a source that is down until it answers. While the probe's thread runs, no other thread may use the source."""

from __future__ import annotations

import threading
import time

from tfstream.client.waiting import Wait, log
from tfstream.errors import Error, Timeout
from tfstream.store.source import Source


class Probe:
    """`name` describes the source in the log."""

    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self._name = name
        self._thread: threading.Thread | None = None  # None once the source has answered
        self._reported = False
        self._closed = False

    def up(self) -> bool:
        """Whether the caller may use the source."""
        if (thread := self._thread) is not None:
            if not thread.is_alive() and self._thread is thread:  # the thread stayed behind in a fork
                self.start()
            return False
        if self._reported:
            log.warning("tfstream: %s answers again", self._name)
            self._reported = False
        return True

    def report(self) -> None:
        self._reported = True
        log.warning("tfstream: %s is down: it does not answer. It is tried until it does", self._name)

    def start(self) -> threading.Event:
        """Returns an event that is set once the first call has ended, with or without an answer."""
        tried = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[tried], name="tfstream-probe", daemon=True)
        self._thread.start()
        return tried

    def close(self) -> None:
        """Closes the source, or leaves that to the thread that is using it."""
        self._closed = True
        if self._thread is None:
            self._source.close()

    def _run(self, tried: threading.Event) -> None:
        wait = Wait(None)
        while not self._closed:
            try:
                self._source.refresh()
            except Timeout:
                tried.set()
                wait.check(f"{self._name}, which is down")
                time.sleep(0.1)
                continue
            except (Error, OSError):
                pass  # the reader's own next call raises the same error
            break
        self._thread = None
        tried.set()
        if self._closed:
            self._source.close()
