"""Downloads a rank's own batches ahead of time and side by side, and none of the other ranks' between them."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from tfstream.limits import MIB
from tfstream.objects.backend import Entry
from tfstream.objects.cache import Run

_AHEAD_BYTES = 32 * MIB

Span = tuple[int, int]  # a start and a stop offset


class Download(NamedTuple):
    url: str
    position: int
    size: int
    data: Future[bytes | bytearray]


class SpanDownloads:
    def __init__(self) -> None:
        self._downloads: dict[Span, list[Download]] = {}
        self._pid = os.getpid()

    def expect(self, spans: Sequence[Span], needed: int, start: Callable[[Span], Iterable[Download]]) -> None:
        """Downloads the first `needed` spans and a few more, and forgets all others.

        `start` begins the downloads of a span. It may leave parts out, which `copy` then hands back.
        """
        self._forget_parents()
        earlier = self._downloads
        self._downloads = {}
        ahead = 0
        for number, span in enumerate(spans):
            if ahead >= _AHEAD_BYTES:
                break
            downloads = self._downloads[span] = earlier.pop(span, []) or list(start(span))
            if number >= needed:
                ahead += sum(download.size for download in downloads)
        for downloads in earlier.values():
            for download in downloads:
                download.data.cancel()

    def copy(self, entry: Entry, runs: list[Run], target: memoryview) -> list[Run]:
        """Copies what was expected of these runs into `target`, and returns the rest."""
        self._forget_parents()
        downloads = [each for downloads in self._downloads.values() for each in downloads if each.url == entry.url]
        if not downloads:
            return runs
        positions = [download.position for download in downloads]  # sorted, as the spans are
        rest = []
        for position, size, place in runs:
            while size:
                download = downloads[bisect.bisect_right(positions, position) - 1]
                skipped = position - download.position
                if not 0 <= skipped < download.size:
                    rest.append((position, size, place))
                    break
                count = min(size, download.size - skipped)
                target[place : place + count] = self._result(download)[skipped : skipped + count]
                position += count
                place += count
                size -= count
        return rest

    def close(self) -> None:
        self.expect([], 0, lambda span: ())

    def _result(self, download: Download) -> memoryview:
        try:
            return memoryview(download.data.result())
        except BaseException:
            self.close()  # the others may have failed too, and the next attempt must not find their errors
            raise

    def _forget_parents(self) -> None:
        """Downloads that began before a fork never end in the child."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._downloads = {}
