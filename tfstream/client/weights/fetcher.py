"""The thread behind a `Subscriber`. It follows the end of the stream, and keeps the newest version ready.

It never gives up: whatever goes wrong is tried again until `stop`. It shares no lock with its subscriber, so nothing
that hangs here can hold up a `poll`. Each shared field is replaced in one step.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfstream.client.waiting import Flag, Wait
from tfstream.client.weights.layout import Layout
from tfstream.errors import CorruptionError, Error, ExpiredError, StorageError, Timeout
from tfstream.schema.batch import Array
from tfstream.store.source import Source
from tfstream.store.state import StreamState
from tfstream.tfrecord.codec.framing import Records

# In seconds:
HOLD = 0.5  # how long a daemon holds a request for the next version
_RETRY = 0.1
_RETRY_AFTER_ERROR = 1.0
_LOOK_WHILE_AWAITED = 0.001  # between two looks at a root, which cannot announce a version
_LOOK = 0.01
_OVERDUE = 0.05
ANSWER = 4 * HOLD  # a source that is silent for longer counts as down
_FIRST_RELIST = 2.0  # between two listings of a source that lacks the stream; it doubles
_LONGEST_RELIST = 300.0


@dataclass(frozen=True)
class Version:
    """A checked record. Each `tree` has arrays of its own, and those of the first are copied ahead of time."""

    number: int
    layout: Layout
    parts: list[memoryview]
    ready: list[list[Array]]

    def tree(self) -> Any:
        try:
            arrays = self.ready.pop()
        except IndexError:
            arrays = self.layout.copy(self.parts)
        return self.layout.build(arrays)


class Fetcher:
    """`where` names the stream in messages, and `list_streams` gives the names of those at its source."""

    def __init__(self, source: Source, where: str, list_streams: Callable[[], list[str]]) -> None:
        self.process = os.getpid()

        # The thread sets these, and then `changed`.
        self.newest: Version | None = None
        self.error: Error | None = None
        """Why `newest` may not be the stream's newest version. A source that is down is no error."""
        self.finished = False
        """Whether no version will follow `newest`."""
        self.changed = Flag()
        self.overdue_at = math.inf
        """From this time on, the thread may be short of the GIL."""
        self._found = ""  # what the source's last answer showed, in words
        self._answered_at = math.inf

        # The subscriber sets these, and then `stirred`.
        self.awaited = False
        self._stopping = False
        self.stirred = Flag()

        # The thread's.
        self._source = source
        self._where = where
        self._list_streams = list_streams
        self._others = ""  # the streams that the source has instead, in words
        self._relist_at = 0.0
        self._relist_after = _FIRST_RELIST
        self._first_version: Wait | None = None
        self._layout: Layout | None = None
        self._next = 0  # no version below this one is of use
        self._caught_up = False  # whether the last answer showed nothing newer
        self._damage: Error | None = None  # of the newest version
        threading.Thread(target=self._run, name="tfstream-subscriber", daemon=True).start()

    def stop(self) -> None:
        """Never waits, so the garbage collector may call it. The thread ends once its present request has."""
        self._stopping = True
        self.newest = None
        self.stirred.set()
        self.changed.set()

    def status(self) -> str:
        """Why a version has not come, as a sentence. Any thread may ask."""
        if (silence := time.monotonic() - self._answered_at) > ANSWER:
            return f"There has been no answer for {silence:.0f} s"
        return self._found or "There has been no answer"

    def _run(self) -> None:
        outage: Wait | None = None
        failing = False
        while not self._stopping:
            self.stirred.clear()
            try:
                pause = self._step()
                self._note_answer()
                error = self._damage
                outage = None
                failing = False
            except Timeout:
                outage = outage or Wait(None)
                outage.check(f"{self._where} to answer")
                pause = _RETRY
                error = self.error
                self._caught_up = False
            except Exception as failure:
                pause = _RETRY_AFTER_ERROR if failing else _RETRY
                error = self.error
                if failing:  # an error that passes at once is not worth an actor's life
                    error = failure if isinstance(failure, Error) else StorageError(f"{self._where}: {failure!r}")
                    error.__traceback__ = None  # its frames may hold a whole version
                failing = True
                self._caught_up = False
            if error is not self.error:
                self.error = error
                self.changed.set()
            if pause and not self._stopping:
                self.overdue_at = math.inf
                self.stirred.wait(pause)
        self.newest = None
        self._source.close()

    def _step(self) -> float:
        """Waits a while for a newer version, and fetches it. Returns the seconds to pause for."""
        source = self._source
        if source.is_local:
            self.overdue_at = min(self.overdue_at, time.monotonic() + _OVERDUE)
            state = source.refresh()
        elif self._caught_up:
            state = source.state
        else:
            state = source.refresh(self._next + 1, HOLD if self._found and not source.state else 0.0)
        if state is None:
            return _LOOK if source.is_local else 0.0
        self._layout = self._layout or Layout(state.schema, self._where)
        if state.end <= self._next and state.finished:
            self._caught_up = False
            self.finished = True
            self.changed.set()
            return _RETRY_AFTER_ERROR
        if state.end <= self._next and source.is_local:
            return _LOOK_WHILE_AWAITED if self.awaited else _LOOK
        # Asking a daemon for a version that is still to come saves a round trip, and lets all its subscribers share
        # one copy of the answer.
        self._fetch(max(self._next, state.end - 1))
        self._caught_up = self._state.end <= self._next
        return 0.0

    def _note_answer(self) -> None:
        """Keeps `status` true, and logs a long wait for the first version, of which `poll` shows nothing."""
        state = self._source.state
        if state is None:
            self._found = f"There is no such stream{self._other_streams()}"
        else:
            self._found = f"Its newest version so far is {state.end - 1}" if state.end else "It has no version yet"
        self._answered_at = time.monotonic()
        if state is None or not state.end:
            self._first_version = self._first_version or Wait(None)
            self._first_version.check(f"a first version of {self._where}. {self._found}")

    def _other_streams(self) -> str:
        if time.monotonic() >= self._relist_at:
            try:
                names = ", ".join(self._list_streams())
                self._others = f". The streams there are {names:.400}" if names else ", nor any other"
            except Error as error:
                self._others = f": {error}"
            self._relist_at = time.monotonic() + self._relist_after
            self._relist_after = min(2 * self._relist_after, _LONGEST_RELIST)
        return self._others

    @property
    def _state(self) -> StreamState:
        assert self._source.state is not None
        return self._source.state

    def _fetch(self, number: int) -> None:
        try:
            if record := self._source.read(number, number + 1, wait=HOLD):
                self._offer(number, record)
        except (ExpiredError, CorruptionError) as error:
            self._source.refresh()
            if self._state.end <= number:
                raise
            self._next = number + 1
            if self._state.end > self._next:  # it has been replaced meanwhile, and perhaps trimmed
                self.overdue_at = min(self.overdue_at, time.monotonic())
                return
            self._damage = CorruptionError(f"{self._where}: version {number} is damaged: {error}. Publish another")
        self.overdue_at = math.inf

    def _offer(self, number: int, record: Records) -> None:
        assert self._layout is not None
        parts = self._layout.locate(record)
        version = Version(number, self._layout, parts, [self._layout.copy(parts)])
        self._next = number + 1
        self.error = self._damage = None
        self.newest = version
        self.changed.set()
