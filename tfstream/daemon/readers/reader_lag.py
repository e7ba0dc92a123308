"""How far named readers are behind. Their positions are files, which any reader of the root may write."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from tfstream.store.fs import named_readers, rank_entries
from tfstream.store.write.commit_log import Log

_LONGEST_WAIT = 0.5  # of a scrape, for the disk


class ReaderLag:
    def __init__(self) -> None:
        self._offsets: WeakKeyDictionary[Log, dict[str, int]] = WeakKeyDictionary()
        self._loading: threading.Thread | None = None

    def measure(self, logs: list[Log]) -> Iterator[tuple[str, str, int]]:
        """The stream, the reader and its lag. If the disk is slow, the positions are those that were read last."""
        loading = self._loading
        if loading is None or not loading.is_alive():
            loading = threading.Thread(target=self._load, args=(logs,), name="tfstream-lag", daemon=True)
            loading.start()
            self._loading = loading
        loading.join(_LONGEST_WAIT)
        for log in logs:
            if (state := log.state) is not None:
                for reader, offset in self._offsets.get(log, {}).items():
                    yield log.name, reader, max(0, state.end - offset)

    def _load(self, logs: list[Log]) -> None:
        for log in logs:
            with contextlib.suppress(OSError):
                readers = rank_entries.named_readers(named_readers.committed(log.folder))
                self._offsets[log] = {name: offset for name, (offset, _) in readers.items()}
