"""Keeps TensorFlow's threads from ever waiting long inside Python.

TensorFlow cannot interrupt a generator, and whoever drops an iterator waits for it. If the interpreter has begun to
exit, that wait never ends. So a helper thread waits for batches, and generators end before the interpreter.
"""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from queue import Empty, SimpleQueue

from tfstream.schema.batch import Batch

_POLL = 0.05
_QUIET_POLLS = 3
_MOST_POLLS = 200

_exiting = threading.Event()
_called: dict[object, bool] = {}  # for each open generator: whether TensorFlow is running it, or is about to


def polled(batches: Generator[Batch | None, None, None]) -> Iterator[Batch | None]:
    """The same batches, and None whenever there has been none for a moment."""
    asked: SimpleQueue[bool] = SimpleQueue()
    answers: SimpleQueue[Batch | Exception | None] = SimpleQueue()

    def fetch() -> None:
        with closing(batches):
            while asked.get():
                try:
                    answers.put(next(batches))
                except Exception as error:
                    answers.put(error)

    if _exiting.is_set():
        return
    threading.Thread(target=fetch, name="tfstream-tf-data", daemon=True).start()
    asked.put(True)
    try:
        while not _exiting.is_set():
            _called[asked] = True
            try:
                answer = answers.get(timeout=_POLL)
            except Empty:
                answer = None
            else:
                if isinstance(answer, StopIteration):
                    return
                if isinstance(answer, Exception):
                    raise answer
                asked.put(True)
            _called[asked] = answer is None
            yield answer
    finally:
        asked.put(False)
        _called.pop(asked, None)


@atexit.register
def _end_generators() -> None:
    """Makes all generators return, and waits until TensorFlow has left them for a few polls in a row."""
    _exiting.set()
    quiet = 0
    for _ in range(_MOST_POLLS if _called else 0):
        time.sleep(_POLL)  # TensorFlow runs a little more Python after a generator's end
        quiet = 0 if any(_called.copy().values()) else quiet + 1
        if quiet == _QUIET_POLLS:
            return
