"""Which writer stored each offset, so that a restored or copied stream is told from the original.

A *term* lasts from the moment a writer opens a stream until it closes it, and has a random id that its commits carry.
A copy of a stream keeps the identity, but its new samples come in terms of its own. So two streams of one identity
hold the same samples up to an offset exactly if that offset has the same term in both.
"""

from __future__ import annotations

import bisect
import secrets
import struct
import zlib
from dataclasses import dataclass
from functools import cached_property

from tfstream import limits
from tfstream.errors import CorruptionError

UNKNOWN = 0
"""The term of a sample whose commit names none or was lost to damage, or whose term has left the table."""

_ENTRY = struct.Struct("<QI")  # the first offset of a term, and its id


def new_term() -> int:
    return 1 + secrets.randbelow(2**32 - 1)


@dataclass(frozen=True)
class Terms:
    """The terms of a stream, oldest first. `table` is how journals and messages hold them."""

    table: bytes = b""

    def __post_init__(self) -> None:
        if len(self.table) % _ENTRY.size:
            raise CorruptionError(f"a table of {len(self.table)} bytes does not hold whole terms")

    @cached_property
    def entries(self) -> list[tuple[int, int]]:
        return list(_ENTRY.iter_unpack(self.table))

    @cached_property
    def digest(self) -> bytes:
        return zlib.crc32(self.table).to_bytes(4, "little")

    def before(self, offset: int) -> int:
        """The term of the sample before `offset`. It stands for all the samples before `offset`."""
        place = bisect.bisect_left(self.entries, (offset, 0))
        return self.entries[place - 1][1] if place else UNKNOWN

    def contradict(self, offset: int, term: int) -> bool:
        """Whether the samples before `offset` are known to be others than those that `term` was noted for."""
        return self.before(offset) not in (term, UNKNOWN)

    def extended(self, first: int, term: int) -> Terms:
        """These terms, and the samples from `first` on in `term`."""
        newest = _ENTRY.unpack_from(self.table, -_ENTRY.size)[1] if self.table else UNKNOWN
        if term == newest:
            return self
        return Terms((self.table + _ENTRY.pack(first, term))[-limits.REMEMBERED_TERMS * _ENTRY.size :])

    def since(self, first: int) -> Terms:
        """Only what these terms say about the samples from `first` on."""
        later = bisect.bisect_left(self.entries, (first + 1, 0))
        return Terms(_ENTRY.pack(first, self.before(first + 1)) + self.table[later * _ENTRY.size :])
