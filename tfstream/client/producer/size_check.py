"""Refuses a sample that its target would refuse for its size. The target's refusal would end the producer."""

from __future__ import annotations

from tfstream import limits
from tfstream.schema.packer import too_large
from tfstream.schema.rows import RowLayout, Rows
from tfstream.store.write.large_record import LargeRecord

_SURE_TO_FIT = limits.RECORD_BYTES // 3  # a row grows most as a record when 4 bytes of an integer become 10


def check_sizes(layout: RowLayout, rows: Rows, limit: int) -> None:
    """Raises `SchemaError` for a row that is over `limit`, or that would make too large a record."""
    if len(rows.data) <= min(limit, _SURE_TO_FIT):
        return
    if (largest := rows.largest()) > limit:
        raise too_large(largest, limit)
    if largest > _SURE_TO_FIT:
        for part in rows.split(_SURE_TO_FIT, rows.count):
            if part.count == 1:
                LargeRecord(layout.values(part.data))
