"""Records that lie apart in memory, as a random draw from memory-mapped shards does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfstream.schema.batch import Array, Columns
from tfstream.tfrecord.codec import framing
from tfstream.tfrecord.codec.framing import Records


@dataclass(frozen=True)
class Scattered:
    """Framed records at the bytes `starts` of `data`. No other byte of `data` may be touched."""

    data: Array
    starts: Array
    sizes: Array

    def confirm(self) -> None:
        """Called after bytes were copied out of `data`. A subclass raises if that memory has become invalid."""
        self.items(np.uint8, self.starts[:0])

    def items(self, dtype: Any, places: Array) -> Array:
        found: Array = framing.at_each_byte(self.data, dtype)[places]
        return found

    def take(self, numbers: list[int] | slice) -> Records:
        """A copy of some of the records, back to back."""
        records = framing.gather(self.data, self.starts[numbers], self.sizes[numbers])
        self.confirm()
        return records

    def collect(self) -> Records:
        """A copy of the records, back to back."""
        return self.take(slice(None))


class Picker:
    def __init__(self, decoder: Any) -> None:
        self.decode: Callable[[Records | Scattered], Columns | Records] = decoder.decode
