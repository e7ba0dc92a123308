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

    def take(self, numbers: list[int] | slice) -> Records:
        """A copy of some of the records, back to back."""
        records = gather(self.data, self.starts[numbers], self.sizes[numbers])
        self.confirm()
        return records

    def collect(self) -> Records:
        return self.take(slice(None))
