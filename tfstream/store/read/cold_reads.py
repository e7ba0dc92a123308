"""Tells when random reads miss the page cache, as on a stream that is larger than memory.

Each miss would wait for the disk by itself. Told of all of a draw's records first, the kernel fetches them together.
That costs a system call for each record, so it is done only while this process has been reading from a disk.
"""

from __future__ import annotations

import resource

_FEW_RECORDS = 4
_SECTORS_PER_RECORD = 0.5  # a page for one record in sixteen


def _sectors_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class ColdReads:
    """Threads may share it: a race only spoils one guess."""

    def __init__(self) -> None:
        self._sectors = _sectors_read()

    def expected(self, records: int) -> bool:
        """Whether a draw of so many records is likely to miss, judging by the time since the last draw."""
        if records <= _FEW_RECORDS:
            return False
        before = self._sectors
        self._sectors = _sectors_read()
        return self._sectors - before >= records * _SECTORS_PER_RECORD
