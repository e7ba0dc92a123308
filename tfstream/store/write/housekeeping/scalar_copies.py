"""Keeps the scalars of each shard from its first commit until it is sealed, within one bound for the whole process."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from tfstream.limits import KIB
from tfstream.store.format.journal import Journal
from tfstream.store.format.scalar_copy import MOST_BYTES, SHARE, ScalarCopy, Scalars

_PROCESS_BYTES = 2 * MOST_BYTES
_SLACK_BYTES = 64 * KIB  # over a copy's share, while its shard may still grow
_COUNTED_BYTES = 16 * KIB  # all copies are counted whenever one has grown by this much

_all: weakref.WeakValueDictionary[int, ScalarCopy] = weakref.WeakValueDictionary()


class ScalarCopies:
    """One stream's. The commit task adds to them, housekeeping drops them, and the daemon's readers may use them."""

    def __init__(self) -> None:
        self._copies: dict[int, ScalarCopy] = {}  # by the shard's first offset

    def add(self, journal: Journal, start: int, parts: Sequence[Scalars | None]) -> None:
        """Call once the journal has the commit of these samples, which begin at the offset `start`."""
        first = journal.map.first
        present = [part for part in parts if part is not None]
        if start == first and present:
            self._copies[first] = made = ScalarCopy(present[0].fields)
            _all[id(made)] = made
        if (copy := self._copies.get(first)) is None:
            return
        if len(present) < len(parts) or first + copy.count != start:  # recovery has put back a commit
            self.drop(first)
            return
        before = copy.nbytes
        copy.add(present, min(journal.map.size // SHARE + _SLACK_BYTES, MOST_BYTES))
        if copy.nbytes // _COUNTED_BYTES > before // _COUNTED_BYTES:
            copies = [alive for reference in _all.valuerefs() if (alive := reference()) is not None]
            if sum(each.nbytes for each in copies) > _PROCESS_BYTES:
                max(copies, key=lambda each: each.nbytes).shrink(0)

    def get(self, first: int) -> ScalarCopy | None:
        return self._copies.get(first)

    def drop(self, first: int) -> None:
        self._copies.pop(first, None)
