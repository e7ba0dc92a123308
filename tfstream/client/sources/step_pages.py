"""A bounded cache of a stream's steps, for looking back from offsets anywhere in it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from tfstream.errors import ExpiredError, StorageError
from tfstream.schema.batch import Array
from tfstream.store.source import Source, add_gap
from tfstream.store.state import STEP

PAGE = 256  # offsets. Few, because a journal may need an entry to be parsed for each
MOST_AT_ONCE = 1 << 19  # offsets in one `load`, with each range rounded out to whole pages
GONE = np.iinfo(np.int64).min  # the counter of an offset that is gone

_KEPT_PAGES = 2 * MOST_AT_ONCE // PAGE  # 18 MB
_IN_FLIGHT = 64  # requests
_GONE_STEP = np.array((0, GONE, False), STEP).tobytes()
_PAGE_BYTES = PAGE * STEP.itemsize


class StepPages:
    """An offset may have gone since its step was cached."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._pages: OrderedDict[int, bytes] = OrderedDict()  # least recently used first. Each may lack its end

    def load(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Makes sure of these ranges, which the stream has reached. It asks for many at a time."""
        state = self._source.state
        assert state is not None
        stops = {}  # how far each page is needed
        for start, stop in sorted(ranges, key=lambda each: each[1]):
            stops.update(dict.fromkeys(range(start // PAGE, -(-stop // PAGE)), stop))
        unread: list[tuple[int, int]] = []
        for number in sorted(stops):
            known = number * PAGE + len(self._pages.setdefault(number, b"")) // STEP.itemsize
            self._pages.move_to_end(number)
            if known < min(stops[number], (number + 1) * PAGE):
                add_gap(unread, known, min((number + 1) * PAGE, state.end))
        while len(self._pages) > max(_KEPT_PAGES, len(stops)):
            self._pages.popitem(last=False)
        while unread:
            asked = unread[:_IN_FLIGHT]
            self._source.prefetch_steps(asked)
            rest = [(self._read(start, stop), stop) for start, stop in asked]
            unread = [(start, stop) for start, stop in rest if start < stop] + unread[_IN_FLIGHT:]

    def between(self, start: int, stop: int) -> Array:
        """The steps (dtype `STEP`) of a range of the last `load`."""
        data = b"".join([self._pages[number] for number in range(start // PAGE, -(-stop // PAGE))])
        return np.frombuffer(data, STEP, stop - start, start % PAGE * STEP.itemsize)

    def _read(self, start: int, stop: int) -> int:
        """Adds some steps from `start` on to their pages. Returns where they end."""
        try:
            data = self._source.steps(start, stop).tobytes()
        except ExpiredError as error:
            data = _GONE_STEP * (min(error.stop, stop) - start)
        if not data:
            raise StorageError(f"the stream has no offset {start} any more. Was it restored from an older copy?")
        for number, low in enumerate(range(-(start % PAGE) * STEP.itemsize, len(data), _PAGE_BYTES), start // PAGE):
            self._pages[number] += data[max(0, low) : low + _PAGE_BYTES]
        return start + len(data) // STEP.itemsize
