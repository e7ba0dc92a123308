"""The summaries of complete shards that were used last, within a bound in bytes."""

from __future__ import annotations

from collections import OrderedDict

from tfstream.limits import MIB
from tfstream.store.format.journal import ShardSummary

Summary = tuple[ShardSummary, ShardSummary]

_MAP_BYTES = 128 * MIB
_OVERHEAD = 1024


class SummaryCache:
    def __init__(self) -> None:
        self._kept: OrderedDict[int, Summary] = OrderedDict()
        self._bytes = 0

    def __contains__(self, first: int) -> bool:
        return first in self._kept

    def get(self, first: int) -> Summary | None:
        if first in self._kept:
            self._kept.move_to_end(first)
        return self._kept.get(first)

    def add(self, summary: Summary) -> Summary:
        self._kept[summary[1].first] = summary
        self._bytes += summary[1].nbytes + _OVERHEAD
        while self._bytes > _MAP_BYTES and len(self._kept) > 1:
            self.forget(next(iter(self._kept)))
        return summary

    def forget(self, first: int) -> None:
        if (summary := self._kept.pop(first, None)) is not None:
            self._bytes -= summary[1].nbytes + _OVERHEAD
