"""Records that lie apart in memory, as a random draw from memory-mapped shards does."""

from __future__ import annotations

from dataclasses import dataclass

from tfstream.schema.batch import Array
from tfstream.tfrecord.codec.framing import Records, gather


@dataclass(frozen=True)
class Scattered:
    """Framed records at the bytes `starts` of `data`. No other byte of `data` may be touched."""

    data: Array
    starts: Array
    sizes: Array

    def confirm(self) -> None:
        """Called after bytes were copied out of `data`. A subclass raises if that memory has become invalid."""

    def take(self, numbers: list[int] | Array) -> Records:
        records = gather(self.data, self.starts[numbers], self.sizes[numbers])
        self.confirm()
        return records

    def slice(self, start: int, stop: int) -> Records:
        records = gather(self.data, self.starts[start:stop], self.sizes[start:stop])
        self.confirm()
        return records

    def collect(self) -> Records:
        """A copy of all the records."""
        return self.slice(0, len(self.sizes))
